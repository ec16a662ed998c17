//! Typed failures, and their documented statuses and exit codes.

use serde::Serialize;
use serde_json::{Map, Value};
use symheap::{Error, VerdictKind};

pub const USAGE_EXIT_CODE: u8 = 2;
/// `stress report` found a row that is slower than in the baseline.
pub const REGRESSION_EXIT_CODE: u8 = 7;

pub type Outcome<T = ()> = Result<T, Failure>;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Status {
    Pass,
    WrongResult,
    Hang,
    CallMismatch,
    Unsupported,
    SetupFailed,
    Interrupted,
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
    #[error("{}", .0.message)]
    WrongResult(Box<Verdict>),
    #[error(transparent)]
    Runtime(#[from] Error),
}

impl Failure {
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
            Self::Runtime(Error::Timeout(_) | Error::RanksMissing { .. }) => Some(Status::Hang),
            Self::Runtime(Error::Mismatch(_)) => Some(Status::CallMismatch),
            Self::Runtime(Error::Unsupported(_)) => Some(Status::Unsupported),
            Self::Runtime(Error::Aborted) => Some(Status::Interrupted),
            Self::Runtime(_) => Some(Status::SetupFailed),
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
            Self::WrongResult(found) => verdict = *found,
            Self::Runtime(Error::Verdict(found)) => {
                (verdict.kind, verdict.call) = (found.kind.name(), found.call);
                (verdict.evidence, verdict.culprits) = (evidence(&found.evidence), found.culprits);
            }
            Self::Runtime(Error::Timeout(wait)) => {
                (verdict.call, verdict.evidence) = (wait.call, evidence(&wait))
            }
            Self::Runtime(Error::RanksMissing { ranks, .. }) => verdict.culprits = ranks,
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
