//! `stress check`: collectives under random sizes and stragglers.

mod batch;
mod epilogues;
mod faults;
mod pools;
mod reference;
mod schedule;

use std::{
    path::PathBuf,
    time::{Duration, Instant},
};

use batch::Runner;
use clap::{Args, value_parser};
use pools::Pools;
use reference::Reference;
use schedule::{Case, Schedule, Subject};
use symheap::{Backend, Communicator, Dtype, Method, Pattern};

use crate::{
    oracle::{
        collective::{Collective, CollectiveArgs, Kind},
        device::Oracle,
        epilogue::ShardingArgs,
        trial::Data,
    },
    support::{
        context::{Context, REPLAYS},
        failure::{Failure, Outcome, evidence},
        faults::Faults,
        values::{self, Choice, show_size},
    },
};

/// A planted fault's call gets at least this many elements, so that the fault must show.
const VICTIM_COUNT: usize = 64;

#[derive(Debug, Args)]
pub struct CheckArgs {
    #[command(flatten)]
    collectives: CollectiveArgs,
    /// Rounds
    #[arg(long, default_value_t = 10, value_parser = value_parser!(u64).range(1..=1_000_000_000), value_name = "N")]
    iters: u64,
    /// Calls checked one by one in each round, for each collective, reduction, method and type
    #[arg(long, default_value_t = 25, value_parser = value_parser!(u32).range(..=100_000), value_name = "N")]
    verify_shapes: u32,
    /// Calls queued on a held stream in each round, then run back to back and checked
    #[arg(long, default_value_t = 100, value_parser = value_parser!(u32).range(..=100_000), value_name = "N")]
    verify_hang: u32,
    /// The largest message, up to 16 GiB [default: 4MiB; 256KiB on sim]
    #[arg(long, value_parser = values::size, value_name = "SIZE")]
    max_nbytes: Option<usize>,
    /// Element counts are multiples of N x world size
    #[arg(long, value_parser = value_parser!(u32).range(1..), value_name = "N")]
    alignment: Option<u32>,
    /// Each queued call delays a random rank, before the launch or between two phases
    #[arg(long)]
    simulate_straggler: bool,
    /// The longest such delay
    #[arg(long, default_value = "10", value_parser = values::milliseconds, value_name = "MS")]
    straggler_max_ms: Duration,
    /// Check these fused patterns, or all, with random shapes and options
    #[arg(long, value_delimiter = ',', conflicts_with_all = ["reference", "alignment"], value_name = "P,...")]
    pattern: Vec<Choice<Pattern>>,
    #[command(flatten)]
    sharding: ShardingArgs,
    /// Capture calls in graphs, and replay them on changing inputs
    #[arg(long)]
    graph: bool,
    /// Go on until this time is up, instead of for --iters rounds
    #[arg(long, value_parser = values::duration, value_name = "TIME")]
    duration: Option<Duration>,
    /// Start the protocol counters at N
    #[arg(long, default_value_t = 0, value_name = "N")]
    start_epoch: u64,
    #[command(flatten)]
    faults: Faults,
    /// Also check each result against this library
    #[arg(long, ignore_case = true)]
    reference: Option<reference::Choice>,
    /// Rank r's input is the constant (r + 1) / 10
    #[arg(long)]
    debug: bool,
    /// Asks for a check, as in Triton-distributed's script; that is what this command does
    #[arg(long)]
    stress: bool,
    // That script has one set of flags, of which these two are for its benchmark.
    #[arg(long, hide = true)]
    warmup_iters: Option<u32>,
    #[arg(long, hide = true)]
    profile: Option<Option<PathBuf>>,
}

