//! Every collective under the hostile simulator, and proof that it catches planted bugs.
//! SYMHEAP_SCHEDULES sets the number of schedules for each scenario.

mod planted;
mod scenario;

use scenario::{Kind, Scenario};
use symheap::{BarrierMode, Method};

fn all_pass(scenarios: impl Iterator<Item = Scenario>) {
    let schedules = std::env::var("SYMHEAP_SCHEDULES").map_or(4, |count| count.parse().unwrap());
    let failures: Vec<String> = scenarios
        .filter_map(|scenario| {
            Some(format!("{scenario:?}\n  {}", scenario.first_failure(0..schedules)?))
        })
        .collect();
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}

fn on_both_memories(kinds: impl Iterator<Item = Kind>) -> impl Iterator<Item = Scenario> {
    kinds.flat_map(|kind| [true, false].map(|symmetric| Scenario::of(kind, symmetric)))
}

#[test]
fn every_method_passes() {
    all_pass(on_both_memories(Method::all().map(Kind::Sum)));
}

#[test]
fn hardware_multicast_passes() {
    let methods = Method::all().filter(|method| method.uses_multicast());
    all_pass(on_both_memories(methods.map(Kind::Sum)).map(|own| Scenario { switch: true, ..own }));
}

#[test]
fn the_express_form_and_the_general_one_work_together() {
    let kinds =
        [Method::OneShotLl, Method::TwoShotLl].map(|own| [Kind::Sum(own), Kind::Fused(own)]);
    let scenarios = kinds.into_iter().flatten().map(|kind| Scenario::of(kind, false));
    all_pass(scenarios.map(|own| Scenario { skewed_ranks: 1, block_threads: 64, ..own }));
}

#[test]
fn tiles_that_are_drawn_by_ticket_pass() {
    all_pass(
        [Scenario { scale: 12, ..Scenario::of(Kind::Sum(Method::TwoShot), true) }].into_iter(),
    );
}

#[test]
fn messages_of_several_rounds_pass() {
    let scales = [
        (Method::OneShotLl, 14),
        (Method::TwoShotLl, 20),
        (Method::TwoShot, 40),
        (Method::DoubleTree, 30),
    ];
    all_pass(
        scales
            .into_iter()
            .map(|(method, scale)| Scenario { scale, ..Scenario::of(Kind::Sum(method), false) }),
    );
}

#[test]
fn every_method_passes_across_domains() {
    let scenarios = Method::all()
        .zip([true, false].into_iter().cycle())
        .map(|(method, own)| Scenario::of(Kind::Sum(method), own));
    all_pass(
        scenarios.map(|own| own.across(2, 2)).chain([Scenario::of(
            Kind::Sum(Method::TwoShot),
            true,
        )
        .across(3, 1)]),
    );
}

#[test]
fn epilogues_pass() {
    let methods = [
        Method::OneShot,
        Method::OneShotLl,
        Method::TwoShot,
        Method::TwoShotLl,
        Method::DoubleTree,
    ];
    // Five rows, so that blocks share some.
    let scenarios =
        methods.map(|method| Scenario { scale: 5, ..Scenario::of(Kind::Fused(method), true) });
    let in_one_pass = Scenario { block_threads: 64, scale: 6, ..scenarios[2] };
    all_pass(scenarios.into_iter().chain([in_one_pass]));
}

#[test]
fn the_other_collectives_pass() {
    let sessions = [true, false].map(|copies| Kind::Session { copies });
    let others =
        sessions.into_iter().chain([BarrierMode::Hybrid, BarrierMode::Flat].map(Kind::Barrier));
    let scenarios = on_both_memories([Kind::Gather, Kind::Scatter].into_iter())
        .chain(others.map(|kind| Scenario::of(kind, true)));
    all_pass(scenarios.flat_map(|own| [own, own.across(3, 2)]));
}

#[test]
fn a_grid_that_is_not_all_resident_deadlocks_and_its_seed_repeats_that() {
    let cramped =
        Scenario { resident_blocks: 1, scale: 8, ..Scenario::of(Kind::Sum(Method::TwoShot), true) };
    let failure = cramped.first_failure(0..20).unwrap();
    let (seed, finding) = failure.strip_prefix("seed ").unwrap().split_once(": ").unwrap();
    assert!(finding.starts_with("deadlock"), "{failure}");
    let seed: u64 = seed.parse().unwrap();
    assert_eq!(cramped.first_failure(seed..seed + 1), Some(failure));
}
