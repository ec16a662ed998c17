//! Compares a report's timings with a baseline's, allowing for the noise of both.

use std::{collections::BTreeMap, fmt};

use crate::support::{
    saved_report::{Row, SavedReport, Workload},
    text::count,
    values::show_size,
};

/// The replays of one run share its clocks and its memory layout, so their spread understates the
/// noise between runs. The larger of these two floors is allowed on top.
pub const FLOOR_PERCENT: f64 = 5.0;
pub const FLOOR_US: f64 = 0.1;
/// The spreads excuse no more than this. A faulty part makes a row noisy as well as slow, and the
/// median that is compared has already set a few bad replays aside.
pub const MOST_NOISE_PERCENT: f64 = 25.0;
/// A baseline serves for jobs with up to this many times more or fewer nodes.
const NODES_FACTOR: usize = 2;

/// How one report stands against the baseline.
#[derive(Debug)]
pub enum Comparison<'a> {
    /// It has no timings, as after `stress check`.
    Untimed,
    /// What differs.
    OtherHardware(Vec<String>),
    NoCommonRows,
    Compared {
        pairs: Vec<Pair<'a>>,
        only_in_report: usize,
        only_in_baseline: usize,
        /// Of the report, and of the baseline.
        nodes: [usize; 2],
    },
}

/// One configuration, timed in both runs.
#[derive(Debug)]
pub struct Pair<'a> {
    pub old: &'a Row,
    pub new: &'a Row,
    /// How many times longer it may take for having more nodes; at least 1.
    growth: f64,
}

impl<'a> Pair<'a> {
    fn new(old: &'a Row, new: &'a Row, nodes: [usize; 2]) -> Self {
        let [now, before] = nodes.map(|nodes| nodes as f64);
        let by_model = new.expected_us.zip(old.expected_us).map(|(new, old)| new / old);
        // Without a model, as the steps of a tree do.
        let growth = by_model.filter(|ratio| ratio.is_finite()).unwrap_or(now.ln() / before.ln());
        Self { old, new, growth: if now == before { 1.0 } else { growth.max(1.0) } }
    }

    /// The longest time that is no regression.
    pub fn limit_us(&self) -> f64 {
        let spread = |row: &Row| row.spread_us.unwrap_or(0.0).max(0.0);
        let old = self.old.time_us * self.growth;
        let noise = (spread(self.old) + spread(self.new)).min(old * MOST_NOISE_PERCENT / 100.0);
        old + noise + (old * FLOOR_PERCENT / 100.0).max(FLOOR_US)
    }

    pub fn change_percent(&self) -> f64 {
        (self.new.time_us / self.old.time_us - 1.0) * 100.0
    }

    /// The method, with what `auto` chose in each run.
    pub fn method(&self) -> String {
        let (old, new) = (&self.old.method, &self.new.method);
        match self.new.auto {
            false => new.clone(),
            true if old == new => format!("auto ({new})"),
            true => format!("auto ({new}, was {old})"),
        }
    }
}

impl fmt::Display for Pair<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { old, new, .. } = self;
        write!(f, "{} at {} ({}): ", self.method(), show_size(new.bytes), new.workload())?;
        write!(f, "{:.2} us, was {:.2} ", new.time_us, old.time_us)?;
        write!(f, "({:+.1}%; the limit is {:.2})", self.change_percent(), self.limit_us())
    }
}

impl<'a> Comparison<'a> {
    pub fn new(report: &'a SavedReport, baseline: &'a SavedReport) -> Self {
        let (new_rows, old_rows) = (valid_rows(report), valid_rows(baseline));
        if new_rows.is_empty() {
            return Self::Untimed;
        }
        let differences = differences(report, baseline);
        if !differences.is_empty() {
            return Self::OtherHardware(differences);
        }
        let nodes = [report.nodes(), baseline.nodes()];
        let pairs: Vec<Pair> = (new_rows.iter())
            .filter_map(|(key, new)| Some(Pair::new(old_rows.get(key)?, new, nodes)))
            .collect();
        match pairs.len() {
            0 => Self::NoCommonRows,
            common => Self::Compared {
                pairs,
                only_in_report: new_rows.len() - common,
                only_in_baseline: old_rows.len() - common,
                nodes,
            },
        }
    }

    pub fn took_place(&self) -> bool {
        matches!(self, Self::Compared { .. })
    }

    pub fn regressions(&self) -> Vec<&Pair<'a>> {
        let Self::Compared { pairs, .. } = self else { return Vec::new() };
        pairs.iter().filter(|pair| pair.new.time_us > pair.limit_us()).collect()
    }
}

