//! What a library must offer to be compared with.

use symheap::{Error, Result, Tensor};

use crate::oracle::trial::Trial;

pub trait Library {
    /// Queues a sum over all ranks on the rank's stream.
    fn all_reduce(&self, input: Tensor, output: Tensor) -> Result<()>;

    /// Whether it is compared on more than sums of bf16, fp16 and fp32 by all-reduce.
    fn has_every_collective(&self) -> bool {
        false
    }

    /// Queues the trial's collective.
    fn issue(&self, trial: &Trial) -> Result<()> {
        if !trial.is_plain_sum() {
            return Err(Error::Unsupported(format!("it is not compared on {}", trial.collective)));
        }
        self.all_reduce(trial.input, trial.output)
    }

    /// Whether its calls can go into a graph.
    fn can_be_captured(&self) -> bool {
        true
    }
}
