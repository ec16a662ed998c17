//! From bad probes to the fewest parts that explain them.
//!
//! A part is blamed only if every probe that goes through it is bad, so one good reading clears it.
//! Large parts are tried first, and each takes the probes that it explains. What is left over is a
//! link of its own.

use std::collections::BTreeSet;

use super::{cluster::Probe, evidence, readings::Readings};
use crate::support::{
    report::Reach,
    suspect::{Charge, Part, Problem},
};

/// Two parts that fail alike may be chance. This many have a cause in common.
const MANY: usize = 3;

/// Worst first. `charged` are the GPUs that are known to be at fault from other evidence.
pub fn blame(readings: &Readings, charged: &[Charge]) -> Vec<Charge> {
    let mut charges = Vec::new();
    for problem in [Problem::Corrupt, Problem::Slow] {
        let bad = readings.records.keys().copied().filter(|&own| readings.proves(own, problem));
        let (unexplained, excused) = (bad.collect(), BTreeSet::new());
        let mut case = Case { readings, problem, unexplained, excused, found: Vec::new() };
        for known in charged.iter().filter(|known| known.problem == problem) {
            case.excuse_probes_of_gpu(known.ranks[0]);
        }
        case.blame_gpus();
        case.blame_links();
        case.blame_network();
        case.found.sort_by(|(one, _), (other, _)| other.total_cmp(one));
        charges.extend(case.found.into_iter().map(|(_, charge)| charge));
    }
    charges
}

struct Case<'a> {
    readings: &'a Readings<'a>,
    problem: Problem,
    unexplained: BTreeSet<Probe>,
    /// Those that a bad GPU has spoilt, and that say nothing of any other part.
    excused: BTreeSet<Probe>,
    /// Each with its weight.
    found: Vec<(f64, Charge)>,
}

impl Case<'_> {
    fn blame_gpus(&mut self) {
        let cluster = self.readings.cluster;
        let alone = |&rank: &usize| self.unexplained.contains(&Probe::between(rank, rank));
        let bad = Vec::from_iter((0..cluster.ranks()).filter(alone));
        if cluster.ranks() >= MANY {
            let kind = if cluster.domains.len() > 1 { Part::Cluster } else { Part::Host };
            self.try_part(kind, &self.everyone(), Reach::Gpu);
        }
        for rank in bad {
            self.try_part(Part::Gpu, &[rank], Reach::Gpu);
            self.excuse_probes_of_gpu(rank);
        }
    }

    /// A GPU that corrupts data may spoil any probe. A slow one holds up its own copies, but no
    /// signal: those are timed inside a kernel.
    fn excuse_probes_of_gpu(&mut self, rank: usize) {
        let (readings, is_slow) = (self.readings, self.problem == Problem::Slow);
        for reach in [Reach::Link, Reach::Network] {
            for &probe in readings.of_rank(rank, reach) {
                let [latency, _] = readings.excess(probe);
                if !is_slow || (reach == Reach::Link && latency <= 1.0) {
                    self.unexplained.remove(&probe);
                    self.excused.insert(probe);
                }
            }
        }
    }

    fn blame_links(&mut self) {
        let cluster = self.readings.cluster;
        if cluster.domains.len() > 1 && self.readings.of_reach(Reach::Link).count() >= MANY {
            self.try_part(Part::Cluster, &self.everyone(), Reach::Link);
        }
        // With two ranks, the domain, either GPU's ports and the link are all one thing.
        if cluster.domain_size() >= MANY {
            cluster.domains.iter().for_each(|own| self.try_part(Part::Host, own, Reach::Link));
            (0..cluster.ranks()).for_each(|rank| self.try_part(Part::Gpu, &[rank], Reach::Link));
        }
        self.blame_the_rest(Reach::Link);
    }

    fn blame_network(&mut self) {
        let cluster = self.readings.cluster;
        self.try_part(Part::Network, &self.everyone(), Reach::Network);
        // With one rank, the NIC is the smaller part that explains as much.
        if cluster.domain_size() > 1 {
            cluster.domains.iter().for_each(|own| self.try_part(Part::Host, own, Reach::Network));
        }
        if cluster.domains.len() >= MANY {
            for place in 0..cluster.domain_size() {
                self.try_part(Part::Rail, &cluster.rail(place), Reach::Network);
            }
        }
        (0..cluster.ranks()).for_each(|rank| self.try_part(Part::Nic, &[rank], Reach::Network));
        self.blame_the_rest(Reach::Network);
    }

    /// Blames the part of `ranks` if all their probes of that `reach` are bad, and one still needs
    /// an explanation.
    fn try_part(&mut self, kind: Part, ranks: &[usize], reach: Reach) {
        let readings = self.readings;
        let probes = || ranks.iter().flat_map(|&rank| readings.of_rank(rank, reach)).copied();
        if probes().any(|probe| self.unexplained.contains(&probe))
            && probes()
                .all(|probe| readings.shows(probe, self.problem) && !self.excused.contains(&probe))
        {
            self.charge(kind, ranks.into(), &Vec::from_iter(BTreeSet::from_iter(probes())));
        }
    }

    fn blame_the_rest(&mut self, reach: Reach) {
        let rest = self.readings.of_reach(reach).filter(|probe| self.unexplained.contains(probe));
        for probe in Vec::from_iter(rest) {
            self.charge(Part::Link, probe.ends().into(), &[probe]);
        }
    }

    fn charge(&mut self, kind: Part, mut ranks: Vec<usize>, probes: &[Probe]) {
        ranks.sort_unstable();
        probes.iter().for_each(|probe| _ = self.unexplained.remove(probe));
        self.found.push(evidence::charge(self.readings, (kind, self.problem), ranks, probes));
    }

    fn everyone(&self) -> Vec<usize> {
        (0..self.readings.cluster.ranks()).collect()
    }
}
