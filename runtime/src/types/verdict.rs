//! Verdicts: who is at fault for a hang, and why we think so.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{Method, Operation};

/// A verdict comes within the timeout plus this, so other deadlines allow for it.
pub(crate) const VERDICT_TIME: Duration = Duration::from_secs(2);

/// What the culprits did.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum VerdictKind {
    /// Their process ended.
    Died,
    /// Their process exists, but does not answer: it is stopped, or its host is cut off.
    Unresponsive,
    /// Their host never issued the call.
    NotIssued,
    /// They queued the call behind device work that does not end.
    NotStarted,
    /// They used up the call's number without running it.
    CallSkipped,
    /// Their kernel runs, waits for nobody, and does not finish.
    StuckInKernel,
    /// They are past the point where they send a signal, but it never arrived.
    SignalLost,
    /// They passed other arguments than the rest.
    ArgumentsDiffer,
    /// The records fit none of the above.
    Unknown,
    /// Connections to them are refused, but no rank saw them end: a firewall may be in the way.
    Unreachable,
    /// They are still inside a step of another library, which the other members have come out of.
    StuckInLibrary,
}

impl VerdictKind {
    /// The name used in reports.
    pub fn name(self) -> &'static str {
        self.words().0
    }

    /// Completes "rank 3 ...".
    pub(super) fn deed(self) -> &'static str {
        self.words().1
    }

    fn words(self) -> (&'static str, &'static str) {
        match self {
            Self::Died => ("died", "died"),
            Self::Unresponsive => ("unresponsive", "stopped answering"),
            Self::Unreachable => ("unreachable", "could not be reached"),
            Self::NotIssued => ("not_issued", "never issued the call"),
            Self::NotStarted => ("not_started", "queued the call, but it never started"),
            Self::CallSkipped => ("call_skipped", "skipped the call"),
            Self::StuckInKernel => ("stuck_in_kernel", "got stuck inside the kernel"),
            Self::StuckInLibrary => ("stuck_in_library", "got stuck inside another library"),
            Self::SignalLost => ("signal_lost", "sent a signal that never arrived"),
            Self::ArgumentsDiffer => ("arguments_differ", "passed other arguments"),
            Self::Unknown => ("unknown", "kept the others waiting, for a reason that is unknown"),
        }
    }
}

/// The facts behind a verdict. Those that do not apply are empty.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Evidence {
    /// The kind of call.
    pub operation: Option<Operation>,
    /// The method of an all-reduce.
    pub method: Option<Method>,
    /// A rank that waits for a culprit. For a lost signal, the one that it was meant for.
    pub waiter: Option<usize>,
    /// The rank that it waits for.
    pub awaited: Option<usize>,
    /// The phase in which it waits, or the set-up step.
    pub phase: Option<String>,
    /// The value that it waits for.
    pub expected: Option<u64>,
    /// The value that it last read.
    pub seen: Option<u64>,
    /// The argument on which ranks differ.
    pub field: Option<String>,
    /// Each of its values with the ranks that passed it, the commonest first.
    pub values: Vec<(String, Vec<usize>)>,
    /// The ranks that were merely waiting.
    pub waiting: Vec<usize>,
    /// For how many seconds they had, at most.
    pub waited_s: f64,
    /// For a culprit to which no connection could be made, the addresses tried and the cure.
    pub connection: Option<String>,
    /// After a wait that lasted too long, what each culprit did. The verdict's kind is the first's.
    #[serde(default)]
    pub causes: Vec<Cause>,
    /// If the culprit is awaited only through other ranks, the waits that lead to it, in order.
    #[serde(default)]
    pub chain: Vec<Link>,
    /// If the kind is unknown, what the ranks were doing: each activity, with its ranks.
    #[serde(default)]
    pub activities: Vec<(String, Vec<usize>)>,
    /// The timeout that applied to the wait, in seconds.
    #[serde(default)]
    pub timeout_s: f64,
}

/// What some of the culprits did.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Cause {
    /// Its kind.
    pub kind: VerdictKind,
    /// The culprits, ascending.
    pub ranks: Vec<usize>,
    /// More about it, in words, such as "it has closed".
    pub detail: Option<String>,
}

