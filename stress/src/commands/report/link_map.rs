//! The probes of `stress diagnose`, host by host, as inline SVG. A bad NIC or host shows as a cross.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use maud::{Markup, html};

use crate::support::{
    saved_report::{Probe, SavedReport},
    text::{count, show_time},
};

/// Larger jobs have several hosts to a cell, to keep the cells visible.
const MOST_CELLS_A_SIDE: usize = 128;
const MOST_LABELS_A_SIDE: usize = 16;
const LONGEST_LABEL: usize = 16;
const LARGEST_CELL: f64 = 64.0;
const SIDE: f64 = 512.0;
const MARGIN: f64 = 112.0;

pub fn render(report: &SavedReport) -> Markup {
    let map = Map::new(report);
    if map.cells.is_empty() {
        return html! {};
    }
    html! {
        div {
            h4 { "Links, host by host" }
            figure.links {
                (map.draw())
                figcaption.muted {
                    p { span.key.sound {} "sound" span.key.faulty {} "slow or corrupt" span.key {} "not probed" }
                    "The diagonal has the links inside each host."
                    @if map.width > 1 { " A cell stands for " (map.width) " × " (map.width) " hosts." }
                }
            }
        }
    }
}

struct Map<'a> {
    /// Hosts, or where a host has several domains, those.
    nodes: Vec<String>,
    /// Nodes a cell.
    width: usize,
    /// By row and column, in both orders.
    cells: BTreeMap<(usize, usize), Vec<&'a Probe>>,
}

impl<'a> Map<'a> {
    fn new(report: &'a SavedReport) -> Self {
        let has_split_hosts = report.domains > Some(report.hosts().len());
        let (mut nodes, mut numbers) = (Vec::new(), HashMap::new());
        let node_of = Vec::from_iter(report.ranks.iter().map(|rank| {
            let host = rank.host.as_deref().unwrap_or("?");
            let domain = rank.domain.filter(|_| has_split_hosts);
            *numbers.entry((host, domain)).or_insert_with(|| {
                nodes.push(domain.map_or(host.into(), |domain| format!("{host} #{domain}")));
                nodes.len() - 1
            })
        }));
        let width = nodes.len().div_ceil(MOST_CELLS_A_SIDE);
        let mut cells: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for probe in &report.probes {
            let ends = probe.ranks.iter().filter_map(|&rank| Some(node_of.get(rank)? / width));
            if let [one, other] = Vec::from_iter(ends)[..] {
                for cell in BTreeSet::from([(one, other), (other, one)]) {
                    cells.entry(cell).or_default().push(probe);
                }
            }
        }
        Self { nodes, width, cells }
    }

    fn name(&self, bin: usize) -> String {
        let own = &self.nodes[bin * self.width..self.nodes.len().min((bin + 1) * self.width)];
        match own {
            [first, .., last] => format!("{first} to {last}"),
            _ => own[0].clone(),
        }
    }

    fn draw(&self) -> Markup {
        let bins = self.nodes.len().div_ceil(self.width);
        let step = (SIDE / bins as f64).min(LARGEST_CELL);
        let at = |cells: f64| format!("{:.1}", MARGIN + cells * step);
        let (side, size) = (step * bins as f64, format!("{:.1}", step - (step / 8.0).min(1.0)));
        let whole = format!("{:.0}", MARGIN + side + 8.0);
        // Bad cells come last, and have an outline that keeps small ones visible.
        let mut cells = Vec::from_iter(&self.cells);
        cells.sort_by_key(|(_, probes)| probes.iter().any(|probe| probe.is_bad()));
        html! {
            svg viewBox={ "0 0 " (whole) " " (whole) } style={ "width: " (whole) "px" } role="img" aria-label="Links by host" {
                rect.untested x=(MARGIN) y=(MARGIN) width=(side) height=(side) {}
                @for bin in (0..bins).step_by(bins.div_ceil(MOST_LABELS_A_SIDE)) {
                    @let (centre, name) = (at(bin as f64 + 0.5), label(&self.nodes[bin * self.width]));
                    text x=(MARGIN - 6.0) y=(centre) text-anchor="end" { (name) }
                    text x=(6.0 - MARGIN) y=(centre) transform="rotate(-90)" { (name) }
                }
                @for (&(row, column), probes) in cells {
                    @let bad = probes.iter().filter(|probe| probe.is_bad()).count();
                    rect class=(if bad > 0 { "faulty" } else { "sound" })
                        x=(at(column as f64)) y=(at(row as f64)) width=(size) height=(size)
                    {
                        title {
                            (self.name(row)) " and " (self.name(column)) ": " (bad) " of "
                            (count(probes.len(), "path")) " bad; " (worst(probes))
                        }
                    }
                }
            }
        }
    }
}

/// Hosts are told apart by the end of their first name.
fn label(node: &str) -> String {
    let name = Vec::from_iter(node.split('.').next().unwrap_or(node).chars());
    match name.len().checked_sub(LONGEST_LABEL) {
        Some(excess @ 1..) => ['…'].iter().chain(&name[excess + 1..]).collect(),
        _ => name.into_iter().collect(),
    }
}

fn worst(probes: &[&Probe]) -> String {
    let latency = probes.iter().map(|probe| probe.latency_us).fold(0.0, f64::max);
    let rate = probes.iter().filter_map(|probe| probe.gbps).reduce(f64::min);
    let rate = rate.map(|gbps| format!(" and {gbps:.1} GB/s")).unwrap_or_default();
    format!("at worst {}{rate}", show_time(latency))
}
