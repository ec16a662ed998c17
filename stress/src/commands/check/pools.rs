//! Memory for a batch of calls. Each has operands of its own, so all can be checked afterwards.

use symheap::{DeviceBuffer, Result, SymmetricBuffer};

use super::schedule::{Case, Place};
use crate::{
    oracle::{
        device::MAX_TRIALS,
        epilogue::{Fused, Operand},
        tolerance::Tolerance,
        trial::{BumpAllocator, Trial},
    },
    support::context::Rank,
};

const VECTOR_BYTES: usize = 16;

pub struct Pools {
    symmetric: SymmetricBuffer<u8>,
    ordinary: DeviceBuffer<u8>,
    rank: usize,
}

impl Pools {
    /// The size of each pool: at least one call's worth, and enough for most queues of a hundred.
    pub fn bytes_for(max_bytes: usize, is_fused: bool) -> usize {
        // The oracle's notes on rows of one element take eight times as much as the rows.
        let operands = if is_fused { 18 } else { 2 };
        let footprint = BumpAllocator::footprint(max_bytes);
        (32 * footprint).clamp(1 << 20, 256 << 20).max(operands * footprint + (1 << 20))
    }

    /// Collective.
    pub fn new(rank: &Rank, bytes: usize) -> Result<Self> {
        let world = rank.communicator.group();
        let ordinary = world.vote("allocate its buffers", rank.runtime.alloc(bytes))?;
        Ok(Self { symmetric: world.alloc(bytes)?, ordinary, rank: world.rank() })
    }

    /// Trials for as many of `cases` as fit together, from the first on.
    pub fn lay_out(&self, cases: &[Case]) -> Result<Vec<Trial<'_>>> {
        let mut pools =
            [self.ordinary.as_slice(), self.symmetric.as_slice()].map(BumpAllocator::new);
        let mut trials = Vec::new();
        // An epilogue's oracle launches kernels of its own.
        let most = if cases.iter().any(|case| case.epilogue.is_some()) {
            MAX_TRIALS / 4
        } else {
            MAX_TRIALS
        };
        for case in cases.iter().take(most) {
            let needed =
                Trial::footprint(case.count, case.dtype, case.epilogue.map(|own| own.setting));
            if pools.iter().any(|pool| pool.room() < needed) {
                break;
            }
            trials.push(self.trial(case, &mut pools)?);
        }
        Ok(trials)
    }

    fn trial<'a>(&self, case: &Case, pools: &mut [BumpAllocator<'a>; 2]) -> Result<Trial<'a>> {
        let Case { count, dtype, data, .. } = *case;
        let mut take = |Place { symmetric, skew }, bytes, unit| {
            let skew = if symmetric { skew } else { skew * (self.rank + 1) };
            pools[usize::from(symmetric)].take(bytes, skew * unit % VECTOR_BYTES)
        };
        let mut tensor = |place| take(place, count * dtype.size(), dtype.size());
        let input = tensor(case.input)?;
        let output = case.output.map_or(Ok(input), tensor)?;
        let fused = case.epilogue.map(|own| {
            let place = |skew| Place { symmetric: false, skew };
            Fused::new(own.setting, input.typed(dtype)?, |operand, bytes| match operand {
                Operand::Residual if own.updates_residual && case.output.is_some() => Ok(output),
                Operand::NormOut if own.overwrites_input && case.output.is_some() => Ok(input),
                Operand::Notes => take(place(0), bytes, 1),
                Operand::QuantOut | Operand::ScaleOut => take(place(own.skew), bytes, 1),
                _ => take(place(own.skew), bytes, dtype.size()),
            })
        });
        let (input, output, fused) =
            (input.typed(dtype)?, output.typed(dtype)?, fused.transpose()?);
        Ok(Trial { input, output, fused, key: 0, data, tolerance: Tolerance::Exact })
    }
}
