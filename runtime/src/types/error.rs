//! Errors. The library returns them; it never exits the process.

use std::{fmt, time::Duration};

use serde::{Deserialize, Serialize};

use super::{Verdict, verdict_text::Awaited};

/// The result of any symheap operation.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why an operation failed. A collective set-up step gives every rank the same error.
///
/// ```
/// # use symheap::*;
/// # let runtime = Runtime::builder().backend(Backend::Sim).init(ThreadBootstrap::alone())?;
/// # let (communicator, stream) = (runtime.world().communicator().create()?, runtime.stream()?);
/// let (input, short) = (runtime.alloc::<f32>(8)?, runtime.alloc::<f32>(4)?);
/// let refusal = communicator.all_reduce(&AllReduce::new(&input, &short), &stream);
/// assert!(matches!(refusal, Err(Error::InvalidArgument { .. })));
/// assert!(communicator.poll_error().is_none());
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, thiserror::Error, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Error {
    /// The caller passed something unusable. Nothing was queued.
    #[error("invalid {argument}: {reason}")]
    InvalidArgument {
        /// The argument's name.
        argument: String,
        /// What is wrong with it.
        reason: String,
    },
    /// This machine cannot run what was asked for.
    #[error("{0}")]
    Unsupported(String),
    /// One rank failed a collective set-up step, so all of them did.
    #[error("rank {rank} failed to {step}: {cause}")]
    Setup {
        /// The lowest rank that failed, counted in the whole job.
        rank: usize,
        /// What it was doing.
        step: String,
        /// Its own error.
        cause: String,
    },
    /// Ranks passed different values where they must agree.
    #[error("{0}")]
    Mismatch(String),
    /// The job hung, or a rank died, and the watchdogs have found out why. Every communicator of the
    /// job is unusable from then on.
    #[error("{0}")]
    Verdict(Box<Verdict>),
    /// A kernel waited too long for another rank, and no verdict has come. Its communicator is unusable.
    #[error("{0}")]
    Timeout(ExpiredWait),
    /// Some ranks did not reach a collective step on the host.
    #[error("rank(s) {ranks:?} did not come to {step} within {waited:?}")]
    RanksMissing {
        /// The missing ranks, counted in the whole job.
        ranks: Vec<usize>,
        /// What the others were doing.
        step: String,
        /// How long they waited.
        waited: Duration,
    },
    /// The communicator was aborted.
    #[error("the communicator was aborted")]
    Aborted,
    /// The runtime has been destroyed.
    #[error("the runtime has been destroyed")]
    Closed,
    /// A library, the device or the operating system failed on this rank.
    #[error("{0}")]
    System(String),
    /// The program ended a wait, through
    /// [`RuntimeBuilder::interrupt_when`](crate::RuntimeBuilder::interrupt_when).
    #[error("the wait was interrupted")]
    Interrupted,
}

impl Error {
    pub(crate) fn invalid(argument: &str, reason: impl Into<String>) -> Self {
        Self::InvalidArgument { argument: argument.into(), reason: reason.into() }
    }

    /// For `map_err`: says what was being done.
    pub(crate) fn system<E: fmt::Display>(action: &str) -> impl FnOnce(E) -> Self {
        move |cause| Self::System(format!("cannot {action}: {cause}"))
    }
}

/// The longest timeout that can be set: ten years.
pub const MAX_TIMEOUT: Duration = Duration::from_secs(10 * 365 * 86_400);

pub(crate) fn check_timeout(timeout: Duration) -> Result<Duration> {
    if timeout.is_zero() || timeout > MAX_TIMEOUT {
        return Err(Error::invalid("timeout", "it must be above zero, and at most ten years"));
    }
    Ok(timeout)
}

impl From<symheap_kernels::Error> for Error {
    fn from(error: symheap_kernels::Error) -> Self {
        Self::System(error.to_string())
    }
}

/// Where a kernel stood when it gave up.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ExpiredWait {
    /// The rank that waited, counted in its group.
    pub rank: usize,
    /// The rank that it waited for, which may itself have been waiting.
    pub peer: usize,
    /// The call's number on its communicator, from 0. None in a user's own kernel.
    pub call: Option<u64>,
    /// The protocol's phase.
    pub phase: String,
    /// The block that waited.
    pub block: u32,
    /// The value that it waited for.
    pub expected: u64,
    /// The value that it last read.
    pub seen: u64,
}

impl fmt::Display for ExpiredWait {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { rank, peer, phase, expected, seen, .. } = self;
        write!(f, "rank {rank} gave up waiting for rank {peer} in ")?;
        if let Some(call) = self.call {
            write!(f, "call {call}, ")?;
        }
        write!(f, "phase {phase} ({})", Awaited(*expected, *seen))
    }
}
