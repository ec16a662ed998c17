//! One block of a simulated grid. Each CUDA thread is a fiber.

use std::{cell::Cell, ptr, rc::Rc};

use corosensei::{Coroutine, CoroutineResult, stack::DefaultStack};
use symheap_kernels::abi::WARP_LANES;

use super::{
    lane::{ActorHandle, Entry, HOST, History, Lane, Suspend},
    machine::Machine,
    model::POISON,
};
use crate::types::{Error, LaunchShape, Result};

const STACK_BYTES: usize = 64 << 10;

/// A kernel with its arguments.
#[derive(Clone)]
pub(super) struct Kernel {
    pub entry: Entry,
    pub shape: LaunchShape,
    pub arguments: Box<[u64]>,
}

/// Fibers' stacks, kept from one launch to the next.
#[derive(Default)]
pub(super) struct Stacks(Vec<DefaultStack>);

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum State {
    /// Will resume with this value.
    Ready(u32),
    Suspended(Suspend),
    Finished,
}

pub(super) struct Fiber {
    coroutine: Coroutine<u32, Suspend, (), DefaultStack>,
    pub state: State,
}

#[derive(Clone, Copy)]
#[repr(align(256))]
struct SharedLine(#[allow(dead_code, reason = "kernels read it")] [u8; 256]);

pub(super) struct Block {
    pub fibers: Vec<Fiber>,
    _shared_memory: Vec<SharedLine>,
    _network_steps: Rc<Cell<u64>>,
}

impl Block {
    /// In a hostile run, `actor_of` gives each thread its memory model.
    ///
    /// # Safety
    /// The kernel's arguments, and all that they point to, must be valid. They, the machine and
    /// the memory model must outlive the block.
    pub unsafe fn start(
        kernel: &Kernel,
        block: u32,
        machine: &Machine,
        stacks: &mut Stacks,
        actor_of: impl Fn(u32) -> Option<ActorHandle>,
    ) -> Result<Self> {
        let (entry, arguments) = (kernel.entry, kernel.arguments.as_ptr());
        let LaunchShape { blocks, threads, shared_bytes, .. } = kernel.shape;
        let mut lines = vec![SharedLine([POISON; 256]); (shared_bytes as usize).div_ceil(256)];
        let (shared_memory, is_counted) =
            (lines.as_mut_ptr().cast(), machine.traffic.lock().is_some());
        let network_steps = Rc::default();
        let steps = Rc::as_ptr(&network_steps);
        let new_stack = || {
            DefaultStack::new(STACK_BYTES)
                .map_err(Error::system("allocate a stack for each simulated thread"))
        };
        let stacks = (0..threads).map(|_| stacks.0.pop().map_or_else(new_stack, Ok));
        let fibers =
            stacks.collect::<Result<Vec<_>>>()?.into_iter().zip(0..).map(|(stack, thread)| {
                let (actor, machine) = (actor_of(thread), ptr::from_ref(machine));
                let coroutine = Coroutine::with_stack(stack, move |yielder, _| {
                    let mut lane = Lane {
                        host: &HOST,
                        shared_memory,
                        thread,
                        block,
                        threads,
                        blocks,
                        observed: is_counted || actor.is_some(),
                        hostile: actor.is_some(),
                        is_transport_busy: false,
                        yielder,
                        machine,
                        history: History::new(steps),
                        actor,
                    };
                    // SAFETY: the caller's promise.
                    unsafe { entry(&mut lane, arguments) }
                });
                Fiber { coroutine, state: State::Ready(0) }
            });
        Ok(Self { fibers: fibers.collect(), _shared_memory: lines, _network_steps: network_steps })
    }

    /// Ends it, wherever its threads are.
    pub fn retire(self, stacks: &mut Stacks) {
        for Fiber { mut coroutine, .. } in self.fibers {
            // SAFETY: a fiber's stack holds nothing that needs dropping.
            unsafe { coroutine.force_reset() };
            stacks.0.push(coroutine.into_stack());
        }
    }

    /// Lets the warps and the block go on where all their threads have arrived. True if the block has.
    pub fn complete_barriers(&mut self) -> bool {
        self.fibers.chunks_mut(WARP_LANES as usize).for_each(complete_shuffle);
        complete_barrier(&mut self.fibers)
    }
}

impl Fiber {
    /// Runs it if it can. True if it did more than repeat a failed poll.
    pub fn step(&mut self) -> bool {
        let value = match self.state {
            State::Ready(value) => value,
            State::Suspended(Suspend::Spin { .. } | Suspend::Preempted) => 0,
            State::Suspended(_) | State::Finished => return false,
        };
        self.state = match self.coroutine.resume(value) {
            CoroutineResult::Yield(why) => State::Suspended(why),
            CoroutineResult::Return(()) => State::Finished,
        };
        !matches!(self.state, State::Suspended(Suspend::Spin { spins: 2.. }))
    }
}

/// As on a GPU, threads that have exited count as arrived.
fn complete_barrier(fibers: &mut [Fiber]) -> bool {
    let all = fibers.iter().try_fold(true, |all, fiber| match fiber.state {
        State::Suspended(Suspend::Barrier { vote }) => Some(all && vote),
        State::Finished => Some(all),
        _ => None,
    });
    let Some(all) = all else { return false };
    for fiber in fibers.iter_mut().filter(|fiber| fiber.state != State::Finished) {
        fiber.state = State::Ready(all.into());
    }
    true
}

fn complete_shuffle(warp: &mut [Fiber]) {
    let mut offered = [u32::from_ne_bytes([POISON; 4]); WARP_LANES as usize];
    for (fiber, offer) in warp.iter().zip(&mut offered) {
        match fiber.state {
            State::Suspended(Suspend::Shuffle { value, .. }) => *offer = value,
            State::Finished => {}
            _ => return,
        }
    }
    for fiber in warp {
        if let State::Suspended(Suspend::Shuffle { source, .. }) = fiber.state {
            fiber.state = State::Ready(offered[source as usize]);
        }
    }
}
