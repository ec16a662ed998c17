//! What a running job is doing, for another process of the same user on one of its hosts.
//!
//! Each watchdog listens on a local socket. Whoever connects is sent one [`JobStatus`], for which
//! that watchdog asks all others. Nothing is ever read from the socket, so it can change nothing.

mod describe;
mod inquiry;
mod socket;

pub(super) use inquiry::Inquiries;
use serde::{Deserialize, Serialize};
pub use socket::LocalJob;

/// What every rank of a job was doing when it was asked, from [`LocalJob::status`]. The ranks
/// answer within milliseconds of each other, so a healthy job may be seen at different calls.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct JobStatus {
    /// In order.
    pub ranks: Vec<RankStatus>,
}

/// What one rank is doing.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct RankStatus {
    /// Its number in the job.
    pub rank: usize,
    /// Its host's name.
    pub host: String,
    /// Whether it works or waits.
    pub state: RankState,
    /// The number of the call that it is in, on that call's communicator. If it is in none, that of
    /// the latest one that it has started.
    pub call: Option<u64>,
    /// The ranks that it waits for, ascending.
    pub waits_for: Vec<usize>,
    /// For how many seconds it has stood there, if it waits.
    pub waited_s: Option<f64>,
    /// The rest in words, as "all_reduce, in the entry phase".
    pub activity: String,
}

/// Whether a rank works or waits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum RankState {
    /// It has no call queued. The program may be doing anything else.
    Idle,
    /// It has calls queued or running, or compiles a kernel.
    Running,
    /// A kernel or a host thread waits for other ranks.
    Waiting,
    /// Its process is stopped, cut off or gone.
    Unresponsive,
}

impl RankState {
    /// The name used in JSON.
    pub fn name(self) -> &'static str {
        ["idle", "running", "waiting", "unresponsive"][self as usize]
    }
}
