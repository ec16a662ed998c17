//! Cuts a message into rounds, spans and shards, and chooses the grid.

use symheap_kernels::{
    EpilogueForm, Fabric, KernelSpec, ScratchArea,
    abi::{VECTOR_BYTES, WARP_LANES},
};

use super::{
    Planner,
    rail::{RailPlan, RailRoom},
    ring::Ring,
};
use crate::types::LaunchShape;

/// Shards are whole 128-byte lines, so that no two ranks write the same one.
pub(super) const LINE_VECTORS: u64 = 8;
/// Kernels count a block's scratch space and its span's bytes in 32 bits.
pub(super) const MAX_SCRATCH_VECTORS: u64 = 1 << 26;
/// Published figures show NVSwitch saturated by 16 to 32 blocks.
const MULTICAST_BLOCKS: u32 = 32;
/// Below this much work a block, more blocks only add flags.
const LEAST_BLOCK_VECTORS: u64 = 128;

/// All lengths are in vectors.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Grid {
    pub shape: LaunchShape,
    pub rounds: u32,
    /// What a block takes of the message in one round.
    pub span: u32,
    /// What one rank reduces of that.
    pub shard: u32,
    /// A block's part of the staging area or inbox.
    pub scratch: u32,
    /// Across domains.
    pub rail: Option<RailPlan>,
    /// For a staged two-shot whose copies overlap its sums.
    pub ring: Option<Ring>,
    /// How the kernel runs its epilogue, if it has one.
    pub epilogue: Option<EpilogueForm>,
    /// With an epilogue: the rows of a round, and the pieces of them that a block takes.
    pub batch_rows: u32,
    pub block_pieces: u32,
    /// The rows that a block keeps at a time in [`EpilogueForm::RowsInRegisters`]; otherwise 0.
    pub step_rows: u32,
    /// The pieces that a warp keeps in [`EpilogueForm::FastPath`]; otherwise 0.
    pub warp_pieces: u32,
}

impl Grid {
    /// One round of nothing, without an epilogue.
    pub(super) fn new(shape: LaunchShape) -> Self {
        Self {
            shape,
            rounds: 1,
            span: 0,
            shard: 0,
            scratch: 0,
            rail: None,
            ring: None,
            epilogue: None,
            batch_rows: 0,
            block_pieces: 0,
            step_rows: 0,
            warp_pieces: 0,
        }
    }

    /// The chunks whose steps overlap within a round.
    pub fn pipeline_chunks(&self) -> u32 {
        match self.ring {
            Some(Ring::InDomain { chunks, .. }) => chunks,
            Some(Ring::CutByRail) | None => self.rail.map_or(1, |rail| rail.chunks),
        }
    }

    /// For a fingerprint.
    pub fn word(&self) -> u64 {
        u64::from(self.shape.blocks) << 32 | u64::from(self.span)
    }
}

/// What a protocol asks of the grid.
struct Needs {
    /// The parts into which a span is divided.
    shards: u64,
    /// Scratch space, in spans.
    spans: u64,
    /// Whether every thread handles the whole span, and not just this rank's shard.
    moves_span: bool,
}

impl Needs {
    fn of(kernel: &KernelSpec) -> Self {
        let (row, usage) = (kernel.protocol.description(), kernel.usage());
        let shards = if row.is_sharded { usage.ranks } else { 1 };
        let spans = (row.scratch_spans)(usage);
        Self { shards, spans, moves_span: spans > 0 || kernel.epilogue.is_some() }
    }
}

impl Planner {
    /// Spreads `vectors` evenly over `blocks`, or as many as they keep busy, in as few rounds as the
    /// workspace allows.
    /// Rounds small enough to stay in L2 would cost more in barriers than they save.
    pub(super) fn grid(
        &self,
        kernel: &KernelSpec,
        rail: Option<RailRoom>,
        vectors: u64,
        blocks: Option<u32>,
    ) -> Grid {
        self.grid_in(kernel, self.room(kernel, rail, vectors, blocks), vectors)
    }

    pub(super) fn grid_in(&self, kernel: &KernelSpec, mut room: Room, vectors: u64) -> Grid {
        let rounds = vectors.div_ceil(room.blocks * room.longest_span).max(1);
        let span = vectors.div_ceil(rounds * room.blocks);
        // Spans are rounded up, and on a rail a block sends its share even if nothing is left for it.
        if room.rail.is_some() && vectors > 0 {
            let rounded = span.next_multiple_of(Needs::of(kernel).shards * LINE_VECTORS);
            room.blocks = vectors.div_ceil(rounds * rounded);
        }
        self.finish(kernel, &room, rounds, span)
    }

