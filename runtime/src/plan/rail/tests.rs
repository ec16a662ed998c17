//! Runs all domains' schedules on a model network that reads each source as late as it can.

use std::{
    collections::{HashMap, HashSet},
    ops::Range,
};

use proptest::{prelude::*, test_runner::RngSeed};
use symheap_kernels::abi::{
    MAX_BLOCKS, RAIL_COUNTERS, RAIL_FLAGS, RAIL_NONE, RailAction, RailStep, RailSum,
};

use super::*;

/// A part's contents.
#[derive(Clone, Copy, Debug, PartialEq)]
struct Value {
    /// A checksum of its terms.
    sum: u32,
    /// A hash of the order in which they were added.
    order: u32,
    /// The most sums that one of them went through.
    depth: u32,
}

struct Domain {
    schedule: Schedule,
    /// Its own places, and then the inbox.
    slot: Vec<Option<Value>>,
    /// Puts that are still reading each place.
    readers: Vec<u8>,
    stage: usize,
    /// Of that stage.
    next_step: usize,
    puts: u32,
    sent_parts: u32,
}

fn term(domain: u32, part: u32) -> Value {
    let sum = (domain + 1).wrapping_mul(0x9e37_79b9).rotate_left(7).wrapping_mul(2 * part + 1);
    Value { sum: sum ^ domain, order: domain, depth: 0 }
}

fn span(start: u32, parts: u32) -> Range<usize> {
    start as usize..(start + parts) as usize
}

impl Domain {
    fn new(algorithm: Algorithm, own: u32) -> Self {
        let (schedule, profile) = (Schedule::new(algorithm, own), algorithm.profile());
        let places = (profile.places + profile.inbox_places) as usize;
        let mut slot: Vec<_> = match algorithm.family {
            Family::Gather => vec![Some(term(own, 0))],
            // Its parts are rotated before they get here.
            Family::Scatter => {
                (own..own + profile.parts).map(|at| Some(term(own, at % profile.parts))).collect()
            }
            _ => (schedule.rotation..schedule.rotation + profile.parts)
                .map(|at| Some(term(own, at % profile.parts)))
                .collect(),
        };
        slot.resize(places, None);
        Self {
            schedule,
            slot,
            readers: vec![0; places],
            stage: 0,
            next_step: 0,
            puts: 0,
            sent_parts: 0,
        }
    }

    /// `inbox` is where landings are counted from. Taking a term empties its place.
    fn add(&mut self, sum: RailSum, inbox: u32) {
        for part in 0..sum.parts {
            let landed = (part..sum.landed_parts).step_by(sum.parts as usize);
            let take = |at: u32| self.slot[(inbox + sum.landed + at) as usize].take().unwrap();
            let mut terms: Vec<Value> = landed.map(take).collect();
            if sum.own_turn != RAIL_NONE {
                terms.insert(sum.own_turn as usize, self.slot[(sum.own + part) as usize].unwrap());
            }
            let is_sum = u32::from(terms.len() > 1);
            let total = terms.into_iter().reduce(|a, b| Value {
                sum: a.sum.wrapping_add(b.sum),
                order: a.order.wrapping_mul(0x85eb_ca6b).rotate_left(5) ^ b.order,
                depth: a.depth.max(b.depth),
            });
            let to = (sum.to + part) as usize;
            assert_eq!(self.readers[to], 0, "a source was changed in flight");
            self.slot[to] = total.map(|own| Value { depth: own.depth + is_sum, ..own });
        }
    }
}

fn run(algorithm: Algorithm) -> Vec<Domain> {
    let profile = algorithm.profile();
    let inbox = if algorithm.arrival == Arrival::Packets { profile.places } else { 0 };
    let mut all: Vec<Domain> =
        (0..algorithm.domains).map(|own| Domain::new(algorithm, own)).collect();
    let mut in_flight: HashMap<(u32, u32), (u32, usize, RailStep)> = HashMap::new();
    let mut used_flags = HashSet::new();
    let mut runnable: Vec<u32> = (0..algorithm.domains).collect();

    while let Some(own) = runnable.pop() {
        loop {
            let domain = &mut all[own as usize];
            let Some(stage) = domain.schedule.stages.get(domain.stage) else { break };
            let Some(&step) = stage.steps.get(domain.next_step) else {
                stage.sum.into_iter().for_each(|sum| domain.add(sum, inbox));
                (domain.stage, domain.next_step) = (domain.stage + 1, 0);
                continue;
            };
            assert!(step.flag < profile.stages * profile.fan_in);
            if step.action == RailAction::Put as u32 {
                domain.readers[span(step.from, step.parts)].iter_mut().for_each(|n| *n += 1);
                (domain.puts, domain.sent_parts) =
                    (domain.puts + 1, domain.sent_parts + step.parts);
                assert!(used_flags.insert((step.domain, step.flag)), "two puts share a flag");
                in_flight.insert((step.domain, step.flag), (own, domain.stage, step));
                runnable.push(step.domain);
            } else {
                let Some((sender, stage, put)) = in_flight.remove(&(own, step.flag)) else { break };
                assert_eq!((sender, stage), (step.domain, domain.stage));
                assert_eq!((put.to, put.parts), (step.to, step.parts));
                let (from, to) = (span(put.from, put.parts), span(inbox + put.to, put.parts));
                let data = all[sender as usize].slot[from.clone()].to_vec();
                all[sender as usize].readers[from].iter_mut().for_each(|n| *n -= 1);
                let receiver = &mut all[own as usize];
                assert!(receiver.readers[to.clone()].iter().all(|&n| n == 0));
                receiver.slot[to].copy_from_slice(&data);
            }
            all[own as usize].next_step += 1;
        }
    }
    assert!(in_flight.is_empty() && all.iter().all(|own| own.stage == profile.stages as usize));
    let is_emptied = |own: &Domain| own.slot[profile.places as usize..].iter().all(Option::is_none);
    assert!(all.iter().all(is_emptied), "a packet stays in the inbox");
    all
}

