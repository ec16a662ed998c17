//! One rank's end of the NIC: it counts requests, plants the faults, and feeds the card's ring.

use std::{
    hint,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    thread,
    time::{Duration, Instant},
};

use anyhow::Result;
use rand::SeedableRng;
use rand_chacha::ChaCha8Rng;

use crate::{
    Counts, Options, Rings,
    options::{DroppedPut, Personality},
    ring::Work,
    wire::Wire,
};

pub(super) struct Port {
    options: Options,
    rings: Rings,
    pe: usize,
    wire: Wire,
    /// The puts to each PE so far.
    puts_to: Vec<u64>,
    /// The PE whose next signal is lost with its put.
    loses_signal_to: Option<usize>,
}

impl Port {
    pub fn new(options: Options, rings: Rings, pe: usize, rank: u64) -> Self {
        rings[pe].rank.store(rank, Relaxed);
        // symheap numbers the PEs host by host.
        let slow = options.slow_rail.filter(|slow| slow.rail == pe as u64 % options.rails());
        let hostile = options.hostile.then(|| {
            let mut random = ChaCha8Rng::seed_from_u64(options.seed);
            random.set_stream(rank);
            random
        });
        let wire = Wire::new(rings.len(), slow.map_or(Duration::ZERO, |slow| slow.delay), hostile);
        Self { puts_to: vec![0; rings.len()], options, rings, pe, wire, loses_signal_to: None }
    }

    pub fn put(&mut self, peer: usize, work: Work, bytes: u64) -> Result<()> {
        let (rank, number) = (self.rank_of(self.pe), self.counts().puts.fetch_add(1, Relaxed));
        self.counts().bytes.fetch_add(bytes, Relaxed);
        if let Some(stall) = self.options.stall_proxy.filter(|s| (s.rank, s.put) == (rank, number))
        {
            thread::sleep(stall.duration);
        }
        let this = DroppedPut { rank, peer: self.rank_of(peer), put: self.puts_to[peer] };
        self.puts_to[peer] += 1;
        if self.options.drop_put == Some(this) {
            self.loses_signal_to = Some(peer);
            return Ok(());
        }
        self.send(peer, work)
    }

    pub fn get(&mut self, peer: usize, work: Work, bytes: u64) -> Result<()> {
        self.counts().gets.fetch_add(1, Relaxed);
        self.counts().bytes.fetch_add(bytes, Relaxed);
        self.send(peer, work)
    }

    pub fn signal(&mut self, peer: usize, work: Work) -> Result<()> {
        self.counts().signals.fetch_add(1, Relaxed);
        match self.loses_signal_to.take_if(|victim| *victim == peer) {
            Some(_) => Ok(()),
            None => self.send(peer, work),
        }
    }

    pub fn fence(&mut self, peer: usize) -> Result<()> {
        self.count_once(&self.counts().fences, peer);
        self.wire.fence(peer);
        if self.options.personality == Personality::Efa { self.complete(peer) } else { Ok(()) }
    }

    pub fn quiet(&mut self, peer: usize) -> Result<()> {
        self.count_once(&self.counts().quiets, peer);
        self.complete(peer)
    }

    /// Waits until all that was sent to `peer` has landed.
    pub fn complete(&mut self, peer: usize) -> Result<()> {
        if let Some(due) = self.wire.hurry(peer) {
            while Instant::now() < due {
                hint::spin_loop();
            }
            self.progress()?;
        }
        self.rings[self.pe].drain()
    }

    /// Hands the card what is due.
    pub fn progress(&mut self) -> Result<()> {
        let ring = &self.rings[self.pe];
        self.wire
            .take_due(Instant::now())
            .into_iter()
            .try_for_each(|work| ring.post(work).map(drop))
    }

    fn send(&mut self, peer: usize, work: Work) -> Result<()> {
        self.wire.send(peer, work, Instant::now());
        self.progress()
    }

    /// NVSHMEM turns one request for a fence or a quiet into a call for each peer.
    fn count_once(&self, counter: &AtomicU64, peer: usize) {
        counter.fetch_add(u64::from(peer == (self.pe + 1) % self.rings.len()), Relaxed);
    }

    fn counts(&self) -> &Counts {
        &self.rings[self.pe].counts
    }

    fn rank_of(&self, pe: usize) -> u64 {
        self.rings[pe].rank.load(Relaxed)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::options::tests::parse;

    #[test]
    fn one_put_is_lost_with_its_signal_and_all_are_counted() {
        let options = parse("--drop-put rank=2,peer=3,put=1 --slow-rail rail=1,ms=20000").unwrap();
        let rings = Rings::map(&tempfile::tempfile().unwrap(), 4).unwrap();
        rings[3].rank.store(3, Relaxed);
        // The slow rail keeps everything on the wire, where the test can see it.
        let mut port = Port::new(options, rings, 1, 2);
        let messages =
            |to| [Work::Copy { to, from: 0, bytes: 16 }, Work::Store { to, value: 1, bytes: 8 }];
        for (peer, to) in [(3, 0), (0, 1), (3, 2), (0, 3), (3, 4)] {
            let [data, signal] = messages(to);
            port.put(peer, data, 16).unwrap();
            [0, 2, 3].into_iter().for_each(|peer| port.fence(peer).unwrap());
            port.signal(peer, signal).unwrap();
        }
        let sent = port.wire.take_due(Instant::now() + Duration::from_secs(20));
        assert_eq!(sent, [1, 3, 0, 4].map(messages).concat());
        assert_eq!(
            serde_json::to_string(port.counts()).unwrap(),
            r#"{"puts":5,"gets":0,"bytes":80,"signals":5,"fences":5,"quiets":0}"#
        );
    }
}
