//! One call's operands, and what to expect of it.

use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use symheap::{AllReduce, Counts, DeviceSlice, Dtype, Reduction, Result, Tensor, Transfer};

use super::{
    collective::{Collective, Kind},
    epilogue::{EpilogueConfig, Fused, Operand},
    splits::Splits,
    tolerance::Tolerance,
};
use crate::support::context::Rank;

/// Poisoned bytes on each side of an output.
pub const GUARD_BYTES: usize = 32;
/// Operands start on such a boundary, as an allocator's would.
const ALIGNMENT: usize = 512;

/// What the inputs look like.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Data {
    /// Both signs, over sixteen powers of two.
    Random,
    /// Small, so that any method must be exact.
    Integers,
    /// Zeros, subnormals, infinities, NaNs and cancelling pairs among random values.
    Special,
    /// (rank + 1) / 10.
    Constant,
}

/// Its outputs must lie between guards.
#[derive(Clone, Copy)]
pub struct Trial<'a> {
    pub collective: Collective,
    /// The elements of one slice.
    pub count: usize,
    pub input: Tensor<'a>,
    pub output: Tensor<'a>,
    pub fused: Option<Fused<'a>>,
    /// Those of an `all_to_all_v`.
    pub splits: Option<Splits<'a>>,
    /// With the rank and the index, it fixes every element.
    pub key: u64,
    pub data: Data,
    pub tolerance: Tolerance,
}

impl<'a> Trial<'a> {
    /// The memory that [`allocate`](Self::allocate) takes.
    pub fn footprint(count: usize, dtype: Dtype, setting: Option<EpilogueConfig>) -> usize {
        let of_epilogue = |setting: EpilogueConfig| {
            Operand::ALL
                .map(|operand| BumpAllocator::footprint(setting.bytes_of(operand, count, dtype)))
        };
        2 * BumpAllocator::footprint(count * dtype.size())
            + setting.into_iter().flat_map(of_epilogue).sum::<usize>()
    }

    /// Random data, in aligned operands of its own.
    pub fn allocate(
        memory: &mut BumpAllocator<'a>,
        count: usize,
        dtype: Dtype,
        setting: Option<EpilogueConfig>,
        key: u64,
    ) -> Result<Self> {
        let mut tensor = || memory.take(count * dtype.size(), 0)?.typed(dtype);
        let (input, output) = (tensor()?, tensor()?);
        let fuse = |setting| Fused::new(setting, input, |_, bytes| memory.take(bytes, 0));
        let fused = setting.map(fuse).transpose()?;
        Ok(Self { fused, key, ..Self::new(Collective::SUM, count, [input, output]) })
    }

