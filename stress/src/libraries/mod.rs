//! Other libraries' all-reduces, to time and check against. Their waits cannot be ended, so
//! callers run them under the watchdog.

mod mpi;
mod nccl;

use symheap::{Error, Result, Tensor};

pub use self::{mpi::Mpi, nccl::Nccl};
use crate::session::Rank;

pub trait Library {
    /// Queues a sum over all ranks on the rank's stream.
    fn all_reduce(&self, input: Tensor, output: Tensor) -> Result<()>;

    /// Whether its calls can go into a graph.
    fn can_be_captured(&self) -> bool {
        true
    }
}

/// NVSHMEM's own `sum_reduce_on_stream`. It takes symmetric operands only.
pub struct Nvshmem<'a>(&'a Rank);

impl<'a> Nvshmem<'a> {
    pub fn open(rank: &'a Rank) -> Result<Self> {
        let obstacle = rank.runtime.why_no_nvshmem_collectives();
        obstacle.map_or(Ok(Self(rank)), |why| Err(Error::Unsupported(why)))
    }
}

impl Library for Nvshmem<'_> {
    fn all_reduce(&self, input: Tensor, output: Tensor) -> Result<()> {
        self.0.runtime.nvshmem_reduce(input, output, &self.0.stream)
    }
}
