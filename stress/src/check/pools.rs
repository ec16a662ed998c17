//! Memory for a batch of calls. Each has operands of its own, so all can be checked afterwards.

use symheap::{DeviceBuffer, Result, SymmetricBuffer, Tensor};

use super::schedule::{Case, Place};
use crate::{
    oracle::device::{GUARD_BYTES, MAX_TRIALS, Trial},
    session::Rank,
};

const VECTOR_BYTES: usize = 16;

pub struct Pools {
    symmetric: SymmetricBuffer<u8>,
    ordinary: DeviceBuffer<u8>,
    rank: usize,
}

/// Room for an operand of `bytes`, its guards and its skew.
fn footprint(bytes: usize) -> usize {
    (bytes + 2 * GUARD_BYTES + VECTOR_BYTES).next_multiple_of(VECTOR_BYTES)
}

impl Pools {
    /// The size of each pool: at least one call's worth, and enough for most queues of a hundred.
    pub fn bytes_for(max_bytes: usize) -> usize {
        (32 * footprint(max_bytes)).clamp(1 << 20, 256 << 20).max(2 * footprint(max_bytes))
    }

    /// Collective.
    pub fn new(rank: &Rank, bytes: usize) -> Result<Self> {
        let world = rank.communicator.group();
        let ordinary = world.vote("allocate its buffers", rank.runtime.alloc(bytes))?;
        Ok(Self { symmetric: world.alloc(bytes)?, ordinary, rank: world.rank() })
    }

    /// The input and output of as many of `cases` as fit together, from the first on.
    pub fn lay_out(&self, cases: &[Case]) -> Result<Vec<(Tensor<'_>, Tensor<'_>)>> {
        let pools = [self.ordinary.as_slice(), self.symmetric.as_slice()];
        let mut used = [0; 2];
        let mut operands = Vec::new();
        for case in cases.iter().take(MAX_TRIALS) {
            let bytes = case.count * case.dtype.size();
            let mut take = |Place { symmetric, skew }| {
                let skew = if symmetric { skew } else { skew * (self.rank + 1) };
                let used = &mut used[usize::from(symmetric)];
                let start = *used + skew * case.dtype.size() % VECTOR_BYTES;
                *used += footprint(bytes);
                let pool = pools[usize::from(symmetric)];
                (*used <= pool.len()).then(|| {
                    Trial::between_guards(
                        pool.slice(start..start + bytes + 2 * GUARD_BYTES)?,
                        case.dtype,
                    )
                })
            };
            let Some(input) = take(case.input).transpose()? else { break };
            let output = case.output.map_or(Some(Ok(input)), take).transpose()?;
            let Some(output) = output else { break };
            operands.push((input, output));
        }
        Ok(operands)
    }
}
