//! The scenarios that correct kernels must pass. SYMHEAP_SCHEDULES sets the number of schedules for each.

use std::ops::Range;

use symheap::{BarrierMode, Method};

use super::scenario::{Kind, Scenario};

/// Makes each list of scenarios a test, and a part of `all`.
macro_rules! tests {
    ($($test:ident: $list:ident,)*) => {
        $(
            #[test]
            fn $test() {
                all_pass($list());
            }
        )*

        pub fn all() -> Vec<Scenario> {
            [$($list()),*].concat()
        }
    };
}

tests! {
    every_method_passes: methods,
    hardware_multicast_passes: through_a_switch,
    the_fast_path_and_the_general_one_work_together: mixed_paths,
    an_empty_call_keeps_ranks_together: empty_calls,
    tiles_that_are_drawn_by_ticket_pass: tickets,
    pooled_operands_pass: pools,
    the_fast_path_among_nine_ranks_passes: wide_domains,
    the_fast_path_across_domains_passes: fast_rails,
    an_epilogue_alone_in_its_domain_passes: lone_epilogues,
    messages_of_several_rounds_pass: several_rounds,
    staging_that_laps_its_ring_passes: staging_rings,
    pipelines_of_several_chunks_pass: pipelines,
    every_method_passes_across_domains: across_domains,
    several_blocks_pass_across_domains: blocks_across_domains,
    every_schedule_passes_with_packets: packet_schedules,
    every_schedule_passes_with_signals: signalled_schedules,
    pipelines_that_lap_their_ring_pass: rail_pipelines,
    gathers_and_scatters_pass_in_every_form: batches_across_domains,
    epilogues_pass: epilogues,
    sharded_residuals_pass: sharded_residuals,
    sums_after_experts_pass: after_experts,
    the_other_collectives_pass: other_collectives,
    broadcasts_and_reduces_pass: rooted,
    all_to_alls_pass: all_to_alls,
    sends_and_receives_pass: transfers,
    kernels_that_are_not_collectives_pass: other_kernels,
}

pub fn seeds() -> Range<u64> {
    0..std::env::var("SYMHEAP_SCHEDULES").map_or(4, |count| count.parse().unwrap())
}

fn all_pass(scenarios: Vec<Scenario>) {
    let failures: Vec<String> = scenarios
        .into_iter()
        .filter_map(|own| Some(format!("{own:?}\n  {}", own.first_failure(seeds())?)))
        .collect();
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}

fn on_both_memories(kinds: impl Iterator<Item = Kind>) -> impl Iterator<Item = Scenario> {
    kinds.flat_map(|kind| [true, false].map(|symmetric| Scenario::of(kind, symmetric)))
}

fn methods() -> Vec<Scenario> {
    on_both_memories(Method::all().map(Kind::Sum)).collect()
}

fn through_a_switch() -> Vec<Scenario> {
    let methods = Method::all().filter(|method| method.uses_multicast());
    let slices = [Kind::Gather, Kind::Scatter].map(|kind| Scenario::of(kind, true));
    on_both_memories(methods.map(Kind::Sum))
        .chain(slices)
        .map(|own| Scenario { switch: true, ..own })
        .collect()
}

fn mixed_paths() -> Vec<Scenario> {
    let kinds =
        [Method::OneShotLl, Method::TwoShotLl].map(|own| [Kind::Sum(own), Kind::Fused(own)]);
    let scenarios = kinds.into_iter().flatten().map(|kind| Scenario::of(kind, false));
    scenarios.map(|own| Scenario { skewed_ranks: 1, block_threads: 64, ..own }).collect()
}

fn empty_calls() -> Vec<Scenario> {
    let empty =
        Scenario { has_empty_call: true, ..Scenario::of(Kind::Sum(Method::OneShotLl), false) };
    vec![empty, Scenario { skewed_ranks: 3, ..empty }, empty.across(2, 2)]
}

fn tickets() -> Vec<Scenario> {
    let kinds = [Kind::Sum(Method::TwoShot), Kind::Broadcast, Kind::Reduce, Kind::Gather];
    kinds.map(|kind| Scenario { scale: 12, ..Scenario::of(kind, true) }).into()
}

