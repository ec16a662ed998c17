//! The names of the collectives.

use serde::{Deserialize, Serialize};

/// The kinds of collective.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Operation {
    /// With or without an epilogue.
    AllReduce,
    /// In a session or not.
    AllGather,
    /// In a session or not.
    ReduceScatter,
    /// Also the end of a session.
    Barrier,
}

impl Operation {
    pub(crate) const ALL: [Self; 4] =
        [Self::AllReduce, Self::AllGather, Self::ReduceScatter, Self::Barrier];

    /// The name used in reports.
    pub fn name(self) -> &'static str {
        ["all_reduce", "all_gather", "reduce_scatter", "barrier"][self as usize]
    }
}
