//! `stress sweep`: times the fused all-reduce over a grid of shapes, into a CSV file that it can resume.

mod config;
mod file;
mod parse;

use std::{collections::HashSet, path::PathBuf, rc::Rc, time::Duration};

use clap::{ArgAction, Args, value_parser};
use config::Config;
use file::{Origin, SweepFile};
use symheap::{Backend, Dtype, Error, Group, Method, Pattern};

use crate::{
    oracle::{
        epilogue::{EpilogueConfig, ShardingArgs},
        trial::Trial,
    },
    support::{
        console::Progress,
        context::{Context, Rank, WORKSPACE_ROOM},
        failure::{Failure, Outcome},
        named_files::NamedFiles,
        text::count,
        values::{self, Choice, MAX_BYTES, MethodChoice},
    },
    timing::{
        buffers::Workload,
        measure::{Bench, Variant},
        timer::Repeats,
    },
};

const MOST_CONFIGS: usize = 1_000_000;
const DEFAULT_PATTERNS: &str = "kAllReduce,kARResidualRMSNorm,kARResidualRMSNormFP8Quant,\
    kARResidualRMSNormFP4Quant,kARResidualRMSNormOutFP8Quant,kARResidualRMSNormOutFP4Quant";

#[derive(Debug, Args)]
pub struct SweepArgs {
    /// The CSV file. Rows that it already has are not run again
    #[arg(long, value_name = "FILE")]
    output_file: PathBuf,
    /// Groups of the first N ranks; those larger than the job are skipped
    #[arg(long, value_delimiter = ',', default_value = "2,4,8", value_parser = value_parser!(u32).range(1..), value_name = "N,...")]
    world_sizes: Vec<u32>,
    /// Rows
    #[arg(
        long,
        value_delimiter = ',',
        default_value = "2,4,8,16,32,64,128,256,512,1024,2048,4096,8192",
        value_name = "T,..."
    )]
    token_nums: Vec<u32>,
    /// Their lengths
    #[arg(long, value_delimiter = ',', default_value = "2880,5120,8192", value_parser = values::hidden_size, value_name = "H,...")]
    hidden_dims: Vec<usize>,
    /// One-shot, two-shot or both
    #[arg(long, value_delimiter = ',', default_value = "true,false", action = ArgAction::Set, value_parser = values::boolean, value_name = "BOOL,...")]
    use_oneshot: Vec<bool>,
    /// Rounding once, after each addition, or both
    #[arg(long, value_delimiter = ',', default_value = "true,false", action = ArgAction::Set, value_parser = values::boolean, value_name = "BOOL,...")]
    fp32_acc: Vec<bool>,
    /// Patterns by name, or all
    #[arg(long, alias = "pattern", value_delimiter = ',', default_value = DEFAULT_PATTERNS, value_name = "P,...")]
    patterns: Vec<Choice<Pattern>>,
    #[command(flatten)]
    sharding: ShardingArgs,
    /// Calls in each timed graph; large shapes get fewer
    #[arg(long, default_value_t = 1000, value_parser = value_parser!(u32).range(1..=100_000), value_name = "N")]
    iters: u32,
    /// Added to the mean square
    #[arg(long, default_value_t = 1e-6, value_parser = eps, value_name = "X")]
    eps: f32,
}

fn eps(text: &str) -> Result<f32, &'static str> {
    let eps = text.parse().ok().filter(|eps: &f32| eps.is_finite() && *eps >= 0.0);
    eps.ok_or("it must be a finite number that is not negative")
}

impl SweepArgs {
    pub fn files(&self) -> NamedFiles {
        NamedFiles::default()
            .writes("--output-file", [&self.output_file])
            .writes("the sweep's record", [file::record_of(&self.output_file)])
    }

