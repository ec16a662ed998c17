//! `stress bench`: latency and bandwidth by size.

mod comparisons;
mod copy;
mod foreign_flags;
mod sizes;
mod table;
mod workloads;

use std::{path::PathBuf, time::Duration};

use clap::{Args, value_parser};
use comparisons::{Comparison, Rival};
use symheap::Method;
use table::{Table, UNFUSED};

use crate::{
    oracle::{
        collective::{Collective, CollectiveArgs, Kind},
        trial::{Data, Trial},
    },
    support::{
        context::Context,
        failure::{Failure, Outcome, evidence},
        faults::Faults,
        files,
        named_files::NamedFiles,
        report::{HostCost, Row},
    },
    timing::{
        buffers::{BufferKind, Workload},
        measure::{Bench, Variant},
        timer::{Repeats, Timing, micros},
        trace,
    },
};

#[derive(Debug, Args)]
pub struct BenchArgs {
    #[command(flatten)]
    workloads: workloads::WorkloadArgs,
    #[command(flatten)]
    collectives: CollectiveArgs,
    /// Calls in each timed graph
    #[arg(short = 'n', long, default_value_t = 50, value_parser = value_parser!(u32).range(1..=100_000), value_name = "N")]
    iters: u32,
    /// Untimed calls before it
    #[arg(short, long, alias = "warmup", default_value_t = 5, value_parser = value_parser!(u32).range(..=100_000), value_name = "N")]
    warmup_iters: u32,
    /// Also check N single calls before each timing; what is timed is always checked
    #[arg(short, long, default_value_t = 0, value_parser = value_parser!(u32).range(..=100_000), value_name = "N")]
    check: u32,
    /// Rank r's input is the constant (r + 1) / 10
    #[arg(long)]
    debug: bool,
    /// Launch each call from the host instead of replaying a graph
    #[arg(long)]
    eager: bool,
    /// Where the operands lie
    #[arg(long, default_value = "symmetric", ignore_case = true)]
    buffers: BufferKind,
    /// The same as --buffers ordinary
    #[arg(long, conflicts_with = "buffers")]
    no_inplace: bool,
    /// Our all-reduces overwrite their input, and the same calls are then checked on fresh data
    #[arg(long, conflicts_with = "no_inplace")]
    in_place: bool,
    /// What to time beside the methods
    #[arg(long, value_delimiter = ',', ignore_case = true, value_name = "NAME,...")]
    compare: Vec<Comparison>,
    /// Write a Perfetto trace of the timed runs [default FILE: stress-trace.json]
    #[arg(long, num_args = 0..=1, default_missing_value = "stress-trace.json", value_name = "FILE")]
    profile: Option<PathBuf>,
    #[command(flatten)]
    faults: Faults,
    #[command(flatten)]
    foreign: foreign_flags::ForeignFlags,
}

impl BenchArgs {
    pub fn files(&self) -> NamedFiles {
        NamedFiles::default().writes("--profile", &self.profile)
    }
}

