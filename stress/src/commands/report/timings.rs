//! A report's timed rows: two plots, a legend and a table for each workload.

use std::collections::{BTreeMap, BTreeSet};

use maud::{Markup, html};

use super::plot::{self, Line, Pen};
use crate::support::{
    saved_report::{Row, Workload},
    values::show_size,
};

/// Drawn dashed, to set them apart from symheap's own methods.
const REFERENCES: &[&str] = &["nccl", "nccl_window", "nvshmem", "mpi", "copy", "unfused"];

/// One method's rows, by size.
struct Series<'a> {
    name: &'a str,
    pen: Pen,
    rows: BTreeMap<usize, &'a Row>,
}

pub fn render(rows: &[Row]) -> Markup {
    // Colours are dealt over the whole report, so that a method keeps its own in every plot.
    let mut names: Vec<&str> =
        BTreeSet::from_iter(rows.iter().map(Row::series)).into_iter().collect();
    names.sort_by_key(|name| REFERENCES.contains(name));
    let workloads = BTreeSet::from_iter(rows.iter().map(Row::workload));
    html! {
        @for workload in workloads {
            @let series = series_of(workload, rows, &names);
            h4 { (workload) }
            div.columns {
                (figure("Latency, µs", &series, |row| Some(row.time_us)))
                (bandwidth(&series))
            }
            ul.legend { @for one in &series { li { (one.pen.swatch()) (one.name) } } }
            (table(&series))
        }
    }
}

fn series_of<'a>(workload: Workload, rows: &'a [Row], names: &[&'a str]) -> Vec<Series<'a>> {
    let series = names.iter().enumerate().map(|(number, &name)| {
        let own = rows.iter().filter(|row| row.workload() == workload && row.series() == name);
        let pen = Pen::new(number, REFERENCES.contains(&name));
        Series { name, pen, rows: own.map(|row| (row.bytes, row)).collect() }
    });
    series.filter(|series| !series.rows.is_empty()).collect()
}

/// A single rank's bus bandwidth is zero by definition.
fn bandwidth(series: &[Series]) -> Markup {
    let mut rows = series.iter().flat_map(|series| series.rows.values());
    match rows.any(|row| row.busbw > Some(0.0)) {
        true => figure("Bus bandwidth, GB/s", series, |row| row.busbw),
        false => figure("Algorithm bandwidth, GB/s", series, |row| row.algbw),
    }
}

fn figure(title: &str, series: &[Series], value: impl Fn(&Row) -> Option<f64>) -> Markup {
    let line = |series: &Series| {
        let rows = series.rows.values().filter(|row| row.is_valid());
        let points = rows.filter_map(|row| Some((row.bytes as f64, value(row)?)));
        Line::new(series.pen, points)
    };
    html! {
        @if let Some(svg) = plot::draw(&Vec::from_iter(series.iter().map(line))) {
            figure { figcaption { (title) } (svg) }
        }
    }
}

fn table(series: &[Series]) -> Markup {
    let sizes = BTreeSet::from_iter(series.iter().flat_map(|series| series.rows.keys().copied()));
    html! {
        details {
            summary.muted { "Microseconds a call, with the spread between replays" }
            div.scroll { table {
                tr { th.number { "Size" } @for one in series { th.number { (one.name) } } }
                @for size in sizes {
                    tr {
                        td.number { (show_size(size)) }
                        @for one in series {
                            td.number { @if let Some(row) = one.rows.get(&size) { (cell(row)) } }
                        }
                    }
                }
            } }
        }
    }
}

fn cell(row: &Row) -> Markup {
    html! {
        (format!("{:.2}", row.time_us))
        @if let Some(spread) = row.spread_us { small.muted { (format!(" ({spread:.2})")) } }
        @if row.auto { br; small.muted { (row.method) } }
        @if row.wrong > 0 { br; small.bad { (row.wrong) " wrong" } }
    }
}
