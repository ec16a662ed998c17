//! `stress diagnose`: find the bad GPU, link, NIC or host.
//!
//! `search` chooses probes, `prober` runs them, and `blame` explains those that were bad. Only
//! `prober` and `sensors` touch a machine, so the rest is tested on clusters that we do not have.

mod blame;
mod cluster;
mod evidence;
mod prober;
mod readings;
mod search;
mod sensors;
#[cfg(test)]
mod tests;

use std::collections::BTreeSet;

use clap::Args;
use cluster::{Cluster, Probe, Round};
use prober::{Halt, Prober};
use readings::{Readings, Standard, Times};
use sensors::Sensors;
use serde_json::Map;
use symheap::{Backend, Prices, VerdictKind};

use crate::{
    oracle::alone,
    support::{
        context::{Context, PROBED_BYTES, Rank},
        failure::{Failure, Outcome, Verdict},
        faults::Faults,
        report::{ProbeEntry, Reach},
        suspect::{Charge, Part, Problem},
        text::{count, show_time},
    },
    timing::timer::gigabytes_a_second,
};

const MODEL_SLACK: f64 = 4.0;
/// Enough to check, where the time says nothing.
const UNTIMED_BYTES: usize = 16 << 10;
/// Clocks on a GPU tick in microseconds.
const FLOOR_US: f64 = 10.0;
/// Where ranks take turns on a GPU or on the CPU's cores, less than a time slice is chance.
const SHARED_FLOOR_US: f64 = 1000.0;

#[derive(Debug, Args)]
pub struct DiagnoseArgs {
    /// A part may take this many times as long as the cost model expects
    #[arg(long, default_value_t = MODEL_SLACK, value_parser = slack, value_name = "FACTOR")]
    model_slack: f64,
    #[command(flatten)]
    faults: Faults,
}

fn slack(text: &str) -> Result<f64, &'static str> {
    let factor = text.trim().parse().ok().filter(|factor| (1.0..=1e6).contains(factor));
    factor.ok_or("it must be a number between 1 and 1000000")
}

pub fn run(args: &DiagnoseArgs, context: &mut Context) -> Outcome {
    let unused = ["method", "dtype", "deterministic"];
    context.warn_if_given(&unused, "diagnose runs probes of its own");
    args.faults.arm(context)?;
    context.fails_on_degraded = true;
    let rank = context.start(0, 0)?;
    let rounds = examine(context, &rank, args.model_slack)?;
    args.faults.check_are_planted(context, rounds)
}

/// Follows another command that has passed, for `--fail-on-degraded`. Collective.
pub fn follow(context: &mut Context) -> Outcome {
    let Some(rank) = context.start_again()? else { return Ok(()) };
    examine(context, &rank, MODEL_SLACK).map(drop)
}

/// Puts the probes and the suspects into the report, and gives the number of rounds. Collective.
fn examine(context: &mut Context, rank: &Rank, slack: f64) -> Outcome<u64> {
    let (world, ranks) = (rank.communicator.group(), rank.runtime.topology().ranks());
    let cluster = Cluster::new(ranks.iter().map(|rank| rank.domain).collect());
    let is_shared = context.backend == Backend::Sim || context.report.shared_gpu;
    let standard = standard(rank.communicator.prices(), slack, is_shared);
    let sensors = ranks[world.rank()].device.pci.as_deref().and_then(Sensors::open);

    let mut prober = Prober::new(rank, &cluster, standard.bulk_bytes, !is_shared)?;
    let (mut progress, mut rounds) = (context.console.progress(None, "rounds"), 0);
    let searched = search::search(&cluster, standard, |round: &Round| {
        context.plant_defects(rank, rounds)?;
        rounds += 1;
        progress.advance(1);
        prober.run(round)
    });
    drop(progress);
    let readings = match searched {
        Ok(readings) => readings,
        Err(Halt::Unanswered(probes)) => return Err(hang(context, &probes)),
        Err(Halt::Failed(failure)) => return Err(failure),
    };
    let mut charges = alone::test_sums(rank, context.common.seed)?;
    charges.extend(blame::blame(&readings, &charges));

    let healths = world.host_all_gather(sensors.and_then(|own| own.read()))?;
    let gpus = ranks.iter().zip(&healths).map(|(rank, own)| (&*rank.device.uuid, own.as_ref()));
    charges.extend(sensors::charges(&Vec::from_iter(gpus)));
    for (entry, health) in context.report.ranks.iter_mut().zip(healths) {
        entry.health = health;
    }
    context.report.probes = probe_entries(&readings);
    context.report.accuse(merged(charges));
    print(context, &readings, rounds);
    let wrong = verdict(context, Problem::Corrupt, "wrong_output", "corrupts data");
    wrong.map(Failure::WrongResult).map_or(Ok(rounds), Err)
}