pub fn run(args: &CheckArgs, context: &mut Context) -> Outcome {
    let default_bytes = if context.backend == Backend::Sim { 256 << 10 } else { 4 << 20 };
    let (collectives, patterns) =
        (args.collectives.list(context)?, values::patterns(&args.pattern));
    let dtypes = match patterns.is_empty() {
        true => context.common.every_dtype(),
        false => CollectiveArgs::check_takes_epilogue(&collectives, context)?,
    };
    args.sharding.warn_if_unused(context, patterns.iter().copied());
    let mut schedule = Schedule {
        seed: context.common.seed,
        ranks: context.job.size(),
        subjects: args.subjects(context, &[Method::Auto], &collectives, &dtypes)?,
        patterns,
        sharding: args.sharding,
        max_bytes: args.max_nbytes.unwrap_or(default_bytes),
        granule: args.alignment.map(|n| n as usize * context.job.size()),
        max_delay: args.simulate_straggler.then_some(args.straggler_max_ms),
        constant_data: args.debug,
    };
    args.validate(&schedule, context.common.timeout).map_err(Failure::Usage)?;
    args.warn_about_unused(context);
    let faults = &args.faults;
    faults.arm(context)?;

    let pool_bytes = Pools::bytes_for(schedule.max_bytes, !schedule.patterns.is_empty());
    let rank = context.start(pool_bytes, args.start_epoch)?;
    let methods = match collectives.iter().any(|own| own.kind == Kind::AllReduce) {
        true => context.choose_methods(&rank.communicator)?,
        false => vec![Method::Auto],
    };
    schedule.subjects = args.subjects(context, &methods, &collectives, &dtypes)?;
    if schedule.patterns.is_empty() {
        prepare(&rank.communicator, &methods, &schedule.subjects)?;
    }
    if !methods.contains(&Method::Auto) {
        context.warn_about_auto_flags();
    }
    let replays = if args.graph { REPLAYS } else { 1 };
    let cases_a_round = u64::from(args.verify_shapes + args.verify_hang)
        * (schedule.subjects.len() * schedule.patterns.len().max(1)) as u64;
    let total = args.duration.is_none().then_some(args.iters * replays * cases_a_round);
    faults.check_are_planted(context, total.unwrap_or(u64::MAX))?;

    let (oracle, pools) = (Oracle::new(&rank)?, Pools::new(&rank, pool_bytes)?);
    let world = rank.communicator.group();
    if !schedule.patterns.is_empty() {
        check_conversions(&oracle, context)?;
    }
    let open = |choice| {
        world.watched("start the reference", || {
            Reference::open(choice, &rank, context, schedule.max_bytes)
        })
    };
    let reference = args.reference.map(open).transpose()?;
    let mut runner = Runner {
        oracle,
        pools,
        reference,
        graphs: args.graph,
        registers: false,
        faults: faults.of_rank(world.rank()),
        next_call: 0,
    };
    let (mut progress, start) = (context.console.progress(total, "calls"), Instant::now());
    for round in 0.. {
        for (each, queued) in [(args.verify_shapes, false), (args.verify_hang, true)] {
            let mut cases = schedule.draw(round, each as usize, queued);
            let end = runner.next_call + replays * cases.len() as u64;
            if faults.all().iter().any(|fault| fault.call < end) {
                cases.iter_mut().for_each(|case| expose_faults(case, &schedule));
            }
            let mut rest = &cases[..];
            while !rest.is_empty() {
                // Registrations last as long as the communicator, so a long run must stop making them.
                runner.registers = round == 0 && faults.all().is_empty() && !runner.registers;
                context.plant_defects(&rank, runner.next_call)?;
                // A batch ends where a defect begins.
                let until_defect = (context.next_defect_after(runner.next_call))
                    .map_or(usize::MAX, |first| {
                        (first - runner.next_call).div_ceil(replays) as usize
                    });
                let most = if queued { until_defect.min(rest.len()) } else { 1 };
                let done = runner.run(context, &rest[..most], queued)?;
                progress.advance(replays * done as u64);
                rest = &rest[done..];
            }
        }
        context.record_waits(&rank.communicator)?;
        // A root has a part of its own to play, and in long calls that looks like lateness.
        if schedule.max_bytes > default_bytes && collectives.iter().any(|own| own.kind.has_root()) {
            context.report.stragglers.clear();
        }
        context.write_report()?;
        let is_over =
            args.duration.map_or(round + 1 == args.iters, |duration| start.elapsed() >= duration);
        if world.host_all_gather(is_over)?.contains(&true) {
            break;
        }
    }
    faults.check_are_planted(context, runner.next_call)
}

/// Compiles all kernels but those of all-reduces other than plain sums, which each batch sees to.
/// Collective.
fn prepare(communicator: &Communicator, methods: &[Method], subjects: &[Subject]) -> Outcome {
    let is_summed = |dtype: &Dtype| {
        subjects.iter().any(|&(_, collective, own)| own == *dtype && collective.is_plain_sum(own))
    };
    communicator.prepare(methods, &Vec::from_iter(Dtype::ALL.iter().copied().filter(is_summed)))?;
    for &(_, Collective { kind, reduction, .. }, dtype) in subjects {
        if kind != Kind::AllReduce {
            communicator.prepare_operation(kind.operation(), reduction, dtype)?;
        }
    }
    Ok(())
}