fn check(algorithm: Algorithm) {
    let (Algorithm { domains, family, .. }, profile) = (algorithm, algorithm.profile());
    let total = |part| (0..domains).fold(0u32, |sum, own| sum.wrapping_add(term(own, part).sum));
    let totals: Vec<u32> = (0..profile.parts).map(total).collect();
    let mut orders = vec![None; profile.parts as usize];
    for (own, Domain { schedule, slot, puts, sent_parts, .. }) in (0..).zip(run(algorithm)) {
        for at in 0..if family == Family::Scatter { 1 } else { profile.parts } {
            let found = slot[(schedule.result + at) as usize].unwrap();
            let first = if family == Family::Scatter { own } else { schedule.rotation };
            let part = ((first + at) % profile.parts) as usize;
            if family == Family::Gather {
                assert_eq!(found, term((own + at) % domains, 0));
                continue;
            }
            assert_eq!(found.sum, totals[part], "{algorithm:?}");
            assert_eq!(*orders[part].get_or_insert(found.order), found.order, "ranks' bits differ");
            assert!(found.depth <= profile.sums);
        }
        match family {
            // A short run's members stand in for the one that it lacks.
            Family::Exchange => assert!(puts <= 2 * profile.puts, "{algorithm:?}"),
            Family::Doubling | Family::DoubleTree => assert!(sent_parts <= profile.sent_parts),
            _ => assert_eq!((puts, sent_parts), (profile.puts, profile.sent_parts)),
        }
    }
    let log = domains.next_power_of_two().ilog2();
    assert!(profile.sums <= log && profile.stages <= 2 * log);
    let slots = 2 * profile.stages + 2;
    assert!(slots * profile.stages <= RAIL_COUNTERS - 2, "prims/rail_batch.cuh has the last two");
    assert!(RAIL_COUNTERS + slots * profile.stages * profile.fan_in <= MAX_BLOCKS * RAIL_FLAGS);
}

fn on_rails(domains: u32) -> impl Iterator<Item = Algorithm> {
    Algorithm::all(domains, domains).filter(|own| own.family != Family::Flat)
}

#[test]
fn every_small_number_of_domains() {
    (2..=70).flat_map(on_rails).for_each(check);
}

#[test]
fn the_largest_number_of_domains() {
    // The others are its halves, or cost as much again here for what smaller numbers show.
    let is_tried = |own: &Algorithm| match own.family {
        Family::Circulant => (own.radix, own.arrival) == (8, Arrival::Signals),
        family => !matches!(family, Family::Scatter | Family::Gather),
    };
    on_rails(4096).filter(is_tried).for_each(check);
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 24, rng_seed: RngSeed::Fixed(40), ..Default::default() })]

    #[test]
    fn any_number_of_domains(domains in 71..2048u32, nth in any::<prop::sample::Index>()) {
        check(*nth.get(&Vec::from_iter(on_rails(domains))));
    }
}

#[test]
fn a_circle_sends_the_least_and_an_exchange_takes_the_fewest_steps() {
    for domains in 2..=4096 {
        for algorithm in Family::Circulant.algorithms(domains) {
            assert_eq!(algorithm.profile().sent_parts, 2 * (domains - 1));
        }
        let fewest = Family::Exchange.algorithms(domains).map(|own| own.profile().stages).min();
        assert_eq!(fewest, Some(1 + [8, 64, 512].iter().filter(|&&n| n < domains).count() as u32));
    }
}

#[test]
fn a_preference_is_read_and_a_mistake_in_it_is_named() {
    let [plain, spaced] =
        ["circulant,signals,radix=2", "radix=2, signals, circulant"].map(str::parse);
    assert!(plain == spaced && plain != Ok(RailPreference::default()));
    for (text, cause) in
        [("ring", "`ring` is none of"), ("chunks=0", "positive"), ("radix", "positive")]
    {
        assert!(text.parse::<RailPreference>().unwrap_err().contains(cause), "{text}");
    }
}
