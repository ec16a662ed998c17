//! The HTML page: the answer comes first, then each report. `maud` escapes all text.

use std::mem;

use maud::{DOCTYPE, Markup, PreEscaped, html};

use super::{
    baseline::BaselineComparison,
    heat_map, link_map,
    regression::{FLOOR_PERCENT, FLOOR_US, MOST_NOISE_PERCENT, Pair},
    scaling, suspects, timings, trend,
};
use crate::support::{
    saved_report::{SavedReport, all_suspects},
    text::{count, printable, show_time},
    values::show_size,
};

const STYLE: &str = include_str!("page.css");
/// The browser then runs no script and fetches nothing, whatever a report holds.
const CONTENT_POLICY: &str = "default-src 'none'; style-src 'unsafe-inline'";
/// With more reports than this, those with nothing to show start folded.
const FEW_REPORTS: usize = 3;
const NAMED_HOSTS: usize = 16;

pub fn render(
    reports: &[SavedReport],
    compared: Option<&BaselineComparison>,
    has_trend: bool,
) -> String {
    let (suspects, mut problems) = (all_suspects(reports), problems(reports, compared));
    let is_healthy = suspects.is_empty() && problems.is_empty();
    let passes = reports.iter().all(SavedReport::passed).then(|| match reports.len() {
        1 => "The run passed".into(),
        runs => format!("All {runs} runs passed"),
    });
    let headline = match suspects.split_first() {
        Some(((_, worst), others)) => {
            problems.extend((!others.is_empty()).then(|| count(others.len(), "more suspect")));
            suspects::brief(worst)
        }
        None if is_healthy => "Healthy".into(),
        None => mem::take(&mut problems).join("; "),
    };
    let details = String::from_iter(passes.iter().chain(&problems).map(|own| format!("{own}. ")));
    let is_unprobed = reports.iter().all(|report| report.probes.is_empty());
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta http-equiv="Content-Security-Policy" content=(CONTENT_POLICY);
                meta name="viewport" content="width=device-width, initial-scale=1";
                title { "stress: " (headline) }
                style { (PreEscaped(STYLE)) }
            }
            body {
                header {
                    p.muted { "symheap stress report" }
                    h1.bad[!is_healthy] { (headline) }
                    @if !details.is_empty() { p { (details) } }
                    @if is_unprobed {
                        p.muted { "No run has probed the parts one by one, as " code { "stress diagnose" } " does." }
                    }
                    @if compared.is_none() && reports.iter().any(|report| !report.results.is_empty()) {
                        p.muted { "No timing was compared with a baseline." }
                    }
                }
                (suspects::render(&suspects))
                @if reports.iter().any(SavedReport::failed) {
                    h2 { "Verdicts" }
                    @for report in reports.iter().filter(|report| report.failed()) {
                        (verdict(report))
                    }
                }
                @if let Some(compared) = compared { (baseline(compared)) }
                @if has_trend { (trend::render(reports)) }
                (scaling::render(reports))
                h2 { "Runs" }
                @if reports.len() > 1 { (overview(reports)) }
                @for (number, report) in reports.iter().enumerate() {
                    (run(number, report, !has_trend && (reports.len() <= FEW_REPORTS || is_notable(report))))
                }
            }
        }
    };
    printable(&page.into_string()) + "\n"
}

fn problems(reports: &[SavedReport], compared: Option<&BaselineComparison>) -> Vec<String> {
    let failed = reports.iter().filter(|report| report.failed()).count();
    let regressions = compared.map_or(0, BaselineComparison::regression_count);
    let problems = [
        (failed > 0).then(|| format!("{failed} of {} failed", count(reports.len(), "run"))),
        (regressions > 0).then(|| count(regressions, "regression")),
        (compared.is_some_and(BaselineComparison::compared_nothing))
            .then(|| "Nothing could be compared with the baseline".into()),
    ];
    problems.into_iter().flatten().collect()
}

fn badge(report: &SavedReport) -> Markup {
    html! { span.badge.bad[!report.passed()] { (report.status) } }
}

fn facts(facts: &[(&str, String)]) -> Markup {
    html! {
        dl { @for (name, value) in facts { @if !value.is_empty() { dt { (name) } dd { (value) } } } }
    }
}

fn caveats(report: &SavedReport) -> Markup {
    let caveats = report.caveats();
    html! { @if !caveats.is_empty() { p.caveat { (caveats.join(" ")) } } }
}

fn verdict(report: &SavedReport) -> Markup {
    html! {
        section.card.failure {
            h3 { (badge(report)) (report.name) }
            p.message { (report.failure_message()) }
            (facts(&report.findings()))
            @if let Some(replay) = &report.replay {
                p.muted { "To repeat it:" }
                pre { (replay) }
            }
        }
    }
}

