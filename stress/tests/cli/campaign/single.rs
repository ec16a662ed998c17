//! One fault that `--inject` plants, in a job of any shape.

use rand::{Rng, seq::IndexedRandom};
use rand_chacha::ChaCha8Rng;
use serde_json::json;

use super::{SHAPES, TIMEOUT_SECONDS, any_method, any_victim, maybe_graph, run_series};
use crate::harness::Folder;

/// The fault, its status, its exit code and its verdict's kind.
const FAULTS: [(&str, &str, i32, &str); 10] = [
    ("skip", "hang", 3, "call_skipped"),
    ("stall", "hang", 3, "not_issued"),
    ("block", "hang", 3, "not_started"),
    ("freeze", "hang", 3, "stuck_in_kernel"),
    ("stop", "hang", 3, "unresponsive"),
    ("kill", "interrupted", 8, "died"),
    ("drop_signal", "hang", 3, "signal_lost"),
    ("corrupt", "wrong_result", 1, "wrong_output"),
    ("mismatch", "call_mismatch", 4, "arguments_differ"),
    ("slow", "pass", 0, ""),
];

/// Of a slow rank. It stands out from the time slices of a machine that other tests keep busy.
const DELAY_MS: u32 = 150;

/// Two of each fault.
#[test]
fn planted_faults_are_blamed_on_the_right_rank() {
    run_series(0..20, 2, plant);
}

/// Plants fault number `n` of a seeded series, and checks the verdict.
fn plant(n: u64, random: &mut ChaCha8Rng) {
    let (fault, status, code, kind) = FAULTS[n as usize % FAULTS.len()];
    let (ranks, domain) = *SHAPES.choose(random).unwrap();
    let (method, victim) = (any_method(random), any_victim(random, ranks));
    let (graph, call) = (maybe_graph(random), random.random_range(0..12u64));
    let flags = format!(
        "--inject {fault}:rank={victim},call={call},ms={DELAY_MS} --method {method} --domain-size {domain} {graph} \
         --seed {n} --timeout {TIMEOUT_SECONDS} --iters 1 --verify-shapes 3 --verify-hang 20 --max-nbytes 32K"
    );
    let folder = Folder::new();
    let run = folder.stress(ranks, &flags);
    let (report, verdict) = (&run.report, &run.report["verdict"]);
    let context = format!("-np {ranks} {flags}\n{}", run.stderr);

    assert_eq!(report["status"], status, "{context}");
    // mpirun substitutes its own code for a rank that was killed.
    assert!(run.code == code || (fault == "kill" && run.code == 137), "{}: {context}", run.code);
    folder.assert_no_rank_is_left();
    if fault == "slow" {
        let context = format!("waits {}: {context}", report["waits_us"]);
        return assert_eq!(report["stragglers"][0]["rank"], victim, "{context}");
    }
    let culprits = if fault == "mismatch" && ranks == 2 { json!([0, 1]) } else { json!([victim]) };
    assert_eq!((&verdict["kind"], &verdict["culprits"]), (&json!(kind), &culprits), "{context}");
    // A stopped process also stops the puts of its last call that had not left yet.
    let is_one_early =
        fault == "stop" && domain < ranks && verdict["call"] == json!(call.checked_sub(1));
    assert!(fault == "kill" || verdict["call"] == call || is_one_early, "{context}");
    assert!(report["calls_checked"].as_u64().unwrap() <= call, "{context}");
    assert_eq!(run.stderr.matches("FAIL").count(), 1, "{context}");
    let waited = verdict["evidence"]["waited_s"].as_f64().unwrap_or(0.0);
    assert!(waited <= TIMEOUT_SECONDS + 2.0, "after {waited} s: {context}");
    match fault {
        "drop_signal" => assert!(
            verdict["evidence"]["waiter"].is_u64() && verdict["evidence"]["awaited"] == victim,
            "{context}"
        ),
        "mismatch" => assert_eq!(verdict["evidence"]["field"], "count", "{context}"),
        _ => {}
    }
}
