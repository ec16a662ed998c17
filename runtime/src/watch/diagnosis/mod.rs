//! From all ranks' records to a verdict. It is pure, and knows nothing of planted faults.
//!
//! A *stall* is a call on a communicator, a rank's sends and receives, or a step on the host, in which
//! some ranks wait. A rank that has not come to it may itself wait in another stall, so the blame
//! follows such chains to their ends: the ranks that wait for nobody.

mod activity;
mod call;
mod chain;
mod step;
mod transfer;

use std::time::Duration;

use call::CallStall;
use chain::{End, Ends};
use step::StepStall;
use transfer::TransferStall;

use super::records::{Answer, Snapshot};
use crate::types::{Cause, Verdict, VerdictKind};

/// However busy the culprit is, nobody waits for more than this many timeouts.
const HARD_CAP: u32 = 10;

/// Where culprits differ in kind, the verdict takes the first of these that applies.
const GRAVITY: [VerdictKind; 7] = [
    VerdictKind::Died,
    VerdictKind::Unresponsive,
    VerdictKind::StuckInKernel,
    VerdictKind::StuckInLibrary,
    VerdictKind::SignalLost,
    VerdictKind::NotStarted,
    VerdictKind::NotIssued,
];

/// None while the job may still go on. `answers` has one entry for each rank.
pub(super) fn diagnose(answers: &[Answer], timeout: Duration) -> Option<Verdict> {
    let job = Job { answers, timeout };
    let (calls, transfers) = (CallStall::all(&job), TransferStall::all(&job));
    // Records that contradict each other need no waiting.
    let contradiction = (calls.iter().find_map(CallStall::contradiction))
        .or_else(|| transfers.iter().find_map(TransferStall::contradiction));
    if contradiction.is_some() {
        return contradiction;
    }
    let steps = StepStall::all(&job);
    let stalls: Vec<&dyn Stall> = (calls.iter().map(|stall| stall as &dyn Stall))
        .chain(transfers.iter().map(|stall| stall as &dyn Stall))
        .chain(steps.iter().map(|stall| stall as &dyn Stall))
        .collect();
    let mut verdict = combine(Ends::find(&job, &stalls)?);
    if verdict.kind == VerdictKind::Unknown {
        verdict.evidence.activities = activity::of_all(&job, &stalls);
    }
    Some(verdict)
}

/// The ranks of which only a probe of the device can tell whether they have queued the call: the
/// culprits, or without a verdict, those that are closing.
pub(super) fn unprobed(verdict: Option<&Verdict>, answers: &[Answer]) -> Vec<usize> {
    let is_plain = |cause: &&Cause| cause.kind == VerdictKind::NotIssued && cause.detail.is_none();
    let job = Job { answers, timeout: Duration::MAX };
    let has_lost_count = |&rank: &usize| {
        let mut states = job.snapshot(rank).into_iter().flat_map(|own| &own.communicators);
        states.any(|state| state.enqueued.is_none())
    };
    let mut suspects: Vec<usize> = match verdict {
        Some(Verdict { evidence, .. }) => (evidence.causes.iter().filter(is_plain))
            .flat_map(|cause| cause.ranks.iter().copied())
            .filter(has_lost_count)
            .collect(),
        None => {
            CallStall::all(&job).iter().flat_map(CallStall::closing_with_unknown_count).collect()
        }
    };
    suspects.retain(|&rank| job.snapshot(rank).is_some_and(|own| own.is_device_busy.is_none()));
    suspects.sort_unstable();
    suspects
}

/// The evidence is that of the gravest cause.
fn combine(Ends { mut ends, waiting }: Ends) -> Verdict {
    let gravity = |kind| GRAVITY.iter().position(|&own| own == kind).unwrap_or(GRAVITY.len());
    ends.sort_by_key(|end| gravity(end.cause.kind));
    let (mut causes, mut culprits) = (Vec::<Cause>::new(), Vec::new());
    for End { cause, .. } in &ends {
        let ranks: Vec<usize> =
            cause.ranks.iter().copied().filter(|rank| !culprits.contains(rank)).collect();
        culprits.extend(&ranks);
        match causes.iter_mut().find(|own| (own.kind, &own.detail) == (cause.kind, &cause.detail)) {
            Some(alike) => alike.ranks.extend(ranks),
            None if ranks.is_empty() => {}
            None => causes.push(Cause { ranks, ..cause.clone() }),
        }
    }
    culprits.sort_unstable();
    causes.iter_mut().for_each(|cause| cause.ranks.sort_unstable());

    let End { stall, cause, chain, .. } = ends.swap_remove(0);
    let mut verdict = stall.blame(cause.kind, culprits);
    let evidence = &mut verdict.evidence;
    evidence.waiting = waiting.into_iter().filter(|own| !verdict.culprits.contains(own)).collect();
    (evidence.causes, evidence.timeout_s) = (causes, stall.limit().as_secs_f64());
    if chain.len() > 1 {
        evidence.chain = chain;
    }
    verdict
}

struct Job<'a> {
    answers: &'a [Answer],
    timeout: Duration,
}

impl<'a> Job<'a> {
    fn snapshot(&self, rank: usize) -> Option<&'a Snapshot> {
        match &self.answers[rank] {
            Answer::Snapshot(snapshot) => Some(snapshot),
            _ => None,
        }
    }

    fn snapshots(&self) -> impl Iterator<Item = (usize, &'a Snapshot)> {
        (0..self.answers.len()).filter_map(|rank| Some((rank, self.snapshot(rank)?)))
    }
}

/// A place in which some ranks wait for others.
trait Stall {
    /// The ranks that wait here, ascending.
    fn waiters(&self) -> &[usize];

    /// The members that have not come, or do not answer.
    fn absent(&self) -> &[usize];

    fn waited(&self) -> Duration;

    /// How long they may wait.
    fn limit(&self) -> Duration;

    /// Whether a waiter has given up already.
    fn has_expired(&self) -> bool {
        false
    }

    /// Whether the wait ends by itself, with an error that names the absent ranks.
    fn is_bounded(&self) -> bool {
        false
    }

    fn is_on_host(&self) -> bool {
        false
    }

    /// Whether it is one rank's sends and receives, in which there is no majority.
    fn is_pairwise(&self) -> bool {
        false
    }

    /// Whether an absent rank will never come, whatever else it waits for.
    fn is_closed_on(&self, _rank: usize) -> bool {
        false
    }

    /// Completes "rank 1 waits for rank 2 ...".
    fn place(&self) -> String;

    /// For an absent rank that answers.
    fn cause_of_absence(&self, rank: usize) -> Cause;

    /// The faults of members that have come. If none is absent, there must be one.
    fn causes_within(&self) -> Vec<Cause>;

    /// A verdict with the evidence that this place has.
    fn blame(&self, kind: VerdictKind, culprits: Vec<usize>) -> Verdict;
}

#[cfg(test)]
mod tests;
