//! A collective step on the host in which some ranks wait: a vote, or a call into another library.

use std::{collections::BTreeMap, time::Duration};

use super::{Job, Stall};
use crate::{
    types::{Cause, Evidence, Verdict, VerdictKind},
    watch::records::{Answer, HostWait},
};

pub(super) struct StepStall<'a> {
    /// The wait that has lasted longest.
    longest: &'a HostWait,
    limit: Duration,
    size: usize,
    waiters: Vec<usize>,
    absent: Vec<usize>,
    /// The absent ranks that wait for the whole job to close, as no rank in this step has begun to.
    closed: Vec<usize>,
}

impl<'a> StepStall<'a> {
    pub fn all(job: &'a Job<'a>) -> Vec<Self> {
        let mut by_step: BTreeMap<_, Vec<(usize, &HostWait)>> = BTreeMap::new();
        for (rank, snapshot) in job.snapshots() {
            for wait in &snapshot.host_waits {
                by_step.entry((wait.series, wait.turn)).or_default().push((rank, wait));
            }
        }
        let stalls = by_step.values().filter_map(|waits| Self::of(job, waits));
        let mut stalls: Vec<Self> = stalls.collect();
        // A step that all have come to holds nobody up, unless it is inside a library and nothing
        // else explains that.
        let device_waits = job.snapshots().flat_map(|(_, own)| &own.communicators);
        let is_explained = stalls.iter().any(|stall| !stall.absent.is_empty())
            || device_waits.into_iter().any(|state| state.is_waiting());
        stalls.retain(|stall| !stall.absent.is_empty() || !(stall.is_bounded() || is_explained));
        stalls
    }

    fn of(job: &Job, waits: &[(usize, &'a HostWait)]) -> Option<Self> {
        let longest = waits.iter().map(|&(_, wait)| wait).max_by_key(|wait| wait.waited)?;
        let is_absent = |&rank: &usize| match &job.answers[rank] {
            Answer::Snapshot(own) => own.turns.get(&longest.series) < Some(&longest.turn),
            // It has come out of the library, and has since left in good order.
            Answer::Left => !longest.series.is_in_library,
            _ => true,
        };
        let members = longest.members.to_vec();
        let is_closing = |rank| job.snapshot(rank).is_some_and(|own| own.is_closing);
        let is_teardown = waits.iter().any(|&(rank, _)| is_closing(rank));
        let has_closed = |&rank: &usize| {
            let mut own = job.snapshot(rank).into_iter().flat_map(|own| &own.host_waits);
            is_closing(rank) && own.any(|wait| wait.members.to_vec().len() == job.answers.len())
        };
        let absent: Vec<usize> = members.iter().copied().filter(is_absent).collect();
        Some(Self {
            longest,
            limit: waits.iter().map(|(_, wait)| wait.limit).max()?,
            waiters: waits.iter().map(|&(rank, _)| rank).collect(),
            size: members.len(),
            closed: absent
                .iter()
                .copied()
                .filter(|rank| !is_teardown && has_closed(rank))
                .collect(),
            absent,
        })
    }
}

impl Stall for StepStall<'_> {
    fn waiters(&self) -> &[usize] {
        &self.waiters
    }

    fn absent(&self) -> &[usize] {
        &self.absent
    }

    fn waited(&self) -> Duration {
        self.longest.waited
    }

    fn limit(&self) -> Duration {
        self.limit
    }

    fn is_bounded(&self) -> bool {
        !self.longest.series.is_in_library
    }

    fn is_on_host(&self) -> bool {
        true
    }

    fn is_closed_on(&self, rank: usize) -> bool {
        self.closed.binary_search(&rank).is_ok()
    }

    fn place(&self) -> String {
        format!("in the step '{}'", self.longest.step)
    }

    fn cause_of_absence(&self, rank: usize) -> Cause {
        match self.is_closed_on(rank) {
            true => Cause::closed(vec![rank]),
            false => Cause::new(VerdictKind::NotIssued, vec![rank]),
        }
    }

    /// If some have come out of the library, the rest are the suspects.
    fn causes_within(&self) -> Vec<Cause> {
        match (self.absent.is_empty(), self.waiters.len() < self.size) {
            (false, _) => Vec::new(),
            (true, true) => vec![Cause::new(VerdictKind::StuckInLibrary, self.waiters.clone())],
            (true, false) => vec![Cause::new(VerdictKind::Unknown, Vec::new())],
        }
    }

    fn blame(&self, kind: VerdictKind, culprits: Vec<usize>) -> Verdict {
        let (phase, waited_s) = (Some(self.longest.step.clone()), self.waited().as_secs_f64());
        Verdict::new(kind, culprits, None, Evidence { phase, waited_s, ..Evidence::default() })
    }
}
