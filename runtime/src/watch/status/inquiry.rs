//! The watchdog's side: who has asked, and which ranks have answered.

use std::{io::Write, os::unix::net::UnixStream, thread, time::Duration};

use super::{
    describe::describe,
    socket::{ANSWER_TIME, Listener},
};
use crate::{
    bootstrap::tcp::JobToken,
    process::{Moment, Uninherited},
    watch::records::Snapshot,
};

/// A caller that does not read its answer is given up after this long.
const SENDING_TIME: Duration = Duration::from_secs(5);

pub(crate) struct Inquiries {
    /// None where the system forbids such a socket. A job must run all the same.
    listener: Option<Listener>,
    hosts: Vec<String>,
    open: Option<Inquiry>,
    begun: u64,
}

/// All callers that were waiting when it began share its answer.
struct Inquiry {
    callers: Vec<Uninherited<UnixStream>>,
    since: Moment,
    snapshots: Vec<Option<Snapshot>>,
}

impl Inquiries {
    /// `hosts` has each rank's.
    pub fn new(token: JobToken, rank: usize, hosts: Vec<String>) -> Self {
        Self { listener: Listener::bind(token, rank).ok(), hosts, open: None, begun: 0 }
    }

    /// Begins an inquiry if someone has called, and gives its number. All ranks must then be asked.
    pub fn begin(&mut self) -> Option<u64> {
        let callers = self.listener.as_ref().filter(|_| self.open.is_none())?.callers();
        if callers.is_empty() {
            return None;
        }
        let snapshots = vec![None; self.hosts.len()];
        self.open = Some(Inquiry { callers, since: Moment::now(), snapshots });
        self.begun += 1;
        Some(self.begun)
    }

    pub fn hear(&mut self, inquiry: u64, rank: usize, snapshot: Snapshot) {
        if let Some(open) = self.open.as_mut().filter(|_| inquiry == self.begun) {
            open.snapshots[rank] = Some(snapshot);
        }
    }

    /// Answers the callers, once all ranks have been heard or their time is up.
    pub fn conclude(&mut self) {
        let is_over = |open: &mut Inquiry| {
            open.snapshots.iter().all(Option::is_some) || open.since.elapsed() >= ANSWER_TIME
        };
        let Some(Inquiry { callers, snapshots, .. }) = self.open.take_if(is_over) else { return };
        let hosts = self.hosts.clone();
        // On a thread of its own, since the watchdog must never block.
        let answer = move || {
            let Ok(bytes) = postcard::to_stdvec(&describe(&hosts, &snapshots)) else { return };
            for mut caller in callers {
                let _ = caller.set_write_timeout(Some(SENDING_TIME));
                let _ = caller.write_all(&bytes);
            }
        };
        let _ = thread::Builder::new().name("symheap-status".into()).spawn(answer);
    }
}
