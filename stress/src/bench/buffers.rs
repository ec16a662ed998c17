//! The rotating operands of a benchmark.

use clap::ValueEnum;
use symheap::{DeviceBuffer, DeviceSlice, Dtype, Error, Result, SymmetricBuffer};

use crate::{
    check::data_key,
    failure::Outcome,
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
    /// Plain device memory that peers have mapped: no copy
    Registered,
    /// Plain device memory: staged in the kernel
    Ordinary,
}

impl Kind {
    pub fn name(self) -> &'static str {
        match self {
            Self::Symmetric => "symmetric",
            Self::Registered => "registered",
            Self::Ordinary => "ordinary",
        }
    }

    /// Runs `body` on a pool of this kind, for messages of up to `max_bytes`. Collective.
    pub fn with_pool<T>(
        self,
        rank: &Rank,
        max_bytes: usize,
        body: impl FnOnce(Pool) -> Outcome<T>,
    ) -> Outcome<T> {
        let (world, bytes) = (rank.communicator.group(), Pool::bytes_for(max_bytes));
        if self == Self::Symmetric {
            let buffer: SymmetricBuffer<u8> = world.alloc(bytes)?;
            let result = body(Pool(buffer.as_slice()))?;
            return Ok(buffer.free().map(|()| result)?);
        }
        let buffer: DeviceBuffer<u8> =
            world.vote("allocate its buffers", rank.runtime.alloc(bytes))?;
        if self == Self::Ordinary {
            return body(Pool(buffer.as_slice()));
        }
        let registration = world.register(&buffer)?;
        if !registration.is_shared() {
            return Err(Error::Unsupported(
                "these ranks cannot map each other's allocations".into(),
            )
            .into());
        }
        let result = body(Pool(registration.as_slice()))?;
        // SAFETY: `body` has returned, and its graphs are gone.
        Ok(unsafe { registration.unregister() }.map(|()| result)?)
    }
}

#[derive(Clone, Copy)]
pub struct Pool<'a>(pub DeviceSlice<'a, u8>);

fn stride(bytes: usize) -> usize {
    (bytes + 2 * GUARD_BYTES).next_multiple_of(ALIGNMENT)
}

impl<'a> Pool<'a> {
    pub fn bytes_for(max_bytes: usize) -> usize {
        ALIGNMENT + 2 * ROTATION * stride(max_bytes)
    }

    /// Trials of random data.
    pub fn trials(self, bytes: usize, dtype: Dtype, seed: u64) -> Result<Vec<Trial<'a>>> {
        let operand = |number: usize| {
            let start = ALIGNMENT + number * stride(bytes);
            Trial::between_guards(
                self.0.slice(start - GUARD_BYTES..start + bytes + GUARD_BYTES)?,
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
