//! `--prometheus`: reports in the text format that node_exporter's textfile collector reads.

use std::{collections::HashMap, time::UNIX_EPOCH};

use prometheus::{GaugeVec, Opts, Registry, TextEncoder};

use super::{
    saved_report::{Row, SavedReport},
    text::{printable, ranks_text},
};

/// A gauge's name after `symheap_`, and its help.
type Metric = (&'static str, &'static str);

const STATUS: Metric = ("run_status", "1 for the status with which the run ended.");
const START: Metric = ("run_start_time_seconds", "When the run started, since the Unix epoch.");
const DURATION: Metric = ("run_duration_seconds", "How long the run took.");
const CHECKED: Metric = ("run_checked_calls", "The calls whose results the run checked.");
const SUSPECTS: Metric = ("run_suspects", "The parts that the run holds to be at fault.");
const SUSPECT: Metric = ("suspect", "1 for each part that is held to be at fault.");
const HOST: Metric = ("host_suspect", "1 if the host should be drained, and otherwise 0.");
const LATENESS: Metric = ("straggler_lateness_seconds", "How late the rank is in a call.");
const LATENCY: Metric = ("probe_latency_seconds", "The longest among the host's probes of a kind.");
const TIME: Metric = ("call_duration_seconds", "The median time of one call.");
const BANDWIDTH: Metric = ("call_bus_bytes_per_second", "The bus bandwidth, as in nccl-tests.");

/// The label `run` tells the reports apart: it is a report's file, or else its command.
pub fn render<'a>(reports: impl IntoIterator<Item = &'a SavedReport>) -> String {
    let mut gauges = Gauges::default();
    for report in reports {
        let command = report.command.as_deref().unwrap_or_default();
        gauges.run = printable(if report.name.is_empty() { command } else { &report.name });
        describe_run(report, &mut gauges);
        describe_parts(report, &mut gauges);
        report.results.iter().filter(|row| row.is_valid()).for_each(|row| time(row, &mut gauges));
    }
    let text = TextEncoder::new().encode_to_string(&gauges.registry.gather());
    text.expect("every family has a name and a value")
}

fn describe_run(report: &SavedReport, gauges: &mut Gauges) {
    gauges.raise(STATUS, [("status", &report.status)], 1.0);
    let start = report.start().and_then(|time| time.duration_since(UNIX_EPOCH).ok());
    let known = [
        (START, start.map(|time| time.as_secs_f64())),
        (DURATION, report.elapsed_s),
        (CHECKED, report.calls_checked.map(|calls| calls as f64)),
        (SUSPECTS, Some(report.suspects.len() as f64)),
    ];
    for (metric, value) in known {
        value.into_iter().for_each(|value| gauges.raise(metric, [], value));
    }
}

fn describe_parts(report: &SavedReport, gauges: &mut Gauges) {
    report.hosts().into_iter().for_each(|host| gauges.raise(HOST, [("host", host)], 0.0));
    report.suspect_hosts().for_each(|host| gauges.raise(HOST, [("host", host)], 1.0));
    for suspect in &report.suspects {
        let pci = suspect.device.as_ref().and_then(|device| device.pci.as_deref());
        let labels = [
            ("kind", suspect.kind.as_str()),
            ("problem", &suspect.problem),
            ("ranks", &ranks_text(&suspect.ranks)),
            ("host", suspect.host.as_deref().unwrap_or_default()),
            ("pci", pci.unwrap_or_default()),
            ("nic", suspect.nic.as_deref().unwrap_or_default()),
        ];
        gauges.raise(SUSPECT, labels, 1.0);
    }
    let host = |rank| report.host_of(rank).unwrap_or_default();
    for late in &report.stragglers {
        let labels = [("rank", &*late.rank.to_string()), ("host", host(late.rank))];
        gauges.raise(LATENESS, labels, late.lateness_us.unwrap_or(0.0) / 1e6);
    }
    for probe in &report.probes {
        for &rank in &probe.ranks {
            let labels = [("kind", probe.kind.as_str()), ("host", host(rank))];
            gauges.raise(LATENCY, labels, probe.latency_us / 1e6);
        }
    }
}

fn time(row: &Row, gauges: &mut Gauges) {
    let labels = [
        ("op", row.op.as_str()),
        ("reduction", row.reduction.as_deref().unwrap_or_default()),
        ("hidden", &row.hidden.map_or(String::new(), |hidden| hidden.to_string())),
        ("residual", if row.sharded_residual { "sharded" } else { "" }),
        ("method", row.series()),
        ("dtype", &row.dtype),
        ("buffers", row.buffers.as_deref().unwrap_or_default()),
        ("in_place", if row.in_place { "true" } else { "" }),
        ("size", &row.bytes.to_string()),
    ];
    gauges.raise(TIME, labels, row.time_us / 1e6);
    row.busbw.into_iter().for_each(|busbw| gauges.raise(BANDWIDTH, labels, busbw * 1e9));
}

#[derive(Default)]
struct Gauges {
    registry: Registry,
    by_name: HashMap<&'static str, GaugeVec>,
    run: String,
}

impl Gauges {
    /// Of values with the same labels, the largest stands.
    fn raise<const N: usize>(&mut self, (name, help): Metric, labels: [(&str, &str); N], to: f64) {
        let register = || {
            let names = Vec::from_iter(["run"].into_iter().chain(labels.map(|label| label.0)));
            let family = GaugeVec::new(Opts::new(name, help).namespace("symheap"), &names)?;
            self.registry.register(Box::new(family.clone())).map(|()| family)
        };
        let family = self.by_name.entry(name).or_insert_with(|| register().expect("valid names"));
        let values = [self.run.clone()].into_iter().chain(labels.map(|label| printable(label.1)));
        let gauge = family.with_label_values(&Vec::from_iter(values));
        gauge.set(gauge.get().max(to));
    }
}
