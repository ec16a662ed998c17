//! The random schedules of `stress all-gather`. They follow from the seed alone, so all ranks draw the same.

use std::time::Duration;

use rand::{Rng, SeedableRng, seq::IndexedRandom};
use rand_chacha::ChaCha8Rng;
use symheap::Dtype;

use crate::oracle::{slices::Contents, trial::Data};

/// A larger batch is more than one of the communicator's calls.
const LARGEST_BATCH: usize = 8;
const LONGEST_DELAY: Duration = Duration::from_millis(1);

/// What happens within one session, after which it ends.
#[derive(Clone, Debug, PartialEq)]
pub enum Step {
    /// A batch; of one tensor, through the single call unless `is_batched`.
    Call { tensors: Vec<Contents>, is_in_place: bool, is_batched: bool },
    /// Waits for the handle of the session's nth call, and checks its results.
    Fetch(usize),
    /// This rank's stream is late.
    Delay(usize, Duration),
}

pub struct Schedule {
    pub seed: u64,
    pub ranks: usize,
    pub calls: usize,
    /// In a session.
    pub most_tensors: usize,
    /// The size of a gather's input, or of a reduce-scatter's.
    pub bytes: usize,
    pub dtypes: Vec<Dtype>,
    /// Leaves out what could hide a planted fault: empty tensors, NaNs, results that nobody fetches.
    pub exposes_faults: bool,
}

impl Schedule {
    /// The sessions of one iteration.
    pub fn draw(&self, iteration: u64, scatters: bool) -> Vec<Vec<Step>> {
        let mut random = ChaCha8Rng::seed_from_u64(self.seed);
        random.set_stream(2 * iteration + u64::from(scatters));
        let mut calls_left = self.calls;
        std::iter::from_fn(|| {
            (calls_left > 0).then(|| self.context(&mut random, scatters, &mut calls_left))
        })
        .collect()
    }

    fn context(
        &self,
        random: &mut ChaCha8Rng,
        scatters: bool,
        calls_left: &mut usize,
    ) -> Vec<Step> {
        let (mut steps, mut pending, mut calls) = (Vec::new(), Vec::new(), 0);
        let mut room = if random.random_bool(0.7) {
            self.most_tensors
        } else {
            random.random_range(1..=self.most_tensors)
        };
        loop {
            if random.random_bool(0.2) {
                steps.push(Step::Delay(
                    random.random_range(0..self.ranks),
                    LONGEST_DELAY.mul_f64(random.random()),
                ));
            }
            if room > 0 && *calls_left > 0 && (pending.is_empty() || random.random_bool(0.7)) {
                let is_batched = random.random_bool(0.8);
                let size =
                    if is_batched { random.random_range(1..=room.min(LARGEST_BATCH)) } else { 1 };
                let dtype = self.dtypes.choose(random).copied().filter(|_| scatters);
                let tensors = (0..size).map(|_| self.tensor(random, dtype)).collect();
                steps.push(Step::Call { tensors, is_in_place: random.random(), is_batched });
                pending.push(calls);
                (calls, room, *calls_left) = (calls + 1, room - size, *calls_left - 1);
            } else if pending.is_empty() || (random.random_bool(0.05) && !self.exposes_faults) {
                return steps;
            } else {
                steps.push(Step::Fetch(pending.swap_remove(random.random_range(0..pending.len()))));
            }
        }
    }

    /// Half have the full size; the others any, with every scale as likely as any other.
    fn tensor(&self, random: &mut ChaCha8Rng, dtype: Option<Dtype>) -> Contents {
        let (unit, most) = dtype.map_or((1, self.bytes), |dtype| {
            (dtype.size(), self.bytes / self.ranks / dtype.size())
        });
        let count = if random.random() {
            most
        } else {
            ((most + 2) as f64).powf(random.random()) as usize - 1
        };
        let is_special = random.random_bool(0.25) && !self.exposes_faults;
        Contents {
            dtype,
            data: if is_special { Data::Special } else { Data::Random },
            key: random.random(),
            bytes: count.clamp(self.exposes_faults.into(), most) * unit,
            is_foreign: false,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sessions_keep_their_limits_and_fetch_out_of_order() {
        let schedule = Schedule {
            seed: 40,
            ranks: 3,
            calls: 128,
            most_tensors: 4,
            bytes: 1000,
            dtypes: vec![Dtype::Bf16],
            exposes_faults: true,
        };
        let (mut calls, mut reordered) = (0, 0);
        for context in schedule.draw(0, false) {
            let (mut sizes, mut fetches) = (Vec::new(), Vec::new());
            for step in context {
                match step {
                    Step::Call { tensors, .. } => sizes.push(tensors.len()),
                    Step::Fetch(call) => fetches.push(call),
                    Step::Delay(..) => {}
                }
            }
            assert!(sizes.iter().sum::<usize>() <= 4 && fetches.len() == sizes.len());
            (calls, reordered) =
                (calls + sizes.len(), reordered + usize::from(!fetches.is_sorted()));
        }
        assert!(calls == 128 && reordered > 5, "{calls} calls, {reordered} sessions reordered");
    }
}
