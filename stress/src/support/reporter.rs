//! Has the job's last word: once, from whichever thread gets there first.

use std::{
    env,
    sync::{Mutex, MutexGuard, PoisonError},
    time::Instant,
};

use super::{
    console::Console,
    failure::{Failure, Outcome, Status},
    report::Report,
    report_files::{ReportFiles, Standing},
    text::shell_line,
};

pub struct Reporter {
    rank: usize,
    files: ReportFiles,
    started: Instant,
    state: Mutex<State>,
}

enum State {
    /// The report as this rank last knew it.
    Open(Box<Report>),
    /// Another rank's verdict was found on disk and quoted, but has not reached this rank.
    Overruled(Box<Report>, u8),
    /// The job has failed, and must end with this exit code whatever else goes wrong.
    Failed(u8),
}

impl Reporter {
    pub fn new(rank: usize, files: ReportFiles, report: &Report) -> Self {
        let state = State::Open(Box::new(report.clone())).into();
        Self { rank, files, started: Instant::now(), state }
    }

    pub fn seconds(&self) -> f64 {
        self.started.elapsed().as_secs_f64()
    }

    /// Keeps `report` for a verdict to complete.
    pub fn remember(&self, report: &Report) {
        if let State::Open(latest) = &mut *self.state() {
            (**latest).clone_from(report);
        }
    }

    /// Rank 0 brings the files up to date.
    pub fn write_latest(&self) -> Outcome {
        let mut state = self.state();
        if let (State::Open(report), 0) = (&mut *state, self.rank)
            && let Some(standing) = self.write(report)?
        {
            // The others gave this rank up while it was stopped.
            *state = State::Overruled(report.clone(), quote(&standing));
        }
        Ok(())
    }

    /// The exit code, if the job has failed.
    pub fn failure_code(&self) -> Option<u8> {
        match *self.state() {
            State::Open(_) => None,
            State::Overruled(_, code) | State::Failed(code) => Some(code),
        }
    }

    /// Reports `failure` for the whole job, unless it has failed already. Returns the exit code.
    pub fn fail(&self, failure: Failure) -> u8 {
        self.close(failure, |report, failure| {
            let (status, code) = (failure.status(), failure.exit_code());
            let (message, replay) = complete(report, failure);
            let unwritten = match self.write(report) {
                Ok(Some(standing)) => return quote(&standing),
                written => written.err(),
            };
            let saved = report.as_saved();
            let lines = saved.suspects.iter().flat_map(|suspect| suspect.lines());
            let suspects = String::from_iter(lines.map(|line| format!("\n{line}")));
            announce(status, &message, &format!("{suspects}\nTo repeat: {replay}"));
            if let (Some(unwritten), Some(_)) = (unwritten, status)
                && unwritten.to_string() != message
            {
                Console::new(true).error(unwritten);
            }
            code
        })
    }

    /// Leaves it to another rank to report `failure`. Returns the exit code.
    pub fn fall_silent(&self, failure: Failure) -> u8 {
        self.close(failure, |report, failure| self.record(report, failure))
    }

    /// The reporter's host may not share the folder in which the report is expected.
    fn record(&self, report: &mut Report, failure: Failure) -> u8 {
        let code = failure.exit_code();
        if self.rank == 0 {
            complete(report, failure);
            report.elapsed_s = self.seconds();
            let _ = self.files.without_streams().write(report);
        }
        code
    }

