//! Questions about the library, a communicator, and what has gone wrong.

use std::{
    cell::RefCell,
    ffi::{CString, c_char, c_int},
};

use symheap_ffi::{Failure, Out, c_text};

use crate::{
    abi::{self, Comm, SUCCESS, Status},
    communicator::{COMMUNICATORS, Communicator},
    real::{self, forward_if, is_foreign},
    status::{last_error, report, status_of},
};

#[unsafe(no_mangle)]
unsafe extern "C" fn ncclGetVersion(version: *mut c_int) -> Status {
    forward_if!(true, ncclGetVersion(version));
    // SAFETY: the caller's promise.
    status_of(|| unsafe { Out::new(version, "version") }.map(|out| out.set(abi::VERSION)))
}

/// # Safety
/// `answer` must be null or writable.
unsafe fn query(comm: Comm, answer: *mut c_int, of: fn(&Communicator) -> c_int) -> Status {
    status_of(|| {
        // SAFETY: the caller's promise.
        unsafe { Out::new(answer, "result") }?.set(of(&*COMMUNICATORS.get(comm)?));
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ncclCommCount(comm: Comm, count: *mut c_int) -> Status {
    forward_if!(is_foreign(comm), ncclCommCount(comm, count));
    // SAFETY: the caller's promise.
    unsafe { query(comm, count, |own| own.size() as c_int) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ncclCommUserRank(comm: Comm, rank: *mut c_int) -> Status {
    forward_if!(is_foreign(comm), ncclCommUserRank(comm, rank));
    // SAFETY: the caller's promise.
    unsafe { query(comm, rank, |own| own.rank as c_int) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ncclCommCuDevice(comm: Comm, device: *mut c_int) -> Status {
    forward_if!(is_foreign(comm), ncclCommCuDevice(comm, device));
    // SAFETY: the caller's promise.
    unsafe { query(comm, device, |own| own.device as c_int) }
}

/// An error that it finds also becomes the last error, where programs look for its text.
#[unsafe(no_mangle)]
unsafe extern "C" fn ncclCommGetAsyncError(comm: Comm, error: *mut Status) -> Status {
    forward_if!(is_foreign(comm), ncclCommGetAsyncError(comm, error));
    let poll = |own: &Communicator| own.poll_error().map(Failure::Error).map_or(SUCCESS, report);
    // SAFETY: the caller's promise.
    unsafe { query(comm, error, poll) }
}

/// The text lasts until the thread asks again.
#[unsafe(no_mangle)]
unsafe extern "C" fn ncclGetLastError(comm: Comm) -> *const c_char {
    thread_local! {
        static GIVEN: RefCell<CString> = RefCell::default();
    }
    let Some(text) = last_error().filter(|_| !is_foreign(comm)) else {
        // SAFETY: that is its type.
        let real = unsafe { real::find::<unsafe extern "C" fn(Comm) -> _>("ncclGetLastError") };
        // SAFETY: it ignores the communicator.
        return real.map_or(c"".as_ptr(), |function| unsafe { function(comm) });
    };
    let keep = |given: &RefCell<CString>| {
        given.replace(c_text(text));
        given.borrow().as_ptr()
    };
    GIVEN.try_with(keep).unwrap_or(c"".as_ptr())
}

#[unsafe(no_mangle)]
extern "C" fn ncclGetErrorString(status: Status) -> *const c_char {
    // SAFETY: that is its type, and it takes any number.
    let real = unsafe { real::find::<extern "C" fn(Status) -> _>("ncclGetErrorString") };
    let own = match status {
        SUCCESS => c"success",
        abi::SYSTEM_ERROR => c"the GPU, a library or the system failed",
        abi::INTERNAL_ERROR => c"a bug in symheap",
        abi::INVALID_ARGUMENT => c"an argument is invalid",
        abi::INVALID_USAGE => c"the call cannot be served, or is not allowed here",
        abi::REMOTE_ERROR => c"another rank failed, or kept this one waiting",
        abi::IN_PROGRESS => c"still in progress",
        _ => c"a status that symheap never gives",
    };
    real.map_or(own.as_ptr(), |function| function(status))
}