    /// Random data in these operands, which have slices of `count`.
    pub fn new(collective: Collective, count: usize, [input, output]: [Tensor<'a>; 2]) -> Self {
        let (data, tolerance) = (Data::Random, Tolerance::Exact);
        Self {
            collective,
            count,
            input,
            output,
            fused: None,
            splits: None,
            key: 0,
            data,
            tolerance,
        }
    }

    /// The same, in aligned operands of its own. They take at most the footprint of the larger's count.
    pub fn allocate_for(
        memory: &mut BumpAllocator<'a>,
        collective: Collective,
        (count, dtype): (usize, Dtype),
        ranks: usize,
    ) -> Result<Self> {
        let [input, output] = (collective.kind.slices(ranks))
            .map(|slices| memory.take(slices * count * dtype.size(), 0)?.typed(dtype));
        Ok(Self::new(collective, count, [input?, output?]))
    }

    pub fn is_plain_sum(&self) -> bool {
        self.collective.is_plain_sum(self.input.dtype())
    }

    /// Those of the larger operand.
    pub fn bytes(&self) -> usize {
        self.input.as_bytes().len().max(self.output.as_bytes().len())
    }

    /// Queues its collective. An all-reduce is as [`call`](Self::call) gives it.
    pub fn issue(&self, Rank { communicator, stream, .. }: &Rank) -> Result<()> {
        let Self { input, output, collective: Collective { kind, reduction, root }, .. } = *self;
        let (from, to, group) = (input.as_bytes(), output.as_bytes(), communicator.group());
        let (rank, ranks, size) = (group.rank(), group.size(), input.dtype().size());
        match (kind, self.splits) {
            (Kind::AllReduce, _) => communicator.all_reduce(&self.call(), stream).map(drop),
            (Kind::AllGather, _) => communicator.all_gather(from, to, stream),
            (Kind::ReduceScatter, _) => {
                communicator.reduce_scatter_with(input, output, reduction, stream)
            }
            (Kind::Broadcast, _) => communicator.broadcast(from, to, root, stream),
            (Kind::Reduce, _) => communicator.reduce(input, output, root, reduction, stream),
            (Kind::SendRecv, _) => {
                let [next, previous] = [1, ranks - 1].map(|step| (rank + step) % ranks);
                communicator
                    .transfer(&[Transfer::send(from, next), Transfer::recv(to, previous)], stream)
            }
            (Kind::AllToAll | Kind::AllToAllV, None) => communicator.all_to_all(from, to, stream),
            (_, Some(splits @ Splits { host_key: None, .. })) => {
                let [sent, received] = splits.on_device()?.map(|own| Counts::DeviceRows(own, size));
                communicator.all_to_all_v(from, sent, to, received, stream)
            }
            (_, Some(splits)) => {
                let in_bytes = |counts: Vec<usize>| Vec::from_iter(counts.iter().map(|n| n * size));
                let [sent, received, _] = splits.table(self.key, rank, self.count).map(in_bytes);
                communicator.all_to_all_v(
                    from,
                    Counts::Host(&sent),
                    to,
                    Counts::Host(&received),
                    stream,
                )
            }
        }
    }

    pub fn call(&self) -> AllReduce<'a> {
        let call = AllReduce::new(self.input, self.output).reduction(self.collective.reduction);
        self.fused.map_or(call, |fused| call.epilogue(fused.epilogue()))
    }

    pub fn tolerance(&self) -> Tolerance {
        let is_sum = self.collective.reduction == Reduction::Sum;
        // Experts' rows are always random.
        let is_routed = self.fused.is_some_and(|fused| fused.setting.routing.is_some());
        if self.data == Data::Integers && is_sum && !is_routed {
            Tolerance::Exact
        } else {
            self.tolerance
        }
    }
}

/// The [`Trial::key`] of a call.
pub fn data_key(seed: u64, call: u64) -> u64 {
    let mut random = ChaCha8Rng::seed_from_u64(!seed);
    random.set_stream(call);
    random.random()
}

/// `guarded` without the guard bytes at its ends.
pub fn between_guards(guarded: DeviceSlice<'_, u8>) -> Result<DeviceSlice<'_, u8>> {
    guarded.slice(GUARD_BYTES..guarded.len().saturating_sub(GUARD_BYTES))
}

/// Cuts operands from one piece of memory, with guards between them.
pub struct BumpAllocator<'a> {
    rest: DeviceSlice<'a, u8>,
}

impl<'a> BumpAllocator<'a> {
    pub fn new(memory: DeviceSlice<'a, u8>) -> Self {
        Self { rest: memory }
    }

    pub fn footprint(bytes: usize) -> usize {
        ALIGNMENT + (bytes + 2 * GUARD_BYTES).next_multiple_of(ALIGNMENT)
    }

    pub fn room(&self) -> usize {
        self.rest.len()
    }

    /// `skew`, up to a guard's length, moves it off its boundary.
    pub fn take(&mut self, bytes: usize, skew: usize) -> Result<DeviceSlice<'a, u8>> {
        let taken = self.rest.slice(ALIGNMENT + skew..)?.slice(..bytes);
        self.rest = self.rest.slice(Self::footprint(bytes)..)?;
        taken
    }
}
