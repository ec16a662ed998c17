//! An all-reduce whose residual is sharded by rows.
//!
//! Two-shot has a kernel for it within one domain. Everywhere else, each part of the message is
//! summed as for an epilogue in a second kernel. A rank then normalises its own rows of the part and
//! clears the others, so that a sum of integers brings every rank all the finished rows.

use std::ops::Range;

use symheap_kernels::{
    EpilogueForm, KernelSpec, Protocol,
    abi::{EPILOGUE_SHARED_BYTES, MAX_RUN_PIECES, VECTOR_BYTES, WARP_LANES},
};

use super::{
    Fusion, Grid, Place, Plan, Planner, Request, RowJob, Shared, Sharing, Step, all_reduce,
    grid::{LINE_VECTORS, MAX_SCRATCH_VECTORS},
};
use crate::types::{Dtype, LaunchShape, Method, Result};

/// The rows that `rank` of `ranks` owns.
pub(crate) fn own_tokens(tokens: usize, rank: usize, ranks: usize) -> Range<usize> {
    let each = tokens.div_ceil(ranks);
    tokens.min(rank * each)..tokens.min((rank + 1) * each)
}

impl Planner {
    /// For kernels/cuda/all_reduce/two_shot_sharded.cuh. None if that cannot run the call. With a
    /// direct output, turns so short that their rows stay in L2 gain little or lose elsewhere.
    pub(super) fn sharded_grid(
        &self,
        kernel: &KernelSpec,
        (tokens, row_vectors): (u64, u64),
        blocks: Option<u32>,
        has_direct_output: bool,
    ) -> Option<Grid> {
        if kernel.protocol != Protocol::TwoShot || kernel.across_domains {
            return None;
        }
        let (ranks, row_pieces) = (self.ranks as u64, row_vectors.div_ceil(WARP_LANES.into()));
        let (own_rows, capacity) =
            (tokens.div_ceil(ranks), self.layout.staging.stride / VECTOR_BYTES as u64);
        let slot_of = |rows: u64| (rows * row_vectors).next_multiple_of(LINE_VECTORS);
        let asked = blocks.map_or(self.max_blocks, |own| own.clamp(1, self.max_blocks));
        let mut blocks = own_rows.clamp(1, asked.into());
        let mut most_rows = u64::from(MAX_RUN_PIECES) / row_pieces;
        if !has_direct_output {
            blocks = blocks.min(capacity / (ranks * slot_of(1)));
            let longest_slot = capacity.checked_div(blocks)?.min(MAX_SCRATCH_VECTORS) / ranks;
            most_rows = most_rows.min(longest_slot / LINE_VECTORS * LINE_VECTORS / row_vectors);
        }
        let turns = own_rows.div_ceil(blocks * most_rows).max(1);
        let rows = own_rows.div_ceil(turns * blocks).max(1);
        let blocks = own_rows.div_ceil(turns * rows).max(1);
        let threads = self.most_threads(kernel).min(rows * row_pieces * u64::from(WARP_LANES));
        let shape = LaunchShape::new(blocks as u32, threads as u32);
        let (rounds, slot) = if has_direct_output { (1, 0) } else { (turns, slot_of(rows)) };
        let [shard, span] = [1, ranks].map(|slots| (slots * slot) as u32);
        Some(Grid {
            rounds: rounds as u32,
            span,
            shard,
            scratch: span,
            epilogue: Some(EpilogueForm::TwoPasses),
            batch_rows: rows as u32,
            ..Grid::new(shape.shared_bytes(EPILOGUE_SHARED_BYTES))
        })
    }

    /// What follows the sum of the rows `part`, which lies at `sums`. Of the whole message, this
    /// rank owns the rows `own`.
    pub(super) fn sharded_part_steps(
        &self,
        (fusion, dtype): (Fusion, Dtype),
        sums: Place,
        part: Range<usize>,
        own: &Range<usize>,
    ) -> Result<[Step; 5]> {
        let [first, end] = [own.start, own.end].map(|token| token.clamp(part.start, part.end));
        let row = fusion.hidden * dtype.size();
        let place = |rows: Range<usize>| {
            Place::workspace(sums.start + (rows.start - part.start) * row, rows.len() * row)
        };
        let words = Place::workspace(sums.start, sums.bytes.next_multiple_of(VECTOR_BYTES));
        let (request, plan) = self.plan_spreading(words.bytes)?;
        Ok([
            Step::Clear(place(part.start..first)),
            Step::Clear(place(end..part.end)),
            self.row_step(RowJob::Normalize, fusion, dtype, place(first..end), first..end),
            all_reduce::sum(&plan, &request, [words; 2]),
            self.row_step(RowJob::Deliver, fusion, dtype, sums, part),
        ])
    }

    fn plan_spreading(&self, bytes: usize) -> Result<(Request, Plan)> {
        let sums = Some(Shared { registration: None, offset: self.layout.sums.offset as usize });
        let sharing = Sharing { input: sums, output: sums, in_place: true };
        let request =
            Request::new(Method::TwoShot, Dtype::Uint32, bytes / size_of::<u32>(), sharing);
        self.plan(&request).map(|plan| (request, plan))
    }
}
