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
    /// From a root to all.
    Broadcast,
    /// From all to a root.
    Reduce,
    /// With slices of one size.
    AllToAll,
    /// With a count for each pair of ranks.
    AllToAllV,
    /// To one rank. It takes no call number.
    Send,
    /// From one rank. It takes no call number.
    Recv,
}

impl Operation {
    const ROWS: [(Self, &'static str); 10] = [
        (Self::AllReduce, "all_reduce"),
        (Self::AllGather, "all_gather"),
        (Self::ReduceScatter, "reduce_scatter"),
        (Self::Barrier, "barrier"),
        (Self::Broadcast, "broadcast"),
        (Self::Reduce, "reduce"),
        (Self::AllToAll, "all_to_all"),
        (Self::AllToAllV, "all_to_all_v"),
        (Self::Send, "send"),
        (Self::Recv, "recv"),
    ];

    pub(crate) fn all() -> impl Iterator<Item = Self> {
        Self::ROWS.into_iter().map(|(operation, _)| operation)
    }

    /// The name used in reports.
    pub fn name(self) -> &'static str {
        Self::ROWS[self as usize].1
    }

    pub(crate) fn has_root(self) -> bool {
        matches!(self, Self::Broadcast | Self::Reduce)
    }
}
