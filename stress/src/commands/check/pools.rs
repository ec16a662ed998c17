//! Memory for a batch of calls. Each has operands of its own, so all can be checked afterwards.

use symheap::{DeviceBuffer, DeviceSlice, Result, SymmetricBuffer};

use super::schedule::{Case, Place};
use crate::{
    oracle::{
        collective::Kind,
        device::MAX_TRIALS,
        epilogue::{Fused, Operand},
        splits::Splits,
        trial::{BumpAllocator, Trial},
    },
    support::context::Rank,
};

const VECTOR_BYTES: usize = 16;

pub struct Pools {
    symmetric: SymmetricBuffer<u8>,
    ordinary: DeviceBuffer<u8>,
    rank: usize,
    ranks: usize,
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
        Ok(Self {
            symmetric: world.alloc(bytes)?,
            ordinary,
            rank: world.rank(),
            ranks: world.size(),
        })
    }

    /// Trials for as many of `cases` as fit together, from the first on.
    pub fn lay_out(&self, cases: &[Case]) -> Result<Vec<Trial<'_>>> {
        let mut pools =
            [self.ordinary.as_slice(), self.symmetric.as_slice()].map(BumpAllocator::new);
        let mut trials = Vec::new();
        // The oracles of the others launch kernels for each trial, and some calls are several.
        let is_plain =
            |case: &Case| case.epilogue.is_none() && case.collective.is_plain_sum(case.dtype);
        let most = if !cases.iter().all(is_plain) { MAX_TRIALS / 4 } else { MAX_TRIALS };
        for case in cases.iter().take(most) {
            let count = case.count * case.collective.kind.most_slices(self.ranks);
            let needed = Trial::footprint(count, case.dtype, case.epilogue.map(|own| own.setting))
                + BumpAllocator::footprint(Splits::bytes_for(self.ranks));
            if pools.iter().any(|pool| pool.room() < needed) {
                break;
            }
            trials.push(self.trial(case, &mut pools)?);
        }
        Ok(trials)
    }

    fn trial<'a>(&self, case: &Case, pools: &mut [BumpAllocator<'a>; 2]) -> Result<Trial<'a>> {
        let Case { collective, count, dtype, data, .. } = *case;
        let mut take = |Place { symmetric, skew }, bytes, unit| {
            let skew = if symmetric { skew } else { skew * (self.rank + 1) };
            pools[usize::from(symmetric)].take(bytes, skew * unit % VECTOR_BYTES)
        };
        let slice = count * dtype.size();
        let [of_input, of_output] = collective.kind.slices(self.ranks).map(|slices| slices * slice);
        let (input, output) = match case.output {
            Some(place) => {
                (take(case.input, of_input, dtype.size())?, take(place, of_output, dtype.size())?)
            }
            None => {
                let all = take(case.input, of_input.max(of_output), dtype.size())?;
                // A slice of its own is another range on each rank.
                let own =
                    || all.slice(self.rank * slice..)?.slice(..slice).map(DeviceSlice::as_ordinary);
                match collective.kind {
                    Kind::AllGather => (own()?, all),
                    Kind::ReduceScatter => (all, own()?),
                    _ => (all, all),
                }
            }
        };
        let splits = (collective.kind == Kind::AllToAllV).then(|| {
            let memory =
                take(Place { symmetric: false, skew: 0 }, Splits::bytes_for(self.ranks), 1)?;
            memory.cast().map(|memory| Splits { memory, host_key: case.host_counts })
        });
        let fused = case.epilogue.map(|own| {
            let place = |skew| Place { symmetric: false, skew };
            Fused::new(own.setting, input.typed(dtype)?, |operand, bytes| match operand {
                Operand::Residual if own.updates_residual && case.output.is_some() => Ok(output),
                Operand::NormOut if own.overwrites_input && case.output.is_some() => Ok(input),
                // Peers write it, if it is symmetric.
                Operand::NormOut if own.setting.is_sharded => take(case.input, bytes, dtype.size()),
                Operand::Notes | Operand::RowOf | Operand::ExpertWeight => take(place(0), bytes, 1),
                Operand::QuantOut | Operand::ScaleOut => take(place(own.skew), bytes, 1),
                _ => take(place(own.skew), bytes, dtype.size()),
            })
        });
        let trial = Trial::new(collective, count, [input.typed(dtype)?, output.typed(dtype)?]);
        Ok(Trial { fused: fused.transpose()?, splits: splits.transpose()?, data, ..trial })
    }
}
