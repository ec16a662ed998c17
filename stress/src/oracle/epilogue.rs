//! A trial's epilogue: its options and its memory.

use clap::Args;
use symheap::{
    DeviceSlice, Dtype, Epilogue, Experts, Format, Pattern, Result, Scale, ScaleLayout, Tensor,
};

use crate::support::context::Context;

/// What the top bits of a finding's index name.
const OUTPUTS: [&str; 4] = ["residual_out", "norm_out", "quant_out", "scale_out"];
const OUTPUT_SHIFT: u32 = 60;
/// fused.cu's `Row`.
const ROW_BYTES: usize = 16;

/// An epilogue without its memory.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct EpilogueConfig {
    pub pattern: Pattern,
    pub format: Option<Format>,
    pub hidden: usize,
    pub eps: f32,
    pub weight_bias: f32,
    pub scale: f32,
    pub scale_on_device: bool,
    pub is_sharded: bool,
    pub routing: Option<Routing>,
}

/// The shape of a MoE finalize.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Routing {
    pub top_k: usize,
    /// By default there is one for each choice.
    pub expert_rows: Option<usize>,
    pub has_shared: bool,
}

impl Routing {
    /// DeepSeek-V3's.
    const USUAL: Self = Self { top_k: 8, expert_rows: None, has_shared: true };

    pub fn rows(self, tokens: usize) -> usize {
        self.expert_rows.unwrap_or(tokens * self.top_k)
    }
}

#[derive(Clone, Copy, Debug, Default, Args)]
pub struct ShardingArgs {
    /// Each rank keeps only its own rows of a fused pattern's residual, and normalises them for all
    #[arg(long)]
    pub sharded_residual: bool,
}

impl ShardingArgs {
    pub fn applies_to(self, pattern: Pattern) -> bool {
        self.sharded_residual && pattern.has_residual()
    }

    pub fn warn_if_unused(
        self,
        context: &mut Context,
        patterns: impl IntoIterator<Item = Pattern>,
    ) {
        if !patterns.into_iter().any(Pattern::has_residual) {
            context.warn_if_given(&["sharded-residual"], "no pattern of this run has a residual");
        }
    }
}

/// The memory that an epilogue needs besides the call's input and output.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operand {
    Residual,
    Gamma,
    NormOut,
    QuantOut,
    ScaleOut,
    /// The oracle's own, on a 16-byte boundary: the scale, then the rows' statistics.
    Notes,
    /// These four are empty without a MoE finalize.
    ExpertOut,
    SharedOut,
    RowOf,
    ExpertWeight,
}

impl Operand {
    pub const ALL: [Self; 10] = [
        Self::Residual,
        Self::Gamma,
        Self::NormOut,
        Self::QuantOut,
        Self::ScaleOut,
        Self::Notes,
        Self::ExpertOut,
        Self::SharedOut,
        Self::RowOf,
        Self::ExpertWeight,
    ];
}

impl EpilogueConfig {
    /// With the defaults of `stress apply`. None for the plain sum.
    pub fn of(pattern: Pattern, hidden: usize, sharding: ShardingArgs) -> Option<Self> {
        (pattern != Pattern::AllReduce).then(|| Self {
            pattern,
            format: pattern.format(128, ScaleLayout::default()),
            hidden,
            eps: 1e-6,
            weight_bias: 0.0,
            scale: 1.0,
            scale_on_device: true,
            is_sharded: sharding.applies_to(pattern),
            routing: (pattern == Pattern::MoeNorm).then_some(Routing::USUAL),
        })
    }

    /// For a call of `count` elements.
    pub fn bytes_of(&self, operand: Operand, count: usize, dtype: Dtype) -> usize {
        let (tokens, hidden) = (count / self.hidden, self.hidden);
        let routed = |of: &dyn Fn(Routing) -> usize| self.routing.map_or(0, of);
        match operand {
            Operand::Residual | Operand::NormOut => count * dtype.size(),
            Operand::Gamma => hidden * dtype.size(),
            Operand::QuantOut => self.format.map_or(0, |format| format.quant_bytes(tokens, hidden)),
            Operand::ScaleOut => self.format.map_or(0, |format| format.scale_bytes(tokens, hidden)),
            Operand::Notes => (1 + tokens) * ROW_BYTES,
            Operand::ExpertOut => routed(&|own| own.rows(tokens) * hidden * dtype.size()),
            Operand::SharedOut => routed(&|own| usize::from(own.has_shared) * count * dtype.size()),
            Operand::RowOf | Operand::ExpertWeight => {
                routed(&|own| tokens * own.top_k * size_of::<u32>())
            }
        }
    }
}

/// A trial's epilogue.
#[derive(Clone, Copy)]
pub struct Fused<'a> {
    pub setting: EpilogueConfig,
    pub residual: Tensor<'a>,
    pub gamma: Tensor<'a>,
    /// Where the pattern does not write the norm, the oracle puts it here.
    pub norm_out: Tensor<'a>,
    pub quant_out: DeviceSlice<'a, u8>,
    pub scale_out: DeviceSlice<'a, u8>,
    /// From [`Operand::ExpertOut`] on.
    pub of_experts: [DeviceSlice<'a, u8>; 4],
    experts: Option<Experts<'a>>,
    pub(super) scale: DeviceSlice<'a, f32>,
    pub(super) rows: DeviceSlice<'a, u8>,
    /// Otherwise the caller uploads the inputs.
    pub is_generated: bool,
}

