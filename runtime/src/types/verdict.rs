//! Verdicts: who is at fault for a hang, and why we think so.

use std::{
    fmt::{self, Write},
    time::Duration,
};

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
}

impl VerdictKind {
    /// The name used in reports.
    pub fn name(self) -> &'static str {
        self.words().0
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
    /// The call's number on its communicator, if the ranks were in one.
    pub call: Option<u64>,
    /// The facts.
    pub evidence: Evidence,
    /// The rank that reached the verdict, and should report it: the lowest that was alive.
    pub reporter: usize,
    /// Where the first few culprits run.
    pub(crate) places: Vec<String>,
}

impl Verdict {
    pub(crate) fn new(
        kind: VerdictKind,
        culprits: Vec<usize>,
        call: Option<u64>,
        evidence: Evidence,
    ) -> Self {
        Self { kind, culprits, call, evidence, reporter: 0, places: Vec::new() }
    }

    pub(crate) fn signed(self, reporter: usize, places: &[String]) -> Self {
        let places = self.culprits.iter().take(3).map(|&rank| places[rank].clone()).collect();
        Self { reporter, places, ..self }
    }
}

/// "rank 3", or "ranks 0-2, 5".
fn ranks(list: &[usize]) -> String {
    let runs = list.chunk_by(|a, b| a + 1 == *b).map(|run| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    });
    format!(
        "rank{} {}",
        if list.len() == 1 { "" } else { "s" },
        runs.collect::<Vec<_>>().join(", ")
    )
}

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
        let Evidence {
            operation,
            method,
            waiter,
            awaited,
            phase,
            expected,
            seen,
            field,
            values,
            waiting,
            waited_s,
            connection,
        } = &self.evidence;
        let (name, deed) = self.kind.words();
        match self.culprits.is_empty() {
            true => write!(f, "{name}: the job is stuck, and the records name no culprit")?,
            false => {
                write!(f, "{name}: {} ({}) {deed}", ranks(&self.culprits), self.places.join("; "))?
            }
        }
        let mut details = Vec::new();
        details.extend(self.call.map(|call| format!("call {call}")));
        details
            .extend(method.map(Method::name).or(operation.map(Operation::name)).map(String::from));
        details.extend(phase.iter().map(|phase| format!("phase: {phase}")));
        let mut line = details.join(", ");
        if let (Some(waiter), Some(awaited), Some(expected), Some(seen)) =
            (waiter, awaited, expected, seen)
        {
            write!(
                line,
                "; rank {waiter} waits for rank {awaited} ({})",
                Awaited(*expected, *seen)
            )?;
        }
        if !line.is_empty() {
            write!(f, "\n  {line}")?;
        }
        if let Some(field) = field {
            let values = values.iter().map(|(value, list)| format!("{value} on {}", ranks(list)));
            write!(f, "\n  {field}: {}", values.collect::<Vec<_>>().join("; "))?;
        }
        if let Some(connection) = connection {
            write!(f, "\n  {connection}")?;
        }
        if !waiting.is_empty() {
            write!(f, "\n  merely waiting, for {waited_s:.1} s: {}", ranks(waiting))?;
        }
        Ok(())
    }
}
