//! The types and numbers of NCCL's binary interface. Its releases only add to them.

use std::{
    ffi::{c_int, c_uint, c_void},
    slice,
};

use symheap::{Dtype, Error, Reduction, Result};
use symheap_ffi::{UniqueId, invalid};

/// The release whose host calls this library has, as `ncclGetVersion` gives it.
pub const VERSION: c_int = 2_28_09;

/// `ncclResult_t`.
pub type Status = c_int;
pub const SUCCESS: Status = 0;
pub const SYSTEM_ERROR: Status = 2;
pub const INTERNAL_ERROR: Status = 3;
pub const INVALID_ARGUMENT: Status = 4;
pub const INVALID_USAGE: Status = 5;
pub const REMOTE_ERROR: Status = 6;
pub const IN_PROGRESS: Status = 7;

/// `ncclComm_t`: one of this library's handles, or a pointer of the real NCCL's.
pub type Comm = *mut c_void;
/// `cudaStream_t`.
pub type RawStream = *mut c_void;

/// `ncclUniqueId`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Id(pub [u8; UniqueId::BYTES]);

pub const SPLIT_NO_COLOR: c_int = -1;
/// The flag by which a program promises to use the same offsets in a window on all ranks.
pub const WINDOW_SYMMETRIC: c_int = 1;
pub const SCALAR_ON_DEVICE: c_int = 0;
pub const SCALAR_ON_HOST: c_int = 1;

/// `ncclDataType_t`.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct DataType(c_int);

impl DataType {
    const FP8: [c_int; 2] = [10, 11];

    /// For calls that only move data.
    pub fn size(self) -> Result<usize> {
        if Self::FP8.contains(&self.0) { Ok(1) } else { self.dtype().map(Dtype::size) }
    }

    pub fn dtype(self) -> Result<Dtype> {
        use Dtype::*;
        let known = [Int8, Uint8, Int32, Uint32, Int64, Uint64, Fp16, Fp32, Fp64, Bf16];
        if Self::FP8.contains(&self.0) {
            return Err(Error::Unsupported("symheap moves FP8, but does not reduce it".into()));
        }
        let dtype = usize::try_from(self.0).ok().and_then(|at| known.get(at).copied());
        dtype.ok_or_else(|| invalid("datatype", format!("{} is no ncclDataType_t", self.0)))
    }
}

/// `ncclRedOp_t`: a place in [`REDUCTIONS`], or a larger number for one that the program made.
pub type Op = c_int;
pub const REDUCTIONS: [Reduction; 5] =
    [Reduction::Sum, Reduction::Prod, Reduction::Max, Reduction::Min, Reduction::Avg];

/// What NCCL's growing structs begin with.
#[repr(C)]
struct Header {
    size: usize,
    magic: c_uint,
    version: c_uint,
}

/// A copy of an `ncclConfig_t` or an `ncclCollConfig_t` of any release, aligned as those are.
pub struct Config(Vec<u64>);

impl Config {
    const MAGIC: c_uint = 0xcafe_beef;
    const MAX_BYTES: usize = 4096;
    /// In `ncclConfig_t`.
    const MAX_CTAS_OFFSET: usize = 28;
    /// In `ncclCollConfig_t`.
    const COMPLETION_EVENT_OFFSET: usize = 64;

    /// # Safety
    /// `config` must be null, or readable for the size that it claims.
    pub unsafe fn copy(config: *const c_void) -> Result<Option<Self>> {
        // SAFETY: the caller's promise.
        let Some(header) = (unsafe { config.cast::<Header>().as_ref() }) else { return Ok(None) };
        if header.magic != Self::MAGIC || header.size > Self::MAX_BYTES {
            return Err(invalid("config", "it did not start from NCCL's initializer"));
        }
        // SAFETY: the same. These structs hold pointers, so their sizes are whole words.
        let words = unsafe { slice::from_raw_parts(config.cast(), header.size / size_of::<u64>()) };
        Ok(Some(Self(words.into())))
    }

    pub fn as_ptr(&self) -> *const c_void {
        self.0.as_ptr().cast()
    }

    /// None if it is unset.
    pub fn max_ctas(&self) -> Option<u32> {
        let value = c_int::from_ne_bytes(self.field(Self::MAX_CTAS_OFFSET)?);
        u32::try_from(value).ok().filter(|&blocks| blocks > 0)
    }

    pub fn has_completion_event(&self) -> bool {
        self.field(Self::COMPLETION_EVENT_OFFSET).is_some_and(|own| usize::from_ne_bytes(own) != 0)
    }

    /// None if the program's release had no such field.
    fn field<const BYTES: usize>(&self, offset: usize) -> Option<[u8; BYTES]> {
        bytemuck::cast_slice::<u64, u8>(&self.0).get(offset..)?.first_chunk().copied()
    }
}
