//! A call on a communicator in which some ranks wait.
//!
//! No rank finishes a call before all have started it, so on a stalled communicator only the earliest
//! call in which someone waits matters. Whoever has not started it holds it up. If all have started,
//! the fault is inside the kernels.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use symheap_kernels::abi::Phase;

use super::{Job, Stall};
use crate::{
    types::{Cause, Evidence, Verdict, VerdictKind},
    watch::records::{Answer, CallRecord, CommunicatorId, CommunicatorState, Snapshot, Wait},
};

pub(super) struct CallStall<'a> {
    job: &'a Job<'a>,
    id: CommunicatorId,
    /// Of the members that answer and still have the communicator.
    states: BTreeMap<usize, &'a CommunicatorState>,
    size: usize,
    call: u64,
    waiters: Vec<usize>,
    absent: Vec<usize>,
}

impl<'a> CallStall<'a> {
    pub fn all(job: &'a Job<'a>) -> Vec<Self> {
        let states = job.snapshots().flat_map(|(_, own)| &own.communicators);
        let ids: BTreeSet<_> = states.filter(|own| own.waits_in_call()).map(|own| own.id).collect();
        ids.into_iter().filter_map(|id| Self::of(job, id)).collect()
    }

    fn of(job: &'a Job<'a>, id: CommunicatorId) -> Option<Self> {
        let state = |own: &'a Snapshot| own.communicators.iter().find(|state| state.id == id);
        let states: BTreeMap<_, _> =
            job.snapshots().filter_map(|(rank, own)| Some((rank, state(own)?))).collect();
        let waiting = || states.iter().filter(|(_, state)| state.waits_in_call());
        let call = waiting().filter_map(|(_, state)| state.started.checked_sub(1)).min()?;
        let members = waiting().next()?.1.members.to_vec();
        let waiters = waiting().map(|(&rank, _)| rank).collect();
        let (size, absent) = (members.len(), Vec::new());
        let mut stall = Self { job, id, states, size, call, waiters, absent };

        let cannot_finish = stall.states.values().any(|state| state.started <= call);
        let awaited: BTreeSet<usize> = stall.waits().map(|(_, wait)| wait.peer).collect();
        let is_absent = |rank: &usize| match (stall.states.get(rank), &job.answers[*rank]) {
            (Some(state), _) => state.started <= call,
            (None, Answer::Silent | Answer::Gone) => true,
            (None, Answer::Abandoned) if cannot_finish => true,
            (None, _) if stall.final_count(*rank).flatten().is_some_and(|own| own <= call) => true,
            // It may have done its part before it let go of the communicator.
            (None, _) => awaited.contains(rank),
        };
        stall.absent = members.into_iter().filter(is_absent).collect();
        Some(stall)
    }

    fn ranks_where(&self, test: impl Fn(usize, &CommunicatorState) -> bool) -> Vec<usize> {
        let passing = self.states.iter().filter(|(rank, state)| test(**rank, state));
        passing.map(|(&rank, _)| rank).collect()
    }

