//! Building C programs, and running them as the ranks of a job on the simulator. The NCCL library's
//! tests use this too.

use std::{
    env,
    ffi::OsStr,
    fs::{self, File},
    path::{Path, PathBuf},
    process::Command,
};

use tempfile::TempDir;

/// Where cargo has put the shared libraries.
pub fn built() -> PathBuf {
    env::current_exe().unwrap().parent().unwrap().into()
}

/// Runs a command that must succeed, and gives its stdout.
pub fn succeed(command: &mut Command) -> String {
    let output = command.output().unwrap_or_else(|error| panic!("cannot run {command:?}: {error}"));
    assert!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

/// A folder for a test's programs and libraries.
pub struct Workshop(TempDir);

impl Workshop {
    pub fn new() -> Self {
        Self(TempDir::new().unwrap())
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    /// A command that runs here, off any GPU and on loopback, and finds only the libraries that it names.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new(program);
        command.current_dir(&self.0).env_remove("LD_LIBRARY_PATH").env_remove("NCCL_DEBUG");
        command.env("CUDA_VISIBLE_DEVICES", "").env("SYMHEAP_SOCKET_IFNAME", "lo");
        // Launchers that start together would race to make one folder for their sessions.
        command.env("TMPDIR", self.0.path()).env("SYMHEAP_C_BUILD", built());
        command
    }

    /// Compiles a file of the crate's `tests` to `name`. The `flags` may name libraries that are here.
    pub fn compile(&self, source: &str, name: &str, flags: &[&str]) {
        let own = Path::new(env!("CARGO_MANIFEST_DIR"));
        succeed(
            self.command("cc")
                .args(["-std=c99", "-pedantic", "-Wall", "-Wextra", "-Werror", "-D_GNU_SOURCE"])
                .arg("-I")
                .arg(own.join("../c/include"))
                .arg("-I")
                .arg(own.join("../c/tests/support"))
                .arg(own.join("tests").join(source))
                .args(["-o", name, "-L.", "-Wl,-rpath,$ORIGIN"])
                .args(flags),
        );
    }

    /// Runs one `scenario` of `program` on all `ranks`, which must succeed. Gives their stderr.
    pub fn run(
        &self,
        program: &str,
        scenario: &str,
        ranks: usize,
        variables: &[(&str, &str)],
    ) -> String {
        let folder = TempDir::new().unwrap();
        let log = |rank: usize| folder.path().join(format!("{rank}.log"));
        let start = |rank: usize| {
            self.command(self.path(program))
                .args([scenario, &rank.to_string(), &ranks.to_string()])
                .envs(variables.iter().copied())
                .current_dir(&folder)
                .stderr(File::create(log(rank)).unwrap())
                .spawn()
                .unwrap()
        };
        let children = Vec::from_iter((0..ranks).map(start));
        let statuses = Vec::from_iter(children.into_iter().map(|mut own| own.wait().unwrap()));
        let stderr =
            String::from_iter((0..ranks).map(|rank| fs::read_to_string(log(rank)).unwrap()));
        assert!(statuses.iter().all(|status| status.success()), "{statuses:?}\n{stderr}");
        stderr
    }
}