/// Collective.
fn check_conversions(oracle: &Oracle, context: &Context) -> Outcome {
    let world = oracle.rank.communicator.group();
    let by_rank = world.host_all_gather(world.vote("convert", oracle.check_conversions())?)?;
    let culprits: Vec<usize> = (0..by_rank.len()).filter(|&rank| by_rank[rank].wrong > 0).collect();
    let Some(finding) = culprits.first().map(|&rank| by_rank[rank]) else {
        let values = by_rank[0].digest;
        context.console.say(format_args!(
            "FP8 and FP4 conversions are right on all {values} bf16 and fp16 values."
        ));
        return Ok(());
    };
    let (wrong, bits) = (finding.wrong, finding.first_wrong);
    let message = format!(
        "{wrong} values convert wrongly to FP8 or FP4 on rank(s) {culprits:?}, first {bits:#06x}"
    );
    Err(Failure::wrong_output(culprits, 0, message, evidence(&finding)))
}

/// An empty message, or one of NaNs, could hide a planted fault.
fn expose_faults(case: &mut Case, schedule: &Schedule) {
    let fewest = VICTIM_COUNT.next_multiple_of(schedule.granule.unwrap_or(case.row()));
    (case.count, case.data) = (case.count.max(fewest), Data::Random);
}

impl CheckArgs {
    fn subjects(
        &self,
        context: &Context,
        methods: &[Method],
        collectives: &[Collective],
        dtypes: &[Dtype],
    ) -> Outcome<Vec<Subject>> {
        let mut subjects = Vec::new();
        for (&method, &collective) in
            methods.iter().flat_map(|m| collectives.iter().map(move |c| (m, c)))
        {
            for subject in dtypes.iter().map(|&dtype| (method, collective, dtype)) {
                subjects
                    .extend(self.collectives.runs(context, methods, subject)?.then_some(subject));
            }
        }
        if subjects.is_empty() { Err(CollectiveArgs::nothing_runs()) } else { Ok(subjects) }
    }

    fn warn_about_unused(&self, context: &mut Context) {
        context.warn_if_given(&["warmup-iters", "profile"], "check times nothing, but bench does");
        if !self.simulate_straggler {
            context.warn_if_given(&["straggler-max-ms"], "it needs --simulate-straggler");
        } else if self.verify_hang == 0 {
            context
                .warn_if_given(&["simulate-straggler"], "--verify-hang 0 queues no call to delay");
        }
        if self.duration.is_some() {
            context.warn_if_given(&["iters"], "--duration ends the run");
        }
    }

    fn validate(&self, schedule: &Schedule, timeout: Duration) -> Result<(), String> {
        if self.verify_shapes == 0 && self.verify_hang == 0 {
            return Err(
                "--verify-shapes and --verify-hang are both 0, so nothing would be checked".into(),
            );
        }
        let counts =
            schedule.subjects.iter().map(|&(_, own, dtype)| schedule.largest_count(own, dtype));
        let room = counts.min().unwrap_or(0);
        let is_plain = |&(_, collective, dtype): &Subject| collective.is_plain_sum(dtype);
        if self.reference.is_some() && !schedule.subjects.iter().any(is_plain) {
            return Err("--reference checks only all_reduce sums of bf16, fp16 and fp32".into());
        }
        let max_bytes = show_size(schedule.max_bytes);
        if let Some(granule) = schedule.granule.filter(|_| room == 0) {
            return Err(format!(
                "--alignment needs {granule} elements, more than --max-nbytes {max_bytes} holds"
            ));
        }
        if !schedule.patterns.is_empty() && room < 128 {
            return Err(format!(
                "--pattern needs 128 elements, more than --max-nbytes {max_bytes} holds"
            ));
        }
        if schedule.max_delay.is_some_and(|delay| delay >= timeout) {
            return Err(
                "--straggler-max-ms is not below --timeout, so a straggler would be a hang".into(),
            );
        }
        if !self.faults.all().is_empty() && room < VICTIM_COUNT {
            return Err(format!(
                "--inject needs {VICTIM_COUNT} elements, more than --max-nbytes {max_bytes} holds"
            ));
        }
        Ok(())
    }
}
