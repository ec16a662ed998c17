//! The command line. Each command keeps its own flags in its own module.

pub mod values;

use std::{ffi::OsString, path::PathBuf, time::Duration};

use clap::{Args, CommandFactory, Parser, Subcommand, ValueEnum, value_parser};
use symheap::{Dtype, MulticastMode};
pub use values::MethodChoice;
use values::{BackendChoice, DtypeChoice};

use crate::{
    apply::ApplyArgs,
    barrier::BarrierArgs,
    bench::BenchArgs,
    check::CheckArgs,
    failure::{Failure, Outcome},
    gather::GatherArgs,
    summary::SummaryArgs,
    sweep::SweepArgs,
    tune::TuneArgs,
};

const EXIT_CODES: &str = "Without a command, `check` runs. Flags also take underscores.

Exit codes: 0 pass, 1 wrong result, 2 bad usage, 3 hang, 4 call mismatch, 5 unsupported,
6 set-up failed, 7 regression, 8 interrupted.";

/// Checks and times GPU collectives. Run it under mpirun or srun, or alone as one rank.
#[derive(Debug, Parser)]
#[command(name = "stress", version, after_help = EXIT_CODES, args_override_self = true)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
    #[command(flatten)]
    pub common: Common,
}

#[derive(Debug, Subcommand)]
pub enum Command {
    /// Check all-reduce under random sizes and stragglers
    Check(CheckArgs),
    /// Measure latency and bandwidth by size
    Bench(BenchArgs),
    /// Time the fused all-reduce over a grid of shapes, into a CSV file that can be resumed
    Sweep(SweepArgs),
    /// Check and time all-gather sessions and reduce-scatter
    #[command(alias = "all_gather")]
    AllGather(GatherArgs),
    /// Check and time the barrier; create and destroy under pressure
    Barrier(BarrierArgs),
    /// Run one collective on tensors from a file
    Apply(ApplyArgs),
    /// Measure this machine's crossovers and save them for `auto`
    Tune(TuneArgs),
    /// Turn JSON reports into one HTML page; compare them with a baseline
    Report(SummaryArgs),
    /// Show libraries, topology, and which methods can run
    Info,
    /// Print a shell's completion script
    Completions { shell: clap_complete::Shell },
}

impl Command {
    pub fn name(&self) -> &'static str {
        match self {
            Self::Check(_) => "check",
            Self::Bench(_) => "bench",
            Self::Sweep(_) => "sweep",
            Self::AllGather(_) => "all-gather",
            Self::Barrier(_) => "barrier",
            Self::Apply(_) => "apply",
            Self::Tune(_) => "tune",
            Self::Report(_) => "report",
            Self::Info => "info",
            Self::Completions { .. } => "completions",
        }
    }
}

#[derive(Debug, Args)]
#[command(next_help_heading = "Common options")]
pub struct Common {
    /// auto takes the simulator only where no NVIDIA driver or device exists
    #[arg(long, global = true, default_value = "auto", value_name = "auto|cuda|sim")]
    pub backend: BackendChoice,
    /// auto takes hardware if present, and emulates if ranks are simulated or share a GPU
    #[arg(long, global = true, default_value = "auto", value_name = "auto|hardware|emulate")]
    pub multicast: MulticastMode,
    /// Ranks in a domain; must divide the world size and the detected size [default: detected]
    #[arg(long, global = true, value_parser = value_parser!(u32).range(1..), value_name = "N")]
    pub domain_size: Option<u32>,
    /// Methods by name, auto, or all that this machine can run; `stress info` lists them
    #[arg(
        long,
        global = true,
        default_value = "auto",
        value_delimiter = ',',
        value_name = "M,..."
    )]
    pub method: Vec<MethodChoice>,
    /// bf16, fp16, fp32 or all
    #[arg(
        long,
        global = true,
        default_value = "bf16",
        value_delimiter = ',',
        value_name = "T,..."
    )]
    dtype: Vec<DtypeChoice>,
    /// auto picks only methods whose bits do not depend on the message size
    #[arg(long, global = true)]
    pub deterministic: bool,
    /// The table for auto [default: $SYMHEAP_TUNING or ~/.config/symheap/tuning.toml, if it exists]
    #[arg(long, global = true, value_name = "FILE")]
    pub tuning: Option<PathBuf>,
    /// Use at most this many SMs a rank
    #[arg(long, global = true, value_parser = value_parser!(u32).range(1..), value_name = "N")]
    pub max_sms: Option<u32>,
    /// Fixes sizes, data and delays on all ranks
    #[arg(long, global = true, default_value_t = 40, value_name = "N")]
    pub seed: u64,
    /// The longest time without progress
    #[arg(long, global = true, default_value = "30", value_parser = values::duration, value_name = "SECONDS")]
    pub timeout: Duration,
    /// Write a report, for failures too
    #[arg(long, global = true, value_name = "FILE")]
    pub json: Option<PathBuf>,
    /// Write it as JUnit XML too
    #[arg(long, global = true, value_name = "FILE")]
    pub junit: Option<PathBuf>,
    /// Leave out the recorder, the mismatch check and the deadlines, to measure what they cost
    #[arg(long, global = true, hide = true)]
    pub unwatched: bool,
    /// Give the simulator a switch that rounds in this way, to test the checks themselves
    #[arg(long, global = true, hide = true)]
    pub simulated_switch: Option<SimulatedSwitch>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum SimulatedSwitch {
    Nearest,
    Truncating,
    /// It truncates for odd ranks only, so ranks that each ask for the same sum get different bits.
    Erratic,
}

