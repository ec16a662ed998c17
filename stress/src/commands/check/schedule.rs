//! The calls that `check` makes. They follow from the seed alone, so all ranks draw the same.

use std::time::Duration;

use rand::{
    Rng, SeedableRng,
    seq::{IndexedRandom, SliceRandom},
};
use rand_chacha::ChaCha8Rng;
use symheap::{DelayPoint, Dtype, Method, Pattern};

use super::epilogues::EpilogueCase;
use crate::oracle::{
    collective::{Collective, Kind},
    epilogue::ShardingArgs,
    trial::Data,
};

/// One call.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Case {
    pub collective: Collective,
    pub method: Method,
    pub dtype: Dtype,
    /// Of one slice.
    pub count: usize,
    pub data: Data,
    pub input: Place,
    /// None in place.
    pub output: Option<Place>,
    pub pdl: bool,
    pub completes_late: bool,
    pub fp32_acc: bool,
    pub epilogue: Option<EpilogueCase>,
    /// For an `all_to_all_v` whose counts are on the host.
    pub host_counts: Option<u64>,
    pub straggler: Option<(usize, DelayPoint, Duration)>,
}

impl Case {
    /// What the count is a multiple of.
    pub fn row(&self) -> usize {
        self.epilogue.map_or(1, |epilogue| epilogue.setting.hidden)
    }
}

/// Where an operand lies.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Place {
    pub symmetric: bool,
    /// Elements past a 16-byte boundary. In ordinary memory it differs from rank to rank.
    pub skew: usize,
}

/// What gets cases of its own.
pub type Subject = (Method, Collective, Dtype);

pub struct Schedule {
    pub seed: u64,
    pub ranks: usize,
    pub subjects: Vec<Subject>,
    /// Empty for plain sums with their default options.
    pub patterns: Vec<Pattern>,
    pub sharding: ShardingArgs,
    pub max_bytes: usize,
    /// Element counts are multiples of this.
    pub granule: Option<usize>,
    pub max_delay: Option<Duration>,
    pub constant_data: bool,
}

impl Schedule {
    /// `each` cases for every subject and pattern, shuffled together. Only queued ones have stragglers.
    pub fn draw(&self, round: u64, each: usize, queued: bool) -> Vec<Case> {
        let mut random = ChaCha8Rng::seed_from_u64(self.seed);
        random.set_stream(2 * round + u64::from(queued));
        let mut cases = Vec::new();
        for &subject in &self.subjects {
            let mut case = |pattern: Option<Pattern>| {
                let case = self.case(&mut random, subject, queued);
                pattern.map_or(case, |pattern| self.with_pattern(&mut random, case, pattern))
            };
            let patterns = self
                .patterns
                .iter()
                .copied()
                .map(Some)
                .chain(self.patterns.is_empty().then_some(None));
            cases.extend(
                patterns.flat_map(|pattern| std::iter::repeat_n(pattern, each)).map(&mut case),
            );
        }
        if round == 0
            && !queued
            && let Some(first) = cases.first_mut()
        {
            first.count =
                self.largest_count(first.collective, first.dtype) / first.row() * first.row();
        }
        cases.shuffle(&mut random);
        cases
    }

    pub fn largest_count(&self, collective: Collective, dtype: Dtype) -> usize {
        let granule = self.granule.unwrap_or(1);
        self.max_bytes / collective.kind.most_slices(self.ranks) / dtype.size() / granule * granule
    }

