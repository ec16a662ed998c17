//! The search and the blame, on made-up clusters.

use std::{convert::Infallible, time::Instant};

use rand::{Rng, SeedableRng, seq::IndexedRandom};
use rand_chacha::ChaCha8Rng;

use super::{
    blame::blame,
    cluster::{Cluster, Probe, Round},
    merged,
    readings::{Reading, Standard, Times},
    search::search,
};
use crate::support::{
    report::Reach,
    suspect::{Charge, Part, Problem},
};

const HEALTHY: [Times; 3] = [
    Times { latency_us: 4.0, bulk_us: 40.0 },
    Times { latency_us: 2.5, bulk_us: 110.0 },
    Times { latency_us: 11.0, bulk_us: 680.0 },
];
const STANDARD: Standard =
    Standard { expected: HEALTHY, slack: 4.0, floor_us: 10.0, bulk_bytes: 32 << 20 };

#[derive(Clone, Copy, Debug, PartialEq)]
enum Symptom {
    LateBy(f64),
    HalfRate,
    Corrupt,
}

#[derive(Clone, Debug, PartialEq)]
struct Fault {
    kind: Part,
    ranks: Vec<usize>,
    /// The probes that it strikes.
    reach: Reach,
    symptom: Symptom,
}

impl Fault {
    fn strikes(&self, probe: Probe, reach: Reach) -> bool {
        let has = |rank| self.ranks.binary_search(&rank).is_ok();
        reach == self.reach
            && if self.kind == Part::Link { probe.ranks().all(has) } else { probe.ranks().any(has) }
    }
}

fn late(kind: Part, ranks: impl IntoIterator<Item = usize>, reach: Reach) -> Fault {
    Fault { kind, ranks: ranks.into_iter().collect(), reach, symptom: Symptom::LateBy(500.0) }
}

fn in_blocks(domains: usize, size: usize) -> Cluster {
    Cluster::new((0..domains * size).map(|rank| rank / size).collect())
}

/// The charges, and the number of rounds. Readings scatter by a tenth, and now and then one is
/// a hundred times too long.
fn diagnose(cluster: &Cluster, faults: &[Fault], seed: u64) -> (Vec<Charge>, usize) {
    let (mut random, mut rounds) = (ChaCha8Rng::seed_from_u64(seed), 0);
    let mut read = |&probe: &Probe| {
        let reach = cluster.reach(probe);
        let noise = if random.random_bool(0.002) { 100.0 } else { random.random_range(0.9..1.1) };
        let Times { mut latency_us, mut bulk_us } = HEALTHY[reach as usize];
        let mut wrong_words = 0;
        for fault in faults.iter().filter(|fault| fault.strikes(probe, reach)) {
            match fault.symptom {
                Symptom::LateBy(delay) => latency_us += delay,
                Symptom::HalfRate => bulk_us *= 2.2,
                Symptom::Corrupt => wrong_words += 1,
            }
        }
        Reading { latency_us: latency_us * noise, bulk_us: Some(bulk_us * noise), wrong_words }
    };
    let readings = search(cluster, STANDARD, |round: &Round| {
        let mut ranks = Vec::from_iter(round.iter().flat_map(|probe| probe.ranks()));
        ranks.sort_unstable();
        assert!(ranks.windows(2).all(|pair| pair[0] < pair[1]), "a rank is in two probes");
        rounds += 1;
        Ok::<_, Infallible>(round.iter().map(&mut read).collect())
    });
    (blame(&readings.unwrap(), &[]), rounds)
}

fn parts(charges: &[Charge]) -> Vec<(Part, &[usize])> {
    charges.iter().map(|charge| (charge.kind, &charge.ranks[..])).collect()
}

#[track_caller]
fn assert_found(cluster: &Cluster, faults: &[Fault], seed: u64) {
    let expected = Vec::from_iter(faults.iter().map(|fault| (fault.kind, &fault.ranks[..])));
    let shape = (cluster.domains.len(), cluster.domain_size());
    assert_eq!(parts(&diagnose(cluster, faults, seed).0), expected, "seed {seed}, {shape:?}");
}

fn any_fault(cluster: &Cluster, domain: &[usize], random: &mut ChaCha8Rng) -> Fault {
    let mut pair = Vec::from_iter(domain.choose_multiple(random, 2).copied());
    let one = [pair[0]];
    pair.sort_unstable();
    let (domains, size) = (cluster.domains.len(), domain.len());
    let possible = [
        (true, late(Part::Gpu, one, Reach::Gpu)),
        (size > 2, late(Part::Gpu, one, Reach::Link)),
        (size > 1, late(Part::Link, pair, Reach::Link)),
        (size > 2, late(Part::Host, domain.to_vec(), Reach::Link)),
        (domains > 1 && domains * size > 2, late(Part::Nic, one, Reach::Network)),
        (domains > 2 && size > 1, late(Part::Host, domain.to_vec(), Reach::Network)),
    ];
    let possible = Vec::from_iter(possible.into_iter().filter_map(|(is, own)| is.then_some(own)));
    possible.choose(random).unwrap().clone()
}

#[test]
fn any_one_fault_is_named_and_nothing_else() {
    for seed in 0..400 {
        let random = &mut ChaCha8Rng::seed_from_u64(seed);
        let (domains, size) = (random.random_range(1..=9), random.random_range(1..=8));
        // Launchers may deal ranks to the hosts in turn.
        let dealt = Cluster::new((0..domains * size).map(|rank| rank % domains).collect());
        let cluster = if seed % 2 == 0 { in_blocks(domains, size) } else { dealt };
        let fault = any_fault(&cluster, cluster.domains.choose(random).unwrap(), random);
        // Half the rate is within the cost model's slack, so it shows only beside healthy parts.
        let symptoms = [fault.symptom, Symptom::Corrupt, Symptom::HalfRate];
        let symptom = *symptoms[..if domains > 3 { 3 } else { 2 }].choose(random).unwrap();
        assert_found(&cluster, &[Fault { symptom, ..fault }], seed);
        assert_found(&cluster, &[], seed);
    }
}

