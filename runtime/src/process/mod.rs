//! What can happen to the process under a job: it shares cores, is suspended, forks, or is interrupted.

mod backoff;
mod clock;
mod fork;
mod interrupt;

pub(crate) use backoff::Backoff;
pub use clock::Moment;
pub(crate) use fork::{Process, Uninherited};
pub(crate) use interrupt::Interrupt;
