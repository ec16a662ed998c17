//! The ways to move data along a rail, and the numbers of each that are the same on all its ranks.

use std::fmt;

use crate::types::Dtype;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Family {
    /// Every domain of a run sends all its data to the others, and runs grow: the fewest stages.
    Exchange,
    /// The same in pairs, in an order of summation that never changes.
    Doubling,
    /// A reduce-scatter and an all-gather by shrinking distances round a circle. For any number of
    /// domains D it sends the least possible, 2(D - 1)/D of the data.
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

/// How a receiver learns that a put has landed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Arrival {
    /// The data shows it.
    Packets,
    /// A flag follows the data.
    Signals,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Algorithm {
    pub family: Family,
    /// The most domains that meet in one stage.
    pub radix: u32,
    pub arrival: Arrival,
    pub domains: u32,
}

/// Lengths count parts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Profile {
    pub stages: u32,
    /// Into which the data is cut.
    pub parts: u32,
    /// What a slot needs in the rail buffers, and in the inbox.
    pub places: u32,
    pub inbox_places: u32,
    /// The most puts that a rank awaits in one stage.
    pub fan_in: u32,
    /// What a busy rank sends.
    pub puts: u32,
    pub sent_parts: u32,
    /// The most sums that a term goes through. Each rounds to the tensor's type.
    pub sums: u32,
}

impl Family {
    fn radices(self) -> &'static [u32] {
        match self {
            Self::Exchange => &[2, 8],
            Self::Doubling | Self::DoubleTree => &[2],
            Self::Circulant | Self::Scatter | Self::Gather | Self::Flat => &[2, 8, 64],
        }
    }

    fn arrivals(self) -> &'static [Arrival] {
        match self {
            // Two trees' packets could land in one stage, which has only one sum to take them.
            Self::DoubleTree | Self::Flat => &[Arrival::Signals],
            _ => &[Arrival::Packets, Arrival::Signals],
        }
    }

    /// Its forms among `domains` that differ from each other.
    pub(crate) fn algorithms(self, domains: u32) -> impl Iterator<Item = Algorithm> {
        let radices = self.radices();
        let count = 1 + radices.iter().take_while(|&&radix| radix < domains).count();
        radices.iter().take(count).flat_map(move |&radix| {
            let with = move |&arrival| Algorithm { family: self, radix, arrival, domains };
            self.arrivals().iter().map(with)
        })
    }
}

impl Algorithm {
    /// Every one that a group of `domains` with `ranks` in all may use.
    pub fn all(domains: u32, ranks: u32) -> impl Iterator<Item = Self> {
        use Family::{Circulant, DoubleTree, Doubling, Exchange, Flat, Gather, Scatter};
        let on_rails = [Exchange, Doubling, Circulant, DoubleTree, Scatter, Gather];
        on_rails
            .into_iter()
            .flat_map(move |own| own.algorithms(domains))
            .chain(Flat.algorithms(ranks))
    }

    /// Whether it can reduce `dtype`. A packet needs a value to spare.
    pub fn carries(self, dtype: Dtype) -> bool {
        self.arrival == Arrival::Signals || dtype.has_sentinel()
    }

    /// Whether it is one exchange of packets. Mirrored by kernels/cuda/fast_path/rail.cuh.
    pub fn suits_fast_path(self) -> bool {
        self.arrival == Arrival::Packets && self.profile().stages == 1
    }

    pub fn profile(self) -> Profile {
        let Self { domains, .. } = self;
        let (levels, fan_in) = (self.levels(), self.fan() - 1);
        let whole = |stages: u32, puts, sums| {
            let profile = Profile { stages, parts: 1, fan_in, puts, sums, ..Default::default() };
            (Profile { places: stages + 1, sent_parts: puts, ..profile }, stages * fan_in)
        };
        // With signals, what is gathered lands where it belongs.
        let halves = |scatters: u32, gathers: u32| {
            let count = scatters + gathers;
            let puts = self.shrinkings().map(|(held, kept)| held.div_ceil(kept) - 1).sum::<u32>();
            let profile = Profile {
                stages: count * levels,
                parts: domains,
                places: domains,
                inbox_places: 0,
                fan_in,
                puts: count * puts,
                sent_parts: count * (domains - 1),
                sums: scatters * levels,
            };
            let landed = if self.arrival == Arrival::Packets { count } else { scatters };
            (profile, landed * (domains - 1))
        };
        let depth = domains.ilog2();
        let (profile, landings) = match self.family {
            Family::Exchange => whole(levels, levels * fan_in, levels),
            Family::Doubling => whole(depth + 2 * (levels - depth), levels, levels),
            Family::Circulant => halves(1, 1),
            Family::Scatter => halves(1, 0),
            Family::Gather | Family::Flat => halves(0, 1),
            Family::DoubleTree => {
                let puts = domains.min(4);
                let sizes = Profile { parts: 2, places: 2, fan_in: 2, ..Default::default() };
                (Profile { stages: 2 * depth, puts, sent_parts: puts, sums: depth, ..sizes }, 2)
            }
        };
        match self.arrival {
            Arrival::Packets => Profile { inbox_places: landings, ..profile },
            Arrival::Signals => Profile { places: profile.places + landings, ..profile },
        }
    }

    /// The stages in which one domain can reach all.
    pub(super) fn levels(self) -> u32 {
        (self.domains - 1).checked_ilog(self.radix).map_or(0, |below| below + 1)
    }

    /// The smallest radix that needs no more of them.
    pub(super) fn fan(self) -> u32 {
        let levels = self.levels();
        (2..self.radix).find(|fan| fan.saturating_pow(levels) >= self.domains).unwrap_or(self.radix)
    }

    /// The parts that a reduce-scatter holds before and after each stage, down to one.
    pub(super) fn shrinkings(self) -> impl Iterator<Item = (u32, u32)> {
        let fan = self.fan();
        let next = move |&held: &u32| (held > 1).then(|| held.div_ceil(fan));
        let held = std::iter::successors(Some(self.domains), next);
        held.clone().zip(held.skip(1))
    }
}

impl fmt::Display for Algorithm {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = match self.family {
            Family::Exchange => "exchange",
            Family::Doubling => "recursive doubling",
            Family::Circulant => "reduce-scatter and all-gather",
            Family::DoubleTree => "two trees",
            Family::Scatter => "reduce-scatter",
            Family::Gather | Family::Flat => "all-gather",
        };
        let arrival = if self.arrival == Arrival::Packets { "packets" } else { "signals" };
        let stages = self.profile().stages;
        write!(f, "{name} on the rails in {stages} step{}", if stages == 1 { "" } else { "s" })?;
        write!(f, " of {arrival}")
    }
}
