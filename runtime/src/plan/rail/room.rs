//! Fits a rail's data into the workspace. kernels/cuda/prims/rail_chunk.cuh has the layout.

use symheap_kernels::abi::{Area, VECTOR_BYTES};

use super::{Algorithm, Arrival, Cargo, Profile, RailNeeds};
use crate::plan::{
    Layout,
    grid::{LINE_VECTORS, MAX_SCRATCH_VECTORS},
};

/// A block's share of a part is rounded up, and ends in a stamp. From here on both add little.
const LEAST_SHARE_VECTORS: u64 = 64;
/// From here on, whole lines add little too.
const LINED_SHARE_VECTORS: u64 = 512;

/// How one call uses its rail. Lengths are in vectors.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct RailPlan {
    pub algorithm: Algorithm,
    pub profile: Profile,
    /// Of each round.
    pub chunks: u32,
    pub slots: u32,
    /// A block's share of a part: its data, and what that takes up.
    pub share: u32,
    pub stride: u32,
    pub buffers: Area,
}

/// The workspace, as one algorithm uses it.
#[derive(Clone, Copy)]
pub(crate) struct RailRoom {
    algorithm: Algorithm,
    profile: Profile,
    cargo: Cargo,
    /// The fewest and the most chunks of a round.
    chunks: [u64; 2],
    /// What all blocks together have for one part.
    capacity: u64,
    buffers: Area,
}

impl RailRoom {
    /// None if not even one block fits.
    pub fn new(
        algorithm: Algorithm,
        RailNeeds { cargo, uses_staging, .. }: RailNeeds,
        chunks: [u64; 2],
        layout: &Layout,
    ) -> Option<Self> {
        let (profile, (buffers, buffer_bytes)) =
            (algorithm.profile(), layout.rail_buffers(uses_staging));
        let mut room = Self { algorithm, profile, cargo, chunks, capacity: 0, buffers };
        let slots = room.slots_for(chunks[1]);
        let for_each = |bytes: u64, places: u32| {
            let vectors = (bytes / VECTOR_BYTES as u64).min(MAX_SCRATCH_VECTORS);
            vectors.checked_div(slots * u64::from(places)).unwrap_or(u64::MAX)
        };
        room.capacity = for_each(buffer_bytes, profile.places)
            .min(for_each(layout.rail_inbox.stride, profile.inbox_places));
        (room.most_blocks() > 0).then_some(room)
    }

    pub fn algorithm(&self) -> Algorithm {
        self.algorithm
    }

    pub fn stages(&self) -> u32 {
        self.profile.stages
    }

    /// The same, where each of `blocks` may bring only `vectors` to a chunk. None if that leaves
    /// no pipeline, or less than a line of each part.
    pub fn in_chunks_of(self, blocks: u64, vectors: u64) -> Option<Self> {
        let share = vectors / self.parts_of_range() / LINE_VECTORS * LINE_VECTORS;
        let capacity = self.capacity.min(blocks * self.stride(share));
        (self.chunks[1] > 1 && share > 0).then_some(Self { capacity, ..self })
    }

    pub fn most_blocks(&self) -> u64 {
        let least_share = match self.cargo {
            Cargo::Nothing => 0,
            Cargo::Sums if self.chunks[1] == 1 => LINE_VECTORS.div_ceil(self.parts_of_range()),
            _ => LINE_VECTORS,
        };
        self.capacity.checked_div(self.stride(least_share)).unwrap_or(u64::MAX)
    }

    /// The most blocks among which `vectors` can be divided without sending much more than that.
    pub fn useful_blocks(&self, vectors: u64) -> u64 {
        vectors / self.parts_of_range() / LEAST_SHARE_VECTORS
    }

    /// What each of `blocks` can bring in one round.
    pub fn longest_range(&self, blocks: u64) -> u64 {
        (self.longest_share(blocks) * self.parts_of_range()).saturating_mul(self.chunks[1])
    }

    /// For `blocks` that each bring up to `vectors` in a round.
    pub fn plan(&self, blocks: u64, vectors: u64) -> RailPlan {
        let shares = vectors.div_ceil(self.parts_of_range());
        let longest = self.longest_share(blocks).max(1);
        let share = shares.div_ceil(shares.div_ceil(longest).max(self.chunks[0]));
        // Chunks begin on lines of the caller's memory.
        let unit = match self.chunks[1] {
            _ if share >= LINED_SHARE_VECTORS || self.cargo != Cargo::Sums => LINE_VECTORS,
            1 => 1,
            _ => (LINE_VECTORS >> self.profile.parts.trailing_zeros()).max(1),
        };
        let share = share.next_multiple_of(unit);
        let chunks = shares.div_ceil(share.max(1)).max(1);
        RailPlan {
            algorithm: self.algorithm,
            profile: self.profile,
            chunks: chunks as u32,
            slots: self.slots_for(chunks) as u32,
            share: share as u32,
            stride: self.stride(share) as u32,
            buffers: self.buffers,
        }
    }

    /// prims/rail.cuh says why the ring is this long.
    fn slots_for(&self, chunks: u64) -> u64 {
        chunks.min(2 * u64::from(self.profile.stages) + 2)
    }

    /// Slices are the parts already.
    fn parts_of_range(&self) -> u64 {
        if self.cargo == Cargo::Sums { self.profile.parts.into() } else { 1 }
    }

    /// The vectors that one of the data takes up in a packet; none with signals.
    fn packet_width(&self) -> Option<u64> {
        let width = if self.cargo == Cargo::SlicesOfBytes { 2 } else { 1 };
        (self.algorithm.arrival == Arrival::Packets).then_some(width)
    }

    fn stride(&self, share: u64) -> u64 {
        let stamped = |vectors: u64| vectors + stamp_vectors(vectors);
        self.packet_width().map_or(share, |width| stamped(width * share))
    }

    fn longest_share(&self, blocks: u64) -> u64 {
        let room = self.capacity / blocks;
        let unstamped = |width| room.saturating_sub(stamp_vectors(room)) / width;
        let share = self.packet_width().map_or(room, unstamped);
        if share >= LINE_VECTORS { share / LINE_VECTORS * LINE_VECTORS } else { share }
    }
}

/// What follows a block's `vectors` of a packet. After many it is a line, so that the next block's
/// begin on one. Mirrored by prims/rail_chunk.cuh.
fn stamp_vectors(vectors: u64) -> u64 {
    if vectors >= LINED_SHARE_VECTORS { LINE_VECTORS } else { 1 }
}
