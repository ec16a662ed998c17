//! What a library must offer to be compared with.

use symheap::{Result, Tensor};

pub trait Library {
    /// Queues a sum over all ranks on the rank's stream.
    fn all_reduce(&self, input: Tensor, output: Tensor) -> Result<()>;

    /// Whether its calls can go into a graph.
    fn can_be_captured(&self) -> bool {
        true
    }
}
