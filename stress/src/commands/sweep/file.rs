//! The sweep's output file, and the one beside it that says where it was measured.

use std::{
    fmt::{self, Display},
    fs::{self, File},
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
    files, locks,
};

const MAX_FILE_BYTES: u64 = 64 << 20;

/// What the hash of a row leaves out.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct Origin {
    pub backend: Backend,
    pub gpu: String,
    pub dtype: Dtype,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub sharded_residual: bool,
}

impl Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let sharded = if self.sharded_residual { " and --sharded-residual" } else { "" };
        write!(f, "{} on {} ({}){sharded}", self.dtype, self.gpu, self.backend)
    }
}

pub struct SweepFile {
    path: PathBuf,
    /// Locked, and open for appending.
    file: File,
    dtype: Dtype,
    pub done: Vec<Config>,
    /// Whether it came with rows, but with no record of where they were measured.
    pub is_adopted: bool,
    /// A copy of the file as it was, if it was adopted or had to be written afresh.
    pub backup: Option<PathBuf>,
}

/// The file that holds the [`Origin`] of the sweep in `path`.
pub fn record_of(path: &Path) -> PathBuf {
    files::with_suffix(path, ".json")
}

fn bad(path: &Path, why: impl Display) -> Failure {
    Failure::Usage(format!("{}: {why}", path.display()))
}

fn lock(path: &Path) -> Outcome<File> {
    locks::try_lock(path)?.ok_or_else(|| bad(path, "another sweep is writing it"))
}

impl SweepFile {
    /// Changes nothing unless the file is a sweep's, from `origin`.
    pub fn open(path: &Path, origin: &Origin) -> Outcome<Self> {
        if path.metadata().is_ok_and(|file| !file.is_file() || file.len() > MAX_FILE_BYTES) {
            return Err(bad(path, "it is not a regular file of up to 64 MiB"));
        }
        let mut file = lock(path)?;
        let found = fs::read(path).map_err(Failure::cannot("read", path))?;
        let rows = parse(&found).map_err(|why| bad(path, why))?;
        let record = record_of(path);
        check_origin(path, &record, &rows, origin)?;
        let is_adopted = !rows.is_empty() && !record.exists();

        let lines = rows.iter().map(|row| row.config.line(origin.dtype.size(), row.time_us));
        let clean: String = std::iter::once(COLUMNS.join(",") + "\n").chain(lines).collect();
        // Titles, notes and the like have no place in the clean form, but must not be lost.
        let has_more =
            !clean.as_bytes().starts_with(&found) && !found.starts_with(clean.as_bytes());
        let backup = (is_adopted || has_more).then(|| back_up(path, &found)).transpose()?;
        files::write_atomically(
            &record,
            &serde_json::to_vec_pretty(origin).map_err(|e| bad(&record, e))?,
        )?;
        if clean.as_bytes() != found {
            files::write_atomically(path, clean.as_bytes())?;
            file = lock(path)?;
        }
        let done = rows.iter().map(|row| row.config).collect();
        Ok(Self { path: path.into(), file, dtype: origin.dtype, done, is_adopted, backup })
    }

    pub fn append(&mut self, config: &Config, time_us: f64) -> Outcome {
        let line = config.line(self.dtype.size(), time_us);
        self.file
            .write_all(line.as_bytes())
            .and_then(|()| self.file.sync_data())
            .map_err(Failure::cannot("write", &self.path))
    }
}

fn back_up(path: &Path, contents: &[u8]) -> Outcome<PathBuf> {
    let mut names = (1..).map(|n| files::with_suffix(path, &format!(".{n}.bak")));
    let backup = names.find(|name| !name.exists()).expect("the names do not end");
    files::write_atomically(&backup, contents).map(|()| backup)
}

fn check_origin(path: &Path, record: &Path, rows: &[Measured], origin: &Origin) -> Outcome {
    if record.exists() {
        let text = fs::read(record).map_err(Failure::cannot("read", record))?;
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
