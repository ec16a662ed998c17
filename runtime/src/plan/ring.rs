//! Grids for a staged two-shot, whose copies overlap its sums: all_reduce/staging_ring.cuh.

use symheap_kernels::{KernelSpec, ScratchArea, abi::VECTOR_BYTES};

use super::{
    Grid, Planner,
    grid::{LINE_VECTORS, MAX_SCRATCH_VECTORS, Room},
    rail::RailRoom,
};

/// A chunk takes NVLink several times as long as a flag does, and some fit in L2 together.
const CHUNK_VECTORS: u64 = (2 << 20) / VECTOR_BYTES as u64;
/// What a thread takes of a chunk: at least a whole batch of loads, and at most a few.
const THREAD_VECTORS: [u64; 2] = [6, 24];
/// A chunk shrinks to this percentage so that its ring fits. Below that, the workspace should grow.
const LEAST_CHUNK_PERCENT: u64 = 75;
/// Sums are copied out two chunks later, so fewer chunks would hide too little.
const FEWEST_CHUNKS: u64 = 4;

/// How a block's span is cut into chunks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Ring {
    /// One rank sums `share` vectors of each.
    InDomain {
        chunks: u32,
        share: u32,
    },
    CutByRail,
}

/// For a rail of so many `stages`. The kernel's header says why.
pub(super) fn ring_slots(stages: u32) -> u64 {
    u64::from(stages) + 6
}

impl Planner {
    /// One round takes any message if the staging area holds a ring. Otherwise the message goes in
    /// rounds, which also lets a workspace grow.
    pub(super) fn ring_grid(
        &self,
        kernel: &KernelSpec,
        rail: Option<RailRoom>,
        vectors: u64,
        blocks: Option<u32>,
    ) -> Grid {
        let (ranks, room) = (self.ranks as u64, self.room(kernel, rail, vectors, blocks));
        let [least, most] = THREAD_VECTORS.map(|each| each * room.threads);
        let share = (CHUNK_VECTORS / room.blocks).clamp(least, most).div_ceil(ranks);
        let share = share.next_multiple_of(LINE_VECTORS);

        let slots = ring_slots(rail.map_or(0, |rail| rail.stages()));
        let staging = self.area_bytes(ScratchArea::Staging) / VECTOR_BYTES as u64;
        let longest_share = (staging / room.blocks).min(MAX_SCRATCH_VECTORS) / (slots * ranks);
        let fitting = share.min(longest_share / LINE_VECTORS * LINE_VECTORS);
        let needs_ring = vectors > room.blocks * room.longest_span;
        let endless = (needs_ring && 100 * fitting >= LEAST_CHUNK_PERCENT * share)
            .then(|| self.endless(room, longest_share))
            .flatten();
        let share = if endless.is_some() { fitting } else { share };

        let grid = self.grid_in(kernel, endless.unwrap_or(room), vectors);
        let shard = u64::from(grid.shard);
        let (share, ring) = match grid.rail {
            Some(rail) => (u64::from(rail.share * rail.profile.parts), Ring::CutByRail),
            None => {
                let share = if shard > (FEWEST_CHUNKS - 1) * share { share } else { shard };
                let chunks = shard.div_ceil(share.max(1)).max(1);
                (share, Ring::InDomain { chunks: chunks as u32, share: share as u32 })
            }
        };
        let scratch = u64::from(grid.span).min(slots * ranks * share) as u32;
        Grid { ring: Some(ring), scratch, ..grid }
    }

    /// `room`, if only the kernel's counts limit a span, and a rank sums at most `longest_share` of a
    /// chunk.
    fn endless(&self, room: Room, longest_share: u64) -> Option<Room> {
        let rail = match room.rail {
            Some(rail) => Some(rail.in_chunks_of(room.blocks, longest_share)?),
            None => None,
        };
        let ranks = self.ranks as u64;
        Some(Room::new([room.blocks, room.threads], ranks, MAX_SCRATCH_VECTORS / ranks, rail))
    }
}
