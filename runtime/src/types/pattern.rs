//! The names of the fused patterns.

use std::{fmt, str::FromStr};

use serde::{Deserialize, Serialize};
use symheap_kernels::Quantizer;

use super::{Format, ScaleLayout};

/// What an all-reduce writes. Those with a residual also write the sum plus that.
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
    /// The norm of the sum itself.
    NormWithoutResidual,
    /// MXFP8.
    Mxfp8,
    /// The norm, and MXFP8.
    NormMxfp8,
    /// The norm, of a sum whose input comes from a MoE finalize.
    MoeNorm,
}

// A format of each kind. Its options do not matter here.
const FP8: Option<Format> = Some(Format::Fp8);
const DYNAMIC: Option<Format> = Some(Format::DynamicFp8);
const GROUPS: Option<Format> = Some(Format::GroupFp8(0));
const FP4: Option<Format> = Some(Format::Fp4(ScaleLayout::Linear));
const MXFP8: Option<Format> = Some(Format::Mxfp8(ScaleLayout::Linear));

/// Each pattern, its name, its format, and whether it writes the norm. In the enum's order.
#[rustfmt::skip]
const TABLE: [(Pattern, &str, Option<Format>, bool); 14] = [
    (Pattern::AllReduce,           "kAllReduce",                                       None,    false),
    (Pattern::Norm,                "kARResidualRMSNorm",                               None,    true),
    (Pattern::Fp8,                 "kARResidualRMSNormFP8Quant",                       FP8,     false),
    (Pattern::Fp4,                 "kARResidualRMSNormFP4Quant",                       FP4,     false),
    (Pattern::NormFp8,             "kARResidualRMSNormOutFP8Quant",                    FP8,     true),
    (Pattern::NormFp4,             "kARResidualRMSNormOutFP4Quant",                    FP4,     true),
    (Pattern::DynamicFp8,          "kARResidualRMSNormDynamicFP8Quant",                DYNAMIC, false),
    (Pattern::NormDynamicFp8,      "kARResidualRMSNormOutDynamicFP8Quant",             DYNAMIC, true),
    (Pattern::GroupFp8,            "kARResidualRMSNormPerTokenGroupFP8PackedQuant",    GROUPS,  false),
    (Pattern::NormGroupFp8,        "kARResidualRMSNormOutPerTokenGroupFP8PackedQuant", GROUPS,  true),
    (Pattern::NormWithoutResidual, "kARRMSNorm",                                       None,    true),
    (Pattern::Mxfp8,               "kARResidualRMSNormMXFP8Quant",                     MXFP8,   false),
    (Pattern::NormMxfp8,           "kARResidualRMSNormOutMXFP8Quant",                  MXFP8,   true),
    (Pattern::MoeNorm,             "kMoEFinalizeARResidualRMSNorm",                    None,    true),
];

impl Pattern {
    /// Every pattern.
    pub fn all() -> impl Iterator<Item = Self> + Clone {
        TABLE.iter().map(|row| row.0)
    }

    /// The name used in flags and reports, in FlashInfer's style.
    pub fn name(self) -> &'static str {
        TABLE[self as usize].1
    }

    /// Whether it writes the normalised values.
    pub fn writes_norm(self) -> bool {
        TABLE[self as usize].3
    }

    /// Whether it adds a residual, and writes the result of that.
    pub fn has_residual(self) -> bool {
        !matches!(self, Self::AllReduce | Self::NormWithoutResidual)
    }

    /// Its quantised format, if any, with whichever of the two options that has.
    pub fn format(self, group_size: usize, layout: ScaleLayout) -> Option<Format> {
        TABLE[self as usize].2.map(|format| format.with_options(group_size, layout))
    }

    /// None without an epilogue.
    pub(crate) fn quantizer(self) -> Option<Quantizer> {
        let format = TABLE[self as usize].2;
        (self != Self::AllReduce).then(|| format.map_or(Quantizer::Unquantized, Format::quantizer))
    }

    /// That of a residual and a norm with these outputs. None if it would write nothing.
    pub(crate) fn of(format: Option<Format>, writes_norm: bool) -> Option<Self> {
        let kind = format.map(|format| format.with_options(0, ScaleLayout::Linear));
        TABLE[1..].iter().find(|row| (row.2, row.3) == (kind, writes_norm)).map(|row| row.0)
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
                pattern.name().ends_with("RMSNorm") || pattern.name().contains("Out")
            );
            assert_eq!(pattern.has_residual(), pattern.name().contains("Residual"));
        }
    }
}
