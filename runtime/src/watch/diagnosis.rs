//! From all ranks' records to a verdict. It is pure, and knows nothing of planted faults.
//!
//! No rank finishes a call before all have started it, so on a stalled communicator only the earliest
//! call in which someone waits matters. Whoever has not started it is at fault, unless that rank is
//! itself waiting on another communicator. If all have started, the fault is inside the kernels.

use std::{collections::BTreeMap, time::Duration};

use super::records::{
    Answer, CallRecord, CommunicatorId, CommunicatorState, HostWait, Snapshot, Wait,
};
use crate::types::{Evidence, Verdict, VerdictKind};

/// However busy the culprit is, nobody waits for more than this many timeouts.
pub(super) const HARD_CAP: u32 = 10;

/// None while the job may still go on. `answers` has one entry for each rank.
pub(super) fn diagnose(answers: &[Answer], timeout: Duration) -> Option<Verdict> {
    let job = Job { answers, timeout };
    let mut ids: Vec<CommunicatorId> = (job.snapshots().flat_map(|(_, rank)| &rank.communicators))
        .filter(|state| !state.waits.is_empty())
        .map(|state| state.id)
        .collect();
    ids.sort_unstable();
    ids.dedup();
    let stalls: Vec<Stall> = ids.into_iter().filter_map(|id| Stall::of(&job, id)).collect();

    // Records that contradict each other need no waiting.
    if let Some(verdict) = stalls.iter().find_map(Stall::contradiction) {
        return Some(verdict);
    }
    let overdue: Vec<&Stall> = stalls.iter().filter(|stall| stall.is_overdue()).collect();
    let overdue_on_host = job
        .host_waits()
        .filter(|(_, wait)| wait.waited >= wait.limit.min(timeout))
        .max_by_key(|(_, wait)| (wait.is_unbounded, wait.waited));
    if overdue.is_empty() && overdue_on_host.is_none() {
        return None;
    }
    let on_host = |kind, culprits: Vec<usize>| {
        let waited_s = overdue_on_host.map_or(0.0, |(_, wait)| wait.waited.as_secs_f64());
        let phase = overdue_on_host.map(|(_, wait)| wait.step.clone());
        let waiting =
            job.host_waits().map(|(rank, _)| rank).filter(|r| !culprits.contains(r)).collect();
        Verdict::new(
            kind,
            culprits,
            None,
            Evidence { phase, waiting, waited_s, ..Evidence::default() },
        )
    };
    let is_awaited =
        |rank| stalls.iter().any(|stall| stall.waits().any(|(_, wait)| wait.peer == rank));
    let absence = |rank: usize| match answers[rank] {
        Answer::Gone => Some(VerdictKind::Died),
        Answer::Left if is_awaited(rank) => Some(VerdictKind::Died),
        Answer::Silent => Some(VerdictKind::Unresponsive),
        _ => None,
    };
    for kind in [VerdictKind::Died, VerdictKind::Unresponsive] {
        let culprits: Vec<usize> =
            (0..answers.len()).filter(|&rank| absence(rank) == Some(kind)).collect();
        if !culprits.is_empty() {
            return Some(match overdue.first() {
                Some(stall) => stall.blame(kind, culprits),
                None => on_host(kind, culprits),
            });
        }
    }

    let Some(first) = overdue.first() else {
        // A step with a deadline of its own names the missing ranks itself.
        let (_, wait) =
            overdue_on_host.filter(|(_, wait)| wait.is_unbounded && wait.waited >= wait.limit)?;
        let is_elsewhere =
            |rank: &Snapshot| rank.host_waits.iter().all(|own| own.step != wait.step);
        let culprits = job.snapshots().filter(|(_, rank)| is_elsewhere(rank)).map(|(rank, _)| rank);
        return Some(on_host(VerdictKind::Unknown, culprits.collect()));
    };
    let Some((stall, verdict)) = stalls.iter().find_map(|stall| Some((stall, stall.root_cause()?)))
    else {
        // Each communicator waits for ranks that are stuck on another.
        return Some(first.blame(VerdictKind::Unknown, Vec::new()));
    };
    let is_advancing =
        |&rank: &usize| job.snapshot(rank).is_some_and(|rank| rank.idle_for < timeout);
    let may_wait = !verdict.culprits.is_empty() && verdict.culprits.iter().all(is_advancing);
    let must_end = overdue.iter().chain([&stall]).any(|stall| stall.cannot_go_on());
    (must_end || !may_wait).then_some(verdict)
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

    fn host_waits(&self) -> impl Iterator<Item = (usize, &'a HostWait)> {
        self.snapshots().flat_map(|(rank, own)| own.host_waits.iter().map(move |wait| (rank, wait)))
    }
}

