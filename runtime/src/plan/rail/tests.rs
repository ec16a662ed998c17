//! Runs all domains' schedules on a model network that reads each source as late as it can.

use std::collections::HashMap;

use proptest::{prelude::*, test_runner::RngSeed};
use symheap_kernels::abi::RAIL_FLAGS;

use super::*;

/// A checksum of the terms in a part, and the most additions that one of them went through.
type Cell = Option<(u32, u8)>;

struct Domain {
    schedule: Schedule,
    next: usize,
    buffer: Vec<Cell>,
    /// Puts that are still reading each place.
    readers: Vec<u8>,
    sent_parts: u32,
    serial_steps: u32,
}

fn term(domain: u32, part: u32) -> u32 {
    (domain + 1).wrapping_mul(0x9e37_79b9).rotate_left(7).wrapping_mul(2 * part + 1) ^ domain
}

fn run(algorithm: Algorithm, domains: u32) -> Vec<Domain> {
    let (parts, places) = (algorithm.parts(domains), algorithm.buffer_parts(domains) as usize);
    let start = |own| {
        let schedule = algorithm.schedule(domains, own);
        let mut buffer: Vec<Cell> =
            (0..parts).map(|at| Some((term(own, (at + schedule.rotation) % parts), 0))).collect();
        buffer.resize(places, None);
        Domain {
            schedule,
            next: 0,
            buffer,
            readers: vec![0; places],
            sent_parts: 0,
            serial_steps: 0,
        }
    };
    let mut all: Vec<Domain> = (0..domains).map(start).collect();
    let mut in_flight: HashMap<(u32, u32), (u32, RailStep, u32)> = HashMap::new();
    let mut used_flags = std::collections::HashSet::new();
    let mut runnable: Vec<u32> = (0..domains).collect();
    let span = |start: u32, parts: u32| start as usize..(start + parts) as usize;

    while let Some(own) = runnable.pop() {
        while let Some(&step) = all[own as usize].schedule.steps.get(all[own as usize].next) {
            assert!(step.flag < RAIL_FLAGS);
            if step.action == RailAction::Put as u32 {
                let sender = &mut all[own as usize];
                sender.readers[span(step.from, step.parts)].iter_mut().for_each(|n| *n += 1);
                sender.sent_parts += step.parts;
                assert!(used_flags.insert((step.domain, step.flag)), "two puts share a flag");
                in_flight.insert((step.domain, step.flag), (own, step, sender.serial_steps + 1));
                runnable.push(step.domain);
            } else if step.action == RailAction::Wait as u32 {
                let Some((sender, put, depth)) = in_flight.remove(&(own, step.flag)) else { break };
                assert_eq!(sender, step.domain);
                let data = all[sender as usize].buffer[span(put.from, put.parts)].to_vec();
                all[sender as usize].readers[span(put.from, put.parts)]
                    .iter_mut()
                    .for_each(|n| *n -= 1);
                let receiver = &mut all[own as usize];
                assert!(receiver.readers[span(put.to, put.parts)].iter().all(|&n| n == 0));
                receiver.buffer[span(put.to, put.parts)].copy_from_slice(&data);
                receiver.serial_steps = receiver.serial_steps.max(depth);
            } else {
                let Domain { buffer, readers, .. } = &mut all[own as usize];
                for (from, to) in span(step.from, step.parts).zip(span(step.to, step.parts)) {
                    assert_eq!(readers[to], 0, "a source was changed in flight");
                    let ((a, m), (b, n)) = (buffer[from].unwrap(), buffer[to].unwrap());
                    buffer[to] = Some((a.wrapping_add(b), m.max(n) + 1));
                }
            }
            all[own as usize].next += 1;
        }
    }
    assert!(in_flight.is_empty() && all.iter().all(|d| d.next == d.schedule.steps.len()));
    all
}

fn check(domains: u32) {
    // The others are the halves of the second.
    for algorithm in [Algorithm::Doubling, Algorithm::Circulant, Algorithm::DoubleTree] {
        let parts = algorithm.parts(domains);
        let total =
            |part| (0..domains).fold(0u32, |sum, domain| sum.wrapping_add(term(domain, part)));
        let totals: Vec<u32> = (0..parts).map(total).collect();
        let log = domains.next_power_of_two().ilog2();
        for Domain { schedule, buffer, sent_parts, serial_steps, .. } in run(algorithm, domains) {
            for at in 0..parts {
                let (sum, additions) = buffer[(schedule.result + at) as usize].unwrap();
                assert_eq!(sum, totals[((at + schedule.rotation) % parts) as usize]);
                assert!(u32::from(additions) <= algorithm.additions(domains));
            }
            match algorithm {
                Algorithm::Doubling => assert!(serial_steps <= log + 1),
                Algorithm::Circulant => {
                    assert_eq!((sent_parts, serial_steps), (2 * (domains - 1), 2 * log))
                }
                _ => assert!(sent_parts <= 2 * parts),
            }
        }
    }
}

#[test]
fn every_small_number_of_domains_and_the_largest() {
    (1..=70).chain([4096]).for_each(check);
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 6, rng_seed: RngSeed::Fixed(40), ..Default::default() })]

    #[test]
    fn any_number_of_domains(domains in 71..4096u32) {
        check(domains);
    }
}