impl Common {
    pub fn dtypes(&self) -> Vec<Dtype> {
        let named = |dtype: &Dtype| {
            self.dtype
                .iter()
                .any(|&choice| [DtypeChoice::All, DtypeChoice::One(*dtype)].contains(&choice))
        };
        Dtype::ALL.iter().copied().filter(named).collect()
    }
}

/// For those who come from DeepEP's scripts, which start their own processes.
#[derive(Debug, Args)]
pub struct LauncherArgs {
    #[arg(long, hide = true)]
    num_processes: Option<u32>,
}

impl LauncherArgs {
    pub fn check(&self) -> Outcome {
        let advice =
            |ranks| format!("instead of --num-processes, start the ranks with mpirun -np {ranks}");
        self.num_processes.map_or(Ok(()), |ranks| Err(Failure::Usage(advice(ranks))))
    }
}

impl Cli {
    pub fn completions(shell: clap_complete::Shell) -> Vec<u8> {
        let mut script = Vec::new();
        clap_complete::generate(shell, &mut Self::command(), "stress", &mut script);
        script
    }

    pub fn from_words(words: impl IntoIterator<Item = OsString>) -> Result<Self, clap::Error> {
        let mut words: Vec<OsString> = words.into_iter().map(with_hyphens).collect();
        let asks_about_all =
            |word: &OsString| ["-h", "--help", "-V", "--version"].iter().any(|w| word == w);
        match first_positional(&words) {
            Some(at) => words[1..=at].rotate_right(1),
            None if words.get(1).is_some_and(asks_about_all) => {}
            None => words.insert(words.len().min(1), "check".into()),
        }
        Self::try_parse_from(words)
    }
}

/// `--max_nbytes=a_b` becomes `--max-nbytes=a_b`.
fn with_hyphens(word: OsString) -> OsString {
    match word.to_str() {
        Some(flag) if flag.starts_with("--") => {
            let (name, value) = flag.split_at(flag.find('=').unwrap_or(flag.len()));
            (name.replace('_', "-") + value).into()
        }
        _ => word,
    }
}

/// Where the command stands, if anywhere: flags may come before it.
fn first_positional(words: &[OsString]) -> Option<usize> {
    let root = Cli::command();
    let is_switch = |word: &str| {
        let mut flags =
            root.get_subcommands().chain([&root]).flat_map(clap::Command::get_arguments);
        flags.any(|flag| {
            !flag.get_action().takes_values() && flag.get_long() == word.strip_prefix("--")
        })
    };
    let mut at = 1;
    loop {
        let word = words.get(at)?.to_string_lossy();
        if !word.starts_with('-') {
            return Some(at);
        }
        let has_own_value = word.contains('=') || (!word.starts_with("--") && word.len() > 2);
        at += if has_own_value || is_switch(&word) { 1 } else { 2 };
    }
}

#[cfg(test)]
mod tests {
    use symheap::Method;

    use super::*;

    fn parse(line: &str) -> Cli {
        Cli::from_words(line.split(' ').map(OsString::from)).unwrap()
    }

    #[test]
    fn check_is_the_default_and_flags_may_precede_a_command() {
        Cli::command().debug_assert();
        assert_eq!(parse("stress").command.name(), "check");
        assert_eq!(parse("stress --graph --json info").command.name(), "check");
        assert_eq!(parse("stress --backend sim --iters 3 bench").command.name(), "bench");
    }

    #[test]
    fn flags_take_underscores_and_names_ignore_case() {
        let cli = parse("stress --max_nbytes=8K --json=a_b --method TWO_SHOT,all --dtype Float16");
        assert_eq!(cli.common.json, Some("a_b".into()));
        assert_eq!(cli.common.method, [MethodChoice::One(Method::TwoShot), MethodChoice::All]);
        assert_eq!(cli.common.dtypes(), [Dtype::Fp16]);
    }
}
