//! The public calls. Each checks its arguments, has the planner make steps of them, and hands those
//! to `submit.rs`.

mod all_gather;
mod all_reduce;
mod all_to_all;
mod arguments;
mod barrier;
mod builder;
mod call_log;
mod communicator;
mod device_state;
mod health;
mod operands;
mod options;
mod pair;
#[cfg(feature = "testing")]
mod planted;
mod prepare;
mod rails;
mod recorder;
mod reduce_scatter;
mod rooted;
mod self_test;
mod session;
mod submit;
mod timeouts;
mod transfer;
mod tuned;
mod workspace;

pub use all_reduce::{AllReduce, Epilogue, Experts, Scale};
pub use all_to_all::Counts;
pub use barrier::BarrierMode;
pub use builder::CommunicatorBuilder;
pub use communicator::Communicator;
pub use options::{DelayPoint, Tamper};
pub use session::{Gathered, Pending, Session, SessionBuffer};
pub use timeouts::TimeoutGuard;
pub use transfer::Transfer;
pub use tuned::RuleSource;
