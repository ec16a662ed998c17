//! Opaque handles. None is given out twice, so a stale one is always an error.
//!
//! They are addresses in a range of read-only zeros. So no handle equals another library's pointer,
//! and a library that is given one by mistake finds its magic number missing instead of crashing.

use std::{
    collections::BTreeMap,
    io, ptr,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicUsize, Ordering},
    },
    thread,
    time::Duration,
};

use parking_lot::RwLock;
use symheap::{Error, Result};

use crate::invalid;

/// Address space, which takes no memory. Its upper half is what lies behind the last handle.
const RANGE_BYTES: usize = 256 << 20;
const MOST_HANDLES: usize = RANGE_BYTES / 2 / size_of::<usize>();

static RANGE_START: OnceLock<Result<usize>> = OnceLock::new();

fn reserve_range() -> Result<usize> {
    let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
    // SAFETY: the kernel chooses the place, so no mapping is replaced.
    match unsafe { libc::mmap(ptr::null_mut(), RANGE_BYTES, libc::PROT_READ, flags, -1, 0) } {
        libc::MAP_FAILED => {
            Err(Error::System(format!("cannot reserve handles: {}", io::Error::last_os_error())))
        }
        start => Ok(start.expose_provenance()),
    }
}

fn new_handle() -> Result<usize> {
    static GIVEN: AtomicUsize = AtomicUsize::new(0);
    let start = RANGE_START.get_or_init(reserve_range).clone()?;
    match GIVEN.fetch_add(1, Ordering::Relaxed) {
        number @ ..MOST_HANDLES => Ok(start + number * size_of::<usize>()),
        _ => Err(Error::Unsupported(format!("a process can make {MOST_HANDLES} handles at most"))),
    }
}

/// Whether `pointer` is, or once was, one of this library's handles.
pub fn is_handle<H>(pointer: *const H) -> bool {
    matches!(RANGE_START.get(), Some(&Ok(start)) if pointer.addr().wrapping_sub(start) < RANGE_BYTES)
}

/// The live objects of one kind.
pub struct Handles<T> {
    /// What errors call such a handle.
    argument: &'static str,
    live: RwLock<BTreeMap<usize, Arc<T>>>,
}

impl<T> Handles<T> {
    /// None yet.
    pub const fn new(argument: &'static str) -> Self {
        Self { argument, live: RwLock::new(BTreeMap::new()) }
    }

    /// Keeps `object` until it is taken.
    pub fn insert<H>(&self, object: T) -> Result<*mut H> {
        let handle = new_handle()?;
        self.live.write().insert(handle, Arc::new(object));
        Ok(ptr::with_exposed_provenance_mut(handle))
    }

    /// The object, for the length of a call.
    pub fn get<H>(&self, handle: *const H) -> Result<Arc<T>> {
        self.live.read().get(&handle.addr()).cloned().ok_or_else(|| self.refusal(handle))
    }

    /// Ends the handle, and waits for other threads' calls on it, all of which are bounded.
    pub fn take<H>(&self, handle: *const H) -> Result<T> {
        let removed = self.live.write().remove(&handle.addr());
        let mut shared = removed.ok_or_else(|| self.refusal(handle))?;
        loop {
            match Arc::try_unwrap(shared) {
                Ok(object) => return Ok(object),
                Err(in_use) => shared = in_use,
            }
            thread::sleep(Duration::from_millis(1));
        }
    }

    fn refusal<H>(&self, handle: *const H) -> Error {
        match handle.is_null() {
            true => invalid(self.argument, "it is null"),
            false => invalid(self.argument, "it has been destroyed, or never was one"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_handle_names_one_object_of_one_kind_once() {
        let (numbers, words) = (Handles::new("number"), Handles::new("word"));
        let (seven, word): (*mut u64, *mut u64) =
            (numbers.insert(7).unwrap(), words.insert("a").unwrap());
        assert!(numbers.get(word).is_err() && words.get(seven).is_err());
        assert_eq!(numbers.take(seven), Ok(7));
        assert_ne!(numbers.insert(8).unwrap(), seven);
        assert!(numbers.get(seven).is_err() && numbers.take(seven).is_err());
        assert!(is_handle(seven) && !is_handle(&numbers) && !is_handle(ptr::null::<u8>()));
        // SAFETY: handles are readable.
        assert_eq!(unsafe { seven.byte_add(8 << 20).read() }, 0);
    }
}
