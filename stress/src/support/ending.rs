//! What becomes of the job when the watchdogs reach a verdict.

use std::sync::Arc;

use symheap::{Error, Verdict, VerdictHandler};

use super::{failure::Failure, job::Job, reporter::Reporter};

pub struct Ending {
    pub job: Job,
    pub reporter: Arc<Reporter>,
}

impl Ending {
    /// Returns the exit code. Only the first call reports.
    fn report(&self, verdict: &Verdict) -> u8 {
        let failure = Failure::from(Error::Verdict(Box::new(verdict.clone())));
        match verdict.reporter == self.job.rank() {
            true => self.reporter.fail(failure),
            false => self.reporter.fall_silent(failure),
        }
    }
}

impl VerdictHandler for Ending {
    fn decided(&self, verdict: &Verdict) {
        self.report(verdict);
    }

    fn settled(&self, verdict: &Verdict) {
        self.job.abort(self.report(verdict), verdict.reporter == self.job.rank());
    }
}
