//! Stragglers, found without comparing clocks.
//!
//! Each rank times its own waits. Time on the wire costs all ranks about the same, but a late rank
//! makes the others wait and hardly waits itself. So its lateness is how much less it waited.

use std::time::Duration;

/// A rank must account for this part of the others' waiting.
const LEAST_SHARE: f64 = 0.3;
/// Shorter waits are not timed, so less than this a call is noise.
const LEAST_LATENESS: Duration = Duration::from_micros(100);
/// Over fewer calls, lateness cannot be called persistent.
const LEAST_CALLS: u64 = 10;

/// How long each member of a communicator has waited for each other, from
/// [`Communicator::waits`](crate::Communicator::waits).
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct WaitMatrix {
    /// `waited[r][p]` is the time for which rank r waited for rank p.
    pub waited: Vec<Vec<Duration>>,
    /// The calls over which it accrued.
    pub calls: u64,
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
        let totals: Vec<Duration> = self.waited.iter().map(|row| row.iter().sum()).collect();
        let mut sorted = totals.clone();
        sorted.sort_unstable();
        let Some(&usual) = sorted.get(sorted.len() / 2).filter(|_| self.calls >= LEAST_CALLS)
        else {
            return Vec::new();
        };
        let late = totals.iter().enumerate().filter_map(|(rank, &total)| {
            let less = usual.saturating_sub(total);
            let lateness = less.div_f64(self.calls as f64);
            (less >= usual.mul_f64(LEAST_SHARE) && lateness >= LEAST_LATENESS)
                .then_some(Straggler { rank, lateness })
        });
        let mut late: Vec<Straggler> = late.collect();
        late.sort_by_key(|straggler| std::cmp::Reverse(straggler.lateness));
        late
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn stragglers(total_ms: &[u64], calls: u64) -> Vec<(usize, u128)> {
        let waited = total_ms.iter().map(|&ms| vec![Duration::from_millis(ms)]).collect();
        WaitMatrix { waited, calls }
            .stragglers()
            .iter()
            .map(|s| (s.rank, s.lateness.as_micros()))
            .collect()
    }

    #[test]
    fn the_late_rank_is_the_one_that_waits_least() {
        assert_eq!(stragglers(&[1000, 500, 990, 100, 1010], 100), [(3, 8900), (1, 4900)]);
        assert_eq!(stragglers(&[0, 200], 100), [(0, 2000)]);
    }

    #[test]
    fn a_slow_link_noise_or_a_short_run_makes_no_straggler() {
        assert_eq!(stragglers(&[9000, 8000, 9500], 100), []);
        assert_eq!(stragglers(&[5, 0, 5], 100), []);
        assert_eq!(stragglers(&[0, 200], 3), []);
    }
}
