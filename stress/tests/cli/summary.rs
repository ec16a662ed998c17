//! `stress report`.

use std::{fs, process::Command};

use serde_json::{Value, json};

use crate::{
    diagnose::check_metrics,
    harness::{Folder, Run},
};

fn report(folder: &Folder, words: &str) -> Run {
    let mut command = Command::new(env!("CARGO_BIN_EXE_stress"));
    command.arg("report").args(words.split(' ')).current_dir(folder.path("."));
    let output = command.output().unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    let code = output.status.code().unwrap();
    let (stdout, stderr) = (text(output.stdout), text(output.stderr));
    Run { command: format!("report {words}"), code, stdout, stderr, report: Value::Null }
}

fn save(folder: &Folder, name: &str, report: &Value) {
    fs::write(folder.path(name), format!("{report:#}")).unwrap();
}

fn page(folder: &Folder) -> String {
    fs::read_to_string(folder.path("page.html")).unwrap()
}

/// One method at 1K, 2K and so on.
fn timed(world_size: usize, times_us: &[f64]) -> Value {
    let rows = times_us.iter().enumerate().map(|(step, time)| {
        json!({"op": "all_reduce", "method": "two_shot", "dtype": "bf16", "bytes": 1024 << step,
            "time_us": time, "spread_us": 0.25})
    });
    json!({"schema": 1, "status": "pass", "backend": "cuda", "world_size": world_size,
        "shared_gpu": true, "results": Vec::from_iter(rows)})
}

#[test]
fn only_runs_on_like_nodes_are_plotted_against_their_number() {
    let folder = Folder::new();
    for (name, ranks, hosts, first_us) in
        [("a", 2, 1, 3.0), ("b", 4, 2, 17.0), ("c", 8, 4, 26.0), ("d", 8, 2, 99.0)]
    {
        let mut run = timed(ranks, &Vec::from_iter((0..7).map(|step| first_us + f64::from(step))));
        run["ranks"] =
            (0..ranks).map(|rank| json!({"host": format!("n{}", rank % hosts)})).collect();
        save(&folder, name, &run);
        run["results"]
            .as_array_mut()
            .unwrap()
            .iter_mut()
            .for_each(|row| row["expected_us"] = json!(8.25));
        save(&folder, &name.to_uppercase(), &run);
    }
    let scaling = |reports: &str| {
        assert_eq!(report(&folder, &format!("{reports} --html page.html")).code, 0);
        let page = page(&folder);
        let (_, rest) = page.split_once("Against the number of nodes")?;
        Some(rest.split_once("<h2>").unwrap().0.to_owned())
    };
    assert_eq!((scaling("a"), scaling("a d")), (None, None));
    let section = scaling("c a d b").unwrap();
    for words in
        ["2 ranks in each node", "share a GPU", "bf16, 1K<", "bf16, 4K<", "bf16, 64K<", "32.00"]
    {
        assert!(section.contains(words), "no {words} in {section}");
    }
    // Four sizes, on three numbers of nodes.
    assert_eq!((section.matches("<circle").count(), section.contains("99.00")), (12, false));
    assert!(!section.contains("expected"));

    let modelled = scaling("A B C").unwrap();
    assert_eq!(modelled.matches("<circle").count(), 2 * 12);
    assert!(
        modelled.contains(", expected</li>") && modelled.contains("expected 8.25"),
        "{modelled}"
    );
}

#[test]
fn a_real_benchmark_becomes_a_labelled_self_contained_page() {
    let folder = Folder::new();
    let bench = "bench --method two_shot_multimem --compare copy --sizes 128,1K,8K --iters 2";
    folder.stress(2, bench).ends(0, "pass");
    let run = report(&folder, "report.json --html page.html --baseline report.json");
    assert_eq!(run.code, 0, "{}", run.stderr);
    assert!(run.stdout.contains("0 regressions in 6 rows compared."), "{}", run.stdout);

    let page = page(&folder);
    assert_eq!(page.matches("<circle").count(), 2 * 6, "each row is a point in both plots");
    for text in ["The run passed", "not GPU timings", "Multicast was emulated", "Bus bandwidth"] {
        assert!(page.contains(text), "no '{text}'");
    }
    for text in ["<script", "src=", "href=\"http", "url(", "@import"] {
        assert!(!page.contains(text), "'{text}'");
    }
}

