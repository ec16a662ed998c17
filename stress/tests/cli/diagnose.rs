//! `stress diagnose`, and the planted defects in other commands.

use std::{env, fs, os::unix::fs::PermissionsExt, process::Command};

use serde_json::{Value, json};

use crate::harness::{Folder, Run, SCRIPTS, stress};

/// A delay that stands out from the time slices of a machine that other tests keep busy.
const LATE: &str = "ms=60";

/// Each suspect's kind, problem and ranks.
pub fn suspects(run: &Run) -> Value {
    let all = run.report["suspects"].as_array().unwrap_or_else(|| panic!("no report: {run}"));
    all.iter().map(|own| json!([own["kind"], own["problem"], own["ranks"]])).collect()
}

#[test]
fn a_healthy_job_has_every_part_probed_and_none_named() {
    let folder = Folder::new();
    fs::write(folder.path("drain"), "yesterday\n").unwrap();
    let in_slurm = ["env".into(), "SLURM_JOB_ID=4711".into()];
    let run = folder.stress_under(6, &in_slurm, "diagnose --domain-size 3 --drain-list drain");
    let report = run.ends(0, "pass");
    run.prints("PASS: no part is suspect");
    assert_eq!((&report["suspects"], &report["job_id"]), (&json!([]), &json!("4711")));
    assert!(humantime::parse_rfc3339(report["started_at"].as_str().unwrap()).is_ok());
    let probes =
        |kind| report["probes"].as_array().unwrap().iter().filter(move |p| p["kind"] == kind);
    assert_eq!(["gpu", "link"].map(|kind| probes(kind).count()), [6, 6]);
    assert!(probes("network").count() >= 3);
    assert_eq!(fs::read_to_string(folder.path("drain")).unwrap(), "");
    stress(1, "diagnose").ends(0, "pass");
}

#[test]
fn each_slow_part_is_named_with_its_evidence() {
    for (fault, kind, ranks) in [
        ("slow_gpu:rank=1", "gpu", json!([1])),
        ("slow_link:rank=3,peer=2", "link", json!([2, 3])),
        ("slow_nic:rank=4", "nic", json!([4])),
        ("slow_host:rank=1", "host", json!([0, 1])),
    ] {
        let run = stress(6, &format!("diagnose --domain-size 2 --inject {fault},{LATE}"));
        let suspect = &run.ends(9, "degraded")["suspects"][0];
        assert_eq!(suspects(&run), json!([[kind, "slow", ranks]]), "{run}");
        assert_eq!(suspect["host"], run.report["ranks"][0]["host"]);
        assert!(
            suspect["evidence"]["measured_us"].as_f64().unwrap()
                > suspect["evidence"]["limit_us"].as_f64().unwrap()
        );
        ["Suspect: ", "Next: ", "DEGRADED: 1 suspect"].iter().for_each(|words| run.prints(words));
    }
}

#[test]
fn a_gpu_that_corrupts_comes_before_a_slow_part() {
    let faults = format!("--inject slow_gpu:rank=0,{LATE} --inject bad_gpu:rank=1");
    let run = stress(2, &format!("diagnose {faults}"));
    run.blames("wrong_output", &[1]);
    assert_eq!(suspects(&run), json!([["gpu", "corrupt", [1]], ["gpu", "slow", [0]]]), "{run}");
}

#[test]
fn a_link_that_does_not_answer_in_time_is_a_hang_that_names_it() {
    // A trip crosses the link twice, and so outlasts the timeout.
    let run = stress(2, "diagnose --timeout 8 --inject slow_link:rank=0,peer=1,ms=7900");
    run.blames("signal_lost", &[0, 1]);
    assert_eq!(suspects(&run), json!([["link", "unresponsive", [0, 1]]]));
}

#[test]
fn a_wrong_sum_that_all_ranks_got_is_traced_to_the_rank_that_made_it() {
    let check = "--method two_shot --iters 1 --verify-shapes 0 --verify-hang 60 --max-nbytes 64K";
    for (command, first_call) in [(check, 20), ("bench --method two_shot -b 8K -e 32K -c 9", 0)] {
        let run = stress(3, &format!("{command} --inject bad_gpu:rank=1,call={first_call}"));
        run.blames("wrong_output", &[1]);
        assert_eq!(suspects(&run), json!([["gpu", "corrupt", [1]]]));
        let verdict = &run.report["verdict"];
        assert_eq!(verdict["evidence"]["wrong_ranks"], json!([0, 1, 2]), "{run}");
        assert!(verdict["call"].as_u64() >= Some(first_call));
    }
}

#[test]
fn a_wrong_result_that_cannot_be_traced_says_so_and_names_no_part() {
    let faults = "--inject corrupt:rank=0,call=1 --inject corrupt:rank=2,call=1";
    let run = stress(3, &format!("--method two_shot --iters 1 --verify-hang 0 {faults}"));
    run.blames("wrong_output", &[0, 2]);
    assert_eq!(run.report["verdict"]["evidence"]["traced"], false);
    assert!(suspects(&run) == json!([]) && run.stderr.contains("Not traced to a rank"), "{run}");
}