/// One communicator on which some rank waits.
struct Stall<'a> {
    job: &'a Job<'a>,
    members: BTreeMap<usize, &'a CommunicatorState>,
    call: u64,
}

impl<'a> Stall<'a> {
    fn of(job: &'a Job<'a>, id: CommunicatorId) -> Option<Self> {
        let state = |rank: &'a Snapshot| rank.communicators.iter().find(|state| state.id == id);
        let members: BTreeMap<_, _> =
            job.snapshots().filter_map(|(rank, own)| Some((rank, state(own)?))).collect();
        let waiting = members.values().filter(|state| !state.waits.is_empty());
        let call = waiting.filter_map(|state| state.started.checked_sub(1)).min()?;
        Some(Self { job, members, call })
    }

    fn ranks_where(&self, test: impl Fn(usize, &CommunicatorState) -> bool) -> Vec<usize> {
        self.members
            .iter()
            .filter(|(rank, state)| test(**rank, state))
            .map(|(&rank, _)| rank)
            .collect()
    }

    fn is_overdue(&self) -> bool {
        self.members.values().any(|state| state.expired || state.stalled_for >= self.job.timeout)
    }

    fn cannot_go_on(&self) -> bool {
        self.members
            .values()
            .any(|state| state.expired || state.stalled_for >= self.job.timeout * HARD_CAP)
    }

