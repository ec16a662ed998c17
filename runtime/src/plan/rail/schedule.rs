//! One domain's puts, waits and sums, which kernels/cuda/prims/rail.cuh follows. Places and lengths
//! count the parts of a slot.

use std::ops::Range;

use symheap_kernels::abi::{RAIL_NONE, RailAction, RailStep, RailSum};

use super::{Algorithm, Arrival, Family, Profile};

/// Its puts come first among its steps. All domains have the same number of stages, and a put is
/// awaited in the stage that sends it.
#[derive(Clone, Debug, Default)]
pub(crate) struct Stage {
    pub steps: Vec<RailStep>,
    pub sum: Option<RailSum>,
}

/// The `pe` fields of its steps are left to the caller.
#[derive(Clone, Debug)]
pub(crate) struct Schedule {
    pub stages: Vec<Stage>,
    /// The part of the data that lies first in a slot.
    pub rotation: u32,
    /// Where the sums end up.
    pub result: u32,
    algorithm: Algorithm,
    profile: Profile,
    own: u32,
}

impl Schedule {
    pub fn new(algorithm: Algorithm, own: u32) -> Self {
        let (stages, profile) = (Vec::new(), algorithm.profile());
        let mut schedule = Self { stages, rotation: 0, result: 0, algorithm, profile, own };
        match algorithm.family {
            Family::Exchange => schedule.exchange(0..algorithm.domains, algorithm.levels()),
            Family::Doubling => schedule.doubling(),
            Family::Circulant => {
                schedule.rotation = own;
                schedule.scatter();
                schedule.gather();
            }
            Family::Scatter => schedule.scatter(),
            Family::Gather | Family::Flat => schedule.gather(),
            Family::DoubleTree => schedule.double_tree(),
        }
        schedule
    }

    /// Cuts `all` into even runs. Once each has its own sum, a domain gets the others' from the
    /// members that have its place in them.
    fn exchange(&mut self, all: Range<u32>, levels: u32) {
        let Some(below) = levels.checked_sub(1) else { return };
        let (length, own) = (all.len() as u32, self.own);
        let count = self.algorithm.fan().min(length);
        let run = |n: u32| all.start + n * length / count..all.start + (n + 1) * length / count;
        let turn = (0..count).find(|&n| run(n).contains(&own)).unwrap_or(0);
        self.exchange(run(turn), below);

        // A longer run's last member has no such place, and each run's asks another.
        let sender = |of: u32, receiver: u32, its_turn: u32| {
            let (place, length) = (receiver - run(its_turn).start, run(of).len() as u32);
            run(of).start + if place < length { place } else { its_turn % length }
        };
        // Each domain starts with the next run, so that none is sent to by all at once.
        let others = (1..count).map(|distance| (turn + distance) % count);
        self.stages.push(Stage::default());
        for other in others.clone() {
            for receiver in run(other).filter(|&receiver| sender(turn, receiver, other) == own) {
                self.put_whole(receiver, turn - u32::from(turn > other));
            }
        }
        for other in others {
            self.await_whole(sender(other, own, turn), other - u32::from(other > turn));
        }
        if count > 1 {
            self.sum_whole(turn, count - 1);
        }
    }

    /// Domains past the largest power of two hand their data to a partner, and get the sum back.
    fn doubling(&mut self) {
        let (domains, own) = (self.algorithm.domains, self.own);
        let core = 1 << domains.ilog2();
        let partner = Some(own ^ core).filter(|&partner| partner < domains);
        let hand_over = |schedule: &mut Self, is_sender: bool, own_turn| {
            schedule.stages.extend((core < domains).then(Stage::default));
            match partner {
                Some(partner) if is_sender => schedule.put_whole(partner, 0),
                Some(partner) => {
                    schedule.await_whole(partner, 0);
                    schedule.sum_whole(own_turn, 1);
                }
                None => {}
            }
        };
        hand_over(self, own >= core, 0);
        for bit in 0..domains.ilog2() {
            self.stages.push(Stage::default());
            if own < core {
                self.put_whole(own ^ 1 << bit, 0);
                self.await_whole(own ^ 1 << bit, 0);
                self.sum_whole(own >> bit & 1, 1);
            }
        }
        hand_over(self, own < core, RAIL_NONE);
    }

    /// Place i holds part `own + i`. All but the first `kept` of those still held go, in runs of
    /// that length, each to the domain that owns its first part.
    fn scatter(&mut self) {
        let (domains, own) = (self.algorithm.domains, self.own);
        for (held, kept) in self.algorithm.shrinkings() {
            let landed = self.first_landing(domains) + domains - held;
            self.stages.push(Stage::default());
            for (n, first, parts) in runs(held, kept) {
                self.put((own + first) % domains, n, (first, landed + first - kept), parts);
            }
            for (n, first, parts) in runs(held, kept) {
                self.wait((own + domains - first) % domains, n, landed + first - kept, parts);
            }
            let landed_parts = held - kept;
            self.sum(RailSum { own: 0, own_turn: 0, landed, landed_parts, to: 0, parts: kept });
        }
    }

