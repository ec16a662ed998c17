//! The scenarios of `alone.c` and `beside_nccl.c`, what they leave on stderr, and the script
//! that runs nccl-tests.

#[path = "../../c/tests/support/mod.rs"]
mod support;

use std::os::unix::fs::symlink;

use support::{Workshop, built, succeed};

const SMALL_HEAP: (&str, &str) = ("SYMHEAP_HEAP_MIB", "64");

/// The library is installed under NCCL's name, so it must not take itself for the real one.
fn alone(scenario: &str, ranks: usize, variables: &[(&str, &str)]) -> String {
    let workshop = Workshop::new();
    symlink(built().join("libsymheap_nccl.so"), workshop.path("libnccl.so.2")).unwrap();
    workshop.compile("alone.c", "program", &["-l:libnccl.so.2"]);
    workshop.run("program", scenario, ranks, &[&[SMALL_HEAP], variables].concat())
}

/// Gives the warnings.
fn beside_nccl(scenario: &str, ranks: usize) -> Vec<String> {
    let workshop = Workshop::new();
    workshop.compile("mock_nccl.c", "libnccl.so.2", &["-shared", "-fPIC"]);
    workshop.compile("beside_nccl.c", "program", &["-l:libnccl.so.2"]);
    // LD_PRELOAD cannot hold a path with a space, which the checkout's may have.
    let preload = workshop.path("preload.so");
    symlink(built().join("libsymheap_nccl.so"), &preload).unwrap();
    let variables = [SMALL_HEAP, ("LD_PRELOAD", preload.to_str().unwrap())];
    let stderr = workshop.run("program", scenario, ranks, &variables);
    let prefix = "symheap: warning: NCCL serves a communicator instead: ";
    stderr.lines().filter_map(|line| line.strip_prefix(prefix)).map(String::from).collect()
}

#[test]
fn each_type_and_reduction_is_nccls() {
    assert_eq!(alone("arithmetic", 3, &[]), "");
}

#[test]
fn a_premultiplied_sum_takes_each_ranks_scalar_at_the_right_time() {
    alone("premultiplied", 3, &[]);
}

#[test]
fn each_collective_works_apart_and_in_place() {
    let expected =
        format!("symheap: {} serves NCCL's API for 3 ranks on sim\n", env!("CARGO_PKG_VERSION"));
    assert_eq!(alone("collectives", 3, &[("NCCL_DEBUG", "VERSION")]), expected);
}

#[test]
fn later_communicators_take_any_ranks_of_the_first_in_any_order() {
    alone("subsets", 3, &[]);
}

#[test]
fn registered_buffers_and_windows_are_accepted() {
    alone("registration", 3, &[]);
}

#[test]
fn what_cannot_be_served_is_refused_by_name() {
    let stderr = alone("refusals", 1, &[]);
    assert!(stderr.contains("symheap: error: ncclCommRevoke needs"), "{stderr}");
}

#[test]
fn a_hang_is_an_async_error_everywhere_and_is_printed_once() {
    let stderr = alone("skipped_call", 2, &[("SYMHEAP_TIMEOUT", "5")]);
    let verdict = stderr.lines().find_map(|line| line.strip_prefix("last error: ")).unwrap();
    let count = |prefix: &str| stderr.matches(&format!("{prefix}: {verdict}")).count();
    assert_eq!((count("symheap"), count("last error")), (1, 2), "{stderr}");
}

#[test]
fn a_rank_that_exits_while_nobody_waits_for_it_is_no_failure() {
    assert_eq!(alone("exit_without_destroying", 3, &[]), "");
}

#[test]
fn ranks_that_share_a_process_go_to_nccl_with_one_warning() {
    assert_eq!(beside_nccl("shared_process", 2), ["ranks 0 and 1 are in one process"]);
    assert_eq!(beside_nccl("init_all", 1), ["ncclCommInitAll puts all ranks in one process"]);
}

#[test]
fn each_library_gets_the_calls_on_its_own_communicators() {
    let expected = ["ranks 0 and 2 were not together in their first communicator"];
    assert_eq!(beside_nccl("both_at_once", 3), expected);
}

#[test]
fn a_start_that_fails_leaves_the_communicator_to_nccl() {
    let warnings = beside_nccl("failed_start", 2);
    assert!(matches!(&warnings[..], [only] if only.starts_with("ranks disagree")), "{warnings:?}");
}

/// Runs `scripts/nccl-tests compare` on one rank, with a shell script in place of the benchmark.
fn compare(body: &str) -> (bool, String) {
    let workshop = Workshop::new();
    // Written by another process: a file that this one has open for writing cannot be run.
    let write = r#"printf '#!/bin/sh\n%s' "$0" >all_reduce_perf && chmod +x all_reduce_perf"#;
    succeed(workshop.command("sh").args(["-c", write, body]));
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/../../scripts/nccl-tests");
    let output = workshop.command(script).args(["compare", "-np", "1", "."]).output().unwrap();
    (output.status.success(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
}

#[test]
fn the_script_compares_only_runs_that_each_library_served_and_got_right() {
    let program = |announcement: &str, verdict: &str| {
        format!(
            r#"small=8 large=50
            case $LD_PRELOAD in *libsymheap_nccl.so*) small=1 large=100; echo "{announcement}";; esac
            echo "8192 4096 bfloat16 sum -1 $small 1 1 0 9 1 1 0"
            echo "16384 8192 bfloat16 sum -1 $large 1 1 0 9 1 1 0"
            echo '# Out of bounds values : {verdict}'"#
        )
    };
    let serves = "serves NCCL's API for 1 ranks";
    for (body, passes, words) in [
        (
            program(serves, "0 OK"),
            true,
            "| 16384 | 50 | 100 | 0.50 |\n| Geometric mean | | | 2.00 |",
        ),
        (program("", "0 OK"), false, "symheap did not serve it"),
        (program(serves, "10 FAILED"), false, "wrong values"),
    ] {
        let (passed, output) = compare(&body);
        assert!(passed == passes && output.contains(words), "{output}");
    }
}
