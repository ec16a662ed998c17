//! Structs that begin with their size, so that a program and the library may differ in age.

use std::{mem, slice};

use symheap::{Error, Result};
use symheap_ffi::invalid;

/// No struct will ever be this large, so a larger size was never set.
const MAX_BYTES: usize = 4096;

/// # Safety
/// It must be `repr(C)`, begin with a `usize`, and be valid with any bytes. It must have no padding,
/// where an old program could leave rubbish that a later field would read.
pub(crate) unsafe trait Growable: Copy {
    /// Its size in the first release that had it. This never changes.
    const FIRST_BYTES: usize;

    fn zeroed() -> Self {
        // SAFETY: any bytes are valid.
        unsafe { mem::zeroed() }
    }

    /// The size that the caller's copy claims.
    ///
    /// # Safety
    /// `pointer` must be null or readable.
    unsafe fn size_at(pointer: *const Self, argument: &str) -> Result<usize> {
        // SAFETY: the caller's promise.
        match unsafe { pointer.cast::<usize>().as_ref() } {
            None => Err(invalid(argument, "it is null")),
            Some(&size) if (Self::FIRST_BYTES..=MAX_BYTES).contains(&size) => Ok(size),
            Some(size) => Err(invalid(argument, format!("its size is {size}, not its sizeof"))),
        }
    }

    /// Fields that the caller's copy lacks are zero. Those that this release lacks must be.
    ///
    /// # Safety
    /// `pointer` must be null, or readable for the size that it claims.
    unsafe fn read(pointer: *const Self, argument: &str) -> Result<Self> {
        // SAFETY: the caller's promise.
        let given = unsafe {
            let size = Self::size_at(pointer, argument)?;
            slice::from_raw_parts(pointer.cast::<u8>(), size)
        };
        let (known, unknown) = given.split_at(given.len().min(size_of::<Self>()));
        if unknown.iter().any(|&byte| byte != 0) {
            let reason = format!("{argument} has a field set that only a later symheap knows");
            return Err(Error::Unsupported(reason));
        }
        let mut value = Self::zeroed();
        // SAFETY: they fit, and any bytes are valid.
        unsafe { (&raw mut value).cast::<u8>().copy_from(known.as_ptr(), known.len()) };
        Ok(value)
    }

    /// The same, where null stands for the defaults.
    ///
    /// # Safety
    /// As for [`read`](Self::read).
    unsafe fn read_or_default(pointer: *const Self, argument: &str) -> Result<Self> {
        if pointer.is_null() {
            return Ok(Self::zeroed());
        }
        // SAFETY: the caller's promise.
        unsafe { Self::read(pointer, argument) }
    }

    /// Fills the fields that both sides know, and leaves the size as it is.
    ///
    /// # Safety
    /// `pointer` must be null, or writable for the size that it claims.
    unsafe fn write(self, pointer: *mut Self, argument: &str) -> Result<()> {
        // SAFETY: the caller's promise, and no more is copied than either side has.
        unsafe {
            let size = Self::size_at(pointer, argument)?;
            pointer.cast::<u8>().copy_from((&raw const self).cast(), size.min(size_of::<Self>()));
            pointer.cast::<usize>().write(size);
        }
        Ok(())
    }
}

/// Implements [`Growable`] for a struct of integers, floats and pointers.
macro_rules! growable {
    ($name:ty, first_bytes = $bytes:literal) => {
        // SAFETY: any bytes are such fields, and a test compiles the header with -Wpadded.
        unsafe impl $crate::sized::Growable for $name {
            const FIRST_BYTES: usize = $bytes;
        }
        const _: () = assert!(size_of::<$name>() >= $bytes);
    };
}
pub(crate) use growable;
