//! How close to the true sum an output must be.

use symheap::{Dtype, Plan};

/// What a method promises of its sums.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Tolerance {
    /// The bits of adding in f32 in rank order and rounding once.
    Exact,
    /// The bits of rounding after each of those additions.
    Stepwise,
    /// Within one rounding of the sum, plus `slack` times the sum of the terms' magnitudes.
    Bounded { slack: f64 },
}

impl Tolerance {
    pub fn of(plan: &Plan, dtype: Dtype, ranks: usize) -> Self {
        match (plan.is_ordered(), plan.is_stepwise()) {
            (true, false) => Self::Exact,
            (true, true) => Self::Stepwise,
            (false, _) => Self::bounded(dtype, ranks, plan.partial_roundings()),
        }
    }

    pub fn bounded(dtype: Dtype, ranks: usize, roundings: u32) -> Self {
        Self::Bounded { slack: Self::slack(dtype, ranks, roundings) }
    }

    /// For W - 1 additions in f32 in any order, with partial sums rounded to `dtype` up to
    /// `roundings` times on the way. Each step multiplies a term by at most (1 + its roundoff).
    pub fn slack(dtype: Dtype, ranks: usize, roundings: u32) -> f64 {
        let additions = (1.0 + roundoff(Dtype::Fp32)).powi(ranks as i32 - 1);
        let growth = additions * (1.0 + roundoff(dtype)).powi(roundings as i32);
        (growth - 1.0) * (1.0 + roundoff(dtype))
    }
}

pub(super) fn fraction_bits(dtype: Dtype) -> u32 {
    match dtype {
        Dtype::Bf16 => half::bf16::MANTISSA_DIGITS - 1,
        Dtype::Fp16 => half::f16::MANTISSA_DIGITS - 1,
        _ => f32::MANTISSA_DIGITS - 1,
    }
}

/// The largest relative error of rounding to `dtype`.
pub(super) fn roundoff(dtype: Dtype) -> f64 {
    0.5 / f64::from(1u32 << fraction_bits(dtype))
}
