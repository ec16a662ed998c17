//! Files that appear whole or not at all.

use std::{
    fs,
    io::{self, ErrorKind, Write},
    os::unix::fs::MetadataExt,
    path::{self, Path, PathBuf},
};

use atomic_write_file::{AtomicWriteFile, unix::OpenOptionsExt};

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
            let mut file = replacement_for(path)?;
            file.write_all(bytes)?;
            // This is the slow part of a commit, which must not come after the question.
            file.sync_all()?;
            if is_superseded() { Ok(()) } else { file.commit() }
        }
    };
    write().map_err(Failure::cannot("write", path))
}

/// Like [`write_unless`], for a process that may be stopped after the question and wake much later.
/// The bytes wait under a name of their own, where [`revoke`] can take them away.
pub fn write_revocably(
    path: &Path,
    bytes: &[u8],
    mut is_superseded: impl FnMut() -> bool,
) -> Outcome {
    let existing = path.metadata().ok();
    if existing.as_ref().is_some_and(|existing| !existing.is_file()) {
        return write_atomically(path, bytes);
    }
    let write = || {
        let (target, waiting) = (resolve(path)?, waiting_name(path)?);
        let mut file = replacement_for(&waiting)?;
        existing.map_or(Ok(()), |existing| file.set_permissions(existing.permissions()))?;
        file.write_all(bytes)?;
        file.commit()?;
        match if is_superseded() { fs::remove_file(waiting) } else { fs::rename(waiting, target) } {
            // They were revoked, so the answer may have changed.
            Err(cause) if cause.kind() == ErrorKind::NotFound => _ = is_superseded(),
            moved => moved?,
        }
        Ok(())
    };
    write().map_err(Failure::cannot("write", path))
}

/// Keeps an unfinished [`write_revocably`] of any process from replacing `path`.
pub fn revoke(path: &Path) {
    let _ = waiting_name(path).and_then(fs::remove_file);
}

fn waiting_name(path: &Path) -> io::Result<PathBuf> {
    Ok(with_suffix(&resolve(path)?, ".unsettled"))
}

/// Fails now if [`write_atomically`] would fail later, and leaves nothing behind.
pub fn check_writable(path: &Path) -> Outcome {
    let probe = match path.metadata() {
        Ok(existing) if existing.is_dir() => Err(ErrorKind::IsADirectory.into()),
        Ok(existing) if !existing.is_file() => Ok(()),
        _ => replacement_for(path).map(drop),
    };
    probe.map_err(Failure::cannot("write", path))
}

/// It gets the mode of the file that it replaces. Without one, the umask decides.
fn replacement_for(path: &Path) -> io::Result<AtomicWriteFile> {
    AtomicWriteFile::options().preserve_owner(false).open(resolve(path)?)
}

/// Where `path` leads, through links and `..`. Unlike `canonicalize`, it needs nothing to be there.
pub fn resolve(path: &Path) -> io::Result<PathBuf> {
    let missing = match path.canonicalize() {
        Err(cause) if cause.kind() == ErrorKind::NotFound => cause,
        resolved => return resolved,
    };
    let path = path::absolute(path)?;
    let folder = resolve(path.parent().ok_or(missing)?)?;
    Ok(match (path.read_link(), path.file_name()) {
        (Ok(target), _) => resolve(&folder.join(target))?,
        (_, Some(name)) => folder.join(name),
        (_, None) => folder.parent().unwrap_or(&folder).into(),
    })
}

/// Whether `path` leads to standard output, through whatever links.
pub fn is_stdout(path: &Path) -> bool {
    let identity = |path: &Path| path.metadata().ok().map(|file| (file.dev(), file.ino()));
    identity(path).is_some_and(|file| identity(Path::new("/dev/stdout")) == Some(file))
}

/// `a.csv` and `.json` give `a.csv.json`.
pub fn with_suffix(path: &Path, suffix: &str) -> PathBuf {
    let mut name = path.as_os_str().to_owned();
    name.push(suffix);
    name.into()
}
