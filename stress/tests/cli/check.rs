use serde_json::json;
use symheap::Method;

use crate::harness::{Folder, stress};

const QUICK: &str = "--iters 1 --verify-shapes 5 --verify-hang 15 --straggler-max-ms 1";

#[test]
fn sixteen_ranks_pass_and_say_what_really_ran() {
    let run = stress(16, &format!("--method two_shot_multimem --simulate-straggler {QUICK}"));
    let report = run.ends(0, "pass");
    assert!(run.stdout.starts_with("Simulating"), "{}", run.stdout);
    assert!(run.stdout.contains("Multicast is emulated"));
    assert_eq!(run.stdout.matches("PASS").count(), 1);
    let expected = json!({
        "schema": 1, "backend": "sim", "world_size": 16, "domains": 1, "multicast": "emulated",
        "methods_run": ["two_shot_multimem"], "calls_checked": 20, "verdict": null,
    });
    for (key, value) in expected.as_object().unwrap() {
        assert_eq!(&report[key], value, "{key}");
    }
}

/// Every pair of world size, type and --graph, with all methods.
#[test]
fn all_methods_pass_with_stragglers_and_across_the_wrap() {
    let graph = "--graph --max-nbytes 160K";
    for (ranks, dtype, flags) in [
        (1, "fp16", graph),
        (2, "fp32", ""),
        (2, "bf16", graph),
        (3, "fp16", ""),
        (3, "fp32", graph),
        (5, "bf16", "--max-sms 2"),
        (8, "fp16", graph),
        (16, "bf16", "--max-nbytes 32K"),
    ] {
        let calls =
            "--iters 1 --verify-shapes 1 --verify-hang 5 --simulate-straggler --straggler-max-ms 1";
        let epoch = u64::MAX - 30;
        let run = stress(
            ranks,
            &format!("--method all --dtype {dtype} --start-epoch {epoch} {calls} {flags}"),
        );
        let report = run.ends(0, "pass");
        assert_eq!(report["methods_run"], json!(Method::all().collect::<Vec<_>>()));
        assert_eq!(report["calls_checked"], 66 * if flags == graph { 3 } else { 1 });
    }
}

#[test]
fn mpi_serves_as_a_reference_and_nccl_needs_a_gpu() {
    stress(3, &format!("--reference mpi --method two_shot,double_tree {QUICK}")).ends(0, "pass");
    stress(2, "--reference nccl").ends(5, "unsupported");
}

#[test]
fn one_rank_needs_no_launcher_and_auto_names_real_methods() {
    let run = stress(1, &format!("--debug --stress --alignment 8 {QUICK}"));
    let report = run.ends(0, "pass");
    assert_eq!(report["multicast"], "unused");
    let methods = report["methods_run"].as_array().unwrap();
    assert!(!methods.is_empty() && !methods.contains(&json!("auto")));
}

#[test]
fn wrong_outputs_are_caught_by_exact_and_by_bounded_checks() {
    for method in ["two_shot", "two_shot_multimem"] {
        for (kind, call) in [("corrupt", 0), ("drop_rank", 3), ("swap_shards", 9), ("stale", 19)] {
            let run =
                stress(3, &format!("--method {method} --inject {kind}:rank=1,call={call} {QUICK}"));
            let report = run.ends(1, "wrong_result");
            let verdict = &report["verdict"];
            assert_eq!(
                (&verdict["kind"], &verdict["culprits"]),
                (&json!("wrong_output"), &json!([1]))
            );
            assert_eq!((&verdict["call"], &report["calls_checked"]), (&json!(call), &json!(call)));
            assert_ne!(verdict["evidence"]["expected"], verdict["evidence"]["actual"]);
            assert_eq!(run.stderr.matches("seed 40").count(), 1, "{}", run.stderr);
            assert!(report["replay"].as_str().unwrap().starts_with("mpirun -np 3 "));
        }
    }
}

#[test]
fn a_failed_check_saves_inputs_that_apply_sums_to_the_expected_bits() {
    let folder = Folder::new();
    let run =
        folder.stress(3, &format!("--method two_shot --inject corrupt:rank=2,call=1 {QUICK}"));
    let evidence = &run.ends(1, "wrong_result")["verdict"]["evidence"];
    let inputs = evidence["inputs"].as_str().unwrap();
    folder
        .stress(3, &format!("apply --method two_shot --input {inputs} --output out"))
        .ends(0, "pass");
    let (_, sums) = crate::apply::read(&folder.path("out"));
    let at = 2 * evidence["index"].as_u64().unwrap() as usize;
    assert_eq!(evidence["expected"], u16::from_le_bytes([sums[at], sums[at + 1]]));
}

#[test]
fn a_switch_may_truncate_or_answer_each_rank_differently() {
    for (switch, rounding, warnings) in
        [("nearest", "nearest", 0), ("truncating", "truncated", 0), ("erratic", "truncated", 1)]
    {
        let flags = "--method one_shot_multimem,two_shot_multimem --iters 1 --verify-hang 0";
        let run = stress(4, &format!("{flags} --simulated-switch {switch}"));
        let report = run.ends(0, "pass");
        assert_eq!([&report["multicast"], &report["multicast_rounding"]], ["emulated", rounding]);
        assert_eq!(run.stderr.matches("different bits").count(), warnings, "{}", run.stderr);
        assert_eq!(report["warnings"].as_array().unwrap().len(), warnings);
    }
}

