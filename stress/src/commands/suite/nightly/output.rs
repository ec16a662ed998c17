//! The files of a nightly run.

use std::{
    ffi::OsString,
    fs,
    path::{self, Path, PathBuf},
};

use crate::{
    commands::suite::{
        error::{Result, cannot},
        folder::{Folder, remove_stale},
    },
    support::files,
};

pub const JUNIT: &str = "junit.xml";
pub const PAGE: &str = "index.html";
pub const SELF_TEST_PAGE: &str = "self-test.html";
pub const BASELINE: &str = "baseline.json";

/// Creates the folder, copies the baseline into it, and clears an earlier run's files.
pub fn prepare(path: &Path, baseline: Option<&Path>) -> Result<Folder> {
    let folder = Folder::create(path)?;
    if let Some(baseline) = baseline {
        // A copy, since it may be the bench.json that this run replaces. If it cannot be read, the
        // jobs still run, and the comparison fails at the end.
        match fs::read(baseline) {
            Ok(bytes) => files::write_atomically(&folder.file(BASELINE), &bytes)?,
            Err(_) => remove_stale(&folder.file(BASELINE))?,
        }
    }
    for entry in fs::read_dir(folder.path()).map_err(cannot("list", path))? {
        let entry = entry.map_err(cannot("list", path))?;
        if entry.file_name().to_str().is_some_and(is_written_by_a_run) {
            remove_stale(&entry.path())?;
        }
    }
    Ok(folder)
}

/// Clears the files that the user has named with these flags, and gives the flags that make
/// `stress report` write them.
pub fn prepare_exports(exports: [(&str, &Option<PathBuf>); 2]) -> Result<Vec<OsString>> {
    let mut words = Vec::new();
    for (flag, path) in exports.into_iter().filter_map(|(flag, path)| Some((flag, path.as_ref()?)))
    {
        files::check_writable(path)?;
        // Emptied, since a link or a pipe must stay what it is.
        if path.is_file() && !files::is_stdout(path) {
            files::write_atomically(path, b"")?;
        }
        words.extend([flag.into(), path::absolute(path).map_err(cannot("find", path))?.into()]);
    }
    Ok(words)
}

fn is_written_by_a_run(name: &str) -> bool {
    let job = [".failure.json", ".json", ".log"].iter().find_map(|end| name.strip_suffix(end));
    let is_job = |job: &str| {
        ["info", "diagnose", "bench"].contains(&job)
            || job.starts_with("check-")
            || job.starts_with("self-test-")
    };
    job.is_some_and(is_job)
        || [JUNIT, PAGE, SELF_TEST_PAGE, "report.log", "baseline.log", "baseline.failure.json"]
            .contains(&name)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_earlier_runs_files_go_and_the_users_own_stay() {
        let folder = tempfile::tempdir().unwrap();
        let stale = ["bench.json", "check-all.failure.json", "self-test-skip.log", "index.html"];
        let kept = ["baseline.json", "bench-monday.json", "check-list.txt", "notes.log"];
        for name in stale.iter().chain(&kept) {
            fs::write(folder.path().join(name), name).unwrap();
        }
        let baseline = folder.path().join(BASELINE);
        prepare(folder.path(), Some(&baseline)).unwrap();

        let exists = |name| folder.path().join(name).exists();
        assert_eq!((stale.map(exists), kept.map(exists)), ([false; 4], [true; 4]));
        assert_eq!(fs::read_to_string(baseline).unwrap(), BASELINE);
    }
}
