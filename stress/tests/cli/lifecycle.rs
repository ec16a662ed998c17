//! A job's start and end, where MPI waits for every rank, and the one story that it leaves.

use std::{
    fs, thread,
    time::{Duration, Instant},
};

use libc::{SIGCONT, SIGSTOP};

use crate::{
    harness::{Folder, Run, at_once},
    trap::{SLEEP, trap},
};

const QUICK: &str = "--method two_shot --iters 1 --verify-shapes 1 --verify-hang 0 --timeout 2";

/// Three ranks that must hang, in a folder where an earlier job has passed.
fn run_under(words: &[String]) -> Run {
    let folder = Folder::new();
    fs::write(folder.path("report.xml"), "an earlier pass").unwrap();
    let start = Instant::now();
    let run = folder.stress_under(3, words, &format!("{QUICK} --junit report.xml"));
    assert!(start.elapsed() < Duration::from_secs(60), "{run}");
    let junit = fs::read_to_string(folder.path("report.xml")).unwrap();
    assert!(junit.contains(r#"type="hang""#), "{junit}: {run}");
    folder.assert_no_rank_is_left();
    run
}

/// These all wait for a deadline of over ten seconds, so they share a test.
#[test]
fn mpis_start_and_end_have_a_deadline_that_a_suspension_does_not_use_up() {
    let stopped = || run_under(&trap("MPI_Init", Some(0), SIGSTOP)).blames("unresponsive", &[0]);
    // The launcher wakes it as it ends the job, and it then finds the verdict on disk.
    let stopped_before_main = || {
        let script = r#"[ "$OMPI_COMM_WORLD_RANK" != 2 ] || kill -STOP $$; exec "$@""#;
        run_under(&["sh", "-c", script, "sh"].map(String::from)).blames("unresponsive", &[2]);
    };
    let asleep = |call| {
        let run = run_under(&trap(call, Some(1), SLEEP));
        assert_eq!(run.ends(3, "hang")["verdict"]["evidence"]["phase"], call, "{run}");
        assert!(!run.stdout.contains("PASS"), "{run}");
    };
    let suspended = || {
        let (folder, trap) = (Folder::new(), trap("MPI_Init", None, SIGSTOP));
        let are_all_stopped = || folder.ranks().iter().filter(|own| own.is_stopped).count() == 2;
        let resume = || {
            thread::sleep(Duration::from_secs(14));
            folder.ranks().iter().for_each(|rank| rank.signal(SIGCONT));
        };
        let job = || folder.stress_under(2, &trap, QUICK);
        folder.meddle_with(job, are_all_stopped, resume).ends(0, "pass");
    };
    at_once(&[
        &stopped,
        &stopped_before_main,
        &|| asleep("MPI_Init"),
        &|| asleep("MPI_Finalize"),
        &suspended,
    ]);
}

/// The launcher wakes a stopped rank before it ends it, so rank 0 gets to finish what it was doing.
#[test]
fn rank_0_that_wakes_after_the_verdict_leaves_it_and_claims_no_pass() {
    let stopped_in = |place| run_under(&trap(place, Some(0), SIGSTOP)).blames("unresponsive", &[0]);
    at_once(&[&|| stopped_in("MPI_Finalize"), &|| stopped_in("rename")]);
}

#[test]
fn rank_0_that_wakes_in_the_last_vote_does_not_go_on_to_finalize() {
    let mut words = trap("free the symmetric heap", Some(0), SIGSTOP);
    words.insert(1, "TRAP_FORBIDS_FINALIZE=1".into());
    let run = run_under(&words);
    run.blames("unresponsive", &[0]);
    assert!(!run.stderr.contains("forbidden"), "{run}");
}

#[test]
fn every_rank_removes_an_earlier_report_since_hosts_may_not_share_the_folder() {
    let folder = Folder::new();
    fs::create_dir(folder.path("1")).unwrap();
    fs::write(folder.path("1/report.json"), r#"{"schema": 1, "status": "pass"}"#).unwrap();
    let script = r#"[ "$OMPI_COMM_WORLD_RANK" = 0 ] || cd 1; exec "$@""#;
    folder.stress_under(2, &["sh", "-c", script, "sh"].map(String::from), QUICK).ends(0, "pass");
    assert!(!folder.path("1/report.json").exists());
}

#[test]
fn a_hang_in_teardown_does_not_hide_the_failure_before_it() {
    let trap = trap("MPI_Finalize", Some(1), SIGSTOP);
    let run =
        Folder::new().stress_under(2, &trap, &format!("{QUICK} --inject corrupt:rank=0,call=0"));
    run.blames("wrong_output", &[0]);
}

#[test]
fn a_rank_that_stops_within_a_long_message_does_not_hold_up_its_receivers_mpi() {
    let mut trap = trap("a long send", Some(1), SIGSTOP);
    // Otherwise the receiver might read the sender's memory by itself.
    trap.push("OMPI_MCA_btl_vader_single_copy_mechanism=none".into());
    let flags = "bench --domain-size 1 --method two_shot --sizes 16K --iters 2 --timeout 2";
    Folder::new().stress_under(2, &trap, flags).blames("unresponsive", &[1]);
}
