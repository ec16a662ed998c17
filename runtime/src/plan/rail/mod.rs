//! Schedules for summing along a rail: lists of puts, waits and additions, which
//! kernels/cuda/prims/rail.cuh follows. Places and lengths count parts of the rail's buffer.

use symheap_kernels::abi::{RailAction, RailStep};

/// Chunks in flight on each tree.
const TREE_CHUNKS: u32 = 2;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Algorithm {
    /// Recursive doubling: the fewest steps. Its order of summation is the same for all elements.
    Doubling,
    /// A reduce-scatter and an all-gather by halving distances round a circle. For any number of
    /// domains D it sends the least possible, 2(D - 1)/D of the data, in 2 ceil(log2 D) puts.
    Circulant,
    /// Two complementary binary trees, each with half of the data.
    DoubleTree,
    /// The first half of `Circulant`, on parts that are already in its order. The result is the first.
    Scatter,
    /// Its second half. On parts of no length, it is a barrier.
    Gather,
    /// The same among all ranks of the group, each as if it were a domain.
    Flat,
}

/// One domain's steps.
#[derive(Clone, Debug, Default)]
pub(crate) struct Schedule {
    pub steps: Vec<RailStep>,
    /// The part of the data that lies first in the buffer.
    pub rotation: u32,
    /// Where the sums end up.
    pub result: u32,
}

impl Algorithm {
    pub const ALL: [Self; 6] = [
        Self::Doubling,
        Self::Circulant,
        Self::DoubleTree,
        Self::Scatter,
        Self::Gather,
        Self::Flat,
    ];

    pub fn name(self) -> &'static str {
        match self {
            Self::Doubling => "recursive doubling",
            Self::Circulant => "reduce-scatter and all-gather",
            Self::DoubleTree => "two trees",
            Self::Scatter => "reduce-scatter",
            Self::Gather | Self::Flat => "all-gather",
        }
    }

    /// The parts into which the data is cut.
    pub fn parts(self, domains: u32) -> u32 {
        match self {
            Self::Doubling => 1,
            Self::Circulant | Self::Scatter | Self::Gather | Self::Flat => domains,
            Self::DoubleTree => 2 * TREE_CHUNKS,
        }
    }

    /// The parts of the buffer.
    pub fn buffer_parts(self, domains: u32) -> u32 {
        match self {
            Self::Doubling => 2 + domains.ilog2(),
            Self::Circulant | Self::Scatter => 2 * domains - 1,
            Self::Gather | Self::Flat => domains,
            Self::DoubleTree => 3 * self.parts(domains),
        }
    }

    /// The most additions that a term goes through. Each rounds to the tensor's type.
    pub fn additions(self, domains: u32) -> u32 {
        match self {
            Self::Doubling | Self::Circulant | Self::Scatter => domains.next_power_of_two().ilog2(),
            Self::Gather | Self::Flat => 0,
            Self::DoubleTree => 2 * domains.ilog2(),
        }
    }

    /// The steps of domain `own`. Their `pe` fields are left to the caller.
    pub fn schedule(self, domains: u32, own: u32) -> Schedule {
        let mut schedule = Schedule::default();
        match self {
            Self::Doubling => schedule.doubling(domains, own),
            Self::Circulant => {
                schedule.rotation = own;
                schedule.scatter(domains, own);
                schedule.gather(domains, own);
            }
            Self::Scatter => schedule.scatter(domains, own),
            Self::Gather | Self::Flat => schedule.gather(domains, own),
            Self::DoubleTree => schedule.double_tree(domains, own),
        }
        schedule
    }
}