pub fn run(args: &BenchArgs, context: &mut Context) -> Outcome {
    let (collectives, is_fused) = (args.collectives.list(context)?, args.workloads.is_fused());
    let dtypes = match is_fused {
        true => CollectiveArgs::check_takes_epilogue(&collectives, context)?,
        false => context.common.every_dtype(),
    };
    let workloads = args.workloads.list(context.backend, &collectives, &dtypes, context.job.size());
    let workloads = workloads.map_err(Failure::Usage)?;
    args.faults.arm(context)?;
    foreign_flags::warn_about_unused(context);
    args.workloads.warn_about_unused(context);
    if args.workloads.sizes.has_factor() {
        context.warn_if_given(&["stepbytes"], "-f multiplies the sizes");
    }
    if is_fused && !args.compare.is_empty() {
        return Err(Failure::Usage(
            "--compare times plain sums, so it cannot go with a fused --pattern".into(),
        ));
    }
    if args.in_place && (is_fused || collectives.iter().any(|own| own.kind != Kind::AllReduce)) {
        return Err(Failure::Usage(
            "--in-place times plain all-reduces, and no other --collective or --pattern".into(),
        ));
    }
    if !is_fused && !context.common.given.contains("token-nums") {
        context.warn_if_given(&["hidden-dim"], "it needs a fused --pattern, or --token-nums");
    }
    let pool_bytes = workloads.iter().map(Workload::pool_bytes).max().unwrap_or(0);
    let kind = if args.no_inplace { BufferKind::Ordinary } else { args.buffers };
    let profile = args.profile.as_deref().filter(|_| context.job.rank() == 0);
    profile.map_or(Ok(()), files::check_writable)?;

    let rank = context.start(if kind.is_in_heap() { pool_bytes } else { 0 }, 0)?;
    let methods = match collectives.iter().any(|own| own.kind == Kind::AllReduce) {
        true => context.choose_methods(&rank.communicator)?,
        false => vec![Method::Auto],
    };
    if !is_fused && !methods.contains(&Method::Auto) {
        context.warn_about_auto_flags();
    }
    let unfused = Variant { is_unfused: true, ..Variant::of(Method::Auto) };
    let variant = |&method| Variant { is_in_place: args.in_place, ..Variant::of(method) };
    let variants: Vec<_> = methods.iter().map(variant).chain(is_fused.then_some(unfused)).collect();
    // For each workload, the variants that run it.
    let mut lines = Vec::new();
    for workload @ &Workload { collective, dtype, setting, .. } in &workloads {
        let runs = |&variant: &Variant| match variant.is_unfused {
            true => Ok(setting.map(|_| variant)),
            false => {
                (args.collectives.runs(context, &methods, (variant.method, collective, dtype)))
                    .map(|runs| runs.then_some(variant))
            }
        };
        lines.push((workload, variants.iter().map(runs).collect::<Outcome<Vec<_>>>()?));
    }
    lines.retain(|(_, variants)| variants.iter().any(Option::is_some));
    if lines.is_empty() {
        return Err(CollectiveArgs::nothing_runs());
    }
    let repeats = Repeats { calls: args.iters, warmup_calls: args.warmup_iters, eager: args.eager };
    let bench = Bench::new(&rank, repeats)?;
    let world = rank.communicator.group();
    let open = || comparisons::open(&args.compare, &rank, context, kind, pool_bytes);
    let rivals = world.watched("start the other libraries", open)?;
    let columns = methods
        .iter()
        .map(|method| method.name())
        .chain(is_fused.then_some(UNFUSED))
        .chain(rivals.iter().map(|r| r.name));
    let mut table = Table { columns: columns.collect(), methods: methods.len(), lines: Vec::new() };

    kind.with_pool(&rank, pool_bytes, |pool| {
        let mut progress = context.console.progress(Some(lines.len() as u64), "sizes");
        for (workload, variants) in &lines {
            let mut trials = workload.trials(pool, context.common.seed)?;
            if args.debug {
                trials.iter_mut().for_each(|trial| trial.data = Data::Constant);
            }
            check_single_calls(&bench, context, &trials, variants, args.check)?;
            let line = measure_line(&bench, context, (workload, &trials), variants, &rivals, kind)?;
            if args.eager && table.lines.is_empty() {
                let cost =
                    variants.iter().flatten().next().map(|&own| host_cost(&bench, &trials[0], own));
                context.report.host_cost = cost.transpose()?;
            }
            context.report.results.extend(line.iter().flatten().cloned());
            context.write_report()?;
            table.lines.push(line);
            progress.advance(1);
        }
        Ok(())
    })?;
    context.record_waits(&rank.communicator)?;
    // A root or a leaf has a part of its own to play, and in long calls that looks like lateness.
    if methods.contains(&Method::DoubleTree) || collectives.iter().any(|own| own.kind.has_root()) {
        context.report.stragglers.clear();
    }
    args.faults.check_are_planted(context, context.report.calls_checked)?;
    print(context, &table, kind, args.in_place);

    if args.profile.is_some() {
        let spans = world.host_all_gather(bench.timer.spans.take())?;
        let trace = trace::render(rank.runtime.topology().ranks(), &spans);
        profile.map_or(Ok(()), |path| files::write_atomically(path, &trace))?;
    }
    context.report.results.iter().find(|row| row.wrong > 0).map_or(Ok(()), |row| {
        let message =
            format!("{} gave {} wrong elements at {} bytes", row.method, row.wrong, row.bytes);
        Err(Failure::wrong_output(Vec::new(), 0, message, evidence(row)))
    })
}

