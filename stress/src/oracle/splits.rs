//! The counts of an `all_to_all_v` under test. They follow from a key, so every rank knows all.

use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use symheap::{DeviceSlice, Result};

/// Where a trial's counts come from.
#[derive(Clone, Copy)]
pub struct Splits<'a> {
    /// Three runs with an entry for each rank: see [`Self::table`].
    pub memory: DeviceSlice<'a, i64>,
    /// Counts on the host are fixed in a graph, so they have a key of their own. Counts on the
    /// device follow the data's.
    pub host_key: Option<u64>,
}

impl<'a> Splits<'a> {
    pub fn bytes_for(ranks: usize) -> usize {
        3 * ranks * size_of::<i64>()
    }

    /// For `rank`: what it sends to each, what it receives from each, and where that lies in its
    /// sender's input. No count is above `most`.
    pub fn table(&self, data_key: u64, rank: usize, most: usize) -> [Vec<usize>; 3] {
        let ranks = self.memory.len() / 3;
        let sent_by = |sender: usize| -> Vec<usize> {
            let mut random = ChaCha8Rng::seed_from_u64(self.host_key.unwrap_or(data_key));
            random.set_stream(sender as u64);
            let count =
                |_| [0, most, random.random_range(0..=most)][random.random_range(0..4).min(2)];
            (0..ranks).map(count).collect()
        };
        let to_rank = |counts: Vec<usize>| (counts[rank], counts[..rank].iter().sum::<usize>());
        let (received, starts) = (0..ranks).map(sent_by).map(to_rank).unzip();
        [sent_by(rank), received, starts]
    }

    /// The first two runs.
    pub fn on_device(&self) -> Result<[DeviceSlice<'a, i64>; 2]> {
        let ranks = self.memory.len() / 3;
        Ok([self.memory.slice(..ranks)?, self.memory.slice(ranks..2 * ranks)?])
    }
}
