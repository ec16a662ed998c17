//! Runs one grid on the calling thread, with all its blocks live at once.

use super::{
    block::{Block, Kernel, Stacks, State},
    lane::Suspend,
    machine::Machine,
    network::Network,
};
use crate::{
    process::Backoff,
    types::{Error, Result},
};

/// # Safety
/// The kernel's arguments, and all that they point to, must be valid.
pub(super) unsafe fn run(kernel: &Kernel, machine: &Machine, stacks: &mut Stacks) -> Result<()> {
    let mut grid = Vec::new();
    let started = (0..kernel.shape.blocks).try_for_each(|block| {
        // SAFETY: the caller's promise; no block outlives this function.
        unsafe { Block::start(kernel, block, machine, stacks, |_| None) }
            .map(|block| grid.push(block))
    });
    let outcome = started.and_then(|()| run_to_end(&mut grid, machine));
    grid.into_iter().for_each(|block| block.retire(stacks));
    outcome
}

fn run_to_end(grid: &mut [Block], machine: &Machine) -> Result<()> {
    let mut backoff = Backoff::default();
    loop {
        let mut progressed = false;
        for block in grid.iter_mut() {
            progressed |= advance(block);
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

/// Runs each fiber that can, once. True if any did more than repeat a failed poll.
fn advance(block: &mut Block) -> bool {
    let progressed = block.fibers.iter_mut().fold(false, |any, fiber| any | fiber.step());
    if progressed {
        block.complete_barriers();
    }
    progressed
}