    fn record(&self, state: &'a CommunicatorState) -> Option<&'a CallRecord> {
        state.calls.iter().find(|call| call.number == self.call)
    }

    /// The waits inside the call.
    fn waits(&self) -> impl Iterator<Item = (usize, &'a Wait)> {
        let inside = self.members.iter().filter(|(_, state)| state.started == self.call + 1);
        inside.flat_map(|(&rank, state)| state.waits.iter().map(move |wait| (rank, wait)))
    }

    fn contradiction(&self) -> Option<Verdict> {
        let skipped = |state: &CommunicatorState| {
            state
                .calls
                .iter()
                .find(|call| call.operation.is_none() && call.number >= self.call)
                .map(|call| call.number)
        };
        if let Some(call) = self.members.values().filter_map(|state| skipped(state)).min() {
            let culprits = self.ranks_where(|_, state| skipped(state) == Some(call));
            return Some(Verdict {
                call: Some(call),
                ..self.blame(VerdictKind::CallSkipped, culprits)
            });
        }
        // A rank that is still to come could change who the minority is. One that is silent, or whose
        // answer is older than the communicator, is not even among the members.
        let all_came = (self.members.values())
            .all(|state| state.started > self.call && state.group_size <= self.members.len());
        if all_came || self.is_overdue() { self.mismatch() } else { None }
    }

    fn mismatch(&self) -> Option<Verdict> {
        type Field = (&'static str, fn(&CallRecord) -> String);
        const FIELDS: [Field; 8] = [
            ("operation", |call| {
                call.operation.map_or("none", |operation| operation.name()).into()
            }),
            ("dtype", |call| call.dtype.map_or("none", |dtype| dtype.name()).into()),
            ("pattern", |call| call.pattern.to_string()),
            ("hidden", |call| call.hidden.to_string()),
            ("count", |call| call.count.to_string()),
            ("method", |call| call.method.map_or("none", |method| method.name()).into()),
            ("fp32_acc", |call| call.fp32_acc.to_string()),
            ("buffers", |call| format!("placement {:#x}", call.fingerprint)),
        ];
        FIELDS.into_iter().find_map(|(field, value_of)| {
            let mut by_value: BTreeMap<String, Vec<usize>> = BTreeMap::new();
            for (&rank, call) in
                self.members.iter().filter_map(|(rank, state)| Some((rank, self.record(state)?)))
            {
                by_value.entry(value_of(call)).or_default().push(rank);
            }
            let mut values = Vec::from_iter(by_value);
            values.sort_by_key(|(_, ranks)| std::cmp::Reverse(ranks.len()));
            let is_tie = values.get(1)?.1.len() == values[0].1.len();
            let minority = values.iter().skip(usize::from(!is_tie));
            let mut culprits: Vec<usize> = minority.flat_map(|(_, ranks)| ranks).copied().collect();
            culprits.sort_unstable();
            let mut verdict = self.blame(VerdictKind::ArgumentsDiffer, culprits);
            (verdict.evidence.field, verdict.evidence.values) = (Some(field.into()), values);
            Some(verdict)
        })
    }

    /// None if the ranks that are missing here are all waiting on other communicators.
    fn root_cause(&self) -> Option<Verdict> {
        let absent = self.ranks_where(|_, state| state.started <= self.call);
        if absent.is_empty() {
            return Some(self.cause_inside_the_kernels());
        }
        let waits_for_nobody = |rank: &usize| {
            self.job
                .snapshot(*rank)
                .is_some_and(|own| own.communicators.iter().all(|c| c.waits.is_empty()))
        };
        let kind_of = |rank: &usize| match self.members[rank] {
            state if state.finished.is_some_and(|finished| finished < state.started) => {
                VerdictKind::StuckInKernel
            }
            CommunicatorState { enqueued: Some(queued), .. } if *queued > self.call => {
                VerdictKind::NotStarted
            }
            CommunicatorState { enqueued: Some(_), .. } => VerdictKind::NotIssued,
            _ => VerdictKind::Unknown,
        };
        let roots: Vec<usize> = absent.into_iter().filter(waits_for_nobody).collect();
        let kind = kind_of(roots.first()?);
        Some(self.blame(
            if roots.iter().all(|rank| kind_of(rank) == kind) {
                kind
            } else {
                VerdictKind::Unknown
            },
            roots,
        ))
    }

    fn cause_inside_the_kernels(&self) -> Verdict {
        // A transport that stands still also holds up all that its rank has sent.
        if let Some((_, wait)) = self.waits().find(|(_, wait)| wait.is_for_transport) {
            let stalled = self.ranks_where(|_, own| own.waits.iter().any(|w| w.is_for_transport));
            let mut verdict = self.blame(VerdictKind::StuckInKernel, stalled);
            verdict.evidence.phase = Some(wait.phase().into());
            return verdict;
        }
        if let Some((waiter, wait)) =
            self.waits().find(|&(waiter, wait)| self.was_sent(waiter, wait))
        {
            let mut verdict = self.blame(VerdictKind::SignalLost, vec![wait.peer]);
            describe(&mut verdict.evidence, waiter, wait);
            return verdict;
        }
        let is_running = |rank: usize, state: &CommunicatorState| {
            let has_no_wait = |wait: &Wait| state.waits.iter().all(|own| own.block != wait.block);
            self.waits().any(|(_, wait)| wait.peer == rank && has_no_wait(wait))
        };
        let running = self.ranks_where(is_running);
        let is_known =
            !running.is_empty() && running.iter().all(|rank| self.members[rank].finished.is_some());
        self.blame(
            if is_known { VerdictKind::StuckInKernel } else { VerdictKind::Unknown },
            running,
        )
    }

    /// Whether the awaited rank is past the point at which it sends what `wait` is for.
    fn was_sent(&self, waiter: usize, wait: &Wait) -> bool {
        let Some(sender) = self.members.get(&wait.peer) else { return false };
        let has_left = sender.started > self.call + 1
            || (sender.waits.is_empty()
                && sender.finished.is_some_and(|finished| finished > self.call));
        let is_further = |own: &Wait| match (&wait.rail, &own.rail) {
            (Some((flag, _)), Some((_, sent))) if own.round == wait.round => {
                sent.contains(&(waiter, *flag))
            }
            _ => (own.round, own.phase) > (wait.round, wait.phase),
        };
        has_left || sender.waits.iter().any(|own| own.block == wait.block && is_further(own))
    }

    fn blame(&self, kind: VerdictKind, culprits: Vec<usize>) -> Verdict {
        let innocent = |rank| !culprits.contains(&rank);
        let mut witnesses =
            self.members.iter().filter(|(rank, _)| innocent(**rank)).chain(&self.members);
        let call = witnesses
            .find_map(|(_, state)| self.record(state).filter(|call| call.operation.is_some()));
        let mut evidence = Evidence {
            operation: call.and_then(|call| call.operation),
            method: call.and_then(|call| call.method),
            waiting: self.ranks_where(|rank, state| innocent(rank) && !state.waits.is_empty()),
            waited_s: self
                .members
                .values()
                .map(|state| state.stalled_for.as_secs_f64())
                .fold(0.0, f64::max),
            ..Evidence::default()
        };
        let closest =
            self.waits().min_by_key(|&(rank, wait)| (innocent(wait.peer), !innocent(rank)));
        if let Some((waiter, wait)) = closest {
            describe(&mut evidence, waiter, wait);
        }
        Verdict::new(kind, culprits, Some(self.call), evidence)
    }
}

fn describe(evidence: &mut Evidence, waiter: usize, wait: &Wait) {
    (evidence.waiter, evidence.awaited, evidence.phase) =
        (Some(waiter), Some(wait.peer), Some(wait.phase().into()));
    (evidence.expected, evidence.seen) = (Some(wait.expected), Some(wait.seen));
}

#[cfg(test)]
mod tests;
