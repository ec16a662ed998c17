//! A clock that stands still while the process does.
//!
//! A scheduler may suspend a whole job for hours. No rank has kept another waiting in that time, so
//! no deadline may count it. The system has no such clock, but whoever keeps a deadline polls: a long
//! gap between two readings means that the process did not run.

use std::{
    sync::{
        LazyLock,
        atomic::{AtomicU64, Ordering},
    },
    time::{Duration, Instant},
};

/// The most that one gap counts for. Everything that keeps a deadline polls more often.
const LONGEST_GAP_MS: u64 = 100;
/// Of the wall clock's milliseconds, enough to tell a short gap from a long one.
const WALL_BITS: u32 = 24;
const WALL_MASK: u64 = (1 << WALL_BITS) - 1;

/// A reading of that clock. It measures a span rightly only if some thread keeps reading it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Moment(Duration);

impl Moment {
    /// The present.
    pub fn now() -> Self {
        static START: LazyLock<Instant> = LazyLock::new(Instant::now);
        // One word and no lock, which a forked child could inherit locked.
        static LAST: AtomicU64 = AtomicU64::new(0);
        let mut now = 0;
        let _ = LAST.fetch_update(Ordering::AcqRel, Ordering::Acquire, |last| {
            now = advance(last, START.elapsed().as_millis() as u64);
            Some(now)
        });
        Self(Duration::from_millis(now >> WALL_BITS))
    }

    /// The time for which the process has run since.
    pub fn elapsed(self) -> Duration {
        Self::now().0 - self.0
    }
}

/// A reading holds the milliseconds counted so far, above the wall clock's low bits.
fn advance(last: u64, wall_ms: u64) -> u64 {
    let gap = wall_ms.wrapping_sub(last) & WALL_MASK;
    ((last >> WALL_BITS) + gap.min(LONGEST_GAP_MS)) << WALL_BITS | wall_ms & WALL_MASK
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn short_gaps_add_up_and_a_suspension_counts_as_one_of_them() {
        let readings = [50, 100, WALL_MASK - 1, WALL_MASK + 3];
        assert_eq!(readings.into_iter().fold(0, advance) >> WALL_BITS, 50 + 50 + 100 + 4);
    }
}
