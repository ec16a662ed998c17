//! A test that compiles many kernels would otherwise end alone, on one core.

use std::{num::NonZero, sync::Mutex, thread};

/// Runs `check` on each of `cases`, on all cores, and panics if any check does.
pub fn check_each<T: Send>(cases: impl IntoIterator<Item = T>, check: impl Fn(T) + Sync) {
    let cases = Vec::from_iter(cases);
    assert!(!cases.is_empty(), "there is nothing to check");
    let threads = thread::available_parallelism().map_or(1, NonZero::get).min(cases.len());
    let cases = Mutex::new(cases.into_iter());
    let next = || cases.lock().unwrap().next();
    thread::scope(|scope| {
        for _ in 0..threads {
            scope.spawn(|| std::iter::from_fn(next).for_each(&check));
        }
    });
}
