//! Quantised formats, and the sizes of their outputs. docs/fused.md has the formulas.

use std::{fmt, str::FromStr};

use symheap_kernels::{
    Quantizer,
    abi::{F32_GROUP_SCALES, GROUP_TILE_SHIFT},
};

use super::{Error, Result};

const FP4_BLOCK: usize = 16;
const MX_BLOCK: usize = 32;
/// In padded layouts, this many scales share a word.
const WORD: usize = 4;

/// Where the scales of NVFP4 and MXFP8 lie.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum ScaleLayout {
    /// Tiles of 128 tokens by 4 scales, as Blackwell's matrix instructions take them.
    #[default]
    Swizzled128x4,
    /// Tiles of 8 tokens by 4 scales.
    Swizzled8x4,
    /// Row by row, without padding.
    Linear,
}

impl ScaleLayout {
    /// Every layout.
    pub const ALL: &[Self] = &[Self::Swizzled128x4, Self::Swizzled8x4, Self::Linear];

    /// The tokens in a tile; 1 without tiles.
    pub fn tile_rows(self) -> usize {
        match self {
            Self::Swizzled128x4 => 128,
            Self::Swizzled8x4 => 8,
            Self::Linear => 1,
        }
    }
}

impl fmt::Display for ScaleLayout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Linear => f.write_str("linear"),
            _ => write!(f, "{}x4", self.tile_rows()),
        }
    }
}

impl FromStr for ScaleLayout {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        (Self::ALL.iter().copied().find(|own| own.to_string().eq_ignore_ascii_case(text.trim())))
            .ok_or_else(|| format!("unknown scale layout '{text}'; they are 128x4, 8x4 and linear"))
    }
}

/// A way to quantise normalised values.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Format {
    /// E4M3 of the value divided by the [`Scale`](crate::Scale).
    Fp8,
    /// E4M3, with an f32 scale for each token.
    DynamicFp8,
    /// E4M3, with an exponent byte for each group of this many elements: 8, 16, 32, 64 or 128.
    /// That is what DeepGEMM takes on Blackwell.
    GroupFp8(usize),
    /// E2M1, with an E4M3 scale for each 16 elements, which the [`Scale`](crate::Scale) multiplies.
    Fp4(ScaleLayout),
    /// [`GroupFp8`](Self::GroupFp8) with each scale as an f32, as DeepGEMM takes them on Hopper.
    GroupFp8F32(usize),
    /// E4M3, with an exponent byte for each 32 elements.
    Mxfp8(ScaleLayout),
}

impl Format {
    /// What the hidden size must be a multiple of.
    pub fn block_size(self) -> usize {
        match self {
            Self::Fp8 | Self::DynamicFp8 => 1,
            Self::GroupFp8(size) | Self::GroupFp8F32(size) => size,
            Self::Fp4(_) => FP4_BLOCK,
            Self::Mxfp8(_) => MX_BLOCK,
        }
    }

    /// Fails unless rows of `hidden` elements can be quantised so.
    pub fn check(self, hidden: usize) -> Result<()> {
        let size = self.block_size();
        if self.quantizer() == Quantizer::GroupFp8 && ![8, 16, 32, 64, 128].contains(&size) {
            return Err(Error::invalid(
                "group_size",
                format!("{size} is not 8, 16, 32, 64 or 128"),
            ));
        }
        if !hidden.is_multiple_of(size) {
            let reason = format!("{hidden} is not a multiple of the pattern's block size, {size}");
            return Err(Error::invalid("hidden size", reason));
        }
        Ok(())
    }

    /// The size of the quantised values.
    pub fn quant_bytes(self, tokens: usize, hidden: usize) -> usize {
        tokens * hidden / if matches!(self, Self::Fp4(_)) { 2 } else { 1 }
    }

    /// The size of the scales, with their padding.
    pub fn scale_bytes(self, tokens: usize, hidden: usize) -> usize {
        let in_row = hidden.checked_div(self.block_size()).unwrap_or(0);
        // The last column of words is not padded.
        let in_columns = |columns: usize| {
            WORD * (columns.saturating_sub(1) * tokens.next_multiple_of(4) + tokens)
        };
        match self {
            Self::Fp8 => 0,
            Self::DynamicFp8 => tokens * size_of::<f32>(),
            Self::GroupFp8(_) => in_columns(in_row.div_ceil(WORD)),
            Self::GroupFp8F32(_) => in_columns(in_row),
            Self::Fp4(ScaleLayout::Linear) | Self::Mxfp8(ScaleLayout::Linear) => tokens * in_row,
            Self::Fp4(layout) | Self::Mxfp8(layout) => {
                tokens.next_multiple_of(layout.tile_rows()) * in_row.next_multiple_of(WORD)
            }
        }
    }

    /// Its pattern's format, with whichever of the two options that has.
    pub(super) fn with_options(self, group_size: usize, layout: ScaleLayout) -> Self {
        match self {
            Self::Fp8 | Self::DynamicFp8 => self,
            Self::GroupFp8(_) | Self::GroupFp8F32(_) => Self::GroupFp8(group_size),
            Self::Fp4(_) => Self::Fp4(layout),
            Self::Mxfp8(_) => Self::Mxfp8(layout),
        }
    }

    pub(crate) fn quantizer(self) -> Quantizer {
        match self {
            Self::Fp8 => Quantizer::StaticFp8,
            Self::DynamicFp8 => Quantizer::DynamicFp8,
            Self::GroupFp8(_) | Self::GroupFp8F32(_) | Self::Mxfp8(_) => Quantizer::GroupFp8,
            Self::Fp4(_) => Quantizer::Nvfp4,
        }
    }

    /// `EpilogueArgs::scale_shape`.
    pub(crate) fn scale_shape(self) -> u32 {
        match self {
            Self::Fp4(layout) => layout.tile_rows() as u32,
            Self::GroupFp8F32(size) => size as u32 | F32_GROUP_SCALES,
            Self::Mxfp8(layout) => (layout.tile_rows() << GROUP_TILE_SHIFT | MX_BLOCK) as u32,
            _ => self.block_size() as u32,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn scale_sizes_include_each_layouts_padding() {
        let fp4 = |layout| Format::Fp4(layout).scale_bytes(130, 2880 + 16);
        let sizes: Vec<_> = ScaleLayout::ALL.iter().map(|&layout| fp4(layout)).collect();
        assert_eq!(sizes, [256 * 184, 136 * 184, 130 * 181]);
        assert_eq!(Format::GroupFp8(128).scale_bytes(5, 5 * 128), 4 * (8 + 5));
        assert_eq!(Format::Mxfp8(ScaleLayout::Swizzled8x4).scale_bytes(9, 5 * 32), 16 * 8);
        assert_eq!(Format::GroupFp8(128).scale_bytes(0, 5 * 128), 0);
        assert_eq!(Format::GroupFp8F32(128).scale_bytes(5, 5 * 128), 4 * (4 * 8 + 5));
    }
}
