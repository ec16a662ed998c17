//! How close to the true sum an output must be.

use symheap::{Communicator, Dtype, Plan, Reduction};

use super::collective::{Collective, Kind};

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
        match (plan.is_ordered() || !rounds(plan.reduction(), dtype), plan.is_stepwise()) {
            (true, false) => Self::Exact,
            (true, true) => Self::Stepwise,
            (false, _) => Self::bounded(dtype, ranks, plan.partial_roundings()),
        }
    }

    /// For a collective other than all-reduce.
    pub fn of_other(collective: Collective, dtype: Dtype, communicator: &Communicator) -> Self {
        let (group, domains) = (communicator.group(), communicator.group().shape().0);
        let is_switched = collective.kind == Kind::ReduceScatter
            && collective.reduction.is_plain_sum(dtype)
            && communicator.scatters_by_multicast();
        let roundings = match collective.reduction {
            // Every partial product's error reaches the result.
            Reduction::Prod => 2 * (domains as u32 - 1),
            // One for each halving of the rail, and one for an average's second division or a switch.
            _ => domains.next_power_of_two().ilog2() + 1,
        };
        match (domains > 1 || is_switched)
            && collective.kind.reduces()
            && rounds(collective.reduction, dtype)
        {
            true => Self::bounded(dtype, group.size(), roundings),
            false => Self::Exact,
        }
    }

    /// For another library, which may round after every step.
    pub fn of_library(collective: Collective, dtype: Dtype, ranks: usize) -> Self {
        match collective.kind.reduces() && rounds(collective.reduction, dtype) {
            true => Self::bounded(dtype, ranks, ranks as u32),
            false => Self::Exact,
        }
    }

    pub fn bounded(dtype: Dtype, ranks: usize, roundings: u32) -> Self {
        Self::Bounded { slack: Self::slack(dtype, ranks, roundings) }
    }

    /// For W - 1 additions in f32 in any order, with partial sums rounded to `dtype` up to
    /// `roundings` times on the way. Each step multiplies a term by at most (1 + its roundoff).
    pub fn slack(dtype: Dtype, ranks: usize, roundings: u32) -> f64 {
        if dtype == Dtype::Fp64 {
            // A double cannot hold 1 + its roundoff. The checker's own additions round as much again.
            return 4.0 * roundoff(dtype) * (ranks as f64 + f64::from(roundings));
        }
        let additions = (1.0 + roundoff(Dtype::Fp32)).powi(ranks as i32 - 1);
        let growth = additions * (1.0 + roundoff(dtype)).powi(roundings as i32);
        (growth - 1.0) * (1.0 + roundoff(dtype))
    }
}

/// Whether the order of the terms can change the result.
fn rounds(reduction: Reduction, dtype: Dtype) -> bool {
    dtype.is_float() && !matches!(reduction, Reduction::Min | Reduction::Max)
}

/// 0 for an integer.
pub(super) fn fraction_bits(dtype: Dtype) -> u32 {
    match dtype {
        Dtype::Bf16 => half::bf16::MANTISSA_DIGITS - 1,
        Dtype::Fp16 => half::f16::MANTISSA_DIGITS - 1,
        Dtype::Fp32 => f32::MANTISSA_DIGITS - 1,
        Dtype::Fp64 => f64::MANTISSA_DIGITS - 1,
        _ => 0,
    }
}

/// The largest relative error of rounding to `dtype`.
pub(super) fn roundoff(dtype: Dtype) -> f64 {
    0.5 / (1u64 << fraction_bits(dtype)) as f64
}
