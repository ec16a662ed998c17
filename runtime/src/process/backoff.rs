//! Polling that leaves the cores to the ranks being waited for.

use std::{thread, time::Duration};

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
        self.pauses = self.pauses.saturating_add(1);
        match self.pauses.checked_sub(Self::YIELDS) {
            None => thread::yield_now(),
            Some(sleeps) => thread::sleep((Self::STEP * (sleeps + 1)).min(Self::LONGEST)),
        }
    }
}
