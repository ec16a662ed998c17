//! Grids for kernels with an epilogue: whole rows a round, and whole pieces of them a block.

use symheap_kernels::{
    KernelSpec, Protocol,
    abi::{
        EPILOGUE_SHARED_BYTES, HELD_PIECES, MAX_RUN_PIECES, PIECE_STATISTICS_BYTES, VECTOR_BYTES,
        WARP_LANES,
    },
};

use super::{Grid, Planner, grid::Room, rail::Algorithm};

const PIECE: u64 = WARP_LANES as u64;
/// Keeps a round's pieces few enough for the kernel's division by a reciprocal.
const MOST_HELD_PIECES: u64 = 4096;
/// What every rank reads should still be in L2. That is worth a one-shot's one barrier a round.
const CACHED_PIECES: u64 = 450;

/// Rows, and how they are shared out.
#[derive(Clone, Copy)]
struct Cut {
    row_vectors: u64,
    row_pieces: u64,
    rounds: u64,
    batch_rows: u64,
}

impl Cut {
    /// In as few rounds as `most_rows` allows, all alike.
    fn new(tokens: u64, row_vectors: u64, most_rows: u64) -> Option<Self> {
        let rounds = (most_rows > 0).then(|| tokens.div_ceil(most_rows).max(1))?;
        let batch_rows = tokens.div_ceil(rounds).max(1);
        Some(Self { row_vectors, row_pieces: row_vectors.div_ceil(PIECE), rounds, batch_rows })
    }

    fn even_run(&self, blocks: u64) -> u64 {
        (self.batch_rows * self.row_pieces).div_ceil(blocks)
    }
}

impl Planner {
    /// None if a row would not fit.
    pub(super) fn row_grid(
        &self,
        kernel: &KernelSpec,
        rail: Option<Algorithm>,
        (tokens, row_vectors): (u64, u64),
        blocks: Option<u32>,
    ) -> Option<Grid> {
        let mut room = self.room(kernel, rail, tokens * row_vectors, blocks);
        room.threads = self.max_threads.min(kernel.max_threads()).into();
        self.held_rows(kernel, room, tokens, row_vectors)
            .or_else(|| self.two_passes(kernel, room, tokens, row_vectors))
    }

    /// The faster way, if rows fit in a block's registers and share out evenly enough.
    fn held_rows(
        &self,
        kernel: &KernelSpec,
        room: Room,
        tokens: u64,
        row_vectors: u64,
    ) -> Option<Grid> {
        let row_pieces = row_vectors.div_ceil(PIECE);
        let row_threads = row_pieces.div_ceil(HELD_PIECES.into()) * PIECE;
        let is_reread = kernel.protocol == Protocol::OneShot && kernel.staged;
        let most = if is_reread { CACHED_PIECES } else { MOST_HELD_PIECES };
        let most_rows = (room.longest_span / PIECE).min(most) / row_pieces;
        let cut = Cut::new(tokens, row_vectors, most_rows * room.blocks)?;
        let (run, even) =
            (cut.batch_rows.div_ceil(room.blocks) * row_pieces, cut.even_run(room.blocks));
        if !kernel.protocol.holds_rows()
            || row_threads > room.threads
            || run > even + (even / 8).max(2)
        {
            return None;
        }
        let mut grid = self.grid_of_runs(kernel, room, cut, run);
        grid.step_rows = grid.shape.threads / row_threads as u32;
        grid.shape.shared_bytes += grid.shape.threads * HELD_PIECES * 2 * VECTOR_BYTES as u32;
        Some(grid)
    }

    fn two_passes(
        &self,
        kernel: &KernelSpec,
        room: Room,
        tokens: u64,
        row_vectors: u64,
    ) -> Option<Grid> {
        let slots = self.layout.statistics.stride / PIECE_STATISTICS_BYTES;
        let longest_run = (room.longest_span / PIECE).min(MAX_RUN_PIECES.into());
        let most_rows = (room.blocks * longest_run).min(slots) / row_vectors.div_ceil(PIECE);
        let cut = Cut::new(tokens, row_vectors, most_rows)?;
        Some(self.grid_of_runs(kernel, room, cut, cut.even_run(room.blocks)))
    }

    /// Each block takes `run` pieces.
    fn grid_of_runs(&self, kernel: &KernelSpec, mut room: Room, cut: Cut, run: u64) -> Grid {
        room.blocks = (cut.batch_rows * cut.row_pieces).div_ceil(run);
        room.threads = room.threads.min(run * PIECE);
        let span = (run * PIECE).min((run.div_ceil(cut.row_pieces) + 1) * cut.row_vectors);
        let mut grid = self.finish(kernel, &room, cut.rounds, span);
        grid.shape.shared_bytes = EPILOGUE_SHARED_BYTES;
        Grid { batch_rows: cut.batch_rows as u32, block_pieces: run as u32, ..grid }
    }
}
