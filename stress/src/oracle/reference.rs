//! Any collective's result on the host, in any type.

use half::{bf16, f16};
use symheap::{Dtype, Reduction};

use super::{
    collective::{Collective, Kind},
    host::Inputs,
    tolerance::{Tolerance, roundoff},
};

fn float_of(dtype: Dtype, bits: u64) -> f64 {
    match dtype {
        Dtype::Bf16 => bf16::from_bits(bits as u16).into(),
        Dtype::Fp16 => f16::from_bits(bits as u16).into(),
        Dtype::Fp32 => f32::from_bits(bits as u32).into(),
        _ => f64::from_bits(bits),
    }
}

/// Every NaN becomes the canonical one: all bits set but the sign.
fn bits_of(dtype: Dtype, value: f64) -> u64 {
    match dtype {
        _ if value.is_nan() => u64::MAX >> (65 - 8 * dtype.size()),
        Dtype::Bf16 => bf16::from_f32(value as f32).to_bits().into(),
        Dtype::Fp16 => f16::from_f32(value as f32).to_bits().into(),
        Dtype::Fp32 => (value as f32).to_bits().into(),
        _ => value.to_bits(),
    }
}

fn integer_of(dtype: Dtype, bits: u64) -> i128 {
    let spare = 64 - 8 * dtype.size();
    match dtype {
        Dtype::Int8 | Dtype::Int32 | Dtype::Int64 => ((bits << spare) as i64 >> spare).into(),
        _ => (bits << spare >> spare).into(),
    }
}

pub fn bits_at(dtype: Dtype, bytes: &[u8], index: usize) -> u64 {
    let element = &bytes[index * dtype.size()..][..dtype.size()];
    element.iter().rfold(0, |bits, &byte| bits << 8 | u64::from(byte))
}

/// As in "-3 (0xfd)".
pub fn show(dtype: Dtype, bits: u64) -> String {
    match dtype.is_float() {
        true => format!("{:?} ({bits:#x})", float_of(dtype, bits)),
        false => format!("{} ({bits:#x})", integer_of(dtype, bits)),
    }
}

/// In rank order, as an ordered method does it.
pub fn reduced(reduction: Reduction, dtype: Dtype, terms: &[u64]) -> u64 {
    let divisor = if reduction == Reduction::Avg { terms.len() } else { 1 };
    if !dtype.is_float() {
        let combine = |a: i128, b: i128| match reduction {
            Reduction::Prod => a.wrapping_mul(b),
            Reduction::Min => a.min(b),
            Reduction::Max => a.max(b),
            _ => a + b,
        };
        let total = terms.iter().map(|&bits| integer_of(dtype, bits)).reduce(combine).unwrap_or(0);
        let result = integer_of(dtype, total as u64) / divisor as i128;
        return result as u64 & u64::MAX >> (64 - 8 * dtype.size());
    }
    let held = |value: f64| if dtype == Dtype::Fp64 { value } else { (value as f32).into() };
    let combine = |a: f64, b: f64| match reduction {
        _ if a.is_nan() || b.is_nan() => f64::NAN,
        Reduction::Prod => held(a * b),
        Reduction::Min => std::cmp::min_by(a, b, f64::total_cmp),
        Reduction::Max => std::cmp::max_by(a, b, f64::total_cmp),
        _ => held(a + b),
    };
    let total = terms.iter().map(|&bits| float_of(dtype, bits)).reduce(combine).unwrap_or(0.0);
    bits_of(dtype, total / divisor as f64)
}

/// Whether some order of the `terms` may give `found`.
fn is_within(reduction: Reduction, dtype: Dtype, terms: &[u64], found: u64, slack: f64) -> bool {
    let values = || terms.iter().map(|&bits| float_of(dtype, bits));
    let sizes = || values().map(f64::abs).filter(|size| size.is_finite());
    let divisor = if reduction == Reduction::Avg { terms.len() as f64 } else { 1.0 };
    let (smallest, found) = (float_of(dtype, 1), float_of(dtype, found));
    let overflows = |size: f64| !float_of(dtype, bits_of(dtype, size * (1.0 + slack))).is_finite();
    // What leaves the type's range on the way depends on the order.
    let (exact, size, leaves_range) = if reduction == Reduction::Prod {
        let least: f64 = sizes().filter(|&size| size > 0.0).map(|size| size.min(1.0)).product();
        let most = sizes().map(|size| size.max(1.0)).product();
        let exact: f64 = values().product();
        (exact, exact.abs(), overflows(most) || least * roundoff(dtype) < smallest)
    } else {
        let size: f64 = sizes().sum();
        (values().sum::<f64>() / divisor, size / divisor, overflows(size) && !found.is_finite())
    };
    let bound = exact.abs() * roundoff(dtype) + size * slack + smallest * divisor;
    let is_same = found == exact || (found.is_nan() && exact.is_nan());
    leaves_range || is_same || (exact.is_finite() && (found - exact).abs() <= bound)
}

