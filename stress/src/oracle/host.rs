//! The reference sum on the host, by the `half` crate's conversions.

use approx::abs_diff_eq;
use half::{bf16, f16};
use symheap::Dtype;

use super::{
    reference,
    tolerance::{Tolerance, roundoff},
};

/// The inputs of all ranks, as little-endian bytes.
pub struct Inputs<'a> {
    pub dtype: Dtype,
    pub ranks: Vec<&'a [u8]>,
}

impl Inputs<'_> {
    pub fn count(&self) -> usize {
        self.ranks.first().map_or(0, |bytes| bytes.len() / self.dtype.size())
    }

    fn terms(&self, index: usize) -> impl Iterator<Item = f32> {
        self.ranks.iter().map(move |bytes| float_at(self.dtype, bytes, index))
    }

    /// What an ordered method gives at `index`.
    pub fn ordered_sum(&self, index: usize, stepwise: bool) -> u32 {
        let rounded =
            |sum| if stepwise { decode(self.dtype, encode(self.dtype, sum)) } else { sum };
        encode(self.dtype, self.terms(index).reduce(|sum, term| rounded(sum + term)).unwrap_or(0.0))
    }

    /// The same for all indices, as bytes.
    pub fn ordered_sums(&self) -> Vec<u8> {
        from_floats(
            self.dtype,
            (0..self.count()).map(|index| decode(self.dtype, self.ordered_sum(index, false))),
        )
    }

    /// The indices at which `output` is not the sum, plus the `residual` if there is one.
    pub fn wrong_in(
        &self,
        output: &[u8],
        residual: Option<&[u8]>,
        tolerance: Tolerance,
    ) -> impl Iterator<Item = usize> {
        (0..self.count()).filter(move |&index| {
            let residual = residual.map(|bytes| float_at(self.dtype, bytes, index));
            !self.accepts(index, bits_at(self.dtype, output, index), residual, tolerance)
        })
    }

    fn accepts(
        &self,
        index: usize,
        bits: u32,
        residual: Option<f32>,
        tolerance: Tolerance,
    ) -> bool {
        let Tolerance::Bounded { slack } = tolerance else {
            let sum = self.ordered_sum(index, tolerance == Tolerance::Stepwise);
            return bits
                == residual.map_or(sum, |r| encode(self.dtype, decode(self.dtype, sum) + r));
        };
        // A residual is one more term, after one more rounding.
        let slack = slack + residual.map_or(0.0, |_| 2.0 * roundoff(self.dtype) * (1.0 + slack));
        let terms = || self.terms(index).chain(residual);
        let found = f64::from(decode(self.dtype, bits));
        let sum: f64 = terms().map(f64::from).sum();
        let finite = terms().filter(|term| term.is_finite());
        let magnitudes: f64 = finite.map(|term| f64::from(term.abs())).sum();
        // Whether a partial sum overflows depends on the order of the additions.
        let may_overflow =
            !decode(self.dtype, encode(self.dtype, (magnitudes * (1.0 + slack)) as f32))
                .is_finite();
        if !found.is_finite() || !sum.is_finite() {
            let same = found == sum || (found.is_nan() && sum.is_nan());
            return same || (may_overflow && !found.is_finite());
        }
        let smallest = f64::from(decode(self.dtype, 1));
        let bound = sum.abs() * roundoff(self.dtype) + magnitudes * slack + smallest;
        abs_diff_eq!(found, sum, epsilon = bound)
    }
}

fn bits_at(dtype: Dtype, bytes: &[u8], index: usize) -> u32 {
    reference::bits_at(dtype, bytes, index) as u32
}

pub fn float_at(dtype: Dtype, bytes: &[u8], index: usize) -> f32 {
    decode(dtype, bits_at(dtype, bytes, index))
}

pub fn to_floats(dtype: Dtype, bytes: &[u8]) -> Vec<f32> {
    (0..bytes.len() / dtype.size())
        .map(|index| decode(dtype, bits_at(dtype, bytes, index)))
        .collect()
}

pub fn from_floats(dtype: Dtype, values: impl IntoIterator<Item = f32>) -> Vec<u8> {
    let bytes = |value| encode(dtype, value).to_le_bytes().into_iter().take(dtype.size());
    values.into_iter().flat_map(bytes).collect()
}

fn decode(dtype: Dtype, bits: u32) -> f32 {
    match dtype {
        Dtype::Bf16 => bf16::from_bits(bits as u16).to_f32(),
        Dtype::Fp16 => f16::from_bits(bits as u16).to_f32(),
        _ => f32::from_bits(bits),
    }
}

/// Every NaN becomes the canonical one: all bits set but the sign.
fn encode(dtype: Dtype, value: f32) -> u32 {
    match dtype {
        _ if value.is_nan() => (1 << (8 * dtype.size() - 1)) - 1,
        Dtype::Bf16 => bf16::from_f32(value).to_bits().into(),
        Dtype::Fp16 => f16::from_f32(value).to_bits().into(),
        _ => value.to_bits(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn with_column<R>(terms: &[f32], check: impl FnOnce(&Inputs) -> R) -> R {
        let bytes: Vec<_> = terms.iter().map(|&term| bf16::from_f32(term).to_le_bytes()).collect();
        check(&Inputs { dtype: Dtype::Bf16, ranks: bytes.iter().map(|b| &b[..]).collect() })
    }

    #[test]
    fn ordered_sums_accumulate_in_f32_and_keep_signed_zeros() {
        let sum = |terms: &[f32]| with_column(terms, |inputs| inputs.ordered_sum(0, false));
        assert_eq!(decode(Dtype::Bf16, sum(&[256.0, 1.0, 1.0, 1.0, 1.0])), 260.0);
        assert_eq!(sum(&[-0.0, -0.0]), 0x8000);
        assert_eq!(sum(&[1.0, -1.0]), 0);
        assert_eq!(sum(&[f32::INFINITY, f32::NEG_INFINITY]), 0x7fff);
    }

    #[test]
    fn the_bound_allows_either_rounding_of_a_tie_and_no_more() {
        let accepts = |found: f32| {
            let (bits, tolerance) =
                (encode(Dtype::Bf16, found), Tolerance::bounded(Dtype::Bf16, 2, 0));
            with_column(&[256.0, 1.0], |inputs| inputs.accepts(0, bits, None, tolerance))
        };
        assert!(accepts(256.0) && accepts(258.0));
        assert!(![255.0, 260.0, f32::NAN, f32::INFINITY].into_iter().any(accepts));
    }
}
