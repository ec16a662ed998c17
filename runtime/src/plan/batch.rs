//! Plans for all-gather, reduce-scatter and the barrier.

use symheap_kernels::{
    Collective, Usage,
    abi::{VECTOR_BYTES, WARP_LANES},
};

use super::{
    Grid, Planner,
    grid::{LINE_VECTORS, MAX_SCRATCH_VECTORS, RAIL_BLOCKS},
    rail::Algorithm,
};
use crate::types::{Error, LaunchShape, Result};

/// Below this much work a block, over all slices, more blocks only add flags.
const LEAST_BLOCK_VECTORS: u64 = 512;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct BatchPlan {
    pub collective: Collective,
    pub grid: Grid,
    pub rail: Option<Algorithm>,
}

impl BatchPlan {
    /// The rounds that a tensor with slices of `bytes` takes, if it passes through the workspace.
    pub fn rounds_for(&self, bytes: usize) -> u64 {
        let round = u64::from(self.grid.shape.blocks) * u64::from(self.grid.span);
        (bytes.div_ceil(VECTOR_BYTES) as u64).div_ceil(round)
    }
}

impl Planner {
    /// For tensors whose slices have these sizes; a barrier has none.
    pub fn plan_batch(
        &self,
        collective: Collective,
        slices: impl Iterator<Item = usize> + Clone,
    ) -> Result<BatchPlan> {
        let (ranks, domains) = (self.ranks as u64, self.domains as u64);
        let row = collective.description();
        let spans = (row.scratch_spans)(Usage::among(ranks, domains));
        let rail = match collective {
            Collective::GatherByPush | Collective::ScatterByPull(_) => None,
            Collective::GatherByPull | Collective::Barrier => Some(Algorithm::Gather),
            Collective::ScatterByPush(_) => Some(Algorithm::Scatter),
            Collective::FlatBarrier => Some(Algorithm::Flat),
        };
        let rail = rail.filter(|_| domains > 1);
        let longest = slices.clone().max().unwrap_or(0).div_ceil(VECTOR_BYTES) as u64;
        let rail_spans =
            rail.filter(|_| longest > 0).map_or(0, |own| own.buffer_parts(domains as u32).into());

        // The lines that all blocks' spans together may have.
        let lines_in = |bytes: u64, spans: u64| {
            (bytes / VECTOR_BYTES as u64 / LINE_VECTORS).checked_div(spans)
        };
        let areas = [
            lines_in(self.area_bytes(row.area), spans),
            lines_in(self.layout.rail_buffers.stride, rail_spans),
        ];
        let countable = (MAX_SCRATCH_VECTORS / LINE_VECTORS / ranks / domains).max(1);
        let lines = areas.into_iter().flatten().fold(countable, u64::min);
        if lines == 0 {
            let why = format!(
                "{} ranks need a communicator with more scratch_bytes for this",
                ranks * domains
            );
            return Err(Error::Unsupported(why));
        }
        let work = longest * ranks * domains;
        let most =
            u64::from(self.max_blocks).min(if rail.is_some() { RAIL_BLOCKS } else { u64::MAX });
        let blocks = work
            .div_ceil(LEAST_BLOCK_VECTORS)
            .min(longest.div_ceil(LINE_VECTORS))
            .clamp(1, most.min(lines));
        let rounds = longest.div_ceil(lines / blocks * blocks * LINE_VECTORS).max(1);
        let span = longest.div_ceil(rounds * blocks).max(1).next_multiple_of(LINE_VECTORS);

        // Where peers reach the operands, a thread deals with all ranks at once.
        let threads =
            if spans + rail_spans > 0 { work } else { longest }.div_ceil(blocks).max(ranks);
        let threads = threads
            .next_multiple_of(WARP_LANES.into())
            .min(self.max_threads.min(collective.max_threads(self.ranks)).into());
        let grid = Grid {
            span: span as u32,
            scratch: (spans * span) as u32,
            rail_scratch: (rail_spans * span) as u32,
            ..Grid::new(LaunchShape::new(blocks as u32, threads as u32))
        };
        let mut plan = BatchPlan { collective, grid, rail };
        if spans + rail_spans > 0 {
            let rounds = slices.map(|bytes| plan.rounds_for(bytes)).sum::<u64>().max(1);
            plan.grid.rounds = rounds
                .try_into()
                .map_err(|_| Error::invalid("input", "it is too large for the workspace"))?;
        }
        Ok(plan)
    }
}
