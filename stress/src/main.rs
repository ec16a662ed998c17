//! `stress` checks and times symheap's collectives, and says which rank is at fault when one hangs.
//!
//! Each layer imports only those before it: `support`, `oracle`, `libraries`, `timing`, `commands`,
//! `cli`.

mod cli;
mod commands;
mod libraries;
mod oracle;
mod support;
mod timing;

use std::{
    env,
    io::{self, ErrorKind, Write},
    process::ExitCode,
};

use clap::Args;
use cli::{Command, CompletionsArgs};
use commands::{
    all_gather, apply, barrier, bench, check, diagnose, info, report, status, suite, sweep, tune,
};
use support::{
    console::Console,
    context::Context,
    failure::{Outcome, Status, USAGE_EXIT_CODE},
    flags::Flags,
    lifecycle::{on_every_rank, on_first_rank},
    signals,
};

fn main() -> ExitCode {
    signals::exit_when_signalled(Status::Interrupted.exit_code());
    ExitCode::from(match Command::from_words(env::args_os()) {
        Ok(command) => dispatch(&command),
        Err(message) => print_usage(&message),
    })
}

/// Returns the exit code.
fn dispatch(command: &Command) -> u8 {
    match command {
        Command::Check(flags) => run_job("check", flags, check::run),
        Command::Bench(flags) => run_job("bench", flags, bench::run),
        Command::Sweep(flags) => run_job("sweep", flags, sweep::run),
        Command::AllGather(flags) => run_job("all-gather", flags, all_gather::run),
        Command::Barrier(flags) => run_job("barrier", flags, barrier::run),
        Command::Apply(flags) => run_job("apply", flags, apply::run),
        Command::Tune(flags) => run_job("tune", flags, tune::run),
        Command::Info(flags) => run_job("info", flags, info::run),
        Command::Diagnose(flags) => on_every_rank("diagnose", flags, diagnose::run),
        Command::Report(flags) => on_first_rank(0, || report::run(&flags.own, &flags.common)),
        Command::Status(flags) => status::run(&flags.own, &flags.common),
        Command::Suite(which) => suite::run(which),
        // Shells run this as they start, so it must not wait for MPI.
        Command::Completions(flags) => print_completions(flags),
    }
}

/// Runs `command`, and then the diagnosis if `--fail-on-degraded` asks for it. Returns the exit code.
fn run_job<A: Args>(
    name: &'static str,
    flags: &Flags<A>,
    command: fn(&A, &mut Context) -> Outcome,
) -> u8 {
    on_every_rank(name, flags, |own, context| {
        command(own, context)?;
        if flags.common.fail_on_degraded { diagnose::follow(context) } else { Ok(()) }
    })
}

/// Returns the exit code.
fn print_completions(Flags { own, common }: &Flags<CompletionsArgs>) -> u8 {
    let console = Console::new(true);
    console.warn_about_other_flags(common, &[], "completions only prints a script");
    match io::stdout().write_all(&Command::completions(own.shell)) {
        Err(cause) if cause.kind() != ErrorKind::BrokenPipe => {
            console.error(format_args!("cannot write the script: {cause}"));
            Status::SetupFailed.exit_code()
        }
        _ => 0,
    }
}

/// Prints a usage error, or the help or version that was asked for, and returns the exit code.
fn print_usage(message: &clap::Error) -> u8 {
    let code = if message.use_stderr() { USAGE_EXIT_CODE } else { 0 };
    on_first_rank(code, || {
        let _ = message.print();
        code
    })
}
