//! `stress suite qualify`: checks the paths that only a cluster can run.

use std::{
    ffi::OsString,
    path::PathBuf,
    process::{Command, Stdio},
    time::Duration,
};

use clap::{
    Args,
    builder::{PathBufValueParser, TypedValueParser},
};
use regex::Regex;
use symheap::Network;

use super::{
    error::{JOB_FAILED_EXIT_CODE, Result},
    folder::{Folder, remove_stale},
    process,
};
use crate::support::{console::Console, failure::Status, files, saved_report::SavedReport};

pub const NOTES: &str = "FOLDER gets each job's report and log, qualify.html and summary.txt.

Exit codes: 0 all passed on hardware, 1 a job failed, 2 bad usage, 5 all passed but a job was left
out or a path did not run on hardware, 6 set-up failed, 8 interrupted.";

const TIME_LIMIT: Duration = Duration::from_secs(1800);
const STRAGGLER: &str = "--simulate-straggler --straggler-max-ms 1";

/// Each job's name, and its flags in parts.
const JOBS: [(&str, &[&str]); 12] = [
    ("methods", &["--method all --dtype bf16,fp16,fp32 --iters 3", STRAGGLER]),
    ("graphs", &["--method all --graph --iters 1 --max-nbytes 128M", STRAGGLER]),
    ("wrap", &["--method all --iters 1 --start-epoch 18446744073709551600"]),
    (
        "patterns",
        &["--method all --pattern all --iters 1 --verify-shapes 2 --verify-hang 10", STRAGGLER],
    ),
    ("sharded", &["--pattern all --sharded-residual --iters 1 --verify-shapes 2 --verify-hang 10"]),
    ("collectives", &["--collective all --multicast-slices true --graph --iters 2", STRAGGLER]),
    ("reductions", &["--op all --dtype all --iters 1 --verify-shapes 1 --verify-hang 3"]),
    ("rails", &["--method all --domain-size 1 --iters 1", STRAGGLER]),
    ("all-gather", &["all-gather --dtype all"]),
    ("barrier", &["barrier --do-pressure-test"]),
    ("flat-barrier", &["barrier --allow-hybrid-mode 0"]),
    ("bench", &["bench --method auto,all --compare nccl,copy --iters 20"]),
];

#[derive(Debug, Args)]
pub struct QualifyArgs {
    /// Run only the jobs whose names match this regular expression
    #[arg(long, env = "ONLY", value_name = "REGEX")]
    only: Option<Regex>,
    /// Add these flags, split at spaces, to each job
    #[arg(long, env = "FLAGS", allow_hyphen_values = true)]
    flags: Option<String>,
    /// The program that each rank runs; every host must see it at this path
    #[arg(value_parser = PathBufValueParser::new().try_map(process::program))]
    stress: PathBuf,
    /// Where the results go; every host must see it too
    folder: PathBuf,
    /// The command that starts the ranks, such as mpirun -np 16 -H a:8,b:8 --bind-to none
    #[arg(required = true, trailing_var_arg = true)]
    launcher: Vec<OsString>,
}

/// Hardware that a single GPU or the simulator can only imitate.
#[derive(Clone, Copy, Debug)]
enum HardwarePath {
    PeerMemory,
    Multicast,
    Network,
}

impl HardwarePath {
    const ALL: [Self; 3] = [Self::PeerMemory, Self::Multicast, Self::Network];

    fn name(self) -> &'static str {
        match self {
            Self::PeerMemory => "peer memory between GPUs",
            Self::Multicast => "hardware multicast",
            Self::Network => "the network",
        }
    }

    /// Whether the job passed on separate GPUs, and used this path.
    fn is_proven_by(self, report: &SavedReport) -> bool {
        let imitations =
            [Network::Unused, Network::Simulated, Network::Stores, Network::SoftwareNic];
        let is_real = |name: &String| imitations.iter().all(|own| own.to_string() != *name);
        let was_used = match self {
            Self::PeerMemory => report.world_size > report.domains,
            Self::Multicast => report.multicast.as_deref() == Some("hardware"),
            Self::Network => report.network.as_ref().is_some_and(is_real),
        };
        was_used
            && report.passed()
            && report.backend.as_deref() == Some("cuda")
            && !report.shared_gpu
    }
}

/// The lines of summary.txt, which are printed too.
struct Summary {
    path: PathBuf,
    text: String,
}

impl Summary {
    fn create(path: PathBuf) -> Result<Self> {
        files::write_atomically(&path, b"")?;
        Ok(Self { path, text: String::new() })
    }

    fn add(&mut self, name: &str, result: &str) -> Result {
        let line = format!("{name:<28} {result}");
        Console::new(true).say(&line);
        self.text += &(line + "\n");
        Ok(files::write_atomically(&self.path, self.text.as_bytes())?)
    }
}