    /// The same puts, backwards. Packets land behind the reduce-scatter's, and are then copied.
    fn gather(&mut self) {
        let (domains, own) = (self.algorithm.domains, self.own);
        let is_copied = self.algorithm.arrival == Arrival::Packets;
        let inbox_places = self.profile.inbox_places;
        let landing = |place| if is_copied { inbox_places + place - domains } else { place };
        for (held, kept) in Vec::from_iter(self.algorithm.shrinkings()).into_iter().rev() {
            self.stages.push(Stage::default());
            for (n, first, parts) in runs(held, kept) {
                self.put((own + domains - first) % domains, n, (0, landing(first)), parts);
            }
            for (n, first, parts) in runs(held, kept) {
                self.wait((own + first) % domains, n, landing(first), parts);
            }
            if is_copied {
                let (landed, parts) = (landing(kept), held - kept);
                let own_turn = RAIL_NONE;
                self.sum(RailSum {
                    own: 0,
                    own_turn,
                    landed,
                    landed_parts: parts,
                    to: kept,
                    parts,
                });
            }
        }
    }

    /// Positions are those of a binary heap, and a stage crosses one level. The second tree takes
    /// the domains in reverse, so no domain has children in both.
    fn double_tree(&mut self) {
        let (domains, own) = (self.algorithm.domains, self.own);
        let (depth, landed) = (domains.ilog2(), self.first_landing(2));
        // Position and domain turn into each other by the same flip.
        let flip = |tree: u32, n: u32| if tree == 0 { n } else { domains - 1 - n };
        // This domain's edges that end on `level`, as (tree, the other domain, the child's side).
        let edges = |level: u32, is_child: bool| {
            let edges_of = move |tree| {
                let at = flip(tree, own);
                let children = if is_child { at..at + 1 } else { 2 * at + 1..2 * at + 3 };
                let exists = move |&child: &u32| child < domains && (child + 1).ilog2() == level;
                children.filter(exists).map(move |child| {
                    let other = if is_child { (child - 1) / 2 } else { child };
                    (tree, flip(tree, other), (child - 1) % 2)
                })
            };
            Vec::from_iter((0..2).flat_map(edges_of))
        };
        for level in (1..=depth).rev() {
            self.stages.push(Stage::default());
            for (tree, parent, side) in edges(level, true) {
                self.put(parent, side, (tree, landed + side), 1);
            }
            for (own, child, side) in edges(level, false) {
                self.wait(child, side, landed + side, 1);
                let landed_parts = side + 1;
                self.sum(RailSum { own, own_turn: 0, landed, landed_parts, to: own, parts: 1 });
            }
        }
        for level in 1..=depth {
            self.stages.push(Stage::default());
            for (tree, child, _) in edges(level, false) {
                self.put(child, tree, (tree, tree), 1);
            }
            for (tree, parent, _) in edges(level, true) {
                self.wait(parent, tree, tree, 1);
            }
        }
    }

    /// Signalled puts land behind the rank's `own_places`, and packets in the inbox.
    fn first_landing(&self, own_places: u32) -> u32 {
        if self.algorithm.arrival == Arrival::Signals { own_places } else { 0 }
    }

    /// These four serve the families that send all the data: where the stage's `nth` put lands.
    fn whole_landing(&self, nth: u32) -> u32 {
        self.first_landing(self.profile.stages + 1) + self.flag(nth)
    }

    fn put_whole(&mut self, domain: u32, nth: u32) {
        self.put(domain, nth, (self.result, self.whole_landing(nth)), 1);
    }

    fn await_whole(&mut self, domain: u32, nth: u32) {
        self.wait(domain, nth, self.whole_landing(nth), 1);
    }

    /// Into a new place, since the last sum may still be in flight.
    fn sum_whole(&mut self, own_turn: u32, landed_parts: u32) {
        let (own, landed, to) = (self.result, self.whole_landing(0), self.stages.len() as u32);
        self.sum(RailSum { own, own_turn, landed, landed_parts, to, parts: 1 });
        self.result = to;
    }

    /// Of the `nth` put that its receiver awaits in the latest stage.
    fn flag(&self, nth: u32) -> u32 {
        (self.stages.len() as u32 - 1) * self.profile.fan_in + nth
    }

    fn put(&mut self, domain: u32, nth: u32, (from, to): (u32, u32), parts: u32) {
        let (action, flag) = (RailAction::Put as u32, self.flag(nth));
        self.latest().steps.push(RailStep { action, domain, pe: 0, flag, from, to, parts });
    }

    fn wait(&mut self, domain: u32, nth: u32, to: u32, parts: u32) {
        let (action, flag) = (RailAction::Wait as u32, self.flag(nth));
        self.latest().steps.push(RailStep { action, domain, pe: 0, flag, from: 0, to, parts });
    }

    fn sum(&mut self, sum: RailSum) {
        self.latest().sum = Some(sum);
    }

    fn latest(&mut self) -> &mut Stage {
        self.stages.last_mut().expect("each family opens a stage first")
    }
}

/// The runs that leave when `held` parts shrink to `kept`: each one's number, first part and length.
fn runs(held: u32, kept: u32) -> impl Iterator<Item = (u32, u32, u32)> {
    (0..).zip((kept..held).step_by(kept as usize)).map(move |(n, at)| (n, at, kept.min(held - at)))
}