impl Inputs<'_> {
    /// The elements that make up element `index` of the output of `rank`: one if it is only moved,
    /// and none if it is not written.
    fn sources(&self, collective: Collective, rank: usize, index: usize) -> Vec<u64> {
        let (ranks, root) = (self.ranks.len(), collective.root);
        let count = self.count() / collective.kind.slices(ranks)[0];
        let at = |sender: usize, index| bits_at(self.dtype, self.ranks[sender], index);
        let of_all = |index| (0..ranks).map(|sender| at(sender, index)).collect();
        match collective.kind {
            Kind::AllReduce => of_all(index),
            Kind::ReduceScatter => of_all(rank * count + index),
            Kind::Reduce if rank == root => of_all(index),
            Kind::AllGather => vec![at(index / count, index % count)],
            Kind::Broadcast => vec![at(root, index)],
            Kind::AllToAll => vec![at(index / count, rank * count + index % count)],
            Kind::SendRecv => vec![at((rank + ranks - 1) % ranks, index)],
            Kind::Reduce | Kind::AllToAllV => Vec::new(),
        }
    }

    /// Element `index` of the output of `rank`, as an ordered method gives it; 0 if it is not written.
    pub fn result(&self, collective: Collective, rank: usize, index: usize) -> u64 {
        match self.sources(collective, rank, index)[..] {
            [] => 0,
            [moved] if !collective.kind.reduces() => moved,
            ref terms => reduced(collective.reduction, self.dtype, terms),
        }
    }

    /// The first index at which `output` is not that of `rank`.
    pub fn first_wrong(
        &self,
        collective: Collective,
        rank: usize,
        output: &[u8],
        tolerance: Tolerance,
    ) -> Option<usize> {
        (0..output.len() / self.dtype.size()).find(|&index| {
            let found = bits_at(self.dtype, output, index);
            let is_close = |slack| {
                let terms = self.sources(collective, rank, index);
                !terms.is_empty()
                    && is_within(collective.reduction, self.dtype, &terms, found, slack)
            };
            found != self.result(collective, rank, index)
                && !matches!(tolerance, Tolerance::Bounded { slack } if is_close(slack))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn integers_wrap_and_their_average_goes_toward_zero() {
        let of = |reduction, dtype, terms: [i64; 3]| {
            integer_of(dtype, reduced(reduction, dtype, &terms.map(|term| term as u64)))
        };
        assert_eq!(of(Reduction::Sum, Dtype::Int8, [127, 1, 0]), -128);
        assert_eq!(of(Reduction::Avg, Dtype::Int8, [127, 1, 0]), -42);
        assert_eq!(of(Reduction::Avg, Dtype::Uint8, [127, 1, 0]), 42);
        assert_eq!(of(Reduction::Prod, Dtype::Uint64, [-1, -1, 3]), 3);
        assert_eq!(of(Reduction::Min, Dtype::Int32, [-1, 0, 1]), -1);
        assert_eq!(of(Reduction::Min, Dtype::Uint32, [-1, 2, 1]), 1);
    }

    #[test]
    fn a_nan_wins_and_negative_zero_is_the_lesser() {
        let of = |reduction, terms: [u64; 2]| reduced(reduction, Dtype::Bf16, &terms);
        assert_eq!([of(Reduction::Min, [0, 0x8000]), of(Reduction::Max, [0x8000, 0])], [0x8000, 0]);
        assert_eq!(of(Reduction::Min, [0xffc1, 0xff80]), 0x7fff);
    }

    #[test]
    fn a_bounded_product_may_be_a_little_off_but_no_more() {
        let [a, b, near, far] = [1.5, 3.0, 4.53125, 4.75].map(|x| bits_of(Dtype::Bf16, x));
        let slack = Tolerance::slack(Dtype::Bf16, 2, 1);
        let accepts = |found| is_within(Reduction::Prod, Dtype::Bf16, &[a, b], found, slack);
        assert!(accepts(near) && !accepts(far) && !accepts(0x7f80));
    }
}
