//! NVSHMEM's own all-reduce.

use symheap::{Error, Result, Tensor};

use super::library::Library;
use crate::support::context::Rank;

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
