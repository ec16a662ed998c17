//! `stress suite nightly`: probes the parts, checks and times every method, and tests the detectors.

mod expectation;
mod jobs;
mod junit;
mod launch;
mod output;
mod runner;

use std::{
    env,
    path::PathBuf,
    time::{Duration, SystemTime},
};

use clap::{Args, value_parser};
use jobs::Matrix;
use junit::JunitFile;
use launch::{Launch, LaunchArgs};
use runner::{Runner, Totals};

use super::{
    error::{JOB_FAILED_EXIT_CODE, Result, SuiteError},
    process,
};
use crate::support::{console::Console, failure::Status, named_files::NamedFiles, text::count};

pub const EXIT_CODES: &str =
    "Exit codes: 0 all passed, 1 a job failed or could not run, 2 bad usage, 6 set-up failed,
8 interrupted, 9 a part is suspect under --fail-on-degraded.";

#[derive(Debug, Args)]
pub struct NightlyArgs {
    #[command(flatten)]
    launch: LaunchArgs,
    /// Where the results go; an earlier run's are replaced [default: nightly/DATE-TIME]
    #[arg(long, value_name = "FOLDER")]
    output: Option<PathBuf>,
    /// The program that each rank runs [default: this one]
    #[arg(long, value_name = "FILE")]
    stress: Option<PathBuf>,
    /// An earlier bench.json; a slower row is a failure
    #[arg(long, value_name = "OLD.json")]
    baseline: Option<PathBuf>,
    /// For each job
    #[arg(long, default_value_t = 900, value_parser = value_parser!(u64).range(1..10_000_000), value_name = "SECONDS")]
    time_limit: u64,
    /// Short jobs, and none for a single method or a size range
    #[arg(long)]
    quick: bool,
    /// Exit with code 9 if every job passed, but a part is suspect
    #[arg(long)]
    fail_on_degraded: bool,
    /// Write the hosts of the suspect parts, one a line
    #[arg(long, value_name = "FILE")]
    drain_list: Option<PathBuf>,
    /// Write all jobs' metrics in node_exporter's text format
    #[arg(long, value_name = "FILE")]
    prometheus: Option<PathBuf>,
}

/// Returns the exit code.
pub fn run(args: &NightlyArgs) -> Result<u8> {
    let path = args.output.clone().unwrap_or_else(dated_folder);
    let folder = output::prepare(&path, args.baseline.as_deref())?;
    let junit = JunitFile::new(folder.file(output::JUNIT));
    junit.write_during("set-up")?;

    let exports = [("--drain-list", &args.drain_list), ("--prometheus", &args.prometheus)];
    let exports = output::prepare_exports(exports)?;

    let launch = Launch::new(&args.launch);
    let matrix = Matrix { backend: launch.backend, ranks: launch.ranks, quick: args.quick };
    let time_limit = Duration::from_secs(args.time_limit);
    let mut runner = Runner::new(&folder, junit, launch, args.stress()?, time_limit);

    let methods = runner.find_methods(&matrix.info())?;
    runner.run_job(&matrix.diagnose())?;
    for job in matrix.checks(&methods).iter().chain([&matrix.bench()]).chain(&matrix.self_tests()) {
        runner.run_job(job)?;
    }
    runner.write_pages(args.baseline.as_deref(), &exports)?;

    let Totals { passed, failed, suspects } = runner.finish(args.fail_on_degraded)?;
    let page = folder.file(output::PAGE);
    let parts =
        if suspects > 0 { format!(", {}", count(suspects, "suspect")) } else { String::new() };
    Console::new(true)
        .say(format_args!("{passed} passed, {failed} failed{parts}; see {}", page.display()));
    Ok(match (failed, suspects) {
        (1.., _) => JOB_FAILED_EXIT_CODE,
        (0, 1..) if args.fail_on_degraded => Status::Degraded.exit_code(),
        _ => 0,
    })
}

impl NightlyArgs {
    pub fn files(&self) -> NamedFiles {
        NamedFiles::default()
            .reads("the baseline", &self.baseline)
            .writes("--drain-list", &self.drain_list)
            .writes("--prometheus", &self.prometheus)
    }

    fn stress(&self) -> Result<PathBuf> {
        let path = self.stress.clone().map_or_else(env::current_exe, Ok);
        let path = path.map_err(|cause| format!("cannot find stress itself: {cause}"));
        path.and_then(process::program).map_err(SuiteError::Setup)
    }
}

/// `nightly/20260131-020000`, in UTC.
fn dated_folder() -> PathBuf {
    let now = humantime::format_rfc3339_seconds(SystemTime::now()).to_string();
    PathBuf::from("nightly").join(now.replace(['-', ':', 'Z'], "").replace('T', "-"))
}
