//! Runs the programs that a suite starts, and ends them at their limit or when it is signalled.

use std::{
    ffi::OsString,
    fs::File,
    os::unix::{fs::PermissionsExt, process::ExitStatusExt},
    path::{Path, PathBuf},
    process::{Command, Stdio},
    thread,
    time::Duration,
};

use symheap::Moment;

use super::error::{Result, SuiteError, cannot};
use crate::support::signals;

const POLL_INTERVAL: Duration = Duration::from_millis(10);
/// A shell reports a death by signal N as this plus N.
const SIGNALLED: i32 = 128;

/// How a program ended.
#[derive(Clone, Copy, Debug)]
pub struct Exit {
    /// As a shell would report it.
    pub code: i32,
    /// Less any time for which the suite was suspended.
    pub elapsed: Duration,
    pub ran_past_limit: bool,
}

/// The absolute path of an executable file. It is also a parser for clap.
pub fn program(path: PathBuf) -> Result<PathBuf, String> {
    let is_executable =
        |file: std::fs::Metadata| file.is_file() && file.permissions().mode() & 0o111 != 0;
    let absolute = path.canonicalize().ok().filter(|own| own.metadata().is_ok_and(is_executable));
    absolute.ok_or_else(|| format!("{} is not a program", path.display()))
}

/// A command that takes a program and its arguments, and passes a SIGTERM on to their whole process
/// group, with a SIGKILL to follow. `wrapper` is a program and its arguments that run it in turn; it
/// may be empty.
pub fn endable(wrapper: &[OsString]) -> Command {
    // Its own limit is off, since that would count the time for which the job is suspended.
    let words = [wrapper, &["timeout", "-k", "10", "0"].map(OsString::from)].concat();
    let mut command = Command::new(&words[0]);
    command.args(&words[1..]);
    command
}

/// Runs an [`endable`] command for at most `limit`, with no input and both of its outputs in `log`.
pub fn run_logged(command: &mut Command, log: &Path, limit: Duration) -> Result<Exit> {
    let stdout = File::create(log).map_err(cannot("create", log))?;
    let stderr = stdout.try_clone().map_err(cannot("open", log))?;
    run_within(command.stdin(Stdio::null()).stdout(stdout).stderr(stderr), limit)
}

pub fn run(command: &mut Command) -> Result<Exit> {
    run_within(command, Duration::MAX)
}

fn run_within(command: &mut Command, limit: Duration) -> Result<Exit> {
    let (start, program) = (Moment::now(), PathBuf::from(command.get_program()));
    let mut child = command.spawn().map_err(cannot("start", &program))?;
    let mut was_ended = false;
    let status = loop {
        if let Some(status) = child.try_wait().map_err(cannot("wait for", &program))? {
            break status;
        }
        if !was_ended && (signals::was_signalled() || start.elapsed() >= limit) {
            // `Child::kill` would give a launcher no chance to end its ranks.
            // SAFETY: `kill` has no preconditions. The child is not reaped, so the id is still its own.
            unsafe { libc::kill(child.id().cast_signed(), libc::SIGTERM) };
            was_ended = true;
        }
        thread::sleep(POLL_INTERVAL);
    };
    if signals::was_signalled() {
        return Err(SuiteError::Interrupted);
    }
    let code = status.code().unwrap_or(SIGNALLED + status.signal().unwrap_or(0));
    Ok(Exit { code, elapsed: start.elapsed(), ran_past_limit: was_ended })
}
