//! Grids cover their message, and fit the machine and its workspace.

use proptest::{prelude::*, sample::select, test_runner::RngSeed};
use symheap_kernels::{
    Collective, EpilogueForm,
    abi::{FLAG_STEPS, MAX_RUN_PIECES, PIECE_STATISTICS_BYTES},
};

use super::*;
use crate::types::Reduction;

/// Small values, and those around each power of two up to `2^bits`.
fn edgy(bits: u32) -> impl Strategy<Value = usize> {
    (0..=bits, 0..33usize).prop_map(|(bit, near)| ((1usize << bit) + near).saturating_sub(16))
}

fn uses_staging(plan: &Plan) -> bool {
    plan.grid.scratch > 0 && !plan.kernel.protocol.polls_data()
}

/// Each block brings up to `vectors` in a round, which its algorithm cuts into parts.
fn assert_rail_fits(grid: &Grid, vectors: u32, layout: &Layout, is_staged: bool) {
    assert_eq!(grid.rail.is_some(), layout.rail_flags.stride > 0);
    let Some(rail::RailPlan { profile, chunks, slots, share, stride, buffers, .. }) = grid.rail
    else {
        return;
    };
    assert!(u64::from(chunks) * u64::from(profile.parts) * u64::from(share) >= vectors.into());
    assert!(stride >= share && (slots == chunks || slots == 2 * profile.stages + 2));
    let place = u64::from(slots) * u64::from(grid.shape.blocks) * u64::from(stride) * 16;
    let used = place * u64::from(profile.places);
    let (staging, both) = (
        layout.staging,
        layout.rail_inbox.offset + 2 * layout.rail_inbox.stride..layout.statistics.offset,
    );
    assert!(used <= buffers.stride.min(1 << 30));
    assert!(both.start <= buffers.offset && buffers.offset + buffers.stride + used <= both.end);
    // A copy may lie in the staging area's of the same parity, if nothing is staged.
    let shared = if is_staged { 0 } else { staging.stride };
    assert!(buffers.offset + used <= staging.offset + shared);
    assert!(buffers.offset + buffers.stride >= staging.offset + 2 * staging.stride - shared);
    assert!(place * u64::from(profile.inbox_places) <= layout.rail_inbox.stride.min(1 << 30));
}

