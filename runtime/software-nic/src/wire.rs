//! When, and in which order, one rank's requests land.
//!
//! NVSHMEM promises two things: a fence orders what goes to one peer, and a quiet completes it. A
//! hostile wire keeps to those and to nothing else. The card reads a source only when it copies, so
//! a put that lands late is also read late.

use std::{
    ops::Range,
    time::{Duration, Instant},
};

use rand::{Rng, seq::SliceRandom};
use rand_chacha::ChaCha8Rng;

use crate::ring::Work;

/// How long a hostile wire sits on a request that nothing pushes along. Data waits far longer than
/// a signal, so a signal that no fence holds back always overtakes it.
const DATA_HOLD: Range<Duration> = Duration::from_millis(2)..Duration::from_millis(5);
const SIGNAL_HOLD: Range<Duration> = Duration::ZERO..Duration::from_micros(100);
const MOST_PIECES: u64 = 4;
/// RDMA never tears an aligned word of this size.
const WORD_BYTES: u64 = 8;

struct Held {
    work: Work,
    /// The fences that came before it.
    fences: u64,
    earliest: Instant,
    latest: Instant,
}

/// What is on its way to one peer.
#[derive(Default)]
struct Connection {
    held: Vec<Held>,
    fences: u64,
}

pub(crate) struct Wire {
    connections: Vec<Connection>,
    delay: Duration,
    hostile: Option<ChaCha8Rng>,
}

impl Wire {
    pub fn new(peers: usize, delay: Duration, hostile: Option<ChaCha8Rng>) -> Self {
        Self { connections: (0..peers).map(|_| Connection::default()).collect(), delay, hostile }
    }

    pub fn send(&mut self, peer: usize, work: Work, now: Instant) {
        let (Connection { held, fences }, earliest) =
            (&mut self.connections[peer], now + self.delay);
        let mut hold = |work, time| {
            held.push(Held { work, fences: *fences, earliest, latest: earliest + time })
        };
        match (&mut self.hostile, work) {
            (None, _) => hold(work, Duration::ZERO),
            (Some(random), Work::Copy { to, from, bytes }) => {
                for Range { start, end } in pieces(to, bytes, random) {
                    let piece =
                        Work::Copy { to: to + start, from: from + start, bytes: end - start };
                    hold(piece, random.random_range(DATA_HOLD));
                }
            }
            (Some(random), _) => hold(work, random.random_range(SIGNAL_HOLD)),
        }
    }

    pub fn fence(&mut self, peer: usize) {
        self.connections[peer].fences += 1;
    }

    /// Stops holding back what goes to `peer`, and says when the last of it will be due.
    pub fn hurry(&mut self, peer: usize) -> Option<Instant> {
        let held = &mut self.connections[peer].held;
        held.iter_mut().for_each(|held| held.latest = held.earliest);
        held.last().map(|held| held.latest)
    }

    /// What must land by `now`, in order: all that is due, and all that a fence puts before that.
    pub fn take_due(&mut self, now: Instant) -> Vec<Work> {
        let mut taken = Vec::new();
        for Connection { held, .. } in &mut self.connections {
            let is_due = |held: &Held| held.latest <= now;
            let Some(fences) = held.iter().rfind(|held| is_due(held)).map(|last| last.fences)
            else {
                continue;
            };
            taken.extend(held.extract_if(.., |held| held.fences < fences || is_due(held)));
        }
        if let Some(random) = &mut self.hostile {
            taken.shuffle(random);
            taken.sort_by_key(|held| held.fences);
        }
        taken.into_iter().map(|held| held.work).collect()
    }
}

/// Cuts `bytes` that start at address `to`, between words.
fn pieces(to: u64, bytes: u64, random: &mut ChaCha8Rng) -> Vec<Range<u64>> {
    let cut = |_| (to + random.random_range(0..=bytes)).next_multiple_of(WORD_BYTES) - to;
    let mut cuts: Vec<u64> =
        (1..MOST_PIECES).map(cut).filter(|&at| at < bytes).chain([0, bytes]).collect();
    cuts.sort_unstable();
    cuts.dedup();
    cuts.windows(2).map(|pair| pair[0]..pair[1]).collect()
}

#[cfg(test)]
mod tests {
    use rand::SeedableRng;

    use super::*;

    const PUT: Work = Work::Copy { to: 4, from: 1 << 20, bytes: 4096 };
    const SIGNAL: Work = Work::Store { to: 8192, value: 1, bytes: 8 };

    fn hostile(seed: u64) -> Wire {
        Wire::new(2, Duration::ZERO, Some(ChaCha8Rng::seed_from_u64(seed)))
    }

    /// The targets of `pieces`, which together must be exactly `PUT`.
    fn targets_of_whole_put(pieces: &[Work]) -> Vec<u64> {
        let parts = pieces.iter().map(|piece| match *piece {
            Work::Copy { to, from, bytes } if from - to == (1 << 20) - 4 => (to, bytes),
            other => panic!("{other:?} is no part of the put"),
        });
        let mut parts: Vec<_> = parts.collect();
        let targets = parts.iter().map(|part| part.0).collect();
        parts.sort_unstable();
        let end = parts.iter().fold(4, |next, &(to, bytes)| {
            assert!(to == next && (to == 4 || to.is_multiple_of(WORD_BYTES)), "{parts:?}");
            to + bytes
        });
        assert_eq!(end, 4100);
        targets
    }

    #[test]
    fn a_fence_puts_all_the_data_before_its_signal_but_not_in_order() {
        let mut orders = (0..50).map(|seed| {
            let (mut wire, now) = (hostile(seed), Instant::now());
            wire.send(1, PUT, now);
            wire.fence(1);
            wire.send(1, SIGNAL, now);
            let mut landed = wire.take_due(now + SIGNAL_HOLD.end);
            assert_eq!(landed.pop(), Some(SIGNAL));
            targets_of_whole_put(&landed)
        });
        assert!(orders.by_ref().filter(|targets| !targets.is_sorted()).count() > 25);
    }

    #[test]
    fn a_signal_overtakes_data_unless_a_fence_to_the_same_peer_lies_between() {
        let (mut wire, now) = (hostile(0), Instant::now());
        wire.send(1, PUT, now);
        wire.fence(0);
        wire.send(0, SIGNAL, now);
        wire.send(1, SIGNAL, now);
        assert_eq!(wire.take_due(now + SIGNAL_HOLD.end), [SIGNAL; 2]);
        targets_of_whole_put(&wire.take_due(now + DATA_HOLD.end));
    }

    #[test]
    fn a_quiet_ends_the_hold_but_not_a_slow_rails_delay() {
        let (delay, now) = (Duration::from_millis(1), Instant::now());
        let mut wire = Wire { delay, ..hostile(0) };
        wire.send(1, PUT, now);
        assert_eq!([wire.hurry(0), wire.hurry(1)], [None, Some(now + delay)]);
        assert_eq!(wire.take_due(now), []);
        targets_of_whole_put(&wire.take_due(now + delay));
    }

    #[test]
    fn a_friendly_wire_changes_nothing() {
        let (mut wire, now) = (Wire::new(2, Duration::ZERO, None), Instant::now());
        [PUT, SIGNAL, PUT].into_iter().for_each(|work| wire.send(1, work, now));
        assert_eq!(wire.take_due(now), [PUT, SIGNAL, PUT]);
    }
}
