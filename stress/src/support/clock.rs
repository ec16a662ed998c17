//! Waits that do not count time in which the process did not run, as when its job is suspended.

use std::{
    sync::mpsc::{self, RecvTimeoutError},
    thread,
    time::Duration,
};

use symheap::Moment;

/// A `Moment` must be read often to measure rightly.
const TICK: Duration = Duration::from_millis(20);

pub fn sleep(duration: Duration) {
    let start = Moment::now();
    while start.elapsed() < duration {
        thread::sleep(TICK);
    }
}

/// Runs `work`, which cannot be interrupted. Meanwhile another thread keeps telling `watch` for how
/// long it has run.
pub fn watching<T>(mut watch: impl FnMut(Duration) + Send, work: impl FnOnce() -> T) -> T {
    thread::scope(|scope| {
        let (_working, done) = mpsc::channel::<()>();
        scope.spawn(move || {
            let start = Moment::now();
            while done.recv_timeout(TICK) == Err(RecvTimeoutError::Timeout) {
                watch(start.elapsed());
            }
        });
        work()
    })
}
