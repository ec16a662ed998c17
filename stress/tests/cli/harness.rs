use std::{path::PathBuf, process::Command};

use serde_json::Value;
use tempfile::TempDir;

pub const SCRIPTS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../scripts");
/// A job that outlives this has hung.
const TIME_LIMIT_SECONDS: &str = "300";

/// A folder in which jobs run.
pub struct Folder(TempDir);

pub struct Run {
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
        let (library, count) = (format!("{SCRIPTS}/lib.sh"), ranks.to_string());
        let mpirun = r#"source "$0"; local_mpirun; exec "${mpirun[@]}" "$@""#;
        let launcher = ["bash", "-c", mpirun, &library, "-np", &count];
        self.launch(if ranks > 1 { &launcher } else { &[] }, flags)
    }

    pub fn launch(&self, launcher: &[&str], flags: &str) -> Run {
        let report = self.path("report.json");
        let _ = std::fs::remove_file(&report);
        let mut command = Command::new("timeout");
        command.args(["-k", "5", TIME_LIMIT_SECONDS]).current_dir(self.0.path());
        // Keeps the user's own tuning table out.
        command.env("SYMHEAP_TUNING", self.path("no-tuning.toml"));
        command.args(launcher);
        command.args([env!("CARGO_BIN_EXE_stress"), "--backend", "sim", "--json", "report.json"]);
        let output = command.args(flags.split_whitespace()).output().unwrap();
        let text = |bytes| String::from_utf8(bytes).unwrap();
        let report = std::fs::read(report)
            .map_or(Value::Null, |json| serde_json::from_slice(&json).unwrap());
        Run {
            code: output.status.code().unwrap(),
            stdout: text(output.stdout),
            stderr: text(output.stderr),
            report,
        }
    }
}

pub fn stress(ranks: usize, flags: &str) -> Run {
    Folder::new().stress(ranks, flags)
}

impl Run {
    #[track_caller]
    pub fn ends(&self, code: i32, status: &str) -> &Value {
        let found = (self.code, self.report["status"].as_str());
        assert_eq!(found, (code, Some(status)), "{}{}", self.stdout, self.stderr);
        &self.report
    }

    /// Exit code 2, and one message that holds `cause`.
    #[track_caller]
    pub fn is_refused(&self, cause: &str) {
        assert_eq!(self.code, 2, "{}{}", self.stdout, self.stderr);
        assert_eq!(self.stderr.matches("error:").count(), 1, "{}", self.stderr);
        assert!(self.stderr.contains(cause), "no '{cause}' in: {}", self.stderr);
    }
}
