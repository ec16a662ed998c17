//! `--trend`: each row's time against the start of its run.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::UNIX_EPOCH,
};

use maud::{Markup, html};

use super::{plot::Axis, regression, timings};
use crate::support::{
    saved_report::{Row, SavedReport, Workload},
    text::count,
    values::show_size,
};

/// Thousands of years away. Much later, a tick would have a year that cannot be written.
const LATEST_MS: usize = 100_000_000_000_000;

/// By workload and size: rows, each with the millisecond at which its run started.
type History<'a> = BTreeMap<Workload<'a>, BTreeMap<usize, Vec<(usize, &'a Row)>>>;

/// Those of `reports` that have timings, but no date to put them at.
pub fn undated(reports: &[SavedReport]) -> impl Iterator<Item = &SavedReport> {
    reports.iter().filter(|report| !report.results.is_empty() && start_ms(report).is_none())
}

pub fn has_points(reports: &[SavedReport]) -> bool {
    reports.iter().any(|report| !report.results.is_empty() && start_ms(report).is_some())
}

fn start_ms(report: &SavedReport) -> Option<usize> {
    let start = report.start()?.duration_since(UNIX_EPOCH).ok()?.as_millis();
    start.try_into().ok().filter(|&start| start < LATEST_MS)
}

pub fn render(reports: &[SavedReport]) -> Markup {
    // A line joins only runs that a baseline could be compared across.
    let mut machines: Vec<Vec<(usize, &SavedReport)>> = Vec::new();
    for report in reports.iter().filter(|report| !report.results.is_empty()) {
        let Some(start) = start_ms(report) else { continue };
        match machines.iter_mut().find(|own| regression::differences(report, own[0].1).is_empty()) {
            Some(runs) => runs.push((start, report)),
            None => machines.push(vec![(start, report)]),
        }
    }
    html! {
        h2 { "Trend" }
        @for runs in &machines { (card(runs)) }
    }
}

fn card(runs: &[(usize, &SavedReport)]) -> Markup {
    let mut history = History::new();
    for &(start, report) in runs {
        for row in &report.results {
            let sizes = history.entry(row.workload()).or_default();
            sizes.entry(row.bytes).or_default().push((start, row));
        }
    }
    let names = timings::series_names(runs.iter().flat_map(|(_, report)| &report.results));
    let machines = BTreeSet::from_iter(runs.iter().map(|(_, report)| report.describe_machine()));
    let caveats = BTreeSet::from_iter(runs.iter().flat_map(|(_, report)| report.caveats()));
    html! {
        section.card {
            h3 { (count(runs.len(), "run")) " on " (Vec::from_iter(machines).join("; ")) }
            @if !caveats.is_empty() { p.caveat { (Vec::from_iter(caveats).join(" ")) } }
            @for (workload, sizes) in &history {
                h4 { (workload) }
                div.columns {
                    @for (&bytes, points) in sizes {
                        @let title = format!("{}: latency, µs", show_size(bytes));
                        (timings::latency_alone(&title, points, &names, Axis::Date))
                    }
                }
            }
        }
    }
}