fn assert_ring_fits(grid: &Grid, ranks: u64) {
    let (share, stages) = match (grid.ring, grid.rail) {
        (Some(Ring::InDomain { share, .. }), None) => (share, 0),
        (Some(Ring::CutByRail), Some(rail)) => {
            (rail.share * rail.profile.parts, rail.profile.stages)
        }
        both => panic!("{both:?}"),
    };
    let chunks = grid.pipeline_chunks();
    assert!(chunks >= 1 && u64::from(chunks) * u64::from(share) >= grid.shard.into());
    assert!(chunks == 1 || share.is_multiple_of(8));
    let ring = ring::ring_slots(stages) * ranks * u64::from(share);
    assert!(ring < 1 << 32 && u64::from(grid.scratch) >= ring.min(grid.span.into()));
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 4096, rng_seed: RngSeed::Fixed(40), ..Default::default()
    })]

    #[test]
    fn every_plan_covers_its_message_and_fits_its_machine(
        method in select(Method::all().chain([Method::Auto]).collect::<Vec<_>>()),
        (ranks, max_blocks) in (1..=72usize, 1..=256u32),
        (count, scratch) in (edgy(38), edgy(34)),
        sharing in select(vec![SYMMETRIC, Sharing { in_place: true, ..SYMMETRIC }, Sharing::default()]),
        domains in prop_oneof![Just(1), 2..=4096usize],
        blocks in prop::option::of(0..300u32),
    ) {
        let layout = Layout::new(ranks, domains, scratch.max(Layout::MIN_SCRATCH_BYTES));
        let planner = Planner { domains, layout, ..planner(ranks, max_blocks, 0) };
        let plan = planner.plan(&Request { blocks, ..request(method, count, sharing) }).unwrap();
        let Grid { shape, rounds, span, scratch, .. } = plan.grid;
        let (blocks, span) = (u64::from(shape.blocks), u64::from(span) * 16);
        prop_assert!(rounds >= 1 && u64::from(rounds) * blocks * span >= 2 * count as u64);
        prop_assert!((1..=max_blocks).contains(&shape.blocks));
        prop_assert!(shape.threads.is_multiple_of(32) && (32..=plan.kernel.max_threads()).contains(&shape.threads));
        prop_assert!(span < 1 << 31 && shape.shared_bytes <= 48 << 10);
        let blocks_with_data = blocks.min((2 * count as u64).div_ceil(span.max(1)));
        let area = planner.area_bytes(plan.kernel.protocol.description().area);
        prop_assert!(blocks_with_data * u64::from(scratch) * 16 <= area);
        assert_rail_fits(&plan.grid, plan.grid.shard, &layout, uses_staging(&plan));
        if plan.kernel.has_staging_ring() {
            assert_ring_fits(&plan.grid, ranks as u64);
        }
        prop_assert!(planner.kernels(method, Reduction::Sum, Dtype::Bf16).unwrap().contains(&plan.kernel));
    }

    #[test]
    fn every_batch_across_domains_covers_its_slices_and_fits_its_machine(
        collective in select(vec![Collective::GatherByPull, Collective::ScatterByPush(Dtype::Bf16)]),
        (ranks, domains, max_blocks) in (1..=8usize, 2..=16usize, 1..=256u32),
        (bytes, scratch) in (edgy(32), edgy(34)),
    ) {
        let layout = Layout::new(ranks, domains, scratch.max(Layout::MIN_SCRATCH_BYTES));
        let planner = Planner { domains, layout, ..planner(ranks, max_blocks, 0) };
        let grid = planner.plan_batch(collective, [bytes].into_iter()).unwrap();
        let (rail, blocks) = (grid.rail.unwrap(), u64::from(grid.shape.blocks));
        prop_assert!(u64::from(grid.rounds) * blocks * u64::from(grid.span) * 16 >= bytes as u64);
        prop_assert!(blocks * u64::from(grid.scratch) * 16 <= layout.staging.stride);
        prop_assert!(rail.chunks <= FLAG_STEPS && rail.share.is_multiple_of(8));
        assert_rail_fits(&grid, if bytes > 0 { grid.span * domains as u32 } else { 0 }, &layout, true);
    }

    #[test]
    fn every_fused_plan_covers_whole_rows_and_fits_its_machine(
        method in select(Method::all().chain([Method::Auto]).collect::<Vec<_>>()),
        (ranks, max_blocks) in (prop_oneof![1..=8usize, 1..=72usize], 1..=256u32),
        (tokens, row_vectors, scratch) in (edgy(20), edgy(13), edgy(30)),
        sharing in select(vec![SYMMETRIC, Sharing::default()]),
        domains in prop_oneof![Just(1), 2..=512usize],
    ) {
        let layout = Layout::new(ranks, domains, scratch.max(Layout::MIN_SCRATCH_BYTES));
        let planner = Planner { domains, layout, ..planner(ranks, max_blocks, 0) };
        let row_vectors = row_vectors.clamp(1, 8192) as u64;
        let hidden = 8 * row_vectors as usize;
        let spec = EpilogueSpec { quantizer: Quantizer::Unquantized, ragged: false };
        let fusion = Some(Fusion { hidden, spec, ..NORM });
        let plan = planner.plan(&Request { fusion, ..request(method, tokens * hidden, sharing) }).unwrap();
        prop_assert!(planner.rows_per_part(Dtype::Fp32, hidden) >= 1);
        if !plan.has_second_kernel() {
            let Grid { shape, rounds, span, scratch, batch_rows, block_pieces, step_rows, warp_pieces, .. } = plan.grid;
            let (pieces, run) = (u64::from(batch_rows) * row_vectors.div_ceil(32), u64::from(block_pieces));
            let (batch_rows, blocks) = (batch_rows as usize, pieces.div_ceil(run));
            prop_assert_eq!(rounds as usize, tokens.div_ceil(batch_rows).max(1));
            prop_assert!(blocks <= shape.blocks.into() && shape.blocks <= max_blocks);
            let form = plan.grid.epilogue.unwrap();
            prop_assert!(plan.kernel.protocol.has_epilogue_form(form));
            prop_assert_eq!(step_rows > 0, form == EpilogueForm::RowsInRegisters);
            prop_assert_eq!(warp_pieces > 0, form == EpilogueForm::FastPath);
            if step_rows == 0 {
                prop_assert!(block_pieces <= MAX_RUN_PIECES && pieces * PIECE_STATISTICS_BYTES <= layout.statistics.stride);
            } else {
                prop_assert!(plan.kernel.protocol.holds_rows() && run.is_multiple_of(row_vectors.div_ceil(32)));
                prop_assert!(row_vectors <= 1024 && u64::from(step_rows) * row_vectors.div_ceil(64) * 32 <= shape.threads.into());
            }
            if warp_pieces > 0 {
                prop_assert!(rounds == 1 && warp_pieces <= plan.kernel.fast_path_vectors());
                prop_assert!(row_vectors.div_ceil(32).is_multiple_of(warp_pieces.into()));
                prop_assert_eq!(block_pieces, warp_pieces * shape.threads / 32);
            }
            let ragged = Some(Fusion { hidden, spec: EpilogueSpec { ragged: true, ..spec }, ..NORM });
            let other = planner.plan(&Request { fusion: ragged, ..request(method, tokens * hidden, sharing) });
            prop_assert!(other.unwrap().grid == plan.grid && shape.shared_bytes <= 48 << 10);
            let start = |piece: u64| piece / row_vectors.div_ceil(32) * row_vectors + piece % row_vectors.div_ceil(32) * 32;
            prop_assert!((0..blocks).all(|b| start(pieces.min((b + 1) * run)) - start(b * run) <= span.into()));
            prop_assert!(blocks * u64::from(scratch) * 16 <= planner.area_bytes(plan.kernel.protocol.description().area));
            assert_rail_fits(&plan.grid, plan.grid.shard, &layout, uses_staging(&plan));
        }
    }
}