fn pools() -> Vec<Scenario> {
    let of = |kind| Scenario { is_pooled: true, block_threads: 64, ..Scenario::of(kind, true) };
    let sum = Scenario { has_empty_call: true, ..of(Kind::Sum(Method::TwoShot)) };
    vec![sum, sum.across(2, 2), of(Kind::Fused(Method::TwoShot))]
}

/// More ranks than the fast path adds at once.
fn wide_domains() -> Vec<Scenario> {
    let of = |method| Scenario::of(Kind::Sum(method), false).across(1, 9);
    vec![of(Method::OneShotLl), Scenario { skewed_ranks: 1, ..of(Method::TwoShotLl) }]
}

fn several_rounds() -> Vec<Scenario> {
    let scales = [
        (Method::OneShotLl, 14),
        (Method::TwoShotLl, 20),
        (Method::TwoShot, 40),
        (Method::DoubleTree, 30),
    ];
    scales
        .map(|(method, scale)| Scenario { scale, ..Scenario::of(Kind::Sum(method), false) })
        .into()
}

/// The first has more chunks than a flag has steps.
pub fn staging_rings() -> Vec<Scenario> {
    let of = |method, scale| Scenario {
        scale,
        blocks: Some(1),
        scratch_bytes: 512 << 10,
        ..Scenario::of(Kind::Sum(method), false).across(1, 2)
    };
    vec![
        of(Method::TwoShot, 130),
        Scenario { switch: true, skewed_ranks: 1, ..of(Method::TwoShotMultimem, 60) },
        Scenario { blocks: Some(2), ..of(Method::TwoShot, 6).across(2, 2).by("signals,chunks=18") },
        of(Method::TwoShot, 6).across(3, 2).by("packets,circulant,chunks=12"),
    ]
}

/// Both trees, each with a rank between the root and a leaf.
fn pipelines() -> Vec<Scenario> {
    let tree = Scenario::of(Kind::Sum(Method::DoubleTree), false).across(1, 4);
    vec![Scenario { blocks: Some(2), chunk_vectors: Some(16), ..tree }]
}

fn across_domains() -> Vec<Scenario> {
    let scenarios = Method::all()
        .zip([true, false].into_iter().cycle())
        .map(|(method, symmetric)| Scenario::of(Kind::Sum(method), symmetric).across(2, 2));
    scenarios.chain([Scenario::of(Kind::Sum(Method::TwoShot), true).across(3, 1)]).collect()
}

/// Left to itself, the plan gives messages this small one block.
fn blocks_across_domains() -> Vec<Scenario> {
    [Method::TwoShot, Method::OneShotLl, Method::DoubleTree]
        .map(|method| Scenario {
            blocks: Some(2),
            ..Scenario::of(Kind::Sum(method), true).across(2, 2)
        })
        .into()
}

/// Skewed ranks take the general path beside the others.
pub fn fast_rails() -> Vec<Scenario> {
    let [one_shot, two_shot] = [Method::OneShotLl, Method::TwoShotLl]
        .map(|method| Scenario::of(Kind::Sum(method), false).by("exchange,packets,radix=8"));
    vec![
        one_shot.across(3, 1),
        Scenario { has_empty_call: true, skewed_ranks: 1, ..one_shot.across(2, 2) },
        Scenario { blocks: Some(2), skewed_ranks: 1, ..two_shot.across(2, 2) },
        Scenario { has_empty_call: true, ..two_shot.across(2, 2) },
        Scenario { kind: Kind::Fused(Method::OneShotLl), ..one_shot.across(2, 1) },
    ]
}

/// Other threads run the epilogue than wrote its sums.
fn lone_epilogues() -> Vec<Scenario> {
    let fused = Scenario { kind: Kind::Fused(Method::TwoShot), block_threads: 64, ..lone_sum(2) };
    vec![fused, fused.across(3, 1).by("signals,circulant,radix=2")]
}

fn lone_sum(domains: usize) -> Scenario {
    Scenario::of(Kind::Sum(Method::TwoShot), false).across(domains, 1)
}