#[test]
fn verdicts_waits_and_stragglers_are_shown_and_all_text_is_escaped() {
    let (folder, markup) = (Folder::new(), "<zz>\u{1b}\"&");
    let row = json!({"op": markup, "method": markup, "dtype": markup,
        "buffers": markup, "bytes": 8, "time_us": 1});
    let hang = json!({
        "schema": 1, "status": markup, "command": markup, "backend": markup, "multicast": markup,
        "ranks": [{"host": "node0"}, {"host": markup, "device": {"name": markup, "ordinal": 5}}],
        "verdict": {"kind": "not_issued", "culprits": [1, 9], "call": 30, "message": markup,
            "evidence": {markup: [markup]}},
        "replay": "stress --seed 7 <in", "versions": {markup: markup}, "results": [row],
        "methods_run": [markup], "methods_unsupported": {markup: markup},
        "stragglers": [{"rank": 0, "lateness_us": 1500}], "waits_us": [[0, 9], [2, 0]],
    });
    save(&folder, "<zz>.json", &hang);
    let run = report(&folder, "<zz>.json --html page.html");
    assert_eq!(run.code, 0, "{}", run.stderr);

    let page = page(&folder);
    assert!(!page.contains("<zz") && !page.contains('\u{1b}') && !run.stdout.contains('\u{1b}'));
    for text in [
        "1 of 1 run failed",
        "<dt>kind</dt><dd>not_issued</dd>",
        "<dd>rank 1 (&lt;zz&gt;\u{fffd}&quot;&amp;, GPU 5), rank 9</dd>",
        "<pre>stress --seed 7 &lt;in</pre>",
        "<td>rank 0 (node0)</td><td class=\"number\">1.5 ms</td>",
        "rank 0 waited 9.0 µs for rank 1",
    ] {
        assert!(page.contains(text), "no '{text}'");
    }
}

#[test]
fn the_page_opens_with_the_part_and_a_host_name_stays_text_in_every_file() {
    let (folder, host) = (Folder::new(), "<zz>\"}\\\n\u{1b}&");
    let probe =
        |ranks, slow| json!({"kind": "network", "ranks": ranks, "latency_us": 9, "slow": slow});
    let mut run = timed(3, &[10.0]);
    (run["status"], run["command"]) = ("degraded".into(), "diagnose".into());
    run["ranks"] = json!([{"host": "a"}, {"host": host}, {"host": "c"}]);
    run["probes"] = json!([
        probe([0, 1], true),
        probe([1, 2], true),
        probe([0, 2], false),
        probe([0, 9], true)
    ]);
    run["suspects"] = json!([{"kind": "nic", "problem": "slow", "ranks": [1], "host": host, "nic": host,
        "name": host, "evidence": {"summary": host}, "next_step": host}]);
    save(&folder, "run.json", &run);
    let files =
        "--html page.html --drain-list drain --prometheus metrics --junit out.xml --json out.json";
    assert_eq!(report(&folder, &format!("run.json {files}")).code, 0);
    let run = report(&folder, &format!("run.json {files} --fail-on-degraded"));
    assert_eq!((run.code, run.stdout.lines().count()), (9, 5), "{run}");

    let (page, read) = (page(&folder), |name| fs::read_to_string(folder.path(name)).unwrap());
    assert!(
        page.contains("<h1 class=\"bad\">The NIC of rank 1 on &lt;zz&gt;") && !page.contains("<zz")
    );
    let cells =
        ["faulty", "sound"].map(|class| page.matches(&format!("<rect class=\"{class}")).count());
    assert_eq!(cells, [4, 2]);
    assert_eq!(read("drain"), "<zz>\"}\\\u{fffd}\u{fffd}&\n");
    assert!(check_metrics(&folder, "metrics").contains("host=\"<zz>\\\"}\\\\\\n\u{fffd}&\""));
    assert_eq!(quick_junit::Report::deserialize_from_str(&read("out.xml")).unwrap().failures, 2);
    let summary: Value = serde_json::from_str(&read("out.json")).unwrap();
    assert_eq!(
        (&summary["status"], &summary["suspects"][0]["host"]),
        (&json!("degraded"), &json!(host))
    );
}

#[test]
fn the_trend_has_each_row_of_each_dated_run_in_the_order_of_time() {
    let folder = Folder::new();
    for (name, day, time) in [("a", 20, 12.0), ("b", 2, 10.0), ("c", 11, 11.0)] {
        let mut run = timed(8, &[time, 2.0 * time]);
        run["started_at"] = format!("2026-03-{day:02}T02:00:00Z").into();
        save(&folder, name, &run);
    }
    save(&folder, "old", &timed(8, &[99.0]));
    let run = report(&folder, "a b c old --trend --html page.html");
    run.prints("old: not in the trend");
    let page = page(&folder);
    let trend = page.split("<h2>").find(|part| part.starts_with("Trend")).unwrap();
    assert_eq!((trend.matches("<svg").count(), trend.matches("<circle").count()), (2, 6));
    let places =
        ["2026-03-02 02:00:00", "10.00", "11.00", "12.00"].map(|text| trend.find(text).unwrap());
    assert!(places.is_sorted() && !trend.contains("99.00"));
    report(&folder, "old --trend --html page.html").is_refused("needs a report with timings");
}

