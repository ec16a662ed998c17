//! The rotating operands of a benchmark.

use clap::ValueEnum;
use symheap::{DeviceBuffer, DeviceSlice, Dtype, Result, SymmetricBuffer};

use crate::{
    check::data_key,
    oracle::{
        Tolerance,
        device::{Data, GUARD_BYTES, Trial},
    },
    session::Rank,
};

/// Calls rotate over this many inputs and outputs, so that none finds its data left in a cache.
const ROTATION: usize = 4;
/// Operands start on such a boundary, as an allocator's would.
const ALIGNMENT: usize = 512;

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Kind {
    /// In the symmetric heap: no copy
    Symmetric,
    /// Plain device memory: staged in the kernel
    Ordinary,
}

impl Kind {
    pub fn name(self) -> &'static str {
        match self {
            Self::Symmetric => "symmetric",
            Self::Ordinary => "ordinary",
        }
    }

    /// The symmetric heap that messages of up to `max_bytes` need.
    pub fn heap_bytes(self, max_bytes: usize) -> usize {
        if self == Self::Symmetric { pool_bytes(max_bytes) } else { 0 }
    }
}

fn stride(bytes: usize) -> usize {
    (bytes + 2 * GUARD_BYTES).next_multiple_of(ALIGNMENT)
}

fn pool_bytes(max_bytes: usize) -> usize {
    ALIGNMENT + 2 * ROTATION * stride(max_bytes)
}

pub enum Buffers {
    Symmetric(SymmetricBuffer<u8>),
    Ordinary(DeviceBuffer<u8>),
}

impl Buffers {
    /// Collective.
    pub fn new(rank: &Rank, kind: Kind, max_bytes: usize) -> Result<Self> {
        let (world, bytes) = (rank.communicator.group(), pool_bytes(max_bytes));
        match kind {
            Kind::Symmetric => world.alloc(bytes).map(Self::Symmetric),
            Kind::Ordinary => {
                world.vote("allocate its buffers", rank.runtime.alloc(bytes)).map(Self::Ordinary)
            }
        }
    }

    fn pool(&self) -> DeviceSlice<'_, u8> {
        match self {
            Self::Symmetric(buffer) => buffer.as_slice(),
            Self::Ordinary(buffer) => buffer.as_slice(),
        }
    }

    /// Trials of random data, which expect exact sums.
    pub fn trials(&self, bytes: usize, dtype: Dtype, seed: u64) -> Result<Vec<Trial<'_>>> {
        let operand = |number: usize| {
            let start = ALIGNMENT + number * stride(bytes);
            Trial::between_guards(
                self.pool().slice(start - GUARD_BYTES..start + bytes + GUARD_BYTES)?,
                dtype,
            )
        };
        let trial = |at: usize| {
            let (input, output) = (operand(2 * at)?, operand(2 * at + 1)?);
            let key = data_key(seed, (bytes + at) as u64);
            Ok(Trial { input, output, key, data: Data::Random, tolerance: Tolerance::Exact })
        };
        (0..ROTATION).map(trial).collect()
    }
}
