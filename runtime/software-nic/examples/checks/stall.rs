//! Rank 1's proxy thread stands still from its first put after the self-test. Its kernel must not.

use std::{
    thread,
    time::{Duration, Instant},
};

use anyhow::{Result, bail, ensure};
use symheap::{AllReduce, BarrierMode, Error, Method, MpiBootstrap, Runtime, VerdictKind};

use crate::{Check, ForeignPut, Rank};

const TIMEOUT: Duration = Duration::from_secs(1);
/// What `--stall-proxy` must be given: far longer than a verdict takes.
const STALL: Duration = Duration::from_secs(9);

pub fn run(mpi: &MpiBootstrap, check: Check) -> Result<()> {
    // Only a signal's receiver waits for its own transport. A stalled packet looks like a lost one.
    let (rail, kind, phase) = match check {
        Check::StalledPacket => ("packets", VerdictKind::SignalLost, "network"),
        _ => ("signals", VerdictKind::StuckInKernel, "transport"),
    };
    let rank = Rank::start(mpi, Runtime::builder().timeout(TIMEOUT), 4 << 20, Some(rail))?;
    let Rank { world, communicator, stream, .. } = &rank;
    let (memory, put) = (world.alloc::<f32>(1024)?, ForeignPut::new(&rank)?);
    let sum = AllReduce::in_place(&memory).method(Method::TwoShot);
    communicator.prepare_calls(&[sum]).and(communicator.prepare_collectives(&[]))?;
    let start = Instant::now();
    match check {
        Check::StalledBarrier => {
            put.queue(&rank, memory.as_slice().cast()?)?;
            communicator.barrier(BarrierMode::Hybrid, stream)?;
        }
        _ => drop(communicator.all_reduce(&sum, stream)?),
    }
    let outcome =
        communicator.synchronize(stream).and_then(|()| world.vote("get the verdict", Ok(())));
    let waited = start.elapsed();
    let Err(Error::Verdict(verdict)) = outcome else {
        bail!("there is no verdict, but {outcome:?}")
    };
    rank.say(format_args!("After {waited:.1?}: {verdict}"));
    let found = (verdict.kind, &verdict.culprits[..], verdict.evidence.phase.as_deref());
    ensure!(found == (kind, &[1][..], Some(phase)), "{verdict}");
    ensure!(waited < STALL / 2, "the kernel ended only after {waited:?}");
    // NVSHMEM's exit needs its proxy thread back.
    thread::sleep(STALL - waited);
    Ok(())
}
