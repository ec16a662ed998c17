//! Timed rows: two plots, a legend and a table for each workload.

use std::collections::{BTreeMap, BTreeSet};

use maud::{Markup, html};

use super::plot::{self, Axis, Line, Pen};
use crate::support::saved_report::Row;

/// Drawn dashed, to set them apart from symheap's own methods.
const REFERENCES: &[&str] = &["nccl", "nccl_window", "nvshmem", "mpi", "copy", "unfused"];

/// One method's rows, by their place on the axis.
struct Series<'a> {
    name: &'a str,
    pen: Pen,
    rows: BTreeMap<usize, &'a Row>,
}

impl Series<'_> {
    /// Plots against size have too many lines already.
    fn shows_expected(&self, axis: Axis) -> bool {
        matches!(axis, Axis::Nodes) && self.rows.values().any(|row| row.expected_us.is_some())
    }
}

pub fn render(rows: &[Row]) -> Markup {
    let names = series_names(rows);
    html! {
        @for workload in BTreeSet::from_iter(rows.iter().map(Row::workload)) {
            @let own = rows.iter().filter(|row| row.workload() == workload);
            h4 { (workload) }
            (comparison(&Vec::from_iter(own.map(|row| (row.bytes, row))), &names, Axis::Bytes))
        }
    }
}

/// In the order in which colours are dealt, so that a method keeps its own in every plot.
pub fn series_names<'a>(rows: impl IntoIterator<Item = &'a Row>) -> Vec<&'a str> {
    let mut names = Vec::from_iter(BTreeSet::from_iter(rows.into_iter().map(Row::series)));
    names.sort_by_key(|name| REFERENCES.contains(name));
    names
}

/// `points` are rows of one workload, each with its place on the axis.
pub fn comparison(points: &[(usize, &Row)], names: &[&str], axis: Axis) -> Markup {
    let series = series(points, names);
    html! {
        div.columns {
            (figure("Latency, µs", &series, axis, |_, time| Some(time)))
            (bandwidth(&series, axis))
        }
        (legend(&series, axis))
        (table(&series, axis))
    }
}

/// The same in one column, without the bandwidth.
pub fn latency_alone(title: &str, points: &[(usize, &Row)], names: &[&str], axis: Axis) -> Markup {
    let series = series(points, names);
    html! {
        div {
            (figure(title, &series, axis, |_, time| Some(time)))
            (legend(&series, axis))
            (table(&series, axis))
        }
    }
}

fn series<'a>(points: &[(usize, &'a Row)], names: &[&'a str]) -> Vec<Series<'a>> {
    let series = names.iter().enumerate().map(|(number, &name)| {
        let rows = points.iter().copied().filter(|(_, row)| row.series() == name).collect();
        Series { name, pen: Pen::new(number, REFERENCES.contains(&name)), rows }
    });
    series.filter(|series| !series.rows.is_empty()).collect()
}

fn legend(series: &[Series], axis: Axis) -> Markup {
    html! {
        ul.legend {
            @for one in series {
                li { (one.pen.swatch()) (one.name) }
                @if one.shows_expected(axis) { li { (one.pen.faint().swatch()) (one.name) ", expected" } }
            }
        }
    }
}

/// A single rank's bus bandwidth is zero by definition.
fn bandwidth(series: &[Series], axis: Axis) -> Markup {
    let mut rows = series.iter().flat_map(|series| series.rows.values());
    let (title, of): (_, fn(&Row) -> _) = match rows.any(|row| row.busbw > Some(0.0)) {
        true => ("Bus bandwidth, GB/s", |row| row.busbw),
        false => ("Algorithm bandwidth, GB/s", |row| row.algbw),
    };
    figure(title, series, axis, |row, time| Some(of(row)? * row.time_us / time))
}

/// `value` gives what a row would show if it had taken so many microseconds.
fn figure(
    title: &str,
    series: &[Series],
    axis: Axis,
    value: impl Fn(&Row, f64) -> Option<f64>,
) -> Markup {
    let line = |series: &Series, pen, time: fn(&Row) -> Option<f64>| {
        let rows = series.rows.iter().filter(|(_, row)| row.is_valid());
        Line::new(pen, rows.filter_map(|(&at, row)| Some((at as f64, value(row, time(row)?)?))))
    };
    let expected = series.iter().filter(|one| one.shows_expected(axis));
    let expected = expected.map(|one| line(one, one.pen.faint(), |row| row.expected_us));
    let measured = series.iter().map(|one| line(one, one.pen, |row| Some(row.time_us)));
    html! {
        @if let Some(svg) = plot::draw(&Vec::from_iter(expected.chain(measured)), axis) {
            figure { figcaption { (title) } (svg) }
        }
    }
}

fn table(series: &[Series], axis: Axis) -> Markup {
    let places = BTreeSet::from_iter(series.iter().flat_map(|series| series.rows.keys().copied()));
    html! {
        details {
            summary.muted { "Microseconds a call, with the spread between replays" }
            div.scroll { table {
                tr { th.number { (axis.title()) } @for one in series { th.number { (one.name) } } }
                @for place in places {
                    tr {
                        td.number { (axis.show(place)) }
                        @for one in series {
                            td.number { @if let Some(row) = one.rows.get(&place) { (cell(row)) } }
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
        @if let Some(time) = row.expected_us { br; small.muted { (format!("expected {time:.2}")) } }
        @if row.auto { br; small.muted { (row.method) } }
        @if row.wrong > 0 { br; small.bad { (row.wrong) " wrong" } }
    }
}
