//! Another timeout for some of a communicator's calls.

use std::{ops::Range, sync::Arc, time::Duration};

use super::{Communicator, recorder::Recorder};
use crate::{
    process::Moment,
    types::{Result, check_timeout},
};

impl Communicator {
    /// Gives the calls that are made while the guard lives this timeout instead of the runtime's,
    /// even if they run later. Local.
    ///
    /// A longer one also covers this rank's steps on the host, and makes other ranks wait that long
    /// for this one. So it is enough that the rank which will be late asks for it.
    ///
    /// ```
    /// # use symheap::*;
    /// # let runtime = Runtime::builder().backend(Backend::Sim).init(ThreadBootstrap::alone())?;
    /// # let (communicator, stream) = (runtime.world().communicator().create()?, runtime.stream()?);
    /// # let write_checkpoint = || {};
    /// let guard = communicator.timeout(std::time::Duration::from_secs(600))?;
    /// if communicator.group().rank() == 0 {
    ///     write_checkpoint();
    /// }
    /// communicator.barrier(BarrierMode::Hybrid, &stream)?;
    /// drop(guard);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn timeout(&self, timeout: Duration) -> Result<TimeoutGuard> {
        let _open = self.group.context().enter()?;
        let first_call = self.recorder.order.enqueued();
        let id = self.recorder.timeouts.lock().open(check_timeout(timeout)?, first_call);
        Ok(TimeoutGuard { recorder: Arc::clone(&self.recorder), id })
    }
}

/// From [`Communicator::timeout`]. Where several live, the latest holds.
#[must_use = "dropping it brings the usual timeout back"]
pub struct TimeoutGuard {
    recorder: Arc<Recorder>,
    id: u64,
}

impl Drop for TimeoutGuard {
    fn drop(&mut self) {
        if !self.recorder.is_in_forked_child() {
            self.recorder.timeouts.lock().close(self.id, self.recorder.order.enqueued());
        }
    }
}

/// The timeouts that a communicator's guards have asked for, oldest first.
#[derive(Default)]
pub(super) struct Timeouts {
    requests: Vec<Request>,
    next_id: u64,
    /// The timeout of each guard that was dropped of late, and when.
    dropped: Vec<(Duration, Moment)>,
}

struct Request {
    id: u64,
    timeout: Duration,
    /// Unknown once someone else's graph holds calls, since its replays cannot be counted.
    calls: Option<Range<u64>>,
    closed: Option<Moment>,
}

impl Timeouts {
    fn open(&mut self, timeout: Duration, first_call: Option<u64>) -> u64 {
        self.next_id += 1;
        let calls = first_call.map(|first| first..u64::MAX);
        self.requests.push(Request { id: self.next_id, timeout, calls, closed: None });
        self.next_id
    }

    fn close(&mut self, id: u64, end: Option<u64>) {
        for request in self.requests.iter_mut().filter(|request| request.id == id) {
            request.calls = request.calls.take().zip(end).map(|(calls, end)| calls.start..end);
            request.closed = Some(Moment::now());
            self.dropped.retain(|&(timeout, _)| timeout > request.timeout);
            self.dropped.push((request.timeout, Moment::now()));
        }
        self.requests.retain(|own| own.calls.as_ref().is_none_or(|calls| !calls.is_empty()));
    }

    /// The timeout of `call`, which must be the earliest that has not finished, unless it is the
    /// usual one.
    pub fn of_call(&mut self, call: u64, usual: Duration) -> Option<Duration> {
        self.requests.retain(|request| match (&request.calls, request.closed) {
            (Some(calls), _) => call < calls.end,
            // Its calls may still be queued, and an early verdict is worse than a late one.
            (None, Some(closed)) => request.timeout > usual && closed.elapsed() < request.timeout,
            (None, None) => true,
        });
        let covers = |request: &&Request| request.calls.as_ref().is_none_or(|c| c.contains(&call));
        self.requests.iter().rfind(covers).map(|request| request.timeout)
    }

    /// The longest that the rank asks for. After a guard, it has the `usual` time to make its next
    /// call, however long others have waited by then.
    pub fn longest(&mut self, usual: Duration) -> Option<Duration> {
        self.dropped.retain(|(_, since)| since.elapsed() < usual);
        let open = self.requests.iter().filter(|own| own.closed.is_none()).map(|own| own.timeout);
        open.chain(self.dropped.iter().map(|&(timeout, _)| timeout)).max()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const USUAL: Duration = Duration::from_secs(30);

    fn seconds(timeouts: &mut Timeouts, call: u64) -> Option<u64> {
        timeouts.of_call(call, USUAL).map(|timeout| timeout.as_secs())
    }

    #[test]
    fn a_call_keeps_the_timeout_of_the_innermost_guard_under_which_it_was_made() {
        let mut timeouts = Timeouts::default();
        let outer = timeouts.open(Duration::from_secs(600), Some(1));
        let inner = timeouts.open(Duration::from_secs(5), Some(2));
        timeouts.close(inner, Some(3));
        assert_eq!(timeouts.longest(Duration::ZERO), Some(Duration::from_secs(600)));
        timeouts.close(outer, Some(4));
        assert_eq!(timeouts.longest(USUAL), Some(Duration::from_secs(600)));
        assert_eq!(timeouts.longest(Duration::ZERO), None);
        let found = [0, 1, 2, 3, 4].map(|call| seconds(&mut timeouts, call));
        assert_eq!(found, [None, Some(600), Some(5), Some(600), None]);
        assert!(timeouts.requests.is_empty());
    }

    #[test]
    fn where_calls_cannot_be_counted_only_a_longer_timeout_outlasts_its_guard() {
        for (asked, afterwards) in [(600, Some(600)), (5, None)] {
            let mut timeouts = Timeouts::default();
            let id = timeouts.open(Duration::from_secs(asked), Some(0));
            timeouts.close(id, None);
            assert_eq!(seconds(&mut timeouts, 9), afterwards);
        }
    }
}
