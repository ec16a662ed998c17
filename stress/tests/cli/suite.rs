//! `stress suite` as an installed binary runs it, with no script around it.

use std::{
    env, fs,
    os::unix::fs::PermissionsExt,
    process::{Command, Output},
};

use crate::harness::Folder;

const STRESS: &str = env!("CARGO_BIN_EXE_stress");

/// Runs in `folder`, whose programs come first on the path.
fn suite(folder: &Folder, words: &[&str]) -> Output {
    let path = format!("{}:{}", folder.path(".").display(), env::var("PATH").unwrap());
    let mut command = Command::new(STRESS);
    command.arg("suite").args(words).env("PATH", path).current_dir(folder.path("."));
    command.output().unwrap()
}

fn install(folder: &Folder, program: &str, script: &str) {
    fs::write(folder.path(program), script).unwrap();
    fs::set_permissions(folder.path(program), fs::Permissions::from_mode(0o755)).unwrap();
}

/// A program that only notes its arguments, each on a line.
const RECORDER: &str = "#!/bin/sh\nprintf '%s\\n' \"$@\" >arguments\n";

fn read(folder: &Folder, name: &str) -> String {
    fs::read_to_string(folder.path(name)).unwrap()
}

#[test]
fn nightly_runs_itself_into_a_dated_folder() {
    let folder = Folder::new();
    install(&folder, "launcher", include_str!("fake_launcher.sh"));
    let output = suite(&folder, &["nightly", "-np", "2", "--launcher", "launcher", "--quick"]);
    assert_eq!(output.status.code(), Some(0), "{output:?}");
    let program = fs::canonicalize(STRESS).unwrap();
    assert!(read(&folder, "launches").starts_with(&format!("-n 2 {} info", program.display())));
    let night = fs::read_dir(folder.path("nightly")).unwrap().next().unwrap().unwrap();
    assert!(night.path().join("index.html").exists());
}

#[test]
fn qualify_gives_the_launcher_its_words_as_they_were_typed() {
    let folder = Folder::new();
    install(&folder, "launcher", RECORDER);
    let launcher = ["launcher", "-np", "2", "--map_by", "a b; $c", "--help", "--only"];
    let output =
        suite(&folder, &[&["qualify", "--only", "^wrap$", STRESS, "out"], &launcher[..]].concat());
    assert_eq!(output.status.code(), Some(1), "{output:?}");
    assert!(read(&folder, "arguments").starts_with(&launcher[1..].join("\n")));
    assert!(
        read(&folder, "out/summary.txt").contains("FAILED (no report, exit code 0): see wrap.log")
    );
}

#[test]
fn scale_out_submits_its_built_in_script_and_trusts_no_earlier_report() {
    let folder = Folder::new();
    install(&folder, "sbatch", RECORDER);
    fs::create_dir(folder.path("out")).unwrap();
    for stale in ["out/check-3.json", "out/bench-3.json"] {
        fs::write(folder.path(stale), r#"{"schema": 1, "status": "pass"}"#).unwrap();
    }
    let output = suite(&folder, &["scale-out", STRESS, "out", "3", "-p", "gpu", "--comment=a_b"]);
    assert_eq!(output.status.code(), Some(1), "{output:?}");

    let arguments = read(&folder, "arguments");
    let arguments: Vec<&str> = arguments.lines().collect();
    assert_eq!(arguments[..3], ["--wait", "--nodes", "3"]);
    assert_eq!(arguments[5..8], ["-p", "gpu", "--comment=a_b"]);
    assert!(fs::read_to_string(arguments[8]).unwrap().contains("#SBATCH --exclusive"));
}

#[test]
fn bad_arguments_are_named_and_start_nothing() {
    let folder = Folder::new();
    let cases: [(&[&str], &str); 5] = [
        (&["qualify", "missing", "out", "env"], "missing is not a program"),
        (&["qualify", STRESS, "out"], "<LAUNCHER>"),
        (&["qualify", "--only", "(", STRESS, "out", "env"], "unclosed group"),
        (&["scale-out", STRESS, "out", "1,0"], "not a list of node counts"),
        (&["nightly", "--json", "report.json"], "--json"),
    ];
    for (words, cause) in cases {
        let output = suite(&folder, words);
        let stderr = String::from_utf8(output.stderr).unwrap();
        assert_eq!((output.status.code(), stderr.contains(cause)), (Some(2), true), "{stderr}");
    }
    assert_eq!(folder.files(), [""; 0]);
}
