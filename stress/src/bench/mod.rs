//! `stress bench`: latency and bandwidth by size.

mod buffers;
mod copy;
mod measure;
mod rivals;
mod sizes;
mod table;
mod timing;
mod trace;

use std::{path::PathBuf, time::Duration};

pub use buffers::{Kind, Pool};
use clap::{Args, value_parser};
pub use measure::Bench;
use rivals::{Comparison, Rival};
use symheap::{Backend, Method};
use table::Table;
pub use timing::Repeats;
use timing::Timing;

use crate::{
    failure::{Failure, Outcome, evidence},
    files,
    oracle::device::Trial,
    report::{HostCost, Row},
    session::{Rank, Session},
};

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
    buffers: Kind,
    /// The same as --buffers ordinary
    #[arg(long, conflicts_with = "buffers")]
    no_inplace: bool,
    /// What to time beside the methods
    #[arg(long, value_delimiter = ',', ignore_case = true, value_name = "NAME,...")]
    compare: Vec<Comparison>,
    /// Write a Perfetto trace of the timed runs
    #[arg(long, value_name = "FILE")]
    profile: Option<PathBuf>,
}

pub fn run(args: &BenchArgs, session: &mut Session) -> Outcome {
    let sizes = args.sizes.list(session.backend).map_err(Failure::Usage)?;
    let (dtypes, max_bytes) = (session.common.dtypes(), sizes[sizes.len() - 1]);
    let kind = if args.no_inplace { Kind::Ordinary } else { args.buffers };
    let profile = args.profile.as_deref().filter(|_| session.job.rank() == 0);
    profile.map_or(Ok(()), files::check_writable)?;

    let rank =
        session.start(if kind == Kind::Symmetric { Pool::bytes_for(max_bytes) } else { 0 }, 0)?;
    let methods = session.prepare_methods(&rank.communicator, &dtypes)?;
    let repeats = Repeats { calls: args.iters, warmup_calls: args.warmup_iters, eager: args.eager };
    let bench = Bench::new(&rank, repeats)?;
    let world = rank.communicator.group();
    let open = || rivals::open(&args.compare, &rank, session, kind, max_bytes);
    let rivals = world.watched("start the other libraries", open)?;
    let columns = methods.iter().map(|method| method.name()).chain(rivals.iter().map(|r| r.name));
    let mut table = Table { columns: columns.collect(), methods: methods.len(), lines: Vec::new() };

    kind.with_pool(&rank, max_bytes, |pool| {
        let mut progress =
            session.console.progress(Some((dtypes.len() * sizes.len()) as u64), "sizes");
        for (&dtype, &size) in dtypes.iter().flat_map(|d| sizes.iter().map(move |s| (d, s))) {
            let trials =
                pool.trials(size / dtype.size() * dtype.size(), dtype, session.common.seed)?;
            let line = measure_line(&bench, session, &trials, &methods, &rivals, kind)?;
            if args.eager && table.lines.is_empty() {
                session.report.host_cost = Some(host_cost(&bench, &trials[0], methods[0])?);
            }
            session.report.results.extend(line.iter().flatten().cloned());
            session.write_report()?;
            table.lines.push(line);
            progress.advance(1);
        }
        Ok(())
    })?;
    print(session, &table, &rivals, kind);

    if args.profile.is_some() {
        let slices = world.host_all_gather(bench.timer.slices.take())?;
        let trace = trace::render(rank.runtime.topology().ranks(), &slices);
        profile.map_or(Ok(()), |path| files::write_atomically(path, &trace))?;
    }
    session.report.results.iter().find(|row| row.wrong > 0).map_or(Ok(()), |row| {
        let message =
            format!("{} gave {} wrong elements at {} bytes", row.method, row.wrong, row.bytes);
        Err(Failure::wrong_output(Vec::new(), 0, message, evidence(row)))
    })
}

/// All methods, then all rivals, at one size. Collective.
fn measure_line(
    bench: &Bench,
    session: &mut Session,
    trials: &[Trial],
    methods: &[Method],
    rivals: &[Rival],
    kind: Kind,
) -> Outcome<Vec<Option<Row>>> {
    let (input, ranks) = (trials[0].input, session.job.size() as f64);
    let row = |method: &str, timing: Timing| {
        let (bytes, time_us) = (input.as_bytes().len(), micros(timing.median));
        let algbw = bytes as f64 / time_us.max(1e-3) / 1e3;
        Row {
            op: "all_reduce",
            method: method.into(),
            dtype: input.dtype(),
            bytes,
            time_us,
            spread_us: micros(timing.spread),
            algbw,
            busbw: algbw * 2.0 * (ranks - 1.0) / ranks,
            wrong: 0,
            buffers: kind.name(),
            auto: false,
            traffic: Vec::new(),
        }
    };
    let mut line = Vec::new();
    for &method in methods {
        let (plan, timing) = bench.measure(session, trials, method, None)?;
        let traffic = bench.traffic(&trials[0], method)?;
        line.push(Some(Row {
            auto: method == Method::Auto,
            traffic,
            ..row(plan.method().name(), timing)
        }));
    }
    for rival in rivals {
        let measure = || rival.measure(bench, trials, session.common.seed);
        let measured = bench.oracle.rank.communicator.group().watched(rival.name, measure)?;
        line.push(measured.map(|(timing, wrong)| Row { wrong, ..row(rival.name, timing) }));
    }
    Ok(line)
}

fn host_cost(bench: &Bench, trial: &Trial, method: Method) -> Outcome<HostCost> {
    let Rank { communicator, stream, .. } = bench.oracle.rank;
    let call = || communicator.all_reduce(&measure::call(trial, method, None), stream).map(drop);
    Ok(HostCost {
        call_us: micros(bench.timer.host_cost(call)?.median),
        bare_launch_us: micros(bench.timer.host_cost(|| stream.sleep(Duration::ZERO))?.median),
    })
}

fn print(session: &mut Session, table: &Table, rivals: &[Rival], kind: Kind) {
    let console = session.console;
    let caveat = match (session.backend, session.report.shared_gpu) {
        (Backend::Sim, _) => " Simulated: these are not GPU timings.",
        (_, true) => " The ranks share a GPU: these are not NVLink timings.",
        _ => "",
    };
    console.say(format_args!("Microseconds a call, on {} buffers.{caveat}", kind.name()));
    table.print(console);
    for Rival { name, runner } in rivals {
        if let Err(why) = runner {
            console.say(format_args!("{name} is n/a: {why}"));
            session.report.comparisons_unavailable.insert(name, why.clone());
        }
    }
    if let Some(HostCost { call_us, bare_launch_us }) = session.report.host_cost {
        console.say(format_args!(
            "A call costs the host {call_us:.2} us; a bare launch, {bare_launch_us:.2} us."
        ));
    }
}

fn micros(time: Duration) -> f64 {
    time.as_secs_f64() * 1e6
}
