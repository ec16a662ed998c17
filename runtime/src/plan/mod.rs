//! Planning: from a request and a machine to the [`Step`]s that carry it out, one file a collective.
//!
//! It is pure, and everything that it reads is the same on all ranks, so all get the same kernels
//! and grids.

mod all_gather;
mod all_reduce;
mod all_to_all;
mod barrier;
mod batch;
mod choice;
mod cost;
pub(crate) mod defaults;
pub(crate) mod domains;
mod fingerprint;
mod grid;
mod label;
mod layout;
mod outcome;
pub(crate) mod rail;
mod reduce_scatter;
mod ring;
mod rooted;
mod rows;
mod sharded;
mod slices;
mod step;
#[cfg(test)]
mod tests;
mod transfer;
mod tuning;

pub(crate) use all_gather::Gather;
pub(crate) use all_reduce::{Fusion, Request, Sharing};
pub(crate) use all_to_all::Split;
pub use cost::{Prices, Work};
pub(crate) use fingerprint::{Shared, fingerprint};
pub(crate) use grid::Grid;
pub(crate) use label::Label;
pub(crate) use layout::Layout;
pub use outcome::Plan;
pub(crate) use ring::Ring;
pub(crate) use rooted::Rooted;
pub(crate) use sharded::own_tokens;
pub(crate) use slices::Sliced;
pub(crate) use step::{Call, Counted, Memory, Message, Place, RowJob, Rows, Spec, Step, Tail};
pub(crate) use transfer::Lanes;
pub use tuning::{Machine, Rule, Rules, Tuning};

use crate::types::{Error, Multicast};

/// What a communicator has to work with.
#[derive(Clone, Debug)]
pub(crate) struct Planner {
    /// In one domain.
    pub ranks: usize,
    pub domains: usize,
    /// Of the oldest GPU.
    pub sm: u32,
    pub multicast: Multicast,
    /// What its self-test found.
    pub multicast_failure: Option<String>,
    pub max_blocks: u32,
    /// The first so many blocks of a grid start at once. Each later one may wait until one has ended.
    pub sure_blocks: u32,
    /// Whether a kernel that waits for no peer could use more SMs than `max_blocks`.
    pub leaves_sms_idle: bool,
    pub max_threads: u32,
    pub layout: Layout,
    pub lanes: Lanes,
    pub rules: Rules,
    pub prices: Prices,
    pub rail_preference: rail::RailPreference,
    pub deterministic: bool,
    /// As the user has asked.
    pub multicast_slices: Option<bool>,
}

impl Planner {
    pub fn members(&self) -> usize {
        self.ranks * self.domains
    }

    fn lacks_room(&self) -> Error {
        let size = self.members();
        Error::Unsupported(format!(
            "{size} ranks need a communicator with more scratch_bytes for this"
        ))
    }
}
