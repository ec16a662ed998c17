//! Takes the fence, the quiet and the wait for a whole packet out of the kernels in turn.
//! A hostile NIC must show each loss.

use anyhow::{Context, Result, ensure};
use symheap::{
    AllReduce, BarrierMode, Error, Method, MpiBootstrap, Runtime, testing::SimulatedDevice,
};

use crate::{ForeignPut, Rank};

const ROUNDS: u32 = 100;
const SCRATCH_BYTES: usize = 4 << 20;
const FENCED_PUT: &str =
    "nvshmem_putmem_signal_nbi(to, from, bytes, signal, value, NVSHMEM_SIGNAL_SET, pe);";

/// What is taken out, how puts arrive, the edit that does it, and how the loss must show.
const REMOVALS: [(&str, &str, [&str; 3], &str); 4] = [
    (
        "the fence",
        "signals",
        [
            "arch/nvshmem.cu",
            FENCED_PUT,
            "nvshmem_putmem_nbi(to, from, bytes, pe);
             nvshmemx_signal_op(signal, value, NVSHMEM_SIGNAL_SET, pe);",
        ],
        "failed its self-test",
    ),
    (
        "the fence, except in the self-test",
        "signals",
        [
            "arch/nvshmem.cu",
            FENCED_PUT,
            "nvshmem_putmem_nbi(to, from, bytes, pe);
             if (bytes == 1024) nvshmem_fence();
             nvshmemx_signal_op(signal, value, NVSHMEM_SIGNAL_SET, pe);",
        ],
        "a wrong sum",
    ),
    (
        "the quiet",
        "signals",
        ["barrier/barrier.cuh", "threadIdx.x != 0 ||", "true ||"],
        "a put landed after",
    ),
    (
        "the wait for a whole packet",
        "packets",
        ["prims/rail_sum.cuh", "if (!are_whole(terms, kDepth * kTerms)) return false;", ""],
        "a wrong sum",
    ),
];

pub fn run(mpi: &MpiBootstrap) -> Result<()> {
    // It keeps NVSHMEM running, so that the others only join it.
    let sound = Rank::start(mpi, Runtime::builder(), SCRATCH_BYTES, Some("signals"))?;
    let finding = first_fault(&sound)?;
    ensure!(finding.is_none(), "with nothing taken out: {finding:?}");
    for (name, rail, edit, symptom) in REMOVALS {
        let device = SimulatedDevice { edit: Some(edit), ..Default::default() };
        let builder = Runtime::builder().heap_bytes(32 << 20).simulated_device(device);
        let finding = match Rank::start(mpi, builder, SCRATCH_BYTES, Some(rail))
            .map_err(anyhow::Error::downcast)
        {
            Ok(rank) => first_fault(&rank)
                .and_then(|finding| Ok(rank.runtime.destroy().map(|()| finding)?))?,
            Err(Ok(Error::Unsupported(why))) => Some(why),
            Err(other) => return Err(other.map_or_else(|error| error, anyhow::Error::new)),
        };
        sound
            .say(format_args!("Without {name}: {}", finding.as_deref().unwrap_or("nothing shows")));
        ensure!(finding.is_some_and(|own| own.contains(symptom)), "the loss of {name} was missed");
    }
    Ok(sound.runtime.destroy()?)
}

/// The same on all ranks.
fn first_fault(rank: &Rank) -> Result<Option<String>> {
    let Rank { world, communicator, stream, .. } = rank;
    let (own, ranks, words) = (world.rank() as u32, world.size() as u32, ForeignPut::WORDS);
    let (terms, memory) = (world.alloc::<f32>(16 << 10)?, world.alloc::<u32>(3 * words)?);
    let (put, landed) = (ForeignPut::new(rank)?, rank.runtime.alloc::<u32>(words)?);
    let sends_here = |&sender: &u32| ForeignPut::receiver(world, sender as usize) == world.rank();
    let sender = (0..ranks).find(sends_here).context("the hosts must be equal")?;
    for round in 1..=ROUNDS {
        stream.upload(&terms, &vec![(round + own) as f32; 16 << 10])?;
        communicator.all_reduce(&AllReduce::in_place(&terms).method(Method::TwoShot), stream)?;
        let sum = (round * ranks + ranks * (ranks - 1) / 2) as f32;
        let is_sum_wrong = stream.download(&terms)?.iter().any(|&found| found != sum);

        stream.upload(memory.as_slice().slice(..words)?, &vec![round * ranks + own; words])?;
        // The first barrier lines the ranks up, so that none waits in the second.
        communicator.barrier(BarrierMode::Hybrid, stream)?;
        put.queue(rank, memory.as_slice())?;
        communicator.barrier(BarrierMode::Hybrid, stream)?;
        stream.copy(&landed, memory.as_slice().slice(words..2 * words)?)?;
        communicator.synchronize(stream)?;
        let is_put_late = stream.download(&landed)? != vec![round * ranks + sender; words];

        let faults = world.host_all_gather([is_sum_wrong, is_put_late])?;
        for (at, fault) in ["a wrong sum", "a put landed after the barrier"].into_iter().enumerate()
        {
            if let Some(victim) = faults.iter().position(|own| own[at]) {
                return Ok(Some(format!("{fault} on rank {victim}, in round {round}")));
            }
        }
    }
    Ok(None)
}
