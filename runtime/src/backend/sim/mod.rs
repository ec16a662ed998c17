//! The simulator: runs the kernels' own source on the CPU, lane by lane.

mod abi;
mod block;
mod device;
mod heap;
#[cfg_attr(not(feature = "testing"), expect(dead_code))]
mod hostile;
mod lane;
mod machine;
mod memory;
mod model;
mod network;
mod queue;
mod scheduler;
mod switch;
mod traffic;

pub(crate) use device::Simulator;
#[cfg(feature = "testing")]
pub(crate) use hostile::Rendezvous;
pub(crate) use model::POISON;
pub use model::SimulatedDevice;
#[cfg(feature = "testing")]
pub use traffic::{Link, Traffic};
