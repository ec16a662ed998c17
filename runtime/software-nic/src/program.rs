//! Plays the card for as long as a command runs. scripts/software-nic sets up the rest.

mod card;

use std::{
    ffi::OsString,
    fs,
    os::unix::{net::UnixListener, process::ExitStatusExt},
    path::{Path, PathBuf},
    process::{Child, Command, ExitCode, ExitStatus},
    sync::atomic::{AtomicBool, Ordering::Relaxed},
};

use anyhow::{Context, Result};
use card::Card;
use clap::{CommandFactory, Parser, error::ErrorKind};
use software_nic::{Counts, MeetingPlace, Options, Rings};

/// As in `stress`.
const SETUP_FAILED: u8 = 6;

static IS_SIGNALLED: AtomicBool = AtomicBool::new(false);

/// The card of the software NIC.
#[derive(Parser)]
struct Cli {
    #[command(flatten)]
    options: Options,
    /// Write each rank's counts of requests and bytes here, as JSON
    #[arg(long, value_name = "FILE")]
    counts: Option<PathBuf>,
    /// The launcher of the ranks
    #[arg(last = true, required = true)]
    command: Vec<OsString>,
}

fn main() -> ExitCode {
    let cli = Cli::parse();
    if let Err(why) = cli.options.validate() {
        Cli::command().error(ErrorKind::ValueValidation, why).exit();
    }
    match run(&cli) {
        Ok(status) => status.code().unwrap_or(128 + status.signal().unwrap_or(0)) as u8,
        Err(error) => {
            eprintln!("error: the software NIC failed: {error:#}");
            SETUP_FAILED
        }
    }
    .into()
}

fn run(cli: &Cli) -> Result<ExitStatus> {
    note_signals();
    // The driver pins the rings, which it cannot do for the pages of a file on disk.
    let folder = tempfile::TempDir::with_prefix_in("symheap-nic.", "/dev/shm")?;
    let (rings, listener) = MeetingPlace::create(folder.path(), &cli.options)?;
    let mut card = Card::open(&rings)?;
    let mut launcher = Command::new(&cli.command[0]);
    launcher.args(&cli.command[1..]).env(MeetingPlace::VARIABLE, folder.path());
    let mut job = launcher.spawn().with_context(|| format!("cannot run {:?}", cli.command[0]))?;
    let status = serve(&mut card, &listener, &mut job).inspect_err(|_| {
        terminate(&job);
        let _ = job.wait();
    })?;
    cli.counts.as_ref().map_or(Ok(()), |file| write_counts(&rings, file)).map(|()| status)
}

/// The card outlives a job that is being ended: without it, NVSHMEM's kernels would spin for ever.
fn serve(card: &mut Card, listener: &UnixListener, job: &mut Child) -> Result<ExitStatus> {
    loop {
        while let Ok((plugin, _)) = listener.accept() {
            MeetingPlace::accept(plugin, |chunk, memory| card.map(chunk, memory))?;
        }
        card.serve()?;
        if let Some(status) = job.try_wait()? {
            return Ok(status);
        }
        if IS_SIGNALLED.swap(false, Relaxed) {
            terminate(job);
        }
    }
}

fn note_signals() {
    extern "C" fn note(_signal: libc::c_int) {
        IS_SIGNALLED.store(true, Relaxed);
    }
    for signal in [libc::SIGINT, libc::SIGTERM, libc::SIGHUP] {
        // SAFETY: the handler only stores to an atomic.
        unsafe { libc::signal(signal, note as *const () as libc::sighandler_t) };
    }
}

fn terminate(job: &Child) {
    // SAFETY: the child has not been reaped, so the id is still its own.
    unsafe { libc::kill(job.id() as i32, libc::SIGTERM) };
}

fn write_counts(rings: &Rings, file: &Path) -> Result<()> {
    let mut by_rank: Vec<_> = rings.iter().collect();
    by_rank.sort_by_key(|ring| ring.rank.load(Relaxed));
    let counts: Vec<&Counts> = by_rank.iter().map(|ring| &ring.counts).collect();
    fs::write(file, serde_json::to_vec_pretty(&counts)?)
        .with_context(|| format!("cannot write {}", file.display()))
}
