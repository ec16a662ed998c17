//! Where ranks talk that have no channel of their own yet.
//!
//! All such groups share one channel. Each message names its topic, so a rank that is early for its
//! next group, or that lists other members, is never counted in this one.

use std::{
    collections::{HashMap, VecDeque},
    sync::Arc,
};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::Bootstrap;
use crate::types::{Error, Result};

/// Above those that groups take.
const CHANNEL: u16 = 32_765;

/// Who is meeting, and the channel of the group that they come from.
#[derive(Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(super) struct Topic {
    pub parent: u16,
    pub members: Vec<usize>,
}

/// Messages by their sender and topic.
type Mailboxes = HashMap<(usize, Topic), VecDeque<Vec<u8>>>;

/// What has arrived and is not yet taken. Clones share that.
#[derive(Clone, Default)]
pub(super) struct Lobby(Arc<Mutex<Mailboxes>>);

impl Lobby {
    /// A bootstrap that carries only this topic's messages, whatever channel it is asked for.
    pub fn table(&self, bootstrap: Arc<dyn Bootstrap>, topic: Topic) -> Arc<dyn Bootstrap> {
        Arc::new(Table { lobby: self.clone(), bootstrap, topic })
    }
}

struct Table {
    lobby: Lobby,
    bootstrap: Arc<dyn Bootstrap>,
    topic: Topic,
}

impl Bootstrap for Table {
    fn rank(&self) -> usize {
        self.bootstrap.rank()
    }

    fn world_size(&self) -> usize {
        self.bootstrap.world_size()
    }

    fn send(&self, to: usize, _channel: u16, message: &[u8]) -> Result<()> {
        let topic = postcard::to_stdvec(&self.topic).map_err(Error::system("encode a topic"))?;
        self.bootstrap.send(to, CHANNEL, &[&topic, message].concat())
    }

    fn try_receive(&self, from: usize, _channel: u16) -> Result<Option<Vec<u8>>> {
        let mut mailboxes = self.lobby.0.lock();
        while let Some(bytes) = self.bootstrap.try_receive(from, CHANNEL)? {
            let (topic, message) =
                postcard::take_from_bytes(&bytes).map_err(Error::system("decode a topic"))?;
            mailboxes.entry((from, topic)).or_default().push_back(message.into());
        }
        Ok(mailboxes.get_mut(&(from, self.topic.clone())).and_then(VecDeque::pop_front))
    }

    fn try_flush(&self) -> Result<bool> {
        self.bootstrap.try_flush()
    }
}