    /// Grouped by world size, without repeats.
    fn configs(&self, dtype: Dtype) -> Result<Vec<Config>, String> {
        let patterns = values::patterns(&self.patterns);
        let lengths = [
            self.world_sizes.len(),
            self.hidden_dims.len(),
            self.token_nums.len(),
            self.use_oneshot.len(),
            self.fp32_acc.len(),
            patterns.len(),
        ];
        let total = lengths.iter().try_fold(1, |total: usize, &length| total.checked_mul(length));
        let total = total
            .filter(|&total| total <= MOST_CONFIGS)
            .ok_or("a sweep has at most a million configurations")?;
        let nth = |mut number: usize| {
            let mut at = [0; 6];
            for (at, length) in at.iter_mut().zip(lengths).rev() {
                (*at, number) = (number % length, number / length);
            }
            Config {
                world_size: self.world_sizes[at[0]] as usize,
                hidden: self.hidden_dims[at[1]],
                tokens: self.token_nums[at[2]] as usize,
                use_oneshot: self.use_oneshot[at[3]],
                fp32_acc: self.fp32_acc[at[4]],
                pattern: patterns[at[5]],
            }
        };
        let mut seen = HashSet::new();
        let configs: Vec<Config> =
            (0..total).map(nth).filter(|&config| seen.insert(config)).collect();
        for config in &configs {
            let workload = workload(config, dtype, self);
            if workload.bytes() > MAX_BYTES {
                return Err(format!(
                    "{} x {} is more than the limit of 16 GiB",
                    config.tokens, config.hidden
                ));
            }
            let format = workload.setting.and_then(|setting| setting.format);
            format
                .map_or(Ok(()), |format| format.check(config.hidden))
                .map_err(|why| format!("{}: {why}", config.pattern))?;
        }
        Ok(configs)
    }
}

fn workload(
    config: &Config,
    dtype: Dtype,
    &SweepArgs { eps, sharding, .. }: &SweepArgs,
) -> Workload {
    Workload {
        setting: EpilogueConfig::of(config.pattern, config.hidden, sharding)
            .map(|own| EpilogueConfig { eps, ..own }),
        ..Workload::plain(config.tokens * config.hidden * dtype.size(), dtype)
    }
}

pub fn run(args: &SweepArgs, context: &mut Context) -> Outcome {
    let (&[dtype], [MethodChoice::One(Method::Auto)]) =
        (&context.common.float_dtypes("sweep")?[..], &context.methods[..])
    else {
        return Err(Failure::Usage(
            "a sweep takes one --dtype, and --use-oneshot instead of --method".into(),
        ));
    };
    let mut configs = args.configs(dtype).map_err(Failure::Usage)?;
    if configs.iter().all(|config| config.pattern == Pattern::AllReduce) {
        context.warn_if_given(&["eps"], "kAllReduce does not use it");
    }
    args.sharding.warn_if_unused(context, configs.iter().map(|config| config.pattern));
    let ranks = context.job.size();
    configs.retain(|config| config.world_size <= ranks);
    if configs.is_empty() {
        let why = format!("every --world-sizes is above the job's {}", count(ranks, "rank"));
        return Err(Error::Unsupported(why).into());
    }

    let rank = context.start(WORKSPACE_ROOM, 0)?;
    for size in args.world_sizes.iter().filter(|&&size| size as usize > ranks) {
        context
            .console
            .say(format_args!("Skipping world size {size}: the job has {}.", count(ranks, "rank")));
    }
    let world = rank.communicator.group();
    let origin = Origin {
        backend: context.backend,
        gpu: rank.communicator.machine().gpu.clone(),
        dtype,
        sharded_residual: args.sharding.sharded_residual,
    };
    let file = (world.rank() == 0).then(|| SweepFile::open(&args.output_file, &origin)).transpose();
    let done = file.as_ref().map(|file| file.iter().flat_map(|file| file.done.clone()).collect());
    // All ranks fail together, and with one exit code.
    let done = done.map_err(|failure| (failure.to_string(), matches!(failure, Failure::Io(_))));
    let done: HashSet<Config> = (world.host_all_gather(done)?.swap_remove(0))
        .map_err(|(why, is_io)| if is_io { Failure::Io(why) } else { Failure::Usage(why) })?;
    let file = file?;
    if let Some(SweepFile { backup: Some(backup), is_adopted, .. }) = &file {
        let (path, backup) = (args.output_file.display(), backup.display());
        match is_adopted {
            true => context.warn(format!(
                "nothing records where the rows of {path} were measured, so they may be another \
                 program's or machine's; this run adds rows of {origin}, and {backup} is the file \
                 as it was"
            )),
            false => context
                .console
                .say(format_args!("Rewrote the file in its clean form; {backup} is as it was.")),
        }
    }
    let total = configs.len();
    configs.retain(|config| !done.contains(config));
    context
        .console
        .say(format_args!("{} of {total} configurations are still to run.", configs.len()));

    let progress = context.console.progress(Some(configs.len() as u64), "configurations");
    let mut sweep =
        Sweep { world, file, progress, dtype, iters: args.iters, args, too_large: Vec::new() };
    for configs in configs.chunk_by(|a, b| a.world_size == b.world_size) {
        sweep.run_on_group(&rank, context, configs)?;
    }
    match &world.host_all_gather(sweep.too_large)?[0][..] {
        [] => Ok(()),
        [first, rest @ ..] => Err(Error::Unsupported(format!(
            "{} x {} and {} more did not fit in memory; the other rows were written",
            first.tokens,
            first.hidden,
            rest.len()
        ))
        .into()),
    }
}

