//! Stragglers, found without comparing clocks.
//!
//! Each rank times its own waits. Time on the wire costs all ranks about the same, but a late rank
//! makes the others wait and hardly waits itself. So its lateness is how much less it waited.
//!
//! Totals cannot tell persistence from chance, or from one long pause. So each rank is compared with
//! the median rank slot by slot, where a slot is one call of a short run, or one in 64 of a long one.

use std::{cmp::Reverse, time::Duration};

use crate::types::Backend;

/// A rank must account for this part of the others' waiting.
const LEAST_SHARE: f64 = 0.3;
/// Shorter waits are not timed, so less than this a call is noise.
const LEAST_LATENESS: Duration = Duration::from_micros(100);
/// Simulated ranks share the host's cores, and the one beside a busy process is late in every call.
const LEAST_SIMULATED_LATENESS: Duration = Duration::from_millis(1);
/// Lateness must be spread like equal delays in more slots than this. Delays that strike all ranks
/// alike come to about one slot, and to this many at three standard deviations.
const MOST_SLOTS_BY_CHANCE: f64 = 9.0;
/// A rank must be this many times more late than early.
const LEAST_IMBALANCE: f64 = 7.0;
/// A rank's longest slots may hold pauses, which must neither make a straggler nor hide one.
const PAUSES: usize = 2;

/// How long each member of a communicator has waited for each other, from
/// [`Communicator::waits`](crate::Communicator::waits).
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct WaitMatrix {
    /// `waited[r][p]` is the time for which rank r waited for rank p.
    pub waited: Vec<Vec<Duration>>,
    /// The calls over which it accrued.
    pub calls: u64,
    /// Each rank's waiting again, with the calls dealt out to a fixed number of slots.
    pub(crate) slots_ns: Vec<Vec<u64>>,
    pub(crate) backend: Backend,
}

/// A rank that is persistently late.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Straggler {
    /// Its number in the group.
    pub rank: usize,
    /// By how much, on average over all calls.
    pub lateness: Duration,
}

impl WaitMatrix {
    /// The ranks that are persistently late, worst first.
    pub fn stragglers(&self) -> Vec<Straggler> {
        let slots = self.slots_without_pauses();
        let total = |slots: &[f64]| slots.iter().sum::<f64>();
        let mut by_total: Vec<&Vec<f64>> = slots.iter().collect();
        by_total.sort_by(|a, b| total(a).total_cmp(&total(b)));
        let Some(&usual) = by_total.get(by_total.len() / 2) else { return Vec::new() };

        let least = match self.backend {
            Backend::Cuda => LEAST_LATENESS,
            Backend::Sim => LEAST_SIMULATED_LATENESS,
        };
        let late = slots.iter().enumerate().filter_map(|(rank, own)| {
            let lags: Vec<f64> = usual.iter().zip(own).map(|(usual, own)| usual - own).collect();
            let lateness = Duration::try_from_secs_f64(total(&lags) / self.calls as f64).ok()?;
            let matters = lateness >= least && total(&lags) >= LEAST_SHARE * total(usual);
            (matters && is_persistent(&lags)).then_some(Straggler { rank, lateness })
        });
        let mut late: Vec<Straggler> = late.collect();
        late.sort_by_key(|straggler| Reverse(straggler.lateness));
        if self.are_waited_for(&late) { late } else { Vec::new() }
    }

    /// The two ends of a slow link wait for each other. The rest then wait less, but are not late.
    fn are_waited_for(&self, late: &[Straggler]) -> bool {
        let for_late = |row: &Vec<Duration>| late.iter().map(|own| row[own.rank]).sum::<Duration>();
        let longest = self.waited.iter().map(for_late).max().unwrap_or_default();
        late.last().is_some_and(|least_late| {
            longest >= least_late.lateness.mul_f64(LEAST_SHARE * self.calls as f64)
        })
    }

    /// In seconds. All ranks get the same limit, or the one that waited least would lose the most.
    fn slots_without_pauses(&self) -> Vec<Vec<f64>> {
        let longest_usual = |slots: &Vec<u64>| {
            *slots.clone().select_nth_unstable_by_key(PAUSES, |&time| Reverse(time)).1
        };
        let limit = self.slots_ns.iter().map(longest_usual).max().unwrap_or(0);
        let seconds = |&time: &u64| Duration::from_nanos(time.min(limit)).as_secs_f64();
        self.slots_ns.iter().map(|slots| slots.iter().map(seconds).collect()).collect()
    }
}

/// `lags` holds how late a rank was in each slot, which is negative where it was early.
fn is_persistent(lags: &[f64]) -> bool {
    let sum = |term: fn(f64) -> f64| lags.iter().copied().map(term).sum::<f64>();
    let (late, early) = (sum(|lag| lag.max(0.0)), sum(|lag| (-lag).max(0.0)));
    // Equal delays in n slots give n.
    let slots = (late - early).powi(2) / sum(|lag| lag * lag);
    slots > MOST_SLOTS_BY_CHANCE && late >= LEAST_IMBALANCE * early
}

