//! The shared memory through which each rank hands its work to the card. card.cu is the other side.

use std::{
    fs::File,
    hint, io,
    sync::atomic::{AtomicU64, Ordering},
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use memmap2::MmapMut;
use serde::Serialize;

/// The card maps the heap of PE p at p times this. Addresses in a `Work` count from there.
pub const HEAP_SPAN: u64 = 1 << 37;
/// The work that a ring holds.
pub const RING_SLOTS: usize = 4096;
/// A card that has taken nothing for this long is gone.
const PATIENCE: Duration = Duration::from_secs(30);

/// One thing for the card to do. It finishes each before it starts the ring's next.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Work {
    Copy { to: u64, from: u64, bytes: u64 },
    Store { to: u64, value: u64, bytes: u64 },
    Add { to: u64, value: u64, bytes: u64 },
}

impl Work {
    fn encode(self) -> [u64; 4] {
        match self {
            Self::Copy { to, from, bytes } => [0, to, from, bytes],
            Self::Store { to, value, bytes } => [1, to, value, bytes],
            Self::Add { to, value, bytes } => [2, to, value, bytes],
        }
    }
}

/// What one rank has asked of its transport, NVSHMEM's own requests included.
#[repr(C)]
#[derive(Debug, Default, Serialize)]
pub struct Counts {
    /// Writes of data.
    pub puts: AtomicU64,
    /// Reads of data.
    pub gets: AtomicU64,
    /// The data of both.
    pub bytes: AtomicU64,
    /// Signals and other atomics.
    pub signals: AtomicU64,
    /// Requests to keep order.
    pub fences: AtomicU64,
    /// Requests to complete everything.
    pub quiets: AtomicU64,
}

/// A counter on a cache line of its own.
#[repr(C, align(128))]
struct Position(AtomicU64);

/// One PE's queue.
#[repr(C)]
pub struct Ring {
    /// The work that the plug-in has written, and that the card has finished.
    posted: Position,
    done: Position,
    slots: [[AtomicU64; 4]; RING_SLOTS],
    /// The launcher's number for this PE.
    pub rank: AtomicU64,
    /// Its requests so far.
    pub counts: Counts,
}

impl Ring {
    /// One thread at a time may post.
    pub(crate) fn post(&self, work: Work) -> Result<()> {
        let next = self.posted.0.load(Ordering::Relaxed);
        self.wait_until_done((next + 1).saturating_sub(RING_SLOTS as u64))?;
        for (word, value) in self.slots[next as usize % RING_SLOTS].iter().zip(work.encode()) {
            word.store(value, Ordering::Relaxed);
        }
        self.posted.0.store(next + 1, Ordering::Release);
        Ok(())
    }

    /// Waits until all that was posted has landed.
    pub(crate) fn drain(&self) -> Result<()> {
        self.wait_until_done(self.posted.0.load(Ordering::Relaxed))
    }

    fn wait_until_done(&self, count: u64) -> Result<()> {
        let mut start = None;
        while self.done.0.load(Ordering::Acquire) < count {
            let waited = start.get_or_insert_with(Instant::now).elapsed();
            ensure!(waited < PATIENCE, "the card has stopped taking work");
            hint::spin_loop();
        }
        Ok(())
    }
}

/// The rings of all PEs, in order.
pub struct Rings(MmapMut);

impl Rings {
    /// Maps `file`, which is empty or holds the rings of as many `pes`.
    pub(crate) fn map(file: &File, pes: u32) -> io::Result<Self> {
        file.set_len(u64::from(pes) * size_of::<Ring>() as u64)?;
        // SAFETY: the file lies in the rig's private folder, and is used only through atomics.
        unsafe { MmapMut::map_mut(file) }.map(Self)
    }
}

impl std::ops::Deref for Rings {
    type Target = [Ring];

    fn deref(&self) -> &[Ring] {
        let count = self.0.len() / size_of::<Ring>();
        // SAFETY: a mapping starts on a page, and any bytes are a valid `Ring`.
        unsafe { std::slice::from_raw_parts(self.0.as_ptr().cast(), count) }
    }
}
