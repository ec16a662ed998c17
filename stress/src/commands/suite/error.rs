//! Why a suite ends early. A job that fails is no such reason: the suite goes on.

use std::{fmt::Display, io, path::Path};

use crate::support::failure::{Failure, Status, USAGE_EXIT_CODE};

/// A suite ran to its end, and some job failed.
pub const JOB_FAILED_EXIT_CODE: u8 = 1;

pub type Result<T = (), E = SuiteError> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum SuiteError {
    #[error("{0}")]
    Usage(String),
    #[error("{0}")]
    Setup(String),
    #[error("interrupted; the reports so far are kept")]
    Interrupted,
}

impl SuiteError {
    pub fn exit_code(&self) -> u8 {
        match self {
            Self::Usage(_) => USAGE_EXIT_CODE,
            Self::Setup(_) => Status::SetupFailed.exit_code(),
            Self::Interrupted => Status::Interrupted.exit_code(),
        }
    }
}

impl From<Failure> for SuiteError {
    fn from(failure: Failure) -> Self {
        Self::Setup(failure.to_string())
    }
}

/// For `map_err`: "cannot create out: Permission denied".
pub fn cannot(verb: impl Display, path: &Path) -> impl FnOnce(io::Error) -> SuiteError {
    move |cause| SuiteError::Setup(format!("cannot {verb} {}: {cause}", path.display()))
}
