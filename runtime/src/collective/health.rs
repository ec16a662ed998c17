//! Asking a communicator how it is doing.

use std::time::Duration;

use super::Communicator;
use crate::{
    bootstrap::WaitWatcher,
    stream::Stream,
    types::{Error, Result},
    watch::{CommunicatorState, WaitMatrix, Watched},
};

impl Communicator {
    /// Waits for `stream`, then tells whether the calls on it succeeded.
    pub fn synchronize(&self, stream: &Stream) -> Result<()> {
        stream.synchronize()?;
        match self.poll_error() {
            // The watchdogs can say more than who was waiting.
            Some(Error::Timeout(wait)) if wait.call.is_some() => {
                self.group.context().watchdog.shared.await_verdict().and(Err(Error::Timeout(wait)))
            }
            error => error.map_or(Ok(()), Err),
        }
    }

    /// The failure that has ended this communicator, if any. It does not wait.
    ///
    /// The outputs of the call that failed, and of all later ones, are undefined.
    pub fn poll_error(&self) -> Option<Error> {
        (self.group.context().watchdog.shared.check().err())
            .or_else(|| self.recorder.is_aborted().then_some(Error::Aborted))
            .or_else(|| self.recorder.expired_wait().map(Error::Timeout))
    }

    /// This rank's flight recorder: the latest calls, and where its kernel is waiting. Local, and
    /// safe to call from another thread while the communicator hangs.
    pub fn dump_state(&self) -> CommunicatorState {
        self.recorder.state(true).unwrap_or_default()
    }

    /// Makes this rank's kernels stop waiting for peers, and fails all further calls.
    pub fn abort(&self) {
        self.recorder.abort();
    }

    /// How long the members have waited for each other so far, and so who is late. Collective.
    pub fn waits(&self) -> Result<WaitMatrix> {
        let started = self.dump_state().started;
        let all = self
            .group
            .exchange()
            .vote("gather waiting times", self.recorder.waited().map(|own| (own, started)))?;
        let row = |(waits, _): &(Vec<(usize, Duration)>, u64)| {
            let mut row = vec![Duration::ZERO; all.len()];
            waits.iter().for_each(|&(peer, time)| row[peer] += time);
            row
        };
        Ok(WaitMatrix { waited: all.iter().map(row).collect(), calls: all[0].1 })
    }
}
