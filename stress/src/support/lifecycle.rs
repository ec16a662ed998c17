//! The life of one rank: join the job, run the command, report once, and leave.

use std::time::Duration;

use clap::Args;
use symheap::Error;

use super::{
    clock,
    console::Console,
    context::Context,
    failure::{Failure, Outcome, Status, USAGE_EXIT_CODE},
    flags::Flags,
    job::Job,
    launcher::{Launch, is_first_rank},
    report::Report,
    report_files::ReportFiles,
    reporter::Reporter,
    signals::exit_when_signalled,
};

const SETTLING_TIME: Duration = Duration::from_secs(10);
/// Launchers end a job when one process fails, which must not be before another has said why.
const REFUSAL_GRACE: Duration = Duration::from_secs(2);
/// How long the others wait for a task that only rank 0 runs.
const TASK_TIME: Duration = Duration::from_secs(120);

/// Runs the command called `name` as one rank of the job, and returns the exit code.
pub fn on_every_rank<A: Args>(
    name: &'static str,
    Flags { own, common }: &Flags<A>,
    command: impl FnOnce(&A, &mut Context) -> Outcome,
) -> u8 {
    let files = ReportFiles::clear(common);
    let report_unjoined = |failure| {
        let size = Launch::own().and_then(|launch| launch.size).unwrap_or(0);
        let report = Report::new(name, common.backend(), size, common.seed);
        Reporter::new(0, files.for_a_latecomer(), &report).fail(failure)
    };
    with_job(common.timeout, report_unjoined, |job| {
        if let Some(launch) = job.broken_launch() {
            return refuse(job, launch);
        }
        let mut context = Context::new(job, name, common, files.clone());
        let outcome = context.write_report().and_then(|()| match command(own, &mut context) {
            Ok(()) | Err(Failure::PlantedReturn) => context.leave(),
            failure => failure,
        });
        match outcome {
            Ok(()) => context.pass(),
            Err(failure) => fail(job, context, failure),
        }
    })
}

/// Runs `task` once however many ranks were started. Rank 0 returns its exit code, and the others
/// `code_elsewhere`.
pub fn on_first_rank(code_elsewhere: u8, task: impl FnOnce() -> u8) -> u8 {
    with_job(TASK_TIME, complain, |job| {
        let code = if job.rank() == 0 { task() } else { code_elsewhere };
        job.leave(complain);
        code
    })
}

fn with_job(
    timeout: Duration,
    report_overdue: impl Fn(Failure) -> u8 + Sync,
    body: impl FnOnce(&Job) -> u8,
) -> u8 {
    match Job::join(timeout, report_overdue) {
        Ok(job) => body(&job),
        Err(error) => {
            Console::new(is_first_rank()).error(&error);
            Status::SetupFailed.exit_code()
        }
    }
}

/// For a failure that has no report to go into. Returns the exit code.
fn complain(failure: Failure) -> u8 {
    Console::new(true).error(&failure);
    failure.exit_code()
}

/// Each process would test only itself, and pass. They cannot agree on a report, so none is written.
fn refuse(job: &Job, launch: &Launch) -> u8 {
    exit_when_signalled(USAGE_EXIT_CODE);
    Console::new(launch.speaks_for_all()).error(launch.complaint());
    clock::sleep(REFUSAL_GRACE);
    job.leave(complain);
    USAGE_EXIT_CODE
}

/// The lowest rank that has failed reports. Unless all have, the job is then ended by force.
fn fail(job: &Job, mut context: Context, failure: Failure) -> u8 {
    if let Failure::Runtime(Error::Verdict(_)) = failure {
        // The watchdog has reported, and ends the job once all streams have drained.
        clock::sleep(SETTLING_TIME);
        job.abort(context.reporter.fall_silent(failure), true);
    }
    let present = job.roll_call();
    let reports = present.first() == Some(&job.rank());
    context.reporter.remember(&context.report);
    let code = match reports {
        true => context.reporter.fail(failure),
        false => context.reporter.fall_silent(failure),
    };
    if present.len() < job.size() {
        // Dropping the runtime says goodbye, so that the others do not report this rank as dead.
        drop(context);
        job.abort(code, reports);
    }
    if context.leave().is_err() {
        job.abort(code, reports);
    }
    code
}
