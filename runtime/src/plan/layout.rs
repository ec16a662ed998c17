//! The layout of a communicator's workspace. kernels/cuda/prims/call.cuh says why each area has
//! two copies.

use std::ops::Range;

use symheap_kernels::abi::{
    Area, CHANNEL_BYTES, EMPTY_INBOX_BYTE, MAX_BLOCKS, MAX_RUN_PIECES, PIECE_STATISTICS_BYTES,
    Phase, RAIL_FLAGS,
};

use crate::types::MAX_HIDDEN;

/// Areas start on their own cache lines.
const ALIGNMENT: u64 = 256;
/// The pieces of rows in one round of an epilogue: 16 MiB of sums.
const MOST_PIECES: u64 = 1 << 15;
/// The lanes of one send, which are enough to fill NVLink, and those of all members together.
const MOST_LANES: u64 = 32;
const MOST_CHANNELS: u64 = 4096;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Layout {
    /// One 64-bit flag for each phase, block and sender.
    pub flags: Area,
    /// Copies of ordinary operands.
    pub staging: Area,
    /// Messages that show their own arrival. Nothing else may use it: it must stay empty.
    pub inbox: Area,
    /// These two are empty within one domain. The last is the inbox for packets.
    pub rail_flags: Area,
    pub rail_inbox: Area,
    /// What an epilogue's blocks tell each other about the rows that they share.
    pub statistics: Area,
    /// Sums on their way to an epilogue that is a second kernel, or the chunks of sends. One copy.
    pub sums: Area,
    /// What senders and receivers tell each other, for each member and lane. One copy.
    pub channels: Area,
    pub channel_lanes: u32,
}

impl Layout {
    /// The least scratch space that gives every protocol room for one block of 72 ranks.
    pub const MIN_SCRATCH_BYTES: usize = 256 << 10;

    /// The same for a group of any size, where a gather needs room for a line of each member's.
    pub fn least_scratch(members: usize) -> usize {
        Self::MIN_SCRATCH_BYTES.max(members << 11)
    }

    /// `ranks` is the size of a domain.
    pub fn new(ranks: usize, domains: usize, scratch_bytes: usize) -> Self {
        let has_rails = u64::from(domains > 1);
        let flags_for =
            |each_block: usize| (MAX_BLOCKS as usize * each_block * size_of::<u64>()) as u64;
        let share = scratch_bytes as u64 / (2 * (2 + has_rails)) / ALIGNMENT * ALIGNMENT;

        let flags = Area { offset: 0, stride: flags_for(Phase::ALL.len() * ranks) };
        let rail_flags =
            Area { offset: end(flags), stride: has_rails * flags_for(RAIL_FLAGS as usize) };
        let for_packets = has_rails * share / 2 / ALIGNMENT * ALIGNMENT;
        let inbox = Area { offset: end(rail_flags), stride: share - for_packets };
        let rail_inbox = Area { offset: end(inbox), stride: for_packets };
        // Between the two copies of the rail buffers.
        let staging = Area { offset: end(rail_inbox) + has_rails * share, stride: share };
        let pieces = (share / 256).clamp(MAX_RUN_PIECES.into(), MOST_PIECES).next_multiple_of(8);
        let statistics = Area {
            offset: end(staging) + has_rails * share,
            stride: pieces * PIECE_STATISTICS_BYTES,
        };
        let longest_row = (MAX_HIDDEN * size_of::<f32>()) as u64;
        let sums =
            Area { offset: end(statistics), stride: (share / 768 * ALIGNMENT).max(longest_row) };
        let members = (ranks * domains) as u64;
        let lanes = (MOST_CHANNELS / members).clamp(1, MOST_LANES);
        let channels =
            Area { offset: sums.offset + sums.stride, stride: members * lanes * CHANNEL_BYTES };
        Self {
            flags,
            staging,
            inbox,
            rail_flags,
            rail_inbox,
            statistics,
            sums,
            channels,
            channel_lanes: lanes as u32,
        }
    }

    /// Across domains: where a rail keeps its data, and the bytes of one copy. Each copy borders on
    /// that of the staging area, and so takes it in if the kernel stages nothing. Puts are then larger.
    pub fn rail_buffers(&self, spares_staging: bool) -> (Area, u64) {
        let Area { offset, stride: share } = self.staging;
        let bytes = if spares_staging { share } else { 2 * share };
        (Area { offset: offset - share, stride: 4 * share - bytes }, bytes)
    }

    pub fn bytes(&self) -> usize {
        (self.channels.offset + self.channels.stride) as usize
    }

    /// The byte ranges that must be filled before the first call, and with what.
    pub fn initial_contents(&self) -> [(Range<usize>, u8); 6] {
        let both_copies = |area: Area| area.offset as usize..end(area) as usize;
        [
            (both_copies(self.flags), 0),
            (both_copies(self.rail_flags), 0),
            (both_copies(self.statistics), 0),
            (self.channels.offset as usize..self.bytes(), 0),
            (both_copies(self.inbox), EMPTY_INBOX_BYTE),
            (both_copies(self.rail_inbox), EMPTY_INBOX_BYTE),
        ]
    }
}

fn end(area: Area) -> u64 {
    area.offset + 2 * area.stride
}
