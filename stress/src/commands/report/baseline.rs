//! All reports against one baseline.

use super::regression::{Comparison, Pair};
use crate::support::{
    failure::{Failure, Outcome, REGRESSION_EXIT_CODE},
    saved_report::SavedReport,
};

/// The baseline, and how each report stands against it.
pub struct BaselineComparison<'a> {
    pub baseline: &'a SavedReport,
    reports: Vec<(&'a SavedReport, Comparison<'a>)>,
}

impl<'a> BaselineComparison<'a> {
    pub fn new(reports: &'a [SavedReport], baseline: &'a SavedReport) -> Self {
        let reports = reports.iter().map(|report| (report, Comparison::new(report, baseline)));
        Self { baseline, reports: reports.collect() }
    }

    pub fn regression_count(&self) -> usize {
        self.regressions().count()
    }

    pub fn regressions(&self) -> impl Iterator<Item = (&'a SavedReport, &Pair<'a>)> {
        self.reports.iter().flat_map(|(report, comparison)| {
            comparison.regressions().into_iter().map(|pair| (*report, pair))
        })
    }

    pub fn compared_nothing(&self) -> bool {
        !self.reports.iter().any(|(_, comparison)| comparison.took_place())
    }

    /// Among timed reports, it goes without saying that the others were not compared.
    pub fn worth_telling(&self) -> impl Iterator<Item = &(&'a SavedReport, Comparison<'a>)> {
        let tell_all = self.compared_nothing();
        self.reports.iter().filter(move |(report, _)| tell_all || !report.results.is_empty())
    }

    pub fn lines(&self) -> Vec<String> {
        let mut lines = Vec::new();
        for (report, comparison) in self.worth_telling() {
            lines.push(format!("{}: {comparison}.", report.name));
            lines.extend(comparison.regressions().iter().map(|pair| format!("  SLOWER: {pair}")));
            if comparison.took_place() {
                lines.extend(report.caveats().iter().map(|caveat| format!("  {caveat}")));
            }
        }
        lines
    }

    pub fn exit_code(&self) -> Outcome<u8> {
        if self.compared_nothing() {
            let SavedReport { name, results, .. } = self.baseline;
            let why = if results.is_empty() { ", which has no timings" } else { "" };
            return Err(Failure::Usage(format!("no report could be compared with {name}{why}")));
        }
        Ok(if self.regression_count() > 0 { REGRESSION_EXIT_CODE } else { 0 })
    }
}
