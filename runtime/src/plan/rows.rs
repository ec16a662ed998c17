//! Grids for kernels with an epilogue: whole rows a round, and whole pieces of them a block.

use symheap_kernels::{
    EpilogueForm, KernelSpec,
    abi::{
        EPILOGUE_SHARED_BYTES, MAX_RUN_PIECES, PIECE_STATISTICS_BYTES, REGISTER_PIECES,
        VECTOR_BYTES, WARP_LANES, weights_bytes,
    },
};

use super::{Grid, Planner, Request, grid::Room, rail::RailRoom};
use crate::types::method::Recipe;

const PIECE: u64 = WARP_LANES as u64;
/// Keeps a round's pieces few enough for the kernel's division by a reciprocal.
const MOST_ROUND_PIECES: u64 = 4096;
/// What every rank reads should still be in L2. That is worth a one-shot's one barrier a round.
const CACHED_PIECES: u64 = 450;

#[derive(Clone, Copy)]
struct Rows {
    count: u64,
    vectors: u64,
    pieces: u64,
}

/// How rows are shared out over rounds.
#[derive(Clone, Copy)]
struct Cut {
    rows: Rows,
    rounds: u64,
    batch_rows: u64,
}

impl Cut {
    /// In as few rounds as `most_rows` allows, all alike.
    fn new(rows: Rows, most_rows: u64) -> Option<Self> {
        let rounds = (most_rows > 0).then(|| rows.count.div_ceil(most_rows).max(1))?;
        Some(Self { rows, rounds, batch_rows: rows.count.div_ceil(rounds).max(1) })
    }

    fn even_run(&self, blocks: u64) -> u64 {
        (self.batch_rows * self.rows.pieces).div_ceil(blocks)
    }
}

impl Planner {
    /// None if a row would not fit.
    pub(super) fn row_grid(
        &self,
        kernel: &KernelSpec,
        rail: Option<RailRoom>,
        (tokens, row_vectors): (u64, u64),
        blocks: Option<u32>,
    ) -> Option<Grid> {
        let rows =
            Rows { count: tokens, vectors: row_vectors, pieces: row_vectors.div_ceil(PIECE) };
        let room = self.room(kernel, rail, tokens * row_vectors, blocks);
        self.rows_in_registers(kernel, room, rows).or_else(|| self.shared_rows(kernel, room, rows))
    }

    /// Rules are measured on plain sums in one domain. With an epilogue or a rail the fast path holds
    /// less, and past that, a method with barriers is faster.
    pub(super) fn outgrows_fast_path(&self, recipe: &Recipe, request: &Request) -> bool {
        let Request { dtype, count, fusion, .. } = *request;
        let Ok(plain) = self.kernel(recipe, dtype, true) else { return false };
        let kernel = KernelSpec { epilogue: fusion.map(|own| own.spec), ..plain };
        let vectors_of = |count: usize| (count * dtype.size()).div_ceil(VECTOR_BYTES) as u64;
        let vectors = match fusion {
            Some(own) => {
                (count / own.hidden) as u64 * vectors_of(own.hidden).next_multiple_of(PIECE)
            }
            None if self.domains > 1 => vectors_of(count),
            None => return false,
        };
        let held =
            u64::from(kernel.fast_path_vectors() * self.max_blocks) * self.most_threads(&kernel);
        held > 0 && vectors > held
    }

