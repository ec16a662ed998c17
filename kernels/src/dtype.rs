//! Element types.

use std::{fmt, str::FromStr};

use serde::{Deserialize, Serialize};

/// An element type that collectives can reduce.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Dtype {
    /// bfloat16.
    Bf16,
    /// IEEE binary16.
    Fp16,
    /// IEEE binary32.
    Fp32,
    /// IEEE binary64.
    Fp64,
    /// `i8`.
    Int8,
    /// `u8`.
    Uint8,
    /// `i32`.
    Int32,
    /// `u32`.
    Uint32,
    /// `i64`.
    Int64,
    /// `u64`.
    Uint64,
}

/// For each type: its name, its size, its name in kernels, and its other names.
const ROWS: [(&str, usize, &str, &[&str]); 10] = [
    ("bf16", 2, "Bf16", &["bfloat16"]),
    ("fp16", 2, "F16", &["float16", "half"]),
    ("fp32", 4, "F32", &["float32", "float"]),
    ("fp64", 8, "F64", &["float64", "double"]),
    ("int8", 1, "Integer<signed char>", &[]),
    ("uint8", 1, "Integer<u8>", &[]),
    ("int32", 4, "Integer<int>", &["int"]),
    ("uint32", 4, "Integer<u32>", &[]),
    ("int64", 8, "Integer<long long>", &[]),
    ("uint64", 8, "Integer<u64>", &[]),
];

impl Dtype {
    /// The types that every method and every epilogue takes. [`EVERY`](Self::EVERY) has the others too.
    pub const ALL: &[Self] = &[Self::Bf16, Self::Fp16, Self::Fp32];

    /// Every type.
    pub const EVERY: &[Self] = &[
        Self::Bf16,
        Self::Fp16,
        Self::Fp32,
        Self::Fp64,
        Self::Int8,
        Self::Uint8,
        Self::Int32,
        Self::Uint32,
        Self::Int64,
        Self::Uint64,
    ];

    /// Bytes in one element.
    pub const fn size(self) -> usize {
        ROWS[self as usize].1
    }

    /// The name used in flags and reports.
    pub const fn name(self) -> &'static str {
        ROWS[self as usize].0
    }

    /// Whether it is not an integer.
    pub const fn is_float(self) -> bool {
        matches!(self, Self::Bf16 | Self::Fp16 | Self::Fp32 | Self::Fp64)
    }

    /// Whether a word of all ones is a NaN in it, so that its data can show its own arrival.
    pub const fn has_sentinel(self) -> bool {
        matches!(self, Self::Bf16 | Self::Fp16 | Self::Fp32)
    }

    pub(crate) const fn cuda_name(self) -> &'static str {
        ROWS[self as usize].2
    }
}

impl fmt::Display for Dtype {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for Dtype {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let wanted = text.trim().to_ascii_lowercase();
        let is_meant =
            |own: &Self| own.name() == wanted || ROWS[*own as usize].3.contains(&&*wanted);
        Self::EVERY.iter().copied().find(is_meant).ok_or_else(|| {
            let names = ROWS.map(|row| row.0).join(", ");
            format!("unknown type '{text}'; the types are {names}")
        })
    }
}