#[test]
fn other_commands_feel_a_slow_part_but_fail_only_when_asked() {
    let bench = "bench --method one_shot_ll --sizes 1K --iters 1 --warmup-iters 0";
    let run = stress(2, &format!("{bench} --inject slow_link:rank=0,peer=1,{LATE}"));
    let report = run.ends(0, "pass");
    assert!(report["results"][0]["time_us"].as_f64() > Some(59e3), "{run}");
    assert!(report["waits_us"][0][1].as_u64() > Some(0), "{run}");

    let check = "--method two_shot --iters 1 --verify-shapes 0 --verify-hang 3 --domain-size 2";
    let run = stress(4, &format!("{check} --fail-on-degraded --inject slow_nic:rank=2,{LATE}"));
    assert_eq!(run.ends(9, "degraded")["calls_checked"], 3);
    assert_eq!(suspects(&run), json!([["nic", "slow", [2]]]), "{run}");
}

#[test]
fn a_defect_that_cannot_happen_is_refused() {
    for (flags, cause) in [
        ("diagnose --inject slow_link:rank=0", "needs peer=P"),
        ("diagnose --inject slow_link:rank=0,peer=2", "names rank 2, but the last is 1"),
        ("diagnose --domain-size 1 --inject slow_link:rank=0,peer=1", "two ranks of one domain"),
        ("diagnose --inject slow_nic:rank=0", "need a second domain"),
        ("diagnose --inject slow_gpu:rank=0,ms=30000", "would be a hang"),
        ("bench --inject stall:rank=0,call=1", "takes only bad_gpu"),
        ("barrier --inject bad_gpu:rank=0", "only in diagnose, check and bench"),
        ("diagnose --model-slack 0.5", "between 1 and"),
        ("diagnose --drain-list report.json", "would overwrite --json"),
        ("diagnose --prometheus gone/file", "cannot write gone/file"),
    ] {
        stress(2, flags).is_refused(cause);
    }
}

/// Panics unless Prometheus's own checker accepts the file.
pub fn check_metrics(folder: &Folder, name: &str) -> String {
    let file = fs::File::open(folder.path(name)).unwrap();
    let checked = Command::new("promtool").args(["check", "metrics"]).stdin(file).output();
    let checked =
        checked.expect("this test cannot run without promtool, which scripts/test installs");
    assert!(checked.status.success(), "{}", String::from_utf8_lossy(&checked.stderr));
    fs::read_to_string(folder.path(name)).unwrap()
}

#[test]
fn a_suspect_reaches_the_drain_list_the_metrics_and_junit() {
    let folder = Folder::new();
    let files = "--drain-list drain --prometheus metrics --junit junit.xml";
    let run = folder.stress(2, &format!("diagnose {files} --inject slow_gpu:rank=1,{LATE}"));
    let host = run.ends(9, "degraded")["ranks"][1]["host"].as_str().unwrap();
    let read = |name| fs::read_to_string(folder.path(name)).unwrap();
    assert_eq!(read("drain"), format!("{host}\n"));
    assert!(read("junit.xml").contains(r#"<failure message="the GPU of rank 1"#));
    let metrics = check_metrics(&folder, "metrics");
    for line in [
        r#"symheap_run_status{run="diagnose",status="degraded"} 1"#,
        &format!(r#"symheap_host_suspect{{host="{host}",run="diagnose"}} 1"#),
    ] {
        assert!(metrics.lines().any(|own| own == line), "no {line} in {metrics}");
    }
}

#[test]
fn the_slurm_sample_drains_a_node_only_for_a_suspect_and_leaves_a_busy_one_alone() {
    let folder = Folder::new();
    for (name, code) in [
        ("scontrol", r#"printf '%s\n' "$@" >>orders"#),
        ("nvidia-smi", "cat users"),
        ("stress", r#"exec "$STRESS" "$@" --backend sim $FAULT"#),
    ] {
        fs::write(folder.path(name), format!("#!/bin/sh\n{code}\n")).unwrap();
        fs::set_permissions(folder.path(name), fs::Permissions::from_mode(0o755)).unwrap();
    }
    let orders = |fault: &str, users: &str| {
        fs::write(folder.path("users"), users).unwrap();
        let path = format!("{}:{}", folder.path(".").display(), env::var("PATH").unwrap());
        let mut script = Command::new(format!("{SCRIPTS}/slurm-health-check"));
        script.arg("stress").current_dir(folder.path(".")).env("PATH", path);
        script.envs([("STRESS", env!("CARGO_BIN_EXE_stress")), ("FAULT", fault)]);
        script.envs([("SLURMD_NODENAME", "n7"), ("SYMHEAP_HEALTH_SECONDS", "280")]);
        assert!(script.output().unwrap().status.success());
        fs::read_to_string(folder.path("orders")).unwrap_or_default()
    };
    let corrupt = "--inject bad_gpu:rank=0";
    assert_eq!(
        [orders("", ""), orders("--no-such-flag", ""), orders(corrupt, "4711")],
        ["", "", ""]
    );
    let drain = "update\nnodename=n7\nstate=drain\nreason=symheap: the GPU of rank 0 (host ";
    assert!(orders(corrupt, "").starts_with(drain));
}
