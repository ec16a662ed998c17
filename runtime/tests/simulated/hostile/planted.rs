//! Protocol bugs, each planted in the real source of the kernels, that the hostile simulator must catch.

use symheap::{BarrierMode, Method};

use super::{
    ordinary::{fast_rails, rail_pipelines, staging_rings},
    scenario::{Kind, Scenario},
};

const SCHEDULES: u64 = 40;

/// A bug's name, where it shows, the edit that plants it, and what the finding must say.
type Bug = (&'static str, Scenario, [&'static str; 3], &'static str);

fn direct(method: Method) -> Scenario {
    Scenario::of(Kind::Sum(method), true)
}

fn staged(method: Method) -> Scenario {
    Scenario::of(Kind::Sum(method), false)
}

fn all_are_caught(bugs: &[Bug]) {
    let missed = bugs.iter().filter_map(|&(name, scenario, edit, expected)| {
        assert_eq!(scenario.first_failure(0..1), None, "without {name}");
        let finding = Scenario { edit: Some(edit), ..scenario }.first_failure(0..SCHEDULES);
        println!("{name}: {finding:?}");
        let is_caught = finding
            .as_ref()
            .is_some_and(|finding| expected.split('|').any(|part| finding.contains(part)));
        (!is_caught).then(|| format!("{name}: {finding:?}"))
    });
    let missed: Vec<String> = missed.collect();
    assert!(missed.is_empty(), "{}", missed.join("\n"));
}

#[test]
#[rustfmt::skip]
fn bugs_in_flags_and_fences_are_caught() {
    const BARRIER: &str = "prims/barrier.cuh";
    let switch = Scenario { switch: true, ..staged(Method::TwoShotMultimem) };
    all_are_caught(&[
        ("a weakened release", direct(Method::TwoShot),
            [BARRIER, "signal<Fabric, kOrder>(round, phase,", "signal<Fabric, Order::kRelaxed>(round, phase,"], "at prims/multicast.cuh:"),
        ("a dropped acquire", staged(Method::OneShot),
            [BARRIER, "load_flag<kOrder>(flag)", "load_flag<Order::kRelaxed>(flag)"], "after the write at prims/transform.cuh:"),
        ("a release before the block has met", staged(Method::OneShot),
            [BARRIER, "if constexpr (kOrder == Order::kRelease) __syncthreads();", ""], "race"),
        ("an acquire that the block does not wait for", direct(Method::OneShot),
            [BARRIER, "return __syncthreads_and(arrived);", "return arrived;"], "race"),
        ("the last rank is not awaited", direct(Method::TwoShot),
            [BARRIER, "sender < kRanks && arrived", "sender + 1 < kRanks && arrived"], "race"),
        ("blocks share a flag", Scenario { scale: 8, ..direct(Method::TwoShot) },
            [BARRIER, "phase * kMaxBlocks + blockIdx.x", "phase * kMaxBlocks"], "race"),
        ("phases share a flag", direct(Method::TwoShot),
            [BARRIER, "phase * kMaxBlocks + blockIdx.x", "blockIdx.x"], "race"),
        ("a flag of too narrow a scope", staged(Method::OneShot),
            ["arch/sim.cuh", "kSignal, kOrder, sim::Reach::kSystem", "kSignal, kOrder, sim::Reach::kGpu"], "race"),
        ("a dropped alias fence", switch,
            ["prims/multicast.cuh", "{ fence_alias(); }", "{}"], "no Multicast proxy fence"),
        ("a dropped bulk fence", staged(Method::OneShotTma),
            ["all_reduce/one_shot_tma.cuh", "fence_bulk();", ""], "no Bulk proxy fence"),
        ("a dropped dependency wait", direct(Method::TwoShot),
            ["prims/call.cuh", "wait_for_previous_kernel();", ""], "before the wait for the previous kernel"),
        ("a head start before the dependency wait", staged(Method::OneShotLl),
            ["prims/call.cuh", "preload_arguments(all);", "head_start.load();"], "before the wait for the previous kernel"),
        ("a tree's release is weakened", staged(Method::DoubleTree),
            ["all_reduce/double_tree.cuh", "store_flag<Order::kRelease>", "store_flag<Order::kRelaxed>"], "race"),
    ]);
}

#[test]
#[rustfmt::skip]
fn bugs_in_the_staging_ring_are_caught() {
    const RING: &str = "all_reduce/staging_ring.cuh";
    let [in_domain, _, on_rails, _] = staging_rings()[..] else { unreachable!() };
    all_are_caught(&[
        ("a slot too few", in_domain, [RING, "lag() + 4", "lag() + 3"], "race"),
        ("sums are copied out a tick early", in_domain, [RING, "return 2 + (", "return 1 + ("], "race"),
        ("the rail's stages are forgotten", on_rails, [RING, "round_.args.flow.stages", "0"], "race"),
        ("a peer that is a tick ahead is not heard", in_domain,
            [RING, " || seen == token_at(round_, tick + 1)", ""], "deadlock"),
    ]);
}

