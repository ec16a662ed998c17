//! The scheduler's side of kernels/cuda/arch/sim.cuh.

use std::{ptr, sync::LazyLock, time::Instant};

use corosensei::Yielder;

use super::switch::Switch;

/// Why a fiber hands control back. It resumes with a `u32`: the barrier's vote or the shuffled value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Suspend {
    Barrier { vote: bool },
    Shuffle { value: u32, source: u32 },
    Spin { spins: u32 },
}

/// A kernel's entry point.
pub(super) type Entry = unsafe extern "C" fn(*mut Lane, *const u64);

/// One CUDA thread. C++ sees the fields up to `blocks`.
#[repr(C)]
pub(super) struct Lane {
    pub host: &'static Host,
    pub shared_memory: *mut u8,
    pub thread: u32,
    pub block: u32,
    pub threads: u32,
    pub blocks: u32,
    pub yielder: *const Yielder<u32, Suspend>,
    pub switch: *const Switch,
}

#[repr(C)]
pub(super) struct Host {
    sync_block: unsafe extern "C" fn(&Lane, bool) -> bool,
    shuffle: unsafe extern "C" fn(&Lane, u32, u32) -> u32,
    spin: unsafe extern "C" fn(&Lane, u32),
    now_ns: extern "C" fn() -> u64,
    multicast_member: unsafe extern "C" fn(&Lane, u64, u32) -> *mut u8,
}

pub(super) static HOST: Host = Host { sync_block, shuffle, spin, now_ns, multicast_member };

impl Lane {
    /// # Safety
    /// Only this lane's own fiber may call it.
    unsafe fn suspend(&self, why: Suspend) -> u32 {
        // SAFETY: the yielder lives on the calling fiber's stack.
        unsafe { (*self.yielder).suspend(why) }
    }
}

unsafe extern "C" fn sync_block(lane: &Lane, vote: bool) -> bool {
    // SAFETY: kernels pass their own lane.
    unsafe { lane.suspend(Suspend::Barrier { vote }) != 0 }
}

unsafe extern "C" fn shuffle(lane: &Lane, value: u32, source: u32) -> u32 {
    // SAFETY: kernels pass their own lane.
    unsafe { lane.suspend(Suspend::Shuffle { value, source }) }
}

unsafe extern "C" fn spin(lane: &Lane, spins: u32) {
    // SAFETY: kernels pass their own lane.
    unsafe { lane.suspend(Suspend::Spin { spins }) };
}

extern "C" fn now_ns() -> u64 {
    static ORIGIN: LazyLock<Instant> = LazyLock::new(Instant::now);
    // Waits take 0 to mean "not started".
    ORIGIN.elapsed().as_nanos() as u64 + 1
}

unsafe extern "C" fn multicast_member(lane: &Lane, address: u64, member: u32) -> *mut u8 {
    // SAFETY: the switch outlives every kernel of its device.
    let switch = unsafe { &*lane.switch };
    ptr::with_exposed_provenance_mut(switch.resolve(address, member as usize).unwrap_or(0) as usize)
}
