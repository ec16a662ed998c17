//! The host's side of fused.cu.

use symheap::{AllReduce, DeviceSlice, Format, Kernel, KernelArgs, Result};

use super::{
    epilogue::{EpilogueConfig, Fused},
    task::{Finding, Task, grid, source},
    trial::Trial,
};
use crate::support::context::Rank;

pub(super) struct FusedOracle<'a> {
    rank: &'a Rank,
    generate: Kernel,
    negative_zeros: Kernel,
    measure_rows: Kernel,
    verify: Kernel,
    check_conversions: Kernel,
}

impl<'a> FusedOracle<'a> {
    pub fn new(rank: &'a Rank) -> Result<Self> {
        let world = rank.communicator.group();
        let kernels = concat!(include_str!("experts.cuh"), include_str!("fused.cu"));
        let load = |name| world.kernel(&source(world.size(), kernels), name);
        Ok(Self {
            rank,
            generate: load("generate")?,
            negative_zeros: load("negative_zeros")?,
            measure_rows: load("measure_rows")?,
            verify: load("verify")?,
            check_conversions: load("check_conversions")?,
        })
    }

    pub fn generate(&self, task: Task, fused: &Fused, finding: DeviceSlice<Finding>) -> Result<()> {
        self.launch(&self.generate, &self.arguments(task, fused, finding))
    }

    pub fn verify(
        &self,
        trial: &Trial,
        task: Task,
        fused: &Fused,
        finding: DeviceSlice<Finding>,
    ) -> Result<()> {
        let arguments = self.arguments(task, fused, finding);
        if !fused.setting.pattern.writes_norm() {
            self.launch(&self.negative_zeros, &arguments)?;
            let norm = fused.norm_of(Some(trial.output)).norm_out(fused.norm_out);
            let call = AllReduce::new(fused.norm_out, trial.output).epilogue(norm);
            self.rank.communicator.epilogue_alone(&call, &self.rank.stream)?;
        }
        self.launch(&self.measure_rows, &arguments)?;
        self.launch(&self.verify, &arguments)
    }

    /// Adds to `finding`, whose digest counts the values tried.
    pub fn check_conversions(&self, finding: DeviceSlice<Finding>) -> Result<()> {
        let unused = [0u64; 21];
        let arguments =
            KernelArgs::new().value::<Task>(bytemuck::Zeroable::zeroed()).pointer(finding);
        self.launch(&self.check_conversions, &arguments.value(unused))
    }

    fn launch(&self, kernel: &Kernel, arguments: &KernelArgs) -> Result<()> {
        // SAFETY: the arguments are fused.cu's `Args`, whose operands have the sizes of
        // `EpilogueConfig::bytes_of`, between guards.
        unsafe { kernel.launch(&self.rank.stream, grid(self.rank), arguments) }
    }

    fn arguments(&self, task: Task, fused: &Fused, finding: DeviceSlice<Finding>) -> KernelArgs {
        let EpilogueConfig {
            format,
            hidden,
            eps,
            weight_bias,
            scale,
            pattern,
            is_sharded,
            routing,
            ..
        } = fused.setting;
        let (quant, tile_rows) = match format {
            Some(Format::Fp8) => (1, 1),
            Some(Format::DynamicFp8) => (2, 1),
            Some(Format::GroupFp8(_)) => (3, 4),
            Some(Format::Mxfp8(layout)) => (3, layout.tile_rows()),
            Some(Format::Fp4(layout)) => (4, layout.tile_rows()),
            _ => (0, 1),
        };
        let tensors = [fused.residual, fused.gamma, fused.norm_out].map(|tensor| tensor.as_bytes());
        let memory = tensors
            .into_iter()
            .chain([fused.quant_out, fused.scale_out, fused.scale.as_bytes(), fused.rows])
            .chain(fused.of_experts);
        let tokens = task.count as usize / hidden;
        let own = if is_sharded { self.rank.communicator.own_tokens(tokens) } else { 0..tokens };
        let experts =
            routing.map_or([0; 3], |own| [own.top_k, own.rows(tokens), own.has_shared.into()]);
        let block = format.map_or(1, Format::block_size);
        (memory.fold(KernelArgs::new().value(task).pointer(finding), KernelArgs::pointer))
            .value([fused.quant_out, fused.scale_out].map(|out| out.len() as u64))
            .value([scale, eps, weight_bias])
            .value(
                [quant, hidden, block, tile_rows, fused.is_generated.into()]
                    .map(|field| field as u32),
            )
            .value(experts.map(|field| field as u32))
            .value([pattern.has_residual(), pattern.writes_norm(), is_sharded].map(u32::from))
            .value([own.start as u32, own.end as u32])
    }
}
