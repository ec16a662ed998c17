//! Locks between runs that write one file. A file system without locks is no reason to refuse.

use std::{
    fs::{self, File, TryLockError},
    io::{self, ErrorKind},
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    thread,
    time::Duration,
};

use symheap::Moment;

use super::{
    failure::{Failure, Outcome},
    files,
};

/// Opens `path` for appending, and locks it. None if another process has it locked.
pub fn try_lock(path: &Path) -> Outcome<Option<File>> {
    open(path, |file| !is_taken(file)).map_err(Failure::cannot("write", path))
}

/// Runs `update` when no other run is updating `path`.
pub fn while_locked(path: &Path, update: impl FnOnce() -> Outcome) -> Outcome {
    let wait = |file: &File| {
        let _ = file.lock();
        true
    };
    let _lock = Lock::beside(path, wait)?;
    update()
}

/// For an update that must be made even if the lock cannot be had in time, or at all.
pub fn lock_within(path: &Path, patience: Duration) -> Option<Lock> {
    let start = Moment::now();
    let wait = |file: &File| {
        while is_taken(file) && start.elapsed() < patience {
            thread::sleep(patience / 100);
        }
        true
    };
    Lock::beside(path, wait).ok()
}

/// It is on a file beside the one that it guards, because readers must never find that one empty.
pub struct Lock {
    path: PathBuf,
    _file: Option<File>,
}

impl Lock {
    fn beside(path: &Path, wait: impl Fn(&File) -> bool) -> Outcome<Self> {
        let target = files::resolve(path).map_err(Failure::cannot("write", path))?;
        let path = files::with_suffix(&target, ".lock");
        let _file = open(&path, wait).map_err(Failure::cannot("write", &path))?;
        Ok(Self { path, _file })
    }
}

impl Drop for Lock {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
    }
}

/// If not, it is now ours.
fn is_taken(file: &File) -> bool {
    matches!(file.try_lock(), Err(TryLockError::WouldBlock))
}

/// The last holder may have replaced or removed the file, whose lock then guards nothing.
fn open(path: &Path, lock: impl Fn(&File) -> bool) -> io::Result<Option<File>> {
    loop {
        let file = File::options().append(true).create(true).open(path)?;
        if !lock(&file) {
            return Ok(None);
        }
        match path.metadata() {
            Ok(current) if current.ino() == file.metadata()?.ino() => return Ok(Some(file)),
            Err(cause) if cause.kind() != ErrorKind::NotFound => return Err(cause),
            _ => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_update_is_lost_and_no_lock_is_left() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("tally");
        let add_one = || {
            let tally = fs::read_to_string(&path).unwrap_or_default();
            thread::yield_now();
            fs::write(&path, tally + "|").map_err(Failure::cannot("write", &path))
        };
        thread::scope(|scope| {
            for _ in 0..4 {
                scope.spawn(|| (0..50).for_each(|_| while_locked(&path, add_one).unwrap()));
            }
        });
        assert_eq!(fs::read(&path).unwrap().len(), 200);
        assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 1);
    }
}
