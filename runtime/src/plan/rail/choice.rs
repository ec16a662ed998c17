//! Chooses the algorithm and the pipeline that the cost model expects to be fastest.

use std::str::FromStr;

use super::{Algorithm, Arrival, Family, RailRoom};
use crate::plan::{Grid, Planner, Work};

/// From this size on a call sends at most a twentieth more than it must, if it can. More might be faster
/// on an idle network, but takes from what else uses it.
const FRUGAL_FROM_BYTES: u64 = 1 << 20;
/// Pipelines are tried with 2, 4, 8 and so on up to this many chunks, or more where the ring needs it.
const MOST_CHUNKS_TRIED: u64 = 256;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Cargo {
    /// A range of sums, which the algorithm cuts into its parts.
    Sums,
    /// A slice for each domain.
    SlicesOfSums,
    SlicesOfBytes,
    /// A barrier's.
    Nothing,
}

/// What a call asks of its rail.
#[derive(Clone, Copy)]
pub(crate) struct RailNeeds {
    pub cargo: Cargo,
    pub uses_staging: bool,
    /// That its kernel can pipeline in one round.
    pub most_chunks: u64,
    pub message_bytes: u64,
    /// What a rank must send.
    pub least_bytes: u64,
}

/// Overrides the cost model, as far as a call and the workspace allow.
///
/// It is written as a list like `circulant,signals,radix=2,chunks=4`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct RailPreference {
    family: Option<Family>,
    arrival: Option<Arrival>,
    radix: Option<u32>,
    chunks: Option<u32>,
}

impl RailPreference {
    fn misses(&self, algorithm: Algorithm, is_pipelined: bool) -> usize {
        let misses = [
            self.family.is_some_and(|own| own != algorithm.family),
            self.arrival.is_some_and(|own| own != algorithm.arrival),
            self.radix.is_some_and(|own| own != algorithm.radix),
            self.chunks.is_some_and(|own| (own > 1) != is_pipelined),
        ];
        misses.into_iter().filter(|&is_missed| is_missed).count()
    }
}

impl FromStr for RailPreference {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut preference = Self::default();
        for word in text.split(',').map(str::trim) {
            let number = |digits: &str| {
                let number = digits.parse().ok().filter(|&number: &u32| number > 0);
                number.map(Some).ok_or_else(|| format!("`{word}` needs a positive number"))
            };
            match word.split_once('=').unwrap_or((word, "")) {
                ("exchange", "") => preference.family = Some(Family::Exchange),
                ("doubling", "") => preference.family = Some(Family::Doubling),
                ("circulant", "") => preference.family = Some(Family::Circulant),
                ("packets", "") => preference.arrival = Some(Arrival::Packets),
                ("signals", "") => preference.arrival = Some(Arrival::Signals),
                ("radix", digits) => preference.radix = number(digits)?,
                ("chunks", digits) => preference.chunks = number(digits)?,
                _ => {
                    return Err(format!(
                        "`{word}` is none of exchange, doubling, circulant, packets, signals, \
                         radix=N and chunks=N"
                    ));
                }
            }
        }
        Ok(preference)
    }
}

impl Planner {
    /// `lay_out` gives the call's grid in a room, if it has one, and `work_of` its work.
    pub(in crate::plan) fn fastest_on_rails(
        &self,
        algorithms: impl Iterator<Item = Algorithm>,
        needs: RailNeeds,
        lay_out: impl Fn(RailRoom) -> Option<Grid>,
        work_of: impl Fn(&Grid) -> Work,
    ) -> Option<Grid> {
        let preference = self.rail_preference;
        let priced = |algorithm, chunks| {
            let grid = lay_out(RailRoom::new(algorithm, needs, chunks, &self.layout)?)?;
            let work = work_of(&grid);
            let is_wasteful = needs.message_bytes >= FRUGAL_FROM_BYTES
                && work.network_bytes > needs.least_bytes + needs.least_bytes / 20;
            Some(((is_wasteful, self.prices.micros(&work)), grid))
        };
        let pipelined = |algorithm| {
            let with = |chunks: u64| priced(algorithm, [chunks, needs.most_chunks]);
            if let Some(chunks) = preference.chunks {
                return with(needs.most_chunks.min(chunks.into()));
            }
            let mut best = with(2)?;
            let more = (2..).map(|bit| 1 << bit);
            for chunks in more.take_while(|&n| n <= needs.most_chunks.min(MOST_CHUNKS_TRIED)) {
                match with(chunks) {
                    Some(next) if next.0 < best.0 => best = next,
                    _ if best.1.rail.is_some_and(|rail| u64::from(rail.chunks) >= chunks) => {}
                    _ => break,
                }
            }
            Some(best)
        };
        let candidates = algorithms.flat_map(|algorithm| {
            let whole = priced(algorithm, [1, 1]);
            let in_chunks = (needs.most_chunks > 1).then(|| pipelined(algorithm)).flatten();
            [(false, whole), (true, in_chunks)].into_iter().filter_map(
                move |(is_pipelined, own)| {
                    own.map(|(cost, grid)| {
                        ((preference.misses(algorithm, is_pipelined), cost), grid)
                    })
                },
            )
        });
        candidates.reduce(|best, next| if next.0 < best.0 { next } else { best }).map(|best| best.1)
    }
}
