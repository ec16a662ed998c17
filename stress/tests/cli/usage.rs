use std::collections::BTreeSet;

use crate::harness::{Folder, stress};

#[test]
fn bad_flags_get_one_message_and_exit_code_2() {
    for (flags, cause) in [
        ("--frobnicate", "--frobnicate"),
        ("frobnicate", "frobnicate"),
        ("--method ring", "two_shot_multimem"),
        ("--dtype int16", "bf16"),
        ("--max_nbytes 4X", "such as 4096"),
        ("--max-nbytes 17G", "16 GiB"),
        ("--timeout 0", "1 ms"),
        ("--iters 0", "--iters"),
        ("--verify-shapes 0 --verify-hang 0", "nothing would be checked"),
        ("--alignment 1000000", "--max-nbytes"),
        ("--inject corrupt:rank=4,call=0", "rank 4"),
        ("--inject corrupt:rank=0,call=1250", "call 1250"),
        ("--json no/such/folder/report.json", "no/such/folder"),
        ("bench -b 2K -e 1K", "-b"),
    ] {
        stress(4, flags).is_refused(cause);
    }
}

#[test]
fn help_is_printed_once() {
    let run = stress(3, "--help");
    assert_eq!((run.code, run.stdout.matches("Usage:").count()), (0, 1));
}

#[test]
fn missing_hardware_is_unsupported_and_never_skipped() {
    let run = stress(3, "--method two_shot_multimem --multicast hardware");
    assert_eq!(run.ends(5, "unsupported")["calls_checked"], 0);
    assert_eq!(run.stderr.matches("NVSwitch").count(), 1, "{}", run.stderr);
}

#[test]
fn info_lists_ranks_and_methods() {
    let run = stress(2, "info");
    assert_eq!(run.ends(0, "pass")["ranks"].as_array().unwrap().len(), 2);
    assert!(symheap::Method::all().all(|method| run.stdout.contains(method.name())));
}

#[test]
fn a_flag_without_effect_gets_a_warning() {
    const CHECK: &str = "check --method two_shot --verify-shapes 1 --verify-hang 0 --max-nbytes 1K";
    const BENCH: &str = "bench --method two_shot -b 128 -e 128 -f 2 -n 1";
    const GATHER: &str = "all-gather --no-bench --num-ops 1 --num-stress-iterations 1";
    const STORED: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/stored/0d776ec");
    let folder = Folder::new();
    for name in ["tuning.toml", "check.json"] {
        std::fs::copy(format!("{STORED}/{name}"), folder.path(name)).unwrap();
    }
    let input = crate::apply::encode("input", safetensors::Dtype::BF16, &[1, 8], &[0; 16]);
    std::fs::write(folder.path("in"), input).unwrap();

    // The harness gives every command --backend and --json.
    for (command, unused) in [
        (CHECK, "--tuning tuning.toml --deterministic --straggler-max-ms 1"),
        (&format!("{CHECK} --duration 1ms"), "--iters 2 --simulate-straggler"),
        (&format!("{CHECK} --iters 1 --stress"), "--warmup-iters 5 --profile"),
        (BENCH, "--hidden-dim 8 --deterministic --stepbytes 8"),
        (BENCH, "--verify-shapes 1 --verify-hang 1 --simulate-straggler --stress"),
        (GATHER, "--method two_shot --tuning tuning.toml"),
        ("barrier --iters 1", "--method all --dtype fp32 --deterministic --tuning tuning.toml"),
        (
            "apply --input in --output out --method two_shot",
            "--dtype fp32 --eps 1 --weight-bias 1 --scale 2 --group-size 8 --scale-layout linear",
        ),
        ("info", "--method all --seed 1"),
        ("report check.json", "--backend sim --timeout 1"),
        ("completions bash", "--backend sim --json report.json"),
    ] {
        let run = folder.stress(1, &format!("{command} {unused}"));
        let warned = run.stderr.lines().filter_map(|line| {
            Some(line.strip_prefix("warning: ")?.split_once(" has no effect: ")?.0)
        });
        let flags = unused.split(' ').filter(|word| word.starts_with("--"));
        let found = (run.code, BTreeSet::from_iter(warned));
        assert_eq!(found, (0, flags.collect()), "{command}: {}", run.stderr);
    }
}

#[test]
fn info_shows_the_plans_for_each_type() {
    assert_eq!(stress(1, "info --dtype all").stdout.matches("auto, for").count(), 3);
}
