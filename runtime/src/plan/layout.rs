//! The layout of a communicator's workspace. kernels/cuda/prims/call.cuh says why each area has
//! two copies.

use std::ops::Range;

use symheap_kernels::abi::{Area, EMPTY_INBOX_BYTE, MAX_BLOCKS, Phase};

/// Areas start on their own cache lines.
const ALIGNMENT: u64 = 256;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Layout {
    /// One 64-bit flag for each phase, block and sender.
    pub flags: Area,
    /// Copies of ordinary operands.
    pub staging: Area,
    /// Messages that show their own arrival. Nothing else may use it: it must stay empty.
    pub inbox: Area,
}

impl Layout {
    /// The least scratch space that gives every protocol room for one block of 72 ranks.
    pub const MIN_SCRATCH_BYTES: usize = 256 << 10;

    pub fn new(ranks: usize, scratch_bytes: usize) -> Self {
        let flag_bytes = Phase::ALL.len() * MAX_BLOCKS as usize * ranks * size_of::<u64>();
        let flags = Area { offset: 0, stride: flag_bytes as u64 };
        let stride = scratch_bytes as u64 / 4 / ALIGNMENT * ALIGNMENT;
        let staging = Area { offset: end(flags), stride };
        Self { flags, staging, inbox: Area { offset: end(staging), stride } }
    }

    pub fn bytes(&self) -> usize {
        end(self.inbox) as usize
    }

    /// The byte ranges that must be filled before the first call, and with what.
    pub fn initial_contents(&self) -> [(Range<usize>, u8); 2] {
        let both_copies = |area: Area| area.offset as usize..end(area) as usize;
        [(both_copies(self.flags), 0), (both_copies(self.inbox), EMPTY_INBOX_BYTE)]
    }
}

fn end(area: Area) -> u64 {
    area.offset + 2 * area.stride
}
