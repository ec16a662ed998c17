//! Typed failures, and their documented statuses and exit codes.

use std::{
    io::{self, ErrorKind},
    path::Path,
};

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};
use symheap::{Error, VerdictKind};

pub const USAGE_EXIT_CODE: u8 = 2;
/// `stress report` found a row that is slower than in the baseline.
pub const REGRESSION_EXIT_CODE: u8 = 7;

pub type Outcome<T = ()> = Result<T, Failure>;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Status {
    Pass,
    WrongResult,
    Hang,
    CallMismatch,
    Unsupported,
    SetupFailed,
    Interrupted,
    /// A part is suspect, but no result was wrong.
    Degraded,
}

impl Status {
    pub fn exit_code(self) -> u8 {
        match self {
            Self::Pass => 0,
            Self::WrongResult => 1,
            Self::Hang => 3,
            Self::CallMismatch => 4,
            Self::Unsupported => 5,
            Self::SetupFailed => 6,
            Self::Interrupted => 8,
            Self::Degraded => 9,
        }
    }
}

/// Who is at fault, and why we think so.
#[derive(Clone, Debug, Serialize)]
pub struct Verdict {
    pub kind: &'static str,
    pub culprits: Vec<usize>,
    pub call: Option<u64>,
    pub message: String,
    pub evidence: Map<String, Value>,
}

#[derive(Debug, thiserror::Error)]
pub enum Failure {
    /// Bad flags or a bad input file.
    #[error("{0}")]
    Usage(String),
    /// The system failed to read or write a file, as when the disk is full.
    #[error("{0}")]
    Io(String),
    #[error("{}", .0.message)]
    WrongResult(Box<Verdict>),
    /// One that no watchdog has seen.
    #[error("{}", .0.message)]
    Hang(Box<Verdict>),
    /// `--inject close`: the rank leaves its command as if it had finished.
    #[error("this rank returned early, as it was told to")]
    PlantedReturn,
    #[error(transparent)]
    Runtime(#[from] Error),
}

impl Failure {
    /// For `map_err`: "cannot write out: Permission denied". A path that cannot work is bad usage.
    pub fn cannot(verb: &str, path: &Path) -> impl FnOnce(io::Error) -> Self {
        move |cause| {
            let message = format!("cannot {verb} {}: {cause}", path.display());
            match cause.kind() {
                ErrorKind::NotFound
                | ErrorKind::NotADirectory
                | ErrorKind::IsADirectory
                | ErrorKind::InvalidFilename
                | ErrorKind::InvalidInput
                | ErrorKind::PermissionDenied
                | ErrorKind::ReadOnlyFilesystem => Self::Usage(message),
                _ if cause.raw_os_error() == Some(libc::ELOOP) => Self::Usage(message),
                _ => Self::Io(message),
            }
        }
    }

    pub fn wrong_output(
        culprits: Vec<usize>,
        call: u64,
        message: String,
        evidence: Map<String, Value>,
    ) -> Self {
        Self::WrongResult(Box::new(Verdict {
            kind: "wrong_output",
            culprits,
            call: Some(call),
            message,
            evidence,
        }))
    }

    /// None for bad usage.
    pub fn status(&self) -> Option<Status> {
        match self {
            Self::Usage(_) | Self::Runtime(Error::InvalidArgument { .. }) => None,
            Self::WrongResult(_) => Some(Status::WrongResult),
            Self::Runtime(Error::Verdict(verdict)) => Some(match verdict.kind {
                VerdictKind::Died => Status::Interrupted,
                VerdictKind::ArgumentsDiffer => Status::CallMismatch,
                _ => Status::Hang,
            }),
            Self::Hang(_) | Self::Runtime(Error::Timeout(_) | Error::RanksMissing { .. }) => {
                Some(Status::Hang)
            }
            Self::Runtime(Error::Mismatch(_)) => Some(Status::CallMismatch),
            Self::Runtime(Error::Unsupported(_)) => Some(Status::Unsupported),
            Self::PlantedReturn | Self::Runtime(Error::Aborted) => Some(Status::Interrupted),
            Self::Io(_) | Self::Runtime(_) => Some(Status::SetupFailed),
        }
    }

    pub fn exit_code(&self) -> u8 {
        self.status().map_or(USAGE_EXIT_CODE, Status::exit_code)
    }

    pub fn into_verdict(self) -> Verdict {
        let mut verdict = Verdict {
            kind: "unknown",
            culprits: Vec::new(),
            call: None,
            message: self.to_string(),
            evidence: Map::new(),
        };
        match self {
            Self::WrongResult(found) | Self::Hang(found) => verdict = *found,
            Self::Runtime(Error::Verdict(found)) => {
                (verdict.kind, verdict.call) = (found.kind.name(), found.call);
                (verdict.evidence, verdict.culprits) = (evidence(&found.evidence), found.culprits);
            }
            Self::Runtime(Error::Timeout(wait)) => {
                (verdict.call, verdict.evidence) = (wait.call, evidence(&wait))
            }
            Self::Runtime(Error::RanksMissing { ranks, step, waited }) => {
                (verdict.kind, verdict.culprits) = (VerdictKind::NotIssued.name(), ranks);
                verdict.evidence =
                    evidence(&json!({ "phase": step, "waited_s": waited.as_secs_f64() }));
            }
            Self::Runtime(Error::Setup { rank, .. }) => verdict.culprits = vec![rank],
            Self::Runtime(Error::Mismatch(_)) => verdict.kind = "arguments_differ",
            _ => {}
        }
        verdict
    }
}

/// The fields of a struct, as a verdict's evidence.
pub fn evidence(facts: &impl Serialize) -> Map<String, Value> {
    match serde_json::to_value(facts) {
        Ok(Value::Object(fields)) => fields,
        _ => Map::new(),
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn ranks_that_miss_a_step_have_not_issued_it() {
        let (step, waited) = ("start".into(), Duration::from_secs(120));
        let found =
            Failure::from(Error::RanksMissing { ranks: vec![2], step, waited }).into_verdict();
        assert_eq!((found.kind, found.culprits), ("not_issued", vec![2]));
        assert_eq!(found.evidence["phase"], "start");
    }
}
