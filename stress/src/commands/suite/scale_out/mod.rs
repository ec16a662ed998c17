//! `stress suite scale-out`: a check and a benchmark on each number of nodes, and one page of the results.

mod host_file;
mod mpirun;
mod slurm;

use std::{ffi::OsString, num::NonZeroU32, path::PathBuf, process::Command, sync::Arc};

use clap::{
    Args,
    builder::{PathBufValueParser, TypedValueParser},
};
use mpirun::{Mpirun, MpirunArgs};
use slurm::Slurm;

use super::{
    error::{JOB_FAILED_EXIT_CODE, Result},
    folder::{Folder, remove_stale},
    process,
};
use crate::support::console::Console;

pub const NOTES: &str =
    "FOLDER gets check-N.json, bench-N.json and their logs for each number, and scale-out.html.

Exit codes: 0 every report says pass, 1 a job failed, 2 bad usage, 6 set-up failed, 8 interrupted.
If the page cannot be written, the code is that of `stress report`.";

#[derive(Debug, Args)]
pub struct ScaleOutArgs {
    /// The batch script, which gets STRESS and FOLDER [default: a built-in one, copied to FOLDER]
    #[arg(long, value_name = "FILE")]
    job_script: Option<PathBuf>,
    #[command(flatten)]
    mpirun: MpirunArgs,
    /// The program that each rank runs; every host must see it at this path
    #[arg(value_parser = PathBufValueParser::new().try_map(process::program))]
    stress: PathBuf,
    /// Where the results go; every host must see it too
    folder: PathBuf,
    /// The numbers of nodes, such as 1,2,4
    #[arg(value_parser = node_counts)]
    nodes: Arc<[NonZeroU32]>,
    /// Passed on to sbatch, or with --hostfile to mpirun
    #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
    launcher_options: Vec<OsString>,
}

trait Launcher {
    /// Runs the jobs that leave check-N.json and bench-N.json. False if one did not exit with 0.
    fn run(&self, args: &ScaleOutArgs, folder: &Folder, nodes: NonZeroU32) -> Result<bool>;
}

fn node_counts(text: &str) -> Result<Arc<[NonZeroU32]>, &'static str> {
    let counts = text.split(',').map(str::parse).collect::<Result<_, _>>();
    counts.map_err(|_| "it is not a list of node counts, such as 1,2,4")
}

/// Returns the exit code.
pub fn run(args: &ScaleOutArgs) -> Result<u8> {
    let most_nodes = args.nodes.iter().copied().fold(NonZeroU32::MIN, Ord::max);
    let mpirun = Mpirun::new(&args.mpirun, most_nodes)?;
    let folder = Folder::create(&args.folder)?;
    let launcher: &dyn Launcher = match &mpirun {
        Some(mpirun) => mpirun,
        None => &Slurm::new(args, &folder)?,
    };
    let page = folder.file("scale-out.html");
    remove_stale(&page)?;

    let (mut reports, mut has_failed) = (Vec::new(), false);
    for nodes in args.nodes.iter() {
        let jobs = ["check", "bench"].map(|command| format!("{command}-{nodes}"));
        jobs.iter().try_for_each(|job| remove_stale(&folder.report_of(job)))?;
        // One job at a time, so that they do not share the network.
        has_failed |= !launcher.run(args, &folder, *nodes)?;

        for job in &jobs {
            let (path, report) = (folder.report_of(job), folder.read_report(job));
            let problem = match &report {
                Ok(report) if report.passed() => None,
                Ok(report) => Some(format!("its status is {}", report.status)),
                Err(why) => Some(why.to_string()),
            };
            if let Some(problem) = problem {
                has_failed = true;
                Console::new(true).complain(format_args!("FAILED: {}: {problem}", path.display()));
            }
            reports.extend(report.is_ok().then_some(path));
        }
    }
    if !reports.is_empty() {
        let mut command = Command::new(&args.stress);
        command.arg("report").args(reports).arg("--html").arg(page);
        let code = process::run(&mut command)?.code;
        if code != 0 {
            return Ok(code.try_into().unwrap_or(JOB_FAILED_EXIT_CODE));
        }
    }
    Ok(if has_failed { JOB_FAILED_EXIT_CODE } else { 0 })
}