#[test]
fn a_straggler_is_late_in_many_calls_and_not_just_for_long() {
    let stragglers = |flags: &str| {
        let calls =
            "--method two_shot --iters 1 --verify-shapes 0 --verify-hang 20 --max-nbytes 1K";
        stress(2, &format!("{calls} {flags}")).ends(0, "pass")["stragglers"].clone()
    };
    assert_eq!(stragglers("--inject slow:rank=1,call=19,ms=300"), json!([]));
    // The delay stands out from the time slices of a machine that other tests keep busy.
    assert_eq!(stragglers("--inject slow:rank=1,call=0,ms=100")[0]["rank"], 1);
}

#[test]
fn several_faults_are_all_planted_also_on_one_rank_or_at_one_call() {
    const CHECK: &str = "--method two_shot --iters 1 --verify-shapes 5 --verify-hang 0";
    const GATHER: &str = "all-gather --no-bench --num-ops 10 --num-stress-iterations 1";
    for (command, faults, culprits) in [
        (CHECK, "corrupt:rank=0,call=4 stale:rank=1,call=4 corrupt:rank=0,call=4", json!([0, 1])),
        (CHECK, "corrupt:rank=1,call=4 slow:rank=1,call=4,ms=1", json!([1])),
        (GATHER, "corrupt:rank=0,call=4 corrupt:rank=1,call=4", json!([0, 1])),
        ("barrier --iters 9", "corrupt:rank=1,call=4 corrupt:rank=1,call=7", json!([1])),
    ] {
        let run = stress(2, &format!("{command} --inject {}", faults.replace(' ', " --inject ")));
        let verdict = &run.ends(1, "wrong_result")["verdict"];
        assert_eq!((&verdict["culprits"], &verdict["call"]), (&culprits, &json!(4)), "{faults}");
    }
    let slow = "--inject slow:rank=1,call=0,ms=600";
    stress(2, &format!("--timeout 1 {slow} {slow}")).is_refused("would be a hang");
}

const FEW: &str = "--iters 1 --verify-shapes 4 --verify-hang 4 --max-nbytes 96K";

#[test]
fn every_collective_passes_in_graphs_with_stragglers_in_one_domain_and_in_two() {
    for (ranks, flags) in
        [(3, "-o avg -d bf16,int64 -r 2"), (4, "-o prod -d double --domain-size 2 -r 3")]
    {
        let late = "--graph --simulate-straggler --straggler-max-ms 1";
        let run = stress(ranks, &format!("--collective all {flags} {FEW} {late}"));
        let types = if ranks == 3 { 2 } else { 1 };
        assert_eq!(run.ends(0, "pass")["calls_checked"], 8 * types * 8 * 3);
    }
}

#[test]
fn all_passes_over_what_a_method_cannot_do_but_a_named_combination_is_unsupported() {
    let run = stress(2, &format!("--method one_shot_ll --dtype all --op min {FEW}"));
    assert_eq!(run.ends(0, "pass")["calls_checked"], 3 * 8);
    let run = stress(2, "--method one_shot_ll --dtype int");
    run.ends(5, "unsupported");
    assert!(run.stderr.contains("one_shot_ll cannot do sum of int32"), "{run}");
    stress(2, "--method two_shot_multimem --dtype all --op max").ends(5, "unsupported");
    for (flags, cause) in [
        ("--collective gather", "all_to_all_v"),
        ("--op xor", "prod"),
        ("--collective reduce --root 2", "the last is 1"),
        ("--collective reduce --pattern all", "not reduce sum"),
        ("--pattern all --dtype int8", "not int8"),
        ("--op max --reference mpi", "--reference"),
        ("tune --dtype int8", "not int8"),
    ] {
        stress(2, flags).is_refused(cause);
    }
}

#[test]
fn the_oracle_of_each_collective_can_fail_and_its_inputs_are_saved() {
    let faults = ["corrupt", "stale", "swap_shards", "drop_rank"].into_iter().cycle();
    let collectives =
        "all_reduce all_gather reduce_scatter broadcast reduce all_to_all send_recv all_to_all_v";
    for (collective, fault) in collectives.split(' ').zip(faults) {
        let folder = Folder::new();
        let flags = format!("--collective {collective} -o avg -d int64");
        let run = folder.stress(3, &format!("{flags} {FEW} --inject {fault}:rank=1,call=1"));
        run.blames("wrong_output", &[1]);
        if let Some(inputs) = run.report["verdict"]["evidence"]["inputs"].as_str() {
            folder
                .stress(3, &format!("apply {flags} --input {inputs} --output out"))
                .ends(0, "pass");
        } else {
            assert_eq!(collective, "all_to_all_v");
        }
    }
}

#[test]
fn a_rank_that_passes_other_sizes_to_any_collective_is_named() {
    for collective in ["all_gather", "broadcast", "all_to_all", "send_recv", "all_to_all_v"] {
        let run =
            stress(3, &format!("--collective {collective} {FEW} --inject mismatch:rank=1,call=2"));
        let culprits = run.ends(4, "call_mismatch")["verdict"]["culprits"].as_array().unwrap();
        // Of a send and its receive, nothing tells which side is wrong.
        assert!(
            culprits.contains(&1.into())
                && culprits.len() <= 1 + usize::from(collective == "send_recv"),
            "{run}"
        );
    }
}

#[test]
fn a_products_bound_counts_every_partial_result() {
    let flags = "--op prod --iters 1 --verify-shapes 4 --verify-hang 0 --max-nbytes 64K";
    stress(6, &format!("{flags} --collective all_reduce,reduce --domain-size 2")).ends(0, "pass");
    stress(7, &format!("{flags} --method double_tree")).ends(0, "pass");
}
