//! `stress bench`: latency and bandwidth by size.

mod buffers;
mod copy;
mod sizes;
mod timing;

use buffers::Buffers;
use clap::{Args, ValueEnum, value_parser};
use copy::CopyFloor;
use symheap::{AllReduce, Backend, Dtype, Method};
use timing::{Timer, Timing};

use crate::{
    cli::values::show_size,
    failure::{Failure, Outcome},
    oracle::{Tolerance, device::Oracle, judge::judge},
    report::Row,
    session::Session,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
enum Comparison {
    /// All ranks copy their message at once: the floor
    Copy,
}

#[derive(Debug, Args)]
pub struct BenchArgs {
    #[command(flatten)]
    sizes: sizes::SizeArgs,
    /// Calls in each timed graph
    #[arg(long, default_value_t = 50, value_parser = value_parser!(u32).range(1..=100_000), value_name = "N")]
    iters: u32,
    /// Untimed calls before it
    #[arg(long, alias = "warmup", default_value_t = 5, value_parser = value_parser!(u32).range(..=100_000), value_name = "N")]
    warmup_iters: u32,
    /// Launch each call from the host instead of replaying a graph
    #[arg(long)]
    eager: bool,
    /// Where the operands lie
    #[arg(long, default_value = "symmetric", ignore_case = true)]
    buffers: buffers::Kind,
    /// The same as --buffers ordinary
    #[arg(long, conflicts_with = "buffers")]
    no_inplace: bool,
    /// What to time beside the methods
    #[arg(long, value_delimiter = ',', ignore_case = true, value_name = "NAME,...")]
    compare: Vec<Comparison>,
}

pub fn run(args: &BenchArgs, session: &mut Session) -> Outcome {
    let sizes = args.sizes.list(session.backend).map_err(Failure::Usage)?;
    let (dtypes, max_bytes) = (session.common.dtypes(), sizes[sizes.len() - 1]);
    let kind = if args.no_inplace { buffers::Kind::Ordinary } else { args.buffers };
    let rank = session.start(kind.heap_bytes(max_bytes), 0)?;
    let (communicator, stream) = (&rank.communicator, &rank.stream);
    let methods = session.prepare_methods(communicator, &dtypes)?;
    let (oracle, buffers) = (Oracle::new(&rank)?, Buffers::new(&rank, kind, max_bytes)?);
    let timer = Timer::new(&rank, args.iters, args.warmup_iters, args.eager)?;
    let floor =
        args.compare.contains(&Comparison::Copy).then(|| CopyFloor::new(&rank)).transpose()?;

    let ranks = session.job.size();
    let row = |method: &str, dtype: Dtype, bytes: usize, timing: Timing, auto: bool| {
        let time_us = timing.median.as_secs_f64() * 1e6;
        let algbw = bytes as f64 / time_us.max(f64::MIN_POSITIVE) / 1e3;
        Row {
            op: "all_reduce",
            method: method.into(),
            dtype,
            bytes,
            time_us,
            spread_us: timing.spread.as_secs_f64() * 1e6,
            algbw,
            busbw: algbw * 2.0 * (ranks - 1) as f64 / ranks as f64,
            wrong: 0,
            buffers: kind.name(),
            auto,
        }
    };
    let mut progress = session.console.progress((dtypes.len() * sizes.len()) as u64, "sizes");
    let mut table = Vec::new();
    for (&dtype, &size) in dtypes.iter().flat_map(|d| sizes.iter().map(move |s| (d, s))) {
        let bytes = size / dtype.size() * dtype.size();
        let mut trials = buffers.trials(bytes, dtype, session.common.seed)?;
        let mut rows = Vec::new();
        for &method in &methods {
            let call = |input, output| AllReduce::new(input, output).method(method).pdl(true);
            let plan = communicator.supports(&call(trials[0].input, trials[0].output))?;
            trials
                .iter_mut()
                .for_each(|trial| trial.tolerance = Tolerance::of(&plan, dtype, ranks));
            oracle.generate(&trials)?;
            let timing = timer.time(&trials, |trial| {
                let call = AllReduce::new(trial.input, trial.output).method(method).pdl(true);
                communicator.all_reduce(&call, stream).map(drop)
            })?;
            session.record(&plan, communicator);
            let first = session.report.calls_checked;
            judge(&oracle, session, &trials, &vec![plan.method(); trials.len()], first)?;
            rows.push(row(plan.method().name(), dtype, bytes, timing, method == Method::Auto));
        }
        if let Some(floor) = &floor {
            rows.push(row("copy", dtype, bytes, floor.time(&timer, &trials)?, false));
        }
        let times = rows.iter().map(|row| format!("{:.2}", row.time_us));
        table.push([show_size(bytes), dtype.to_string()].into_iter().chain(times).collect());
        session.report.results.extend(rows);
        session.write_report()?;
        progress.advance(1);
    }
    drop(progress);

    let caveat = match (session.backend, session.report.shared_gpu) {
        (Backend::Sim, _) => " Simulated: these are not GPU timings.",
        (_, true) => " The ranks share a GPU: these are not NVLink timings.",
        _ => "",
    };
    session.console.say(format_args!("Microseconds a call, on {} buffers.{caveat}", kind.name()));
    let columns = methods.iter().map(|method| method.name()).chain(floor.map(|_| "copy"));
    session.console.table(
        ["size", "type"].into_iter().chain(columns).map(String::from).collect(),
        table,
        0,
    );
    Ok(())
}
