//! A trial's epilogue: its options and its memory.

use symheap::{DeviceSlice, Dtype, Epilogue, Format, Pattern, Result, Scale, ScaleLayout, Tensor};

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
}

impl Operand {
    pub const ALL: [Self; 6] =
        [Self::Residual, Self::Gamma, Self::NormOut, Self::QuantOut, Self::ScaleOut, Self::Notes];
}

impl EpilogueConfig {
    /// With the defaults of `stress apply`. None for the plain sum.
    pub fn of(pattern: Pattern, hidden: usize) -> Option<Self> {
        (pattern != Pattern::AllReduce).then(|| Self {
            pattern,
            format: pattern.format(128, ScaleLayout::default()),
            hidden,
            eps: 1e-6,
            weight_bias: 0.0,
            scale: 1.0,
            scale_on_device: true,
        })
    }

    /// For a call of `count` elements.
    pub fn bytes_of(&self, operand: Operand, count: usize, dtype: Dtype) -> usize {
        let (tokens, hidden) = (count / self.hidden, self.hidden);
        match operand {
            Operand::Residual | Operand::NormOut => count * dtype.size(),
            Operand::Gamma => hidden * dtype.size(),
            Operand::QuantOut => self.format.map_or(0, |format| format.quant_bytes(tokens, hidden)),
            Operand::ScaleOut => self.format.map_or(0, |format| format.scale_bytes(tokens, hidden)),
            Operand::Notes => (1 + tokens) * ROW_BYTES,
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
        let [residual, gamma, norm_out, quant_out, scale_out, notes] = Operand::ALL
            .map(|operand| take(operand, setting.bytes_of(operand, input.count(), dtype)));
        let notes = notes?;
        Ok(Self {
            setting,
            residual: residual?.typed(dtype)?,
            gamma: gamma?.typed(dtype)?,
            norm_out: norm_out?.typed(dtype)?,
            quant_out: quant_out?,
            scale_out: scale_out?,
            scale: notes.slice(..size_of::<f32>())?.cast()?,
            rows: notes.slice(ROW_BYTES..)?,
            is_generated: true,
        })
    }

    pub fn epilogue(&self) -> Epilogue<'a> {
        let EpilogueConfig { pattern, format, scale, scale_on_device, .. } = self.setting;
        let scale = if scale_on_device { Scale::Device(self.scale) } else { Scale::Value(scale) };
        let epilogue = self.norm_of(self.residual).scale(scale);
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

    pub(super) fn norm_of(&self, residual: Tensor<'a>) -> Epilogue<'a> {
        Epilogue::new(residual, self.gamma)
            .eps(self.setting.eps)
            .weight_bias(self.setting.weight_bias)
    }
}

/// The output and the index in it that a finding's `first_wrong` names.
pub fn place(first_wrong: u64) -> (&'static str, u64) {
    (OUTPUTS[(first_wrong >> OUTPUT_SHIFT) as usize], first_wrong & ((1 << OUTPUT_SHIFT) - 1))
}
