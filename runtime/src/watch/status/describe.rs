//! From the ranks' snapshots to their status. It is pure.

use std::collections::{BTreeMap, BTreeSet};

use super::{JobStatus, RankState, RankStatus};
use crate::watch::{
    SUSPICION,
    records::{CommunicatorId, CommunicatorState, HostWait, Series, Snapshot},
};

/// A rank that did not answer has no snapshot.
pub(super) fn describe(hosts: &[String], snapshots: &[Option<Snapshot>]) -> JobStatus {
    let mut job = Job { snapshots, absent: BTreeMap::new() };
    let ranks = hosts.iter().enumerate().map(|(rank, host)| job.status_of(rank, host));
    JobStatus { ranks: ranks.collect() }
}

/// Where ranks wait for each other.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Meeting {
    Call { communicator: CommunicatorId, started: u64 },
    Step { series: Series, turn: u64 },
}

impl Meeting {
    fn is_reached_by(self, snapshot: &Snapshot) -> bool {
        match self {
            Self::Call { communicator, started } => (snapshot.communicators.iter())
                .any(|own| own.id == communicator && own.started >= started),
            Self::Step { series, turn } => snapshot.turns.get(&series) >= Some(&turn),
        }
    }
}

struct Job<'a> {
    snapshots: &'a [Option<Snapshot>],
    /// Worked out once for all that wait there.
    absent: BTreeMap<Meeting, Vec<usize>>,
}

impl Job<'_> {
    fn status_of(&mut self, rank: usize, host: &str) -> RankStatus {
        let status = |state, call, activity: &str| RankStatus {
            rank,
            host: host.into(),
            state,
            call,
            waits_for: Vec::new(),
            waited_s: None,
            activity: activity.into(),
        };
        let Some(Snapshot { communicators, host_waits, is_compiling, .. }) = &self.snapshots[rank]
        else {
            return status(RankState::Unresponsive, None, "it does not answer");
        };
        let call_of = |own: &CommunicatorState| own.started.checked_sub(1);
        let latest = communicators.iter().filter_map(call_of).max();
        let stuck = communicators.iter().filter(|own| own.waits_in_call());

        if let Some(own) = stuck.max_by_key(|own| own.stalled_for) {
            let activity = format!("{}, in the {} phase", operation(own), own.waits[0].phase());
            RankStatus {
                waits_for: self.awaited_by_kernel(rank, own),
                waited_s: Some(own.stalled_for.as_secs_f64()),
                ..status(RankState::Waiting, call_of(own), &activity)
            }
        } else if let Some(own) = communicators.iter().find(|own| own.waits_in_transfer()) {
            let peers: BTreeSet<usize> = own.transfers.iter().map(|wait| wait.peer).collect();
            RankStatus {
                waits_for: peers.into_iter().filter(|&peer| peer != rank).collect(),
                waited_s: Some(own.stalled_for.as_secs_f64()),
                ..status(RankState::Waiting, latest, "in sends or receives")
            }
        } else if let Some(wait) = host_waits.iter().max_by_key(|wait| wait.waited) {
            let HostWait { series, turn, ref members, .. } = *wait;
            RankStatus {
                waits_for: self.absent(Meeting::Step { series, turn }, || members.to_vec()).into(),
                waited_s: Some(wait.waited.as_secs_f64()),
                ..status(RankState::Waiting, latest, &format!("on the host, to {}", wait.step))
            }
        } else if let Some(own) = communicators.iter().find(|own| own.is_running()) {
            status(RankState::Running, call_of(own), operation(own))
        } else if communicators.iter().any(|own| own.enqueued > Some(own.started)) {
            status(RankState::Running, latest, "its next call is queued behind other work")
        } else if *is_compiling {
            status(RankState::Running, latest, "it is compiling a kernel")
        } else {
            status(RankState::Idle, latest, "it has no call queued")
        }
    }

    /// A block records only one of the ranks that it waits for. Once the call has stood still for
    /// longer than the answers lie apart, all that have not started it are known to be awaited too.
    fn awaited_by_kernel(&mut self, rank: usize, own: &CommunicatorState) -> Vec<usize> {
        let mut awaited: BTreeSet<usize> = own.waits.iter().map(|wait| wait.peer).collect();
        if own.stalled_for >= SUSPICION {
            let meeting = Meeting::Call { communicator: own.id, started: own.started };
            awaited.extend(self.absent(meeting, || own.members.to_vec()));
        }
        awaited.into_iter().filter(|&peer| peer != rank).collect()
    }

    fn absent(&mut self, meeting: Meeting, members: impl FnOnce() -> Vec<usize>) -> &[usize] {
        let is_absent = |&member: &usize| {
            !self.snapshots[member].as_ref().is_some_and(|own| meeting.is_reached_by(own))
        };
        let find = || members().into_iter().filter(is_absent).collect();
        self.absent.entry(meeting).or_insert_with(find)
    }
}

fn operation(state: &CommunicatorState) -> &'static str {
    state.calls.last().and_then(|call| call.operation).map_or("a call", |own| own.name())
}
