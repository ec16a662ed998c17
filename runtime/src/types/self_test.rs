//! What the self-tests of the hardware find.

use std::collections::HashMap;

use serde::{Deserialize, Serialize};

/// How a switch brings a sum back to a 16-bit type. NVIDIA does not say, so the bounds admit either.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Rounding {
    /// To the nearest value.
    Nearest,
    /// Toward zero, in at least one type and on at least one rank.
    Truncated,
}

/// A rank's findings so far.
#[derive(Default)]
pub(crate) struct SelfTests {
    pub network_works: bool,
    /// By the members of each multicast group: how the switch rounds, or what it got wrong.
    pub switches: HashMap<Vec<usize>, Result<Rounding, String>>,
}
