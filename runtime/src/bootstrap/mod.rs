//! How ranks find each other: host-side messages, used for set-up and teardown.

mod exchange;
pub(crate) mod hosts;
mod lobby;
#[cfg(feature = "mpi")]
mod mpi;
mod sockets;
pub(crate) mod tcp;
mod threads;

pub(crate) use exchange::{Exchange, StepWait, WaitWatcher};
pub use sockets::SocketBootstrap;
pub use threads::ThreadBootstrap;

#[cfg(feature = "mpi")]
pub use self::mpi::MpiBootstrap;
use crate::types::Result;

/// Ordered messages between the ranks of a job.
///
/// No method may wait for another rank: the runtime polls, so that it can keep its own deadlines and
/// say who is missing. Messages between two ranks on one channel arrive in the order sent.
pub trait Bootstrap: Send + Sync {
    /// This rank's number, from 0.
    fn rank(&self) -> usize;

    /// The number of ranks.
    fn world_size(&self) -> usize;

    /// Starts sending `message` to another rank. `channel` is below 32,768.
    fn send(&self, to: usize, channel: u16, message: &[u8]) -> Result<()>;

    /// The next message from another rank on `channel`, if it has arrived.
    fn try_receive(&self, from: usize, channel: u16) -> Result<Option<Vec<u8>>>;

    /// Pushes earlier sends along. True once they will arrive without further calls on this rank.
    fn try_flush(&self) -> Result<bool> {
        Ok(true)
    }
}
