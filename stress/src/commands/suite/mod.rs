//! `stress suite`: runs many jobs of `stress` unattended, and judges each by its JSON report.

mod error;
mod folder;
mod nightly;
mod process;
mod qualify;
mod scale_out;

use clap::Subcommand;

use crate::support::{console::Console, named_files::NamedFiles, signals};

#[derive(Debug, Subcommand)]
pub enum Suite {
    /// Probe the parts, check and time every method, test the hang detector, and leave JSON, JUnit and HTML
    #[command(after_help = nightly::EXIT_CODES)]
    Nightly(nightly::NightlyArgs),
    /// Check the paths that only a cluster can run: NVLink, hardware multicast and the network
    #[command(after_help = qualify::NOTES)]
    Qualify(qualify::QualifyArgs),
    /// Check and time on each number of nodes, under Slurm or mpirun, and plot the results
    #[command(alias = "scale_out", after_help = scale_out::NOTES)]
    ScaleOut(scale_out::ScaleOutArgs),
}

impl Suite {
    pub fn files(&self) -> NamedFiles {
        match self {
            Self::Nightly(args) => args.files(),
            Self::Qualify(_) | Self::ScaleOut(_) => NamedFiles::default(),
        }
    }
}

/// Returns the exit code.
pub fn run(suite: &Suite) -> u8 {
    // The job in progress must end before the suite does.
    signals::note_when_signalled();
    let outcome = match suite {
        Suite::Nightly(args) => nightly::run(args),
        Suite::Qualify(args) => qualify::run(args),
        Suite::ScaleOut(args) => scale_out::run(args),
    };
    outcome.unwrap_or_else(|error| {
        Console::new(true).error(&error);
        error.exit_code()
    })
}
