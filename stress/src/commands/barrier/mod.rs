//! `stress barrier`: checks and times the barrier, and puts creation and destruction under pressure.

mod check;
mod pressure;

use std::time::Duration;

use clap::{ArgAction, Args, value_parser};
use symheap::{Backend, BarrierMode, Dtype, Error, Result};

use crate::{
    support::{
        context::{Context, Rank, WORKSPACE_ROOM},
        failure::Outcome,
        faults::Faults,
        flags::LauncherArgs,
        report::Row,
        values,
    },
    timing::timer::{Repeats, Timer},
};

const DEFAULT_CYCLES: u64 = 500;
/// The calls in a timed graph on the simulator, where a barrier can take milliseconds.
const TIMED_ON_SIM: u32 = 10;

#[derive(Debug, Args)]
pub struct BarrierArgs {
    /// Barriers to check, and in each timed graph
    #[arg(long, default_value_t = 1000, value_parser = value_parser!(u32).range(1..=100_000), value_name = "N")]
    iters: u32,
    /// 1 goes inside the domain and then along rails; 0 is flat
    #[arg(long, default_value = "1", action = ArgAction::Set, value_parser = values::boolean, value_name = "0|1")]
    allow_hybrid_mode: bool,
    /// Queue pairs to each remote rank, under IBGDA; 0 is automatic
    #[arg(long, default_value_t = 8, value_parser = value_parser!(u32).range(..=1024), value_name = "N")]
    num_allocated_qps: u32,
    /// Then create and destroy a 1 GiB buffer (4 MiB on sim) in a loop, and fail if resources grow
    #[arg(long)]
    do_pressure_test: bool,
    /// End that loop after N cycles [default: 500, unless --duration is given]
    #[arg(long, requires = "do_pressure_test", value_parser = value_parser!(u64).range(1..), value_name = "N")]
    cycles: Option<u64>,
    /// Or after this time
    #[arg(long, requires = "do_pressure_test", value_parser = values::duration, value_name = "TIME")]
    duration: Option<Duration>,
    /// Capture the checked calls in graphs, and replay each three times
    #[arg(long, conflicts_with = "inject")]
    graph: bool,
    #[command(flatten)]
    faults: Faults,
    #[command(flatten)]
    launcher: LauncherArgs,
}

pub fn run(args: &BarrierArgs, context: &mut Context) -> Outcome {
    args.launcher.check()?;
    let (faults, calls) = (&args.faults, u64::from(args.iters));
    faults.check_fit(context)?;
    context
        .warn_if_given(&["method", "dtype", "deterministic", "tuning"], "a barrier sums nothing");
    let (mode, name) = if args.allow_hybrid_mode {
        (BarrierMode::Hybrid, "hybrid")
    } else {
        (BarrierMode::Flat, "flat")
    };
    let buffer_bytes = if context.backend == Backend::Sim { 4 << 20 } else { 1 << 30 };
    context.queue_pairs = args.num_allocated_qps;
    let rank =
        context.start(if args.do_pressure_test { buffer_bytes + WORKSPACE_ROOM } else { 0 }, 0)?;
    faults.check_are_planted(context, calls)?;

    let (scale_out, scale_up) = rank.communicator.group().shape();
    context.console.say(format_args!(
        "Scale-out x scale-up: {scale_out} x {scale_up}. The barrier is {name}."
    ));
    if let Some(why) = rank.runtime.why_queue_pairs_ignored() {
        context
            .console
            .say(format_args!("--num-allocated-qps {} is ignored: {why}.", args.num_allocated_qps));
    }
    rank.communicator.prepare_collectives(&[])?;
    check::stores_arrive(context, &rank, mode, (calls, args.graph), faults)?;
    context.record_waits(&rank.communicator)?;
    check::all_wait_for_the_last(context, &rank, mode)?;
    let timed =
        if context.backend == Backend::Sim { args.iters.min(TIMED_ON_SIM) } else { args.iters };
    time(context, &rank, (mode, name), timed)?;
    if !args.do_pressure_test {
        return Ok(());
    }
    let cycles = args.cycles.or(args.duration.is_none().then_some(DEFAULT_CYCLES));
    pressure::run(context, &rank, mode, buffer_bytes, (cycles, args.duration))
}

fn time(
    context: &mut Context,
    rank: &Rank,
    (mode, name): (BarrierMode, &str),
    calls: u32,
) -> Outcome {
    let Rank { runtime, communicator, stream } = rank;
    let (timer, repeats) = (Timer::new(rank)?, Repeats { calls, warmup_calls: 5, eager: false });
    let measure = |name: &str, issue: &dyn Fn() -> Result<()>| -> Outcome<Row> {
        let timing = timer.time_calls((name, 0), repeats, || Ok(()), |_| issue())?;
        Ok(Row { op: "barrier", reduction: None, ..timing.row(name, Dtype::Bf16, 0, 0.0) })
    };
    let mut rows = vec![measure(name, &|| communicator.barrier(mode, stream))?];
    match runtime.why_no_nvshmem_collectives() {
        None => rows.push(
            communicator
                .group()
                .watched("nvshmem", || measure("nvshmem", &|| runtime.nvshmem_barrier(stream)))?,
        ),
        Some(why) => context.note_unavailable("nvshmem", Some(&Error::Unsupported(why)))?,
    }
    let times: Vec<_> =
        rows.iter().map(|row| format!("{} {:.2}", row.method, row.time_us)).collect();
    context.console.say(format_args!(
        "Microseconds a barrier: {}.{}",
        times.join(", "),
        context.caveat()
    ));
    print_by_rank(context, &rows);
    context.say_unavailable();
    context.report.results.extend(rows);
    context.write_report()
}

fn print_by_rank(context: &Context, rows: &[Row]) {
    let header = ["rank", "host"].into_iter().chain(rows.iter().map(|row| row.method.as_str()));
    let lines = context.report.ranks.iter().enumerate().map(|(rank, entry)| {
        let times = rows.iter().map(|row| format!("{:.2}", row.rank_times_us[rank]));
        [rank.to_string(), entry.info.host.clone()].into_iter().chain(times).collect()
    });
    context.console.table(header.map(String::from).collect(), lines.collect(), 2);
}
