//! `stress all-gather`: checks sessions of gathers and of reduce-scatters, then times both.

mod bench;
mod calls;
mod schedule;
mod table;

use std::mem::ManuallyDrop;

use clap::{Args, value_parser};
use schedule::{Schedule, Step};
use symheap::{Backend, DeviceSlice, Result, SessionBuffer};

use crate::{
    oracle::slices::SliceOracle,
    support::{
        context::{Context, Rank},
        failure::{Failure, Outcome},
        faults::{Fault, Faults, Kind, flip_last_byte},
        flags::LauncherArgs,
        values::{self, MAX_BYTES},
    },
};

/// Room for an ordinary input to lie off its boundary.
const SKEW_BYTES: usize = 256;

#[derive(Debug, Args)]
pub struct AllGatherArgs {
    /// The most tensors in a session
    #[arg(long, default_value_t = 4, value_parser = value_parser!(u32).range(1..=1024), value_name = "N")]
    num_max_inflight_agrs: u32,
    /// Schedules of each operation
    #[arg(long, default_value_t = 4, value_parser = value_parser!(u64).range(1..=1_000_000), value_name = "N")]
    num_stress_iterations: u64,
    /// Calls in a schedule
    #[arg(long, default_value_t = 128, value_parser = value_parser!(u32).range(1..=100_000), value_name = "N")]
    num_ops: u32,
    /// The largest input, in elements of --dtype [default: 32,64,2048; 2,8,256 on sim]
    #[arg(long, value_delimiter = ',', num_args = 1.., value_name = "N,...")]
    shape: Vec<usize>,
    /// Check only
    #[arg(long)]
    no_bench: bool,
    /// The inputs to time [default: 1M doubling to 64M; 4K and 16K on sim]
    #[arg(long, value_delimiter = ',', value_parser = values::size, conflicts_with = "no_bench", value_name = "SIZE,...")]
    sizes: Vec<usize>,
    /// Calls of this size run beside the caller's stream [default: half of --shape in the check;
    /// the library's when timed]
    #[arg(long, value_parser = values::size, value_name = "SIZE")]
    overlap_from: Option<usize>,
    /// Capture the checked calls in graphs, and replay each three times
    #[arg(long, conflicts_with = "inject")]
    graph: bool,
    #[command(flatten)]
    faults: Faults,
    #[command(flatten)]
    launcher: LauncherArgs,
}

impl AllGatherArgs {
    fn schedule(&self, context: &Context) -> Outcome<Schedule> {
        let (dtypes, ranks) = (context.common.float_dtypes("all-gather")?, context.job.size());
        let default = if context.backend == Backend::Sim { [2, 8, 256] } else { [32, 64, 2048] };
        let shape = if self.shape.is_empty() { &default[..] } else { &self.shape };
        let bytes =
            shape.iter().fold(dtypes[0].size(), |bytes, &length| bytes.saturating_mul(length));
        let most_tensors = self.num_max_inflight_agrs as usize;
        if bytes < 4 * ranks || bytes.saturating_mul(most_tensors * ranks) > MAX_BYTES {
            return Err(Failure::Usage(
                "--shape must have 4 bytes for each rank, and a session at most 16 GiB".into(),
            ));
        }
        let (seed, calls, exposes_faults) =
            (context.common.seed, self.num_ops as usize, !self.faults.all().is_empty());
        Ok(Schedule { seed, ranks, calls, most_tensors, bytes, dtypes, exposes_faults })
    }

    fn sizes(&self, backend: Backend) -> Vec<usize> {
        match backend {
            _ if self.no_bench => Vec::new(),
            _ if !self.sizes.is_empty() => self.sizes.clone(),
            Backend::Sim => vec![4 << 10, 16 << 10],
            _ => (20..=26).map(|power| 1 << power).collect(),
        }
    }
}

