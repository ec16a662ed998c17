//! Compiled kernels on disk. A thousand ranks may share the folder, and so may users whose umask
//! allows it.
//!
//! An entry's key covers the source, the headers that it includes, the options and the compiler. An
//! entry is the compiler's output followed by its SHA-256, which loaders of ELF files ignore. It
//! appears by atomic rename, and a damaged one is compiled again.

use std::{
    env,
    fs::{self, File, TryLockError},
    io::Write,
    path::{Path, PathBuf},
    thread,
    time::{Duration, Instant},
};

use atomic_write_file::{AtomicWriteFile, unix::OpenOptionsExt};
use sha2::{Digest, Sha256};

use crate::{compiler::Compiler, error::Error, program::Program};

const CHECKSUM_BYTES: usize = 32;
/// Longer than a compilation. A rank that is stopped while it compiles keeps its lock, and the others
/// must go on to the wait in which the watchdog finds it.
const LOCK_PATIENCE: Duration = Duration::from_secs(30);
const LOCK_POLL: Duration = Duration::from_millis(5);

/// A folder of compiled kernels.
#[derive(Clone, Debug)]
pub struct Cache {
    folder: PathBuf,
    lock_patience: Duration,
}

/// One entry of the cache.
#[derive(Debug)]
pub struct Compiled {
    /// The file, for loaders that want one.
    pub path: PathBuf,
    /// The compiler's output.
    pub image: Vec<u8>,
}

impl Cache {
    /// A cache in `folder`, which is created when first needed.
    pub fn at(folder: impl Into<PathBuf>) -> Self {
        Self { folder: folder.into(), lock_patience: LOCK_PATIENCE }
    }

    /// `SYMHEAP_CACHE_DIR`, or else `symheap` in the user's cache folder.
    pub fn from_environment() -> Self {
        let folder = |name| env::var_os(name).filter(|path| !path.is_empty()).map(PathBuf::from);
        let user_cache = || {
            let home = || env::home_dir().unwrap_or_default().join(".cache");
            folder("XDG_CACHE_HOME").unwrap_or_else(home).join("symheap")
        };
        Self::at(folder("SYMHEAP_CACHE_DIR").unwrap_or_else(user_cache))
    }

    /// The folder.
    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// Compiles `program` unless that was done before. Of a host's ranks, one does the work.
    pub fn get(&self, compiler: &dyn Compiler, program: &Program) -> Result<Compiled, Error> {
        let path = self.path_of(compiler, program);
        if let Some(found) = read(&path) {
            return Ok(found);
        }
        fs::create_dir_all(&self.folder).map_err(Error::io(&self.folder))?;
        // One lock a host: locks across hosts are slow or broken on many shared file systems.
        let host = gethostname::gethostname();
        let lock_path = path.with_extension(format!("{}.lock", host.to_string_lossy()));
        // Without the lock, which may be another user's file, ranks only repeat each other's work.
        let _lock = File::create(&lock_path).inspect(|file| self.lock_in_time(file));
        let result = match read(&path) {
            Some(found) => Ok(found),
            None => compiler.compile(program).and_then(|image| write(path, image)),
        };
        let _ = fs::remove_file(lock_path);
        result
    }

    fn lock_in_time(&self, file: &File) {
        let start = Instant::now();
        while matches!(file.try_lock(), Err(TryLockError::WouldBlock))
            && start.elapsed() < self.lock_patience
        {
            thread::sleep(LOCK_POLL);
        }
    }

    fn path_of(&self, compiler: &dyn Compiler, program: &Program) -> PathBuf {
        let linked = compiler.linked_programs(program);
        let sources = [program].into_iter().chain(&linked).flat_map(|unit| {
            let headers = unit.included_headers().into_iter().flat_map(|(path, text)| [path, text]);
            [&unit.source].into_iter().chain(headers)
        });
        let texts = compiler.options().iter().chain(sources);
        let mut key = Sha256::new();
        for text in texts.map(String::as_str).chain([compiler.version()]) {
            key.update((text.len() as u64).to_le_bytes());
            key.update(text);
        }
        let is_plain = |c: &char| c.is_ascii_alphanumeric() || *c == '_';
        let name: String = program.name.chars().filter(is_plain).take(100).collect();
        self.folder.join(format!("{name}-{:.32x}.{}", key.finalize(), compiler.extension()))
    }
}

fn write(path: PathBuf, image: Vec<u8>) -> Result<Compiled, Error> {
    let write = || {
        // The entry that this replaces may be one that only its owner can read.
        let mut file =
            AtomicWriteFile::options().preserve_mode(false).preserve_owner(false).open(&path)?;
        file.write_all(&image)?;
        file.write_all(&Sha256::digest(&image))?;
        file.commit()
    };
    write().map_err(Error::io(&path))?;
    Ok(Compiled { path, image })
}