fn standard(prices: &Prices, slack: f64, is_shared: bool) -> Standard {
    let (bulk_bytes, floor_us) =
        if is_shared { (UNTIMED_BYTES, SHARED_FLOOR_US) } else { (PROBED_BYTES, FLOOR_US) };
    let times = |latency_us, gbps: f64| Times {
        latency_us,
        bulk_us: latency_us + bulk_bytes as f64 / (gbps * 1e3),
    };
    let expected = [
        times(prices.launch_us, prices.copy_gbps),
        times(prices.hop_us, prices.domain_gbps),
        times(prices.step_us + prices.signal_us, prices.network_gbps),
    ];
    Standard { expected, slack, floor_us, bulk_bytes }
}

/// One for each GPU, with its worst problem and all that was found. Otherwise the order is kept.
fn merged(mut charges: Vec<Charge>) -> Vec<Charge> {
    charges.sort_by_key(|charge| charge.problem);
    let mut merged: Vec<Charge> = Vec::new();
    for charge in charges {
        let is_same = |own: &&mut Charge| own.kind == Part::Gpu && own.ranks == charge.ranks;
        match merged.iter_mut().find(is_same).filter(|_| charge.kind == Part::Gpu) {
            Some(earlier) => earlier.summary += &format!(" {}", charge.summary),
            None => merged.push(charge),
        }
    }
    merged
}

fn probe_entries(readings: &Readings) -> Vec<ProbeEntry> {
    let rate = |time| gigabytes_a_second(readings.standard.bulk_bytes, time);
    let entries = readings.records.iter().map(|(&probe, record)| ProbeEntry {
        kind: readings.cluster.reach(probe),
        ranks: probe.ranks().collect(),
        latency_us: record.best.latency_us,
        gbps: record.best.bulk_us.map(rate),
        wrong: record.best.wrong_words,
        slow: readings.proves(probe, Problem::Slow),
    });
    entries.collect()
}

fn print(context: &Context, readings: &Readings, rounds: u64) {
    let Context { console, report, .. } = context;
    let (probes, rounds) = (count(report.probes.len(), "probe"), count(rounds as usize, "round"));
    console.say(format_args!("{probes} in {rounds}.{}", context.caveat()));
    let names = ["GPU alone", "inside a domain", "between domains"];
    let row = |(reach, name): (Reach, &str)| {
        let own = || report.probes.iter().filter(|probe| probe.kind == reach);
        let longest = own().map(|probe| probe.latency_us).reduce(f64::max)?;
        let slowest = own().filter_map(|probe| probe.gbps).reduce(f64::min);
        let usual = readings.usual(reach);
        let usual_rate = gigabytes_a_second(readings.standard.bulk_bytes, usual.bulk_us);
        let rate = |gbps: Option<f64>| gbps.map_or("n/a".into(), |gbps| format!("{gbps:.1}"));
        Some(vec![
            name.into(),
            own().count().to_string(),
            own().filter(|probe| probe.slow || probe.wrong > 0).count().to_string(),
            show_time(usual.latency_us),
            show_time(longest),
            rate(slowest.and(Some(usual_rate))),
            rate(slowest),
        ])
    };
    let header = ["", "probes", "bad", "usual latency", "worst", "usual GB/s", "worst"];
    let rows = Reach::ALL.into_iter().zip(names).filter_map(row);
    console.table(header.map(String::from).into(), rows.collect(), 1);
    if report.ranks.iter().any(|rank| rank.info.device.pci.is_some() && rank.health.is_none()) {
        console.say("NVML did not answer for every GPU, so some sensors were not read.");
    }
}

fn hang(context: &mut Context, unanswered: &[Probe]) -> Failure {
    let charge = |probe: &Probe| Charge {
        kind: Part::Link,
        problem: Problem::Unresponsive,
        ranks: probe.ends().into(),
        summary: "A signal was not answered within the timeout, which ended the probes.".into(),
        facts: Map::new(),
    };
    context.report.accuse(unanswered.iter().map(charge).collect());
    let (kind, deed) = (VerdictKind::SignalLost.name(), "does not answer");
    Failure::Hang(
        verdict(context, Problem::Unresponsive, kind, deed).expect("one was just accused"),
    )
}

/// Against the suspects that have `problem`, if any do. `deed` is said of the first.
fn verdict(
    context: &Context,
    problem: Problem,
    kind: &'static str,
    deed: &str,
) -> Option<Box<Verdict>> {
    let suspects = || context.report.suspects.iter().filter(|suspect| suspect.problem == problem);
    let message = format!("{} {deed}", suspects().next()?.name);
    let culprits = BTreeSet::from_iter(suspects().flat_map(|suspect| suspect.ranks.clone()));
    let culprits = culprits.into_iter().collect();
    Some(Box::new(Verdict { kind, culprits, call: None, message, evidence: Map::new() }))
}