#[test]
fn blocks_that_share_rows_never_wait_for_more_of_their_grid_than_is_sure_to_start() {
    let planner = Planner { sure_blocks: 9, ..planner(7, 18, 96 << 20) };
    let grid_of = |method, tokens: u32, hidden: u32| {
        let fusion = Some(Fusion { hidden: hidden as usize, ..NORM });
        let plain = request(method, (tokens * hidden) as usize, Sharing::default());
        planner.plan(&Request { fusion, ..plain }).unwrap().grid
    };
    for method in [Method::OneShotLl, Method::TwoShotLl, Method::OneShot, Method::TwoShot] {
        for tokens in [1, 2, 3, 9, 129, 2000] {
            for hidden in [2880, 4096, 7168, 32_768, 65_536] {
                let Grid { rounds, batch_rows, block_pieces, .. } = grid_of(method, tokens, hidden);
                let row_pieces = hidden.div_ceil(256);
                let blocks = (batch_rows * row_pieces).div_ceil(block_pieces);
                let last_awaited = |block: u32| {
                    let end = ((block + 1) * block_pieces).next_multiple_of(row_pieces);
                    ((end - 1) / block_pieces).min(blocks - 1)
                };
                for block in 0..blocks {
                    let last = (0..rounds).fold(block, |last, _| last_awaited(last));
                    assert!(
                        last - block < 9,
                        "{method}, {tokens} x {hidden}: {block} needs {last}"
                    );
                }
            }
        }
    }
    // Where rows are short beside the grid, it keeps all of its SMs.
    assert_eq!(grid_of(Method::TwoShotLl, 9, 4096).shape.blocks, 18);
}

#[test]
fn a_sharded_grid_covers_each_ranks_rows_and_fits_the_workspace() {
    let sizes = [0, 1, 7, 512, 100_000].into_iter();
    for (tokens, hidden) in sizes.flat_map(|own| [8, 2880, 65_536].map(|hidden| (own, hidden))) {
        for (ranks, scratch) in [(1, 1 << 20), (3, 1 << 20), (8, 96 << 20), (72, 96 << 20)] {
            let planner = planner(ranks, 132, scratch);
            let fusion = Some(Fusion { hidden, is_sharded: true, ..NORM });
            let [direct, plan] = [SYMMETRIC.output, None].map(|output| {
                let plain = request(Method::Auto, tokens * hidden, Sharing { output, ..SYMMETRIC });
                planner.plan(&Request { fusion, ..plain }).unwrap()
            });
            let fits_a_run = |rows: u32| rows * (hidden as u32).div_ceil(256) <= MAX_RUN_PIECES;
            let Grid { shape, rounds, scratch, batch_rows, .. } = direct.grid;
            assert_eq!((rounds, scratch, direct.has_second_kernel()), (1, 0, false), "{direct}");
            assert!(fits_a_run(batch_rows) && shape.blocks <= 132, "{direct}");

            let (row, room) = (2 * hidden as u64, planner.layout.staging.stride);
            assert_eq!(plan.has_second_kernel(), ranks as u64 * row > room, "{plan}");
            if plan.has_second_kernel() {
                continue;
            }
            let Grid { shape, rounds, shard, scratch, batch_rows, .. } = plan.grid;
            assert!((rounds * shape.blocks * batch_rows) as usize >= tokens.div_ceil(ranks));
            assert!(u64::from(batch_rows) * row <= 16 * u64::from(shard));
            assert!(fits_a_run(batch_rows));
            assert!(16 * u64::from(shape.blocks * scratch) <= room && shape.blocks <= 132);
        }
    }
}
