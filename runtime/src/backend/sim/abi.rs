//! The scheduler's side of kernels/cuda/arch/sim.cuh.

use std::{cell::Cell, ptr, sync::LazyLock, time::Instant};

use corosensei::Yielder;

use super::{Machine, network::Put};

/// Why a fiber hands control back. It resumes with a `u32`: the barrier's vote or the shuffled value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Suspend {
    Barrier { vote: bool },
    Shuffle { value: u32, source: u32 },
    Spin { spins: u32 },
}

/// A kernel's entry point.
pub(super) type Entry = unsafe extern "C" fn(*mut Lane, *const u64);

/// One CUDA thread. C++ sees the fields up to `observed`.
#[repr(C)]
pub(super) struct Lane {
    pub host: &'static Host,
    pub shared_memory: *mut u8,
    pub thread: u32,
    pub block: u32,
    pub threads: u32,
    pub blocks: u32,
    pub observed: bool,
    pub yielder: *const Yielder<u32, Suspend>,
    pub machine: *const Machine,
    pub history: History,
}

/// What a thread has done so far, for counting serial steps.
#[derive(Default)]
pub(super) struct History {
    network_steps: Cell<u64>,
    domain_steps: Cell<u64>,
    has_just_sent: Cell<bool>,
}

#[repr(u32)]
#[derive(Clone, Copy, PartialEq, Eq)]
#[allow(dead_code, reason = "kernels construct them")]
enum Access {
    Load,
    Store,
    Poll,
    Signal,
}

#[repr(C)]
pub(super) struct Host {
    sync_block: unsafe extern "C" fn(&Lane, bool) -> bool,
    shuffle: unsafe extern "C" fn(&Lane, u32, u32) -> u32,
    spin: unsafe extern "C" fn(&Lane, u32),
    now_ns: extern "C" fn() -> u64,
    multicast_member: extern "C" fn(&Lane, u64, u32) -> *mut u8,
    put: extern "C" fn(&Lane, &Put),
    test_signal: extern "C" fn(&Lane, u64, u64, u32) -> bool,
    observe: extern "C" fn(&Lane, u64, u32, Access),
}

pub(super) static HOST: Host =
    Host { sync_block, shuffle, spin, now_ns, multicast_member, put, test_signal, observe };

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
    // Waits take 0 to mean "not started".
    ORIGIN.elapsed().as_nanos() as u64 + 1
}

extern "C" fn multicast_member(lane: &Lane, address: u64, member: u32) -> *mut u8 {
    let resolved = lane.machine().switch.resolve(address, member as usize);
    ptr::with_exposed_provenance_mut(resolved.unwrap_or(0) as usize)
}

extern "C" fn put(lane: &Lane, put: &Put) {
    let steps = lane.history.network_steps.get() + 1;
    lane.machine().with_network(|network| network.put(*put, steps));
    lane.machine().count(|traffic| {
        traffic.network.bytes += put.bytes;
        traffic.network.messages += 1;
    });
}

extern "C" fn test_signal(lane: &Lane, flag: u64, value: u64, sender: u32) -> bool {
    let machine = lane.machine();
    let Some(steps) = machine.with_network(|network| network.test(flag, value, sender as usize))
    else {
        return false;
    };
    lane.history.network_steps.update(|own| own.max(steps));
    machine.count(|traffic| traffic.network.serial_steps = traffic.network.serial_steps.max(steps));
    true
}

extern "C" fn observe(lane: &Lane, address: u64, bytes: u32, access: Access) {
    let History { domain_steps, has_just_sent, .. } = &lane.history;
    let is_remote = lane.machine().memory.is_a_peers(address);
    lane.machine().count(|traffic| {
        let link = &mut traffic.domain;
        match (access, is_remote) {
            (Access::Signal, true) => link.messages += 1,
            (_, true) => link.bytes += u64::from(bytes),
            (Access::Poll, false) if has_just_sent.take() => domain_steps.update(|steps| steps + 1),
            (_, false) => {}
        }
        link.serial_steps = link.serial_steps.max(domain_steps.get());
    });
    if is_remote && matches!(access, Access::Store | Access::Signal) {
        has_just_sent.set(true);
    }
}
