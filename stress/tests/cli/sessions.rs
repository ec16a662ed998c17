use crate::harness::stress;

#[test]
fn all_gather_passes_with_its_defaults_in_one_domain_and_in_two() {
    for (ranks, flags) in [(2, "--dtype all"), (8, "--domain-size 4")] {
        let run = stress(ranks, &format!("all-gather {flags}"));
        let report = run.ends(0, "pass");
        assert!(report["calls_checked"].as_u64().unwrap() > 800);
        let timed =
            |op| report["results"].as_array().unwrap().iter().filter(|row| row["op"] == op).count();
        assert_eq!((timed("all_gather"), timed("reduce_scatter")), (10, 8));
        assert!(run.stdout.contains("nccl is n/a"), "{}", run.stdout);
        for rank in 0..ranks {
            let time_us = report["results"][0]["rank_times_us"][rank].as_f64().unwrap();
            let bandwidth = (ranks * 4096) as f64 / time_us / 1e3;
            run.prints(&format!("all_gather 4K {rank} {time_us:.1} / {bandwidth:.2}"));
        }
    }
}

#[test]
fn tensors_larger_than_the_workspace_and_batches_larger_than_a_launch_pass() {
    let flags = "all-gather --no-bench --num-ops 12 --num-stress-iterations 1 --shape 301,400";
    stress(6, &format!("{flags} --domain-size 2")).ends(0, "pass");
    let batches = "--num-max-inflight-agrs 12 --overlap-from 1G --multicast-slices true";
    assert_eq!(stress(3, &format!("{flags} {batches}")).ends(0, "pass")["multicast"], "emulated");
}

#[test]
fn the_report_says_whether_a_gather_used_multicast() {
    for (is_wanted, multicast) in [(false, "unused"), (true, "emulated")] {
        let flags = format!("--collective all_gather --sizes 3K --multicast-slices {is_wanted}");
        let run = stress(3, &format!("bench --iters 1 {flags}"));
        assert_eq!(run.ends(0, "pass")["multicast"], multicast);
    }
}

#[test]
fn gathers_and_barriers_pass_in_graphs_across_domains() {
    let checked = |flags: &str| {
        let run = stress(4, &format!("{flags} --domain-size 2"));
        run.ends(0, "pass")["calls_checked"].as_u64().unwrap()
    };
    let gather = "all-gather --no-bench --num-ops 12 --num-stress-iterations 1";
    assert_eq!(checked(&format!("{gather} --graph")), 3 * checked(gather));
    assert_eq!(checked("barrier --iters 9 --graph"), 3 * 9 + 4);
}

#[test]
fn the_barrier_passes_in_each_mode_and_says_its_shape() {
    for (ranks, flags, shape) in [
        (2, "", "1 x 2. The barrier is hybrid"),
        (8, "--domain-size 4", "2 x 4. The barrier is hybrid"),
        (6, "--domain-size 2 --allow-hybrid-mode 0 --iters 100", "3 x 2. The barrier is flat"),
    ] {
        let run = stress(ranks, &format!("barrier {flags}"));
        let report = run.ends(0, "pass");
        assert_eq!(report["results"][0]["op"], "barrier");
        for rank in 0..ranks {
            let time_us = report["results"][0]["rank_times_us"][rank].as_f64().unwrap();
            let host = report["ranks"][rank]["host"].as_str().unwrap();
            run.prints(&format!("{rank} {host} {time_us:.2}"));
        }
        assert!(
            run.stdout.contains(shape) && run.stdout.contains("qps 8 is ignored"),
            "{}",
            run.stdout
        );
    }
}

#[test]
fn creating_and_destroying_leaks_nothing() {
    let run = stress(2, "barrier --iters 10 --do-pressure-test");
    run.ends(0, "pass");
    assert!(run.stdout.contains("500 cycles"), "{}", run.stdout);
    run.prints("4M of new memory a rank, which its domain mapped");
}

#[test]
fn faults_are_blamed_in_both_commands() {
    const GATHER: &str = "all-gather --no-bench --num-ops 10 --num-stress-iterations 1";
    const FLAT: &str = "barrier --iters 30 --domain-size 2 --allow-hybrid-mode 0";
    for (command, fault, call, code, kind) in [
        (GATHER, "stall", 4, 3, "not_issued"),
        (&format!("{GATHER} --overlap-from 0"), "block", 4, 3, "not_started"),
        (&format!("{GATHER} --domain-size 2"), "skip", 5, 3, "call_skipped"),
        (&format!("{GATHER} --domain-size 2"), "drop_signal", 4, 3, "signal_lost"),
        (GATHER, "mismatch", 4, 4, "arguments_differ"),
        (GATHER, "corrupt", 4, 1, "wrong_output"),
        (FLAT, "drop_signal", 7, 3, "signal_lost"),
        (FLAT, "freeze", 7, 3, "stuck_in_kernel"),
        (FLAT, "corrupt", 7, 1, "wrong_output"),
    ] {
        let run = stress(4, &format!("{command} --timeout 1 --inject {fault}:rank=1,call={call}"));
        let verdict = &run.report["verdict"];
        let found = (
            run.code,
            verdict["kind"].as_str(),
            verdict["culprits"].to_string(),
            verdict["call"].as_u64(),
        );
        assert_eq!(
            found,
            (code, Some(kind), "[1]".into(), Some(call)),
            "{command}, {fault}: {}",
            run.stderr
        );
    }
}

#[test]
fn a_process_count_is_pointed_to_mpirun() {
    for command in ["all-gather", "barrier"] {
        stress(1, &format!("{command} --num-processes 8")).is_refused("mpirun -np 8");
    }
}