impl Schedule {
    /// Domains past the largest power of two hand their data to a partner, and get the sum back.
    fn doubling(&mut self, domains: u32, own: u32) {
        let core = 1 << domains.ilog2();
        if own >= core {
            self.put(own - core, 0, (0, 1), 1);
            self.wait(own - core, 0);
            self.result = 1;
            return;
        }
        let extra = Some(own + core).filter(|&extra| extra < domains);
        if let Some(extra) = extra {
            self.wait(extra, 0);
            self.add((1, 0), 1);
        }
        for step in 0..domains.ilog2() {
            // The sum goes where the partner's data landed: our own may still be in flight.
            let (partner, landing) = (own ^ 1 << step, 2 + step);
            self.put(partner, 1 + step, (self.result, landing), 1);
            self.wait(partner, 1 + step);
            self.add((self.result, landing), 1);
            self.result = landing;
        }
        if let Some(extra) = extra {
            self.put(extra, 0, (self.result, 1), 1);
        }
    }

    /// Place i holds part `own + i`. The far half of what is still held goes to the domain that owns
    /// its first part.
    fn scatter(&mut self, domains: u32, own: u32) {
        for (flag, (held, kept)) in (0..).zip(halvings(domains)) {
            let landing = domains + kept - 1;
            self.put((own + kept) % domains, flag, (kept, landing), held - kept);
            self.wait((own + domains - kept) % domains, flag);
            self.add((landing, 0), held - kept);
        }
    }

    /// The same puts, backwards.
    fn gather(&mut self, domains: u32, own: u32) {
        let halvings = halvings(domains);
        for (flag, (held, kept)) in (halvings.len() as u32..).zip(halvings.into_iter().rev()) {
            self.put((own + domains - kept) % domains, flag, (0, kept), held - kept);
            self.wait((own + kept) % domains, flag);
        }
    }

    /// Positions are those of a binary heap; the second tree takes the domains in reverse.
    fn double_tree(&mut self, domains: u32, own: u32) {
        let parts = Algorithm::DoubleTree.parts(domains);
        // Position and domain turn into each other by the same flip.
        let flip = |part: u32, n: u32| if part.is_multiple_of(2) { n } else { domains - 1 - n };
        let parent = |part| flip(part, own).checked_sub(1).map(|at| (flip(part, at / 2), at % 2));
        let children = |part| {
            let positions = [0, 1].map(|side| (2 * flip(part, own) + 1 + side, side));
            positions
                .into_iter()
                .filter(|&(at, _)| at < domains)
                .map(move |(at, side)| (flip(part, at), side))
        };
        let from_child = |part, side| (1 + side) * parts + part;

        // A leaf has nothing to wait for, so those chunks go first.
        let mut order: Vec<u32> = (0..parts).collect();
        order.sort_by_key(|&part| children(part).next().is_some());
        for part in order {
            for (child, side) in children(part) {
                self.wait(child, from_child(part, side));
                self.add((from_child(part, side), part), 1);
            }
            if let Some((parent, side)) = parent(part) {
                self.put(parent, from_child(part, side), (part, from_child(part, side)), 1);
            }
        }
        for part in 0..parts {
            if let Some((parent, _)) = parent(part) {
                self.wait(parent, part);
            }
            children(part).for_each(|(child, _)| self.put(child, part, (part, part), 1));
        }
    }

    fn put(&mut self, domain: u32, flag: u32, places: (u32, u32), parts: u32) {
        self.push(RailAction::Put, domain, flag, places, parts);
    }

    fn wait(&mut self, domain: u32, flag: u32) {
        self.push(RailAction::Wait, domain, flag, (0, 0), 0);
    }

    fn add(&mut self, places: (u32, u32), parts: u32) {
        self.push(RailAction::Add, 0, 0, places, parts);
    }

    fn push(
        &mut self,
        action: RailAction,
        domain: u32,
        flag: u32,
        (from, to): (u32, u32),
        parts: u32,
    ) {
        self.steps.push(RailStep { action: action as u32, domain, pe: 0, flag, from, to, parts });
    }
}

/// The parts that are held before and after each step, down to one.
fn halvings(domains: u32) -> Vec<(u32, u32)> {
    let held = std::iter::successors(Some(domains), |&held| (held > 1).then(|| held.div_ceil(2)));
    held.clone().zip(held.skip(1)).collect()
}

#[cfg(test)]
mod tests;
