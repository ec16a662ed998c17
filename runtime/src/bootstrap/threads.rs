//! A job whose ranks are threads of one process.

use std::{
    collections::{HashMap, VecDeque},
    sync::Arc,
};

use parking_lot::Mutex;

use crate::{bootstrap::Bootstrap, types::Result};

/// Messages by (sender, receiver, channel).
type Mailboxes = HashMap<(usize, usize, u16), VecDeque<Vec<u8>>>;

/// One rank of a job that lives in one process: any size on the simulator, or a lone rank on a GPU.
#[derive(Debug)]
pub struct ThreadBootstrap {
    rank: usize,
    world_size: usize,
    mailboxes: Arc<Mutex<Mailboxes>>,
}

impl ThreadBootstrap {
    /// The ranks of a new job, in order. Give each to a thread of its own.
    pub fn world(world_size: usize) -> Vec<Self> {
        let mailboxes = Arc::default();
        (0..world_size)
            .map(|rank| Self { rank, world_size, mailboxes: Arc::clone(&mailboxes) })
            .collect()
    }

    /// The only rank of a job of one.
    pub fn alone() -> Self {
        Self { rank: 0, world_size: 1, mailboxes: Arc::default() }
    }
}

impl Bootstrap for ThreadBootstrap {
    fn rank(&self) -> usize {
        self.rank
    }

    fn world_size(&self) -> usize {
        self.world_size
    }

    fn send(&self, to: usize, channel: u16, message: &[u8]) -> Result<()> {
        self.mailboxes
            .lock()
            .entry((self.rank, to, channel))
            .or_default()
            .push_back(message.into());
        Ok(())
    }

    fn try_receive(&self, from: usize, channel: u16) -> Result<Option<Vec<u8>>> {
        Ok(self.mailboxes.lock().get_mut(&(from, self.rank, channel)).and_then(VecDeque::pop_front))
    }
}
