use std::{
    fs::{self, File},
    io::{BufRead, BufReader},
    process::{Command, Stdio},
};

use crate::harness::Folder;

const QUICK: &str = "--iters 1 --verify-shapes 10 --verify-hang 0";

#[test]
fn auto_follows_a_tuned_table_and_other_hardware_ignores_it() {
    let folder = Folder::new();
    let tune = "tune --method double_tree --max-nbytes 8K --iters 2 --tuning t.toml";
    folder.stress(2, tune).ends(0, "pass");
    let tuned = folder.stress(2, &format!("--tuning t.toml {QUICK}"));
    assert_eq!(tuned.ends(0, "pass")["methods_run"], serde_json::json!(["double_tree"]));
    assert!(folder.stress(2, "info --tuning t.toml").stdout.contains("by t.toml"));

    let ordered = folder.stress(2, &format!("--tuning t.toml --deterministic {QUICK}"));
    assert_eq!(ordered.ends(0, "pass")["methods_run"], serde_json::json!(["two_shot"]));

    let elsewhere = folder.stress(3, &format!("--tuning t.toml {QUICK}"));
    assert!(!elsewhere.ends(0, "pass")["methods_run"].to_string().contains("double_tree"));
    assert_eq!(elsewhere.stderr.matches("warning: t.toml is ignored").count(), 1);

    folder.stress(3, tune).ends(0, "pass");
    assert_eq!(fs::read_to_string(folder.path("t.toml")).unwrap().matches("[[table]]").count(), 2);
}

#[test]
fn tuning_fits_the_prices_behind_the_expected_times() {
    let folder = Folder::new();
    let flags = "--domain-size 1 --method two_shot --iters 2";
    let tuned = folder.stress(2, &format!("tune {flags} --max-nbytes 8K --output t.toml"));
    tuned.ends(0, "pass");
    assert!(tuned.stdout.contains("The cost model is within"), "{}", tuned.stdout);
    let expected = |more: &str| {
        let run = folder.stress(2, &format!("bench {flags} --sizes 8K --compare copy {more}"));
        let rows = run.ends(0, "pass")["results"].as_array().unwrap().clone();
        assert_eq!(rows[1].get("expected_us"), Some(&serde_json::Value::Null));
        rows[0]["expected_us"].as_f64().unwrap()
    };
    // The simulator is far slower than the GPU that the built-in prices describe.
    let (built_in, fitted) = (expected(""), expected("--tuning t.toml"));
    assert!((10.0..25.0).contains(&built_in) && fitted > 2.0 * built_in, "{built_in}, {fitted}");
}

#[test]
fn a_damaged_table_is_refused_and_left_untouched() {
    let folder = Folder::new();
    fs::write(folder.path("t.toml"), "format = 1\ntabel = []\n").unwrap();
    for command in ["info --tuning t.toml", "tune --output t.toml"] {
        folder.stress(2, command).is_refused("t.toml: line 2: unknown field `tabel`");
    }
    folder.stress(2, "--tuning missing.toml").is_refused("missing.toml");
    assert_eq!(fs::read_to_string(folder.path("t.toml")).unwrap(), "format = 1\ntabel = []\n");
}

#[test]
fn a_table_that_another_run_saves_meanwhile_is_kept() {
    let (folder, other) = (Folder::new(), include_str!("../stored/0d776ec/tuning.toml"));
    let lock = File::create(folder.path("t.toml.lock")).unwrap();
    lock.lock().unwrap();
    let flags = "tune --backend sim --method two_shot --max-nbytes 4K --iters 1 --output t.toml";
    let mut tune = Command::new(env!("CARGO_BIN_EXE_stress"));
    tune.args(flags.split(' ')).current_dir(folder.path(".")).stdout(Stdio::piped());
    let mut tune = tune.spawn().unwrap();
    // It prints its rules when it has measured them, just before it saves them.
    let mut lines = BufReader::new(tune.stdout.take().unwrap()).lines();
    assert!(lines.any(|line| line.unwrap().contains("ordinary")));
    fs::write(folder.path("t.toml"), other).unwrap();
    drop(lock);

    assert!(tune.wait().unwrap().success());
    let saved = fs::read_to_string(folder.path("t.toml")).unwrap();
    assert_eq!(saved.matches("[[table]]").count(), 2, "{saved}");
    assert_eq!(folder.files(), ["t.toml"]);
}

#[test]
fn a_deterministic_table_is_measured_among_the_ordered_methods() {
    let flags = "--method two_shot,double_tree --max-nbytes 4K --iters 1 --output t.toml";
    let run = Folder::new().stress(1, &format!("tune --deterministic {flags}"));
    assert_eq!(run.ends(0, "pass")["methods_run"], serde_json::json!(["two_shot"]));
}
