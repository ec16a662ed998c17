//! Status codes, and the text of the last error.

use std::{
    cell::RefCell,
    ffi::{CString, c_char},
};

use symheap::{Error, Result};
use symheap_ffi::{Failure, c_text, guard};

/// SYMHEAP_OK, or one of SYMHEAP_ERROR_*. Later releases may add errors.
pub type Status = i32;

/// Success.
pub const SYMHEAP_OK: Status = 0;
/// An argument is unusable. Nothing was queued.
pub const SYMHEAP_ERROR_INVALID_ARGUMENT: Status = 1;
/// This machine, or this release, cannot do what was asked for.
pub const SYMHEAP_ERROR_UNSUPPORTED: Status = 2;
/// One rank failed a collective step on the host, so all did.
pub const SYMHEAP_ERROR_SETUP: Status = 3;
/// Ranks passed different values where they must agree.
pub const SYMHEAP_ERROR_MISMATCH: Status = 4;
/// The job hung or a rank died, and symheap_runtime_verdict says who is at fault.
pub const SYMHEAP_ERROR_VERDICT: Status = 5;
/// A wait for another rank expired, and no verdict has come.
pub const SYMHEAP_ERROR_TIMEOUT: Status = 6;
/// The communicator was aborted.
pub const SYMHEAP_ERROR_ABORTED: Status = 7;
/// The runtime has been destroyed or abandoned.
pub const SYMHEAP_ERROR_CLOSED: Status = 8;
/// A library, the device or the operating system failed on this rank.
pub const SYMHEAP_ERROR_SYSTEM: Status = 9;
/// A bug in symheap.
pub const SYMHEAP_ERROR_INTERNAL: Status = 10;

thread_local! {
    static LAST_ERROR: RefCell<CString> = RefCell::default();
}

/// Runs the body of an exported function.
pub(crate) fn status_of(body: impl FnOnce() -> Result<()>) -> Status {
    let Err(failure) = guard(body) else { return SYMHEAP_OK };
    // A thread that is ending has no place for it any more.
    let _ = LAST_ERROR.try_with(|last| last.replace(c_text(&failure)));
    let Failure::Error(error) = failure else { return SYMHEAP_ERROR_INTERNAL };
    match error {
        Error::InvalidArgument { .. } => SYMHEAP_ERROR_INVALID_ARGUMENT,
        Error::Unsupported(_) => SYMHEAP_ERROR_UNSUPPORTED,
        Error::Setup { .. } => SYMHEAP_ERROR_SETUP,
        Error::Mismatch(_) => SYMHEAP_ERROR_MISMATCH,
        Error::Verdict(_) => SYMHEAP_ERROR_VERDICT,
        Error::Timeout(_) | Error::RanksMissing { .. } => SYMHEAP_ERROR_TIMEOUT,
        Error::Aborted | Error::Interrupted => SYMHEAP_ERROR_ABORTED,
        Error::Closed => SYMHEAP_ERROR_CLOSED,
        _ => SYMHEAP_ERROR_SYSTEM,
    }
}

/// Why the calling thread's latest failed call failed. The text lasts until its next one fails.
#[unsafe(no_mangle)]
pub extern "C" fn symheap_last_error() -> *const c_char {
    LAST_ERROR.try_with(|last| last.borrow().as_ptr()).unwrap_or(c"".as_ptr())
}

/// The library's release, such as "0.1.0".
#[unsafe(no_mangle)]
pub extern "C" fn symheap_version() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}