    /// The faster way, if rows fit in a block's registers and keep at least half of the blocks busy.
    fn rows_in_registers(&self, kernel: &KernelSpec, room: Room, rows: Rows) -> Option<Grid> {
        let row_threads = rows.pieces.div_ceil(REGISTER_PIECES.into()) * PIECE;
        if !kernel.protocol.has_epilogue_form(EpilogueForm::RowsInRegisters)
            || row_threads > self.most_threads(kernel)
        {
            return None;
        }
        let is_reread = !kernel.protocol.description().is_sharded && kernel.staged;
        let most = if is_reread { CACHED_PIECES } else { MOST_ROUND_PIECES };
        let most_rows = (room.longest_span / PIECE).min(most) / rows.pieces;
        let cut = Cut::new(rows, most_rows * room.blocks)?;
        let (run, even) =
            (cut.batch_rows.div_ceil(room.blocks) * rows.pieces, cut.even_run(room.blocks));
        if run > even + even.max(2) {
            return None;
        }
        let mut grid = self.grid_of_runs(kernel, room, cut, run, 1);
        grid.epilogue = Some(EpilogueForm::RowsInRegisters);
        grid.step_rows = grid.shape.threads / row_threads as u32;
        grid.shape.shared_bytes += weights_bytes(grid.shape.threads);
        Some(grid)
    }

    /// Blocks take even runs, so several may share a row.
    fn shared_rows(&self, kernel: &KernelSpec, room: Room, rows: Rows) -> Option<Grid> {
        let slots = self.layout.statistics.stride / PIECE_STATISTICS_BYTES;
        let longest_run = (room.longest_span / PIECE).min(MAX_RUN_PIECES.into());
        let cut = Cut::new(rows, (room.blocks * longest_run).min(slots) / rows.pieces)?;
        let run = cut.even_run(room.blocks);
        // A block cannot end before the others that have a part of its rows have begun. Over several
        // rounds they wait for their neighbours in turn, and so all do.
        let together =
            if cut.rounds == 1 { (rows.pieces - 1).div_ceil(run) + 1 } else { room.blocks };
        let sure = u64::from(self.sure_blocks);
        if together.min(room.blocks) > sure {
            return self.shared_rows(kernel, Room { blocks: sure, ..room }, rows);
        }
        Some(
            self.fast_path(kernel, room, cut)
                .unwrap_or_else(|| self.grid_of_runs(kernel, room, cut, run, 1)),
        )
    }

    /// The same, if each warp can hold some pieces of one row: as few as will do.
    /// Giving each block of a small call whole rows instead gains little, or loses elsewhere.
    fn fast_path(&self, kernel: &KernelSpec, room: Room, cut: Cut) -> Option<Grid> {
        if !kernel.protocol.has_epilogue_form(EpilogueForm::FastPath)
            || room.rail.is_some_and(|own| !own.algorithm().suits_fast_path())
        {
            return None;
        }
        let run = |warp_pieces| cut.even_run(room.blocks).next_multiple_of(warp_pieces);
        let warp_pieces = (1..=kernel.fast_path_vectors().into()).find(|&pieces| {
            cut.rounds == 1
                && cut.rows.pieces.is_multiple_of(pieces)
                && run(pieces) * PIECE
                    <= (pieces * self.most_threads(kernel)).min(room.longest_span)
        })?;
        let grid = self.grid_of_runs(kernel, room, cut, run(warp_pieces), warp_pieces);
        Some(Grid {
            epilogue: Some(EpilogueForm::FastPath),
            warp_pieces: warp_pieces as u32,
            ..grid
        })
    }

    /// In two passes. Each block takes `run` pieces, and has at most one warp for every `warp_pieces`
    /// of them.
    fn grid_of_runs(
        &self,
        kernel: &KernelSpec,
        mut room: Room,
        cut: Cut,
        run: u64,
        warp_pieces: u64,
    ) -> Grid {
        room.blocks = (cut.batch_rows * cut.rows.pieces).div_ceil(run);
        room.threads = self.most_threads(kernel).min(run / warp_pieces * PIECE);
        let span = (run * PIECE).min((run.div_ceil(cut.rows.pieces) + 1) * cut.rows.vectors);
        let mut grid = self.finish(kernel, &room, cut.rounds, span);
        grid.shape.shared_bytes += EPILOGUE_SHARED_BYTES;
        Grid {
            epilogue: Some(EpilogueForm::TwoPasses),
            batch_rows: cut.batch_rows as u32,
            block_pieces: run as u32,
            ..grid
        }
    }
}
