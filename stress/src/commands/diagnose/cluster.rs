//! The shape of the job, and the rounds of probes that cover it.

use crate::support::report::Reach;

/// A test of one GPU, or of the path between two.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Probe([usize; 2]);

/// Probes that share no rank, and so run side by side.
pub type Round = Vec<Probe>;

impl Probe {
    pub fn between(one: usize, other: usize) -> Self {
        Self([one.min(other), one.max(other)])
    }

    /// The lower rank first. They are the same for a GPU alone.
    pub fn ends(self) -> [usize; 2] {
        self.0
    }

    /// One, or two.
    pub fn ranks(self) -> impl Iterator<Item = usize> + Clone {
        self.0.into_iter().take(1 + usize::from(self.0[0] != self.0[1]))
    }

    pub fn contains(self, rank: usize) -> bool {
        self.0.contains(&rank)
    }

    pub fn other(self, rank: usize) -> usize {
        self.0[0] + self.0[1] - rank
    }
}

#[derive(Debug)]
pub struct Cluster {
    /// By rank.
    pub domain_of: Vec<usize>,
    /// The ranks of each, ascending. All have as many.
    pub domains: Vec<Vec<usize>>,
}

impl Cluster {
    pub fn new(domain_of: Vec<usize>) -> Self {
        let mut domains = vec![Vec::new(); domain_of.iter().max().map_or(0, |last| last + 1)];
        domain_of.iter().enumerate().for_each(|(rank, &domain)| domains[domain].push(rank));
        Self { domain_of, domains }
    }

    pub fn ranks(&self) -> usize {
        self.domain_of.len()
    }

    pub fn domain_size(&self) -> usize {
        self.domains[0].len()
    }

    /// The ranks that have this place in their domains.
    pub fn rail(&self, place: usize) -> Vec<usize> {
        self.domains.iter().map(|domain| domain[place]).collect()
    }

    pub fn reach(&self, probe: Probe) -> Reach {
        match probe.ends() {
            [one, other] if one == other => Reach::Gpu,
            [one, other] if self.domain_of[one] == self.domain_of[other] => Reach::Link,
            _ => Reach::Network,
        }
    }

    /// Each GPU alone, then every pair of each domain, then every rail.
    pub fn survey(&self) -> Vec<Round> {
        let alone = (0..self.ranks()).map(|rank| Probe::between(rank, rank)).collect();
        let among = |groups: &[Vec<usize>], pairs: Vec<[usize; 2]>| -> Round {
            let of_group = |group: &Vec<usize>| {
                Vec::from_iter(pairs.iter().map(|&[a, b]| Probe::between(group[a], group[b])))
            };
            groups.iter().flat_map(of_group).collect()
        };
        let rails = Vec::from_iter((0..self.domain_size()).map(|place| self.rail(place)));
        let in_domains = tournament(self.domain_size()).map(|pairs| among(&self.domains, pairs));
        let on_rails = hypercube(self.domains.len()).map(|pairs| among(&rails, pairs));
        let rounds = [alone].into_iter().chain(in_domains).chain(on_rails);
        rounds.filter(|round| !round.is_empty()).collect()
    }
}

/// Rounds in which all of `players` meet each other once: the circle method.
fn tournament(players: usize) -> impl Iterator<Item = Vec<[usize; 2]>> {
    let circle = players.next_multiple_of(2) - 1;
    (0..circle).map(move |round| {
        let across =
            (1..=circle / 2).map(|k| [(round + k) % circle, (round + circle - k) % circle]);
        across.chain((circle < players).then_some([round, circle])).collect()
    })
}

/// Round k pairs those whose numbers differ in bit k, so near and far switches all carry some.
fn hypercube(players: usize) -> impl Iterator<Item = Vec<[usize; 2]>> {
    (0..players.next_power_of_two().ilog2()).map(move |bit| {
        let pairs = (0..players).map(|one| [one, one ^ 1 << bit]);
        pairs.filter(|&[one, other]| one < other && other < players).collect()
    })
}