/// `calls` of each method. Collective.
fn check_single_calls(
    bench: &Bench,
    context: &mut Context,
    trials: &[Trial],
    variants: &[Option<Variant>],
    calls: u32,
) -> Outcome {
    for trial in trials.iter().cycle().take(calls as usize) {
        variants.iter().flatten().try_for_each(|&variant| bench.check(context, trial, variant))?;
    }
    Ok(())
}

/// All methods, then all rivals, at one size. Collective.
fn measure_line(
    bench: &Bench,
    context: &mut Context,
    (workload, trials): (&Workload, &[Trial]),
    variants: &[Option<Variant>],
    rivals: &[Rival],
    kind: BufferKind,
) -> Outcome<Vec<Option<Row>>> {
    let ranks = context.job.size();
    let row = |method: &str, timing| row(&trials[0], method, timing, ranks, kind);
    let mut line = Vec::new();
    for &variant in variants {
        let Some(variant) = variant else {
            line.push(None);
            continue;
        };
        let (plan, timing) = bench.measure(context, trials, variant)?;
        let method = plan.map_or(Method::Auto, |plan| plan.method());
        let name = if variant.is_unfused { UNFUSED } else { method.name() };
        let prices = bench.oracle.rank.communicator.prices();
        line.push(Some(Row {
            // That pair is two calls.
            expected_us: plan
                .filter(|_| !variant.is_unfused)
                .map(|own| micros(prices.time(own.work()))),
            auto: (variant.method == Method::Auto || plan.is_none()) && !variant.is_unfused,
            in_place: variant.is_in_place,
            traffic: bench.traffic(&trials[0], variant)?,
            ..row(name, timing)
        }));
    }
    for rival in rivals {
        let measure = || rival.measure(bench, workload, trials, context.common.seed);
        let measured = bench.oracle.rank.communicator.group().watched(rival.name, measure)?;
        line.push(measured.map(|(timing, wrong)| Row { wrong, ..row(rival.name, timing) }));
    }
    Ok(line)
}

fn row(trial: &Trial, method: &str, timing: Timing, ranks: usize, kind: BufferKind) -> Row {
    let setting = trial.fused.map(|fused| fused.setting);
    let Collective { kind: collective, reduction, .. } = trial.collective;
    Row {
        op: setting.map_or(collective.name(), |setting| setting.pattern.name()),
        reduction: collective.reduces().then_some(reduction.name()),
        hidden: setting.map(|setting| setting.hidden),
        sharded_residual: setting.is_some_and(|setting| setting.is_sharded),
        buffers: kind.name(),
        ..timing.row(method, trial.input.dtype(), trial.bytes(), collective.bus_share(ranks))
    }
}

fn host_cost(bench: &Bench, trial: &Trial, variant: Variant) -> Outcome<HostCost> {
    let stream = &bench.oracle.rank.stream;
    let call = || variant.issue(bench.oracle.rank, trial);
    Ok(HostCost {
        call_us: micros(bench.timer.host_cost(call)?.median),
        bare_launch_us: micros(bench.timer.host_cost(|| stream.sleep(Duration::ZERO))?.median),
    })
}

fn print(context: &Context, table: &Table, kind: BufferKind, is_in_place: bool) {
    let console = context.console;
    console.say(format_args!(
        "Microseconds a call, on {} buffers{}.{}",
        kind.name(),
        if is_in_place { ", ours in place" } else { "" },
        context.caveat()
    ));
    table.print_times(console);
    console.say("GB/s, as algbw / busbw.");
    table.print_bandwidths(console);
    context.say_unavailable();
    if let Some(HostCost { call_us, bare_launch_us }) = context.report.host_cost {
        console.say(format_args!(
            "A call costs the host {call_us:.2} us; a bare launch, {bare_launch_us:.2} us."
        ));
    }
}
