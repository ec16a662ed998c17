//! Runs the nightly jobs one by one, and records how each ended.

use std::{
    ffi::{OsStr, OsString},
    fs,
    path::{Path, PathBuf},
    process::Command,
    time::Duration,
};

use serde_json::json;

use super::{
    jobs::Job,
    junit::JunitFile,
    launch::Launch,
    output::{BASELINE, PAGE, SELF_TEST_PAGE},
};
use crate::{
    commands::suite::{
        error::Result,
        folder::Folder,
        process::{self, Exit},
    },
    support::{
        console::Console,
        failure::REGRESSION_EXIT_CODE,
        files, report_file,
        saved_report::{SavedReport, all_suspects},
        text::{printable, shell_line},
    },
};

const REGRESSION: i32 = REGRESSION_EXIT_CODE as i32;

pub struct Runner<'a> {
    folder: &'a Folder,
    junit: JunitFile,
    launch: Launch,
    stress: PathBuf,
    time_limit: Duration,
    console: Console,
    /// The names of the reports for the main page.
    reports: Vec<String>,
    /// Planted faults get a page of their own, where they alarm nobody.
    self_test_reports: Vec<String>,
}

pub struct Totals {
    /// These two count jobs.
    pub passed: usize,
    pub failed: usize,
    pub suspects: usize,
}

impl<'a> Runner<'a> {
    pub fn new(
        folder: &'a Folder,
        junit: JunitFile,
        launch: Launch,
        stress: PathBuf,
        time_limit: Duration,
    ) -> Self {
        let (console, reports, self_test_reports) = (Console::new(true), Vec::new(), Vec::new());
        Self { folder, junit, launch, stress, time_limit, console, reports, self_test_reports }
    }

    /// The methods that `info` finds this machine can run. The others become skipped cases.
    pub fn find_methods(&mut self, info: &Job) -> Result<Vec<String>> {
        let Some(report) = self.run_job(info)? else { return Ok(Vec::new()) };
        for (method, reason) in &report.methods_unsupported {
            self.console.say(printable(&format!("Skipped: {method}: {reason}")));
            self.junit.skip(&format!("check-{method}"), reason);
        }
        Ok(report.methods_supported)
    }

    /// Returns the job's report, if it left one that can be read.
    pub fn run_job(&mut self, job: &Job) -> Result<Option<SavedReport>> {
        let Job { name, flags, expectation, is_self_test } = job;
        let mut words = self.launch.launcher.clone();
        words.push(self.stress.clone().into());
        words.extend(flags.split_whitespace().map(OsString::from));
        let mut command = process::endable(&self.launch.mps_wrapper);
        command.args(&words).arg("--json").arg(self.folder.report_of(name));
        let exit = self.run_logged(name, &mut command)?;

        let report = self.folder.read_report(name);
        let expectation = expectation.given(report.as_ref().ok());
        let mut problems = Vec::from_iter(match exit.ran_past_limit {
            true => Some(format!("it ran past the time limit of {} s", self.time_limit.as_secs())),
            false => expectation.exit_problem(exit.code),
        });
        match &report {
            Ok(report) => problems.extend(expectation.report_problems(report)),
            Err(why) => problems.push(why.to_string()),
        }
        let problem = (!problems.is_empty()).then(|| problems.join("; "));
        self.conclude(name, exit, problem.as_deref());

        let report = report.ok();
        let page = if *is_self_test { &mut self.self_test_reports } else { &mut self.reports };
        page.extend(report.is_some().then(|| format!("{name}.json")));
        let page_shows_failure = !is_self_test && report.as_ref().is_some_and(SavedReport::failed);
        if let Some(problem) = problem.filter(|_| !page_shows_failure) {
            self.add_failure_report(name, &problem, words)?;
        }
        Ok(report)
    }

    /// `baseline` is the file that the user named, of which the folder holds a copy. `exports` are
    /// more flags for the main page's `stress report`.
    pub fn write_pages(&mut self, baseline: Option<&Path>, exports: &[OsString]) -> Result {
        // On its own first, so that a bad baseline does not cost the page.
        let is_comparable = baseline.map_or(Ok(false), |path| self.compare_with(path))?;
        if !self.self_test_reports.is_empty() {
            let reports = self.self_test_reports.clone();
            self.write_page(
                "self-test-page",
                &reports,
                ["--html", SELF_TEST_PAGE].map(OsStr::new),
            )?;
        }
        let against: &[&str] = if is_comparable { &["--baseline", BASELINE] } else { &[] };
        let flags = ["--html", PAGE].iter().chain(against).map(OsStr::new);
        self.write_page(
            "report",
            &self.reports.clone(),
            flags.chain(exports.iter().map(AsRef::as_ref)),
        )
    }