    fn waiting_states(&self) -> impl Iterator<Item = &'a CommunicatorState> {
        self.waiters.iter().map(|rank| self.states[rank])
    }

    fn record(&self, state: &'a CommunicatorState) -> Option<&'a CallRecord> {
        state.calls.iter().find(|call| call.number == self.call)
    }

    /// The waits inside the call.
    fn waits(&self) -> impl Iterator<Item = (usize, &'a Wait)> {
        let is_inside =
            |own: &CommunicatorState| own.waits_in_call() && own.started == self.call + 1;
        let inside = self.states.iter().filter(move |(_, state)| is_inside(state));
        inside.flat_map(|(&rank, state)| state.waits.iter().map(move |wait| (rank, wait)))
    }

    /// A verdict that needs no timeout.
    pub fn contradiction(&self) -> Option<Verdict> {
        let skipped = |state: &CommunicatorState| {
            let is_skipped = |own: &&CallRecord| own.operation.is_none() && own.number >= self.call;
            state.calls.iter().find(is_skipped).map(|call| call.number)
        };
        if let Some(call) = self.states.values().filter_map(|state| skipped(state)).min() {
            let culprits = self.ranks_where(|_, state| skipped(state) == Some(call));
            let verdict = self.blame(VerdictKind::CallSkipped, culprits);
            return Some(Verdict { call: Some(call), ..verdict });
        }
        // A rank that is still to come could change who the minority is. One that is silent, or whose
        // answer is older than the communicator, has no state here.
        let all_came = self.absent.is_empty() && self.states.len() >= self.size;
        let is_overdue = self.has_expired() || self.waited() >= self.limit();
        if all_came || is_overdue { self.mismatch() } else { None }
    }

    fn mismatch(&self) -> Option<Verdict> {
        type Field = (&'static str, fn(&CallRecord) -> String);
        const FIELDS: [Field; 11] = [
            ("operation", |call| {
                call.operation.map_or("none", |operation| operation.name()).into()
            }),
            ("dtype", |call| call.dtype.map_or("none", |dtype| dtype.name()).into()),
            ("reduction", |call| call.reduction.map_or("none", |own| own.name()).into()),
            ("root", |call| call.root.map_or("none".into(), |root| root.to_string())),
            ("pattern", |call| call.pattern.to_string()),
            ("hidden", |call| call.hidden.to_string()),
            ("sharded_residual", |call| call.sharded_residual.to_string()),
            ("count", |call| call.count.to_string()),
            ("method", |call| call.method.map_or("none", |method| method.name()).into()),
            ("fp32_acc", |call| call.fp32_acc.to_string()),
            ("buffers", |call| format!("placement {:#x}", call.fingerprint)),
        ];
        FIELDS.into_iter().find_map(|(field, value_of)| {
            let mut by_value: BTreeMap<String, Vec<usize>> = BTreeMap::new();
            for (&rank, call) in
                self.states.iter().filter_map(|(rank, state)| Some((rank, self.record(state)?)))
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

    /// The waits whose sender is past the point at which it sends what they are for.
    fn lost_signals(&self) -> impl Iterator<Item = (usize, &'a Wait)> {
        self.waits().filter(|(_, wait)| {
            let Some(sender) = self.states.get(&wait.peer) else { return false };
            let has_left = sender.started > self.call + 1
                || (sender.waits.is_empty() && sender.finished > Some(self.call));
            let mut own = sender.waits.iter();
            has_left
                || match wait.phase {
                    // A put leaves in the tick before it is awaited, once all blocks have got there.
                    Phase::Network => own.len() > 0 && own.all(|own| own.order(wait).is_ge()),
                    _ => own.any(|own| own.block == wait.block && own.order(wait).is_gt()),
                }
        })
    }

    /// The ranks of which an awaited block waits for nobody.
    fn awaited_in_vain(&self) -> Vec<usize> {
        self.ranks_where(|rank, state| {
            let has_no_wait = |wait: &Wait| state.waits.iter().all(|own| own.block != wait.block);
            self.waits().any(|(_, wait)| wait.peer == rank && has_no_wait(wait))
        })
    }

    fn is_closing(&self, rank: usize) -> bool {
        self.job.snapshot(rank).is_some_and(|own| own.is_closing)
            || self.states.get(&rank).is_some_and(|state| state.is_closing)
    }

    /// For a rank that will queue no further call: how many it has queued, if that is known.
    fn final_count(&self, rank: usize) -> Option<Option<u64>> {
        match self.states.get(&rank) {
            Some(state) => self.is_closing(rank).then_some(state.enqueued),
            None => {
                let mut dropped = self.job.snapshot(rank)?.dropped.iter();
                let count = dropped.find(|(id, _)| *id == self.id).map(|&(_, enqueued)| enqueued);
                count.or(self.is_closing(rank).then_some(None))
            }
        }
    }

    /// The absent ranks that are closing, and may still have the call on their devices.
    pub fn closing_with_unknown_count(&self) -> impl Iterator<Item = usize> {
        let is_unknown = |&rank: &usize| self.final_count(rank) == Some(None);
        self.absent.iter().copied().filter(|&rank| self.is_closing(rank)).filter(is_unknown)
    }

    /// Whether an absent rank has work on its device that must come before the call, or is the call.
    fn has_queued(&self, rank: usize, state: &CommunicatorState) -> bool {
        let is_busy =
            || self.job.snapshot(rank).is_some_and(|own| own.is_device_busy == Some(true));
        state.enqueued.map_or_else(is_busy, |enqueued| enqueued > self.call)
    }
}

impl Stall for CallStall<'_> {
    fn waiters(&self) -> &[usize] {
        &self.waiters
    }

    fn absent(&self) -> &[usize] {
        &self.absent
    }

    fn waited(&self) -> Duration {
        self.waiting_states().map(|state| state.stalled_for).max().unwrap_or_default()
    }

    fn limit(&self) -> Duration {
        let asked = self.waiting_states().filter_map(|state| state.timeout);
        asked.max().unwrap_or(self.job.timeout)
    }

    fn has_expired(&self) -> bool {
        self.waiting_states().any(|state| state.expired)
    }

    fn is_closed_on(&self, rank: usize) -> bool {
        let is_drained = self.job.snapshot(rank).and_then(|own| own.is_device_busy) == Some(false);
        self.final_count(rank)
            .is_some_and(|count| count.map_or(is_drained, |enqueued| enqueued <= self.call))
    }

    fn place(&self) -> String {
        let record = self.waiting_states().find_map(|state| self.record(state));
        let name = record.and_then(|record| record.operation).map_or("", |own| own.name());
        format!("in call {} ({name})", self.call)
    }

    fn cause_of_absence(&self, rank: usize) -> Cause {
        let never = |detail| Cause::new(VerdictKind::NotIssued, vec![rank]).because(detail);
        match self.states.get(&rank) {
            None if self.is_closing(rank) => Cause::closed(vec![rank]),
            None => never("it has dropped the communicator"),
            Some(state) if state.is_aborted => never("it has aborted the communicator"),
            Some(_) if self.is_closed_on(rank) => Cause::closed(vec![rank]),
            Some(state) if state.is_running() => Cause::new(VerdictKind::StuckInKernel, vec![rank]),
            Some(state) if self.has_queued(rank, state) => {
                Cause::new(VerdictKind::NotStarted, vec![rank])
            }
            Some(_) => Cause::new(VerdictKind::NotIssued, vec![rank]),
        }
    }

    fn causes_within(&self) -> Vec<Cause> {
        let stuck = |ranks| Cause::new(VerdictKind::StuckInKernel, ranks);
        // A transport that stands still also holds up all that its rank has sent.
        let in_transport = self.ranks_where(|_, own| own.waits.iter().any(|w| w.is_for_transport));
        if !in_transport.is_empty() {
            return vec![stuck(in_transport)];
        }
        let frozen = self.ranks_where(|_, own| own.started == self.call + 1 && own.is_running());
        let mut causes = vec![stuck(frozen)];
        if self.absent.is_empty() {
            let aborted = self.ranks_where(|_, state| state.is_aborted);
            if !aborted.is_empty() {
                let cause = Cause::new(VerdictKind::NotIssued, aborted);
                return vec![cause.because("it has aborted the communicator")];
            }
            let senders: BTreeSet<usize> = self.lost_signals().map(|(_, wait)| wait.peer).collect();
            causes.push(if senders.is_empty() {
                let mut known = self.awaited_in_vain();
                known.retain(|rank| self.states[rank].finished.is_some());
                stuck(known)
            } else {
                Cause::new(VerdictKind::SignalLost, senders.into_iter().collect())
            });
        }
        causes.retain(|cause| !cause.ranks.is_empty());
        if causes.is_empty() && self.absent.is_empty() {
            causes.push(Cause::new(VerdictKind::Unknown, self.awaited_in_vain()));
        }
        causes
    }

    fn blame(&self, kind: VerdictKind, culprits: Vec<usize>) -> Verdict {
        let innocent = |rank| !culprits.contains(&rank);
        let mut witnesses =
            self.states.iter().filter(|(rank, _)| innocent(**rank)).chain(&self.states);
        let call = witnesses
            .find_map(|(_, state)| self.record(state).filter(|call| call.operation.is_some()));
        let mut evidence = Evidence {
            operation: call.and_then(|call| call.operation),
            method: call.and_then(|call| call.method),
            waiting: self.waiters.iter().copied().filter(|&rank| innocent(rank)).collect(),
            waited_s: self.waited().as_secs_f64(),
            ..Evidence::default()
        };
        let closest =
            self.waits().min_by_key(|&(rank, wait)| (innocent(wait.peer), !innocent(rank)));
        let lost = self.lost_signals().find(|_| kind == VerdictKind::SignalLost);
        if let Some((waiter, wait)) = lost.or(closest) {
            let in_transport = self.waits().map(|(_, own)| own).find(|own| own.is_for_transport);
            evidence.phase = Some(in_transport.unwrap_or(wait).phase().into());
            (evidence.waiter, evidence.awaited) = (Some(waiter), Some(wait.peer));
            (evidence.expected, evidence.seen) = (Some(wait.expected), Some(wait.seen));
        }
        Verdict::new(kind, culprits, Some(self.call), evidence)
    }
}