fn read(path: &Path) -> Option<Compiled> {
    let mut image = fs::read(path).ok()?;
    let checksum = image.split_off(image.len().checked_sub(CHECKSUM_BYTES)?);
    (Sha256::digest(&image)[..] == checksum).then(|| Compiled { path: path.into(), image })
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicUsize, Ordering};

    use super::*;

    #[derive(Default)]
    struct Counting {
        version: &'static str,
        options: Vec<String>,
        links: bool,
        runs: AtomicUsize,
    }

    impl Compiler for Counting {
        fn version(&self) -> &str {
            self.version
        }
        fn options(&self) -> &[String] {
            &self.options
        }
        fn extension(&self) -> &'static str {
            "out"
        }
        fn linked_programs(&self, program: &Program) -> Vec<Program> {
            Vec::from_iter(self.links.then(|| program.nvshmem_glue()))
        }
        fn compile(&self, program: &Program) -> Result<Vec<u8>, Error> {
            self.runs.fetch_add(1, Ordering::Relaxed);
            thread::sleep(Duration::from_millis(20));
            Ok(program.source.clone().into_bytes())
        }
    }

    fn edited(program: &Program, header: &str) -> Program {
        let mut program = program.clone();
        program.headers.iter_mut().find(|(path, _)| path == header).unwrap().1.push('\n');
        program
    }

    #[test]
    fn ranks_that_ask_together_compile_once() {
        let folder = tempfile::tempdir().unwrap();
        let (cache, compiler) = (Cache::at(folder.path().join("new")), Counting::default());
        let program = Program::hold();
        std::thread::scope(|scope| {
            for _ in 0..8 {
                scope.spawn(|| {
                    let image = cache.get(&compiler, &program).unwrap().image;
                    assert_eq!(image, program.source.as_bytes());
                });
            }
        });
        assert_eq!(compiler.runs.into_inner(), 1);
    }

    #[test]
    fn a_lock_that_cannot_be_opened_is_no_failure() {
        let folder = tempfile::tempdir().unwrap();
        let (cache, compiler) = (Cache::at(folder.path()), Counting::default());
        let lock = format!("{}.lock", gethostname::gethostname().display());
        // Not even root can open a folder for writing.
        fs::create_dir(cache.path_of(&compiler, &Program::hold()).with_extension(lock)).unwrap();
        cache.get(&compiler, &Program::hold()).unwrap();
    }

    #[test]
    fn a_lock_that_is_never_given_up_only_delays_the_others() {
        let folder = tempfile::tempdir().unwrap();
        let cache = Cache { lock_patience: Duration::from_millis(50), ..Cache::at(folder.path()) };
        let (compiler, program) = (Counting::default(), Program::hold());
        let lock = format!("{}.lock", gethostname::gethostname().display());
        let held = File::create(cache.path_of(&compiler, &program).with_extension(lock)).unwrap();
        held.lock().unwrap();
        assert_eq!(cache.get(&compiler, &program).unwrap().image, program.source.as_bytes());
    }

    #[test]
    fn the_key_covers_source_headers_options_and_version() {
        let (cache, plain, program) = (Cache::at("cache"), Counting::default(), Program::hold());
        let (mut other_source, other_header) = (program.clone(), edited(&program, "arch/arch.cuh"));
        other_source.source.push('\n');
        let paths = std::collections::HashSet::from([
            cache.path_of(&plain, &program),
            cache.path_of(&plain, &other_source),
            cache.path_of(&plain, &other_header),
            cache.path_of(&Counting { version: "2", ..Counting::default() }, &program),
            cache
                .path_of(&Counting { options: vec!["-g".into()], ..Counting::default() }, &program),
        ]);
        assert_eq!(paths.len(), 5);
    }

    #[test]
    fn a_header_that_is_not_included_changes_nothing() {
        let folder = tempfile::tempdir().unwrap();
        let (cache, compiler) = (Cache::at(folder.path()), Counting::default());
        for program in [Program::hold(), edited(&Program::hold(), "prims/inbox.cuh")] {
            cache.get(&compiler, &program).unwrap();
        }
        assert_eq!(compiler.runs.into_inner(), 1);
    }

    #[test]
    fn the_key_covers_what_is_linked_in() {
        let (cache, program) = (Cache::at("cache"), Program::network_test());
        let other_glue = edited(&program, "arch/nvshmem.cu");
        for links in [false, true] {
            let path = |program| cache.path_of(&Counting { links, ..Counting::default() }, program);
            assert_eq!(path(&program) != path(&other_glue), links);
        }
    }

    #[test]
    fn a_damaged_entry_is_compiled_again() {
        let folder = tempfile::tempdir().unwrap();
        let (cache, compiler) = (Cache::at(folder.path()), Counting::default());
        let first = cache.get(&compiler, &Program::hold()).unwrap();
        let whole = fs::read(&first.path).unwrap();
        for kept in [0, whole.len() - 1] {
            fs::write(&first.path, &whole[..kept]).unwrap();
            assert_eq!(cache.get(&compiler, &Program::hold()).unwrap().image, first.image);
        }
        assert_eq!(compiler.runs.into_inner(), 3);
    }
}
