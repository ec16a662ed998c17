//! The nightly run's JUnit file, which has a case for each job and is kept up to date.

use std::{path::PathBuf, time::Duration};

use quick_junit::{NonSuccessKind, Report, TestCase, TestCaseStatus, TestSuite};

use crate::support::{failure::Outcome, files, text::printable};

/// A failed case quotes the end of its job's log, up to both of these limits.
const QUOTED_LINES: usize = 40;
const QUOTED_BYTES: usize = 8000;

pub struct JunitFile {
    path: PathBuf,
    suite: TestSuite,
}

impl JunitFile {
    pub fn new(path: PathBuf) -> Self {
        Self { path, suite: TestSuite::new("symheap nightly") }
    }

    pub fn pass(&mut self, job: &str, time: Duration) {
        self.suite.add_test_case(case(job, TestCaseStatus::success(), time));
    }

    pub fn fail(&mut self, job: &str, time: Duration, problem: &str, log: &[u8]) {
        let mut status = TestCaseStatus::non_success(NonSuccessKind::Failure);
        status.set_message(printable(problem)).set_description(printable(&tail(log)));
        self.suite.add_test_case(case(job, status, time));
    }

    pub fn skip(&mut self, job: &str, reason: &str) {
        let mut status = TestCaseStatus::skipped();
        status.set_message(printable(reason));
        self.suite.add_test_case(case(job, status, Duration::ZERO));
    }

    /// The numbers of jobs that have passed and failed.
    pub fn totals(&self) -> (usize, usize) {
        let has_passed = |case: &&TestCase| matches!(case.status, TestCaseStatus::Success { .. });
        (self.suite.test_cases.iter().filter(has_passed).count(), self.suite.failures)
    }

    /// Writes the cases so far and an error, in case the run never gets past `stage`.
    pub fn write_during(&self, stage: &str) -> Outcome {
        let mut status = TestCaseStatus::non_success(NonSuccessKind::Error);
        status.set_message(printable(&format!("the run ended during {stage}")));
        let mut suite = self.suite.clone();
        suite.add_test_case(case("finished", status, Duration::ZERO));
        self.write(suite)
    }

    pub fn write_finished(&self) -> Outcome {
        self.write(self.suite.clone())
    }

    fn write(&self, suite: TestSuite) -> Outcome {
        let mut report = Report::new("stress");
        report.add_test_suite(suite);
        let xml = report.to_string().expect("writing to a string cannot fail");
        files::write_atomically(&self.path, xml.as_bytes())
    }
}

fn case(name: &str, status: TestCaseStatus, time: Duration) -> TestCase {
    let mut case = TestCase::new(printable(name), status);
    case.set_classname("nightly").set_time(time);
    case
}

fn tail(log: &[u8]) -> String {
    let text = String::from_utf8_lossy(&log[log.len().saturating_sub(QUOTED_BYTES)..]);
    let lines: Vec<&str> = text.lines().collect();
    lines[lines.len().saturating_sub(QUOTED_LINES)..].join("\n")
}
