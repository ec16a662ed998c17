//! The layout of a communicator's workspace. kernels/cuda/prims/call.cuh says why each area has
//! two copies.

use symheap_kernels::abi::{Area, MAX_BLOCKS, Phase};

/// Areas start on their own cache lines.
const ALIGNMENT: u64 = 256;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Layout {
    /// One 64-bit flag for each phase, block and sender.
    pub flags: Area,
    /// Copies of ordinary operands.
    pub staging: Area,
}

impl Layout {
    /// The least scratch space that gives every protocol room for one block of 72 ranks.
    pub const MIN_SCRATCH_BYTES: usize = 256 << 10;

    pub fn new(ranks: usize, scratch_bytes: usize) -> Self {
        let flag_bytes = Phase::ALL.len() * MAX_BLOCKS as usize * ranks * size_of::<u64>();
        let flags = Area { offset: 0, stride: flag_bytes as u64 };
        let stride = scratch_bytes as u64 / 2 / ALIGNMENT * ALIGNMENT;
        Self { flags, staging: Area { offset: end(flags), stride } }
    }

    pub fn bytes(&self) -> usize {
        end(self.staging) as usize
    }
}

pub(crate) fn end(area: Area) -> u64 {
    area.offset + 2 * area.stride
}
