//! Reductions, and the policy of cuda/prims/reduce.cuh that a kernel takes for each.

use std::{fmt, str::FromStr};

use serde::{Deserialize, Serialize};

use crate::{dtype::Dtype, template::Template};

/// How the ranks' elements are combined. Integers are exact and wrap. 16-bit floats accumulate in
/// f32 and are rounded once.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Reduction {
    /// The sum.
    #[default]
    Sum,
    /// The product.
    Prod,
    /// The least. A NaN wins, and -0 is below +0.
    Min,
    /// The greatest, by the same rules.
    Max,
    /// The sum divided by the number of ranks: before it is rounded, or for integers toward zero.
    Avg,
}

impl Reduction {
    /// Every reduction.
    pub const ALL: &[Self] = &[Self::Sum, Self::Prod, Self::Min, Self::Max, Self::Avg];

    /// The name used in flags and reports.
    pub const fn name(self) -> &'static str {
        ["sum", "prod", "min", "max", "avg"][self as usize]
    }

    /// Whether of `dtype` it is the sum that a switch, an epilogue and `fp32_acc` know.
    pub fn is_plain_sum(self, dtype: Dtype) -> bool {
        self == Self::Sum && Dtype::ALL.contains(&dtype)
    }

    /// Defines the policy `T` for a group of so many `domains`.
    pub(crate) fn add_to(self, template: &mut Template<'_>, dtype: Dtype, domains: usize) {
        let operation = match self {
            _ if self.is_plain_sum(dtype) => {
                return template.policies.push(("T", dtype.cuda_name().into()));
            }
            Self::Sum => "Plus".into(),
            Self::Prod => "Times".into(),
            Self::Min => "Extremum<true>".into(),
            Self::Max => "Extremum<false>".into(),
            Self::Avg => format!("Average<{domains}>"),
        };
        template.headers.push("prims/reduce.cuh");
        template.policies.push(("T", format!("Reduce<{operation}, {}>", dtype.cuda_name())));
    }

    /// For a kernel's name.
    pub(crate) fn suffix(self) -> String {
        if self == Self::Sum { String::new() } else { format!("_{self}") }
    }
}

impl fmt::Display for Reduction {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for Reduction {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        (Self::ALL.iter().copied().find(|own| own.name().eq_ignore_ascii_case(text.trim())))
            .ok_or_else(|| {
                format!("unknown reduction '{text}'; they are sum, prod, min, max and avg")
            })
    }
}
