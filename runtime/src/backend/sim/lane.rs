//! One CUDA thread, and the callbacks of kernels/cuda/arch/sim_host.cuh by which it reaches the host.

use std::{
    cell::Cell,
    ffi::{CStr, c_char},
    ptr,
    sync::LazyLock,
    time::{Duration, Instant},
};

use corosensei::Yielder;

use super::{
    abi::{Access, Fence, Line, Operation, Put, StageUse},
    machine::Machine,
};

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

/// One CUDA thread. C++ sees the fields up to `is_transport_busy`.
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
    /// Only the kernel uses it.
    pub is_transport_busy: bool,
    pub yielder: *const Yielder<u32, Suspend>,
    pub machine: *const Machine,
    pub history: History,
    /// In a hostile run.
    pub actor: Option<ActorHandle>,
}

/// What takes over the accesses of kernels in a hostile run. It knows each thread by a number.
pub(super) trait MemoryModel {
    fn preempts(&self, operation: &Operation) -> bool;
    /// Reads into `data`, or writes from it.
    fn access(&self, actor: usize, operation: &Operation, data: &mut [u8]);
    fn put(&self, actor: usize, put: &Put, line: Line);
    fn fence(&self, actor: usize, fence: Fence);
    /// `stage` is the address of the barrier that guards a bulk copy's target.
    fn use_stage(&self, actor: usize, stage: u64, how: StageUse, line: Line);
    /// The thread has done what a GPU would not allow.
    fn fail(&self, actor: usize, why: &str, line: Line);
    /// Whether this run leaves out the barrier, fence or wait with this number.
    fn is_removed(&self, site: u32) -> bool;
}

/// A thread's memory model, and its number there.
#[derive(Clone, Copy)]
pub(super) struct ActorHandle {
    pub model: *const dyn MemoryModel,
    pub number: usize,
}

/// What a thread has done so far, for counting serial steps.
pub(super) struct History {
    /// Its block's, since one thread puts what another has awaited.
    network_steps: *const Cell<u64>,
    domain_steps: Cell<u64>,
    has_just_sent: Cell<bool>,
}

impl History {
    /// `network_steps` must outlive it.
    pub fn new(network_steps: *const Cell<u64>) -> Self {
        Self { network_steps, domain_steps: Cell::new(0), has_just_sent: Cell::new(false) }
    }

    fn network_steps(&self) -> &Cell<u64> {
        // SAFETY: a block outlives its threads, which take turns on one thread of the host.
        unsafe { &*self.network_steps }
    }
}

#[repr(C)]
pub(super) struct Host {
    sync_block: unsafe extern "C" fn(&Lane, bool) -> bool,
    shuffle: unsafe extern "C" fn(&Lane, u32, u32) -> u32,
    spin: unsafe extern "C" fn(&Lane, u32),
    now_ns: extern "C" fn() -> u64,
    multicast_member: extern "C" fn(&Lane, u64, u32) -> *mut u8,
    put: extern "C" fn(&Lane, &Put, &Line),
    let_land: extern "C" fn(&Lane, u64, u64, u32),
    observe: unsafe extern "C" fn(&Lane, &Operation),
    fence: extern "C" fn(&Lane, Fence),
    use_stage: extern "C" fn(&Lane, u64, StageUse, &Line),
    fail: unsafe extern "C" fn(&Lane, *const c_char, &Line),
    is_removed: extern "C" fn(&Lane, u32) -> bool,
}

pub(super) static HOST: Host = Host {
    sync_block,
    shuffle,
    spin,
    now_ns,
    multicast_member,
    put,
    let_land,
    observe,
    fence,
    use_stage,
    fail,
    is_removed,
};

impl Lane {
    fn machine(&self) -> &Machine {
        // SAFETY: a machine outlives its kernels.
        unsafe { &*self.machine }
    }

    fn model(&self) -> Option<(&dyn MemoryModel, usize)> {
        // SAFETY: a model outlives the blocks of its run.
        self.actor.map(|actor| (unsafe { &*actor.model }, actor.number))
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
    if let Some((model, actor)) = lane.model() {
        model.fence(actor, fence);
    }
}

extern "C" fn use_stage(lane: &Lane, stage: u64, how: StageUse, line: &Line) {
    if let Some((model, actor)) = lane.model() {
        model.use_stage(actor, stage, how, *line);
    }
}

/// In a hostile run it does not return, since the first finding ends the run.
unsafe extern "C" fn fail(lane: &Lane, why: *const c_char, line: &Line) {
    let Some((model, actor)) = lane.model() else { return };
    // SAFETY: kernels pass a string literal.
    model.fail(actor, &unsafe { CStr::from_ptr(why) }.to_string_lossy(), *line);
    // SAFETY: kernels pass their own lane.
    unsafe { lane.suspend(Suspend::Preempted) };
}

extern "C" fn is_removed(lane: &Lane, site: u32) -> bool {
    lane.model().is_some_and(|(model, _)| model.is_removed(site))
}

extern "C" fn put(lane: &Lane, put: &Put, line: &Line) {
    if let Some((model, actor)) = lane.model() {
        return model.put(actor, put, *line);
    }
    let steps = lane.history.network_steps().get() + 1;
    lane.machine().with_network(|network| network.put(*put, steps));
    lane.machine().count(|traffic| {
        let is_near =
            lane.machine().domain.get().is_some_and(|pes| pes.contains(&(put.pe as usize)));
        let link = if is_near { &mut traffic.domain } else { &mut traffic.network };
        link.bytes += put.bytes;
        link.messages += 1;
        link.signals += u64::from(put.flag != 0);
    });
}

/// A hostile run lands puts by its own schedule.
extern "C" fn let_land(lane: &Lane, word: u64, value: u64, sender: u32) {
    if lane.hostile {
        return;
    }
    let machine = lane.machine();
    let Some(steps) = machine.with_network(|network| network.test(word, value, sender as usize))
    else {
        return;
    };
    lane.history.network_steps().update(|own| own.max(steps));
    machine.count(|traffic| traffic.network.serial_steps = traffic.network.serial_steps.max(steps));
}

unsafe extern "C" fn observe(lane: &Lane, operation: &Operation) {
    if let Some((model, actor)) = lane.model() {
        if model.preempts(operation) {
            // SAFETY: kernels pass their own lane.
            unsafe { lane.suspend(Suspend::Preempted) };
        }
        // SAFETY: `data` is a variable of the calling kernel, and has this many bytes.
        let data = unsafe { std::slice::from_raw_parts_mut(operation.data, operation.bytes) };
        return model.access(actor, operation, data);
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
