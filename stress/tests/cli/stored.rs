//! What the release 0d776ec wrote and accepted must still be read and accepted.

use std::{collections::BTreeSet, fs, process::Command};

use safetensors::SafeTensors;
use serde_json::{Value, json};

use crate::harness::Folder;

const STORED: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/stored/0d776ec");
const REPORTS: [&str; 6] =
    ["check.json", "hang.json", "wrong.json", "wrong-fused.json", "bench.json", "bench-fused.json"];

/// A copy of the stored files, since some commands rewrite what they open.
fn stored() -> Folder {
    let folder = Folder::new();
    for entry in fs::read_dir(STORED).unwrap().map(Result::unwrap) {
        fs::copy(entry.path(), folder.path(entry.file_name().to_str().unwrap())).unwrap();
    }
    folder
}

fn text(name: &str) -> String {
    fs::read_to_string(format!("{STORED}/{name}")).unwrap()
}

fn report(name: &str) -> Value {
    serde_json::from_str(&text(name)).unwrap()
}

/// The arguments that wrote `file`.
fn command_for(file: &str) -> String {
    let commands = text("commands.txt");
    commands.lines().find(|line| line.ends_with(&format!(" {file}"))).unwrap().into()
}

/// The standard output of a command that needs no launcher, and must succeed.
fn stdout(folder: &Folder, words: &str) -> String {
    let mut command = Command::new(env!("CARGO_BIN_EXE_stress"));
    let output = command.args(words.split(' ')).current_dir(folder.path(".")).output().unwrap();
    assert!(output.status.success(), "{words}: {output:?}");
    String::from_utf8(output.stdout).unwrap()
}

#[test]
fn the_page_shows_every_verdict_timing_and_wait_of_the_stored_reports() {
    let folder = stored();
    for name in REPORTS {
        stdout(&folder, &format!("report {name} --html page.html"));
        let (page, report) = (fs::read_to_string(folder.path("page.html")).unwrap(), report(name));
        let items = |key: &str| report[key].as_array().unwrap().iter();

        let texts = [&report["status"], &report["verdict"]["message"], &report["replay"]];
        let mut expected: Vec<String> =
            texts.iter().filter_map(|own| own.as_str()).map(String::from).collect();
        let evidence = report["verdict"]["evidence"].as_object().into_iter().flatten();
        expected.extend(
            evidence
                .filter(|(_, value)| !value.is_null())
                .map(|(key, _)| format!("<dt>{key}</dt>")),
        );
        expected.extend(
            items("results").map(|row| format!(">{:.2}<", row["time_us"].as_f64().unwrap())),
        );
        expected.extend(
            items("stragglers").map(|late| format!("<td>rank {} (node)</td>", late["rank"])),
        );
        expected.extend((0..items("waits_us").len()).map(|rank| format!("rank {rank} waited")));
        for part in expected {
            assert!(page.contains(&part), "the page of {name} lacks {part}");
        }
    }
}

#[test]
fn every_row_of_a_stored_benchmark_serves_as_a_baseline() {
    for name in ["bench.json", "bench-fused.json"] {
        let rows = report(name)["results"].as_array().unwrap().len();
        let said = stdout(&stored(), &format!("report {name} --baseline {name}"));
        assert!(said.contains(&format!("0 regressions in {rows} rows compared.")), "{said}");
    }
}

/// Each key's path and the type of its value, such as `.ranks[].host: string`. A null may have any
/// type, so it gives only the path.
fn keys(value: &Value, path: &str) -> BTreeSet<String> {
    let (kind, inner) = match value {
        Value::Null => return [path.into()].into(),
        Value::Bool(_) => ("boolean", Vec::new()),
        Value::Number(_) => ("number", Vec::new()),
        Value::String(_) => ("string", Vec::new()),
        Value::Array(items) => {
            ("array", items.iter().map(|item| (item, format!("{path}[]"))).collect())
        }
        Value::Object(fields) => {
            ("object", fields.iter().map(|(key, item)| (item, format!("{path}.{key}"))).collect())
        }
    };
    let inner = inner.iter().flat_map(|(item, path)| keys(item, path));
    inner.chain([path.into(), format!("{path}: {kind}")]).collect()
}

