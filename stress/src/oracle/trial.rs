//! One call's operands, and what to expect of it.

use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use symheap::{AllReduce, DeviceSlice, Dtype, Result, Tensor};

use super::{
    epilogue::{EpilogueConfig, Fused, Operand},
    tolerance::Tolerance,
};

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
    pub input: Tensor<'a>,
    pub output: Tensor<'a>,
    pub fused: Option<Fused<'a>>,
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
        Ok(Self { input, output, fused, key, data: Data::Random, tolerance: Tolerance::Exact })
    }

    pub fn call(&self) -> AllReduce<'a> {
        let call = AllReduce::new(self.input, self.output);
        self.fused.map_or(call, |fused| call.epilogue(fused.epilogue()))
    }

    pub fn tolerance(&self) -> Tolerance {
        if self.data == Data::Integers { Tolerance::Exact } else { self.tolerance }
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
