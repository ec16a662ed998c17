//! Plans for the barrier, and for tensors that have a slice for each member.

use symheap_kernels::{
    Collective, Description, Usage,
    abi::{FLAG_STEPS, VECTOR_BYTES, WARP_LANES},
};

use super::{
    Grid, Planner, Work,
    grid::{LINE_VECTORS, MAX_SCRATCH_VECTORS},
    rail::{Algorithm, Arrival, Cargo, Family, RailNeeds, RailRoom},
};
use crate::types::{Error, LaunchShape, Result};

/// Below this much work a block, over all slices, more blocks only add flags.
const LEAST_BLOCK_VECTORS: u64 = 512;

/// The rounds that a tensor with slices of `bytes` takes, if it passes through the workspace.
pub(super) fn rounds_for(grid: &Grid, bytes: usize) -> u64 {
    (bytes.div_ceil(VECTOR_BYTES) as u64)
        .div_ceil(u64::from(grid.shape.blocks) * u64::from(grid.span))
}

impl Planner {
    /// For tensors whose slices have these sizes; a barrier has none.
    pub fn plan_batch(
        &self,
        collective: Collective,
        slices: impl Iterator<Item = usize> + Clone,
    ) -> Result<Grid> {
        let rail = (self.domains > 1).then(|| self.rail_of(collective)).flatten();
        self.plan_batch_as(collective.description(), rail, slices)
    }

    /// The same for the kernel of any `row`, which may cross domains by the algorithms of `rail`.
    pub(super) fn plan_batch_as(
        &self,
        row: Description,
        rail: Option<(Vec<Algorithm>, Cargo)>,
        slices: impl Iterator<Item = usize> + Clone,
    ) -> Result<Grid> {
        let shape @ [ranks, domains] = [self.ranks as u64, self.domains as u64];
        let longest = slices.clone().max().unwrap_or(0).div_ceil(VECTOR_BYTES) as u64;
        let is_staged = (row.scratch_spans)(Usage::among(ranks, domains)) > 0;
        let rounds_of = |grid: &Grid| match is_staged {
            true => slices.clone().map(|bytes| rounds_for(grid, bytes)).sum::<u64>().max(1),
            false => 1,
        };
        let lay_out = |rail| {
            let grid = self.batch_grid(&row, longest, rail)?;
            Some(Grid { rounds: rounds_of(&grid).try_into().unwrap_or(u32::MAX), ..grid })
        };
        let grid = match rail {
            Some((algorithms, cargo)) => {
                let bytes = slices.clone().sum::<usize>() as u64;
                let most_chunks = if longest > 0 { FLAG_STEPS.into() } else { 1 };
                let [message_bytes, least_bytes] =
                    [ranks * domains, domains - 1].map(|n| n * bytes);
                let needs = RailNeeds {
                    cargo,
                    uses_staging: true,
                    most_chunks,
                    message_bytes,
                    least_bytes,
                };
                let work_of = |grid: &Grid| Work::of_batch(shape, grid, bytes);
                self.fastest_on_rails(
                    algorithms.into_iter(),
                    needs,
                    |rail| lay_out(Some(rail)),
                    work_of,
                )
            }
            None => lay_out(None),
        };
        let grid = grid.ok_or_else(|| self.lacks_room())?;
        if rounds_of(&grid) > grid.rounds.into() {
            return Err(Error::invalid("input", "it is too large for the workspace"));
        }
        Ok(grid)
    }

    /// The algorithms that `collective` may use across domains.
    fn rail_of(&self, collective: Collective) -> Option<(Vec<Algorithm>, Cargo)> {
        let (family, members, cargo) = match collective {
            Collective::GatherByPush | Collective::ScatterByPull(_) => return None,
            Collective::GatherByPull => (Family::Gather, self.domains, Cargo::SlicesOfBytes),
            Collective::ScatterByPush(_) => (Family::Scatter, self.domains, Cargo::SlicesOfSums),
            Collective::Barrier => (Family::Gather, self.domains, Cargo::Nothing),
            Collective::FlatBarrier => (Family::Flat, self.ranks * self.domains, Cargo::Nothing),
        };
        let radix = if self.deterministic || members == 2 { 2 } else { 8 };
        let suits = move |algorithm: &Algorithm| match cargo {
            // Only a signal's receiver is sure to see the puts that came before the barrier.
            Cargo::Nothing => algorithm.arrival == Arrival::Signals,
            // The order of summation must not depend on the size.
            Cargo::SlicesOfSums => {
                algorithm.radix == radix
                    && collective.dtype().is_some_and(|own| algorithm.carries(own))
            }
            Cargo::Sums | Cargo::SlicesOfBytes => true,
        };
        Some((family.algorithms(members as u32).filter(suits).collect(), cargo))
    }

    /// For slices of up to `longest` vectors, but for its rounds. None if a line of each does not fit.
    fn batch_grid(&self, row: &Description, longest: u64, rail: Option<RailRoom>) -> Option<Grid> {
        let (ranks, domains) = (self.ranks as u64, self.domains as u64);
        let spans = (row.scratch_spans)(Usage::among(ranks, domains));

        // The lines that all blocks' spans together may have.
        let countable = (MAX_SCRATCH_VECTORS / LINE_VECTORS / ranks / domains).max(1);
        let staged = self.area_bytes(row.area) / VECTOR_BYTES as u64 / LINE_VECTORS;
        let lines = staged.checked_div(spans).map_or(countable, |own| own.min(countable));
        if lines == 0 {
            return None;
        }
        let work = longest * ranks * domains;
        let wanted = work.div_ceil(LEAST_BLOCK_VECTORS).min(longest.div_ceil(LINE_VECTORS));
        let on_rail = rail.map_or(u64::MAX, |own| {
            own.most_blocks().min(own.useful_blocks(longest.min(lines * LINE_VECTORS)))
        });
        let blocks = wanted.min(on_rail).clamp(1, lines.min(self.max_blocks.into()));
        let on_rail =
            rail.filter(|_| longest > 0).map_or(u64::MAX, |own| own.longest_range(blocks));
        let longest_span = (lines / blocks * LINE_VECTORS).min(on_rail);
        let rounds = longest.div_ceil(blocks * longest_span).max(1);
        let span = longest.div_ceil(rounds * blocks).max(1).next_multiple_of(LINE_VECTORS);

        // Where peers reach the operands, a thread deals with all ranks at once.
        let threads = if spans > 0 { work } else { longest }.div_ceil(blocks).max(ranks);
        let threads = threads
            .next_multiple_of(WARP_LANES.into())
            .min(self.max_threads.min(row.max_threads(self.ranks)).into());
        Some(Grid {
            span: span as u32,
            scratch: (spans * span) as u32,
            rail: rail.map(|own| own.plan(blocks, if longest > 0 { span } else { 0 })),
            ..Grid::new(LaunchShape::new(blocks as u32, threads as u32))
        })
    }
}
