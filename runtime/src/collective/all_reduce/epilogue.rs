//! The description of what follows a sum: residual, RMSNorm and quantisation.

use std::sync::Arc;

use symheap_kernels::{
    EpilogueSpec, Quantizer,
    abi::{EpilogueArgs, ExpertArgs, VECTOR_BYTES, WARP_LANES},
};

use super::Experts;
use crate::{
    context::Context,
    memory::{DeviceSlice, Tensor},
    plan::Fusion,
    types::{Error, Format, MAX_HIDDEN, Pattern, Result},
};

const MAX_TOKENS: usize = 1 << 30;

/// The scale of [`Format::Fp8`] and [`Format::Fp4`].
#[derive(Clone, Copy)]
#[non_exhaustive]
pub enum Scale<'a> {
    /// Fixed when the call is queued or captured.
    Value(f32),
    /// One f32, read when the call runs.
    Device(DeviceSlice<'a, f32>),
}

impl From<f32> for Scale<'_> {
    fn from(value: f32) -> Self {
        Self::Value(value)
    }
}

impl<'a> From<DeviceSlice<'a, f32>> for Scale<'a> {
    fn from(memory: DeviceSlice<'a, f32>) -> Self {
        Self::Device(memory)
    }
}

/// Adds a residual to the sums, which gives the call's output z, and then normalises each row:
/// y = z x rsqrt(mean(z^2) + eps) x (weight_bias + gamma).
///
/// The call's output and [`norm_out`](Self::norm_out) may each be the input or the residual.
/// Everything here is local to the rank and may lie anywhere, except with a
/// [sharded residual](Self::sharded_residual).
///
/// ```
/// # use symheap::*;
/// # let runtime = Runtime::builder().backend(Backend::Sim).init(ThreadBootstrap::alone())?;
/// # let (communicator, stream) = (runtime.world().communicator().create()?, runtime.stream()?);
/// let row = || runtime.alloc::<f32>(4);
/// let (data, residual, gamma) = (row()?, row()?, row()?);
/// stream.upload(&data, &[1.0, -1.0, 1.0, -1.0])?;
/// stream.upload(&residual, &[1.0, -1.0, 1.0, 3.0])?;
/// stream.upload(&gamma, &[3.0; 4])?;
/// let epilogue = Epilogue::new(&residual, &gamma).eps(0.0).norm_out(&data);
/// communicator.all_reduce(&AllReduce::new(&data, &residual).epilogue(epilogue), &stream)?;
/// // On one rank:
/// assert_eq!(stream.download(&residual)?, [2.0, -2.0, 2.0, 2.0]);
/// assert_eq!(stream.download(&data)?, [3.0, -3.0, 3.0, 3.0]);
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone, Copy)]
#[must_use]
pub struct Epilogue<'a> {
    residual: Option<Tensor<'a>>,
    is_sharded: bool,
    experts: Option<Experts<'a>>,
    gamma: Tensor<'a>,
    eps: f32,
    weight_bias: f32,
    pub(crate) norm_out: Option<Tensor<'a>>,
    quant: Option<(Format, DeviceSlice<'a, u8>)>,
    scale_out: Option<DeviceSlice<'a, u8>>,
    scale: Scale<'a>,
}

impl<'a> Epilogue<'a> {
    /// The length of `gamma` is the hidden size. It still needs [`norm_out`](Self::norm_out),
    /// [`quant_out`](Self::quant_out) or both.
    pub fn new(residual: impl Into<Tensor<'a>>, gamma: impl Into<Tensor<'a>>) -> Self {
        Self { residual: Some(residual.into()), ..Self::without_residual(gamma) }
    }

    /// Normalises the sums themselves, into [`norm_out`](Self::norm_out). That may be the call's
    /// output too; otherwise the output gets the sums. It has no quantised form.
    pub fn without_residual(gamma: impl Into<Tensor<'a>>) -> Self {
        Self {
            residual: None,
            is_sharded: false,
            experts: None,
            gamma: gamma.into(),
            eps: 1e-6,
            weight_bias: 0.0,
            norm_out: None,
            quant: None,
            scale_out: None,
            scale: Scale::Value(1.0),
        }
    }

    /// By default 1e-6.
    pub fn eps(self, eps: f32) -> Self {
        Self { eps, ..self }
    }

    /// By default 0; Gemma's norms take 1.
    pub fn weight_bias(self, weight_bias: f32) -> Self {
        Self { weight_bias, ..self }
    }

    /// Writes y.
    pub fn norm_out(self, norm_out: impl Into<Tensor<'a>>) -> Self {
        Self { norm_out: Some(norm_out.into()), ..self }
    }

    /// Writes y in `format`, to at least [`Format::quant_bytes`].
    pub fn quant_out(self, format: Format, quant_out: impl Into<DeviceSlice<'a, u8>>) -> Self {
        Self { quant: Some((format, quant_out.into())), ..self }
    }

    /// Takes the format's scales, in at least [`Format::scale_bytes`].
    pub fn scale_out(self, scale_out: impl Into<DeviceSlice<'a, u8>>) -> Self {
        Self { scale_out: Some(scale_out.into()), ..self }
    }

