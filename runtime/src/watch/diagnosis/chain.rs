//! Follows who waits for whom, and decides whether the job has waited long enough.

use std::{
    collections::{BTreeSet, VecDeque},
    time::Duration,
};

use super::{HARD_CAP, Job, Stall, activity};
use crate::{
    types::{Cause, Link, VerdictKind},
    watch::records::Answer,
};

const IN_A_CIRCLE: &str =
    "sends and receives wait for each other in a circle; issue them together, as one transfer";

/// The end of a chain of waits.
pub(super) struct End<'a> {
    /// The last stall of the chain.
    pub stall: &'a dyn Stall,
    pub cause: Cause,
    pub chain: Vec<Link>,
    certainty: Certainty,
}

/// All that is at fault, which is at least one thing.
pub(super) struct Ends<'a> {
    pub ends: Vec<End<'a>>,
    /// The ranks that wait on those chains.
    pub waiting: BTreeSet<usize>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Certainty {
    /// The chain makes progress, or has asked for more time.
    Excused,
    /// Half of the time is up. It is named only beside a certain one, as a second fault.
    Likely,
    Certain,
}

/// What is known of a chain so far.
#[derive(Clone)]
struct Path {
    links: Vec<Link>,
    /// The least time since any awaited rank on it made progress.
    idle_for: Duration,
    /// The longest timeout that any awaited rank on it has asked for.
    requested: Duration,
}

/// The chains that start at one stall.
struct Walk<'a> {
    job: &'a Job<'a>,
    start: &'a dyn Stall,
    ends: Vec<End<'a>>,
    /// The stalls on them, each with the shortest chain that leads there.
    visited: Vec<(&'a dyn Stall, Path)>,
}

