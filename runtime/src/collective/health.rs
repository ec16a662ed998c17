//! Asking a communicator how it is doing.

use std::{sync::atomic::Ordering, time::Duration};

use super::{Communicator, device_state::DeviceState};
use crate::{
    bootstrap::WaitWatcher,
    stream::Stream,
    types::{Error, Result},
    watch::{CommunicatorState, TransferWait, WaitMatrix, Watched},
};

impl Communicator {
    /// Waits for `stream`, then tells whether the calls on it succeeded.
    pub fn synchronize(&self, stream: &Stream) -> Result<()> {
        stream.synchronize()?;
        match self.poll_error() {
            // The watchdogs can say more than who was waiting.
            Some(Error::Timeout(wait))
                if wait.call.is_some() || wait.phase == TransferWait::PHASE =>
            {
                let context = self.group.context();
                context
                    .watchdog
                    .shared
                    .await_verdict(&context.interrupt)
                    .and(Err(Error::Timeout(wait)))
            }
            error => error.map_or(Ok(()), Err),
        }
    }

    /// The failure that has ended this communicator, if any. It does not wait.
    ///
    /// The outputs of the call that failed, and of all later ones, are undefined.
    pub fn poll_error(&self) -> Option<Error> {
        let context = self.group.context();
        context.lifetimes.process.refuse_child().err().or_else(|| {
            let own = (self.recorder.is_aborted().then_some(Error::Aborted))
                .or_else(|| self.recorder.expired_wait().map(Error::Timeout));
            // Read second, since a verdict that comes just now causes those.
            self.recorder.refusal().or_else(|| context.watchdog.shared.check().err().or(own))
        })
    }

    /// This rank's flight recorder: the latest calls, and where its kernel is waiting. Local, and
    /// safe to call from another thread while the communicator hangs.
    pub fn dump_state(&self) -> CommunicatorState {
        let is_rank = !self.recorder.is_in_forked_child();
        is_rank.then(|| self.recorder.state(true)).flatten().unwrap_or_default()
    }

    /// Makes this rank's kernels stop waiting for peers, and fails all further calls. That also ends
    /// a vote in progress on its group, and this rank's communicators on groups split from that one.
    pub fn abort(&self) {
        if !self.recorder.is_in_forked_child() {
            self.recorder.abort();
            self.group.context().watchdog.shared.abort_splits(self.group.exchange().channel());
        }
    }

    /// Promises that this rank makes no further call on it, so that ranks which wait for one get a
    /// verdict at once. [`destroy`](Self::destroy) does this itself: it is for programs that take
    /// collective steps of their own to close.
    pub fn announce_closing(&self) {
        self.recorder.is_closing.store(true, Ordering::Release);
    }

    /// How long the members have waited for each other so far, and so who is late. Collective.
    pub fn waits(&self) -> Result<WaitMatrix> {
        self.group.context().lifetimes.process.refuse_child()?;
        let started = self.dump_state().started;
        // SAFETY: the recorder owns that state.
        let slots =
            unsafe { DeviceState::waiting_by_slot(self.group.context(), self.recorder.watch()) };
        let own = slots.and_then(|slots| Ok((self.recorder.waited()?, started, slots)));
        let all = self.group.exchange().vote("gather waiting times", own)?;
        let row = |(waits, ..): &(Vec<(usize, Duration)>, u64, Vec<u64>)| {
            let mut row = vec![Duration::ZERO; all.len()];
            waits.iter().for_each(|&(peer, time)| row[peer] += time);
            row
        };
        let (waited, calls) = (all.iter().map(row).collect(), all[0].1);
        let slots_ns = all.into_iter().map(|(.., slots)| slots).collect();
        Ok(WaitMatrix { waited, calls, slots_ns, backend: self.group.context().backend })
    }
}
