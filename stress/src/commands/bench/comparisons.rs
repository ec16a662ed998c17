//! What `--compare` times beside our methods.

use std::{rc::Rc, time::Duration};

use clap::ValueEnum;
use symheap::{DeviceSlice, Error, Result};

use super::copy::CopyFloor;
use crate::{
    libraries::{Library, Mpi, Nccl, Nvshmem},
    oracle::{tolerance::Tolerance, trial::Trial},
    support::{
        context::{Context, Rank},
        failure::Outcome,
    },
    timing::{
        buffers::{BufferKind, Workload},
        measure::Bench,
        timer::{Repeats, Timing},
    },
};

/// A library that is slower than this for `--iters` calls gets fewer.
const RUN_BUDGET: Duration = Duration::from_millis(50);

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Comparison {
    /// NCCL on the same buffers, and on its own symmetric windows
    Nccl,
    /// NVSHMEM's own reduce
    Nvshmem,
    /// MPI, through the host
    Mpi,
    /// All ranks copy their message at once: the floor
    Copy,
}

pub enum Runner<'a> {
    /// With a pool, the library works there instead of on the benchmark's buffers.
    Library(Rc<dyn Library + 'a>, Option<DeviceSlice<'static, u8>>),
    Copy(CopyFloor<'a>),
}

pub struct Rival<'a> {
    pub name: &'static str,
    /// None if it cannot run.
    runner: Option<Runner<'a>>,
}

/// Collective.
pub fn open<'a>(
    comparisons: &[Comparison],
    rank: &'a Rank,
    context: &mut Context,
    kind: BufferKind,
    pool_bytes: usize,
) -> Outcome<Vec<Rival<'a>>> {
    fn plain<'a>(library: impl Library + 'a) -> Runner<'a> {
        Runner::Library(Rc::new(library), None)
    }
    let mut opened: Vec<(&'static str, Result<Runner>)> = Vec::new();
    for comparison in Comparison::value_variants().iter().filter(|c| comparisons.contains(c)) {
        match comparison {
            Comparison::Nccl => {
                let nccl = Nccl::open(rank, true).map(Rc::new);
                context
                    .report
                    .versions
                    .extend(nccl.iter().map(|nccl| ("nccl".into(), nccl.version())));
                opened.push(("nccl", nccl.clone().map(|nccl| Runner::Library(nccl, None))));
                let windowed = nccl.and_then(|nccl| {
                    let pool = nccl.window(pool_bytes)?;
                    Ok(Runner::Library(nccl, Some(pool)))
                });
                opened.push(("nccl_window", windowed));
            }
            Comparison::Nvshmem if kind != BufferKind::Symmetric => {
                opened.push((
                    "nvshmem",
                    Err(Error::Unsupported("it needs symmetric buffers".into())),
                ));
            }
            Comparison::Nvshmem => opened.push(("nvshmem", Nvshmem::open(rank).map(plain))),
            Comparison::Mpi => opened.push(("mpi", Mpi::open(rank, context).map(plain))),
            Comparison::Copy => opened.push(("copy", CopyFloor::new(rank).map(Runner::Copy))),
        }
    }
    let rival = |(name, runner): (_, Result<Runner<'a>>)| {
        context
            .note_unavailable(name, runner.as_ref().err())
            .map(|()| Rival { name, runner: runner.ok() })
    };
    opened.into_iter().map(rival).collect()
}

impl Rival<'_> {
    /// The timing, and the wrong elements on all ranks; nothing if it cannot run. Collective.
    pub fn measure(
        &self,
        bench: &Bench,
        workload: &Workload,
        ours: &[Trial],
        seed: u64,
    ) -> Outcome<Option<(Timing, u64)>> {
        let (library, pool) = match &self.runner {
            None => return Ok(None),
            Some(Runner::Copy(floor)) => return Ok(Some((floor.time(bench, ours)?, 0))),
            Some(Runner::Library(own, _))
                if !ours[0].is_plain_sum() && !own.has_every_collective() =>
            {
                return Ok(None);
            }
            Some(Runner::Library(library, pool)) => (library, pool),
        };
        let world = bench.oracle.rank.communicator.group();
        let trials = pool.map_or(Ok(ours.into()), |pool| workload.trials(pool, seed))?;
        let tolerance = Tolerance::of_library(workload.collective, workload.dtype, world.size());
        let data = ours[0].data;
        let trials: Vec<_> =
            trials.into_iter().map(|trial| Trial { tolerance, data, ..trial }).collect();

        let issue = |trial: &Trial| library.issue(trial);
        let calls =
            bench.timer.calls_within(RUN_BUDGET, || issue(&trials[0]))?.min(bench.repeats.calls);
        let eager = bench.repeats.eager || !library.can_be_captured();
        let trials = &trials[..trials.len().min(calls as usize)];
        let timing = bench.timer.time(
            &bench.oracle,
            self.name,
            Repeats { calls, eager, ..bench.repeats },
            trials,
            issue,
        )?;
        let wrong: u64 = bench.oracle.verify(trials)?.iter().map(|finding| finding.wrong).sum();
        Ok(Some((timing, world.host_all_gather(wrong)?.iter().sum())))
    }
}
