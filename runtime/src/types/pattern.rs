//! The names of the fused patterns.

use std::{fmt, str::FromStr};

use serde::{Deserialize, Serialize};
use symheap_kernels::Quantizer;

use super::{Format, ScaleLayout};

/// What an all-reduce writes. All but the first also write the sum plus the residual.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(into = "&str", try_from = "String")]
#[non_exhaustive]
pub enum Pattern {
    /// The sum alone.
    AllReduce,
    /// The norm.
    Norm,
    /// FP8 by a given scale.
    Fp8,
    /// NVFP4.
    Fp4,
    /// The norm, and FP8 by a given scale.
    NormFp8,
    /// The norm, and NVFP4.
    NormFp4,
    /// FP8 with a scale for each token.
    DynamicFp8,
    /// The same, and the norm.
    NormDynamicFp8,
    /// FP8 with a power of two for each group.
    GroupFp8,
    /// The same, and the norm.
    NormGroupFp8,
}

/// Each pattern, its name, its quantiser, and whether it writes the norm. In the enum's order.
#[rustfmt::skip]
const TABLE: [(Pattern, &str, Option<Quantizer>, bool); 10] = [
    (Pattern::AllReduce,      "kAllReduce",                                       None,                         false),
    (Pattern::Norm,           "kARResidualRMSNorm",                               Some(Quantizer::Unquantized), true),
    (Pattern::Fp8,            "kARResidualRMSNormFP8Quant",                       Some(Quantizer::StaticFp8),   false),
    (Pattern::Fp4,            "kARResidualRMSNormFP4Quant",                       Some(Quantizer::Nvfp4),       false),
    (Pattern::NormFp8,        "kARResidualRMSNormOutFP8Quant",                    Some(Quantizer::StaticFp8),   true),
    (Pattern::NormFp4,        "kARResidualRMSNormOutFP4Quant",                    Some(Quantizer::Nvfp4),       true),
    (Pattern::DynamicFp8,     "kARResidualRMSNormDynamicFP8Quant",                Some(Quantizer::DynamicFp8),  false),
    (Pattern::NormDynamicFp8, "kARResidualRMSNormOutDynamicFP8Quant",             Some(Quantizer::DynamicFp8),  true),
    (Pattern::GroupFp8,       "kARResidualRMSNormPerTokenGroupFP8PackedQuant",    Some(Quantizer::GroupFp8),    false),
    (Pattern::NormGroupFp8,   "kARResidualRMSNormOutPerTokenGroupFP8PackedQuant", Some(Quantizer::GroupFp8),    true),
];

impl Pattern {
    /// Every pattern.
    pub fn all() -> impl Iterator<Item = Self> + Clone {
        TABLE.iter().map(|row| row.0)
    }

    /// The name used in flags and reports, which is FlashInfer's too.
    pub fn name(self) -> &'static str {
        TABLE[self as usize].1
    }

    /// Whether it writes the normalised values.
    pub fn writes_norm(self) -> bool {
        TABLE[self as usize].3
    }

    /// Its quantised format, if any, with whichever of the two options that has.
    pub fn format(self, group_size: usize, layout: ScaleLayout) -> Option<Format> {
        let formats =
            [Format::Fp8, Format::DynamicFp8, Format::GroupFp8(group_size), Format::Fp4(layout)];
        formats.into_iter().find(|format| Some(format.quantizer()) == self.quantizer())
    }

    /// None without an epilogue.
    pub(crate) fn quantizer(self) -> Option<Quantizer> {
        TABLE[self as usize].2
    }

    /// None if the epilogue would write nothing.
    pub(crate) fn of(quantizer: Quantizer, writes_norm: bool) -> Option<Self> {
        Self::all()
            .find(|own| (own.quantizer(), own.writes_norm()) == (Some(quantizer), writes_norm))
    }
}

impl fmt::Display for Pattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for Pattern {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        Self::all().find(|own| own.name().eq_ignore_ascii_case(text.trim())).ok_or_else(|| {
            let names: Vec<_> = Self::all().map(Self::name).collect();
            format!("unknown pattern '{text}'; the patterns are {}", names.join(", "))
        })
    }
}

impl From<Pattern> for &'static str {
    fn from(pattern: Pattern) -> Self {
        pattern.name()
    }
}

impl TryFrom<String> for Pattern {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_read_back_and_say_what_is_written() {
        for pattern in Pattern::all() {
            assert_eq!(pattern.name().to_lowercase().parse(), Ok(pattern));
            assert_eq!(
                pattern.writes_norm(),
                pattern == Pattern::Norm || pattern.name().contains("Out")
            );
        }
    }
}
