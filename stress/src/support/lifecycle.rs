//! The life of one rank: join the job, run the command, report once, and leave.

use std::{fs, thread, time::Duration};

use clap::Args;
use symheap::Error;

use super::{
    console::Console,
    context::Context,
    failure::{Failure, Outcome, Status, USAGE_EXIT_CODE},
    flags::{Common, Flags},
    job::Job,
    launcher::{Launch, is_first_rank},
    signals::exit_when_signalled,
};

const SETTLING_TIME: Duration = Duration::from_secs(10);
/// Launchers end a job when one process fails, which must not be before another has said why.
const REFUSAL_GRACE: Duration = Duration::from_secs(2);

/// Runs the command called `name` as one rank of the job, and returns the exit code.
pub fn on_every_rank<A: Args>(
    name: &'static str,
    Flags { own, common }: &Flags<A>,
    command: fn(&A, &mut Context) -> Outcome,
) -> u8 {
    // Should MPI's start-up fail, an earlier run's "pass" must not stand for this one.
    if is_first_rank() {
        remove_reports(common);
    }
    with_job(|job| {
        if let Some(launch) = job.broken_launch() {
            return refuse(job, launch, common);
        }
        let mut context = Context::new(job, name, common);
        let outcome = context.write_report().and_then(|()| command(own, &mut context));
        match outcome.and_then(|()| context.pass()) {
            Ok(()) => {
                job.leave();
                0
            }
            Err(failure) => fail(job, context, failure),
        }
    })
}

/// Runs `task` once however many ranks were started. Rank 0 returns its exit code, and the others
/// `code_elsewhere`.
pub fn on_first_rank(code_elsewhere: u8, task: impl FnOnce() -> u8) -> u8 {
    with_job(|job| {
        let code = if job.rank() == 0 { task() } else { code_elsewhere };
        job.leave();
        code
    })
}

fn with_job(body: impl FnOnce(&Job) -> u8) -> u8 {
    match Job::join() {
        Ok(job) => body(&job),
        Err(error) => {
            Console::new(is_first_rank()).error(&error);
            Status::SetupFailed.exit_code()
        }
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

/// The lowest rank that has failed reports. Unless all have, the job is then ended by force.
fn fail(job: &Job, mut context: Context, failure: Failure) -> u8 {
    let code = failure.exit_code();
    if let Failure::Runtime(Error::Verdict(_)) = failure {
        // The watchdog has reported, and ends the job once all streams have drained.
        thread::sleep(SETTLING_TIME);
        job.abort(code, true);
    }
    let present = job.roll_call();
    let reports = present.first() == Some(&job.rank());
    if reports {
        context.reporter.remember(&context.report);
        context.reporter.fail(failure);
    }
    context.reporter.fall_silent();
    if present.len() < job.size() {
        // Dropping the runtime says goodbye, so that the others do not report this rank as dead.
        drop(context);
        job.abort(code, reports);
    }
    let _ = context.stop_runtime();
    job.leave();
    code
}
