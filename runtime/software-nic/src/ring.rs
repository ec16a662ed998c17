//! The shared memory through which each rank hands its work to the card. card.cu is the other side.

use std::{
    cell::UnsafeCell,
    fs::File,
    hint, io,
    sync::atomic::{AtomicBool, AtomicU64, Ordering},
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use memmap2::MmapMut;
use serde::Serialize;

/// The card maps the heap of PE p at p times this. Addresses in a `Work` count from there.
pub const HEAP_SPAN: u64 = 1 << 37;
/// The rest of that span is for NCCL's buffers.
pub(crate) const MOST_HEAP_BYTES: u64 = HEAP_SPAN / 4 * 3;
/// The card cannot reach a rank's own host memory, so NCCL's small messages pass through buffers
/// beside its ring. Each holds a step of NCCL's LL protocol.
pub(crate) const BOUNCE_SLOTS: usize = 16;
pub(crate) const BOUNCE_BYTES: usize = 64 << 10;
/// The work that a ring holds.
pub const RING_SLOTS: usize = 4096;
/// A card that has taken nothing for this long is gone.
const PATIENCE: Duration = Duration::from_secs(30);

/// One thing for the card to do. It finishes each before it starts the ring's next.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Work {
    Copy {
        to: u64,
        from: u64,
        bytes: u64,
    },
    Store {
        to: u64,
        value: u64,
        bytes: u64,
    },
    Add {
        to: u64,
        value: u64,
        bytes: u64,
    },
    /// A copy whose end is awaited, so that the card reports it at once.
    Send {
        to: u64,
        from: u64,
        bytes: u64,
    },
    /// The same, with `from` counted from the first ring.
    SendFromHost {
        to: u64,
        from: u64,
        bytes: u64,
    },
}

impl Work {
    pub fn encode(self) -> [u64; 4] {
        match self {
            Self::Copy { to, from, bytes } => [0, to, from, bytes],
            Self::Store { to, value, bytes } => [1, to, value, bytes],
            Self::Add { to, value, bytes } => [2, to, value, bytes],
            Self::Send { to, from, bytes } => [3, to, from, bytes],
            Self::SendFromHost { to, from, bytes } => [4, to, from, bytes],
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

#[repr(C, align(128))]
struct BounceBuffer(UnsafeCell<[u8; BOUNCE_BYTES]>);

// SAFETY: only `Rings::bounce` touches it, whose callers keep out of each other's way.
unsafe impl Sync for BounceBuffer {}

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
    /// NCCL's ranks may use each other's NICs.
    is_locked: AtomicBool,
    bounce: [BounceBuffer; BOUNCE_SLOTS],
}

impl Ring {
    /// Gives a ticket for `has_done`.
    pub(crate) fn post(&self, work: Work) -> Result<u64> {
        wait_until(|| !self.is_locked.swap(true, Ordering::Acquire))?;
        let next = self.posted.0.load(Ordering::Relaxed);
        // After an error the job ends, so the lock may stay.
        wait_until(|| self.has_done((next + 1).saturating_sub(RING_SLOTS as u64)))?;
        for (word, value) in self.slots[next as usize % RING_SLOTS].iter().zip(work.encode()) {
            word.store(value, Ordering::Relaxed);
        }
        self.posted.0.store(next + 1, Ordering::Release);
        self.is_locked.store(false, Ordering::Release);
        Ok(next + 1)
    }

    /// Whether all up to `ticket` has landed.
    pub(crate) fn has_done(&self, ticket: u64) -> bool {
        self.done.0.load(Ordering::Acquire) >= ticket
    }

    /// Waits until all that was posted has landed.
    pub(crate) fn drain(&self) -> Result<()> {
        let ticket = self.posted.0.load(Ordering::Relaxed);
        wait_until(|| self.has_done(ticket))
    }

    /// Plays the card: takes all work, and gives its words.
    #[cfg(test)]
    pub(crate) fn serve(&self) -> Vec<[u64; 4]> {
        let posted = self.posted.0.load(Ordering::Acquire);
        let slot = |n: u64| self.slots[n as usize % RING_SLOTS].each_ref();
        let taken = self.done.0.swap(posted, Ordering::Release)..posted;
        taken.map(|n| slot(n).map(|word| word.load(Ordering::Relaxed))).collect()
    }
}

fn wait_until(holds: impl Fn() -> bool) -> Result<()> {
    let mut start = None;
    while !holds() {
        let waited = start.get_or_insert_with(Instant::now).elapsed();
        ensure!(waited < PATIENCE, "the card has stopped taking work");
        hint::spin_loop();
    }
    Ok(())
}

/// The rings of all PEs, in order.
pub struct Rings(MmapMut);

impl Rings {
    /// Maps `file`, which is empty or holds the rings of as many `pes`.
    pub(crate) fn map(file: &File, pes: u32) -> io::Result<Self> {
        file.set_len(u64::from(pes) * size_of::<Ring>() as u64)?;
        // SAFETY: the file lies in the rig's private folder, and is shared only as `Ring` allows.
        unsafe { MmapMut::map_mut(file) }.map(Self)
    }

    /// Copies `data` into a bounce buffer of `pe`, and gives that place for `Work::SendFromHost`.
    ///
    /// # Safety
    /// Neither another thread nor the card may be using that buffer.
    pub(crate) unsafe fn bounce(&self, pe: usize, slot: usize, data: &[u8]) -> Result<u64> {
        ensure!(
            data.len() <= BOUNCE_BYTES,
            "a message from the host is above {BOUNCE_BYTES} bytes"
        );
        let buffer = self[pe].bounce[slot].0.get().cast::<u8>();
        // SAFETY: the caller's promise, and it fits.
        unsafe { buffer.copy_from_nonoverlapping(data.as_ptr(), data.len()) };
        Ok((buffer.addr() - self.0.as_ptr().addr()) as u64)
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
