//! The rotating operands of a benchmark.

use clap::ValueEnum;
use symheap::{DeviceBuffer, DeviceSlice, Dtype, Error, Result, SymmetricBuffer};

use crate::{
    oracle::{
        collective::Collective,
        epilogue::EpilogueConfig,
        trial::{BumpAllocator, Trial, data_key},
    },
    support::{context::Rank, failure::Outcome},
};

/// Calls rotate over this many sets of operands, so that none finds its data left in a cache.
const ROTATION: usize = 4;
/// The inputs of all sets need not be more than this, which is several times any GPU's cache.
const ROTATED_BYTES: usize = 512 << 20;
/// The many operands of a fused call of this size outgrow any cache by themselves.
const UNCACHED_FUSED_BYTES: usize = 64 << 20;
/// Pooled buffers start at so many places, this far apart, as PyTorch's blocks can.
const POOL_PLACES: usize = 8;
const POOL_SKEW_BYTES: usize = 512;

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum BufferKind {
    /// In the symmetric heap: no copy
    Symmetric,
    /// In the heap, at another place on each rank: no copy
    Pooled,
    /// Plain device memory that peers have mapped: no copy
    Registered,
    /// Plain device memory: staged in the kernel
    Ordinary,
}

impl BufferKind {
    pub fn name(self) -> &'static str {
        match self {
            Self::Symmetric => "symmetric",
            Self::Pooled => "pooled",
            Self::Registered => "registered",
            Self::Ordinary => "ordinary",
        }
    }

    pub fn is_in_heap(self) -> bool {
        matches!(self, Self::Symmetric | Self::Pooled)
    }

    /// Runs `body` on `bytes` of this kind. Collective.
    pub fn with_pool<T>(
        self,
        rank: &Rank,
        bytes: usize,
        body: impl FnOnce(DeviceSlice<u8>) -> Outcome<T>,
    ) -> Outcome<T> {
        let world = rank.communicator.group();
        if self.is_in_heap() {
            let skew = if self == Self::Pooled { POOL_SKEW_BYTES } else { 0 };
            let start = |rank: usize| rank % POOL_PLACES * skew;
            let buffer: SymmetricBuffer<u8> = world.alloc(bytes + start(POOL_PLACES - 1))?;
            let own = buffer.as_slice().slice(start(world.rank())..)?.slice(..bytes)?;
            let result = body(if self == Self::Pooled { own.as_pooled() } else { own })?;
            return Ok(buffer.free().map(|()| result)?);
        }
        let buffer: DeviceBuffer<u8> =
            world.vote("allocate its buffers", rank.runtime.alloc(bytes))?;
        if self == Self::Ordinary {
            return body(buffer.as_slice());
        }
        let registration = world.register(&buffer)?;
        if !registration.is_shared() {
            return Err(Error::Unsupported(
                "these ranks cannot map each other's allocations".into(),
            )
            .into());
        }
        let result = body(registration.as_slice())?;
        // SAFETY: `body` has returned, and its graphs are gone.
        Ok(unsafe { registration.unregister() }.map(|()| result)?)
    }
}

/// What is timed.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Workload {
    pub collective: Collective,
    /// The elements of one slice, and the slices of the larger operand.
    pub count: usize,
    pub slices: usize,
    pub dtype: Dtype,
    pub setting: Option<EpilogueConfig>,
}

impl Workload {
    pub fn plain(bytes: usize, dtype: Dtype) -> Self {
        Self {
            collective: Collective::SUM,
            count: bytes / dtype.size(),
            slices: 1,
            dtype,
            setting: None,
        }
    }

    pub fn bytes(&self) -> usize {
        self.slices * self.count * self.dtype.size()
    }

    fn rotation(&self) -> usize {
        match self.setting {
            Some(_) if self.bytes() >= UNCACHED_FUSED_BYTES => 1,
            _ => (ROTATED_BYTES / self.bytes().max(1)).clamp(1, ROTATION),
        }
    }

    pub fn pool_bytes(&self) -> usize {
        self.rotation() * Trial::footprint(self.slices * self.count, self.dtype, self.setting)
    }

    /// Trials of random data.
    pub fn trials<'a>(&self, pool: DeviceSlice<'a, u8>, seed: u64) -> Result<Vec<Trial<'a>>> {
        let mut memory = BumpAllocator::new(pool);
        let keys = (0..self.rotation()).map(|at| data_key(seed, (self.bytes() + at) as u64));
        let Self { collective, count, slices, dtype, setting } = *self;
        let trial = |key| match setting {
            Some(_) => Trial::allocate(&mut memory, count, dtype, setting, key),
            None => Ok(Trial {
                key,
                ..Trial::allocate_for(&mut memory, collective, (count, dtype), slices)?
            }),
        };
        keys.map(trial).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_large_message_needs_room_for_one_input_and_one_output() {
        let copies = |bytes: usize| Workload::plain(bytes, Dtype::Bf16).pool_bytes() / bytes;
        assert_eq!([1 << 20, 128 << 20, 256 << 20, 8 << 30].map(copies), [8, 8, 4, 2]);
    }
}
