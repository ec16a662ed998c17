//! The sends and receives in which one rank waits.
//!
//! They have no call number. The word that a block awaits tells which side of a message it is, and
//! how far that has come: kernels/cuda/transfer/channel.cuh.

use std::time::Duration;

use symheap_kernels::abi::ChannelWord;

use super::{Job, Stall};
use crate::{
    types::{Cause, Evidence, Operation, Verdict, VerdictKind},
    watch::records::{CommunicatorState, TransferWait},
};

const SETTLED: Duration = Duration::from_millis(200);

pub(super) struct TransferStall<'a> {
    job: &'a Job<'a>,
    waiter: [usize; 1],
    state: &'a CommunicatorState,
    absent: Vec<usize>,
}

impl<'a> TransferStall<'a> {
    pub fn all(job: &'a Job<'a>) -> Vec<Self> {
        let states = job.snapshots().flat_map(|(rank, own)| {
            own.communicators
                .iter()
                .filter(|own| own.waits_in_transfer())
                .map(move |own| (rank, own))
        });
        states.map(|(rank, state)| Self::of(job, rank, state)).collect()
    }

    fn of(job: &'a Job<'a>, rank: usize, state: &'a CommunicatorState) -> Self {
        let mut stall = Self { job, waiter: [rank], state, absent: Vec::new() };
        let is_alone = |wait: &&TransferWait| stall.other_side(wait).next().is_none();
        let mut absent: Vec<usize> =
            stall.for_peers().filter(is_alone).map(|own| own.peer).collect();
        absent.sort_unstable();
        absent.dedup();
        stall.absent = absent;
        stall
    }

    fn for_peers(&self) -> impl Iterator<Item = &'a TransferWait> + use<'a> {
        self.state.transfers.iter().filter(|wait| wait.operation().is_some())
    }

    fn state_of(&self, rank: usize) -> Option<&'a CommunicatorState> {
        self.job.snapshot(rank)?.communicators.iter().find(|own| own.id == self.state.id)
    }

    /// The peer's waits in the same message.
    fn other_side(&self, wait: &'a TransferWait) -> impl Iterator<Item = &'a TransferWait> {
        let theirs = self.state_of(wait.peer).filter(|own| own.waits_in_transfer());
        theirs.into_iter().flat_map(|own| &own.transfers).filter(move |own| {
            own.peer == self.waiter[0]
                && own.operation().is_some_and(|is| Some(is) != wait.operation())
        })
    }

    /// A sender that has been granted another size needs no timeout.
    pub fn contradiction(&self) -> Option<Verdict> {
        let (wait, [sent, granted]) = self.for_peers().find_map(|wait| {
            let words @ [sent, granted] = [wait.expected, wait.seen].map(ChannelWord);
            let is_grant = |word: ChannelWord| word.kind() == ChannelWord::GRANT;
            let is_this_grant =
                is_grant(sent) && is_grant(granted) && sent.count() == granted.count();
            // The record's two words are not written together, so a fresh one may mix two looks.
            let is_settled = self.waited() >= SETTLED && self.other_side(wait).next().is_some();
            (is_this_grant && is_settled && sent != granted).then_some((wait, words))
        })?;
        let mut culprits = vec![self.waiter[0], wait.peer];
        culprits.sort_unstable();
        culprits.dedup();
        let mut verdict = self.blame(VerdictKind::ArgumentsDiffer, culprits);
        verdict.evidence.field = Some("bytes".into());
        verdict.evidence.values = vec![
            (format!("{} sent", sent.payload()), self.waiter.into()),
            (format!("{} expected", granted.payload()), vec![wait.peer]),
        ];
        Some(verdict)
    }

    /// Of a wait whose other side waits too: the rank whose word has not arrived.
    fn sender_of_lost_word(&self, wait: &'a TransferWait) -> usize {
        let (rank, awaited) = (self.waiter[0], ChannelWord(wait.expected));
        // A sender that awaits the credit for the very chunk that is awaited has announced it.
        let is_same_chunk = |own: &TransferWait| {
            let theirs = ChannelWord(own.expected);
            theirs.count() == awaited.count()
                && theirs.kind().min(awaited.kind()) != ChannelWord::GRANT
        };
        let is_arrival_lost = self.other_side(wait).any(is_same_chunk);
        let is_sender = wait.operation() == Some(Operation::Send);
        if is_arrival_lost == is_sender { rank } else { wait.peer }
    }
}

impl Stall for TransferStall<'_> {
    fn waiters(&self) -> &[usize] {
        &self.waiter
    }

    fn absent(&self) -> &[usize] {
        &self.absent
    }

    fn waited(&self) -> Duration {
        self.state.stalled_for
    }

    fn limit(&self) -> Duration {
        let asked = self.job.snapshot(self.waiter[0]).and_then(|own| own.longest_timeout);
        asked.unwrap_or(self.job.timeout)
    }

    fn has_expired(&self) -> bool {
        self.state.expired
    }

    fn is_pairwise(&self) -> bool {
        true
    }

    fn place(&self) -> String {
        let has = |operation| self.for_peers().any(|wait| wait.operation() == Some(operation));
        match (has(Operation::Send), has(Operation::Recv)) {
            (true, false) => "in a send",
            (false, true) => "in a receive",
            _ => "in sends and receives",
        }
        .into()
    }

    fn cause_of_absence(&self, rank: usize) -> Cause {
        let never = |detail: &str| Cause::new(VerdictKind::NotIssued, vec![rank]).because(detail);
        let awaited = self.for_peers().filter(|wait| wait.peer == rank);
        let is_closing = self.job.snapshot(rank).is_some_and(|own| own.is_closing);
        match (self.state_of(rank), awaited.map(|wait| ChannelWord(wait.expected).kind()).min()) {
            (state, _) if is_closing || state.is_some_and(|own| own.is_closing) => {
                Cause::closed(vec![rank])
            }
            (None, _) => never("it has dropped the communicator"),
            (Some(state), _) if state.is_aborted => never("it has aborted the communicator"),
            (_, Some(ChannelWord::GRANT)) => never("it has not started the matching receive"),
            (_, Some(ChannelWord::ARRIVAL)) => never("it has not started the matching send"),
            _ => Cause::new(VerdictKind::StuckInKernel, vec![rank]),
        }
    }

    fn causes_within(&self) -> Vec<Cause> {
        // A transport that stands still also holds up all that its rank has sent.
        if self.for_peers().count() < self.state.transfers.len() {
            return vec![Cause::new(VerdictKind::StuckInKernel, self.waiter.into())];
        }
        let matched = self.for_peers().filter(|wait| !self.absent.contains(&wait.peer));
        let lost = |wait| Cause::new(VerdictKind::SignalLost, vec![self.sender_of_lost_word(wait)]);
        matched.map(lost).collect()
    }

    fn blame(&self, kind: VerdictKind, culprits: Vec<usize>) -> Verdict {
        let waits = self.state.transfers.iter();
        let wait = waits.min_by_key(|wait| !culprits.contains(&wait.peer));
        let evidence = Evidence {
            operation: wait.and_then(TransferWait::operation),
            phase: Some(TransferWait::PHASE.into()),
            waiter: Some(self.waiter[0]),
            awaited: wait.map(|wait| wait.peer),
            expected: wait.map(|wait| wait.expected),
            seen: wait.map(|wait| wait.seen),
            waiting: self.waiter.into_iter().filter(|own| !culprits.contains(own)).collect(),
            waited_s: self.waited().as_secs_f64(),
            ..Evidence::default()
        };
        Verdict::new(kind, culprits, None, evidence)
    }
}