#[test]
fn only_rows_beyond_the_noise_are_regressions() {
    let folder = Folder::new();
    save(&folder, "old.json", &timed(8, &[10.0, 10.0, 10.0, 10.0]));
    save(&folder, "new.json", &timed(8, &[10.9, 11.1, 5.0]));
    let run = report(&folder, "new.json --baseline old.json");
    assert_eq!(run.code, 7);
    assert_eq!(
        run.stdout,
        "new.json: 1 regression in 3 rows compared; 1 row only in the baseline.\n  \
         SLOWER: two_shot at 2K (all_reduce, bf16): 11.10 us, was 10.00 (+11.0%; the limit is 11.00)\n  \
         The ranks share a GPU: these are not NVLink timings.\n"
    );
    assert_eq!(report(&folder, "new.json --baseline old.json --html page.html").code, 7);
    assert!(page(&folder).contains("<title>stress: 1 regression</title>"));
}

#[test]
fn json_and_junit_say_what_was_found() {
    let folder = Folder::new();
    save(&folder, "old.json", &timed(8, &[10.0, 10.0]));
    save(&folder, "new.json", &timed(8, &[10.0, 20.0]));
    save(&folder, "hang.json", &json!({"schema": 1, "status": "hang"}));
    let summarise = |words: &str| {
        let code = report(&folder, &format!("{words} --json out.json --junit out.xml")).code;
        let [json, xml] =
            ["out.json", "out.xml"].map(|name| fs::read_to_string(folder.path(name)).unwrap());
        let junit = quick_junit::Report::deserialize_from_str(&xml).unwrap();
        (
            code,
            serde_json::from_str::<Value>(&json).unwrap(),
            [junit.tests, junit.failures, junit.errors],
        )
    };

    let (code, summary, cases) = summarise("new.json hang.json --baseline old.json");
    assert_eq!((code, &summary["status"], cases), (7, &json!("regression"), [3, 2, 0]));
    assert_eq!(summary["reports"][1], json!({"file": "hang.json", "status": "hang"}));
    let slower = &summary["regressions"][0];
    assert_eq!((&slower["bytes"], &slower["baseline_us"]), (&json!(2048), &json!(10.0)));

    let (code, summary, cases) = summarise("new.json");
    assert_eq!((code, &summary["status"], cases), (0, &json!("pass"), [2, 0, 0]));
    let (code, summary, cases) = summarise("gone.json");
    assert_eq!((code, &summary["status"], cases), (2, &json!("setup_failed"), [1, 0, 1]));
}

#[test]
fn comparing_nothing_is_no_success() {
    let folder = Folder::new();
    save(&folder, "old.json", &timed(8, &[10.0]));
    save(&folder, "four.json", &timed(4, &[99.0]));
    save(&folder, "check.json", &timed(8, &[]));
    let run = report(&folder, "four.json check.json --baseline old.json --html page.html");
    run.is_refused("no report could be compared with old.json");
    assert!(run.stdout.contains("check.json: not compared: it has no timings"));
    assert!(page(&folder).contains("Nothing could be compared"));
    report(&folder, "old.json --baseline check.json").is_refused("which has no timings");

    let run = report(&folder, "four.json old.json --baseline old.json");
    assert_eq!(run.code, 0);
    assert!(run.stdout.contains("(world size: 4, but 8 in the baseline)"), "{}", run.stdout);
}

#[test]
fn bad_files_are_named_and_reports_are_never_overwritten() {
    let folder = Folder::new();
    save(&folder, "a.json", &timed(8, &[10.0]));
    save(&folder, "b.json", &timed(8, &[10.0]));
    let before = fs::read(folder.path("a.json")).unwrap();
    fs::write(folder.path("cut.json"), "{\n\"schema\": 1,").unwrap();
    std::os::unix::fs::symlink("a.json", folder.path("link.html")).unwrap();
    for (words, cause) in [
        ("a.json", "--html"),
        ("a.json cut.json --html page.html", "cut.json: it is cut short at line 2"),
        ("a.json --baseline gone.json", "cannot read gone.json"),
        ("a.json --html gone/page.html", "cannot write gone/page.html"),
        ("a.json --html link.html", "would overwrite a report"),
        ("b.json --baseline a.json --html link.html", "would overwrite a report"),
        ("--html a.json b.json", "would overwrite a report"),
        ("--json a.json b.json --html page.html", "would overwrite a report"),
        ("--drain-list a.json b.json", "would overwrite a report"),
        ("--junit a.json b.json --html page.html", "would overwrite a report"),
    ] {
        report(&folder, words).is_refused(cause);
    }
    assert_eq!(fs::read(folder.path("a.json")).unwrap(), before);
    assert_eq!(folder.files(), ["a.json", "b.json", "cut.json", "link.html"]);
}
