use approx::assert_relative_eq;
use serde_json::Value;

use crate::harness::{Folder, stress};

#[test]
fn rows_hold_checked_timings_and_the_bandwidths_that_follow_from_them() {
    let run = stress(3, "bench --sizes 1K,8K --method one_shot,two_shot --compare copy --iters 4");
    let report = run.ends(0, "pass");
    assert!(run.stdout.contains("not GPU timings"), "{}", run.stdout);
    assert_eq!(report["calls_checked"], 16);
    let rows = report["results"].as_array().unwrap();
    let keys: Vec<_> = rows
        .iter()
        .map(|row| format!("{} {}", row["method"].as_str().unwrap(), row["bytes"]))
        .collect();
    assert_eq!(
        keys,
        [
            "one_shot 1024",
            "two_shot 1024",
            "copy 1024",
            "one_shot 8192",
            "two_shot 8192",
            "copy 8192"
        ]
    );
    for row in rows {
        let number = |key: &str| row[key].as_f64().unwrap();
        assert_relative_eq!(
            number("algbw"),
            number("bytes") / number("time_us") / 1e3,
            max_relative = 1e-9
        );
        assert_relative_eq!(number("busbw"), number("algbw") * 4.0 / 3.0, max_relative = 1e-9);
        run.prints(&format!("{:.2} / {:.2}", number("algbw"), number("busbw")));
        assert_eq!((&row["op"], &row["wrong"]), (&"all_reduce".into(), &0.into()));
    }
}

#[test]
fn in_place_our_rows_say_so_and_their_sums_are_still_checked() {
    let flags = "bench --in-place --sizes 4K --iters 6 --method one_shot,two_shot";
    let run = stress(3, &format!("{flags} --compare copy"));
    let report = run.ends(0, "pass");
    run.prints("ours in place");
    assert_eq!(report["calls_checked"], 8);
    let rows = report["results"].as_array().unwrap().iter();
    assert_eq!(Vec::from_iter(rows.map(|row| row["in_place"] == true)), [true, true, false]);

    stress(3, &format!("{flags} --inject bad_gpu:rank=1")).ends(1, "wrong_result");
    for other in ["--collective broadcast", "--pattern kARResidualRMSNorm"] {
        let run = stress(1, &format!("bench --in-place --sizes 4K {other}"));
        assert!(run.stderr.contains("--in-place times plain all-reduces"), "{}", run.stderr);
    }
}

#[test]
fn a_library_that_cannot_run_shows_why_and_the_trace_has_a_track_a_rank() {
    let folder = Folder::new();
    let flags = "--buffers registered --compare nccl,nvshmem,mpi --eager --profile trace.json";
    let run = folder.stress(2, &format!("bench --sizes 256K --iters 2 --method two_shot {flags}"));
    let report = run.ends(0, "pass");
    assert!(run.stdout.contains("nccl is n/a: NCCL needs a GPU"), "{}", run.stdout);
    assert_eq!(report["comparisons_unavailable"].as_object().unwrap().len(), 3);
    assert_eq!(
        (&report["results"][1]["method"], &report["results"][1]["wrong"]),
        (&"mpi".into(), &0.into())
    );
    assert!(report["host_cost"]["call_us"].as_f64().unwrap() > 0.0);

    let trace = std::fs::read(folder.path("trace.json")).unwrap();
    let trace: Value = serde_json::from_slice(&trace).unwrap();
    for rank in 0..2 {
        let events = trace["traceEvents"].as_array().unwrap().iter();
        assert_eq!(events.filter(|e| e["pid"] == rank && e["name"] == "two_shot 256K").count(), 7);
    }
}

fn sizes(report: &Value) -> Vec<u64> {
    report["results"].as_array().unwrap().iter().map(|row| row["bytes"].as_u64().unwrap()).collect()
}

#[test]
fn a_command_line_of_nccl_tests_runs() {
    let flags = "-b 1K -e 3K -i 1K -g 1 -t 1 -n 2 -w 1 -c 3 -d float -o sum";
    let run = stress(1, &format!("bench --method two_shot {flags}"));
    let report = run.ends(0, "pass");
    assert_eq!(sizes(report), [1024, 2048, 3072]);
    assert_eq!(report["results"][0]["dtype"], "fp32");
    assert_eq!(report["calls_checked"], 3 * (2 + 3));
    stress(1, "bench -g 8").is_refused("start a rank for each GPU");
}

#[test]
fn a_command_line_of_triton_distributed_runs() {
    let folder = Folder::new();
    let flags = "--max_nbytes 2048 --iters 2 --warmup_iters 1 --alignment 48 --debug --profile";
    let run = folder.stress(1, &format!("bench --method two_shot {flags}"));
    assert_eq!(sizes(run.ends(0, "pass")), [96, 960]);
    assert_eq!(folder.files(), ["report.json", "stress-trace.json"]);
}

#[test]
fn each_collective_has_its_bus_factor_and_its_reduction() {
    let run =
        stress(3, "bench --collective all -o avg -d int64 --sizes 6K -n 2 -w 1 --compare copy,mpi");
    let rows = run.ends(0, "pass")["results"].as_array().unwrap();
    let ours = rows.iter().filter(|row| row["method"] != "copy").map(|row| {
        let thirds = 3.0 * row["busbw"].as_f64().unwrap() / row["algbw"].as_f64().unwrap();
        assert_eq!(row["bytes"], 6 << 10);
        format!(
            "{} {} {thirds:.0}",
            row["op"].as_str().unwrap(),
            row["reduction"].as_str().unwrap_or("-")
        )
    });
    let expected = "all_reduce avg 4, all_gather - 2, reduce_scatter avg 2, broadcast - 3, reduce avg 3, \
                    all_to_all - 2, send_recv - 3";
    assert_eq!((Vec::from_iter(ours).join(", "), rows.len()), (expected.into(), 14));
    run.prints("reduce_scatter avg 6K int64");
}
