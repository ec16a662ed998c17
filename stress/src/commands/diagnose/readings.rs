//! What the probes have measured, and how each stands against its limit.

use std::collections::BTreeMap;

use super::cluster::{Cluster, Probe};
use crate::support::{report::Reach, suspect::Problem};

/// A probe is slow only if it has been so this often, and never been fast.
const CONFIRMATIONS: usize = 4;
/// A probe may take this many times as long as is usual in the job. Some paths cross more switches
/// than others, which costs latency. A link at half its rate must not pass.
const LATENCY_RATIO: f64 = 2.0;
const BULK_RATIO: f64 = 1.5;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Reading {
    /// Of an empty kernel, or of a signal in one direction.
    pub latency_us: f64,
    /// The time to move the bulk data; none where that would say nothing.
    pub bulk_us: Option<f64>,
    pub wrong_words: u64,
}

/// A time for each of the two things that a probe measures.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Times {
    pub latency_us: f64,
    pub bulk_us: f64,
}

/// What is expected of a healthy part, whatever the others do.
#[derive(Clone, Copy, Debug)]
pub struct Standard {
    /// The cost model's times, by [`Reach`].
    pub expected: [Times; 3],
    /// A part may take this many times as long.
    pub slack: f64,
    /// A difference below this is never held against a part.
    pub floor_us: f64,
    pub bulk_bytes: usize,
}

/// One probe, over all its readings.
#[derive(Clone, Copy, Debug)]
pub struct Record {
    /// The shortest times, and all wrong words.
    pub best: Reading,
    pub readings: usize,
}

pub struct Readings<'a> {
    pub cluster: &'a Cluster,
    pub standard: Standard,
    pub records: BTreeMap<Probe, Record>,
    /// Each rank's probes, by [`Reach`].
    by_rank: Vec<[Vec<Probe>; 3]>,
    usual: [Times; 3],
}

impl<'a> Readings<'a> {
    pub fn new(cluster: &'a Cluster, standard: Standard) -> Self {
        let by_rank = vec![Default::default(); cluster.ranks()];
        Self { cluster, standard, records: BTreeMap::new(), by_rank, usual: Default::default() }
    }

    pub fn add(&mut self, probe: Probe, new: Reading) {
        let Some(Record { best, readings }) = self.records.get_mut(&probe) else {
            let reach = self.cluster.reach(probe) as usize;
            probe.ranks().for_each(|rank| self.by_rank[rank][reach].push(probe));
            self.records.insert(probe, Record { best: new, readings: 1 });
            return;
        };
        *readings += 1;
        *best = Reading {
            latency_us: best.latency_us.min(new.latency_us),
            bulk_us: best.bulk_us.zip(new.bulk_us).map(|(old, new)| old.min(new)),
            wrong_words: best.wrong_words + new.wrong_words,
        };
    }

    /// Takes the lower quartile of the readings so far for what is usual. The median would not do:
    /// one bad host of three spoils two thirds of the probes.
    pub fn settle_what_is_usual(&mut self) {
        self.usual = Reach::ALL.map(|reach| {
            let quartile = |time: fn(&Reading) -> f64| {
                let times = self.of_reach(reach).map(|probe| time(&self.records[&probe].best));
                let mut times = Vec::from_iter(times);
                times.sort_by(f64::total_cmp);
                times.get(times.len() / 4).copied().unwrap_or(0.0)
            };
            Times {
                latency_us: quartile(|own| own.latency_us),
                bulk_us: quartile(|own| own.bulk_us.unwrap_or(0.0)),
            }
        });
    }

    pub fn usual(&self, reach: Reach) -> Times {
        self.usual[reach as usize]
    }

    pub fn expected(&self, reach: Reach) -> Times {
        self.standard.expected[reach as usize]
    }

    /// The stricter of what the other parts allow and what the cost model does.
    pub fn limit(&self, reach: Reach) -> Times {
        let (usual, expected) = (self.usual(reach), self.expected(reach));
        let Standard { slack, floor_us, .. } = self.standard;
        let limit = |by_others: f64, expected: f64| by_others.min(slack * expected) + floor_us;
        Times {
            latency_us: limit(LATENCY_RATIO * usual.latency_us, expected.latency_us),
            bulk_us: limit(BULK_RATIO * usual.bulk_us, expected.bulk_us),
        }
    }

    pub fn of_reach(&self, reach: Reach) -> impl Iterator<Item = Probe> {
        self.records.keys().copied().filter(move |&probe| self.cluster.reach(probe) == reach)
    }

    pub fn of_rank(&self, rank: usize, reach: Reach) -> &[Probe] {
        &self.by_rank[rank][reach as usize]
    }

    /// Its best latency and bulk time, each as a multiple of its limit.
    pub fn excess(&self, probe: Probe) -> [f64; 2] {
        let (best, limit) = (self.records[&probe].best, self.limit(self.cluster.reach(probe)));
        [best.latency_us / limit.latency_us, best.bulk_us.unwrap_or(0.0) / limit.bulk_us]
    }

    /// Whether its readings so far show `problem`, however few they are.
    pub fn shows(&self, probe: Probe, problem: Problem) -> bool {
        match problem {
            Problem::Slow => self.excess(probe).iter().any(|&excess| excess > 1.0),
            _ => self.records[&probe].best.wrong_words > 0,
        }
    }

    pub fn is_sound(&self, probe: Probe) -> bool {
        !self.shows(probe, Problem::Slow) && !self.shows(probe, Problem::Corrupt)
    }

    /// Whether `problem` is established. Wrong data needs no second look. Slowness is confirmed by
    /// the probe's own readings, or by those of a rank that is slow with every partner.
    pub fn proves(&self, probe: Probe, problem: Problem) -> bool {
        let is_confirmed = |probes: &[Probe]| {
            probes.iter().all(|&own| self.shows(own, Problem::Slow))
                && probes.iter().map(|own| self.records[own].readings).sum::<usize>()
                    >= CONFIRMATIONS
        };
        let reach = self.cluster.reach(probe);
        self.shows(probe, problem)
            && (problem != Problem::Slow
                || is_confirmed(&[probe])
                || probe.ranks().any(|rank| is_confirmed(self.of_rank(rank, reach))))
    }
}
