//! The host's C++ compiler: makes a shared object for the simulator.

use std::{
    env, fs,
    path::Path,
    process::{Command, Output, Stdio},
};

use super::Compiler;
use crate::{error::Error, program::Program};

const OPTIONS: &[&str] = &[
    "-xc++",
    "-std=c++17",
    // -O1 takes half as long again to compile, and most of a run's time is the scheduler's.
    "-Og",
    "-DSYMHEAP_SIM",
    "-ffp-contract=off",
    "-fno-strict-aliasing",
    "-fno-exceptions",
    "-fno-rtti",
    "-fPIC",
    "-shared",
    // Every kernel has its own copy of the inline functions, bound to its own current lane.
    "-Wl,-Bsymbolic",
];

/// The compiler that `CXX` names, or `c++`.
#[derive(Debug)]
pub struct HostCompiler {
    command: String,
    version: String,
    options: Vec<String>,
}

impl HostCompiler {
    /// Finds the compiler and asks for its version.
    pub fn new() -> Result<Self, Error> {
        let command = env::var("CXX").ok().filter(|name| !name.trim().is_empty());
        let command = command.unwrap_or_else(|| "c++".into());
        let banner = run(&command, |compiler| compiler.arg("--version"))?.stdout;
        let banner = String::from_utf8_lossy(&banner);
        let version = format!("{} {}", banner.lines().next().unwrap_or(""), env::consts::ARCH);
        Ok(Self { command, version, options: OPTIONS.iter().map(|&o| o.into()).collect() })
    }
}

impl Compiler for HostCompiler {
    fn version(&self) -> &str {
        &self.version
    }

    fn options(&self) -> &[String] {
        &self.options
    }

    fn extension(&self) -> &'static str {
        "so"
    }

    fn compile(&self, program: &Program) -> Result<Vec<u8>, Error> {
        let folder = tempfile::tempdir().map_err(Error::io(env::temp_dir()))?;
        let folder = folder.path();
        for (path, text) in program.included_headers() {
            write(&folder.join(path), text)?;
        }
        write(&folder.join("kernel.cu"), &program.source)?;
        let output = run(&self.command, |compiler| {
            let files = ["-I.", "kernel.cu", "-o", "kernel.so"];
            compiler.current_dir(folder).args(&self.options).args(files)
        })?;
        if !output.status.success() {
            let log = String::from_utf8_lossy(&output.stderr).into_owned();
            return Err(Error::Compile { name: program.name.clone(), log });
        }
        fs::read(folder.join("kernel.so")).map_err(Error::io(folder))
    }
}

fn write(path: &Path, text: &str) -> Result<(), Error> {
    (path.parent().map_or(Ok(()), fs::create_dir_all))
        .and_then(|()| fs::write(path, text))
        .map_err(Error::io(path))
}

/// `command` may start with a wrapper, as in `ccache g++`.
fn run(command: &str, set_up: impl FnOnce(&mut Command) -> &mut Command) -> Result<Output, Error> {
    let mut words = command.split_whitespace();
    let mut compiler = Command::new(words.next().unwrap_or(command));
    set_up(compiler.args(words)).stdin(Stdio::null()).output().map_err(|cause| Error::Tool {
        tool: format!("the C++ compiler `{command}`"),
        cause: format!("{cause}. The simulator needs one: install g++, or set CXX"),
    })
}
