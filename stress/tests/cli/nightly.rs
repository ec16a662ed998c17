//! scripts/nightly, with a fake launcher whose jobs fail on demand, and the real `stress report`.

use std::{
    env,
    fs::{self, Permissions},
    os::unix::fs::PermissionsExt,
    process::{Command, Stdio},
    thread,
    time::{Duration, Instant},
};

use quick_junit::{TestCase, TestCaseStatus};

use crate::{diagnose::check_metrics, harness::Folder};

const SCRIPT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../scripts/nightly");
const LAUNCHER: &str = include_str!("fake_launcher.sh");

struct Night(Folder);

impl Night {
    /// Each twist names a job, and shell code that the launcher runs before that job reports.
    fn new(twists: &[(&str, &str)]) -> Self {
        let folder = Folder::new();
        for (job, code) in twists.iter().chain([&("launcher", LAUNCHER)]) {
            fs::write(folder.path(&format!("{job}.sh")), code).unwrap();
        }
        Self(folder)
    }

    fn command(&self, options: &str) -> Command {
        let mut command = Command::new(SCRIPT);
        command.args(["--stress", env!("CARGO_BIN_EXE_stress"), "--launcher", "bash launcher.sh"]);
        command.args(["--output", "out"]).args(options.split(' ')).current_dir(self.0.path("."));
        command.stdout(Stdio::null()).stderr(Stdio::null());
        command
    }

    fn run(&self, options: &str) -> i32 {
        self.command(options).status().unwrap().code().unwrap()
    }

    fn read(&self, name: &str) -> String {
        fs::read_to_string(self.0.path(name)).unwrap()
    }

    fn cases(&self) -> Vec<TestCase> {
        let junit = quick_junit::Report::deserialize_from_str(&self.read("out/junit.xml"));
        junit.unwrap().test_suites.remove(0).test_cases
    }

    /// "job: message" for each failure or error in the JUnit file.
    fn failures(&self) -> Vec<String> {
        let failure = |case: TestCase| match case.status {
            TestCaseStatus::NonSuccess { message, .. } => {
                Some(format!("{}: {}", case.name.as_str(), message?.as_str()))
            }
            _ => None,
        };
        self.cases().into_iter().filter_map(failure).collect()
    }
}

#[test]
fn a_healthy_machine_passes_on_cuda_where_no_rank_is_stopped_or_killed() {
    let night = Night::new(&[]);
    assert_eq!((night.run("-np 2"), night.failures()), (0, vec![]));
    let launches = night.read("launches");
    assert_eq!(launches.matches("--backend cuda").count(), launches.lines().count());
    assert_eq!(launches.matches("--method one_shot ").count(), 4);
    assert_eq!(launches.matches("--inject").count(), 11);
    assert_eq!(["--collective all", "--pattern"].map(|own| launches.matches(own).count()), [2, 1]);
    assert!(!launches.contains("--inject stop") && !launches.contains("--inject kill"));

    let is_skipped = |case: &TestCase| matches!(case.status, TestCaseStatus::Skipped { .. });
    let skipped = night.cases().into_iter().find(is_skipped).unwrap();
    assert_eq!(skipped.name.as_str(), "check-two_shot_multimem");
    assert!(night.read("out/index.html").contains("All 16 runs passed"));
    assert!(night.read("out/self-test.html").contains("signal_lost"));
}

