//! The life of one rank: parse, run the command, report once, leave with the right exit code.

use std::{
    fs,
    io::{self, Write},
    sync::atomic::{AtomicU8, Ordering},
    thread,
    time::Duration,
};

use symheap::Error;

use crate::{
    apply, barrier, bench, check,
    cli::{Cli, Command, Common},
    console::Console,
    failure::{Failure, Outcome, Status, USAGE_EXIT_CODE},
    gather, info,
    job::{self, Job},
    launcher::Launch,
    session::Session,
    summary, sweep, tune,
};

const SETTLING_TIME: Duration = Duration::from_secs(10);
/// Launchers end a job when one process fails, which must not be before another has said why.
const REFUSAL_GRACE: Duration = Duration::from_secs(2);

pub fn run() -> u8 {
    exit_when_signalled(Status::Interrupted.exit_code());
    let cli = Cli::from_words(std::env::args_os());
    // Shells run this as they start, so it must not wait for MPI.
    if let Ok(Cli { command: Command::Completions { shell }, .. }) = cli {
        let _ = io::stdout().write_all(&Cli::completions(shell));
        return 0;
    }
    // Should MPI's start-up fail, an earlier run's "pass" must not stand for this one.
    if let Ok(Cli { command, common }) = &cli
        && !matches!(command, Command::Report(_))
        && job::is_first_rank()
    {
        remove_reports(common);
    }
    let job = match Job::join() {
        Ok(job) => job,
        Err(error) => {
            Console::new(job::is_first_rank()).error(&error);
            return Status::SetupFailed.exit_code();
        }
    };
    let cli = match cli {
        Ok(cli) => cli,
        Err(message) => {
            if job.rank() == 0 {
                let _ = message.print();
            }
            job.leave();
            return if message.use_stderr() { USAGE_EXIT_CODE } else { 0 };
        }
    };
    if let Command::Report(args) = &cli.command {
        let console = Console::new(true);
        let outcome = if job.rank() == 0 { summary::run(args, console) } else { Ok(0) };
        job.leave();
        return outcome
            .inspect_err(|failure| console.error(failure))
            .unwrap_or_else(|f| f.exit_code());
    }
    if let Some(launch) = job.broken_launch() {
        return refuse(&job, launch, &cli.common);
    }
    let mut session = Session::new(&job, &cli);
    let outcome = session.write_report().and_then(|()| dispatch(&cli.command, &mut session));
    match outcome.and_then(|()| session.pass()) {
        Ok(()) => {
            job.leave();
            0
        }
        Err(failure) => fail(&job, session, failure),
    }
}

fn remove_reports(common: &Common) {
    let reports = common.json.iter().chain(&common.junit);
    reports
        .filter(|path| path.symlink_metadata().is_ok_and(|file| file.is_file()))
        .for_each(|path| drop(fs::remove_file(path)));
}

/// Each process would test only itself, and pass. They cannot agree on a report, so none is left.
fn refuse(job: &Job, launch: &Launch, common: &Common) -> u8 {
    exit_when_signalled(USAGE_EXIT_CODE);
    remove_reports(common);
    Console::new(launch.speaks_for_all()).error(launch.complaint());
    thread::sleep(REFUSAL_GRACE);
    job.leave();
    USAGE_EXIT_CODE
}

fn dispatch(command: &Command, session: &mut Session) -> Outcome {
    match command {
        Command::Check(args) => check::run(args, session),
        Command::Bench(args) => bench::run(args, session),
        Command::Sweep(args) => sweep::run(args, session),
        Command::AllGather(args) => gather::run(args, session),
        Command::Barrier(args) => barrier::run(args, session),
        Command::Apply(args) => apply::run(args, session),
        Command::Tune(args) => tune::run(args, session),
        Command::Report(_) | Command::Completions { .. } => {
            unreachable!("it runs without a session")
        }
        Command::Info => info::run(session),
    }
}

/// The lowest rank that has failed reports. Unless all have, the job is then ended by force.
fn fail(job: &Job, mut session: Session, failure: Failure) -> u8 {
    let code = failure.exit_code();
    if let Failure::Runtime(Error::Verdict(_)) = failure {
        // The watchdog has reported, and ends the job once all streams have drained.
        thread::sleep(SETTLING_TIME);
        job.abort(code, true);
    }
    let present = job.roll_call();
    let reports = present.first() == Some(&job.rank());
    if reports {
        session.publisher.remember(&session.report);
        session.publisher.fail(failure);
    }
    session.publisher.fall_silent();
    if present.len() < job.size() {
        // Dropping the runtime says goodbye, so that the others do not report this rank as dead.
        drop(session);
        job.abort(code, reports);
    }
    let _ = session.stop_runtime();
    job.leave();
    code
}

/// What is on disk is always fit to be left, so only the exit code remains to be set.
fn exit_when_signalled(code: u8) {
    static CODE: AtomicU8 = AtomicU8::new(0);
    extern "C" fn exit(_signal: libc::c_int) {
        // SAFETY: `_exit` may be called from a signal handler.
        unsafe { libc::_exit(CODE.load(Ordering::Relaxed).into()) }
    }
    CODE.store(code, Ordering::Relaxed);
    for signal in [libc::SIGINT, libc::SIGTERM] {
        // SAFETY: the handler does nothing but exit.
        unsafe { libc::signal(signal, exit as *const () as libc::sighandler_t) };
    }
}
