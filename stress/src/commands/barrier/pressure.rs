//! Creates and destroys everything in a loop, and fails if any resource grows.

use std::{
    fs,
    time::{Duration, Instant},
};

use serde::{Deserialize, Serialize};
use symheap::{BarrierMode, Error, Result};

use crate::support::{
    context::{Context, Rank},
    failure::Outcome,
    values::show_size,
};

/// Libraries set themselves up during the first cycles.
const WARM_UP_CYCLES: u64 = 5;

/// What one rank holds. Sizes are in bytes.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Usage {
    /// Of the whole GPU, whoever uses it.
    device: usize,
    heap: usize,
    host: usize,
    mappings: usize,
    descriptors: usize,
    threads: usize,
}

impl Usage {
    fn now(rank: &Rank) -> Result<Self> {
        // An allocation frees what was dropped before it. Ranks that share a GPU must all do that first.
        let _kept =
            rank.communicator.group().vote("free its memory", rank.runtime.alloc::<u8>(1))?;
        let (device, heap) = rank.runtime.memory_in_use()?;
        let unreadable = |cause| Error::System(format!("cannot read /proc/self: {cause}"));
        let entries = |folder| fs::read_dir(folder).map(Iterator::count).map_err(unreadable);
        let status = fs::read_to_string("/proc/self/status").map_err(unreadable)?;
        let resident = status
            .lines()
            .find_map(|line| line.strip_prefix("VmRSS:")?.split_whitespace().next()?.parse().ok());
        let host = resident
            .map(|kib: usize| kib << 10)
            .ok_or_else(|| Error::System("/proc/self/status has no VmRSS".into()))?;
        Ok(Self {
            device,
            heap,
            host,
            mappings: fs::read_to_string("/proc/self/maps").map_err(unreadable)?.lines().count(),
            descriptors: entries("/proc/self/fd")?,
            threads: entries("/proc/self/task")?,
        })
    }

    /// Each with what allocators and threads that are still ending may account for.
    fn fields(self) -> [(&'static str, usize, usize); 6] {
        [
            ("bytes of device memory", self.device, 32 << 20),
            ("bytes of symmetric heap", self.heap, 0),
            ("bytes of host memory", self.host, 8 << 20),
            ("memory mappings", self.mappings, 64),
            ("descriptors", self.descriptors, 0),
            ("threads", self.threads, 3),
        ]
    }
}

pub fn run(
    context: &mut Context,
    rank: &Rank,
    mode: BarrierMode,
    bytes: usize,
    (cycles, duration): (Option<u64>, Option<Duration>),
) -> Outcome {
    let world = rank.communicator.group();
    let mut is_shared = true;
    for _ in 0..WARM_UP_CYCLES {
        is_shared &= cycle(context, rank, mode, bytes)?;
    }
    let usage = || world.host_all_gather(world.vote("measure its resources", Usage::now(rank))?);
    let (before, start, mut done) = (usage()?, Instant::now(), 0);
    let mut progress = context.console.progress(cycles, "cycles");
    while Some(done) != cycles
        && !world
            .host_all_gather(duration.is_some_and(|limit| start.elapsed() >= limit))?
            .contains(&true)
    {
        is_shared &= cycle(context, rank, mode, bytes)?;
        done += 1;
        progress.advance(1);
    }
    drop(progress);

    let after = usage()?;
    let mut lines = Vec::new();
    for field in 0..before[0].fields().len() {
        let of = |rank: usize| (before[rank].fields()[field], after[rank].fields()[field].1);
        let worst = (0..world.size())
            .max_by_key(|&rank| of(rank).1 as i64 - of(rank).0.1 as i64)
            .unwrap_or(0);
        let ((name, from, allowance), to) = of(worst);
        if to > from + allowance {
            return Err(Error::System(format!(
                "over {done} cycles, rank {worst} went from {from} to {to} {name}"
            ))
            .into());
        }
        lines.push(vec![name.into(), from.to_string(), to.to_string()]);
    }
    let peers = if is_shared { "which its domain mapped" } else { "which peers could not map" };
    context.console.say(format_args!(
        "{done} cycles of creating and destroying, each with {} of new memory a rank, {peers}. \
         The rank that grew most:",
        show_size(bytes)
    ));
    context.console.table(["resource", "before", "after"].map(String::from).into(), lines, 1);
    Ok(())
}

/// A communicator, a session buffer, registered memory and a graph. Says whether peers could map
/// that memory, which is new, whereas the heap stays mapped from the start.
fn cycle(context: &Context, rank: &Rank, mode: BarrierMode, bytes: usize) -> Outcome<bool> {
    let (world, stream) = (rank.communicator.group(), &rank.stream);
    let memory = world.vote("allocate new memory", rank.runtime.alloc::<u8>(bytes))?;
    let registration = world.register(&memory)?;
    let communicator = context.communicator(world, 0)?;
    let buffer = communicator.session_buffer(bytes, 1)?;
    let graph = stream.capture(|| {
        let context = buffer.open(stream)?;
        context.all_gather(context.gather_inputs::<u8>(&[4096])?[0])?.wait()?;
        context.end().and_then(|()| communicator.barrier(mode, stream))
    })?;
    stream.replay(&graph)?;
    communicator.synchronize(stream)?;
    drop(graph);
    buffer.destroy()?;
    communicator.destroy()?;
    let is_shared = registration.is_shared();
    // SAFETY: no graph uses it.
    unsafe { registration.unregister() }?;
    Ok(is_shared)
}
