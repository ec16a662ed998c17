use std::{fs, os::unix::fs::PermissionsExt, process::Command};

use serde_json::Value;

use crate::harness::{Folder, SCRIPTS, stress};

const QUICK: &str =
    "--iters 1 --verify-shapes 2 --verify-hang 6 --simulate-straggler --straggler-max-ms 1";

#[test]
fn all_methods_pass_across_domains_in_graphs() {
    let run = stress(6, &format!("--method all --domain-size 2 --graph {QUICK}"));
    assert_eq!(run.ends(0, "pass")["domains"], 3);
    assert_eq!(run.report["network"], "simulated");
    assert!(run.stdout.contains("network between domains is simulated"), "{}", run.stdout);
}

#[test]
fn sixty_four_ranks_pass_in_eight_domains() {
    let run =
        stress(64, &format!("--method two_shot_multimem --domain-size 8 --max-nbytes 64K {QUICK}"));
    assert_eq!(run.ends(0, "pass")["domains"], 8);
}

#[test]
fn info_names_the_network_and_each_ranks_nic() {
    for (flags, network) in [("", "unused"), ("--domain-size 1", "simulated")] {
        let run = stress(2, &format!("info {flags}"));
        let report = run.ends(0, "pass");
        assert_eq!(report["network"], network);
        assert_eq!(
            ["nic", "pci", "uuid"].map(|key| report["ranks"][1].get(key)),
            [Some(&Value::Null); 3]
        );
        for part in [&format!("network       {network}"), "GDRCopy       on 0 of 2 ranks", "NIC"] {
            assert!(run.stdout.contains(part), "{}", run.stdout);
        }
    }
}

#[test]
fn a_domain_size_that_does_not_divide_is_refused() {
    stress(4, "--domain-size 3").is_refused("3 does not divide the 4 ranks");
}

#[test]
fn bench_reports_each_ranks_traffic() {
    let run = stress(4, "bench --domain-size 2 --method two_shot --sizes 8K --iters 2");
    let traffic = run.ends(0, "pass")["results"][0]["traffic"].as_array().unwrap();
    assert_eq!(traffic.len(), 4);
    // Half of the message, and a stamp for each of two blocks.
    let bytes = 4096 + 2 * 16;
    for rank in traffic {
        assert_eq!(
            rank["network"],
            serde_json::json!({ "bytes": bytes, "messages": 1, "signals": 0, "serial_steps": 1 })
        );
        assert_eq!(rank["domain"]["bytes"], 8192);
    }
}

#[test]
#[ignore = "needs network namespaces; scripts/test runs it where they may be created"]
fn two_hosts_are_found_however_the_ranks_are_placed() {
    let on_two_hosts = |options: &str, flags: &str| {
        let script = format!("{SCRIPTS}/two-hosts");
        let launcher: Vec<&str> = [&*script].into_iter().chain(options.split(' ')).collect();
        Folder::new().launch(&launcher, &format!("--method two_shot_multimem {QUICK} {flags}"))
    };
    let domains_of = |options| {
        let run = on_two_hosts(options, "");
        let report = run.ends(0, "pass");
        assert_eq!(report["domains"], 2);
        report["ranks"]
            .as_array()
            .unwrap()
            .iter()
            .map(|rank| rank["domain"].to_string())
            .collect::<String>()
    };
    assert_eq!(domains_of("-np 16"), "0000000011111111");
    assert_eq!(domains_of("-np 4 --map-by node"), "0101");
    on_two_hosts("-np 3", "").is_refused("host alpha has 2 rank(s) but host beta has 1");
    on_two_hosts("-np 4", "--domain-size 4").is_refused("4 does not divide the 2 ranks");
}

/// Slurm is played by scripts that run the job's steps as one simulated rank, and fail on 2 nodes.
#[test]
fn the_sweep_goes_on_after_a_failure_and_gathers_the_reports() {
    let folder = Folder::new();
    for (name, body) in [
        (
            "sbatch",
            r#"export SLURM_JOB_NUM_NODES=$3; shift 5; [ "$SLURM_JOB_NUM_NODES" != 2 ] && exec "$@""#,
        ),
        (
            "srun",
            r#"shift 4; case "$*" in *" bench "*) small="--sizes 1K";; *) small="--iters 1 --verify-hang 0 --method one_shot";; esac; exec "$@" --backend sim $small"#,
        ),
    ] {
        fs::write(folder.path(name), format!("#!/bin/sh\n{body}\n")).unwrap();
        fs::set_permissions(folder.path(name), fs::Permissions::from_mode(0o755)).unwrap();
    }
    let path = format!("{}:{}", folder.path("").display(), std::env::var("PATH").unwrap());
    let output = (Command::new(format!("{SCRIPTS}/scale-out")).env("PATH", path))
        .args([
            env!("CARGO_BIN_EXE_stress").as_ref(),
            folder.path("out").as_os_str(),
            "2,4".as_ref(),
        ])
        .output()
        .unwrap();
    let stderr = String::from_utf8_lossy(&output.stderr);
    assert_eq!((output.status.code(), stderr.matches("FAILED").count()), (Some(1), 2), "{stderr}");
    assert!(
        fs::read_to_string(folder.path("out/scale-out.html")).unwrap().contains("bench-4.json")
    );
}

#[test]
fn the_sweep_passes_on_the_code_of_a_page_that_cannot_be_written() {
    let folder = Folder::new();
    let stored = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/stored/0d776ec/check.json");
    for (name, body) in [("sbatch", r#"cp "$REPORT" "$8/check-1.json""#), ("stress", "exit 2")] {
        fs::write(folder.path(name), format!("#!/bin/sh\n{body}\n")).unwrap();
        fs::set_permissions(folder.path(name), fs::Permissions::from_mode(0o755)).unwrap();
    }
    let path = format!("{}:{}", folder.path("").display(), std::env::var("PATH").unwrap());
    let mut suite = Command::new(env!("CARGO_BIN_EXE_stress"));
    suite.env("PATH", path).env("REPORT", stored).args(["suite", "scale-out"]);
    let output =
        suite.arg(folder.path("stress")).arg(folder.path("out")).arg("1").output().unwrap();
    assert!(folder.path("out/check-1.json").exists());
    assert_eq!(output.status.code(), Some(2));
}

#[test]
fn qualify_never_passes_a_simulator_for_hardware_and_fails_with_a_job() {
    for (flags, code, line) in
        [("", 5, "pass"), ("--inject corrupt:rank=0,call=1", 1, "FAILED (wrong_result")]
    {
        let folder = Folder::new();
        let mut qualify = Command::new(format!("{SCRIPTS}/qualify"));
        qualify.env("ONLY", "flat").env("FLAGS", format!("--backend sim --iters 5 {flags}"));
        let output = qualify
            .arg(env!("CARGO_BIN_EXE_stress"))
            .arg(folder.path("out"))
            .arg("env")
            .output()
            .unwrap();
        let summary = fs::read_to_string(folder.path("out/summary.txt")).unwrap();
        assert_eq!(output.status.code(), Some(code), "{summary}");
        assert!(
            summary.lines().any(|own| own.starts_with("flat-barrier") && own.contains(line)),
            "{summary}"
        );
        assert_eq!(summary.matches("NOT RUN on hardware").count(), 3);
        assert!(folder.path("out/qualify.html").exists());
    }
}
