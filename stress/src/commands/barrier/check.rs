//! Two checks that no rank leaves a barrier before the last arrives.

use std::{thread, time::Duration};

use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use serde_json::Map;
use symheap::{BarrierMode, CommunicatorState, KernelArgs, LaunchShape, Moment};

use crate::support::{
    context::{Context, Rank},
    failure::{Failure, Outcome},
    faults::{Faults, flip_last_byte},
};

const LONGEST_DELAY: Duration = Duration::from_micros(500);
/// How long the others get to leave a barrier that they must not.
const GRACE: Duration = Duration::from_millis(5);

/// Runs `calls` barriers back to back, with stragglers. What each rank stored to its domain before
/// one must be there after it.
pub fn stores_arrive(
    context: &mut Context,
    rank: &Rank,
    mode: BarrierMode,
    (calls, in_graph): (u64, bool),
    faults: &Faults,
) -> Outcome {
    let Rank { runtime, communicator, stream } = rank;
    let (world, domain) = (communicator.group(), communicator.group().domain());
    let stamps = world.alloc::<u64>(2 * domain.size())?;
    let prepare = || {
        let first_wrong = runtime.alloc(1)?;
        stream.upload(&first_wrong, &[u64::MAX])?;
        stream.upload(&stamps, &vec![0; 2 * domain.size()])?;
        let load = |name| world.kernel(include_str!("stamps.cu"), name);
        Ok((first_wrong, load("stamp")?, load("inspect")?))
    };
    let (first_wrong, stamp, inspect) = world.vote("prepare to check", prepare())?;

    let mut random = ChaCha8Rng::seed_from_u64(context.common.seed);
    let faults = faults.of_rank(world.rank());
    let mut step = |call| -> Outcome {
        let (late, delay) =
            (random.random_range(0..4 * world.size()), LONGEST_DELAY.mul_f64(random.random()));
        if late == world.rank() {
            stream.sleep(delay)?;
        }
        let arguments = KernelArgs::new()
            .window(&stamps)?
            .pointer(&first_wrong)
            .value([call, domain.rank() as u64]);
        // SAFETY: the arguments are stamps.cu's `Args`, and both kernels stay within them.
        let launch = |kernel: &symheap::Kernel| unsafe {
            kernel.launch(stream, LaunchShape::new(1, 32), &arguments)
        };
        launch(&stamp)?;
        faults.plant(call, rank)?;
        communicator.barrier(mode, stream)?;
        if faults.spoiling(call).next().is_some() {
            flip_last_byte(
                stream,
                stamps.as_slice().slice(..(call as usize % 2 + 1) * domain.size())?.as_bytes(),
            )?;
        }
        Ok(launch(&inspect)?)
    };
    let runs = rank.run(in_graph, || {
        (0..calls).try_for_each(&mut step)?;
        // Otherwise the next replay's first stamp could overwrite one that a peer has yet to inspect.
        Ok(if in_graph { communicator.barrier(mode, stream) } else { Ok(()) }?)
    })?;
    communicator.synchronize(stream)?;
    let by_rank = world.host_all_gather(stream.download(&first_wrong)?[0])?;
    if let Some(&call) = by_rank.iter().min().filter(|&&call| call != u64::MAX) {
        return Err(blame(
            by_rank.iter().map(|&own| own == call),
            call,
            "lacked a peer's earlier store",
        ));
    }
    context.report.calls_checked += runs * calls;
    Ok(stamps.free()?)
}

/// Holds back each rank in turn, while the others say whether they have left. No clocks are
/// compared, and no memory is shared, so this holds across domains.
pub fn all_wait_for_the_last(context: &mut Context, rank: &Rank, mode: BarrierMode) -> Outcome {
    let Rank { communicator, stream, .. } = rank;
    let world = communicator.group();
    for last in 0..world.size() {
        let CommunicatorState { enqueued, started, .. } = communicator.dump_state();
        let (call, start) = (enqueued.unwrap_or(started), Moment::now());
        let mut has_left = false;
        if world.rank() != last {
            communicator.barrier(mode, stream)?;
            while communicator.dump_state().started <= call
                && start.elapsed() < context.common.timeout / 4
            {
                thread::sleep(GRACE / 10);
            }
        }
        world.host_all_gather(())?;
        if world.rank() != last {
            thread::sleep(GRACE);
            has_left = communicator.dump_state().finished.is_some_and(|finished| finished > call);
        }
        let have_left = world.host_all_gather(has_left)?;
        if world.rank() == last {
            communicator.barrier(mode, stream)?;
        }
        communicator.synchronize(stream)?;
        if have_left.contains(&true) {
            return Err(blame(
                have_left.into_iter(),
                call,
                &format!("left before rank {last} arrived"),
            ));
        }
        context.report.calls_checked += 1;
    }
    Ok(())
}

fn blame(is_guilty: impl Iterator<Item = bool>, call: u64, deed: &str) -> Failure {
    let culprits: Vec<usize> =
        is_guilty.enumerate().filter(|(_, own)| *own).map(|(rank, _)| rank).collect();
    let message = format!("in barrier {call}, rank(s) {culprits:?} {deed}");
    Failure::wrong_output(culprits, call, message, Map::new())
}
