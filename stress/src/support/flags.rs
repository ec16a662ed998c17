//! The flags that several commands share.

use std::{collections::BTreeSet, path::PathBuf, time::Duration};

use clap::{Args, ValueEnum, value_parser};
use symheap::{Backend, Dtype, MulticastMode, Tuning};

use super::{
    failure::{Failure, Outcome},
    values::{self, BackendChoice, DtypeChoice, MethodChoice},
};

/// A command's own flags, and the common ones.
#[derive(Debug, Args)]
pub struct Flags<A: Args> {
    #[command(flatten)]
    pub own: A,
    #[command(flatten)]
    pub common: Common,
}

#[derive(Debug, Args)]
#[command(next_help_heading = "Common options")]
pub struct Common {
    /// auto takes the simulator only where no NVIDIA driver or device exists
    #[arg(long, default_value = "auto", value_name = "auto|cuda|sim")]
    pub backend: BackendChoice,
    /// auto takes hardware if present, and emulates if ranks are simulated or share a GPU
    #[arg(long, default_value = "auto", value_name = "auto|hardware|emulate")]
    pub multicast: MulticastMode,
    /// Ranks in a domain; must divide the world size and the detected size [default: detected]
    #[arg(long, value_parser = value_parser!(u32).range(1..), value_name = "N")]
    pub domain_size: Option<u32>,
    /// Methods by name, auto, or all that this machine can run; `stress info` lists them
    #[arg(long, default_value = "auto", value_delimiter = ',', value_name = "M,...")]
    pub method: Vec<MethodChoice>,
    /// bf16, fp16 (half), fp32 (float) or all; in check and bench also fp64 (double), int8, uint8,
    /// int32 (int), uint32, int64 and uint64
    #[arg(
        short,
        long,
        alias = "datatype",
        default_value = "bf16",
        value_delimiter = ',',
        value_name = "T,..."
    )]
    dtype: Vec<DtypeChoice>,
    /// auto picks only methods whose bits do not depend on the message size
    #[arg(long)]
    pub deterministic: bool,
    /// Whether all-gather and reduce-scatter use multicast on symmetric buffers [default: only gathers,
    /// through a switch]
    #[arg(long, value_parser = values::boolean, value_name = "true|false")]
    pub multicast_slices: Option<bool>,
    /// The table for auto [default: $SYMHEAP_TUNING or ~/.config/symheap/tuning.toml, if it exists]
    #[arg(long, value_name = "FILE")]
    pub tuning: Option<PathBuf>,
    /// Use at most this many SMs a rank
    #[arg(long, value_parser = value_parser!(u32).range(1..), value_name = "N")]
    pub max_sms: Option<u32>,
    /// Fixes sizes, data and delays on all ranks
    #[arg(long, default_value_t = 40, value_name = "N")]
    pub seed: u64,
    /// The longest time without progress
    #[arg(long, default_value = "30", value_parser = values::duration, value_name = "SECONDS")]
    pub timeout: Duration,
    /// Write a report, for failures too
    #[arg(long, value_name = "FILE")]
    pub json: Option<PathBuf>,
    /// Write it as JUnit XML too
    #[arg(long, value_name = "FILE")]
    pub junit: Option<PathBuf>,
    /// Write metrics in node_exporter's text format
    #[arg(long, value_name = "FILE")]
    pub prometheus: Option<PathBuf>,
    /// Write the hosts of the suspect parts, one a line
    #[arg(long, value_name = "FILE")]
    pub drain_list: Option<PathBuf>,
    /// End by testing the parts as diagnose does, and exit with code 9 if there is a suspect
    #[arg(long)]
    pub fail_on_degraded: bool,
    /// Leave out the recorder, the mismatch check and the deadlines, to measure what they cost
    #[arg(long, hide = true)]
    pub unwatched: bool,
    /// Override the cost model's choice of how data crosses the network
    #[arg(long, hide = true, value_name = "WORDS")]
    pub rail: Option<symheap::testing::RailPreference>,
    /// Give the simulator a switch that rounds in this way, to test the checks themselves
    #[arg(long, hide = true)]
    pub simulated_switch: Option<SimulatedSwitch>,
    /// The long names of all flags on the command line, the command's own too.
    #[arg(skip)]
    pub given: BTreeSet<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum SimulatedSwitch {
    Nearest,
    Truncating,
    /// It truncates for odd ranks only, so ranks that each ask for the same sum get different bits.
    Erratic,
}

impl Common {
    pub fn backend(&self) -> Backend {
        self.backend.0.unwrap_or_else(Backend::detect)
    }

    /// The table that `auto` reads, if it exists.
    pub fn tuning_path(&self) -> PathBuf {
        self.tuning.clone().unwrap_or_else(Tuning::default_path)
    }

    /// A warning for each of `flags` that was given. Scripts pass one set of flags to several
    /// commands, so one that has no effect is no error.
    pub fn warnings_about(&self, flags: &[&str], why: &str) -> Vec<String> {
        let given = flags.iter().filter(|&&flag| self.given.contains(flag));
        given.map(|flag| format!("--{flag} has no effect: {why}")).collect()
    }

    /// The types that `--dtype` names, where `all` stands for those that every method takes.
    pub fn dtypes(&self) -> Vec<Dtype> {
        let mut dtypes = self.every_dtype();
        dtypes.retain(|&dtype| Dtype::ALL.contains(&dtype) || self.names(dtype));
        dtypes
    }

    /// The same, where it stands for every type.
    pub fn every_dtype(&self) -> Vec<Dtype> {
        let has_all = self.dtype.contains(&DtypeChoice::All);
        Dtype::EVERY.iter().copied().filter(|&dtype| has_all || self.names(dtype)).collect()
    }

    pub fn names(&self, dtype: Dtype) -> bool {
        self.dtype.contains(&DtypeChoice::One(dtype))
    }

    /// For `what`, which takes no other types than every method does.
    pub fn float_dtypes(&self, what: &str) -> Outcome<Vec<Dtype>> {
        let dtypes = self.dtypes();
        match dtypes.iter().find(|dtype| !Dtype::ALL.contains(dtype)) {
            Some(other) => {
                Err(Failure::Usage(format!("{what} takes bf16, fp16 or fp32, not {other}")))
            }
            None => Ok(dtypes),
        }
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