#[test]
fn the_same_commands_still_write_every_key_with_its_type() {
    for name in REPORTS {
        let (folder, old) = (Folder::new(), report(name));
        let run = folder.stress(2, &command_for(name));
        let new = fs::read(folder.path(name)).unwrap_or_else(|_| panic!("{}", run.stderr));
        let new: Value = serde_json::from_slice(&new).unwrap();
        for key in ["/schema", "/status", "/command", "/verdict/kind", "/verdict/culprits"] {
            assert_eq!(new.pointer(key), old.pointer(key), "{key} of {name}");
        }
        let lost = &keys(&old, "") - &keys(&new, "");
        assert!(lost.is_empty(), "{name} has lost {lost:?}");
    }
}

#[test]
fn every_flag_of_every_command_is_still_known() {
    let flags = text("flags.txt");
    for (command, flags) in flags.lines().map(|line| line.split_once(": ").unwrap()) {
        for flag in flags.split(' ') {
            // The parser stops at the first word that it does not know, so nothing runs.
            let mut stress = Command::new(env!("CARGO_BIN_EXE_stress"));
            let output = stress.args([command, flag, "--no-such-flag"]).output().unwrap();
            let stderr = String::from_utf8(output.stderr).unwrap();
            let is_known = output.status.success()
                || stderr.contains("unexpected argument '--no-such-flag'")
                || stderr.contains("a value is required");
            assert!(is_known, "{command} {flag}: {stderr}");
        }
    }
}

#[test]
fn auto_follows_a_stored_tuning_table_and_tune_keeps_all_of_it() {
    let folder = stored();
    let run = folder.stress(2, "--tuning tuning.toml --iters 1 --verify-shapes 10 --verify-hang 0");
    assert_eq!(run.ends(0, "pass")["methods_run"], json!(["double_tree"]));

    let on_another_machine =
        "tune --method two_shot --max-nbytes 4K --iters 1 --output tuning.toml";
    folder.stress(1, on_another_machine).ends(0, "pass");
    let (old, new) = (text("tuning.toml"), fs::read_to_string(folder.path("tuning.toml")).unwrap());
    assert_eq!(new.matches("[[table]]").count(), 2, "{new}");
    assert!(new.contains(&old[old.find("[[table]]").unwrap()..]), "{new}");
}

#[test]
fn a_stored_sweep_is_complete_and_its_side_file_still_guards_it() {
    let (folder, sweep) = (stored(), command_for("sweep.csv"));
    let run = folder.stress(2, &sweep);
    run.ends(0, "pass");
    assert!(run.stdout.contains("0 of 4 configurations"), "{}", run.stdout);
    folder
        .stress(2, &format!("{sweep} --dtype fp16"))
        .is_refused("measured with bf16 on simulator");
    for name in ["sweep.csv", "sweep.csv.json"] {
        assert_eq!(fs::read_to_string(folder.path(name)).unwrap(), text(name));
    }
}

#[test]
fn stored_tensor_dumps_give_the_stored_outputs() {
    for name in ["sum.safetensors", "fused.safetensors"] {
        let folder = stored();
        let old = fs::read(folder.path(name)).unwrap();
        fs::remove_file(folder.path(name)).unwrap();
        folder.stress(2, &command_for(name)).ends(0, "pass");
        let new = fs::read(folder.path(name)).unwrap();

        let [old, new] = [&old, &new].map(|file| SafeTensors::deserialize(file).unwrap());
        assert!(!old.is_empty());
        for (tensor, contents) in old.tensors() {
            assert_eq!(new.tensor(&tensor).unwrap(), contents, "{tensor} of {name}");
        }
    }
}
