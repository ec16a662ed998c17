//! What a job must do to pass, and each way in which it fell short.

use serde_json::{Value, json};
use symheap::Backend;

use crate::support::{failure::Status, saved_report::SavedReport};

/// What a job's report must show besides its status.
#[derive(Clone, Debug)]
pub enum Evidence {
    /// A list of the methods that this machine can run.
    Methods,
    CheckedCalls,
    /// Probes of the parts. They may have found a suspect, and that is no failure of the job.
    Probes,
    /// This rank's GPU is among the suspects.
    SuspectGpu(usize),
    /// This rank leads the stragglers.
    Straggler(usize),
    Verdict {
        kind: &'static str,
        culprits: Vec<usize>,
    },
}

#[derive(Clone, Debug)]
pub struct Expectation {
    pub status: Status,
    pub backend: Backend,
    /// A launcher that cannot reach MPI may start lone ranks that all pass, which only this shows.
    pub world_size: usize,
    pub evidence: Evidence,
}

impl Expectation {
    /// What is expected of a job that has left `report`.
    pub fn given(&self, report: Option<&SavedReport>) -> Self {
        let has_found_a_part = report.is_some_and(|own| !own.passed() && !own.failed());
        match self.evidence {
            Evidence::Probes if has_found_a_part => {
                Self { status: Status::Degraded, ..self.clone() }
            }
            _ => self.clone(),
        }
    }

    pub fn exit_problem(&self, code: i32) -> Option<String> {
        let expected = i32::from(self.status.exit_code());
        match self.status {
            // A launcher puts its own code in place of a dead rank's.
            Status::Interrupted => (code == 0).then(|| "the exit code is 0".into()),
            _ => (code != expected).then(|| format!("the exit code is {code}, not {expected}")),
        }
    }

    pub fn report_problems(&self, report: &SavedReport) -> Vec<String> {
        let mut problems = vec![
            differs("status", json!(report.status), json!(self.status)),
            differs("backend", json!(report.backend), json!(self.backend)),
            differs("world_size", json!(report.world_size), json!(self.world_size)),
        ];
        let lacks =
            |is_absent: bool, what: &str| (report.passed() && is_absent).then(|| what.into());
        match &self.evidence {
            Evidence::Methods => {
                problems.push(lacks(report.methods_supported.is_empty(), "it lists no method"));
            }
            Evidence::CheckedCalls => {}
            Evidence::Probes => problems.push(lacks(report.probes.is_empty(), "it probed nothing")),
            Evidence::SuspectGpu(rank) => {
                let is_named =
                    report.suspects.iter().any(|own| own.kind == "gpu" && own.ranks == [*rank]);
                problems.push((!is_named).then(|| format!("the GPU of rank {rank} is no suspect")));
            }
            Evidence::Straggler(rank) => {
                let worst = report.stragglers.first().map(|worst| worst.rank);
                problems.push(differs("the worst straggler", json!(worst), json!(rank)));
            }
            Evidence::Verdict { kind, culprits } => {
                let verdict = report.verdict.as_ref();
                problems.extend([
                    differs("verdict.kind", json!(verdict.map(|own| &own.kind)), json!(kind)),
                    differs(
                        "verdict.culprits",
                        json!(verdict.map(|own| &own.culprits)),
                        json!(culprits),
                    ),
                ]);
            }
        }
        if !matches!(self.evidence, Evidence::Methods | Evidence::Probes | Evidence::SuspectGpu(_))
        {
            problems.push(lacks(report.calls_checked.unwrap_or(0) == 0, "no call was checked"));
        }
        problems.into_iter().flatten().collect()
    }
}

/// Values are shown as the report spells them.
fn differs(name: &str, found: Value, expected: Value) -> Option<String> {
    (found != expected).then(|| format!("{name} is {found}, not {expected}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn expecting(status: Status, evidence: Evidence) -> Expectation {
        Expectation { status, backend: Backend::Sim, world_size: 2, evidence }
    }

    #[test]
    fn a_pass_that_did_nothing_is_a_failure() {
        let idle = json!({"status": "pass", "backend": "sim", "world_size": 2});
        let idle = serde_json::from_value(idle).unwrap();
        let problems = |evidence| expecting(Status::Pass, evidence).report_problems(&idle);
        assert_eq!(problems(Evidence::CheckedCalls), ["no call was checked"]);
        assert_eq!(problems(Evidence::Probes), ["it probed nothing"]);
        assert_eq!(problems(Evidence::Methods), ["it lists no method"]);
    }

    #[test]
    fn a_job_whose_rank_was_killed_may_end_with_any_code_but_0() {
        let killed = expecting(Status::Interrupted, Evidence::CheckedCalls);
        assert_eq!(
            [0, 8, 137].map(|code| killed.exit_problem(code).is_some()),
            [true, false, false]
        );
    }
}
