use std::time::Duration;

use super::{Prices, Work};
use crate::{
    plan::{
        Grid, Layout, Plan, Planner, Sharing, defaults,
        rail::{Arrival, Family},
        tests::{SYMMETRIC, planner, request},
    },
    types::{Method, Multicast},
};

const K: usize = 1 << 10;
const M: usize = 1 << 20;

/// Domains of `ranks` GPUs with a switch, as a communicator would plan for them by default.
fn cluster(domains: usize, ranks: usize, sm: u32) -> Planner {
    let rules = defaults::nvlink(ranks, sm, true);
    Planner {
        domains,
        sm,
        multicast: Multicast::Hardware,
        layout: Layout::new(ranks, domains, 96 * M),
        rules: if domains > 1 { defaults::across_domains(rules, ranks) } else { rules },
        prices: Prices::separate_gpus(sm),
        ..planner(ranks, 132, 0)
    }
}

/// Eight ranks on the software NIC.
fn rig(domains: usize) -> Planner {
    let ranks = 8 / domains;
    Planner {
        multicast: Multicast::Emulated,
        max_blocks: 12,
        rules: defaults::across_domains(defaults::shared_gpu(ranks), ranks),
        prices: Prices::shared_gpu(8),
        ..cluster(domains, ranks, 90)
    }
}

fn auto(planner: &Planner, bytes: usize, sharing: Sharing) -> Plan {
    planner.plan(&request(Method::Auto, bytes / 2, sharing)).unwrap()
}

fn machines() -> impl Iterator<Item = Planner> {
    let clusters = (2..=64).flat_map(|domains| [1, 8].map(|ranks| cluster(domains, ranks, 90)));
    clusters.chain([2, 4, 8].map(rig))
}

#[test]
fn copies_count_as_hidden_only_where_a_ring_overlaps_them() {
    let plan = auto(&cluster(2, 8, 90), 32 * M, Sharing::default());
    assert!(plan.work.chunks > 1 && plan.work.staged_bytes == 0, "{plan}");
    // As a broadcast or a reduce has it.
    let without_ring = Grid { ring: None, ..plan.grid };
    let work = Work::of_all_reduce(&plan.kernel, &without_ring, 32 * M as u64);
    assert_eq!(work.staged_bytes, 64 * M as u64);
}

#[test]
fn at_8k_a_call_takes_one_step_up_to_8_domains_and_two_up_to_64_without_signals() {
    for planner in machines() {
        for sharing in [SYMMETRIC, Sharing::default()] {
            let work = auto(&planner, 8 * K, sharing).work;
            let most = if planner.domains <= 8 { 1 } else { 2 };
            assert!(
                work.steps <= most && work.signalled_steps == 0,
                "{}: {work:?}",
                planner.domains
            );
        }
    }
}

#[test]
fn from_1m_a_call_sends_within_5_percent_of_the_least_possible() {
    for planner in machines() {
        let Planner { ranks, domains, .. } = planner;
        for bytes in [M, M + 48, 3 * M, 4 * M, 32 * M, 1000 * M] {
            for sharing in [SYMMETRIC, Sharing::default()] {
                let plan = auto(&planner, bytes, sharing);
                let least = (2 * bytes * (domains - 1)) as f64 / (ranks * domains) as f64;
                let excess = plan.work.network_bytes as f64 / least;
                assert!(
                    (1.0..=1.05).contains(&excess),
                    "{domains} x {ranks}, {bytes}: {excess}, {plan}"
                );
            }
        }
    }
}

#[test]
fn a_large_call_is_one_pipeline_of_large_puts() {
    for planner in [cluster(2, 8, 90), cluster(16, 8, 90), rig(2), rig(4)] {
        let plan = auto(&planner, 1024 * M, SYMMETRIC);
        let rail = plan.grid.rail.unwrap();
        let put_bytes = plan.work.network_bytes / u64::from(rail.chunks * rail.profile.puts);
        assert!(plan.chunks() == 1 && rail.chunks > rail.slots && put_bytes > 32 << 10, "{plan}");
    }
}

#[test]
fn the_choice_follows_the_prices() {
    let choice = |bytes, change: fn(&mut Prices)| {
        let mut planner = cluster(8, 1, 90);
        change(&mut planner.prices);
        let algorithm = auto(&planner, bytes, SYMMETRIC).grid.rail.unwrap().algorithm;
        (algorithm.family, algorithm.radix, algorithm.arrival)
    };
    assert_eq!(choice(8 * K, |_| {}), (Family::Exchange, 8, Arrival::Packets));
    assert_eq!(choice(8 * K, |own| own.request_us = 20.0).1, 2);
    assert_eq!(choice(8 * K, |own| own.network_gbps = 1.0).0, Family::Circulant);
    assert_eq!(choice(32 * M, |own| own.copy_gbps = 20.0).2, Arrival::Signals);
    assert_eq!(choice(32 * M, |own| own.signal_us = 500.0).2, Arrival::Packets);
}

#[test]
fn a_fit_finds_the_prices_behind_its_times_and_leaves_those_that_they_do_not_show() {
    let (start, works) = (Prices::separate_gpus(90), |planner: Planner| {
        let sizes = (12..=25).flat_map(|bit| Method::all().map(move |method| (method, 1 << bit)));
        let requests = sizes.flat_map(|(method, bytes)| {
            [SYMMETRIC, Sharing::default()].map(|sharing| request(method, bytes / 2, sharing))
        });
        Vec::from_iter(requests.map(|request| planner.plan(&request).unwrap().work))
    });
    let real = Prices { step_us: 25.0, network_gbps: 12.0, domain_gbps: 150.0, ..start };
    let fitted_on = |planner| {
        let measured = Vec::from_iter(works(planner).into_iter().map(|own| (own, real.time(&own))));
        let fitted = start.fitted_to(&measured);
        let error = |(work, time): &(_, Duration)| fitted.time(work).div_duration_f64(*time) - 1.0;
        assert!(measured.iter().all(|own| error(own).abs() < 0.03), "{fitted:?}");
        fitted
    };
    let across = fitted_on(cluster(4, 8, 90));
    assert!((across.network_gbps / 12.0 - 1.0).abs() < 0.05, "{across:?}");
    let within = fitted_on(cluster(1, 8, 90));
    assert_eq!((within.step_us, within.network_gbps), (start.step_us, start.network_gbps));
    assert_eq!(start.fitted_to(&[]), start);
}

#[test]
fn the_manuals_projections_are_the_models() {
    let row = |(name, planner): (String, Planner)| {
        let micros = |bytes| planner.prices.micros(&auto(&planner, bytes, SYMMETRIC).work);
        let times =
            [8 * K, 128 * K, M, 32 * M, 1024 * M].map(|bytes| format!("{:.0}", micros(bytes)));
        let ranks = (planner.ranks * planner.domains) as f64;
        let busbw = (1024 * M) as f64 / micros(1024 * M) / 1e3 * 2.0 * (ranks - 1.0) / ranks;
        format!("| {name} | {} | {busbw:.0} |\n", times.join(" | "))
    };
    let nodes = (0..=7).map(|bit| (format!("{} x 8 H100", 1 << bit), cluster(1 << bit, 8, 90)));
    let racks = [1, 2, 8].map(|racks| (format!("{racks} x 72 GB200"), cluster(racks, 72, 100)));
    let table: String = nodes.chain(racks).map(row).collect();
    let manual = include_str!("../../../../docs/cost-model.md");
    assert!(manual.contains(&table), "docs/cost-model.md should have:\n{table}");
}