impl<'a> Fused<'a> {
    /// `take` gives each operand that many bytes, between guards.
    pub fn new(
        setting: EpilogueConfig,
        input: Tensor<'_>,
        mut take: impl FnMut(Operand, usize) -> Result<DeviceSlice<'a, u8>>,
    ) -> Result<Self> {
        let dtype = input.dtype();
        let [
            residual,
            gamma,
            norm_out,
            quant_out,
            scale_out,
            notes,
            expert_out,
            shared_out,
            row_of,
            weights,
        ] = Operand::ALL
            .map(|operand| take(operand, setting.bytes_of(operand, input.count(), dtype)));
        let (notes, of_experts) = (notes?, [expert_out?, shared_out?, row_of?, weights?]);
        Ok(Self {
            setting,
            residual: residual?.typed(dtype)?,
            gamma: gamma?.typed(dtype)?,
            norm_out: norm_out?.typed(dtype)?,
            quant_out: quant_out?,
            scale_out: scale_out?,
            of_experts,
            experts: setting.routing.map(|own| experts_in(of_experts, own, dtype)).transpose()?,
            scale: notes.slice(..size_of::<f32>())?.cast()?,
            rows: notes.slice(ROW_BYTES..)?,
            is_generated: true,
        })
    }

    /// The same for the first `count` elements.
    pub fn shortened(mut self, count: usize) -> Result<Self> {
        let (setting, dtype) = (self.setting, self.gamma.dtype());
        let cut = |operand, all: DeviceSlice<'a, u8>| {
            all.slice(..setting.bytes_of(operand, count, dtype))
        };
        self.residual = cut(Operand::Residual, self.residual.as_bytes())?.typed(dtype)?;
        self.norm_out = cut(Operand::NormOut, self.norm_out.as_bytes())?.typed(dtype)?;
        for (own, &operand) in self.of_experts.iter_mut().rev().zip(Operand::ALL.iter().rev()) {
            *own = cut(operand, *own)?;
        }
        self.experts =
            setting.routing.map(|own| experts_in(self.of_experts, own, dtype)).transpose()?;
        Ok(self)
    }

    pub fn epilogue(&self) -> Epilogue<'a> {
        let EpilogueConfig { pattern, format, scale, scale_on_device, .. } = self.setting;
        let scale = if scale_on_device { Scale::Device(self.scale) } else { Scale::Value(scale) };
        let residual = pattern.has_residual().then_some(self.residual);
        let epilogue =
            self.norm_of(residual).scale(scale).sharded_residual(self.setting.is_sharded);
        let epilogue = self.experts.map_or(epilogue, |experts| epilogue.moe_finalize(experts));
        let epilogue =
            if pattern.writes_norm() { epilogue.norm_out(self.norm_out) } else { epilogue };
        format.map_or(epilogue, |format| {
            epilogue.quant_out(format, self.quant_out).scale_out(self.scale_out)
        })
    }

    /// What the pattern writes besides the call's output, by name.
    pub fn outputs(&self) -> Vec<(&'static str, DeviceSlice<'a, u8>)> {
        let EpilogueConfig { pattern, format, hidden, .. } = self.setting;
        let is_written = [
            pattern.writes_norm(),
            format.is_some(),
            format.is_some_and(|own| own.scale_bytes(1, hidden) > 0),
        ];
        let all = OUTPUTS[1..].iter().copied().zip([
            self.norm_out.as_bytes(),
            self.quant_out,
            self.scale_out,
        ]);
        all.zip(is_written)
            .filter(|(_, is_written)| *is_written)
            .map(|(output, _)| output)
            .collect()
    }

    pub(super) fn norm_of(&self, residual: Option<Tensor<'a>>) -> Epilogue<'a> {
        (residual
            .map_or(Epilogue::without_residual(self.gamma), |own| Epilogue::new(own, self.gamma)))
        .eps(self.setting.eps)
        .weight_bias(self.setting.weight_bias)
    }
}

fn experts_in<'a>(
    [expert_out, shared_out, row_of, weights]: [DeviceSlice<'a, u8>; 4],
    routing: Routing,
    dtype: Dtype,
) -> Result<Experts<'a>> {
    let experts = Experts::new(expert_out.typed(dtype)?, row_of.cast()?, weights.cast()?);
    Ok(if routing.has_shared { experts.shared_out(shared_out.typed(dtype)?) } else { experts })
}

/// The output and the index in it that a finding's `first_wrong` names.
pub fn place(first_wrong: u64) -> (&'static str, u64) {
    (OUTPUTS[(first_wrong >> OUTPUT_SHIFT) as usize], first_wrong & ((1 << OUTPUT_SHIFT) - 1))
}
