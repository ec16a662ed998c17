//! Runs one grid on the calling thread. Each CUDA thread is a fiber, and all blocks are live at once.

use corosensei::{Coroutine, CoroutineResult, stack::DefaultStack};
use symheap_kernels::abi::WARP_LANES;

use super::{
    Machine,
    abi::{Entry, HOST, Lane, Suspend},
    network::Network,
};
use crate::{Error, LaunchShape, Result, backoff::Backoff};

const STACK_BYTES: usize = 64 << 10;

/// Keeps fibers' stacks from one launch to the next.
#[derive(Default)]
pub(super) struct Scheduler {
    stacks: Vec<DefaultStack>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    /// Will resume with this value.
    Ready(u32),
    Suspended(Suspend),
    Finished,
}

struct Fiber {
    coroutine: Coroutine<u32, Suspend, (), DefaultStack>,
    state: State,
}

#[derive(Clone, Copy)]
#[repr(align(256))]
struct SharedLine(#[allow(dead_code, reason = "kernels read it")] [u8; 256]);

struct Block {
    fibers: Vec<Fiber>,
    _shared_memory: Vec<SharedLine>,
}

impl Scheduler {
    /// # Safety
    /// `entry` must be a kernel for which `arguments`, and all that they point to, are valid.
    pub unsafe fn run(
        &mut self,
        entry: Entry,
        shape: LaunchShape,
        arguments: &[u64],
        machine: &Machine,
    ) -> Result<()> {
        let (arguments, observed) = (arguments.as_ptr(), machine.traffic.lock().is_some());
        let machine_pointer = std::ptr::from_ref(machine);
        let LaunchShape { blocks, threads, shared_bytes, .. } = shape;
        let mut grid = Vec::new();
        let mut start = || {
            for block in 0..blocks {
                let lines = (shared_bytes as usize).div_ceil(size_of::<SharedLine>());
                let mut lines = vec![SharedLine([super::POISON; 256]); lines];
                let shared_memory = lines.as_mut_ptr().cast();
                grid.push(Block { fibers: Vec::new(), _shared_memory: lines });
                let fibers = &mut grid[block as usize].fibers;
                for thread in 0..threads {
                    let coroutine = Coroutine::with_stack(self.stack()?, move |yielder, _| {
                        let host = &HOST;
                        let mut lane = Lane {
                            host,
                            shared_memory,
                            thread,
                            block,
                            threads,
                            blocks,
                            observed,
                            yielder,
                            machine: machine_pointer,
                            history: Default::default(),
                        };
                        // SAFETY: the caller's promise; no fiber outlives `run`.
                        unsafe { entry(&mut lane, arguments) }
                    });
                    fibers.push(Fiber { coroutine, state: State::Ready(0) });
                }
            }
            Ok(())
        };
        let outcome = start().and_then(|()| run_to_end(&mut grid, machine));
        for Fiber { mut coroutine, .. } in grid.into_iter().flat_map(|block| block.fibers) {
            // SAFETY: a fiber's stack holds nothing that needs dropping.
            unsafe { coroutine.force_reset() };
            self.stacks.push(coroutine.into_stack());
        }
        outcome
    }

    fn stack(&mut self) -> Result<DefaultStack> {
        (self.stacks.pop().map_or_else(|| DefaultStack::new(STACK_BYTES), Ok))
            .map_err(Error::system("allocate a stack for each simulated thread of the grid"))
    }
}

fn run_to_end(grid: &mut [Block], machine: &Machine) -> Result<()> {
    let mut backoff = Backoff::default();
    loop {
        let mut progressed = false;
        for block in grid.iter_mut() {
            progressed |= block.advance();
        }
        let states = || grid.iter().flat_map(|block| &block.fibers).map(|fiber| fiber.state);
        if states().all(|state| state == State::Finished) {
            return Ok(());
        }
        if progressed {
            backoff = Backoff::default();
        } else if states().any(|state| matches!(state, State::Suspended(Suspend::Spin { .. }))) {
            // Puts leave only now, as late as they can.
            machine.with_network(Network::advance);
            machine.check()?;
            backoff.pause();
        } else {
            return Err(Error::System("a kernel's threads wait at different barriers".into()));
        }
    }
}

impl Block {
    /// Runs each fiber that can, once. True if any did more than repeat a failed poll.
    fn advance(&mut self) -> bool {
        let mut progressed = false;
        for fiber in &mut self.fibers {
            progressed |= fiber.step();
        }
        if progressed {
            self.fibers.chunks_mut(WARP_LANES as usize).for_each(complete_shuffle);
            complete_barrier(&mut self.fibers);
        }
        progressed
    }
}

impl Fiber {
    fn step(&mut self) -> bool {
        let value = match self.state {
            State::Ready(value) => value,
            State::Suspended(Suspend::Spin { .. }) => 0,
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
fn complete_barrier(fibers: &mut [Fiber]) {
    let all = fibers.iter().try_fold(true, |all, fiber| match fiber.state {
        State::Suspended(Suspend::Barrier { vote }) => Some(all && vote),
        State::Finished => Some(all),
        _ => None,
    });
    let Some(all) = all else { return };
    for fiber in fibers.iter_mut().filter(|fiber| fiber.state != State::Finished) {
        fiber.state = State::Ready(all.into());
    }
}

fn complete_shuffle(warp: &mut [Fiber]) {
    let mut offered = [u32::from_ne_bytes([super::POISON; 4]); WARP_LANES as usize];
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