#[test]
fn of_two_faults_both_are_named_and_the_worse_comes_first() {
    for seed in 0..400 {
        let random = &mut ChaCha8Rng::seed_from_u64(seed);
        let cluster = in_blocks(random.random_range(4..=9), random.random_range(1..=8));
        let domains = Vec::from_iter(cluster.domains.choose_multiple(random, 2));
        let [worse, other] = [0, 1].map(|at| any_fault(&cluster, domains[at], random));
        assert_found(&cluster, &[Fault { symptom: Symptom::LateBy(1e5), ..worse }, other], seed);
    }
}

#[test]
fn what_many_parts_share_is_named_in_their_place() {
    let cluster = in_blocks(4, 4);
    assert_found(&cluster, &[late(Part::Rail, [1, 5, 9, 13], Reach::Network)], 0);
    assert_found(&cluster, &[late(Part::Link, [2, 6], Reach::Network)], 0);
    // Only the cost model can see these.
    assert_found(&cluster, &[late(Part::Network, 0..16, Reach::Network)], 0);
    assert_found(&cluster, &[late(Part::Cluster, 0..16, Reach::Link)], 0);
    assert_found(&cluster, &[late(Part::Cluster, 0..16, Reach::Gpu)], 0);
}

#[test]
fn two_hosts_tell_their_nics_apart_but_not_each_other() {
    let cluster = in_blocks(2, 4);
    let nic = |rank, delay| Fault {
        symptom: Symptom::LateBy(delay),
        ..late(Part::Nic, [rank], Reach::Network)
    };
    assert_found(&cluster, &[nic(5, 900.0), nic(1, 300.0)], 0);
    let (charges, _) = diagnose(&cluster, &[late(Part::Host, 4..8, Reach::Network)], 0);
    assert!(matches!(parts(&charges)[..], [(Part::Network, _)]), "{charges:?}");
    assert!(charges[0].summary.ends_with("a third tells which."));
}

#[test]
fn a_slow_gpu_explains_its_slow_copies_but_not_a_late_signal() {
    let cluster = in_blocks(1, 4);
    let gpu = Fault { symptom: Symptom::LateBy(9000.0), ..late(Part::Gpu, [1], Reach::Gpu) };
    let copies = Fault { symptom: Symptom::HalfRate, ..late(Part::Gpu, [1], Reach::Link) };
    let (charges, _) = diagnose(&cluster, &[gpu, copies, late(Part::Link, [1, 3], Reach::Link)], 0);
    assert_eq!(parts(&charges), [(Part::Gpu, &[1][..]), (Part::Link, &[1, 3])]);
}

#[test]
fn the_survey_has_every_pair_of_a_domain_and_grows_with_the_logarithm_of_the_domains() {
    for (domains, size, rounds) in [(1, 1, 1), (1, 72, 72), (3, 5, 8), (512, 8, 17)] {
        let cluster = in_blocks(domains, size);
        let survey = cluster.survey();
        let mut links = survey.concat();
        links.retain(|&probe| cluster.reach(probe) == Reach::Link);
        links.sort_unstable();
        links.dedup();
        assert_eq!((survey.len(), links.len()), (rounds, domains * size * (size - 1) / 2));
    }
}

#[test]
fn all_that_is_found_on_one_gpu_makes_one_suspect() {
    let charge = |rank, problem, text: &str| Charge::against_gpu(rank, problem, text.into());
    let found = [(1, Problem::Slow, "A."), (0, Problem::Slow, "B."), (1, Problem::Errors, "C.")];
    assert_eq!(
        merged(found.map(|(rank, problem, text)| charge(rank, problem, text)).into()),
        [charge(1, Problem::Errors, "C. A."), charge(0, Problem::Slow, "B.")]
    );
}

/// Also the benchmark of the analysis: `--nocapture` shows its time.
#[test]
fn four_thousand_ranks_take_few_rounds() {
    let cluster = in_blocks(512, 8);
    let by = |delay, fault| Fault { symptom: Symptom::LateBy(delay), ..fault };
    let several = [
        by(8000.0, late(Part::Host, 800..808, Reach::Network)),
        by(4000.0, late(Part::Nic, [4001], Reach::Network)),
        by(2000.0, late(Part::Link, [17, 22], Reach::Link)),
        by(1000.0, late(Part::Gpu, [2048], Reach::Gpu)),
    ];
    let rail = [late(Part::Rail, cluster.rail(3), Reach::Network)];
    let everywhere = [late(Part::Network, 0..4096, Reach::Network)];
    for faults in [&[][..], &several, &rail, &everywhere] {
        let start = Instant::now();
        let (charges, rounds) = diagnose(&cluster, faults, 0);
        let kinds = Vec::from_iter(faults.iter().map(|fault| fault.kind));
        println!("4096 ranks with {kinds:?}: {rounds} rounds, {:.2?}", start.elapsed());
        let expected = Vec::from_iter(faults.iter().map(|fault| (fault.kind, &fault.ranks[..])));
        assert_eq!(parts(&charges), expected);
        assert!(rounds <= 30, "{rounds} rounds");
    }
}