    /// On a shared H200, other shapes for small calls, and fewer blocks or two an SM for large
    /// ones, gain little or lose elsewhere.
    pub(super) fn room(
        &self,
        kernel: &KernelSpec,
        rail: Option<RailRoom>,
        vectors: u64,
        blocks: Option<u32>,
    ) -> Room {
        let Needs { shards, spans, moves_span } = Needs::of(kernel);
        let row = kernel.protocol.description();
        let capacity =
            if spans > 0 { self.area_bytes(row.area) / VECTOR_BYTES as u64 } else { u64::MAX };
        // The vectors that a shard's worth of message takes up.
        let footprint = shards * spans.max(1);

        let work = vectors.div_ceil(if moves_span { shards.min(2) } else { shards });
        let wanted = match (blocks, kernel.fabric) {
            (Some(blocks), _) => work.div_ceil(WARP_LANES.into()).min(blocks.into()),
            (None, Fabric::Hardware) if !moves_span => {
                work.div_ceil(LEAST_BLOCK_VECTORS).min(MULTICAST_BLOCKS.into())
            }
            // An SM's stores are slow, and a one-shot makes one for each rank and each other domain.
            (None, _) if kernel.protocol.polls_data() && !row.is_sharded => (work
                * (kernel.ranks + self.domains - 1) as u64)
                .div_ceil(2 * LEAST_BLOCK_VECTORS)
                .min(work.div_ceil(WARP_LANES.into())),
            (None, _) => work.div_ceil(LEAST_BLOCK_VECTORS),
        };
        let most = u64::from(self.max_blocks).min(capacity / (footprint * LINE_VECTORS));
        let wanted = rail.filter(|_| blocks.is_none()).map_or(wanted, |room| {
            let in_round = (vectors / shards).min(capacity / footprint);
            wanted.min(room.useful_blocks(in_round))
        });
        let blocks = wanted.clamp(1, rail.map_or(most, |room| most.min(room.most_blocks())));
        // The fast path has a thread for each rank's fingerprint.
        let fewest = if kernel.protocol.polls_data() { kernel.ranks as u64 } else { 1 };
        let threads = work.div_ceil(blocks).max(fewest).next_multiple_of(WARP_LANES.into());
        let threads = threads.min(self.most_threads(kernel));

        let shard = (capacity / blocks).min(MAX_SCRATCH_VECTORS) / footprint;
        Room::new([blocks, threads], shards, shard, rail)
    }

    /// Of one copy.
    pub(super) fn area_bytes(&self, area: ScratchArea) -> u64 {
        match area {
            ScratchArea::Staging => self.layout.staging.stride,
            ScratchArea::Inbox => self.layout.inbox.stride,
        }
    }

    pub(super) fn most_threads(&self, kernel: &KernelSpec) -> u64 {
        self.max_threads.min(kernel.max_threads()).into()
    }

    pub(super) fn finish(&self, kernel: &KernelSpec, room: &Room, rounds: u64, span: u64) -> Grid {
        let Needs { shards, spans, .. } = Needs::of(kernel);
        let shard = span.div_ceil(shards).next_multiple_of(LINE_VECTORS);
        // A block past the end of the message exchanges fingerprints while the others move data.
        let has_spare_block = kernel.protocol.polls_data()
            && room.rail.is_none()
            && rounds == 1
            && span > 0
            && room.blocks < self.max_blocks.into();
        let mut shape =
            LaunchShape::new(room.blocks as u32 + u32::from(has_spare_block), room.threads as u32);
        shape.shared_bytes = (kernel.protocol.description().shared_bytes)(shape.threads);
        let [shard, span, scratch] = [1, shards, shards * spans].map(|n| (n * shard) as u32);
        let rail = room.rail.map(|rail| rail.plan(room.blocks, shard.into()));
        Grid { rounds: rounds as u32, span, shard, scratch, rail, ..Grid::new(shape) }
    }
}

/// A grid, and how much each of its blocks can take in a round.
#[derive(Clone, Copy)]
pub(super) struct Room {
    pub blocks: u64,
    pub threads: u64,
    pub longest_span: u64,
    pub rail: Option<RailRoom>,
}

impl Room {
    /// A span has `shards` of whole lines, each at most `shard` and what `rail` takes.
    pub fn new(
        [blocks, threads]: [u64; 2],
        shards: u64,
        shard: u64,
        rail: Option<RailRoom>,
    ) -> Self {
        let shard = rail.map_or(shard, |room| shard.min(room.longest_range(blocks)));
        Self { blocks, threads, longest_span: shard / LINE_VECTORS * LINE_VECTORS * shards, rail }
    }
}
