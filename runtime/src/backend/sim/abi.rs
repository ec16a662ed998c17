//! The scheduler's side of kernels/cuda/arch/sim_host.cuh.

use std::{
    cell::Cell,
    ffi::c_char,
    ptr,
    sync::LazyLock,
    time::{Duration, Instant},
};

use corosensei::Yielder;

use super::{Machine, hostile::Thread, network::Put};

/// Why a fiber hands control back. It resumes with a `u32`: the barrier's vote or the shuffled value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Suspend {
    Barrier {
        vote: bool,
    },
    Shuffle {
        value: u32,
        source: u32,
    },
    Spin {
        spins: u32,
    },
    /// In a hostile run, between any two accesses.
    Preempted,
}

/// A kernel's entry point.
pub(super) type Entry = unsafe extern "C" fn(*mut Lane, *const u64);

/// One CUDA thread. C++ sees the fields up to `hostile`.
#[repr(C)]
pub(super) struct Lane {
    pub host: &'static Host,
    pub shared_memory: *mut u8,
    pub thread: u32,
    pub block: u32,
    pub threads: u32,
    pub blocks: u32,
    pub observed: bool,
    pub hostile: bool,
    pub yielder: *const Yielder<u32, Suspend>,
    pub machine: *const Machine,
    pub history: History,
    /// In a hostile run.
    pub adversary: Option<Thread>,
}

/// What a thread has done so far, for counting serial steps.
#[derive(Default)]
pub(super) struct History {
    network_steps: Cell<u64>,
    domain_steps: Cell<u64>,
    has_just_sent: Cell<bool>,
}

macro_rules! kernel_enums {
    ($($name:ident { $($variant:ident),* })*) => {$(
        #[repr(u32)]
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[allow(dead_code, reason = "kernels construct them")]
        pub(super) enum $name { $($variant),* }
    )*};
}
kernel_enums! {
    Access { Load, Store, Poll, Post, Signal, Probe }
    Order { Relaxed, Acquire, Release }
    Reach { System, Gpu }
    Proxy { Generic, Multicast, Bulk }
    Fence { Alias, Bulk, PreviousKernel, Puts }
}

/// A place in the kernels' source.
#[repr(C)]
#[derive(Clone, Copy)]
pub(super) struct Line {
    pub file: *const c_char,
    pub number: u32,
}

#[repr(C)]
#[derive(Clone, Copy)]
pub(super) struct Operation {
    pub line: Line,
    pub access: Access,
    pub order: Order,
    pub reach: Reach,
    pub proxy: Proxy,
    pub address: u64,
    pub data: *mut u8,
    pub bytes: usize,
}

#[repr(C)]
pub(super) struct Host {
    sync_block: unsafe extern "C" fn(&Lane, bool) -> bool,
    shuffle: unsafe extern "C" fn(&Lane, u32, u32) -> u32,
    spin: unsafe extern "C" fn(&Lane, u32),
    now_ns: extern "C" fn() -> u64,
    multicast_member: extern "C" fn(&Lane, u64, u32) -> *mut u8,
    put: extern "C" fn(&Lane, &Put, &Line),
    test_signal: extern "C" fn(&Lane, u64, u64, u32) -> bool,
    observe: unsafe extern "C" fn(&Lane, &Operation),
    fence: extern "C" fn(&Lane, Fence),
}

pub(super) static HOST: Host =
    Host { sync_block, shuffle, spin, now_ns, multicast_member, put, test_signal, observe, fence };

impl Lane {
    fn machine(&self) -> &Machine {
        // SAFETY: a machine outlives its kernels.
        unsafe { &*self.machine }
    }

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
    // Waits take the times near 0 to mean "never", as a GPU's clock is far past them.
    (ORIGIN.elapsed() + Duration::from_secs(1)).as_nanos() as u64
}

extern "C" fn multicast_member(lane: &Lane, address: u64, member: u32) -> *mut u8 {
    let resolved = lane.machine().switch.resolve(address, member as usize);
    ptr::with_exposed_provenance_mut(resolved.unwrap_or(0) as usize)
}

extern "C" fn fence(lane: &Lane, fence: Fence) {
    lane.adversary.iter().for_each(|thread| thread.fence(fence));
}

extern "C" fn put(lane: &Lane, put: &Put, line: &Line) {
    if let Some(thread) = &lane.adversary {
        return thread.put(put, *line);
    }
    let steps = lane.history.network_steps.get() + 1;
    lane.machine().with_network(|network| network.put(*put, steps));
    lane.machine().count(|traffic| {
        let is_near =
            lane.machine().domain.get().is_some_and(|pes| pes.contains(&(put.pe as usize)));
        let link = if is_near { &mut traffic.domain } else { &mut traffic.network };
        link.bytes += put.bytes;
        link.messages += 1;
    });
}

extern "C" fn test_signal(lane: &Lane, flag: u64, value: u64, sender: u32) -> bool {
    if lane.hostile {
        // SAFETY: kernels pass a flag in their heap, and a hostile run has one thread.
        return unsafe { *ptr::with_exposed_provenance::<u64>(flag as usize) } == value;
    }
    let machine = lane.machine();
    let Some(steps) = machine.with_network(|network| network.test(flag, value, sender as usize))
    else {
        return false;
    };
    lane.history.network_steps.update(|own| own.max(steps));
    machine.count(|traffic| traffic.network.serial_steps = traffic.network.serial_steps.max(steps));
    true
}

unsafe extern "C" fn observe(lane: &Lane, operation: &Operation) {
    if let Some(thread) = &lane.adversary {
        // SAFETY: kernels pass their own lane, and an access that they could make themselves.
        unsafe {
            if thread.is_preempted(operation) {
                lane.suspend(Suspend::Preempted);
            }
            return thread.access(operation);
        }
    }
    let Operation { address, bytes, access, .. } = *operation;
    let History { domain_steps, has_just_sent, .. } = &lane.history;
    let is_remote = lane.machine().memory.is_a_peers(address);
    lane.machine().count(|traffic| {
        let link = &mut traffic.domain;
        match (access, is_remote) {
            (Access::Signal, true) => link.messages += 1,
            (_, true) => link.bytes += bytes as u64,
            (Access::Poll, false) if has_just_sent.take() => domain_steps.update(|steps| steps + 1),
            (_, false) => {}
        }
        link.serial_steps = link.serial_steps.max(domain_steps.get());
    });
    if is_remote && matches!(access, Access::Store | Access::Post | Access::Signal) {
        has_just_sent.set(true);
    }
}
