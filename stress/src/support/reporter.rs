//! Writes the reports, and has the job's last word: once, from whichever thread gets there first.

use std::{
    env,
    path::{Path, PathBuf},
    sync::{
        Mutex, MutexGuard, PoisonError,
        atomic::{AtomicBool, Ordering},
    },
    time::Instant,
};

use symheap::{Error, VerdictHandler};

use super::{
    console::Console,
    failure::{Failure, Outcome, Status},
    files,
    flags::Common,
    job::Job,
    junit,
    report::Report,
    report_file,
    text::shell_line,
};

pub struct Reporter {
    job: Job,
    json: Option<PathBuf>,
    junit: Option<PathBuf>,
    started: Instant,
    /// Until then, a file on disk is an earlier job's.
    has_written: AtomicBool,
    /// The report as this rank last knew it; none once it has had the last word.
    latest: Mutex<Option<Report>>,
}

impl Reporter {
    pub fn new(job: &Job, common: &Common, report: &Report) -> Self {
        let (json, junit) = (common.json.clone(), common.junit.clone());
        Self {
            job: job.clone(),
            json,
            junit,
            started: Instant::now(),
            has_written: false.into(),
            latest: Some(report.clone()).into(),
        }
    }

    pub fn seconds(&self) -> f64 {
        self.started.elapsed().as_secs_f64()
    }

    /// Keeps `report` for a verdict to complete.
    pub fn remember(&self, report: &Report) {
        self.latest().iter_mut().for_each(|latest| latest.clone_from(report));
    }

    /// Rank 0 brings the files up to date.
    pub fn write_latest(&self) -> Outcome {
        self.latest()
            .as_mut()
            .filter(|_| self.job.rank() == 0)
            .map_or(Ok(()), |report| self.write(report))
    }

    /// Reports `failure` for the whole job.
    pub fn fail(&self, failure: Failure) {
        let mut latest = self.latest();
        let Some(mut report) = latest.take() else { return };
        let (status, verdict, replay) =
            (failure.status(), failure.into_verdict(), self.replay_command());
        let message = verdict.message.clone();
        // Bad usage has no status of its own, and must not leave "interrupted" behind.
        report.status = status.unwrap_or(Status::SetupFailed);
        (report.verdict, report.replay) = (Some(verdict), Some(replay.clone()));
        let written = self.write(&mut report);

        let console = Console::new(true);
        match status {
            None | Some(Status::Unsupported | Status::SetupFailed) => console.error(message),
            Some(_) => console.complain(format_args!("FAIL: {message}\nTo repeat: {replay}")),
        }
        if let (Err(unwritten), Some(_)) = (written, status) {
            console.error(unwritten);
        }
    }

    /// Leaves the last word to another rank.
    pub fn fall_silent(&self) {
        self.latest().take();
    }

    fn latest(&self) -> MutexGuard<'_, Option<Report>> {
        self.latest.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn write(&self, report: &mut Report) -> Outcome {
        report.elapsed_s = self.seconds();
        let has_written = self.has_written.swap(true, Ordering::Relaxed);
        let is_final = report.status != Status::Interrupted || report.verdict.is_some();
        let write = |path: &Option<PathBuf>,
                     render: fn(&Report) -> Vec<u8>,
                     has_verdict: fn(&Path) -> bool| {
            // A pipe cannot be rewritten, so it gets only the final report.
            let is_pipe = |path: &Path| path.metadata().is_ok_and(|f| !f.is_file() && !f.is_dir());
            let path = path.as_deref().filter(|path| is_final || !is_pipe(path));
            // A stopped rank 0 is woken when the job ends, and must not replace the verdict on it.
            path.map_or(Ok(()), |path| {
                files::write_unless(path, &render(report), || has_written && has_verdict(path))
            })
        };
        write(&self.json, Report::to_json, report_file::has_verdict).and(write(
            &self.junit,
            junit::render,
            junit::has_verdict,
        ))
    }

    fn replay_command(&self) -> String {
        let launcher = ["mpirun".into(), "-np".into(), self.job.size().to_string().into()];
        shell_line(launcher.into_iter().chain(env::args_os()))
    }
}

fn failure_of(verdict: &symheap::Verdict) -> Failure {
    Error::Verdict(Box::new(verdict.clone())).into()
}

impl VerdictHandler for Reporter {
    fn decided(&self, verdict: &symheap::Verdict) {
        if verdict.reporter == self.job.rank() {
            self.fail(failure_of(verdict));
        } else {
            self.fall_silent();
        }
    }

    fn settled(&self, verdict: &symheap::Verdict) {
        self.job.abort(failure_of(verdict).exit_code(), verdict.reporter == self.job.rank());
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use clap::Parser;
    use symheap::Backend;

    use super::*;

    #[derive(Parser)]
    struct Line {
        #[command(flatten)]
        common: Common,
    }

    #[test]
    fn a_late_write_leaves_another_ranks_verdict_alone() {
        let folder = tempfile::tempdir().unwrap();
        let paths = ["report.json", "report.xml"].map(|name| folder.path().join(name));
        let words = [
            "stress".into(),
            "--json".into(),
            paths[0].clone(),
            "--junit".into(),
            paths[1].clone(),
        ];
        let common = Line::parse_from(words.map(PathBuf::into_os_string)).common;
        let start = || {
            Reporter::new(
                &Job::join().unwrap(),
                &common,
                &Report::new("check", Backend::Sim, 1, 40),
            )
        };
        let have_verdicts = || {
            paths.each_ref().map(|path| fs::read_to_string(path).unwrap().contains("was aborted"))
        };

        let stopped = start();
        stopped.write_latest().unwrap();
        start().fail(Error::Aborted.into());
        stopped.write_latest().unwrap();
        assert_eq!(have_verdicts(), [true; 2]);
        start().write_latest().unwrap();
        assert_eq!(have_verdicts(), [false; 2]);
    }
}
