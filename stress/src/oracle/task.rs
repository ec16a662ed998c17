//! What all of the oracle's kernels share: their argument, their result, their header and their grid.

use bytemuck::{Pod, Zeroable};
use serde::{Deserialize, Serialize};
use symheap::{Backend, LaunchShape};

use super::{
    tolerance::{Tolerance, fraction_bits},
    trial::Trial,
};
use crate::support::context::Rank;

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub(super) struct Task {
    pub input: u64,
    pub output: u64,
    pub count: u64,
    pub first: u64,
    pub key: u64,
    pub slack: f64,
    pub rank: u32,
    pub data: u32,
    pub fraction_bits: u32,
    pub is_stepwise: u16,
    pub is_fused: u16,
}

/// What one rank found in one output.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable, Serialize, Deserialize)]
pub struct Finding {
    pub wrong: u64,
    pub first_wrong: u64,
    /// Guard bytes and input elements that changed.
    pub trampled: u64,
    /// A hash of the output, to compare between ranks.
    pub digest: u64,
}

impl Task {
    pub fn of(trial: &Trial, rank: usize) -> Self {
        Self {
            input: trial.input.as_bytes().address(),
            output: trial.output.as_bytes().address(),
            count: trial.count as u64,
            first: 0,
            key: trial.key,
            slack: if let Tolerance::Bounded { slack } = trial.tolerance() { slack } else { -1.0 },
            rank: rank as u32,
            data: trial.data as u32,
            fraction_bits: fraction_bits(trial.input.dtype()),
            is_stepwise: (trial.tolerance() == Tolerance::Stepwise).into(),
            is_fused: trial.fused.is_some().into(),
        }
    }
}

/// `kernels`, after the header that all of the oracle's share.
pub(super) fn source(ranks: usize, kernels: &str) -> String {
    format!("#define WORLD_SIZE {ranks}\n{}{kernels}", include_str!("data.cuh"))
}

/// For any of the oracle's kernels.
pub(super) fn grid(rank: &Rank) -> LaunchShape {
    match rank.runtime.backend() {
        // One thread walks memory in order, which suits a CPU.
        Backend::Sim => LaunchShape::new(1, 1),
        _ => LaunchShape::new(2 * rank.communicator.max_blocks(), 512),
    }
}