fn baseline(compared: &BaselineComparison) -> Markup {
    html! {
        h2 { "Against the baseline" }
        section.card {
            p.muted {
                "A row's limit is its time in " (compared.baseline.name) ", plus the spread of "
                "both runs up to " (MOST_NOISE_PERCENT) "%, plus " (FLOOR_PERCENT) "% (at least " (FLOOR_US) " µs)."
            }
            @for (report, comparison) in compared.worth_telling() {
                p { strong { (report.name) } ": " (comparison) "." }
                @if comparison.took_place() { (caveats(report)) }
                @let slower = comparison.regressions();
                @if !slower.is_empty() { (regressions(&slower)) }
            }
        }
    }
}

fn regressions(pairs: &[&Pair]) -> Markup {
    html! {
        div.scroll { table {
            tr {
                th { "Workload" } th { "Method" }
                @for title in ["Size", "Baseline, µs", "Limit, µs", "Now, µs", "Change"] {
                    th.number { (title) }
                }
            }
            @for pair in pairs {
                tr {
                    td { (pair.new.workload()) }
                    td { (pair.method()) }
                    td.number { (show_size(pair.new.bytes)) }
                    @for time in [pair.old.time_us, pair.limit_us(), pair.new.time_us] {
                        td.number { (format!("{time:.2}")) }
                    }
                    td.number.bad { (format!("{:+.1}%", pair.change_percent())) }
                }
            }
        } }
    }
}

fn overview(reports: &[SavedReport]) -> Markup {
    html! {
        div.card.scroll { table {
            tr {
                th { "Status" } th { "Report" } th { "Machine" } th { "Multicast" }
                th.number { "Stragglers" } th.number { "Calls checked" } th.number { "Time" }
            }
            @for (number, report) in reports.iter().enumerate() {
                tr {
                    td { (badge(report)) }
                    td { a href={ "#run-" (number) } { (report.name) } }
                    td { (report.describe_machine()) }
                    td { (or_blank(report.multicast.as_ref())) }
                    td.number { (report.stragglers.len()) }
                    td.number { (or_blank(report.calls_checked)) }
                    td.number { (elapsed(report)) }
                }
            }
        } }
    }
}

fn is_notable(report: &SavedReport) -> bool {
    let is_bare = report.results.is_empty() && report.probes.is_empty();
    !report.passed() || !report.suspects.is_empty() || !is_bare
}

fn run(number: usize, report: &SavedReport, is_open: bool) -> Markup {
    html! {
        details.card open[is_open] {
            summary { h3 { (badge(report)) (report.name) } }
            // A link to an element inside unfolds it.
            div id={ "run-" (number) } {
                (caveats(report))
                (facts(&settings(report)))
                (timings::render(&report.results))
                div.columns {
                    (link_map::render(report))
                    (heat_map::render(&report.waits_us))
                    (stragglers(report))
                }
            }
        }
    }
}

fn settings(report: &SavedReport) -> Vec<(&'static str, String)> {
    let versions = report.versions.iter().map(|(name, version)| format!("{name} {version}"));
    let mut settings = vec![
        ("command", or_blank(report.command.as_ref())),
        ("started", or_blank(report.started_at.as_ref())),
        ("job id", or_blank(report.job_id.as_ref())),
        ("back end", or_blank(report.backend.as_ref())),
        ("machine", report.describe_machine()),
        ("hosts", hosts(report)),
        ("multicast", or_blank(report.multicast.as_ref())),
        ("methods", report.methods_run.join(", ")),
        ("calls checked", or_blank(report.calls_checked)),
        ("seed", or_blank(report.seed)),
        ("time", elapsed(report)),
        ("versions", Vec::from_iter(versions).join(", ")),
    ];
    let unsupported = report.methods_unsupported.iter();
    settings.extend(unsupported.map(|(method, why)| ("not run", format!("{method}: {why}"))));
    settings
}

fn hosts(report: &SavedReport) -> String {
    let hosts = Vec::from_iter(report.hosts());
    match hosts.split_at_checked(NAMED_HOSTS) {
        Some((first, rest @ [_, ..])) => format!("{} and {} more", first.join(", "), rest.len()),
        _ => hosts.join(", "),
    }
}

fn stragglers(report: &SavedReport) -> Markup {
    html! {
        @if !report.stragglers.is_empty() {
            div {
                h4 { "Stragglers" }
                table {
                    tr { th { "Persistently late" } th.number { "Lateness" } }
                    @for straggler in &report.stragglers {
                        tr {
                            td { (report.describe_rank(straggler.rank)) }
                            td.number { (or_blank(straggler.lateness_us.map(show_time))) }
                        }
                    }
                }
            }
        }
    }
}

fn elapsed(report: &SavedReport) -> String {
    or_blank(report.elapsed_s.map(|seconds| format!("{seconds:.1} s")))
}

fn or_blank(value: Option<impl ToString>) -> String {
    value.map(|value| value.to_string()).unwrap_or_default()
}
