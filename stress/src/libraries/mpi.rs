//! MPI's all-reduce, through the host and in f32, since MPI has no 16-bit floats.

use std::time::Duration;

use symheap::{Error, MpiBootstrap, Result, Tensor};

use super::library::Library;
use crate::{
    oracle::host,
    support::context::{Context, Rank},
};

pub struct Mpi<'a> {
    rank: &'a Rank,
    mpi: MpiBootstrap,
    timeout: Duration,
}

impl<'a> Mpi<'a> {
    pub fn open(rank: &'a Rank, context: &Context) -> Result<Self> {
        let absent = || Error::Unsupported("MPI needs a launcher such as mpirun".into());
        Ok(Self {
            rank,
            mpi: context.job.mpi().cloned().ok_or_else(absent)?,
            // Later than the watchdog, which can name a culprit.
            timeout: context.common.timeout + Duration::from_secs(10),
        })
    }
}

impl Library for Mpi<'_> {
    fn all_reduce(&self, input: Tensor, output: Tensor) -> Result<()> {
        let (stream, dtype) = (&self.rank.stream, input.dtype());
        let terms = host::to_floats(dtype, &stream.download(input.as_bytes())?);
        let sums = self.mpi.sum(terms, self.timeout)?;
        stream.upload(output.as_bytes(), &host::from_floats(dtype, sums))
    }

    fn can_be_captured(&self) -> bool {
        false
    }
}
