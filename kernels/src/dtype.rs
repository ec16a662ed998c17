//! Element types.

use std::{fmt, str::FromStr};

use serde::{Deserialize, Serialize};

/// An element type that collectives can sum.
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
}

impl Dtype {
    /// Every type.
    pub const ALL: &[Self] = &[Self::Bf16, Self::Fp16, Self::Fp32];

    /// Bytes in one element.
    pub const fn size(self) -> usize {
        match self {
            Self::Bf16 | Self::Fp16 => 2,
            Self::Fp32 => 4,
        }
    }

    /// The name used in flags and reports.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Bf16 => "bf16",
            Self::Fp16 => "fp16",
            Self::Fp32 => "fp32",
        }
    }

    pub(crate) const fn cuda_name(self) -> &'static str {
        match self {
            Self::Bf16 => "Bf16",
            Self::Fp16 => "F16",
            Self::Fp32 => "F32",
        }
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
        match text.trim().to_ascii_lowercase().as_str() {
            "bf16" | "bfloat16" => Ok(Self::Bf16),
            "fp16" | "float16" => Ok(Self::Fp16),
            "fp32" | "float32" => Ok(Self::Fp32),
            _ => Err(format!("unknown type '{text}'; the types are bf16, fp16 and fp32")),
        }
    }
}