/// Returns the exit code.
pub fn run(args: &QualifyArgs) -> Result<u8> {
    let folder = Folder::create(&args.folder)?;
    let mut summary = Summary::create(folder.file("summary.txt"))?;
    let page = folder.file("qualify.html");
    remove_stale(&page)?;

    let (mut reports, mut has_failed, mut is_complete) = (Vec::new(), false, true);
    for (name, flags) in JOBS {
        if args.only.as_ref().is_some_and(|only| !only.is_match(name)) {
            is_complete = false;
            summary.add(name, "NOT RUN")?;
            continue;
        }
        let exit = args.launch(&folder, name, flags)?;
        let report = folder.read_report(name).ok();
        let overdue = exit.ran_past_limit.then(|| "it ran past the time limit".into());
        match overdue.or_else(|| problem(exit.code, report.as_ref())) {
            None => summary.add(name, "pass")?,
            Some(problem) => {
                has_failed = true;
                summary.add(name, &format!("FAILED ({problem}): see {name}.log"))?;
            }
        }
        reports.extend(report.map(|report| (folder.report_of(name), report)));
    }

    for path in HardwarePath::ALL {
        let is_proven = reports.iter().any(|(_, report)| path.is_proven_by(report));
        is_complete &= is_proven;
        summary
            .add(path.name(), if is_proven { "ran on hardware" } else { "NOT RUN on hardware" })?;
    }
    if !reports.is_empty() {
        // The page decides nothing, and `stress report` explains its own failure.
        let mut command = Command::new(&args.stress);
        command.arg("report").args(reports.iter().map(|(path, _)| path)).arg("--html").arg(page);
        process::run(command.stdout(Stdio::null()))?;
    }
    Ok(match (has_failed, is_complete) {
        (true, _) => JOB_FAILED_EXIT_CODE,
        (false, false) => Status::Unsupported.exit_code(),
        (false, true) => 0,
    })
}

impl QualifyArgs {
    /// Runs one job.
    fn launch(&self, folder: &Folder, name: &str, flags: &[&str]) -> Result<process::Exit> {
        let report = folder.report_of(name);
        remove_stale(&report)?;
        let flags = flags.iter().copied().chain(self.flags.as_deref());
        let mut command = process::endable(&[]);
        command.args(&self.launcher).arg(&self.stress).args(flags.flat_map(str::split_whitespace));
        command.arg("--json").arg(report);
        process::run_logged(&mut command, &folder.log_of(name), TIME_LIMIT)
    }
}

/// None if the job has passed.
fn problem(code: i32, report: Option<&SavedReport>) -> Option<String> {
    match report {
        None => Some(format!("no report, exit code {code}")),
        Some(report) if code != 0 || !report.passed() => {
            Some(format!("{}, exit code {code}", report.status))
        }
        // Such a job passes by avoiding the switch, but the cluster has not qualified.
        Some(report) => {
            report.multicast_failure.as_ref().map(|_| "multicast failed its self-test".into())
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    /// A report from a healthy cluster, with one key changed.
    fn report(key: &str, value: Value) -> SavedReport {
        let mut report = json!({"status": "pass", "backend": "cuda", "world_size": 16,
            "domains": 2, "multicast": "hardware", "network": "ibrc"});
        report[key] = value;
        serde_json::from_value(report).unwrap()
    }

    #[test]
    fn only_a_pass_on_separate_gpus_proves_the_paths_that_it_used() {
        for (key, value, proven) in [
            ("network", json!("ibgda"), [true, true, true]),
            ("domains", json!(16), [false, true, true]),
            ("multicast", json!("emulated"), [true, false, true]),
            ("network", json!("software_nic"), [true, true, false]),
            ("network", Value::Null, [true, true, false]),
            ("status", json!("hang"), [false; 3]),
            ("backend", json!("sim"), [false; 3]),
            ("shared_gpu", json!(true), [false; 3]),
        ] {
            let report = report(key, value);
            assert_eq!(HardwarePath::ALL.map(|path| path.is_proven_by(&report)), proven, "{key}");
        }
    }

    #[test]
    fn a_job_that_passed_by_avoiding_a_broken_switch_has_failed() {
        let [healthy, broken] =
            [Value::Null, json!("a sum was wrong")].map(|why| report("multicast_failure", why));
        assert_eq!(problem(0, Some(&healthy)), None);
        assert_eq!(problem(139, Some(&healthy)).unwrap(), "pass, exit code 139");
        assert_eq!(problem(0, Some(&broken)).unwrap(), "multicast failed its self-test");
    }
}
