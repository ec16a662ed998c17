//! Seeded series of jobs, whose verdicts are known beforehand.
//!
//! Each test runs the first few of its series. `SYMHEAP_CAMPAIGN=0..200` runs those numbers instead,
//! and `SYMHEAP_CAMPAIGN=57..58` repeats one.

mod healthy;
mod single;
mod wider;

use std::{
    env,
    ops::Range,
    panic::catch_unwind,
    sync::{Mutex, PoisonError},
    thread,
};

use rand::{Rng, SeedableRng, seq::IndexedRandom};
use rand_chacha::ChaCha8Rng;
use symheap::Method;

const TIMEOUT_SECONDS: f64 = 2.0;
/// The numbers of ranks in a job, and in each of its domains.
const SHAPES: [(usize, usize); 9] =
    [(2, 2), (3, 3), (3, 1), (4, 2), (5, 5), (6, 2), (8, 8), (16, 16), (16, 8)];

/// Runs `job` for each number, `lanes` at a time since they mostly wait, and goes on after a miss.
pub fn run_series(quick: Range<u64>, lanes: usize, job: fn(u64, &mut ChaCha8Rng)) {
    let numbers = env::var("SYMHEAP_CAMPAIGN").map_or(quick, |range| {
        let (first, end) = range.split_once("..").expect("a range such as 0..200");
        first.parse().unwrap()..end.parse().unwrap()
    });
    assert!(!numbers.is_empty());
    let queue = Mutex::new(numbers);
    let next = || queue.lock().unwrap_or_else(PoisonError::into_inner).next();
    let is_missed = |&n: &u64| catch_unwind(|| job(n, &mut ChaCha8Rng::seed_from_u64(n))).is_err();
    let misses: Vec<u64> = thread::scope(|scope| {
        let lane = |_| scope.spawn(|| Vec::from_iter(std::iter::from_fn(next).filter(is_missed)));
        let lanes = Vec::from_iter((0..lanes).map(lane));
        lanes.into_iter().flat_map(|lane| lane.join().unwrap()).collect()
    });
    assert_eq!(misses, [0; 0], "these numbers of the series went wrong");
}

fn any_method(random: &mut ChaCha8Rng) -> Method {
    *Vec::from_iter(Method::all()).choose(random).unwrap()
}

/// Rank 0 leads and reports, so it is the hardest to lose.
fn any_victim(random: &mut ChaCha8Rng, ranks: usize) -> usize {
    if random.random_bool(0.3) { 0 } else { random.random_range(0..ranks) }
}

fn maybe_graph(random: &mut ChaCha8Rng) -> &'static str {
    ["", "--graph"][random.random_range(0..2)]
}
