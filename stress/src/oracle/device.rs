//! Makes test data and checks results on the device.

use std::{cell::OnceCell, ops::Range};

use bytemuck::Zeroable;
use symheap::{DeviceBuffer, DeviceSlice, Kernel, KernelArgs, Result, Tensor};

use super::{
    epilogue::EpilogueConfig,
    fused::FusedOracle,
    general::GeneralOracle,
    task::{Finding, Task, grid, source},
    trial::{BumpAllocator, GUARD_BYTES, Trial, between_guards},
};
use crate::support::context::Rank;

/// The most trials in one batch. Their launches fit in a held stream's queue.
pub const MAX_TRIALS: usize = 200;

pub struct Oracle<'a> {
    pub rank: &'a Rank,
    generate: Kernel,
    verify: Kernel,
    tasks: DeviceBuffer<Task>,
    findings: DeviceBuffer<Finding>,
    /// These two are compiled on first use.
    fused: OnceCell<Result<FusedOracle<'a>>>,
    general: OnceCell<Result<GeneralOracle<'a>>>,
}

impl<'a> Oracle<'a> {
    /// Collective.
    pub fn new(rank: &'a Rank) -> Result<Self> {
        let world = rank.communicator.group();
        let source = &source(world.size(), include_str!("sums.cu"));
        let create = || {
            Ok(Self {
                rank,
                generate: world.kernel(source, "generate")?,
                verify: world.kernel(source, "verify")?,
                tasks: rank.runtime.alloc(MAX_TRIALS)?,
                findings: rank.runtime.alloc(MAX_TRIALS)?,
                fused: OnceCell::new(),
                general: OnceCell::new(),
            })
        };
        world.vote("prepare the oracle", create())
    }

    /// Queues filling the inputs and poisoning the outputs.
    pub fn generate(&self, trials: &[Trial]) -> Result<()> {
        self.launch(&self.generate, &self.plain_tasks(trials))?;
        for (at, trial) in trials.iter().enumerate() {
            let (task, finding) = (self.own_task(trial), self.finding(at)?);
            match &trial.fused {
                Some(fused) => self.fused()?.generate(task, fused, finding)?,
                None if trial.is_plain_sum() => {}
                None => self.general()?.generate(trial, task, finding)?,
            }
        }
        Ok(())
    }

    /// Checks this rank's outputs, once the stream has produced them. Must follow [`Self::generate`].
    pub fn verify(&self, trials: &[Trial]) -> Result<Vec<Finding>> {
        self.launch(&self.verify, &self.plain_tasks(trials))?;
        for (at, trial) in trials.iter().enumerate() {
            let (task, finding) = (self.own_task(trial), self.finding(at)?);
            match &trial.fused {
                Some(fused) => self.fused()?.verify(trial, task, fused, finding)?,
                None if trial.is_plain_sum() => {}
                None => self.general()?.verify(trial, task, finding)?,
            }
        }
        self.rank.stream.download(self.findings.as_slice().slice(..trials.len())?)
    }

    /// Tries the FP8 and FP4 conversions on every value of both 16-bit types. The digest counts them.
    pub fn check_conversions(&self) -> Result<Finding> {
        let (stream, finding) = (&self.rank.stream, self.finding(0)?);
        stream.upload(finding, &[Finding { first_wrong: u64::MAX, ..Zeroable::zeroed() }])?;
        self.fused()?.check_conversions(finding)?;
        Ok(stream.download(finding)?[0])
    }

    fn fused(&self) -> Result<&FusedOracle<'a>> {
        self.fused.get_or_init(|| FusedOracle::new(self.rank)).as_ref().map_err(Clone::clone)
    }

    fn general(&self) -> Result<&GeneralOracle<'a>> {
        self.general.get_or_init(|| GeneralOracle::new(self.rank)).as_ref().map_err(Clone::clone)
    }

    fn finding(&self, at: usize) -> Result<DeviceSlice<'_, Finding>> {
        self.findings.as_slice().slice(at..=at)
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
        let part = between_guards(buffer.as_slice())?.typed(dtype)?;
        let part_of =
            Trial { input: part, output: part, count: part.count(), splits: None, ..*trial };
        let task = Task { first: indices.start as u64, ..Task::of(&part_of, rank) };
        match trial.is_plain_sum() {
            true => self.launch(&self.generate, &[task])?,
            false => self.general()?.generate(&part_of, task, self.finding(0)?)?,
        }
        self.rank.stream.download(part.as_bytes())
    }

    /// The residual at `indices`, and gamma, made afresh.
    pub fn epilogue_inputs(
        &self,
        trial: &Trial,
        setting: EpilogueConfig,
        indices: Range<usize>,
    ) -> Result<[Vec<u8>; 2]> {
        let (dtype, count) = (trial.input.dtype(), indices.len());
        let setting = EpilogueConfig { is_sharded: false, ..setting };
        let memory =
            self.rank.runtime.alloc::<u8>(Trial::footprint(count, dtype, Some(setting)))?;
        let part = Trial::allocate(
            &mut BumpAllocator::new(memory.as_slice()),
            count,
            dtype,
            Some(setting),
            trial.key,
        )?;
        let Some(fused) = &part.fused else { return Ok(Default::default()) };
        let task = Task { first: indices.start as u64, ..Task::of(&part, 0) };
        self.fused()?.generate(task, fused, self.finding(0)?)?;
        let download = |tensor: Tensor| self.rank.stream.download(tensor.as_bytes());
        Ok([download(fused.residual)?, download(fused.gamma)?])
    }

    fn own_task(&self, trial: &Trial) -> Task {
        Task::of(trial, self.rank.communicator.group().rank())
    }

    /// For sums.cu, which passes over a task that has no type.
    fn plain_tasks(&self, trials: &[Trial]) -> Vec<Task> {
        let task = |trial: &Trial| {
            if trial.is_plain_sum() { self.own_task(trial) } else { Zeroable::zeroed() }
        };
        trials.iter().map(task).collect()
    }

    fn launch(&self, kernel: &Kernel, tasks: &[Task]) -> Result<()> {
        self.rank.stream.upload(self.tasks.as_slice().slice(..tasks.len())?, tasks)?;
        let arguments = KernelArgs::new()
            .pointer(&self.tasks)
            .pointer(&self.findings)
            .value(tasks.len() as u64);
        // SAFETY: the arguments are sums.cu's `Args`. Each task stays within its trial's operands
        // and the guard bytes that `between_guards` left around the output.
        unsafe { kernel.launch(&self.rank.stream, grid(self.rank), &arguments) }
    }
}
