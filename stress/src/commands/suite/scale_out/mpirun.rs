//! Both jobs of one number of nodes, under plain `mpirun` on the first hosts of a file.

use std::{num::NonZeroU32, path::Path, time::Duration};

use clap::{
    Args,
    builder::{PathBufValueParser, TypedValueParser},
    value_parser,
};

use super::{
    Launcher, ScaleOutArgs,
    host_file::{Host, HostFile},
};
use crate::{
    commands::suite::{
        error::{Result, SuiteError},
        folder::Folder,
        process,
    },
    support::{console::Console, text::count},
};

/// The commands of stress.sbatch.
const JOBS: [(&str, &str); 2] =
    [("check", "--method all --simulate-straggler --iters 2"), ("bench", "bench --compare nccl")];
const USUAL_RANKS_PER_NODE: u32 = 8;

#[derive(Debug, Args)]
pub struct MpirunArgs {
    /// Run under mpirun instead of Slurm, on the first hosts of this file
    #[arg(long, conflicts_with = "job_script", value_parser = PathBufValueParser::new().try_map(HostFile::load), value_name = "FILE")]
    hostfile: Option<HostFile>,
    /// [default: the host's slots in the file, or else 8]
    #[arg(long, requires = "hostfile", value_name = "RANKS")]
    ranks_per_node: Option<NonZeroU32>,
    /// For each job under mpirun
    #[arg(long, requires = "hostfile", default_value_t = 900, value_parser = value_parser!(u64).range(1..10_000_000), value_name = "SECONDS")]
    time_limit: u64,
}

pub struct Mpirun {
    /// Each with its number of ranks.
    hosts: Vec<(String, u32)>,
    limit: Duration,
}

impl Mpirun {
    /// None without a host file.
    pub fn new(args: &MpirunArgs, most_nodes: NonZeroU32) -> Result<Option<Self>> {
        let Some(HostFile(hosts)) = &args.hostfile else { return Ok(None) };
        if hosts.len() < most_nodes.get() as usize {
            let has = count(hosts.len(), "host");
            return Err(SuiteError::Usage(format!(
                "--hostfile names {has}, too few for {most_nodes} nodes"
            )));
        }
        let with_ranks = |Host { name, slots }: &Host| {
            (
                name.clone(),
                args.ranks_per_node.or(*slots).map_or(USUAL_RANKS_PER_NODE, NonZeroU32::get),
            )
        };
        let limit = Duration::from_secs(args.time_limit);
        Ok(Some(Self { hosts: hosts.iter().map(with_ranks).collect(), limit }))
    }

    fn run_job(
        &self,
        args: &ScaleOutArgs,
        nodes: usize,
        flags: &str,
        report: &Path,
        log: &Path,
    ) -> Result<bool> {
        let hosts = &self.hosts[..nodes];
        let list = Vec::from_iter(hosts.iter().map(|(name, ranks)| format!("{name}:{ranks}")));
        let ranks: u64 = hosts.iter().map(|&(_, ranks)| u64::from(ranks)).sum();
        let mut command = process::endable(&[]);
        command.args(["mpirun", "--host", &list.join(","), "-np", &ranks.to_string()]);
        // NVSHMEM's proxy thread needs a core beside the rank's.
        if !args.launcher_options.iter().any(|word| word.to_string_lossy().contains("bind-to")) {
            command.args(["--bind-to", "none"]);
        }
        command.args(&args.launcher_options).arg(&args.stress).args(["--backend", "cuda"]);
        command.args(flags.split(' ')).arg("--json").arg(report);
        let exit = process::run_logged(&mut command, log, self.limit)?;
        if exit.code != 0 {
            let how = match exit.ran_past_limit {
                true => format!("was ended after {} s", self.limit.as_secs()),
                false => format!("exited with {}", exit.code),
            };
            Console::new(true).complain(format_args!("mpirun {how}: see {}", log.display()));
        }
        Ok(exit.code == 0)
    }
}

impl Launcher for Mpirun {
    /// Unlike the batch script, it times a cluster that has failed the check too.
    fn run(&self, args: &ScaleOutArgs, folder: &Folder, nodes: NonZeroU32) -> Result<bool> {
        let mut has_passed = true;
        for (command, flags) in JOBS {
            let job = format!("{command}-{nodes}");
            let (report, log) = (folder.report_of(&job), folder.log_of(&job));
            has_passed &= self.run_job(args, nodes.get() as usize, flags, &report, &log)?;
        }
        Ok(has_passed)
    }
}