impl Cause {
    pub(crate) fn new(kind: VerdictKind, ranks: Vec<usize>) -> Self {
        Self { kind, ranks, detail: None }
    }

    pub(crate) fn because(self, detail: impl Into<String>) -> Self {
        Self { detail: Some(detail.into()), ..self }
    }

    pub(crate) fn closed(ranks: Vec<usize>) -> Self {
        Self::new(VerdictKind::NotIssued, ranks).because("it has closed")
    }
}

/// One wait in a chain of them.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Link {
    /// The ranks that wait, ascending.
    pub waiters: Vec<usize>,
    /// The rank that has not come. It is the culprit, or waits in the next link.
    pub awaited: usize,
    /// The call or step, in words.
    pub place: String,
}

/// The job's one answer to a hang. All ranks that can be reached get the same. Ranks are numbered in
/// the whole job.
///
/// ```
/// # use symheap::*;
/// let mut ranks = ThreadBootstrap::world(2).into_iter().map(|bootstrap| {
///     std::thread::spawn(|| {
///         let builder = Runtime::builder().backend(Backend::Sim);
///         let runtime = builder.timeout(std::time::Duration::from_secs(1)).init(bootstrap)?;
///         let (world, stream) = (runtime.world(), runtime.stream()?);
///         let communicator = world.communicator().create()?;
///         communicator.prepare_collectives(&[])?;
///         if world.rank() == 0 {
///             communicator.barrier(BarrierMode::Hybrid, &stream)?;
///         }
///         Ok::<_, Error>((communicator.synchronize(&stream), runtime, communicator))
///     })
/// });
/// let (first, absent) = (ranks.next().unwrap(), ranks.next().unwrap());
/// let Err(Error::Verdict(verdict)) = first.join().unwrap()?.0 else { panic!("no verdict") };
/// assert_eq!((verdict.kind, verdict.culprits), (VerdictKind::NotIssued, vec![1]));
/// # drop(absent);
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Verdict {
    /// What happened.
    pub kind: VerdictKind,
    /// The ranks at fault, ascending. May be empty if the kind is unknown.
    pub culprits: Vec<usize>,
    /// The same ranks by their [`outer_rank`](crate::RuntimeBuilder::outer_rank).
    #[serde(default)]
    pub outer_culprits: Vec<usize>,
    /// The call's number on its communicator, if the ranks were in one.
    pub call: Option<u64>,
    /// The facts.
    pub evidence: Evidence,
    /// The rank that reached the verdict, and should report it: the lowest that was alive.
    pub reporter: usize,
    /// Where the first few culprits run.
    pub(crate) places: Vec<String>,
    /// Every rank's outer number; empty if those are the same as the runtime's own.
    #[serde(default)]
    pub(crate) outer_ranks: Vec<usize>,
}

impl Verdict {
    pub(crate) fn new(
        kind: VerdictKind,
        culprits: Vec<usize>,
        call: Option<u64>,
        evidence: Evidence,
    ) -> Self {
        let (outer_culprits, places, outer_ranks) = Default::default();
        Self { kind, culprits, outer_culprits, call, evidence, reporter: 0, places, outer_ranks }
    }

    /// `places` and `outer_ranks` have an entry for each rank.
    pub(crate) fn signed(self, reporter: usize, places: &[String], outer_ranks: &[usize]) -> Self {
        let is_nested = outer_ranks.iter().enumerate().any(|(rank, &outer)| rank != outer);
        let place = |&rank: &usize| match is_nested {
            true => format!("rank {} of the whole job, {}", outer_ranks[rank], places[rank]),
            false => places[rank].clone(),
        };
        Self {
            reporter,
            places: self.culprits.iter().take(3).map(place).collect(),
            outer_culprits: self.culprits.iter().map(|&rank| outer_ranks[rank]).collect(),
            outer_ranks: if is_nested { outer_ranks.into() } else { Vec::new() },
            ..self
        }
    }
}