#[cfg(test)]
mod tests {
    use proptest::{
        prelude::RngExt,
        test_runner::{RngAlgorithm, TestRng},
    };
    use symheap_kernels::abi::RECORDED_CALLS;

    use super::*;

    /// Each straggler and its lateness, where `delay_us(call, rank)` says when a rank arrives.
    fn stragglers(
        (ranks, calls): (usize, usize),
        mut delay_us: impl FnMut(usize, usize) -> u64,
    ) -> Vec<(usize, u64)> {
        let mut slots_ns = vec![vec![0; RECORDED_CALLS]; ranks];
        let mut waited = vec![vec![Duration::ZERO; ranks]; ranks];
        for call in 0..calls {
            let arrivals: Vec<u64> = (0..ranks).map(|rank| 1000 * delay_us(call, rank)).collect();
            let last = (0..ranks).max_by_key(|&rank| arrivals[rank]).unwrap();
            for (rank, own) in arrivals.iter().enumerate() {
                slots_ns[rank][call % RECORDED_CALLS] += arrivals[last] - own;
                waited[rank][last] += Duration::from_nanos(arrivals[last] - own);
            }
        }
        let waits = WaitMatrix { waited, calls: calls as u64, slots_ns, backend: Backend::Cuda };
        let micros = |time: Duration| (time.as_secs_f64() * 1e6).round() as u64;
        waits.stragglers().iter().map(|late| (late.rank, micros(late.lateness))).collect()
    }

    /// The number of stragglers, where each rank waits for one other, this long in every call.
    fn among_steady(backend: Backend, waits_us: &[(usize, u64)]) -> usize {
        let row = |&(awaited, time): &(usize, u64)| {
            let mut row = vec![Duration::ZERO; waits_us.len()];
            row[awaited] = Duration::from_micros(64 * time);
            row
        };
        let slots_ns = waits_us.iter().map(|own| vec![1000 * own.1; RECORDED_CALLS]).collect();
        let waited = waits_us.iter().map(row).collect();
        WaitMatrix { waited, calls: 64, slots_ns, backend }.stragglers().len()
    }

    #[test]
    fn a_simulated_rank_must_be_later_than_a_real_one() {
        let count = |backend, late_us| among_steady(backend, &[(1, 0), (0, late_us), (0, late_us)]);
        assert_eq!([300, 1500].map(|us| count(Backend::Cuda, us)), [1, 1]);
        assert_eq!([300, 1500].map(|us| count(Backend::Sim, us)), [0, 1]);
    }

    #[test]
    fn the_late_rank_is_the_one_that_waits_least() {
        let by_rank = |_, rank: usize| [0, 5000, 0, 9000, 0][rank];
        assert_eq!(stragglers((5, 128), by_rank), [(3, 9000), (1, 5000)]);
        let in_most_calls = |call, rank| if rank == 0 && call % 4 > 0 { 2000 } else { 0 };
        assert_eq!(stragglers((2, 20), in_most_calls), [(0, 1500)]);
    }

    #[test]
    fn a_slow_link_noise_or_a_short_run_makes_no_straggler() {
        assert_eq!(among_steady(Backend::Cuda, &[(1, 90_000), (2, 80_000), (0, 95_000)]), 0);
        assert_eq!(among_steady(Backend::Cuda, &[(1, 9000), (0, 9000), (0, 0), (0, 0)]), 0);
        assert_eq!(stragglers((3, 100), |_, rank| [0, 50, 0][rank]), []);
        assert_eq!(stragglers((2, 8), |_, rank| [2000, 0][rank]), []);
        assert_eq!(stragglers((2, 0), |_, _| 0), []);
    }

    #[test]
    fn a_pause_neither_makes_a_straggler_nor_hides_one() {
        let pause = |call, rank| if (call, rank) == (7, 0) { 36_000_000 } else { 0 };
        assert_eq!(stragglers((2, 1000), pause), []);
        let found = stragglers((2, 50), |call, rank| pause(call, rank) + 2000 * rank as u64);
        assert!(matches!(found[..], [(1, _)]), "{found:?}");
    }

    #[test]
    fn delays_of_random_ranks_hardly_ever_make_a_straggler() {
        let mut random = TestRng::deterministic_rng(RngAlgorithm::ChaCha);
        let runs = (0..3000).map(|run| (2 + run % 3, 10 + run / 3 % 100));
        let alarms = runs.filter(|&(ranks, calls)| {
            let draw = |_| (random.random_range(0..ranks), random.random_range(0..10_000));
            let delays: Vec<(usize, u64)> = (0..calls).map(draw).collect();
            let delay = |call: usize, rank| if delays[call].0 == rank { delays[call].1 } else { 0 };
            !stragglers((ranks, calls), delay).is_empty()
        });
        assert!(alarms.count() <= 2);
    }
}