    /// Says which parts are suspect. With `fails_on_degraded` they are a failure in the JUnit file.
    pub fn finish(mut self, fails_on_degraded: bool) -> Result<Totals> {
        let (passed, failed) = self.junit.totals();
        let reports =
            self.reports.iter().filter_map(|name| report_file::load(&self.folder.file(name)).ok());
        let reports = Vec::from_iter(reports);
        let suspects = all_suspects(&reports);
        let lines = Vec::from_iter(suspects.iter().flat_map(|(_, suspect)| suspect.lines()));
        lines.iter().for_each(|line| self.console.say(line));
        if let Some((_, worst)) = suspects.first().filter(|_| fails_on_degraded) {
            self.junit.fail(
                "parts",
                Duration::ZERO,
                &worst.headline(),
                lines.join("\n").as_bytes(),
            );
        }
        self.junit.write_finished()?;
        Ok(Totals { passed, failed, suspects: suspects.len() })
    }

    /// Whether the benchmark could be compared with the baseline at all.
    fn compare_with(&mut self, baseline: &Path) -> Result<bool> {
        const JOB: &str = "baseline";
        let mut command = self.stress_report();
        let exit = self.run_logged(JOB, command.args(["bench.json", "--baseline", BASELINE]))?;
        let problem = match exit.code {
            0 => None,
            REGRESSION => Some("slower than the baseline".into()),
            code => Some(report_failed(code)),
        };
        self.conclude_aloud(JOB, exit, problem.as_deref());
        if matches!(exit.code, 0 | REGRESSION) {
            return Ok(true);
        }
        let (stress, bench) = (self.stress.clone(), self.folder.report_of("bench"));
        let words = vec![
            stress.into(),
            "report".into(),
            bench.into(),
            "--baseline".into(),
            baseline.into(),
        ];
        self.add_failure_report(JOB, String::from_utf8_lossy(&self.log(JOB)).trim_end(), words)?;
        Ok(false)
    }

    fn write_page<'f>(
        &mut self,
        job: &str,
        reports: &[String],
        flags: impl IntoIterator<Item = &'f OsStr>,
    ) -> Result {
        let mut command = self.stress_report();
        let exit = self.run_logged(job, command.args(reports).args(flags))?;
        // A regression is counted once, though the page shows it again.
        let problem = (!matches!(exit.code, 0 | REGRESSION)).then(|| report_failed(exit.code));
        self.conclude_aloud(job, exit, problem.as_deref());
        Ok(())
    }

    /// It runs in the output folder, to keep the names on the page short.
    fn stress_report(&self) -> Command {
        let mut command = process::endable(&[]);
        command.arg(&self.stress).arg("report").current_dir(self.folder.path());
        command
    }

    fn run_logged(&self, job: &str, command: &mut Command) -> Result<Exit> {
        self.junit.write_during(job)?;
        self.console.begin_line(format_args!("{job:<48}"));
        process::run_logged(command, &self.folder.log_of(job), self.time_limit)
            .inspect_err(|_| self.console.say(""))
    }

    fn conclude(&mut self, job: &str, Exit { elapsed, .. }: Exit, problem: Option<&str>) {
        match problem {
            None => {
                self.console.say(format_args!("ok after {} s", elapsed.as_secs()));
                self.junit.pass(job, elapsed);
            }
            Some(problem) => {
                self.console.say(format_args!("FAILED: {}", printable(problem)));
                self.junit.fail(job, elapsed, problem, &self.log(job));
            }
        }
    }

    /// Also prints the log of a failure, for a job whose log is short.
    fn conclude_aloud(&mut self, job: &str, exit: Exit, problem: Option<&str>) {
        self.conclude(job, exit, problem);
        if problem.is_some() {
            for line in String::from_utf8_lossy(&self.log(job)).lines() {
                self.console.say(format_args!("  {line}"));
            }
        }
    }

    fn log(&self, job: &str) -> Vec<u8> {
        let unreadable = |cause| format!("cannot read {job}.log: {cause}").into_bytes();
        fs::read(self.folder.log_of(job)).unwrap_or_else(unreadable)
    }

    /// Puts a failure on the main page that no report there shows. `replay` repeats it.
    fn add_failure_report(&mut self, job: &str, problem: &str, replay: Vec<OsString>) -> Result {
        let report = json!({
            "schema": 1,
            "status": "failed",
            "verdict": { "message": format!("{job}: {problem}") },
            "replay": shell_line(replay),
        });
        let name = format!("{job}.failure.json");
        files::write_atomically(&self.folder.file(&name), format!("{report:#}\n").as_bytes())?;
        self.reports.push(name);
        Ok(())
    }
}

fn report_failed(code: i32) -> String {
    format!("stress report ended with exit code {code}")
}