impl<'a> Ends<'a> {
    /// None while the job may still go on.
    pub fn find(job: &'a Job<'a>, stalls: &[&'a dyn Stall]) -> Option<Self> {
        let (mut ends, mut waiting) = (Vec::new(), BTreeSet::new());
        for &start in stalls {
            let Walk { ends: own, visited, .. } = Walk::from(job, stalls, start);
            if own.iter().any(|end| end.certainty > Certainty::Excused) {
                waiting.extend(visited.iter().flat_map(|(stall, _)| stall.waiters()));
            }
            ends.extend(own.into_iter().filter(|end| end.certainty > Certainty::Excused));
        }
        // Of the ends that name one cause, the first counts: the one that tells the most.
        ends.sort_by_key(|end| std::cmp::Reverse((end.chain.len(), end.certainty)));
        ends.sort_by_key(|end| end.stall.is_bounded() && end.chain.len() == 1);
        let is_due = ends.iter().any(|end| end.certainty == Certainty::Certain);
        is_due.then_some(Self { ends, waiting })
    }
}

impl<'a> Walk<'a> {
    fn from(job: &'a Job<'a>, stalls: &[&'a dyn Stall], start: &'a dyn Stall) -> Self {
        let path = Path { links: Vec::new(), idle_for: Duration::MAX, requested: Duration::ZERO };
        let mut walk = Self { job, start, ends: Vec::new(), visited: vec![(start, path.clone())] };
        let mut queue = VecDeque::from([(start, path)]);
        while let Some((stall, path)) = queue.pop_front() {
            for &rank in stall.absent() {
                let path = path.to(job, stall, rank);
                let holds_it = |other: &&&dyn Stall| {
                    other.waiters().binary_search(&rank).is_ok() && !stall.is_closed_on(rank)
                };
                let holders: Vec<&dyn Stall> = stalls.iter().filter(holds_it).copied().collect();
                if holders.is_empty() {
                    walk.end_at(stall, rank, path);
                    continue;
                }
                for next in holders {
                    if !walk.visited.iter().any(|(seen, _)| std::ptr::addr_eq(*seen, next)) {
                        walk.visited.push((next, path.clone()));
                        queue.push_back((next, path.clone()));
                    }
                }
            }
            for cause in stall.causes_within() {
                walk.end_within(stall, cause, path.clone());
            }
        }
        if walk.ends.is_empty() {
            walk.break_circle(stalls);
        }
        walk
    }

    /// At a rank that waits for nobody.
    fn end_at(&mut self, stall: &'a dyn Stall, rank: usize, path: Path) {
        let (start, job) = (self.start, self.job);
        // A step may take long, but no step is a reason not to answer.
        let requested =
            start.waiters().iter().filter_map(|&own| job.snapshot(own)?.longest_timeout);
        let patience = start.limit().min(requested.fold(job.timeout, Duration::max));
        let lost = self.certainty(patience, Duration::MAX, path.requested);
        let cause = |kind| Cause::new(kind, vec![rank]);
        let (cause, certainty) = match job.answers[rank] {
            Answer::Abandoned => {
                (cause(VerdictKind::Died).because("it has abandoned the job"), Certainty::Certain)
            }
            Answer::Gone | Answer::Left => (cause(VerdictKind::Died), lost.max(Certainty::Likely)),
            Answer::Silent => (cause(VerdictKind::Unresponsive), lost),
            // Nobody else is still to come, so waiting would tell no more.
            Answer::Snapshot(_) if stall.absent().iter().all(|&own| stall.is_closed_on(own)) => {
                (stall.cause_of_absence(rank), Certainty::Certain)
            }
            Answer::Snapshot(_) => return self.push(stall, stall.cause_of_absence(rank), path),
        };
        self.ends.push(End { stall, cause, chain: path.links, certainty });
    }

    fn end_within(&mut self, stall: &'a dyn Stall, cause: Cause, mut path: Path) {
        // While any of them advances, all may.
        let idle = cause.ranks.iter().filter_map(|&rank| Some(self.job.snapshot(rank)?.idle_for));
        path.idle_for = idle.fold(path.idle_for, Duration::min);
        if let (Some(&culprit), false) = (cause.ranks.first(), path.links.is_empty()) {
            path.links.push(link(stall, culprit));
        }
        self.push(stall, cause, path);
    }

    /// Every absent rank waits somewhere else. Those that have gone to close are at fault, and
    /// otherwise those that have parted from a majority. If a call and a step on the host are
    /// tied, the call counts.
    fn break_circle(&mut self, stalls: &[&dyn Stall]) {
        if self.visited.iter().any(|(stall, _)| stall.is_pairwise()) {
            return self.break_circle_of_transfers(stalls);
        }
        let job = self.job;
        let is_closing = |&rank: &usize| job.snapshot(rank).is_some_and(|own| own.is_closing);
        let is_deserted = |stall: &dyn Stall| {
            stall.absent().iter().all(is_closing) && !stall.waiters().iter().any(is_closing)
        };
        let has_step = self.visited.iter().any(|(stall, _)| stall.is_on_host());
        let margin = |stall: &dyn Stall| {
            let tie_breaker = usize::from(has_step && !stall.is_on_host());
            (2 * stall.waiters().len() + tie_breaker).saturating_sub(2 * stall.absent().len())
        };
        let best =
            self.visited.iter().max_by_key(|(stall, _)| (is_deserted(*stall), margin(*stall)));
        let Some((stall, path)) = best.cloned() else { return };
        let path = stall.absent().iter().fold(path, |path, &rank| path.allowing_for(job, rank));
        let path = Path { links: Vec::new(), ..path };
        let cause = match stall.absent() {
            ranks if is_deserted(stall) => Cause::closed(ranks.into()),
            ranks if margin(stall) > 0 => Cause::new(VerdictKind::NotIssued, ranks.into())
                .because(format!("instead, it {}", activity::of(job, stalls, ranks[0]))),
            _ => Cause::new(VerdictKind::Unknown, Vec::new()),
        };
        self.push(stall, cause, path);
    }

    /// The ranks that have gone on to something else without their side of a message are at fault.
    /// If there are none, all have issued their sends and receives in an order that cannot end.
    fn break_circle_of_transfers(&mut self, stalls: &[&dyn Stall]) {
        let job = self.job;
        let pairwise = self.visited.iter().filter(|(stall, _)| stall.is_pairwise());
        let pairwise: Vec<(&dyn Stall, Path)> = pairwise.cloned().collect();
        let in_transfers: BTreeSet<usize> =
            pairwise.iter().flat_map(|(stall, _)| stall.waiters()).copied().collect();
        let awaited = pairwise.iter().flat_map(|(stall, path)| {
            let path = Path { links: Vec::new(), ..path.clone() };
            stall
                .absent()
                .iter()
                .map(move |&rank| (*stall, rank, path.clone().allowing_for(job, rank)))
        });
        let (inside, gone_on): (Vec<_>, Vec<_>) =
            awaited.partition(|(_, rank, _)| in_transfers.contains(rank));
        for (stall, rank, path) in if gone_on.is_empty() { inside } else { gone_on } {
            let cause = stall.cause_of_absence(rank);
            let detail = match &cause.detail {
                _ if in_transfers.contains(&rank) => Some(IN_A_CIRCLE.into()),
                _ if cause == Cause::closed(vec![rank]) => None,
                lack => lack
                    .as_ref()
                    .map(|lack| format!("{lack}, but {}", activity::of(job, stalls, rank))),
            };
            self.push(stall, Cause { detail: detail.or(cause.detail), ..cause }, path);
        }
    }

    fn push(&mut self, stall: &'a dyn Stall, cause: Cause, path: Path) {
        let mut certainty = self.certainty(self.start.limit(), path.idle_for, path.requested);
        // Its own error will name the same ranks, and leave the rest of the job usable.
        if self.start.is_bounded() && path.links.len() == 1 {
            certainty = certainty.min(Certainty::Likely);
        }
        self.ends.push(End { stall, cause, chain: path.links, certainty });
    }

    fn certainty(&self, limit: Duration, idle_for: Duration, requested: Duration) -> Certainty {
        let (waited, longest) = (self.start.waited(), limit.max(requested));
        let is_up =
            |part: u32| waited >= longest / part && idle_for >= limit.min(self.job.timeout) / part;
        // A wait that some rank's longer timeout has excused is past the usual cap while it ends, and
        // by then those that it still waits for are other ranks.
        let asked = self.job.snapshots().filter_map(|(_, own)| own.longest_timeout);
        let cap = asked.fold(longest.max(limit * HARD_CAP), Duration::max);
        if is_up(1) || self.start.has_expired() || waited >= cap {
            Certainty::Certain
        } else if is_up(2) {
            Certainty::Likely
        } else {
            Certainty::Excused
        }
    }
}

impl Path {
    /// One link further.
    fn to(&self, job: &Job, stall: &dyn Stall, rank: usize) -> Self {
        let mut path = self.clone().allowing_for(job, rank);
        path.links.push(link(stall, rank));
        path
    }

    fn allowing_for(mut self, job: &Job, rank: usize) -> Self {
        if let Some(own) = job.snapshot(rank) {
            self.idle_for = self.idle_for.min(own.idle_for);
            self.requested = self.requested.max(own.longest_timeout.unwrap_or_default());
        }
        self
    }
}

fn link(stall: &dyn Stall, awaited: usize) -> Link {
    Link { waiters: stall.waiters().into(), awaited, place: stall.place() }
}