/// Odd numbers of domains, so that runs are uneven. Nine are more than a sum loads at once.
fn schedules([exchange, in_pairs, doubling, direct, halving]: [&'static str; 5]) -> Vec<Scenario> {
    let on_two_blocks = |domains, rail| Scenario { blocks: Some(2), ..lone_sum(domains).by(rail) };
    vec![
        Scenario { has_empty_call: true, ..on_two_blocks(3, exchange) },
        lone_sum(3).by(in_pairs),
        lone_sum(3).by(doubling),
        on_two_blocks(3, direct),
        lone_sum(9).by(direct),
        lone_sum(5).by(halving),
    ]
}

fn packet_schedules() -> Vec<Scenario> {
    schedules([
        "packets,exchange,radix=8",
        "packets,exchange,radix=2",
        "packets,doubling",
        "packets,circulant,radix=64",
        "packets,circulant,radix=2",
    ])
}

fn signalled_schedules() -> Vec<Scenario> {
    let mut all = schedules([
        "signals,exchange,radix=8",
        "signals,exchange,radix=2",
        "signals,doubling",
        "signals,circulant,radix=64",
        "signals,circulant,radix=2",
    ]);
    all.push(Scenario { kind: Kind::Sum(Method::DoubleTree), ..lone_sum(4) });
    all
}

pub fn rail_pipelines() -> Vec<Scenario> {
    let of =
        |kind, symmetric| Scenario { blocks: Some(2), scale: 3, ..Scenario::of(kind, symmetric) };
    let [sum, fused] = [Kind::Sum, Kind::Fused].map(|kind| kind(Method::TwoShot));
    vec![
        of(sum, true).across(2, 2).by("packets,exchange,chunks=10"),
        of(sum, true).across(2, 1).by("signals,exchange,chunks=10"),
        Scenario { scale: 4, ..of(sum, false).across(3, 1).by("packets,circulant,chunks=9") },
        Scenario { scale: 4, ..of(sum, true).across(3, 1).by("signals,circulant,chunks=9") },
        of(Kind::Sum(Method::TwoShotMultimemSt), false).across(2, 2).by("chunks=3"),
        of(fused, false).across(2, 1).by("chunks=3"),
        of(fused, false).across(2, 2).by("chunks=3"),
        // Several rounds.
        Scenario { scale: 40, ..of(sum, false).across(2, 1).by("packets,chunks=1") },
    ]
}

fn batches_across_domains() -> Vec<Scenario> {
    let forms = |kind| {
        let of = |domains, size, rail| Scenario::of(kind, false).across(domains, size).by(rail);
        [
            of(2, 2, "packets,chunks=6"),
            Scenario { scale: 2, ..of(2, 2, "signals,chunks=6") },
            Scenario { has_empty_call: true, ..of(5, 1, "packets,radix=2") },
            // Three rounds, of which the last is shorter, so that its blocks' shares lie elsewhere.
            Scenario { scale: 29, ..of(2, 1, "chunks=1") },
        ]
    };
    [Kind::Gather, Kind::Scatter].into_iter().flat_map(forms).collect()
}

fn epilogues() -> Vec<Scenario> {
    let methods = [
        Method::OneShot,
        Method::OneShotLl,
        Method::TwoShot,
        Method::TwoShotLl,
        Method::DoubleTree,
    ];
    // Five rows, so that blocks share some.
    let scenarios =
        methods.map(|method| Scenario { scale: 5, ..Scenario::of(Kind::Fused(method), true) });
    let in_one_pass = Scenario { block_threads: 64, scale: 6, ..scenarios[2] };
    scenarios.into_iter().chain([in_one_pass]).collect()
}

fn sharded_residuals() -> Vec<Scenario> {
    let of =
        |method, symmetric| Scenario { scale: 5, ..Scenario::of(Kind::Sharded(method), symmetric) };
    let in_place = |method| Scenario::of(Kind::ShardedInPlace(method), true);
    vec![
        // Two rounds.
        Scenario { scale: 40, block_threads: 64, ..of(Method::TwoShot, true) },
        of(Method::TwoShot, false),
        Scenario { switch: true, ..of(Method::TwoShotMultimem, false) },
        of(Method::TwoShot, true).across(2, 2),
        // Two turns in one round.
        Scenario { scale: 390, block_threads: 64, blocks: Some(1), ..in_place(Method::TwoShot) },
        Scenario { scale: 5, switch: true, ..in_place(Method::TwoShotMultimem) },
    ]
}

/// Flag-in-data loads its first vectors before the call's own block barrier. In a run that starts
/// with a row's short last piece, other threads have written those.
fn after_experts() -> Vec<Scenario> {
    let of = |method| Scenario {
        scale: 5,
        block_threads: 64,
        ..Scenario::of(Kind::AfterExperts(method), false)
    };
    vec![of(Method::TwoShot), of(Method::TwoShotLl)]
}

fn other_collectives() -> Vec<Scenario> {
    let sessions = [true, false].map(|copies| Kind::Session { copies });
    let others =
        sessions.into_iter().chain([BarrierMode::Hybrid, BarrierMode::Flat].map(Kind::Barrier));
    let scenarios = on_both_memories([Kind::Gather, Kind::Scatter].into_iter())
        .chain(others.map(|kind| Scenario::of(kind, true)));
    scenarios.flat_map(|own| [own, own.across(3, 2)]).collect()
}

/// Each also with a first call of several rounds.
fn rooted() -> Vec<Scenario> {
    let scenarios = on_both_memories([Kind::Broadcast, Kind::Reduce].into_iter());
    let scale = |own: Scenario| if own.symmetric { 1 } else { 40 };
    scenarios.flat_map(|own| [Scenario { scale: scale(own), ..own }, own.across(2, 2)]).collect()
}

fn all_to_alls() -> Vec<Scenario> {
    let [equal, counted] = [Kind::AllToAll, Kind::AllToAllV].map(|kind| Scenario::of(kind, false));
    vec![
        Scenario { symmetric: true, ..equal },
        Scenario { scale: 14, skewed_ranks: 1, ..equal },
        equal.across(2, 2),
        Scenario { has_empty_call: true, block_threads: 64, ..counted },
    ]
}

/// The longer ones go round their slots several times.
fn transfers() -> Vec<Scenario> {
    let ring = Scenario { scale: 50, has_empty_call: true, ..Scenario::of(Kind::Ring, false) };
    vec![
        ring,
        Scenario { symmetric: true, scale: 2, skewed_ranks: 1, ..ring },
        Scenario { scale: 20, ..ring.across(3, 1) },
    ]
}

fn other_kernels() -> Vec<Scenario> {
    vec![
        Scenario { switch: true, ..Scenario::of(Kind::OwnKernel, true) },
        Scenario::of(Kind::SelfTest, true).across(3, 1),
    ]
}

#[track_caller]
fn assert_caught(scenario: Scenario, edit: [&'static str; 3]) {
    let finding = Scenario { edit: Some(edit), ..scenario }.first_failure(seeds());
    assert!(finding.as_ref().is_some_and(|own| own.contains("race")), "{finding:?}");
}

#[test]
fn a_wait_that_takes_an_earlier_chunk_for_its_own_is_caught() {
    assert_caught(
        pipelines()[0],
        ["all_reduce/double_tree.cuh", "phase, sender, {step})", "phase, sender)"],
    );
}

#[test]
fn a_wait_that_takes_another_chunks_put_for_its_own_is_caught() {
    for (part, instead) in [(" + chunk.slot)", ")"), ("chunk.number / round_.args.flow.slots", "0")]
    {
        assert_caught(rail_pipelines()[1], ["prims/rail.cuh", part, instead]);
    }
}

#[test]
fn a_grid_that_is_not_all_resident_deadlocks_and_its_seed_repeats_that() {
    let cramped =
        Scenario { resident_blocks: 1, scale: 8, ..Scenario::of(Kind::Sum(Method::TwoShot), true) };
    let failure = cramped.first_failure(0..20).unwrap();
    let (seed, finding) = failure.strip_prefix("seed ").unwrap().split_once(": ").unwrap();
    assert!(finding.starts_with("deadlock"), "{failure}");
    let seed: u64 = seed.parse().unwrap();
    assert_eq!(cramped.first_failure(seed..seed + 1), Some(failure));
}
