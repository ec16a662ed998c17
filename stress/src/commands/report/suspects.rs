//! The answer with which the page opens: which parts are suspect, over all reports.

use maud::{Markup, html};

use crate::support::{
    saved_report::{SavedReport, Suspect},
    text::{count, ranks_text},
};

/// A failure that strikes a whole cluster must not bury the rest of the page.
const MOST_CARDS: usize = 12;

pub fn render(suspects: &[(&SavedReport, &Suspect)]) -> Markup {
    let (first, rest) = suspects.split_at(suspects.len().min(MOST_CARDS));
    html! {
        @if !suspects.is_empty() { h2 { "Suspects" } }
        @for &(report, suspect) in first { (card(report, suspect)) }
        @if !rest.is_empty() {
            details.card {
                summary { (count(rest.len(), "more suspect")) }
                @for &(report, suspect) in rest { (card(report, suspect)) }
            }
        }
    }
}

fn card(report: &SavedReport, suspect: &Suspect) -> Markup {
    html! {
        section.card.failure {
            h3 { span.badge.bad { (suspect.problem) } (brief(suspect)) }
            dl {
                @for (name, value) in [
                    ("part", suspect.name.as_deref()),
                    ("evidence", suspect.summary()),
                ] {
                    @if let Some(value) = value { dt { (name) } dd { (value) } }
                }
                @if let Some(step) = &suspect.next_step {
                    dt { "next step" }
                    dd { @for (at, text) in step.split('`').enumerate() {
                        @if at % 2 == 1 { code { (text) } } @else { (text) }
                    } }
                }
                dt { "found by" }
                dd { (report.name) @if let Some(time) = &report.started_at { ", " (time) } }
            }
        }
    }
}

/// "The NIC of rank 3 on node7 is slow".
pub fn brief(suspect: &Suspect) -> String {
    let ranks = ranks_text(&suspect.ranks);
    let on_host = suspect.host.as_ref().map(|host| format!(" on {host}")).unwrap_or_default();
    let part = match (suspect.kind.as_str(), &suspect.ranks[..], &suspect.host) {
        ("gpu", ..) => format!("The GPU of {ranks}{on_host}"),
        ("nic", ..) => format!("The NIC of {ranks}{on_host}"),
        ("link", [one, other], _) => format!("The link between ranks {one} and {other}{on_host}"),
        ("host", _, Some(host)) => format!("Host {host}"),
        ("rail", [first, ..], _) => format!("The rail of rank {first}"),
        (kind, ..) => format!("The {kind}{on_host}"),
    };
    format!("{part} {}", suspect.predicate())
}
