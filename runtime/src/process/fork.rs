//! Children that are forked and never call `exec`, such as the workers of a data loader.
//!
//! Such a child has a copy of every handle, but none of the threads, and is no rank. It must leave the
//! job alone, and must not keep the rank's sockets open: their closing is what tells of a death.

use std::{
    cell::Cell,
    collections::BTreeSet,
    io,
    mem::ManuallyDrop,
    ops::{Deref, DerefMut},
    os::fd::{AsRawFd, RawFd},
    sync::{
        Mutex, MutexGuard, Once, PoisonError,
        atomic::{AtomicU32, Ordering},
    },
};

use crate::types::{Error, Result};

/// The forks between the first process and this one.
static GENERATION: AtomicU32 = AtomicU32::new(0);
/// Not parking_lot's, which in a child could hand the lock to a thread that no longer exists.
static UNINHERITED: Mutex<BTreeSet<RawFd>> = Mutex::new(BTreeSet::new());

type Descriptors = MutexGuard<'static, BTreeSet<RawFd>>;

thread_local! {
    /// Keeps the set whole while this thread forks.
    static HELD: Cell<Option<Descriptors>> = const { Cell::new(None) };
}

/// The process in which something was made.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Process(u32);

impl Process {
    pub fn here() -> Self {
        static HANDLERS: Once = Once::new();
        // SAFETY: the handlers only take one lock, which no holder forks under, and swap descriptors.
        HANDLERS.call_once(|| unsafe {
            libc::pthread_atfork(Some(before_fork), Some(in_parent), Some(in_child));
        });
        Self(GENERATION.load(Ordering::Relaxed))
    }

    /// Whether this process is a child of that one.
    pub fn has_forked(self) -> bool {
        self.0 != GENERATION.load(Ordering::Relaxed)
    }

    pub fn refuse_child(self) -> Result<()> {
        if self.has_forked() {
            let reason = "this process was forked from a rank, and cannot use that rank's runtime";
            return Err(Error::Unsupported(reason.into()));
        }
        Ok(())
    }
}

/// A socket that a forked child does not get.
pub(crate) struct Uninherited<T: AsRawFd>(ManuallyDrop<T>);

impl<T: AsRawFd> Uninherited<T> {
    /// No thread can fork while `open` runs, so it must not block.
    pub fn open(open: impl FnOnce() -> io::Result<T>) -> io::Result<Self> {
        Process::here();
        let mut all = descriptors();
        let socket = open()?;
        all.insert(socket.as_raw_fd());
        Ok(Self(ManuallyDrop::new(socket)))
    }
}

impl<T: AsRawFd> Drop for Uninherited<T> {
    fn drop(&mut self) {
        let mut all = descriptors();
        all.remove(&self.0.as_raw_fd());
        // SAFETY: it is not used again. It is closed here so that no fork comes between the two steps.
        unsafe { ManuallyDrop::drop(&mut self.0) }
    }
}

impl<T: AsRawFd> Deref for Uninherited<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}

impl<T: AsRawFd> DerefMut for Uninherited<T> {
    fn deref_mut(&mut self) -> &mut T {
        &mut self.0
    }
}

fn descriptors() -> Descriptors {
    UNINHERITED.lock().unwrap_or_else(PoisonError::into_inner)
}

extern "C" fn before_fork() {
    HELD.set(Some(descriptors()));
}

extern "C" fn in_parent() {
    drop(HELD.take());
}

/// The numbers stay taken, since the child's copies of their owners may still close them.
extern "C" fn in_child() {
    GENERATION.fetch_add(1, Ordering::Relaxed);
    let Some(all) = HELD.take() else { return };
    // SAFETY: these calls are safe after a fork, and each descriptor belongs to an `Uninherited`.
    unsafe {
        let null = libc::open(c"/dev/null".as_ptr(), libc::O_RDWR | libc::O_CLOEXEC);
        for &socket in all.iter() {
            libc::dup3(null, socket, libc::O_CLOEXEC);
        }
        libc::close(null);
    }
}