    /// By default 1.
    pub fn scale(self, scale: impl Into<Scale<'a>>) -> Self {
        Self { scale: scale.into(), ..self }
    }

    /// If true, a rank reads only its own rows of the residual, and writes only those of the call's
    /// output: [`own_tokens`](crate::Communicator::own_tokens). It normalises them for all ranks, so
    /// gamma and the norm's options must be the same on all. Peers may write a symmetric
    /// [`norm_out`](Self::norm_out) directly, so that must be the same range on all ranks.
    pub fn sharded_residual(self, is_sharded: bool) -> Self {
        Self { is_sharded, ..self }
    }

    /// Makes the call first write its own input, from `experts`. The input's contents do not
    /// matter then, so [`norm_out`](Self::norm_out) can serve as it. It has no quantised form.
    pub fn moe_finalize(self, experts: Experts<'a>) -> Self {
        Self { experts: Some(experts), ..self }
    }

    /// Checks it against the call's operands, which are alike, and keeps what the plan depends on.
    pub(crate) fn check(
        &self,
        context: &Arc<Context>,
        input: Tensor<'_>,
        output: Tensor<'_>,
    ) -> Result<Fusion> {
        let (dtype, hidden) = (input.dtype(), self.gamma.count());
        if self.gamma.dtype() != dtype {
            let reason = format!("it is {}, but the input is {dtype}", self.gamma.dtype());
            return Err(Error::invalid("gamma", reason));
        }
        if !(1..=MAX_HIDDEN).contains(&hidden) {
            return Err(Error::invalid(
                "hidden size",
                format!("{hidden} is not from 1 to {MAX_HIDDEN}"),
            ));
        }
        let tokens = input.count() / hidden;
        if tokens * hidden != input.count() || tokens > MAX_TOKENS {
            let reason = format!("{} elements are not up to 2^30 rows of {hidden}", input.count());
            return Err(Error::invalid("input", reason));
        }
        self.residual.map_or(Ok(()), |residual| residual.check_like(input, "residual"))?;
        self.experts.map_or(Ok(()), |experts| experts.check(input, hidden))?;
        self.norm_out.map_or(Ok(()), |norm_out| norm_out.check_like(input, "norm_out"))?;
        self.check_quantization(tokens, hidden)?;
        if !(self.eps.is_finite() && self.eps >= 0.0) {
            return Err(Error::invalid("eps", format!("{} is negative or not finite", self.eps)));
        }
        if !self.weight_bias.is_finite() {
            return Err(Error::invalid("weight_bias", "it is not finite"));
        }
        self.check_memory(context, input, output)?;

        let pattern = self.pattern()?;
        let is_aligned = |memory: Option<DeviceSlice<'_, u8>>, to: usize| {
            memory.is_none_or(|memory| memory.address().is_multiple_of(to as u64))
        };
        let [expert_out, shared_out] = self.experts.map(|own| own.tensors()).unwrap_or_default();
        let made = self.experts.map(|_| input);
        let tensors = [
            Some(output),
            self.residual,
            Some(self.gamma),
            self.norm_out,
            expert_out,
            shared_out,
            made,
        ];
        let ragged = !((hidden * dtype.size()).is_multiple_of(VECTOR_BYTES)
            && tensors.iter().all(|tensor| is_aligned(tensor.map(|t| t.as_bytes()), VECTOR_BYTES))
            && is_aligned(self.quant.map(|(_, out)| out), size_of::<u64>())
            && is_aligned(self.scale_out, size_of::<u32>()));
        let spec = EpilogueSpec { quantizer: self.quantizer(), ragged };
        Ok(Fusion { pattern, hidden, is_sharded: self.is_sharded, spec })
    }

    fn pattern(&self) -> Result<Pattern> {
        let invalid = |why| Err(Error::invalid("epilogue", why));
        let pattern = Pattern::of(self.quant.map(|(format, _)| format), self.norm_out.is_some());
        match (pattern, self.residual.is_some(), self.experts.is_some()) {
            (None, ..) => invalid("it has neither norm_out nor quant_out"),
            (_, false, _) if self.is_sharded => invalid("it has no residual to shard"),
            (_, false, true) => invalid("a MoE finalize needs a residual"),
            (Some(pattern), true, false) => Ok(pattern),
            (Some(Pattern::Norm), false, false) => Ok(Pattern::NormWithoutResidual),
            (Some(Pattern::Norm), true, true) => Ok(Pattern::MoeNorm),
            _ => Err(Error::Unsupported(
                "an epilogue without a residual, or after a MoE finalize, cannot quantise".into(),
            )),
        }
    }

    fn quantizer(&self) -> Quantizer {
        self.quant.map_or(Quantizer::Unquantized, |(format, _)| format.quantizer())
    }

    fn check_quantization(&self, tokens: usize, hidden: usize) -> Result<()> {
        let Some((format, quant_out)) = self.quant else { return Ok(()) };
        format.check(hidden)?;
        for (name, found, needed) in [
            ("quant_out", quant_out.len(), format.quant_bytes(tokens, hidden)),
            (
                "scale_out",
                self.scale_out.map_or(0, |out| out.len()),
                format.scale_bytes(tokens, hidden),
            ),
        ] {
            if found < needed {
                return Err(Error::invalid(
                    name,
                    format!("it has {found} bytes, but needs {needed}"),
                ));
            }
        }
        match self.scale {
            Scale::Value(scale) if scale == 0.0 || !scale.is_finite() => {
                Err(Error::invalid("scale", format!("{scale} is zero or not finite")))
            }
            Scale::Device(memory) if memory.len() != 1 => {
                Err(Error::invalid("scale", format!("it has {} elements, not one", memory.len())))
            }
            _ => Ok(()),
        }
    }

    /// Nothing that is written may overlap anything else, but for the operands that work in place.
    fn check_memory(
        &self,
        context: &Arc<Context>,
        input: Tensor<'_>,
        output: Tensor<'_>,
    ) -> Result<()> {
        // A MoE finalize writes the input too.
        let written = 4 + usize::from(self.experts.is_some());
        let [norm_out, quant_out, scale_out, residual, gamma, scale, of_experts @ ..] =
            self.memory();
        let [expert_out, shared_out, row_of, expert_weight] =
            std::array::from_fn(|at| (Experts::NAMES[at], of_experts[at]));
        let operands = [
            ("output", Some(output.as_bytes())),
            ("norm_out", norm_out),
            ("quant_out", quant_out),
            ("scale_out", scale_out),
            ("input", Some(input.as_bytes())),
            ("residual", residual),
            ("gamma", gamma),
            ("scale", scale),
            expert_out,
            shared_out,
            row_of,
            expert_weight,
        ];
        let present = || {
            operands.iter().enumerate().filter_map(|(at, &(name, view))| Some((at, name, view?)))
        };
        for (at, name, view) in present() {
            view.check_owner(context, name)?;
            for (_, other, seen) in present().filter(|other| at < written && other.0 > at) {
                let works_in_place = match (name, other) {
                    ("output" | "norm_out", "input" | "residual") => true,
                    ("output", "norm_out") => self.residual.is_none(),
                    _ => false,
                };
                if view.overlaps(&seen) && !(works_in_place && view.address() == seen.address()) {
                    return Err(Error::invalid(name, format!("it overlaps {other}")));
                }
            }
        }
        Ok(())
    }

    /// All that it touches besides the call's input and output: first what it writes.
    pub(crate) fn memory(&self) -> [Option<DeviceSlice<'a, u8>>; 10] {
        let [expert_out, shared_out, row_of, expert_weight] =
            self.experts.map(|own| own.memory()).unwrap_or_default();
        [
            self.norm_out.map(|out| out.as_bytes()),
            self.quant.map(|(_, out)| out),
            self.scale_out,
            self.residual.map(|own| own.as_bytes()),
            Some(self.gamma.as_bytes()),
            self.scale_in_memory().map(DeviceSlice::as_bytes),
            expert_out,
            shared_out,
            row_of,
            expert_weight,
        ]
    }

    fn scale_in_memory(&self) -> Option<DeviceSlice<'a, f32>> {
        match self.scale {
            Scale::Device(memory) => Some(memory),
            Scale::Value(_) => None,
        }
    }

    pub(crate) fn expert_arguments(&self, input: DeviceSlice<'_, u8>) -> Option<ExpertArgs> {
        let tokens = input.len() / self.gamma.as_bytes().len();
        self.experts.map(|own| own.arguments(input.address(), tokens, self.gamma.count()))
    }

    /// For all tokens. The caller says how they are cut up.
    pub(crate) fn arguments(&self, output: Tensor<'_>) -> EpilogueArgs {
        let hidden = self.gamma.count();
        let tokens = (output.count() / hidden) as u32;
        let row_vectors = self.gamma.as_bytes().len().div_ceil(VECTOR_BYTES) as u32;
        let row_pieces = row_vectors.div_ceil(WARP_LANES);
        EpilogueArgs {
            residual: self.residual.map_or(0, |own| own.as_bytes().address()),
            residual_out: output.as_bytes().address(),
            gamma: self.gamma.as_bytes().address(),
            norm_out: self.norm_out.map_or(0, |out| out.as_bytes().address()),
            quant_out: self.quant.map_or(0, |(_, out)| out.address()),
            scale_out: self.scale_out.map_or(0, |out| out.address()),
            scale_address: self.scale_in_memory().map_or(0, |memory| memory.address()),
            scale: if let Scale::Value(value) = self.scale { value } else { 1.0 },
            eps: self.eps,
            weight_bias: self.weight_bias,
            hidden_reciprocal: (hidden as f32).recip(),
            scale_shape: self.quant.map_or(0, |(format, _)| format.scale_shape()),
            hidden: hidden as u32,
            row_vectors,
            row_pieces,
            piece_reciprocal: (1u32 << 31).div_ceil(row_pieces),
            first_token: 0,
            end_token: tokens,
            tokens,
            batch_rows: 0,
            block_pieces: 0,
            step_rows: 0,
            warp_pieces: 0,
        }
    }
}
