//! The folder in which a suite leaves each job's report and log.

use std::{
    fs, io,
    path::{Path, PathBuf},
};

use super::error::{Result, cannot};
use crate::support::{report_file, saved_report::SavedReport};

pub struct Folder(PathBuf);

/// Why a job's report cannot be judged.
#[derive(Debug, thiserror::Error)]
pub enum BadReport {
    #[error("it left no report")]
    Missing,
    #[error("its report is damaged")]
    Damaged,
}

impl Folder {
    /// Its paths are absolute, because a launcher may start the ranks in another folder.
    pub fn create(path: &Path) -> Result<Self> {
        let absolute = fs::create_dir_all(path).and_then(|()| path.canonicalize());
        absolute.map(Self).map_err(cannot("create", path))
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    pub fn file(&self, name: &str) -> PathBuf {
        self.0.join(name)
    }

    pub fn report_of(&self, job: &str) -> PathBuf {
        self.file(&format!("{job}.json"))
    }

    pub fn log_of(&self, job: &str) -> PathBuf {
        self.file(&format!("{job}.log"))
    }

    pub fn read_report(&self, job: &str) -> Result<SavedReport, BadReport> {
        let path = self.report_of(job);
        if !path.metadata().is_ok_and(|file| file.len() > 0) {
            return Err(BadReport::Missing);
        }
        report_file::load(&path).map_err(|_| BadReport::Damaged)
    }
}

/// Removes an earlier run's file, which could otherwise pass for this one's.
pub fn remove_stale(path: &Path) -> Result {
    match fs::remove_file(path) {
        Err(cause) if cause.kind() == io::ErrorKind::NotFound => Ok(()),
        removed => removed.map_err(cannot("remove", path)),
    }
}
