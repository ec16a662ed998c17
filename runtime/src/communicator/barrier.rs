//! The barrier of all members.

use symheap_kernels::Collective;

use super::{
    Communicator, Conduct,
    call_log::Label,
    launch::{Launch, Spec},
};
use crate::{Operation, Result, Stream, plan::fingerprint};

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
        let _open = self.admit(stream)?;
        let is_flat = mode == BarrierMode::Flat && self.planner.domains > 1;
        let collective = if is_flat { Collective::FlatBarrier } else { Collective::Barrier };
        let plan = self.planner.plan_batch(collective, std::iter::empty())?;
        let launch = Launch {
            function: self.function(Spec::Collective(collective))?,
            grid: plan.grid,
            label: Label::of_batch(Operation::Barrier, None, &plan),
            fingerprint: fingerprint([Operation::Barrier as u64, is_flat.into()]),
            bytes: 0,
            operands: [(self.workspace.as_slice(), false); 2],
            tail: &[],
            conduct: Conduct { pdl: true, ..Conduct::default() },
        };
        let _turn = self.recorder.order.take_turn(stream, 1)?;
        // SAFETY: it touches only flags.
        unsafe { self.queue(&launch, stream) }
    }
}