    fn case(
        &self,
        random: &mut ChaCha8Rng,
        (method, collective, dtype): Subject,
        queued: bool,
    ) -> Case {
        let count = self.count(random, self.largest_count(collective, dtype));
        let data =
            [Data::Random, Data::Random, Data::Integers, Data::Special][random.random_range(0..4)];
        let symmetric = random.random_bool(0.5);
        let place = |random: &mut ChaCha8Rng| Place {
            // Now and then one operand is symmetric and the other is not.
            symmetric: symmetric ^ random.random_bool(0.1),
            skew: if random.random_bool(0.15) { random.random_range(1..8) } else { 0 },
        };
        let (input, output) = (
            place(random),
            (random.random_bool(0.7) || !collective.kind.works_in_place()).then(|| place(random)),
        );
        // Drawn even when unused, so that stragglers leave the other draws as they are.
        let points = [DelayPoint::Launch, DelayPoint::Entry, DelayPoint::Middle];
        let (rank, point) = (random.random_range(0..self.ranks), points[random.random_range(0..3)]);
        let share: f64 = random.random();
        Case {
            collective,
            method,
            dtype,
            count,
            data: if self.constant_data { Data::Constant } else { data },
            input,
            output,
            pdl: random.random_bool(0.5),
            completes_late: false,
            fp32_acc: true,
            epilogue: None,
            host_counts: (collective.kind == Kind::AllToAllV && random.random())
                .then(|| random.random()),
            straggler: self
                .max_delay
                .filter(|_| queued)
                .map(|max| (rank, point, max.mul_f64(share))),
        }
    }

    fn with_pattern(&self, random: &mut ChaCha8Rng, mut case: Case, pattern: Pattern) -> Case {
        let most = self.largest_count(case.collective, case.dtype);
        (case.completes_late, case.fp32_acc) = (random.random(), random.random_bool(0.75));
        case.epilogue = EpilogueCase::draw(random, pattern, self.sharding, most);
        if case.epilogue.is_some() {
            let (most, w) = (most / case.row(), self.ranks);
            let edges = [0, 1, 2, w - 1, w + 1, 127, 129];
            let tokens = match random.random_bool(0.5) {
                true => *edges.choose(random).unwrap_or(&0),
                false => ((most + 1) as f64).powf(random.random()) as usize,
            };
            case.count = tokens.min(most) * case.row();
        }
        case
    }

    /// Every scale is as likely as any other, with extra weight on large counts and on the edges.
    fn count(&self, random: &mut ChaCha8Rng, largest: usize) -> usize {
        let granule = self.granule.unwrap_or(1);
        let (most, w) = (largest / granule, self.ranks);
        let granules = match random.random_range(0..8) {
            0 => *[0, 1, w - 1, w + 1, 8 * w - 1, 8 * w + 1, 1021].choose(random).unwrap_or(&0),
            1 | 2 => random.random_range(0..=most),
            _ => ((most + 1) as f64).powf(random.random()) as usize,
        };
        granules.clamp(self.granule.map_or(0, |_| 1), most) * granule
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn schedule(granule: Option<usize>) -> Schedule {
        Schedule {
            seed: 40,
            ranks: 6,
            subjects: [Method::OneShot, Method::TwoShot]
                .into_iter()
                .flat_map(|own| {
                    [Dtype::Bf16, Dtype::Fp32].map(|dtype| (own, Collective::SUM, dtype))
                })
                .collect(),
            patterns: Vec::new(),
            sharding: ShardingArgs::default(),
            max_bytes: 100_000,
            granule,
            max_delay: Some(Duration::from_millis(10)),
            constant_data: false,
        }
    }

    #[test]
    fn the_seed_fixes_the_cases() {
        let draw = |seed, round| Schedule { seed, ..schedule(None) }.draw(round, 10, true);
        assert_eq!(draw(1, 0), draw(1, 0));
        assert_ne!(draw(1, 0), draw(2, 0));
        assert_ne!(draw(1, 0), draw(1, 1));
    }

    #[test]
    fn counts_reach_from_zero_to_the_limit_and_are_often_small() {
        let cases = schedule(None).draw(0, 100, false);
        let bytes: Vec<_> = cases.iter().map(|case| case.count * case.dtype.size()).collect();
        assert_eq!((bytes.iter().min(), bytes.iter().max()), (Some(&0), Some(&100_000)));
        assert!(bytes.iter().filter(|&&bytes| bytes < 256).count() > cases.len() / 5);
    }

    #[test]
    fn aligned_counts_are_multiples_of_the_granule() {
        for case in schedule(Some(96)).draw(0, 100, true) {
            assert!(case.count > 0 && case.count.is_multiple_of(96), "{case:?}");
            assert!(case.count * case.dtype.size() <= 100_000, "{case:?}");
        }
    }
}
