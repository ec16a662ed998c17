//! The host's side of oracle.cu.

use std::ops::Range;

use bytemuck::{Pod, Zeroable};
use serde::{Deserialize, Serialize};
use symheap::{
    Backend, DeviceBuffer, DeviceSlice, Dtype, Kernel, KernelArgs, LaunchShape, Result, Tensor,
};

use super::{Tolerance, fraction_bits};
use crate::session::Rank;

/// Poisoned bytes on each side of an output.
pub const GUARD_BYTES: usize = 32;
/// The most trials in one batch. Their launches fit in a held stream's queue.
pub const MAX_TRIALS: usize = 200;

/// What the inputs look like.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Data {
    /// Both signs, over sixteen powers of two.
    Random,
    /// Small, so that any method must be exact.
    Integers,
    /// Zeros, subnormals, infinities, NaNs and cancelling pairs among random values.
    Special,
    /// (rank + 1) / 10.
    Constant,
}

/// One call's operands and what to expect of it.
#[derive(Clone, Copy)]
pub struct Trial<'a> {
    pub input: Tensor<'a>,
    pub output: Tensor<'a>,
    /// With the rank and the index, it fixes every element.
    pub key: u64,
    pub data: Data,
    pub tolerance: Tolerance,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Task {
    input: u64,
    output: u64,
    count: u64,
    first: u64,
    key: u64,
    slack: f64,
    rank: u32,
    data: u32,
    fraction_bits: u64,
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

impl<'a> Trial<'a> {
    /// `output` without the guard bytes at its ends. Trials must get their outputs from here.
    pub fn between_guards(guarded: DeviceSlice<'a, u8>, dtype: Dtype) -> Result<Tensor<'a>> {
        guarded.slice(GUARD_BYTES..guarded.len().saturating_sub(GUARD_BYTES))?.typed(dtype)
    }

    pub fn tolerance(&self) -> Tolerance {
        if self.data == Data::Integers { Tolerance::Exact } else { self.tolerance }
    }

    fn task(&self, rank: usize) -> Task {
        Task {
            input: self.input.as_bytes().address(),
            output: self.output.as_bytes().address(),
            count: self.input.count().min(self.output.count()) as u64,
            first: 0,
            key: self.key,
            slack: match self.tolerance() {
                Tolerance::Exact => -1.0,
                Tolerance::Bounded { slack } => slack,
            },
            rank: rank as u32,
            data: self.data as u32,
            fraction_bits: fraction_bits(self.input.dtype()).into(),
        }
    }
}

pub struct Oracle<'a> {
    pub rank: &'a Rank,
    generate: Kernel,
    verify: Kernel,
    shape: LaunchShape,
    tasks: DeviceBuffer<Task>,
    findings: DeviceBuffer<Finding>,
}

impl<'a> Oracle<'a> {
    /// Collective.
    pub fn new(rank: &'a Rank) -> Result<Self> {
        let world = rank.communicator.group();
        let source = &format!("#define WORLD_SIZE {}\n{}", world.size(), include_str!("oracle.cu"));
        let shape = match rank.runtime.backend() {
            // One thread walks memory in order, which suits a CPU.
            Backend::Sim => LaunchShape::new(1, 1),
            _ => LaunchShape::new(2 * rank.communicator.max_blocks(), 512),
        };
        let create = || {
            Ok(Self {
                rank,
                generate: world.kernel(source, "generate")?,
                verify: world.kernel(source, "verify")?,
                shape,
                tasks: rank.runtime.alloc(MAX_TRIALS)?,
                findings: rank.runtime.alloc(MAX_TRIALS)?,
            })
        };
        world.vote("prepare the oracle", create())
    }

    /// Queues filling the inputs and poisoning the outputs.
    pub fn generate(&self, trials: &[Trial]) -> Result<()> {
        self.launch(&self.generate, &self.own_tasks(trials))
    }

    /// Checks this rank's outputs, once the stream has produced them. Must follow [`Self::generate`].
    pub fn verify(&self, trials: &[Trial]) -> Result<Vec<Finding>> {
        self.launch(&self.verify, &self.own_tasks(trials))?;
        self.rank.stream.download(self.findings.as_slice().slice(..trials.len())?)
    }

    /// Every rank's input to `trial` at `indices`, made afresh.
    pub fn inputs(&self, trial: &Trial, indices: Range<usize>) -> Result<Vec<Vec<u8>>> {
        let ranks = 0..self.rank.communicator.group().size();
        ranks.map(|rank| self.input(trial, rank, indices.clone())).collect()
    }

    /// The same for one rank.
    pub fn input(&self, trial: &Trial, rank: usize, indices: Range<usize>) -> Result<Vec<u8>> {
        let dtype = trial.input.dtype();
        let buffer =
            self.rank.runtime.alloc::<u8>(indices.len() * dtype.size() + 2 * GUARD_BYTES)?;
        let part = Trial::between_guards(buffer.as_slice(), dtype)?;
        let task = Trial { input: part, output: part, ..*trial }.task(rank);
        self.launch(&self.generate, &[Task { first: indices.start as u64, ..task }])?;
        self.rank.stream.download(part.as_bytes())
    }

    fn own_tasks(&self, trials: &[Trial]) -> Vec<Task> {
        trials.iter().map(|trial| trial.task(self.rank.communicator.group().rank())).collect()
    }

    fn launch(&self, kernel: &Kernel, tasks: &[Task]) -> Result<()> {
        self.rank.stream.upload(self.tasks.as_slice().slice(..tasks.len())?, tasks)?;
        let arguments = KernelArgs::new()
            .pointer(&self.tasks)
            .pointer(&self.findings)
            .value(tasks.len() as u64);
        // SAFETY: the arguments are oracle.cu's `Args`. Each task stays within its trial's operands
        // and the guard bytes that `between_guards` left around the output.
        unsafe { kernel.launch(&self.rank.stream, self.shape, &arguments) }
    }
}
