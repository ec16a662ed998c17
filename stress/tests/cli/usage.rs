use crate::harness::stress;

#[test]
fn bad_flags_get_one_message_and_exit_code_2() {
    for (flags, cause) in [
        ("--frobnicate", "--frobnicate"),
        ("frobnicate", "frobnicate"),
        ("--method ring", "two_shot_multimem"),
        ("--dtype int8", "bf16"),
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