#[test]
#[rustfmt::skip]
fn bugs_in_barriers_and_buffer_reuse_are_caught() {
    const INBOX: &str = "prims/inbox.cuh";
    all_are_caught(&[
        ("a dropped entry barrier", direct(Method::TwoShot),
            ["all_reduce/operands.cuh", "round.index > 0 ||", "true ||"], "race"),
        ("a dropped exit barrier", direct(Method::OneShot),
            ["all_reduce/one_shot.cuh", "return Operands::kStaged ||", "return true ||"], "race"),
        ("sums are collected too early", Scenario::of(Kind::Fused(Method::TwoShot), false),
            ["all_reduce/two_shot.cuh", "if (!barrier<Unicast>(round, kExit)) return false;", ""], "race"),
        ("one copy of the staging area", staged(Method::OneShot),
            ["prims/call.cuh", "(epoch & 1) * stride", "0"], "race|deadlock"),
        ("an epoch that a replay does not advance", Scenario::of(Kind::Barrier(BarrierMode::Hybrid), true),
            ["prims/call.cuh", "body(counters.epoch,", "body(0,"], "race"),
        ("an inbox that is not emptied", staged(Method::OneShotLl),
            [INBOX, "if (slot(n).is_posted) store_vec(", "if (false) store_vec("], "wrong result"),
        ("the wrong slot is emptied", staged(Method::OneShotLl),
            [INBOX, "store_vec(slot(n).address,", "store_vec(slot(n).address + 1,"], "race"),
        ("only a vector's first word is awaited", staged(Method::OneShotLl),
            ["prims/sentinel.cuh", "const u32 word : messages[n].word", "const u32 word = messages[n].word[0]; word > highest;"], "wrong result"),
        ("no barrier between an inbox's rounds", Scenario { scale: 40, ..staged(Method::OneShotLl) },
            [INBOX, "return is_last ||", "return true ||"], "race"),
        ("own sums are read before the block has met", Scenario { block_threads: 64, ..staged(Method::TwoShotLl) },
            ["fast_path/two_shot.cuh", "!__syncthreads_and(is_made)", "!is_made"], "wrong result"),
        ("tickets are not used up", Scenario { scale: 12, ..direct(Method::TwoShot) },
            ["prims/tiles.cuh", "tickets, tiles - 1)", "tickets, ~0u)"], "wrong result"),
        ("a gather into an output that is still in use", Scenario::of(Kind::Gather, true),
            ["all_gather/push.cuh", "if (args.needs_entry &&", "if (false &&"], "race"),
        ("a scatter lets its input go too early", Scenario::of(Kind::Scatter, true),
            ["reduce_scatter/pull.cuh", "return barrier<Fabric>(round, kExit);", "return true;"], "race"),
    ]);
}

#[test]
#[rustfmt::skip]
fn bugs_on_the_network_and_in_epilogues_are_caught() {
    let (rails, barrier) = (direct(Method::TwoShot).across(2, 2).by("signals"), Scenario::of(Kind::Barrier(BarrierMode::Hybrid), true).across(2, 2));
    all_are_caught(&[
        ("a put before the block has met", rails,
            ["prims/rail.cuh", "!__syncthreads_and(stage == 0 ?", "!(stage == 0 ?"], "race"),
        ("a rail's acquire is dropped", rails,
            ["prims/rail.cuh", "load_flag<Order::kAcquire>", "load_flag<Order::kRelaxed>"], "race"),
        ("a put's source is reused early", rails.across(4, 1).by("signals,exchange,radix=2"),
            ["prims/rail_sum.cuh", "chunk_.own(sum_.to)", "chunk_.own(sum_.own)"], "still in flight"),
        ("a dropped quiet", barrier,
            ["barrier/barrier.cuh", "threadIdx.x != 0 ||", "true ||"], "still in flight"),
        ("peers read what a NIC wrote", Scenario::of(Kind::Gather, true).across(2, 2).by("signals"),
            ["all_gather/pull.cuh", "pull_parts(slices, parts);\n    }", "pull_parts(slices, round.current(round.args.rail.buffers));}"],
            "what a NIC wrote to another GPU"),
        ("a barrier that skips its domain", barrier,
            ["barrier/barrier.cuh", "if constexpr (kFlat)", "if constexpr (true)"], "race"),
        ("a row's statistic is never posted", Scenario { scale: 5, ..Scenario::of(Kind::Fused(Method::TwoShot), true) },
            ["epilogue/row_totals.cuh", "if (!run_.owns(", "if (piece % 2 == 0 && !run_.owns("], "deadlock"),
    ]);
}

#[test]
#[rustfmt::skip]
fn bugs_in_packets_and_pipelines_are_caught() {
    const SUM: &str = "prims/rail_sum.cuh";
    let (packets, signals) = (rail_pipelines()[0], rail_pipelines()[1]);
    all_are_caught(&[
        ("the stamp is taken for the whole packet", packets,
            [SUM, "if (!are_whole(terms, kDepth * kTerms)) return false;", ""], "still in flight|wrong result"),
        ("a packet is read with plain loads", packets,
            [SUM, "load_vec_relaxed(at)", "load_vec(at)"], "still in flight"),
        ("a packet is not emptied", packets,
            [SUM, "if (term != sum_.own_turn &&", "if (false &&"], "race|wrong result"),
        ("a packet has no stamp", packets,
            ["prims/rail.cuh", "if (stage == 0) chunk.add_stamps();", ""], "deadlock"),
        ("the fast path leaves a stamp behind", fast_rails()[0],
            ["fast_path/rail.cuh", "if (arrived) store_vec(", "if (false) store_vec("], "race|deadlock|wrong result"),
        ("the first block sends for all", packets,
            ["prims/rail.cuh", "is_last_block_at(counter)", "blockIdx.x == 0"], "race"),
        ("the ring is one slot short", signals,
            ["prims/rail_chunk.cuh", "number % round.args.flow.slots", "number % least(3u, round.args.flow.slots)"], "race|deadlock"),
    ]);
}
