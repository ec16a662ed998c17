//! Time and bandwidth against the number of nodes, from reports that differ only in that.

use std::collections::{BTreeMap, BTreeSet};

use maud::{Markup, html};

use super::{plot::Axis, timings};
use crate::support::{
    saved_report::{Row, SavedReport},
    text::count,
    values::show_size,
};

/// Each takes two plots, so a longer sweep is shown by a sample.
const MOST_SIZES: usize = 4;

/// What reports must share for a line to join them.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct NodeKind<'a> {
    ranks: usize,
    devices: BTreeSet<&'a str>,
    backend: Option<&'a str>,
    shared_gpu: bool,
}

/// By number of nodes.
type Sweep<'a> = BTreeMap<usize, Vec<&'a SavedReport>>;

pub fn render(reports: &[SavedReport]) -> Markup {
    let mut sweeps: BTreeMap<NodeKind, Sweep> = BTreeMap::new();
    for report in reports.iter().filter(|report| !report.results.is_empty()) {
        let (Some(ranks), nodes) = (report.world_size, report.nodes()) else { continue };
        let (devices, backend) = (report.device_names(), report.backend.as_deref());
        let kind = NodeKind {
            ranks: ranks.div_ceil(nodes),
            devices,
            backend,
            shared_gpu: report.shared_gpu,
        };
        sweeps.entry(kind).or_default().entry(nodes).or_default().push(report);
    }
    sweeps.retain(|_, sweep| sweep.len() > 1);
    html! {
        @if !sweeps.is_empty() { h2 { "Against the number of nodes" } }
        @for (kind, sweep) in &sweeps { (card(kind, sweep)) }
    }
}

fn card(kind: &NodeKind, sweep: &Sweep) -> Markup {
    let reports =
        || sweep.iter().flat_map(|(&nodes, own)| own.iter().map(move |report| (nodes, report)));
    let rows: Vec<(usize, &Row)> = reports()
        .flat_map(|(nodes, report)| report.results.iter().map(move |row| (nodes, row)))
        .collect();
    let names = timings::series_names(rows.iter().map(|&(_, row)| row));
    let caveats = BTreeSet::from_iter(reports().flat_map(|(_, report)| report.caveats()));
    html! {
        section.card {
            h3 { (count(kind.ranks, "rank")) " in each node" @for name in &kind.devices { ", " (name) } }
            @if !caveats.is_empty() { p.caveat { (Vec::from_iter(caveats).join(" ")) } }
            @for workload in BTreeSet::from_iter(rows.iter().map(|(_, row)| row.workload())) {
                @let own = Vec::from_iter(rows.iter().copied().filter(|(_, row)| row.workload() == workload));
                @for bytes in sizes_to_show(&own) {
                    @let points = Vec::from_iter(own.iter().copied().filter(|(_, row)| row.bytes == bytes));
                    h4 { (workload) ", " (show_size(bytes)) }
                    (timings::comparison(&points, &names, Axis::Nodes))
                }
            }
        }
    }
}

/// Of those that were timed on several numbers of nodes: the smallest, the largest and some between.
fn sizes_to_show(rows: &[(usize, &Row)]) -> Vec<usize> {
    let mut nodes_by_size: BTreeMap<usize, BTreeSet<usize>> = BTreeMap::new();
    for &(nodes, row) in rows {
        nodes_by_size.entry(row.bytes).or_default().insert(nodes);
    }
    nodes_by_size.retain(|_, nodes| nodes.len() > 1);
    let sizes = Vec::from_iter(nodes_by_size.into_keys());
    if sizes.len() <= MOST_SIZES {
        return sizes;
    }
    (0..MOST_SIZES).map(|step| sizes[step * (sizes.len() - 1) / (MOST_SIZES - 1)]).collect()
}
