//! The files that a command line names. No output may be another of them, however it is spelt.

use std::{
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use super::files;

#[derive(Default)]
pub struct NamedFiles {
    inputs: Vec<NamedFile>,
    outputs: Vec<NamedFile>,
}

struct NamedFile {
    /// What the user knows it as, such as its flag.
    role: &'static str,
    path: PathBuf,
    identity: Identity,
}

#[derive(PartialEq)]
enum Identity {
    Existing { device: u64, inode: u64 },
    Future(PathBuf),
}

impl NamedFiles {
    pub fn reads(
        mut self,
        role: &'static str,
        paths: impl IntoIterator<Item: AsRef<Path>>,
    ) -> Self {
        self.inputs.extend(paths.into_iter().filter_map(|own| NamedFile::new(role, own.as_ref())));
        self
    }

    pub fn writes(
        mut self,
        role: &'static str,
        paths: impl IntoIterator<Item: AsRef<Path>>,
    ) -> Self {
        self.outputs.extend(paths.into_iter().filter_map(|own| NamedFile::new(role, own.as_ref())));
        self
    }

    pub fn check(&self) -> Result<(), String> {
        for (at, output) in self.outputs.iter().enumerate() {
            let mut others = self.inputs.iter().chain(&self.outputs[..at]);
            if let Some(other) = others.find(|other| other.identity == output.identity) {
                let [output, other] =
                    [output, other].map(|file| format!("{} {}", file.role, file.path.display()));
                return Err(format!("{output} would overwrite {other}, which would be lost"));
            }
        }
        Ok(())
    }
}

impl NamedFile {
    /// None for a device or a pipe, which loses nothing, and for a path that cannot work.
    fn new(role: &'static str, path: &Path) -> Option<Self> {
        let resolved = files::resolve(path).ok()?;
        let identity = match resolved.metadata() {
            Ok(file) if !file.is_file() => return None,
            Ok(file) => Identity::Existing { device: file.dev(), inode: file.ino() },
            Err(_) => Identity::Future(resolved),
        };
        Some(Self { role, path: path.into(), identity })
    }
}
