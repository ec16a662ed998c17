//! The all-gather.

use bytemuck::Pod;

use super::{Communicator, pair::Pair};
use crate::{memory::DeviceSlice, plan::Gather, stream::Stream, types::Result};

impl Communicator {
    /// Queues a gather of every member's `input` into `output`, in rank order and bit for bit.
    ///
    /// `input` may be this rank's slice of `output`. A symmetric `output` must be the same range on
    /// all ranks, and takes no copy.
    pub fn all_gather<'a, T: Pod>(
        &self,
        input: impl Into<DeviceSlice<'a, T>>,
        output: impl Into<DeviceSlice<'a, T>>,
        stream: &Stream,
    ) -> Result<()> {
        let pair = Pair { own: input.into().as_bytes(), all: output.into().as_bytes() };
        self.check_pair(pair, ["output", "input"])?;
        self.gather(Gather::Plain, &[pair], stream)
    }

    /// The pairs must have been checked.
    pub(super) fn gather(&self, gather: Gather, pairs: &[Pair<'_>], stream: &Stream) -> Result<()> {
        let (operands, tensors) = self.describe_pairs(pairs);
        self.plan_and_submit("all_gather", &operands, stream, |planner| {
            planner.all_gather_steps(gather, &tensors, self.group.rank())
        })
    }
}
