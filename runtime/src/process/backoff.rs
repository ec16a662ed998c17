//! Polling that leaves the cores to the ranks being waited for.

use std::{
    thread,
    time::{Duration, Instant},
};

/// Yields at first, then sleeps for longer and longer.
#[derive(Debug, Default)]
pub(crate) struct Backoff {
    pauses: u32,
}

impl Backoff {
    const YIELDS: u32 = 16;
    const STEP: Duration = Duration::from_micros(20);
    const LONGEST: Duration = Duration::from_millis(1);

    pub fn pause(&mut self) {
        let start = Instant::now();
        self.next_sleep().map_or_else(thread::yield_now, thread::sleep);
        self.count_pause(start.elapsed());
    }

    /// None while it still yields.
    fn next_sleep(&self) -> Option<Duration> {
        let sleeps = self.pauses.checked_sub(Self::YIELDS)?;
        Some((Self::STEP * (sleeps + 1)).min(Self::LONGEST))
    }

    /// On a busy core a yield gives away whole time slices, so one long yield is the last. Polls must
    /// stay frequent, because a simulated kernel times a wait only from its eighth.
    fn count_pause(&mut self, took: Duration) {
        let least = if took > Self::LONGEST { Self::YIELDS } else { 0 };
        self.pauses = self.pauses.saturating_add(1).max(least);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The sleeps in microseconds, with 0 for a yield, if each pause takes `took`.
    fn first_pauses(count: usize, took: Duration) -> Vec<u128> {
        let mut backoff = Backoff::default();
        let pause = |_| {
            let sleep = backoff.next_sleep().unwrap_or_default();
            backoff.count_pause(took);
            sleep.as_micros()
        };
        (0..count).map(pause).collect()
    }

    #[test]
    fn on_a_free_core_it_yields_and_then_sleeps_up_to_a_millisecond() {
        let pauses = first_pauses(100, Duration::from_micros(1));
        assert_eq!(pauses[..16], [0; 16]);
        assert_eq!((&pauses[16..19], pauses[99]), (&[20, 40, 60][..], 1000));
    }

    #[test]
    fn on_a_busy_core_it_yields_only_once() {
        assert_eq!(first_pauses(4, Duration::from_millis(3)), [0, 20, 40, 60]);
    }
}
