//! Jobs in which nothing is wrong, and which must raise no alarm.

use std::{thread, time::Duration};

use rand::{Rng, seq::IndexedRandom};
use rand_chacha::ChaCha8Rng;
use serde_json::json;

use super::{SHAPES, TIMEOUT_SECONDS, any_method, any_victim, maybe_graph, run_series};
use crate::harness::{Folder, Run, stress};

/// Longer than the timeout, and than the kernels' own deadline.
pub const SUSPENSION: Duration = Duration::from_millis(4500);

#[track_caller]
fn assert_no_alarm(run: &Run) {
    assert_eq!(run.ends(0, "pass")["verdict"], json!(null));
    assert!(!run.stderr.contains("FAIL") && !run.stderr.contains("error"), "{run}");
}

#[test]
fn a_suspended_job_goes_on() {
    run_series(0..3, 3, |n, random| {
        let (ranks, domain) = *SHAPES[..6].choose(random).unwrap();
        let (method, graph) = (any_method(random), maybe_graph(random));
        let flags = format!(
            "--method {method} --domain-size {domain} {graph} --seed {n} --timeout {TIMEOUT_SECONDS} \
             --duration 3 --simulate-straggler --verify-shapes 2 --verify-hang 6 --max-nbytes 8K"
        );
        let folder = Folder::new();
        // The first report is written before set-up.
        let is_time =
            || if n % 3 == 2 { !folder.report().is_null() } else { folder.has_checked_calls() };
        let suspend = || {
            thread::sleep(Duration::from_millis(random.random_range(0..100)));
            folder.suspend_ranks(SUSPENSION);
        };
        assert_no_alarm(&folder.meddle_with(|| folder.stress(ranks, &flags), is_time, suspend));
    });
}

#[test]
fn random_delays_or_one_pause_make_no_straggler() {
    run_series(0..2, 1, |n, random| {
        let (ranks, calls) = (random.random_range(2..=4), random.random_range(10..=60));
        let run = stress(ranks, &short_run(n, random, ranks, calls));
        assert_no_alarm(&run);
        assert_eq!(run.report["stragglers"], json!([]), "{run}");
    });
}

/// Every fifth has one long pause, in its last call, and the others have random delays.
fn short_run(n: u64, random: &mut ChaCha8Rng, ranks: usize, calls: u64) -> String {
    let delays = match n % 5 {
        0 => format!("--inject slow:rank={},call={},ms=400", any_victim(random, ranks), calls - 1),
        _ => "--simulate-straggler".into(),
    };
    format!(
        "{delays} --method {} --seed {n} --iters 1 --verify-shapes 0 --verify-hang {calls} \
         --max-nbytes 4K",
        any_method(random)
    )
}
