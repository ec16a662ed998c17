//! The barrier of all members.

use super::Communicator;
use crate::{stream::Stream, types::Result};

/// How a barrier crosses domains. Within one, both are the same.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum BarrierMode {
    /// Inside the domain, then along rails in logarithmic steps.
    #[default]
    Hybrid,
    /// Among all ranks through the network, in logarithmic steps.
    Flat,
}

impl Communicator {
    /// Queues a barrier. Later work on `stream` starts only when every member's stream has reached
    /// it, and sees all that their earlier work stored or put.
    pub fn barrier(&self, mode: BarrierMode, stream: &Stream) -> Result<()> {
        self.plan_and_submit("barrier", &[], stream, |planner| {
            Ok(vec![planner.barrier_step(mode == BarrierMode::Flat)?])
        })
    }
}