impl fmt::Display for Comparison<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Untimed => write!(f, "not compared: it has no timings"),
            Self::OtherHardware(differences) => {
                write!(f, "not compared: the hardware differs ({})", differences.join("; "))
            }
            Self::NoCommonRows => write!(
                f,
                "not compared: the baseline has no row of the same op, reduction, row length, method, type, \
                 size and buffers"
            ),
            Self::Compared { pairs, only_in_report, only_in_baseline, nodes: [now, before] } => {
                let regressions = count(self.regressions().len(), "regression");
                write!(f, "{regressions} in {} compared", count(pairs.len(), "row"))?;
                if now != before {
                    write!(f, ", on {now} nodes where the baseline had {before}")?;
                }
                [(only_in_report, "this report"), (only_in_baseline, "the baseline")]
                    .into_iter()
                    .filter(|&(&rows, _)| rows > 0)
                    .try_for_each(|(&rows, side)| {
                        write!(f, "; {} only in {side}", count(rows, "row"))
                    })
            }
        }
    }
}

type Key<'a> = (Workload<'a>, &'a str, usize);

/// Of rows that repeat a configuration, the slowest stands for all.
fn valid_rows(report: &SavedReport) -> BTreeMap<Key<'_>, &Row> {
    let mut rows = BTreeMap::new();
    for row in report.results.iter().filter(|row| row.is_valid()) {
        let kept = rows.entry((row.workload(), row.series(), row.bytes)).or_insert(row);
        if row.time_us > kept.time_us {
            *kept = row;
        }
    }
    rows
}

/// What keeps the times of `report` from being compared with those of `baseline`.
pub fn differences(report: &SavedReport, baseline: &SavedReport) -> Vec<String> {
    let if_both_tell = std::iter::zip(paths(report), paths(baseline))
        .filter_map(|((name, new), (_, old))| Some(((name, new?), (name, old?))));
    let has_like_nodes = has_like_nodes(report, baseline);
    let follows_from_nodes = |name| has_like_nodes && ["world size", "domains"].contains(&name);
    std::iter::zip(hardware(report), hardware(baseline))
        .chain(if_both_tell)
        .filter(|(new, old)| new != old && !follows_from_nodes(new.0))
        .map(|((name, new), (_, old))| format!("{name}: {new}, but {old} in the baseline"))
        .collect()
}

/// Whether one is the other with some nodes drained. A lone node has no network, so it is unlike all.
fn has_like_nodes(one: &SavedReport, other: &SavedReport) -> bool {
    let shape = |report: &SavedReport| {
        let (ranks, domains) = report.world_size.zip(report.domains)?;
        Some((ranks / report.nodes(), (domains > 1).then(|| ranks / domains)))
    };
    let (fewer, more) = (one.nodes().min(other.nodes()), one.nodes().max(other.nodes()));
    fewer > 1
        && more.div_ceil(NODES_FACTOR) <= fewer
        && shape(one).is_some()
        && shape(one) == shape(other)
}