#[test]
fn every_way_to_fail_shows_and_the_run_goes_on() {
    let night = Night::new(&[
        ("info", "ranks=1 backend=cuda"),
        ("check-all", r"printf '<a> & \033\0\377'; exit 0"),
        ("check-all-graph", "status=hang"),
        ("check-all-straggler", "code=139"),
        ("check-all-graph-straggler", r#"echo '{"sta' >"$report"; exit 0"#),
        ("bench", "exec sleep 60"),
        ("self-test-corrupt", "code=0 status=pass"),
        ("self-test-slow", "stragglers="),
        ("self-test-skip", "kind=unknown"),
        ("self-test-stall", "culprits=0,2"),
        ("self-test-slow_gpu", "suspects="),
    ]);
    fs::create_dir(night.0.path("out")).unwrap();
    let stale = r#"{"status": "pass", "backend": "sim", "world_size": 3, "calls_checked": 1}"#;
    fs::write(night.0.path("out/check-all.json"), stale).unwrap();

    assert_eq!(night.run("-np 3 --quick --backend sim --time_limit=3"), 1);
    let expected = [
        r#"info: backend is "cuda", not "sim"; world_size is 1, not 3"#,
        "check-all: it left no report",
        r#"check-all-graph: status is "hang", not "pass""#,
        "check-all-straggler: the exit code is 139, not 0",
        "check-all-graph-straggler: its report is damaged",
        "bench: it ran past the time limit of 3 s; it left no report",
        r#"self-test-corrupt: the exit code is 0, not 1; status is "pass", not "wrong_result""#,
        "self-test-slow: the worst straggler is null, not 1",
        r#"self-test-skip: verdict.kind is "unknown", not "call_skipped""#,
        "self-test-stall: verdict.culprits is [0,2], not [1]",
        "self-test-slow_gpu: the GPU of rank 2 is no suspect",
    ];
    assert_eq!(night.failures(), expected);
    assert_eq!(night.read("launches").matches("--inject").count(), 15);
    assert!(night.read("out/index.html").contains("11 of 16 runs failed"));
}

#[test]
fn a_suspect_is_told_and_drained_and_fails_the_night_only_if_asked() {
    let nic = r#"{"kind": "nic", "problem": "slow", "ranks": [1], "host": "b"}"#;
    let night = Night::new(&[("diagnose", &format!("code=9 status=degraded suspects='{nic}'"))]);
    let options = "-np 2 --quick --drain-list drain --prometheus metrics";
    assert_eq!((night.run(options), night.failures()), (0, vec![]));
    assert_eq!(night.read("drain"), "b\n", "the planted faults drain nothing");
    assert!(night.read("out/index.html").contains("The NIC of rank 1 on b is slow</h1>"));
    assert!(
        check_metrics(&night.0, "metrics").contains(r#"{run="diagnose.json",status="degraded"} 1"#)
    );

    let strict = format!("{options} --fail-on-degraded");
    assert_eq!(night.run(&strict), 9);
    assert_eq!(night.failures(), ["parts: the nic of rank 1 is slow"]);
    fs::remove_file(night.0.path("diagnose.sh")).unwrap();
    assert_eq!((night.run(&strict), night.read("drain")), (0, String::new()));
    fs::write(night.0.path("bench.sh"), r#"stragglers='{"rank": 0}'"#).unwrap();
    assert_eq!((night.run(&strict), night.read("drain")), (9, "a\n".into()));
    assert_eq!(night.run("-np 2 --baseline drain --drain-list drain"), 2);
}

#[test]
fn time_for_which_the_run_is_suspended_does_not_count_against_a_job() {
    // The job's parent is `timeout`, whose parent is the suite.
    let suspend = "read -r _ _ _ suite _ </proc/$PPID/stat
        kill -STOP $suite; sleep 2.5; kill -CONT $suite; sleep 0.1";
    let night = Night::new(&[("bench", suspend)]);
    assert_eq!((night.run("-np 2 --quick --time-limit 2"), night.failures()), (0, vec![]));
}

#[test]
fn last_nights_benchmark_serves_as_the_baseline() {
    let night = Night::new(&[]);
    let options = "-np 2 --quick --baseline out/bench.json";
    assert_eq!(night.run(options), 1, "there is no baseline yet");
    assert_eq!(night.failures(), ["baseline: stress report ended with exit code 2"]);
    assert!(night.read("out/index.html").contains("cannot read baseline.json"));

    fs::write(night.0.path("bench.sh"), "time_us=20").unwrap();
    assert_eq!(night.run(options), 1);
    assert_eq!(night.failures(), ["baseline: slower than the baseline"]);
    assert!(night.read("out/index.html").contains("+100.0%"));
}

#[test]
fn a_run_that_is_cut_short_ends_its_job_and_leaves_an_error() {
    let night = Night::new(&[("check-all", "echo $$ >part; mv part pid; exec sleep 60")]);
    let mut script = night.command("-np 2 --quick").spawn().unwrap();
    let start = Instant::now();
    while !night.0.path("pid").exists() && start.elapsed() < Duration::from_secs(60) {
        thread::sleep(Duration::from_millis(20));
    }
    Command::new("bash").args(["-c", &format!("kill {}", script.id())]).status().unwrap();
    assert_eq!(script.wait().unwrap().code(), Some(8));
    assert_eq!(night.failures(), ["finished: the run ended during check-all"]);
    assert!(!fs::exists(format!("/proc/{}", night.read("pid").trim())).unwrap());

    assert_eq!(night.run("-np 2 --stress missing"), 6);
    assert_eq!(night.failures(), ["finished: the run ended during set-up"]);
}

#[test]
fn the_methods_come_from_the_report_of_stress_info() {
    let mut info = crate::harness::stress(2, "info").report;
    info["backend"] = "cuda".into();
    let night = Night::new(&[
        ("info", r#"cp info.json "$report"; exit"#),
        ("check-two_shot_multimem", "code=1"),
    ]);
    fs::write(night.0.path("info.json"), info.to_string()).unwrap();
    assert_eq!(night.run("-np 2"), 1);
    assert_eq!(night.failures(), ["check-two_shot_multimem: the exit code is 1, not 0"]);
}

#[test]
fn ranks_that_outnumber_the_gpus_share_them() {
    let night = Night::new(&[("bench", "echo $CUDA_MPS_ACTIVE_THREAD_PERCENTAGE >share")]);
    for (name, code) in [
        ("nvidia-smi", "echo GPU 0; echo GPU 1"),
        ("nvidia-cuda-mps-control", "cat >/dev/null"),
        ("mpirun", r#"[ "$1" = --version ] || exec bash launcher.sh "$@""#),
    ] {
        fs::write(night.0.path(name), format!("#!/bin/sh\n{code}\n")).unwrap();
        fs::set_permissions(night.0.path(name), Permissions::from_mode(0o755)).unwrap();
    }
    let path = format!("{}:{}", night.0.path(".").display(), env::var("PATH").unwrap());
    let mut script = Command::new(SCRIPT);
    script.args(["--stress", env!("CARGO_BIN_EXE_stress"), "--output", "out", "--quick"]);
    script.env("PATH", path).env("CUDA_VISIBLE_DEVICES", "1").current_dir(night.0.path("."));
    assert_eq!(script.output().unwrap().status.code(), Some(0));
    assert_eq!(night.read("share"), "25\n", "four ranks on the one visible GPU");
}

#[test]
fn bad_options_start_nothing() {
    let night = Night::new(&[]);
    for options in ["--quick", "-np 1", "-np", "-np 2 --backend auto", "-np 2 --time-limit 0", "x"]
    {
        assert_eq!(night.run(options), 2, "{options}");
    }
    assert_eq!(night.0.files(), ["launcher.sh"]);
}