struct Sweep<'a> {
    world: &'a Group,
    /// On rank 0.
    file: Option<SweepFile>,
    progress: Progress,
    dtype: Dtype,
    iters: u32,
    args: &'a SweepArgs,
    too_large: Vec<Config>,
}

impl Sweep<'_> {
    /// All `configs` have one world size. The other ranks idle, so as not to disturb the times.
    fn run_on_group(&mut self, whole: &Rank, context: &mut Context, configs: &[Config]) -> Outcome {
        let is_member = self.world.rank() < configs[0].world_size;
        let group = self.world.split(is_member.into())?;
        let rank = match is_member {
            true => Some(Rank {
                runtime: Rc::clone(&whole.runtime),
                communicator: context.communicator(&group, 0)?,
                stream: whole.stream.clone(),
            }),
            false => None,
        };
        let repeats = Repeats { calls: 1, warmup_calls: 0, eager: false };
        let mut bench = rank.as_ref().map(|rank| Bench::new(rank, repeats)).transpose()?;
        for config in configs {
            if let Some(bench) = &mut bench {
                match self.measure(bench, context, config)? {
                    Some(time) => self.keep(context, config, time)?,
                    None => self.too_large.push(*config),
                }
            }
            self.world.vote("finish a configuration", Ok(()))?;
            self.progress.advance(1);
        }
        drop(bench);
        Ok(rank.map_or(Ok(()), |rank| rank.communicator.destroy())?)
    }

    /// None if its buffers do not fit.
    fn measure(
        &self,
        bench: &mut Bench,
        context: &mut Context,
        config: &Config,
    ) -> Outcome<Option<Duration>> {
        let (rank, workload) = (bench.oracle.rank, workload(config, self.dtype, self.args));
        let pool = match rank
            .communicator
            .group()
            .vote("allocate", rank.runtime.alloc::<u8>(workload.pool_bytes()))
        {
            Err(Error::Setup { .. }) => return Ok(None),
            pool => pool?,
        };
        let trials = workload.trials(pool.as_slice(), context.common.seed)?;
        let variant = Variant {
            fp32_acc: config.fp32_acc,
            ..Variant::of(method(rank, &trials[0], config.use_oneshot)?)
        };
        // A graph moves about this much, over all ranks.
        let budget: usize = if context.backend == Backend::Sim { 64 << 10 } else { 512 << 20 };
        let calls = budget / (workload.bytes() * config.world_size).max(1);
        bench.repeats.calls = calls.clamp(1, self.iters as usize) as u32;
        bench.check(context, &trials[0], variant)?;
        Ok(Some(bench.measure(context, &trials, variant)?.1.median))
    }

    fn keep(&mut self, context: &Context, config: &Config, time: Duration) -> Outcome {
        self.file.as_mut().map_or(Ok(()), |file| file.append(config, time.as_secs_f64() * 1e6))?;
        context.write_report()
    }
}

/// `auto`'s choice if it is of the kind that is asked for, and otherwise the nearest of that kind.
fn method(rank: &Rank, trial: &Trial, use_oneshot: bool) -> Outcome<Method> {
    let chosen = rank.communicator.supports(&trial.call())?.method();
    let is = |kind| chosen.is_ordered() && chosen.name().starts_with(kind);
    Ok(match use_oneshot {
        true if is("one_shot") => chosen,
        true => Method::OneShot,
        false if is("two_shot") => chosen,
        false if chosen.name().ends_with("_ll") => Method::TwoShotLl,
        false => Method::TwoShot,
    })
}
