//! The files into which a job puts its report. Any rank may write them, and the job's first verdict
//! there stands: hosts that have lost each other, or a rank that wakes late, must not tell another.

use std::{
    fs,
    path::{Path, PathBuf},
    time::Duration,
};

use super::{
    drain_list,
    failure::{Outcome, Status},
    files,
    flags::Common,
    junit,
    launcher::is_launched,
    locks, metrics,
    report::{Conclusion, Report},
    report_file, siblings,
};

/// The rank that holds the lock may have been stopped.
const LOCK_PATIENCE: Duration = Duration::from_millis(500);

#[derive(Clone, Default)]
pub struct ReportFiles(Vec<ReportFile>);

#[derive(Clone)]
struct ReportFile {
    path: PathBuf,
    render: fn(&Report) -> Vec<u8>,
    /// None unless the bytes are the report of a failure.
    conclusion: fn(&[u8]) -> Option<Conclusion>,
    /// What was there, and stayed, when this rank started. It is not this job's word.
    leftover: Option<Vec<u8>>,
    /// Whether the leftover is a verdict from after the launch.
    is_recent: bool,
    /// Whether a program would act on it, and so must not see a run that is still under way.
    waits_for_the_end: bool,
}

/// A verdict that another rank has put on disk.
pub struct Standing {
    pub conclusion: Conclusion,
    pub path: PathBuf,
}

impl ReportFiles {
    /// Removes what earlier jobs left. Every rank does so, since hosts may not share the folder, and
    /// before `MPI_Init`, from which none returns until all have.
    pub fn clear(common: &Common) -> Self {
        let json = (common.json.as_ref())
            .map(|path| ReportFile::clear(path, Report::to_json, report_file::conclusion));
        let junit = (common.junit.as_ref())
            .map(|path| ReportFile::clear(path, junit::render, junit::conclusion));
        let at_the_end = |path: &Option<PathBuf>, render| {
            let file = ReportFile::clear(path.as_ref()?, render, |_| None);
            Some(ReportFile { waits_for_the_end: true, ..file })
        };
        let metrics =
            at_the_end(&common.prometheus, |own| metrics::render([&own.as_saved()]).into());
        let hosts =
            at_the_end(&common.drain_list, |own| drain_list::render([&own.as_saved()]).into());
        Self([json, junit, metrics, hosts].into_iter().flatten().collect())
    }

    /// For a rank that cannot join. The others may have given it up before it started.
    pub fn for_a_latecomer(&self) -> Self {
        let mut files = self.clone();
        files.0.iter_mut().filter(|file| file.is_recent).for_each(|file| file.leftover = None);
        files
    }

    /// Those that do not show a report twice if they get it twice.
    pub fn without_streams(&self) -> Self {
        Self(self.0.iter().filter(|file| !is_stream(&file.path)).cloned().collect())
    }

    /// Writes `report`, unless another verdict stands.
    pub fn write(&self, report: &Report) -> Outcome<Option<Standing>> {
        let is_final = report.status != Status::Interrupted || report.verdict.is_some();
        // Two verdicts may come at the same moment.
        let lock = self.0.iter().find(|file| report.verdict.is_some() && !is_stream(&file.path));
        let _lock = lock.and_then(|file| locks::lock_within(&file.path, LOCK_PATIENCE));
        let headline = report.verdict.as_ref().and_then(|own| own.message.lines().next());
        let mut outcome = Ok(None);
        // A pipe cannot be rewritten, so it gets only the final report.
        for file in self.0.iter().filter(|file| is_final || !is_stream(&file.path)) {
            if file.waits_for_the_end && !is_final {
                outcome = outcome.and(files::check_writable(&file.path).map(|()| None));
                continue;
            }
            match file.write(report) {
                Ok(None) => {}
                // Ranks that fail alike may each think that they are the first, and one that wakes
                // may have overwritten this very verdict in the other file.
                Ok(Some(standing)) if standing.conclusion.message.lines().next() == headline => {}
                standing @ Ok(Some(_)) => return standing,
                error => outcome = outcome.and(error),
            }
        }
        outcome
    }
}

impl ReportFile {
    fn clear(
        path: &Path,
        render: fn(&Report) -> Vec<u8>,
        conclusion: fn(&[u8]) -> Option<Conclusion>,
    ) -> Self {
        let read = || path.is_file().then(|| fs::read(path).ok()).flatten();
        // A rank that comes after the others have given up must leave their verdict.
        let is_of_this_job = || {
            let times = path.metadata().and_then(|file| file.modified()).ok();
            times.zip(siblings::launch_time()).is_some_and(|(written, launched)| written > launched)
                && read().is_some_and(|bytes| conclusion(&bytes).is_some())
        };
        // Standard output may lead to a file, but that one is the shell's.
        let is_descriptor = path.starts_with("/proc")
            || (path.starts_with("/dev") && !path.starts_with("/dev/shm"));
        let is_recent = is_launched() && is_of_this_job();
        if path.is_file() && !is_descriptor && !is_recent {
            let _ = files::resolve(path).and_then(fs::remove_file);
        }
        Self {
            path: path.into(),
            render,
            conclusion,
            leftover: read(),
            is_recent,
            waits_for_the_end: false,
        }
    }

    fn write(&self, report: &Report) -> Outcome<Option<Standing>> {
        let (bytes, mut found) = ((self.render)(report), None);
        let is_superseded = || {
            let bytes = fs::read(&self.path).ok().filter(|own| Some(own) != self.leftover.as_ref());
            found = bytes.and_then(|bytes| (self.conclusion)(&bytes));
            found.is_some()
        };
        if report.verdict.is_some() {
            // Rank 0 may have been stopped as it wrote. The launcher wakes it only to end it, which
            // leaves it no time to undo its write.
            files::revoke(&self.path);
            files::write_unless(&self.path, &bytes, is_superseded)?;
        } else {
            files::write_revocably(&self.path, &bytes, is_superseded)?;
        }
        Ok(found.map(|conclusion| Standing { conclusion, path: self.path.clone() }))
    }
}

fn is_stream(path: &Path) -> bool {
    path.metadata().is_ok_and(|file| !file.is_file() && !file.is_dir())
}
