use std::{fmt, os::unix::process::ExitStatusExt, path::PathBuf, process::Command, thread};

use serde_json::{Value, json};
use tempfile::TempDir;

pub const SCRIPTS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../scripts");
/// A job that outlives this has hung.
const TIME_LIMIT_SECONDS: &str = "300";
/// The launcher may hang where ranks are ended inside `MPI_Finalize`, so those jobs get less time.
const FINALIZE_TIME_LIMIT_SECONDS: &str = "45";

/// A folder in which jobs run.
pub struct Folder(TempDir);

pub struct Run {
    pub command: String,
    pub code: i32,
    pub stdout: String,
    pub stderr: String,
    /// Null if none was written.
    pub report: Value,
}

impl Folder {
    pub fn new() -> Self {
        Self(TempDir::new().unwrap())
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn files(&self) -> Vec<String> {
        let entries = std::fs::read_dir(self.0.path()).unwrap();
        let mut names: Vec<_> =
            entries.map(|e| e.unwrap().file_name().into_string().unwrap()).collect();
        names.sort();
        names
    }

    /// Runs `stress` with `flags` on the simulator; as one rank without mpirun if `ranks` is 1.
    pub fn stress(&self, ranks: usize, flags: &str) -> Run {
        self.stress_under(ranks, &[], flags)
    }

    /// The same, where each rank is started by the words of `wrapper`.
    pub fn stress_under(&self, ranks: usize, wrapper: &[String], flags: &str) -> Run {
        let (library, count) = (format!("{SCRIPTS}/lib.sh"), ranks.to_string());
        let mpirun = r#"source "$0"; local_mpirun; exec "${mpirun[@]}" "$@""#;
        let mut launcher = if ranks > 1 {
            vec!["bash", "-c", mpirun, &library, "-np", &count]
        } else {
            Vec::new()
        };
        launcher.extend(wrapper.iter().map(String::as_str));
        self.launch(&launcher, flags)
    }

    /// The report as it is now; null if there is none.
    pub fn report(&self) -> Value {
        let json = std::fs::read(self.path("report.json"));
        json.map_or(Value::Null, |json| serde_json::from_slice(&json).unwrap())
    }

    pub fn launch(&self, launcher: &[&str], flags: &str) -> Run {
        let _ = std::fs::remove_file(self.path("report.json"));
        let mut command = Command::new("timeout");
        let words = format!("{} stress {flags}", launcher.join(" "));
        let limit = match traps_finalize(&words) {
            true => FINALIZE_TIME_LIMIT_SECONDS,
            false => TIME_LIMIT_SECONDS,
        };
        command.args(["-k", "5", limit]).current_dir(self.0.path());
        // Keeps the user's own tuning table out.
        command.env("SYMHEAP_TUNING", self.path("no-tuning.toml"));
        command.args(launcher);
        command.args([env!("CARGO_BIN_EXE_stress"), "--backend", "sim", "--json", "report.json"]);
        let output = command.args(flags.split_whitespace()).output().unwrap();
        let text = |bytes| String::from_utf8(bytes).unwrap();
        Run {
            command: words,
            // `timeout` passes on the signal of a launcher that crashes.
            code: output.status.code().unwrap_or_else(|| 128 + output.status.signal().unwrap()),
            stdout: text(output.stdout),
            stderr: text(output.stderr),
            report: self.report(),
        }
    }
}

fn traps_finalize(command: &str) -> bool {
    command.contains("TRAP_AT=MPI_Finalize")
}

pub fn stress(ranks: usize, flags: &str) -> Run {
    Folder::new().stress(ranks, flags)
}

/// Runs `jobs` side by side, because they mostly wait.
pub fn at_once(jobs: &[&(dyn Fn() + Sync)]) {
    thread::scope(|scope| jobs.iter().for_each(|job| drop(scope.spawn(job))));
}

impl fmt::Display for Run {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { command, code, stdout, stderr, report } = self;
        write!(f, "{command}\nexit code {code}, status {}\n{stdout}{stderr}", report["status"])
    }
}

impl Run {
    #[track_caller]
    pub fn ends(&self, code: i32, status: &str) -> &Value {
        assert_eq!(self.report["status"], status, "{self}");
        if code != 0 && self.has_launcher_failed_in_finalize() {
            eprintln!("NOT CHECKED: the exit code, since mpirun itself failed: {}", self.command);
        } else {
            assert_eq!(self.code, code, "{self}");
        }
        &self.report
    }

    /// Open MPI 4.1 sometimes crashes or deadlocks in its own shutdown then: docs/cli.md. An mpirun
    /// that merely waits for ranks yields to `timeout`'s SIGTERM, and so is not excused.
    fn has_launcher_failed_in_finalize(&self) -> bool {
        let has_crashed =
            self.code == 128 + libc::SIGSEGV && self.stderr.contains("PMIx_server_finalize");
        traps_finalize(&self.command) && (has_crashed || self.code == 128 + libc::SIGKILL)
    }

    /// The report, the console and the exit code all tell of this verdict, and of no other.
    #[track_caller]
    pub fn blames(&self, kind: &str, culprits: &[usize]) {
        let verdict = &self.report["verdict"];
        assert_eq!(
            (&verdict["kind"], &verdict["culprits"]),
            (&json!(kind), &json!(culprits)),
            "{self}"
        );
        match kind {
            // mpirun substitutes its own code for a rank that was killed.
            "died" => assert!(self.code != 0 && self.report["status"] == "interrupted", "{self}"),
            "wrong_output" => _ = self.ends(1, "wrong_result"),
            _ => _ = self.ends(3, "hang"),
        }
        // A rank that quotes the JUnit file has only the first line.
        let headline = verdict["message"].as_str().unwrap().lines().next().unwrap();
        let told = format!("FAIL: {headline}\n");
        let [all, alike] = ["FAIL", &told].map(|text| self.stderr.matches(text).count());
        assert!(all > 0 && all == alike && !self.stdout.contains("PASS"), "{self}");
    }

    /// Whether a line of the standard output has these words, however they are spaced.
    #[track_caller]
    pub fn prints(&self, words: &str) {
        let has_words =
            |line: &str| Vec::from_iter(line.split_whitespace()).join(" ").contains(words);
        assert!(self.stdout.lines().any(has_words), "no '{words}' in: {}", self.stdout);
    }

    /// Exit code 2, and one message that holds `cause`.
    #[track_caller]
    pub fn is_refused(&self, cause: &str) {
        assert_eq!(self.code, 2, "{}{}", self.stdout, self.stderr);
        assert_eq!(self.stderr.matches("error:").count(), 1, "{}", self.stderr);
        assert!(self.stderr.contains(cause), "no '{cause}' in: {}", self.stderr);
    }
}
