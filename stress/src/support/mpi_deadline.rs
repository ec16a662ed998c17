//! A deadline for `MPI_Init` and `MPI_Finalize`, which wait for every rank and cannot be interrupted.

use std::time::Duration;

use serde_json::json;
use symheap::VerdictKind;

use super::{
    clock,
    failure::{Failure, Verdict, evidence},
    launcher::Launch,
    siblings::Siblings,
};

/// However short the timeout, the launcher needs time to start every rank.
const LEAST_TIME: Duration = Duration::from_secs(10);
const TIME_FOR_EACH_RANK: Duration = Duration::from_millis(100);
/// Once a rank has failed, a launcher ends the others within this time.
const TURN: Duration = Duration::from_secs(2);

#[derive(Clone, Copy)]
pub struct MpiDeadline {
    launch: &'static Launch,
    limit: Duration,
}

impl MpiDeadline {
    pub fn new(launch: &'static Launch, timeout: Duration) -> Self {
        let ranks = launch.size.and_then(|size| u32::try_from(size).ok()).unwrap_or(1);
        Self { launch, limit: timeout.max(LEAST_TIME).saturating_add(TIME_FOR_EACH_RANK * ranks) }
    }

    /// Leaves the first word to the watchdog, which knows more.
    pub fn after_the_watchdog(self) -> Self {
        Self { limit: self.limit.saturating_add(TURN), ..self }
    }

    /// Runs `work`, which is MPI's function `call`. If that takes too long, the process ends with the
    /// code that `report` gives.
    pub fn enforce<T>(
        self,
        call: &str,
        report: impl Fn(Failure) -> u8 + Sync,
        work: impl FnOnce() -> T,
    ) -> T {
        let mut overdue = None;
        let watch = |waited: Duration| {
            let Some(overtime) = waited.checked_sub(self.limit) else { return };
            let siblings = overdue.get_or_insert_with(|| Siblings::now(self.launch));
            if overtime >= self.turn(siblings) {
                let code = report(failure(call, waited, siblings.stopped.clone()));
                // SAFETY: `_exit` has no preconditions. Exit handlers could wait for MPI too.
                unsafe { libc::_exit(code.into()) }
            }
        };
        clock::watching(watch, work)
    }

    /// Ranks cannot agree on who reports, so they take turns: first one that can name a culprit, then
    /// rank 0, and then twice as many each time.
    fn turn(self, siblings: &Siblings) -> Duration {
        let rank = self.launch.rank.unwrap_or(0);
        match !siblings.stopped.is_empty() && siblings.running.first() == Some(&rank) {
            true => Duration::ZERO,
            false => TURN * (1 + (2 * rank + 1).ilog2()),
        }
    }
}

fn failure(call: &str, waited: Duration, stopped: Vec<usize>) -> Failure {
    let waited_s = waited.as_secs_f64();
    let wait = format!("{call} has not returned after {waited_s:.1} s");
    let (kind, message) = match stopped.is_empty() {
        false => (
            VerdictKind::Unresponsive,
            format!("unresponsive: rank(s) {stopped:?} are stopped, so {wait}"),
        ),
        true => (
            VerdictKind::Unknown,
            format!(
                "{wait}: a rank is stuck or cut off, and MPI does not tell which. If the launcher \
                 is just slow, raise --timeout"
            ),
        ),
    };
    let evidence = evidence(&json!({ "phase": call, "waited_s": waited_s }));
    let verdict = Verdict { kind: kind.name(), culprits: stopped, call: None, message, evidence };
    Failure::Hang(Box::new(verdict))
}
