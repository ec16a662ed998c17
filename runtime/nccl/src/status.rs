//! Errors as NCCL's statuses, the text of the last one, and what goes to stderr.

use std::{
    fmt::Display,
    io::{self, Write},
    sync::atomic::Ordering,
};

use parking_lot::Mutex;
use symheap::{Error, Result};
use symheap_ffi::{Failure, guard};

use crate::{
    abi::{self, SUCCESS, Status},
    real,
};

/// NCCL has one for the process, and PyTorch reads it on another thread than the one that failed.
static LAST_ERROR: Mutex<String> = Mutex::new(String::new());

/// Writes a line to stderr, in one piece, since other ranks share that.
pub fn say(message: impl Display) {
    let _ = io::stderr().write_all(format!("symheap: {message}\n").as_bytes());
}

/// Runs the body of an exported function.
pub fn status_of(body: impl FnOnce() -> Result<()>) -> Status {
    passing_on(|| body().map(|()| SUCCESS))
}

/// The same for a body that may have a status from the real NCCL.
pub fn passing_on(body: impl FnOnce() -> Result<Status>) -> Status {
    guard(body).unwrap_or_else(report)
}

/// Makes `failure` the last error. Many programs show only its status, so it goes to stderr too,
/// except for a repeat, or a verdict, which one rank prints for all.
pub fn report(failure: Failure) -> Status {
    // The runtime's advice names its own option.
    let text = failure.to_string().replace("heap_bytes", "SYMHEAP_HEAP_MIB");
    let mut last = LAST_ERROR.lock();
    if *last != text && !matches!(failure, Failure::Error(Error::Verdict(_))) {
        say(format_args!("error: {text}"));
    }
    *last = text;
    real::HAS_FAILED_LAST.store(false, Ordering::Relaxed);

    let Failure::Error(error) = failure else { return abi::INTERNAL_ERROR };
    match error {
        Error::InvalidArgument { .. } => abi::INVALID_ARGUMENT,
        Error::Unsupported(_) | Error::Mismatch(_) | Error::Aborted | Error::Closed => {
            abi::INVALID_USAGE
        }
        // Not ncclTimeout, which programs built before NCCL 2.30 do not know.
        Error::Verdict(_) | Error::Timeout(_) | Error::RanksMissing { .. } => abi::REMOTE_ERROR,
        _ => abi::SYSTEM_ERROR,
    }
}

/// None if there has been none, or if the real NCCL has failed since.
pub fn last_error() -> Option<String> {
    let is_ours = !real::HAS_FAILED_LAST.load(Ordering::Relaxed);
    Some(LAST_ERROR.lock().clone()).filter(|text| is_ours && !text.is_empty())
}
