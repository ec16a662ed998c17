//! The planner and the requests that the tests of planning share.

mod choice;
mod fingerprints;
mod grids;

use symheap_kernels::{EpilogueSpec, Quantizer};

use super::*;
use crate::types::{Dtype, Method, Pattern};

pub(super) fn planner(ranks: usize, max_blocks: u32, scratch_bytes: usize) -> Planner {
    let layout = Layout::new(ranks, 1, scratch_bytes);
    Planner {
        lanes: Lanes { bytes: 1024, most: 1 },
        ranks,
        domains: 1,
        sm: 90,
        multicast: Multicast::Emulated,
        multicast_failure: None,
        max_blocks,
        sure_blocks: max_blocks,
        leaves_sms_idle: false,
        max_threads: 512,
        layout,
        rules: defaults::nvlink(ranks, 90, true),
        prices: Prices::separate_gpus(90),
        rail_preference: Default::default(),
        deterministic: false,
        multicast_slices: None,
    }
}

const fn at(offset: usize) -> Option<Shared> {
    Some(Shared { registration: None, offset })
}

pub(super) const SYMMETRIC: Sharing = Sharing { input: at(0), output: at(4096), in_place: false };

pub(super) fn request(method: Method, count: usize, sharing: Sharing) -> Request {
    Request::new(method, Dtype::Bf16, count, sharing)
}

const NORM: Fusion = Fusion {
    pattern: Pattern::Norm,
    hidden: 4096,
    is_sharded: false,
    spec: EpilogueSpec { quantizer: Quantizer::Unquantized, ragged: false },
};