/// Host names may differ.
fn hardware(report: &SavedReport) -> [(&'static str, String); 5] {
    fn stated(value: Option<impl ToString>) -> String {
        value.map_or_else(|| "unknown".into(), |value| value.to_string())
    }
    let devices = Vec::from_iter(report.device_names()).join(" + ");
    [
        ("back end", stated(report.backend.as_ref())),
        ("devices", stated(Some(devices).filter(|names| !names.is_empty()))),
        ("world size", stated(report.world_size)),
        ("domains", stated(report.domains)),
        ("shared GPU", if report.shared_gpu { "yes" } else { "no" }.into()),
    ]
}

/// A run that used no multicast says nothing of its kind, and earlier releases did not report the
/// network. Their baselines still serve.
fn paths(report: &SavedReport) -> [(&'static str, Option<String>); 2] {
    let multicast = report.multicast.clone().filter(|kind| kind != "unused");
    [("multicast", multicast), ("network", report.network.clone())]
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn with(mut object: Value, changes: Value) -> Value {
        object.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
        object
    }

    /// A report of one row.
    fn report(machine: Value, row: Value) -> SavedReport {
        let usual_row = json!({"op": "all_reduce", "method": "one_shot", "dtype": "bf16",
            "bytes": 8192, "buffers": "symmetric", "time_us": 10.0});
        let usual = json!({"status": "pass", "backend": "cuda", "world_size": 8, "domains": 1,
            "multicast": "hardware", "ranks": [{"host": "a", "device": {"name": "H100"}}],
            "results": [with(usual_row, row)]});
        serde_json::from_value(with(usual, machine)).unwrap()
    }

    #[test]
    fn the_limit_is_both_spreads_and_the_larger_floor() {
        for (old, old_spread, new_spread, limit) in
            [(100.0, 0.0, 0.0, 105.0), (1.0, 0.0, 0.0, 1.1), (100.0, 2.0, 7.0, 114.0)]
        {
            let baseline = report(json!({}), json!({"time_us": old, "spread_us": old_spread}));
            for (time, regressions) in [(old / 2.0, 0), (limit - 0.01, 0), (limit + 0.01, 1)] {
                let new = report(json!({}), json!({"time_us": time, "spread_us": new_spread}));
                assert_eq!(Comparison::new(&new, &baseline).regressions().len(), regressions);
            }
        }
    }

    #[test]
    fn a_noisy_row_cannot_hide_behind_its_spread() {
        for (old_spread, new_spread) in [(0.0, 500.0), (500.0, 0.0)] {
            let baseline = report(json!({}), json!({"spread_us": old_spread}));
            let regressions = [12.9, 13.1, 127.0].map(|time| {
                let new = report(json!({}), json!({"time_us": time, "spread_us": new_spread}));
                Comparison::new(&new, &baseline).regressions().len()
            });
            assert_eq!(regressions, [0, 1, 1]);
        }
    }

    #[test]
    fn a_baseline_survives_a_drained_node_and_its_return() {
        let on = |nodes: usize, size: usize, row| {
            report(json!({"world_size": nodes * size, "domains": nodes}), row)
        };
        let baseline = on(4, 8, json!({"expected_us": 8}));
        let outcome = |nodes, size, time: f64, expected: Value| {
            let new = on(nodes, size, json!({"time_us": time, "expected_us": expected}));
            Comparison::new(&new, &baseline).to_string()
        };
        assert_eq!(
            outcome(3, 8, 10.4, json!(6)),
            "0 regressions in 1 row compared, on 3 nodes where the baseline had 4"
        );
        for (nodes, size, time, expected, start) in [
            (3, 8, 10.6, json!(6), "1 regression"),
            (5, 8, 13.0, json!(10), "0 regressions"),
            (5, 8, 13.2, json!(10), "1 regression"),
            (8, 8, 15.7, json!(null), "0 regressions"),
            (8, 8, 15.8, json!(null), "1 regression"),
            (4, 8, 13.0, json!(10), "1 regression"),
            (1, 8, 10.0, json!(8), "not compared"),
            (16, 8, 10.0, json!(8), "not compared"),
            (4, 7, 10.0, json!(8), "not compared"),
        ] {
            let found = outcome(nodes, size, time, expected);
            assert!(found.starts_with(start), "{nodes} x {size}, {time} us: {found}");
        }
    }

    #[test]
    fn rows_match_only_on_their_whole_key() {
        let baseline = report(json!({}), json!({}));
        let changes = json!({"op": "barrier", "reduction": "max", "hidden": 4096, "method": "nccl",
            "auto": true, "dtype": "fp16", "bytes": 16, "buffers": "ordinary",
            "sharded_residual": true, "in_place": true});
        for (key, value) in changes.as_object().unwrap() {
            let new = report(json!({}), json!({key: value}));
            assert!(matches!(Comparison::new(&new, &baseline), Comparison::NoCommonRows), "{key}");
        }
        let sum = report(json!({}), json!({"reduction": "sum"}));
        assert!(Comparison::new(&sum, &baseline).took_place());
        let wrong = report(json!({}), json!({"wrong": 1}));
        assert!(matches!(Comparison::new(&wrong, &baseline), Comparison::Untimed));
    }

    #[test]
    fn auto_is_compared_with_auto_whatever_it_chose() {
        let baseline = report(json!({}), json!({"auto": true}));
        let new = report(json!({}), json!({"auto": true, "method": "two_shot", "time_us": 12}));
        assert_eq!(
            Comparison::new(&new, &baseline).regressions()[0].to_string(),
            "auto (two_shot, was one_shot) at 8K (all_reduce, bf16, symmetric buffers): \
             12.00 us, was 10.00 (+20.0%; the limit is 10.50)"
        );
    }

    #[test]
    fn networks_must_be_the_same_where_both_reports_name_one() {
        let on = |network: Value| report(json!({"network": network}), json!({}));
        let (rig, real, unnamed) = (on("software_nic".into()), on("ibrc".into()), on(Value::Null));
        assert!(
            Comparison::new(&rig, &real).to_string().contains("network: software_nic, but ibrc")
        );
        assert!(Comparison::new(&real, &unnamed).took_place());
    }

    #[test]
    fn other_hardware_is_not_compared_but_another_host_is() {
        let baseline = report(json!({}), json!({}));
        let outcome = |machine| Comparison::new(&report(machine, json!({})), &baseline).to_string();
        for (machine, difference) in [
            (json!({"backend": "sim"}), "back end: sim, but cuda"),
            (json!({"ranks": [{"device": {"name": "H200"}}]}), "devices: H200, but H100"),
            (json!({"world_size": 4}), "world size: 4, but 8"),
            (json!({"domains": null}), "domains: unknown, but 1"),
            (json!({"shared_gpu": true}), "shared GPU: yes, but no"),
            (json!({"multicast": "emulated"}), "multicast: emulated, but hardware"),
        ] {
            let expected =
                format!("not compared: the hardware differs ({difference} in the baseline)");
            assert_eq!(outcome(machine), expected);
        }
        let other_host = json!({"ranks": [{"host": "b", "device": {"name": "H100"}}]});
        for alike in [other_host, json!({"multicast": "unused"})] {
            assert_eq!(outcome(alike), "0 regressions in 1 row compared");
        }
    }

    #[test]
    fn a_baseline_that_tells_of_no_multicast_serves_any() {
        let new = report(json!({"multicast": "emulated"}), json!({}));
        for multicast in [json!("unused"), json!(null)] {
            let baseline = report(json!({"multicast": multicast}), json!({}));
            assert!(Comparison::new(&new, &baseline).took_place(), "{multicast}");
        }
    }
}
