//! How the nightly run starts its ranks.

use std::{env, ffi::OsString, path::PathBuf, process::Command};

use clap::{Args, builder::NonEmptyStringValueParser, value_parser};
use symheap::Backend;

use crate::support::console::Console;

/// The default where there are fewer than two GPUs.
const RANKS_WITHOUT_GPUS: usize = 4;
/// For ranks on this host, also on too few cores. They stay unbound, because NVSHMEM and the
/// simulator run threads of their own. `--quiet` keeps mpirun's paragraphs from burying a verdict.
const LOCAL_OPEN_MPI: &str = "--oversubscribe --bind-to none --mca pml ob1 --mca btl self,vader \
    --mca oob_tcp_if_include lo --mca btl_vader_single_copy_mechanism none --quiet";

#[derive(Debug, Args)]
pub struct LaunchArgs {
    /// Also -np. At least 2, since it takes a second rank to notice a hang [default: one a GPU, or 4
    /// with fewer than two GPUs]
    #[arg(long = "np", short = 'n', value_parser = value_parser!(u16).range(2..10_000), value_name = "RANKS")]
    ranks: Option<u16>,
    /// There is no auto, so that a lost GPU is a failure
    #[arg(long, default_value = "cuda", value_name = "cuda|sim")]
    backend: Backend,
    /// Such as 'srun --mpi=pmix'; it is split at spaces and gets `-n RANKS` appended [default: mpirun
    /// on this host]
    #[arg(long, requires = "ranks", value_parser = NonEmptyStringValueParser::new(), value_name = "COMMAND")]
    launcher: Option<String>,
    /// Where local ranks outnumber the GPUs, run each job as `PROGRAM -np RANKS_PER_GPU JOB...`, as
    /// scripts/shared-gpu expects
    #[arg(long, value_name = "PROGRAM")]
    mps_wrapper: Option<PathBuf>,
}

pub struct Launch {
    pub backend: Backend,
    pub ranks: usize,
    /// The launcher and its arguments, up to the program.
    pub launcher: Vec<OsString>,
    /// What runs each job under MPS; empty unless ranks share a GPU.
    pub mps_wrapper: Vec<OsString>,
}

impl Launch {
    pub fn new(args: &LaunchArgs) -> Self {
        let is_on_local_gpus = args.backend != Backend::Sim && args.launcher.is_none();
        let gpus = if is_on_local_gpus { visible_gpus() } else { 0 };
        let ranks =
            args.ranks.map_or(if gpus < 2 { RANKS_WITHOUT_GPUS } else { gpus }, usize::from);
        let launcher = args.launcher.clone().unwrap_or_else(local_mpirun);
        let launcher =
            format!("{launcher} -n {ranks}").split_whitespace().map(Into::into).collect();

        let mps_wrapper = match &args.mps_wrapper {
            _ if gpus == 0 || gpus >= ranks => Vec::new(),
            Some(program) => {
                vec![program.into(), "-np".into(), ranks.div_ceil(gpus).to_string().into()]
            }
            None => {
                Console::new(true).complain(
                    "warning: ranks outnumber the GPUs, which is slow without MPS; see --mps-wrapper",
                );
                Vec::new()
            }
        };
        Self { backend: args.backend, ranks, launcher, mps_wrapper }
    }
}

/// Asked of nvidia-smi, so that this process holds no CUDA state while the jobs run.
fn visible_gpus() -> usize {
    let listing = output_of("nvidia-smi", "-L");
    let installed = listing.lines().filter(|line| line.starts_with("GPU")).count();
    let visible = env::var("CUDA_VISIBLE_DEVICES");
    visible.map_or(installed, |list| installed.min(list.split_terminator(',').count()))
}

fn local_mpirun() -> String {
    let version = output_of("mpirun", "--version");
    if !version.contains("Open MPI") && !version.contains("OpenRTE") {
        return "mpirun".into();
    }
    // SAFETY: `geteuid` has no preconditions.
    let is_root = unsafe { libc::geteuid() } == 0;
    format!("mpirun {LOCAL_OPEN_MPI} {}", if is_root { "--allow-run-as-root" } else { "" })
}

/// Both outputs of a program; nothing if it is missing.
fn output_of(program: &str, flag: &str) -> String {
    let output = Command::new(program).arg(flag).output();
    let bytes = output.map(|own| [own.stdout, own.stderr].concat()).unwrap_or_default();
    String::from_utf8_lossy(&bytes).into_owned()
}
