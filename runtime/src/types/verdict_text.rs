//! A verdict as people read it.

use std::fmt::{self, Write};

use super::{Cause, Evidence, Link, Method, Operation, RankList, Verdict, VerdictKind};

/// What a wait expected and saw.
pub(super) struct Awaited(pub u64, pub u64);

impl fmt::Display for Awaited {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            // Data that shows its own arrival has no expected value.
            Self(0, seen) if seen == u64::from(u32::MAX) => f.write_str("its data has not arrived"),
            Self(expected, seen) => write!(f, "expected {expected:#x}, saw {seen:#x}"),
        }
    }
}

impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Evidence { field, values, connection, chain, activities, waiting, waited_s, .. } =
            &self.evidence;
        self.write_causes(f)?;
        let place = self.place()?;
        if !place.is_empty() {
            write!(f, "\n  {place}")?;
        }
        if let Some(field) = field {
            let values =
                values.iter().map(|(value, list)| format!("{value} on {}", RankList(list)));
            write!(f, "\n  {field}: {}", values.collect::<Vec<_>>().join("; "))?;
        }
        if let Some(connection) = connection {
            write!(f, "\n  {connection}")?;
        }
        for Link { waiters, awaited, place } in chain {
            write!(f, "\n  rank {awaited} holds up {} {place}", RankList(waiters))?;
        }
        for (activity, ranks) in activities {
            write!(f, "\n  {}: {activity}", RankList(ranks))?;
        }
        if !waiting.is_empty() {
            write!(f, "\n  merely waiting, for {waited_s:.1} s: {}", RankList(waiting))?;
        }
        if !self.outer_ranks.is_empty() {
            let outer = RankList(&self.outer_ranks);
            write!(f, "\n  these numbers count within a subgroup: {outer} of the whole job")?;
        }
        if self.may_be_only_busy() {
            write!(
                f,
                "\n  the timeout was {} s; if the culprit was only busy, with a checkpoint say, \
                 put that work under the communicator's timeout()",
                self.evidence.timeout_s
            )?;
        }
        Ok(())
    }
}

impl Verdict {
    fn write_causes(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = self.kind.name();
        if self.culprits.is_empty() {
            return write!(f, "{name}: the job is stuck, and the records name no culprit");
        }
        write!(f, "{name}: {} ({}) ", RankList(&self.culprits), self.places.join("; "))?;
        match &self.evidence.causes[..] {
            [] => f.write_str(self.kind.deed()),
            [only] => f.write_str(&only.deed()),
            several => {
                f.write_str("hold up the job in different ways")?;
                several.iter().try_for_each(|cause| {
                    write!(f, "\n  {} {}", RankList(&cause.ranks), cause.deed())
                })
            }
        }
    }

    /// Where the others wait.
    fn place(&self) -> Result<String, fmt::Error> {
        let Evidence { operation, method, ref phase, waiter, awaited, expected, seen, .. } =
            self.evidence;
        let mut details = Vec::new();
        details.extend(self.call.map(|call| format!("call {call}")));
        details
            .extend(method.map(Method::name).or(operation.map(Operation::name)).map(String::from));
        details.extend(phase.iter().map(|phase| format!("phase: {phase}")));
        let mut line = details.join(", ");
        if let (Some((waiter, awaited)), Some((expected, seen))) =
            (waiter.zip(awaited), expected.zip(seen))
        {
            write!(line, "; rank {waiter} waits for rank {awaited} ({})", Awaited(expected, seen))?;
        }
        Ok(line)
    }

    fn may_be_only_busy(&self) -> bool {
        let is_late = |cause: &Cause| {
            matches!(cause.kind, VerdictKind::NotIssued | VerdictKind::NotStarted)
                && cause.detail.is_none()
        };
        !self.evidence.causes.is_empty() && self.evidence.causes.iter().all(is_late)
    }
}

impl Cause {
    fn deed(&self) -> String {
        let deed = self.kind.deed();
        self.detail.as_ref().map_or_else(|| deed.into(), |detail| format!("{deed}: {detail}"))
    }
}
