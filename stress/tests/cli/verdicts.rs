//! Verdicts on particular faults. The campaign draws many more at random.

use std::fs;

use libc::{SIGKILL, SIGSTOP, SIGTERM};

use crate::harness::{Folder, at_once, stress};

#[test]
fn signals_from_outside_are_blamed_too() {
    for (signal, victim, kind) in [
        (SIGSTOP, 0, "unresponsive"),
        (SIGSTOP, 2, "unresponsive"),
        (SIGKILL, 0, "died"),
        (SIGTERM, 1, "died"),
    ] {
        let folder = Folder::new();
        let flags =
            "--duration 100 --timeout 2 --verify-shapes 5 --verify-hang 5 --junit junit.xml";
        let strike = || folder.ranks()[victim].signal(signal);
        let run =
            folder.meddle_with(|| folder.stress(3, flags), || folder.has_checked_calls(), strike);
        run.blames(kind, &[victim]);
        let junit = fs::read_to_string(folder.path("junit.xml")).unwrap();
        assert!(junit.contains("<failure") || junit.contains("<error"), "{junit}");
    }
}

/// The nightly run plants the same three on GPUs.
#[test]
fn ranks_that_close_or_sleep_instead_of_calling_are_all_named() {
    let blames = |faults: &str, culprits: &[usize], words: &str| {
        let run = stress(3, &format!("--method two_shot --timeout 2 --max-nbytes 8K {faults}"));
        run.blames("not_issued", culprits);
        assert!(run.report["verdict"]["call"] == 10 && run.stderr.contains(words), "{run}");
    };
    at_once(&[
        &|| blames("--inject close:rank=2,call=10", &[2], "has closed"),
        &|| blames("--inject stall:rank=2,call=10 --graph", &[2], "rank 2 (host"),
        &|| blames("--inject stall:rank=0,call=10 --inject stall:rank=2,call=10", &[0, 2], "0, 2"),
    ]);
    stress(2, "--inject stall:rank=0,call=3 --inject close:rank=1,call=3").is_refused("every rank");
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
