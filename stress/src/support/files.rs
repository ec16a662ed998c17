//! Files that appear whole or not at all.

use std::{
    fs::{self, Permissions},
    io::{self, Write},
    os::unix::fs::PermissionsExt,
    path::Path,
};

use tempfile::NamedTempFile;

use super::failure::{Failure, Outcome};

/// Replaces `path` by `bytes`. A reader, or a crash, sees the old file or the new one.
pub fn write_atomically(path: &Path, bytes: &[u8]) -> Outcome {
    write_unless(path, bytes, || false)
}

/// The same, but at the last moment `is_superseded` can leave a regular file as it is.
pub fn write_unless(path: &Path, bytes: &[u8], is_superseded: impl FnOnce() -> bool) -> Outcome {
    let write = || match path.metadata() {
        // Renaming would replace a device or a pipe, such as /dev/stdout, instead of writing to it.
        Ok(existing) if !existing.is_file() => fs::write(path, bytes),
        _ => {
            let target = fs::canonicalize(path).unwrap_or_else(|_| path.into());
            let mut file = temporary_beside(&target)?;
            file.write_all(bytes)?;
            if is_superseded() {
                return Ok(());
            }
            file.persist(target).map(drop).map_err(|failure| failure.error)
        }
    };
    write().map_err(|cause| cannot_write(path, &cause))
}

/// Fails now if [`write_atomically`] would fail later, and leaves nothing behind.
pub fn check_writable(path: &Path) -> Outcome {
    let probe = match path.metadata() {
        Ok(existing) if existing.is_dir() => Err(io::ErrorKind::IsADirectory.into()),
        Ok(existing) if !existing.is_file() => Ok(()),
        _ => temporary_beside(path).map(drop),
    };
    probe.map_err(|cause| cannot_write(path, &cause))
}

fn temporary_beside(path: &Path) -> io::Result<NamedTempFile> {
    let folder = path.parent().filter(|folder| !folder.as_os_str().is_empty());
    // The umask then applies, as it does to any new file.
    let everyone = Permissions::from_mode(0o666);
    (tempfile::Builder::new().permissions(everyone).tempfile_in(folder.unwrap_or(Path::new("."))))
        .map_err(|cause| cause.kind().into())
}

fn cannot_write(path: &Path, cause: &io::Error) -> Failure {
    Failure::Usage(format!("cannot write {}: {cause}", path.display()))
}
