//! Where C's values become Rust's, and where panics stop.

use std::{
    ffi::{CString, c_int, c_void},
    fmt,
    panic::{self, AssertUnwindSafe},
    ptr::NonNull,
};

use symheap::{DeviceSlice, Error, MAX_MESSAGE_BYTES, Result};

use crate::cuda::CallersContext;

/// Why an exported function failed.
pub enum Failure {
    /// As the runtime's own calls do.
    Error(Error),
    /// A bug, with the panic's message.
    Panic(String),
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Error(error) => error.fmt(f),
            Self::Panic(message) => write!(f, "a bug in symheap: {message}"),
        }
    }
}

/// Runs the body of an exported function. No panic gets out, and the thread keeps its CUDA context.
pub fn guard<T>(body: impl FnOnce() -> Result<T>) -> Result<T, Failure> {
    let outcome = panic::catch_unwind(AssertUnwindSafe(|| {
        let _restored = CallersContext::save();
        body()
    }));
    let of_panic = |payload: Box<dyn std::any::Any + Send>| {
        let formatted = payload.downcast_ref::<String>().map(String::as_str);
        let message = formatted.or_else(|| payload.downcast_ref::<&str>().copied());
        Failure::Panic(message.unwrap_or("it panicked").into())
    };
    outcome.map_err(of_panic)?.map_err(Failure::Error)
}

/// The error for an unusable `argument`.
pub fn invalid(argument: &str, reason: impl Into<String>) -> Error {
    Error::InvalidArgument { argument: argument.into(), reason: reason.into() }
}

/// `text` as a C string, which cannot hold a NUL.
pub fn c_text(text: impl fmt::Display) -> CString {
    CString::new(text.to_string().replace('\0', "\\0")).expect("no NUL is left")
}

/// A rank, or another number that must be below `end`.
pub fn index(value: c_int, end: usize, argument: &str) -> Result<usize> {
    let index = usize::try_from(value).ok().filter(|&index| index < end);
    index.ok_or_else(|| invalid(argument, format!("{value} is negative, or not below {end}")))
}

/// The size of `count` elements of `size` bytes, if a message can be that large.
pub fn bytes_of(count: usize, size: usize) -> Result<usize> {
    let bytes = count.checked_mul(size).filter(|&bytes| bytes <= MAX_MESSAGE_BYTES);
    bytes.ok_or_else(|| invalid("count", format!("{count} x {size} bytes are more than 1 TiB")))
}

/// A view of the caller's device memory, which collectives will stage.
///
/// # Safety
/// As for [`DeviceSlice::from_raw`].
pub unsafe fn ordinary(
    pointer: *const c_void,
    bytes: usize,
    argument: &str,
) -> Result<DeviceSlice<'static, u8>> {
    if pointer.is_null() && bytes > 0 {
        return Err(invalid(argument, "it is null"));
    }
    // SAFETY: the caller's promise.
    unsafe { DeviceSlice::from_raw(pointer.expose_provenance() as u64, bytes) }
}

/// An array on the host. An empty one may be null.
///
/// # Safety
/// Unless it is null, `pointer` must be readable for `len` elements throughout `'a`.
pub unsafe fn slice_from_raw<'a, T>(
    pointer: *const T,
    len: usize,
    argument: &str,
) -> Result<&'a [T]> {
    match (len, pointer.is_null()) {
        (0, _) => Ok(&[]),
        (_, true) => Err(invalid(argument, "it is null")),
        // SAFETY: the caller's promise.
        (_, false) => Ok(unsafe { std::slice::from_raw_parts(pointer, len) }),
    }
}

/// Where a result goes. Make it before the work, so that a null pointer wastes nothing.
pub struct Out<T>(NonNull<T>);

impl<T> Out<T> {
    /// # Safety
    /// Unless it is null, `pointer` must be writable for as long as the result lives.
    pub unsafe fn new(pointer: *mut T, argument: &str) -> Result<Self> {
        NonNull::new(pointer).map(Self).ok_or_else(|| invalid(argument, "it is null"))
    }

    /// Stores the result.
    pub fn set(&self, value: T) {
        // SAFETY: promised to `new`.
        unsafe { self.0.write(value) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_panic_becomes_a_failure_with_its_message() {
        let text = |body: fn() -> Result<()>| guard(body).err().map(|failure| failure.to_string());
        assert_eq!(text(|| panic!("plain")).unwrap(), "a bug in symheap: plain");
        assert_eq!(text(|| panic!("{:?}", [7])).unwrap(), "a bug in symheap: [7]");
        assert_eq!(text(|| Ok(())), None);
    }
}