pub fn run(args: &AllGatherArgs, context: &mut Context) -> Outcome {
    args.launcher.check()?;
    let (schedule, sizes) = (args.schedule(context)?, args.sizes(context.backend));
    args.faults.check_fit(context)?;
    let Schedule { ranks, most_tensors, bytes, .. } = schedule;
    let to_check = SessionBuffer::bytes_for(ranks, vec![bytes; most_tensors]);
    let session_bytes = to_check.max(bench::session_bytes(ranks, &sizes));
    let rank = context.start(session_bytes, 0)?;
    context.warn_if_given(&["method"], "methods are for all-reduce");
    context.warn_about_auto_flags();
    let Rank { runtime, communicator, .. } = &rank;
    let schedules = || {
        (0..args.num_stress_iterations)
            .flat_map(|iteration| [(iteration, false), (iteration, true)])
    };
    for &fault in args.faults.all() {
        check_is_planted(
            fault,
            context,
            schedules().flat_map(|(iteration, scatters)| schedule.draw(iteration, scatters)),
        )?;
    }

    communicator.prepare_collectives(&schedule.dtypes)?;
    let buffer = communicator.session_buffer(session_bytes, most_tensors)?;
    let overlap_when_timed = args.overlap_from.unwrap_or(buffer.overlap_from());
    // Both paths are checked, whichever this machine prefers.
    buffer.set_overlap_from(args.overlap_from.unwrap_or(bytes / 2));
    let stride = bytes.next_multiple_of(SKEW_BYTES) + SKEW_BYTES;
    let ordinary = communicator
        .group()
        .vote("allocate its inputs", runtime.alloc::<u8>(most_tensors * stride))?;
    // Every third input is misaligned, differently on each rank.
    let skew = |at: usize| if at % 3 == 2 { 4 * (1 + context.job.rank() % 3) } else { 0 };
    let places = (0..most_tensors).map(|at| ordinary.as_slice().slice(at * stride + skew(at)..));
    let mut runner = Runner {
        rank: &rank,
        oracle: SliceOracle::new(&rank, 2 * schedule.calls)?,
        buffer: &buffer,
        places: places.collect::<Result<_>>()?,
        faults: args.faults.of_rank(context.job.rank()),
        next_call: 0,
    };
    let mut progress = context.console.progress(Some(2 * args.num_stress_iterations), "schedules");
    for (iteration, scatters) in schedules() {
        let first_call = runner.next_call;
        let sessions = schedule.draw(iteration, scatters);
        let runs = rank.run(args.graph, || {
            sessions.iter().try_for_each(|steps| {
                context.reporter.remember(&context.report);
                runner.run_session(steps, first_call)?;
                context.report.calls_checked += fetches(steps);
                Ok(())
            })
        })?;
        context.report.calls_checked +=
            (runs - 1) * sessions.iter().map(|own| fetches(own)).sum::<u64>();
        runner.oracle.judge(
            context,
            if scatters { "reduce_scatter" } else { "all_gather" },
            first_call,
        )?;
        runner.next_call += (runs - 1) * (runner.next_call - first_call);
        context.record_waits(communicator)?;
        // The others wait for rank 0's disk here, where that does not make it a straggler.
        context.write_report()?;
        communicator.group().host_all_gather(())?;
        progress.advance(1);
    }
    drop(progress);
    buffer.set_overlap_from(overlap_when_timed);
    if sizes.is_empty() {
        Ok(())
    } else {
        bench::run(context, &rank, &runner.oracle, &buffer, &sizes)
    }
}

fn fetches(steps: &[Step]) -> u64 {
    steps.iter().filter(|step| matches!(step, Step::Fetch(_))).count() as u64
}

/// Each session's end is a call too, but has no result to corrupt.
fn check_is_planted(
    fault: Fault,
    context: &Context,
    sessions: impl Iterator<Item = Vec<Step>>,
) -> Outcome {
    let mut calls = 0;
    for steps in sessions {
        calls += steps.iter().filter(|step| matches!(step, Step::Call { .. })).count() as u64 + 1;
        if fault.kind == Kind::Corrupt && fault.call + 1 == calls {
            return Err(Failure::Usage(format!(
                "call {} ends a session, so it has no output",
                fault.call
            )));
        }
        if calls > fault.call {
            break;
        }
    }
    fault.check_is_planted(context, calls)
}

struct Runner<'a> {
    rank: &'a Rank,
    oracle: SliceOracle<'a>,
    buffer: &'a SessionBuffer<'a>,
    /// For the ordinary inputs of one session.
    places: Vec<DeviceSlice<'a, u8>>,
    /// Those of this rank.
    faults: Faults,
    next_call: u64,
}

impl Runner<'_> {
    fn run_session(&mut self, steps: &[Step], first_judged: u64) -> Outcome {
        let (stream, world) = (&self.rank.stream, self.rank.communicator.group());
        // A rank that returns early must make no further call, and dropping a session is one.
        let session = ManuallyDrop::new(self.buffer.open(stream)?);
        let (mut handles, mut places_taken) = (Vec::new(), 0);
        for step in steps {
            match step {
                &Step::Delay(rank, delay) if rank == world.rank() => stream.sleep(delay)?,
                Step::Delay(..) => {}
                Step::Call { tensors, is_in_place, is_batched } => {
                    let ordinary = (!is_in_place).then(|| &self.places[places_taken..]);
                    let inputs = calls::fill_inputs(
                        &self.oracle,
                        &session,
                        tensors,
                        ordinary,
                        world.size(),
                    )?;
                    places_taken += tensors.len();
                    let number = self.begin_call()?;
                    handles.push(Some((
                        number,
                        tensors,
                        calls::issue(&session, &tensors[0], &inputs, *is_batched)?,
                    )));
                }
                &Step::Fetch(call) => {
                    let (number, tensors, wait) =
                        handles[call].take().expect("each call is fetched once");
                    let results = wait()?;
                    if self.faults.spoiling(number).next().is_some() {
                        flip_last_byte(stream, results[0])?;
                    }
                    for (&contents, result) in tensors.iter().zip(results) {
                        self.oracle.check(contents, result, (number - first_judged) as usize)?;
                    }
                }
            }
        }
        drop(handles);
        self.begin_call()?;
        Ok(ManuallyDrop::into_inner(session).end()?)
    }

    /// Plants the faults that are due, and gives the call's number.
    fn begin_call(&mut self) -> Outcome<u64> {
        let number = self.next_call;
        self.next_call += 1;
        self.faults.plant(number, self.rank)?;
        Ok(number)
    }
}
