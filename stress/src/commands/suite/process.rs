//! Runs the programs that a suite starts, and ends them when the suite is signalled.

use std::{
    ffi::OsString,
    fs::File,
    os::unix::{fs::PermissionsExt, process::ExitStatusExt},
    path::{Path, PathBuf},
    process::{Command, Stdio},
    thread,
    time::{Duration, Instant},
};

use super::error::{Result, SuiteError, cannot};
use crate::support::signals;

const POLL_INTERVAL: Duration = Duration::from_millis(10);
/// A shell reports a death by signal N as this plus N.
const SIGNALLED: i32 = 128;
/// What `timeout` gives when it has had to terminate its command, or to kill it.
const TIMEOUT_CODES: [i32; 2] = [124, SIGNALLED + libc::SIGKILL];

/// How a program ended.
#[derive(Clone, Copy, Debug)]
pub struct Exit {
    /// As a shell would report it.
    pub code: i32,
    pub elapsed: Duration,
}

impl Exit {
    pub fn ran_past(&self, limit: Duration) -> bool {
        TIMEOUT_CODES.contains(&self.code) && self.elapsed >= limit
    }
}

/// The absolute path of an executable file. It is also a parser for clap.
pub fn program(path: PathBuf) -> Result<PathBuf, String> {
    let is_executable =
        |file: std::fs::Metadata| file.is_file() && file.permissions().mode() & 0o111 != 0;
    let absolute = path.canonicalize().ok().filter(|own| own.metadata().is_ok_and(is_executable));
    absolute.ok_or_else(|| format!("{} is not a program", path.display()))
}

/// A command for `timeout`, which ends the whole process group of the arguments that are appended.
/// `wrapper` is a program and its arguments that run `timeout` in turn; it may be empty.
pub fn time_limited(wrapper: &[OsString], limit: Duration) -> Command {
    let timeout = ["timeout", "-k", "10", &limit.as_secs().to_string()].map(OsString::from);
    let words = [wrapper, &timeout].concat();
    let mut command = Command::new(&words[0]);
    command.args(&words[1..]);
    command
}

/// Runs `command` with no input, and with both of its outputs in `log`.
pub fn run_logged(command: &mut Command, log: &Path) -> Result<Exit> {
    let stdout = File::create(log).map_err(cannot("create", log))?;
    let stderr = stdout.try_clone().map_err(cannot("open", log))?;
    run(command.stdin(Stdio::null()).stdout(stdout).stderr(stderr))
}

pub fn run(command: &mut Command) -> Result<Exit> {
    let (start, program) = (Instant::now(), PathBuf::from(command.get_program()));
    let mut child = command.spawn().map_err(cannot("start", &program))?;
    while !signals::was_signalled() {
        if let Some(status) = child.try_wait().map_err(cannot("wait for", &program))? {
            let code = status.code().unwrap_or(SIGNALLED + status.signal().unwrap_or(0));
            return Ok(Exit { code, elapsed: start.elapsed() });
        }
        thread::sleep(POLL_INTERVAL);
    }
    // `Child::kill` would give a launcher no chance to end its ranks.
    // SAFETY: `kill` has no preconditions. The child is not reaped yet, so the id is still its own.
    unsafe { libc::kill(child.id().cast_signed(), libc::SIGTERM) };
    child.wait().map_err(cannot("wait for", &program))?;
    Err(SuiteError::Interrupted)
}
