//! The host's side of collectives.cu.

use symheap::{DeviceSlice, Dtype, Kernel, KernelArgs, Result};

use super::{
    task::{Finding, Task, grid, source},
    trial::Trial,
};
use crate::support::context::Rank;

pub(super) struct GeneralOracle<'a> {
    rank: &'a Rank,
    generate: Kernel,
    verify: Kernel,
}

impl<'a> GeneralOracle<'a> {
    pub fn new(rank: &'a Rank) -> Result<Self> {
        let world = rank.communicator.group();
        let load = |name| world.kernel(&source(world.size(), include_str!("collectives.cu")), name);
        Ok(Self { rank, generate: load("generate")?, verify: load("verify")? })
    }

    pub fn generate(&self, trial: &Trial, task: Task, finding: DeviceSlice<Finding>) -> Result<()> {
        if let Some(splits) = trial.splits {
            let table = splits.table(trial.key, task.rank as usize, task.count as usize).concat();
            let table: Vec<i64> = table.into_iter().map(|number| number as i64).collect();
            self.rank.stream.upload(splits.memory, &table)?;
        }
        self.launch(&self.generate, trial, task, finding)
    }

    pub fn verify(&self, trial: &Trial, task: Task, finding: DeviceSlice<Finding>) -> Result<()> {
        self.launch(&self.verify, trial, task, finding)
    }

    fn launch(
        &self,
        kernel: &Kernel,
        trial: &Trial,
        task: Task,
        finding: DeviceSlice<Finding>,
    ) -> Result<()> {
        let (collective, dtype) = (trial.collective, trial.input.dtype());
        let is_signed = matches!(dtype, Dtype::Int8 | Dtype::Int32 | Dtype::Int64);
        let arguments = KernelArgs::new()
            .value(task)
            .pointer(finding)
            .value(trial.splits.map_or(0, |splits| splits.memory.address()))
            .value([trial.input, trial.output].map(|tensor| tensor.count() as u64))
            .value([collective.kind as u32, collective.reduction as u32, collective.root as u32])
            .value([dtype.size() as u16, is_signed.into()]);
        // SAFETY: the arguments are collectives.cu's `Args`. The kernel stays within the trial's
        // operands and the guard bytes around its output.
        unsafe { kernel.launch(&self.rank.stream, grid(self.rank), &arguments) }
    }
}