    fn close(&self, failure: Failure, last_word: impl FnOnce(&mut Report, Failure) -> u8) -> u8 {
        let mut state = self.state();
        let code = match &mut *state {
            State::Open(report) => last_word(report, failure),
            State::Overruled(report, code) => {
                self.record(report, failure);
                *code
            }
            State::Failed(code) => *code,
        };
        *state = State::Failed(code);
        code
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn write(&self, report: &mut Report) -> Outcome<Option<Standing>> {
        report.elapsed_s = self.seconds();
        self.files.write(report)
    }
}

/// Puts `failure` into `report`. Returns its message, and the command that repeats it.
fn complete(report: &mut Report, failure: Failure) -> (String, String) {
    // Bad usage has no status of its own, and must not leave "interrupted" behind.
    report.status = failure.status().unwrap_or(Status::SetupFailed);
    let launcher = ["mpirun".into(), "-np".into(), report.world_size.to_string().into()];
    let replay = shell_line(launcher.into_iter().chain(env::args_os()));
    let verdict = report.verdict.insert(failure.into_verdict());
    (verdict.message.clone(), report.replay.insert(replay).clone())
}

/// The rank that wrote it may be cut off from the console. Returns the exit code.
fn quote(Standing { conclusion, path }: &Standing) -> u8 {
    let source = format!("\nAnother rank wrote this to {} first.", path.display());
    announce(Some(conclusion.status), &conclusion.message, &source);
    conclusion.status.exit_code()
}

/// A fault that the run has found gets the `postscript` too.
fn announce(status: Option<Status>, message: &str, postscript: &str) {
    let console = Console::new(true);
    match status {
        None | Some(Status::Unsupported | Status::SetupFailed) => console.error(message),
        Some(_) => console.complain(format_args!("FAIL: {message}{postscript}")),
    }
}

#[cfg(test)]
mod tests {
    use std::{ffi::OsStr, fs, os::unix::fs::symlink, path::Path, thread};

    use clap::Parser;
    use symheap::{Backend, Error};

    use super::*;
    use crate::support::flags::Common;

    #[derive(Parser)]
    struct Line {
        #[command(flatten)]
        common: Common,
    }

    /// The reporters of a job that starts now.
    fn job(flag: &str, path: &Path) -> [Reporter; 2] {
        let words = [OsStr::new("stress"), flag.as_ref(), path.as_ref()];
        let files = ReportFiles::clear(&Line::parse_from(words).common);
        let report = Report::new("check", Backend::Sim, 2, 40);
        [0, 1].map(|rank| Reporter::new(rank, files.clone(), &report))
    }

    fn mismatch() -> Failure {
        Error::Mismatch("they disagree".into()).into()
    }

    #[test]
    fn the_first_verdict_stands_until_the_next_job_starts() {
        for flag in ["--json", "--junit"] {
            let folder = tempfile::tempdir().unwrap();
            let path = folder.path().join("link");
            symlink("report", &path).unwrap();
            let late_words: [fn(&Reporter); 2] = [
                |late| late.write_latest().unwrap(),
                |late| assert_eq!(late.fail(Error::Aborted.into()), 4),
            ];
            for late_word in late_words {
                let [late, first] = job(flag, &path);
                assert!(!path.exists() && path.is_symlink());
                late.write_latest().unwrap();
                assert_eq!(first.fail(mismatch()), 4);
                let verdict = fs::read(&path).unwrap();
                late_word(&late);
                assert_eq!((late.failure_code(), fs::read(&path).unwrap()), (Some(4), verdict));
            }
        }
    }

    #[test]
    fn of_two_verdicts_at_once_both_ranks_keep_the_same() {
        let folder = tempfile::tempdir().unwrap();
        for _ in 0..5 {
            let [first, second] = job("--json", &folder.path().join("report"));
            thread::scope(|scope| {
                scope.spawn(|| first.fail(mismatch()));
                second.fail(Error::Aborted.into());
            });
            assert_eq!(first.failure_code(), second.failure_code());
            assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 1);
        }
    }

    #[test]
    fn rank_0_records_a_verdict_that_was_reported_on_another_host() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("report");
        let [first, second] = job("--json", &path);
        assert_eq!((second.fall_silent(mismatch()), path.exists()), (4, false));
        first.fall_silent(mismatch());
        assert!(fs::read_to_string(path).unwrap().contains("they disagree"));
    }
}
