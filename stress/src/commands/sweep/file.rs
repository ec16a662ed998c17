//! The sweep's output file, and the one beside it that says where it was measured.

use std::{
    fmt::{self, Display},
    fs::{self, File, TryLockError},
    io::Write,
    path::{Path, PathBuf},
};

use serde::{Deserialize, Serialize};
use symheap::{Backend, Dtype};

use super::{
    config::{COLUMNS, Config},
    parse::{Measured, parse},
};
use crate::support::{
    failure::{Failure, Outcome},
    files,
};

const MAX_FILE_BYTES: u64 = 64 << 20;

/// What the hash of a row leaves out.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct Origin {
    pub backend: Backend,
    pub gpu: String,
    pub dtype: Dtype,
}

impl Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} on {} ({})", self.dtype, self.gpu, self.backend)
    }
}

pub struct SweepFile {
    path: PathBuf,
    /// Locked, and open for appending.
    file: File,
    dtype: Dtype,
    pub done: Vec<Config>,
    /// Where the file went, if it had to be written afresh.
    pub backup: Option<PathBuf>,
}

fn beside(path: &Path, suffix: &str) -> PathBuf {
    let mut name = path.as_os_str().to_owned();
    name.push(suffix);
    name.into()
}

fn bad(path: &Path, why: impl Display) -> Failure {
    Failure::Usage(format!("{}: {why}", path.display()))
}

fn lock(path: &Path) -> Outcome<File> {
    let file =
        File::options().append(true).create(true).open(path).map_err(|cause| bad(path, cause))?;
    // A file system without locks is no reason to refuse.
    match file.try_lock() {
        Err(TryLockError::WouldBlock) => Err(bad(path, "another sweep is writing it")),
        _ => Ok(file),
    }
}

impl SweepFile {
    /// Changes nothing unless the file is a sweep's, from `origin`.
    pub fn open(path: &Path, origin: &Origin) -> Outcome<Self> {
        if path.metadata().is_ok_and(|file| !file.is_file() || file.len() > MAX_FILE_BYTES) {
            return Err(bad(path, "it is not a regular file of up to 64 MiB"));
        }
        let mut file = lock(path)?;
        let found = fs::read(path).map_err(|cause| bad(path, cause))?;
        let rows = parse(&found).map_err(|why| bad(path, why))?;
        let record = beside(path, ".json");
        check_origin(path, &record, &rows, origin)?;
        files::write_atomically(
            &record,
            &serde_json::to_vec_pretty(origin).map_err(|e| bad(&record, e))?,
        )?;

        let lines = rows.iter().map(|row| row.config.line(origin.dtype.size(), row.time_us));
        let clean: String = std::iter::once(COLUMNS.join(",") + "\n").chain(lines).collect();
        let mut backup = None;
        if clean.as_bytes() != found {
            // Titles, notes and the like have no place in the clean form, but must not be lost.
            if !clean.as_bytes().starts_with(&found) && !found.starts_with(clean.as_bytes()) {
                backup =
                    (1..).map(|n| beside(path, &format!(".{n}.bak"))).find(|name| !name.exists());
                backup.iter().try_for_each(|backup| files::write_atomically(backup, &found))?;
            }
            files::write_atomically(path, clean.as_bytes())?;
            file = lock(path)?;
        }
        let done = rows.iter().map(|row| row.config).collect();
        Ok(Self { path: path.into(), file, dtype: origin.dtype, done, backup })
    }

    pub fn append(&mut self, config: &Config, time_us: f64) -> Outcome {
        let line = config.line(self.dtype.size(), time_us);
        self.file
            .write_all(line.as_bytes())
            .and_then(|()| self.file.sync_data())
            .map_err(|cause| bad(&self.path, cause))
    }
}

fn check_origin(path: &Path, record: &Path, rows: &[Measured], origin: &Origin) -> Outcome {
    if record.exists() {
        let text = fs::read(record).map_err(|cause| bad(record, cause))?;
        let earlier: Origin = serde_json::from_str(&encoding_rs::UTF_8.decode(&text).0)
            .map_err(|cause| bad(record, format!("it is not a sweep's record ({cause})")))?;
        if earlier != *origin && !rows.is_empty() {
            return Err(bad(
                path,
                format!("it was measured with {earlier}, but this is {origin}; name another file"),
            ));
        }
    }
    // Without a record, the sizes still tell a 16-bit type from f32.
    let is_of =
        |row: &Measured, bytes| (row.comm_mib / row.config.comm_mib(bytes) - 1.0).abs() < 0.01;
    let other = if origin.dtype.size() == 2 { 4 } else { 2 };
    if !rows.is_empty() && rows.iter().all(|row| is_of(row, other)) && !record.exists() {
        return Err(bad(
            path,
            format!("its sizes are those of a {other}-byte type, not of {}", origin.dtype),
        ));
    }
    Ok(())
}
