//! DLPack's structs.

use std::ffi::{CStr, c_void};

use symheap::Dtype;

use crate::error::{Outcome, invalid};

pub const PLAIN_CAPSULE: &CStr = c"dltensor";
pub const VERSIONED_CAPSULE: &CStr = c"dltensor_versioned";
pub const READ_ONLY: u64 = 1;

#[repr(C)]
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Device {
    pub kind: i32,
    pub ordinal: i32,
}

impl Device {
    pub const CPU: Self = Self { kind: 1, ordinal: 0 };

    pub fn cuda(ordinal: usize) -> Self {
        Self { kind: 2, ordinal: ordinal as i32 }
    }

    pub fn name(self) -> String {
        match self.kind {
            1 => "the CPU".into(),
            2 => format!("cuda:{}", self.ordinal),
            other => format!("DLPack's device type {other}"),
        }
    }
}

#[repr(C)]
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct DataType {
    pub code: u8,
    pub bits: u8,
    pub lanes: u16,
}

/// A `DataType`'s code and bits, as Python passes them.
pub type Code = (u8, u8);

impl DataType {
    pub fn of((code, bits): Code) -> Self {
        Self { code, bits, lanes: 1 }
    }

    pub fn bytes(self) -> usize {
        (usize::from(self.bits) * usize::from(self.lanes)).div_ceil(8)
    }

    pub fn reducible(self) -> Option<Dtype> {
        match (self.code, self.bits, self.lanes) {
            (4, 16, 1) => Some(Dtype::Bf16),
            (2, 16, 1) => Some(Dtype::Fp16),
            (2, 32, 1) => Some(Dtype::Fp32),
            (2, 64, 1) => Some(Dtype::Fp64),
            (0, 8, 1) => Some(Dtype::Int8),
            (1, 8, 1) => Some(Dtype::Uint8),
            (0, 32, 1) => Some(Dtype::Int32),
            (1, 32, 1) => Some(Dtype::Uint32),
            (0, 64, 1) => Some(Dtype::Int64),
            (1, 64, 1) => Some(Dtype::Uint64),
            _ => None,
        }
    }

    /// The same, or else the refusal of the argument that has this type.
    pub fn reducible_as(self, argument: &str) -> Outcome<Dtype> {
        self.reducible().ok_or_else(|| {
            let reason = format!(
                "it is {}, but reductions take floats of 16, 32 or 64 bits, and integers of 8, 32 \
                 or 64",
                self.name()
            );
            invalid(argument, reason)
        })
    }

    pub fn name(self) -> String {
        let family = ["int", "uint", "float", "handle", "bfloat", "complex", "bool"];
        format!("{}{}", family.get(usize::from(self.code)).unwrap_or(&"float"), self.bits)
    }
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct RawTensor {
    pub data: *mut c_void,
    pub device: Device,
    pub rank: i32,
    pub dtype: DataType,
    pub shape: *const i64,
    /// In elements; null means row-major.
    pub strides: *const i64,
    pub byte_offset: u64,
}

#[repr(C)]
pub struct Plain {
    pub tensor: RawTensor,
    pub context: *mut c_void,
    pub deleter: unsafe extern "C" fn(*mut Self),
}

#[repr(C)]
pub struct Versioned {
    pub version: [u32; 2],
    pub context: *mut c_void,
    pub deleter: unsafe extern "C" fn(*mut Self),
    pub flags: u64,
    pub tensor: RawTensor,
}
