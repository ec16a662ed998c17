use std::{
    fs,
    process::Command,
    thread,
    time::{Duration, Instant},
};

use rand::{Rng, SeedableRng, seq::IndexedRandom};
use rand_chacha::ChaCha8Rng;
use serde_json::{Value, json};
use symheap::Method;

use crate::harness::{Folder, Run, stress};

const TIMEOUT_SECONDS: f64 = 2.0;
/// A job with a planted fault spends most of its time waiting for its timeout.
const CONCURRENT_JOBS: usize = 2;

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

/// Plants fault number `n` of a seeded series, and checks the verdict.
fn plant(n: u64) {
    let random = &mut ChaCha8Rng::seed_from_u64(n);
    let (fault, status, code, kind) = FAULTS[n as usize % FAULTS.len()];
    let (ranks, domain) =
        *[(2, 2), (3, 3), (3, 1), (4, 2), (5, 5), (6, 2), (8, 8), (16, 16), (16, 8)]
            .choose(random)
            .unwrap();
    let method = *Method::all().collect::<Vec<_>>().choose(random).unwrap();
    let victim = if random.random_bool(0.3) { 0 } else { random.random_range(0..ranks) };
    let (graph, call) = (["", "--graph"][random.random_range(0..2)], random.random_range(0..12u64));
    let flags = format!(
        "--inject {fault}:rank={victim},call={call},ms=60 --method {method} --domain-size {domain} {graph} \
         --seed {n} --timeout {TIMEOUT_SECONDS} --iters 1 --verify-shapes 3 --verify-hang 20 --max-nbytes 32K"
    );
    let folder = Folder::new();
    let run = folder.stress(ranks, &flags);
    let (report, verdict) = (&run.report, &run.report["verdict"]);
    let context = format!("-np {ranks} {flags}\n{}", run.stderr);

    assert_eq!(report["status"], status, "{context}");
    // mpirun substitutes its own code for a rank that was killed.
    assert!(run.code == code || (fault == "kill" && run.code == 137), "{}: {context}", run.code);
    assert_no_process_is_left(&folder);
    if fault == "slow" {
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

/// The ranks that run in `folder`, as (rank, process id).
fn ranks_in(folder: &Folder) -> Vec<(usize, String)> {
    let rank_of = |entry: fs::DirEntry| {
        let is_ours = fs::read_link(entry.path().join("cwd")).ok()? == folder.path("")
            && fs::read_to_string(entry.path().join("comm")).ok()?.trim() == "stress";
        let environment = fs::read(entry.path().join("environ")).ok().filter(|_| is_ours)?;
        let environment = String::from_utf8_lossy(&environment).into_owned();
        let rank =
            environment.split('\0').find_map(|pair| pair.strip_prefix("OMPI_COMM_WORLD_RANK="))?;
        Some((rank.parse().ok()?, entry.file_name().into_string().ok()?))
    };
    fs::read_dir("/proc").unwrap().flatten().filter_map(rank_of).collect()
}

fn eventually(what: &str, limit: Duration, mut holds: impl FnMut() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < limit, "{what}: not within {limit:?}");
        thread::sleep(Duration::from_millis(20));
    }
}

fn assert_no_process_is_left(folder: &Folder) {
    eventually("all ranks end", Duration::from_secs(10), || ranks_in(folder).is_empty());
}

/// Two of each fault. `SYMHEAP_CAMPAIGN=0..200` plants more.
#[test]
fn planted_faults_are_blamed_on_the_right_rank() {
    let range = std::env::var("SYMHEAP_CAMPAIGN").unwrap_or("0..20".into());
    let (first, end) = range.split_once("..").expect("a range such as 0..200");
    let numbers = first.parse::<u64>().unwrap()..end.parse().unwrap();
    thread::scope(|scope| {
        for lane in 0..CONCURRENT_JOBS {
            let own = numbers.clone().skip(lane).step_by(CONCURRENT_JOBS);
            scope.spawn(|| own.for_each(plant));
        }
    });
}

/// Signals `victim` of a job that this test started, once the job is under way.
fn signal_from_outside(signal: &str, victim: usize) -> Run {
    let folder = Folder::new();
    thread::scope(|scope| {
        let flags =
            "--duration 100 --timeout 2 --verify-shapes 5 --verify-hang 5 --junit junit.xml";
        let job = scope.spawn(|| folder.stress(3, flags));
        eventually("the job starts", Duration::from_secs(120), || {
            let report = fs::read(folder.path("report.json")).unwrap_or_default();
            serde_json::from_slice::<Value>(&report)
                .is_ok_and(|report| report["calls_checked"] != 0)
        });
        let (_, process) = ranks_in(&folder).into_iter().find(|(rank, _)| *rank == victim).unwrap();
        assert!(
            Command::new("sh")
                .args(["-c", r#"kill -s "$0" "$1""#, signal, &process])
                .status()
                .unwrap()
                .success()
        );
        let run = job.join().unwrap();
        let junit = fs::read_to_string(folder.path("junit.xml")).unwrap();
        assert!(junit.contains("<failure") || junit.contains("<error"), "{junit}");
        assert_no_process_is_left(&folder);
        run
    })
}

#[test]
fn signals_from_outside_are_blamed_too() {
    for (signal, victim, status, kind) in [
        ("STOP", 0, "hang", "unresponsive"),
        ("STOP", 2, "hang", "unresponsive"),
        ("KILL", 0, "interrupted", "died"),
        ("TERM", 1, "interrupted", "died"),
    ] {
        let Run { report, stderr, code, .. } = signal_from_outside(signal, victim);
        let found = (&report["status"], &report["verdict"]["kind"], &report["verdict"]["culprits"]);
        assert_eq!(found, (&json!(status), &json!(kind), &json!([victim])), "{signal}: {stderr}");
        assert_ne!(code, 0);
    }
}

#[test]
fn a_run_lasts_its_duration_and_random_delays_make_no_verdict() {
    let run = stress(
        3,
        "--duration 3 --timeout 2 --simulate-straggler --verify-shapes 1 --verify-hang 9",
    );
    let report = run.ends(0, "pass");
    assert!(report["elapsed_s"].as_f64().unwrap() >= 3.0);
    assert_eq!(report["waits_us"].as_array().unwrap().len(), 3);
}
