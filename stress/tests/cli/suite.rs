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
fn scale_out_gives_mpirun_the_first_hosts_of_the_file_and_goes_on_after_one_that_hangs() {
    let folder = Folder::new();
    let script = "#!/bin/sh\necho \"$*\" >>arguments\ncase \"$*\" in *check-1*) sleep 100;; esac\n";
    install(&folder, "mpirun", script);
    fs::write(folder.path("hosts"), "a slots=4\nb\nc\n").unwrap();
    let words = ["scale-out", "--hostfile", "hosts", "--time-limit", "2", STRESS, "out"];
    let output = suite(&folder, &[&words[..], &["1,2", "-x", "A"]].concat());
    assert_eq!(output.status.code(), Some(1), "{output:?}");
    assert!(String::from_utf8(output.stderr).unwrap().contains("mpirun was ended after 2 s"));

    let arguments = read(&folder, "arguments");
    let launches = arguments.lines().map(|line| line.split_once(" /").unwrap().0);
    let [one, two] =
        ["a:4 -np 4", "a:4,b:8 -np 12"].map(|own| format!("--host {own} --bind-to none -x A"));
    assert_eq!(Vec::from_iter(launches), [&one, &one, &two, &two]);
    let commands = include_str!("../../src/commands/suite/stress.sbatch");
    for line in arguments.lines() {
        let flags = line.split_once("--backend cuda").unwrap().1.split_once("--json").unwrap().0;
        assert!(commands.contains(flags), "the batch script lacks {flags}");
    }

    let output = suite(&folder, &[&words[..], &["4"]].concat());
    assert_eq!((output.status.code(), read(&folder, "arguments")), (Some(2), arguments));
    assert!(String::from_utf8(output.stderr).unwrap().contains("3 hosts, too few for 4 nodes"));
}

/// Two names of this machine stand in for nodes, and a wrapper makes the jobs short and simulated.
#[test]
fn scale_out_runs_under_the_real_mpirun() {
    let folder = Folder::new();
    let wrapper = format!(
        r#"#!/bin/sh
        case "$*" in
        report*) small=;;
        *" bench "*) small="--sizes 1K --iters 1";;
        *) small="--iters 1 --verify-shapes 1 --verify-hang 0 --max-nbytes 4K --method two_shot";;
        esac
        exec {STRESS} "$@" --backend sim --domain-size 1 $small"#
    );
    install(&folder, "wrapper", &wrapper);
    fs::write(folder.path("hosts"), "localhost\n127.0.0.1\n").unwrap();
    let words = "scale-out --hostfile hosts --ranks-per-node 1 wrapper out 1,2 --allow-run-as-root \
        --oversubscribe --mca pml ob1 --mca btl self,vader --mca oob_tcp_if_include lo";
    let output = suite(&folder, &Vec::from_iter(words.split_whitespace()));
    assert_eq!(output.status.code(), Some(0), "{output:?}");
    assert!(read(&folder, "out/bench-2.json").contains(r#""world_size": 2"#));
    assert!(read(&folder, "out/scale-out.html").contains("Against the number of nodes"));
}

#[test]
fn bad_arguments_are_named_and_start_nothing() {
    let folder = Folder::new();
    let cases: [(&[&str], &str); 7] = [
        (&["qualify", "missing", "out", "env"], "missing is not a program"),
        (&["qualify", STRESS, "out"], "<LAUNCHER>"),
        (&["qualify", "--only", "(", STRESS, "out", "env"], "unclosed group"),
        (&["scale-out", STRESS, "out", "1,0"], "not a list of node counts"),
        (&["scale-out", "--hostfile", "missing", STRESS, "out", "1"], "No such file"),
        (&["scale-out", "--time-limit", "9", STRESS, "out", "1"], "--hostfile"),
        (&["nightly", "--json", "report.json"], "--json"),
    ];
    for (words, cause) in cases {
        let output = suite(&folder, words);
        let stderr = String::from_utf8(output.stderr).unwrap();
        assert_eq!((output.status.code(), stderr.contains(cause)), (Some(2), true), "{stderr}");
    }
    assert_eq!(folder.files(), [""; 0]);
}
