//! An all-reduce, from Python's arguments to the library's description.

use pyo3::{prelude::*, pybacked::PyBackedStr};
use symheap::{AllReduce, Dtype, Epilogue, Method, Scale};

use crate::{
    dlpack::Operand,
    error::{Outcome, invalid},
    job::Views,
};

type Capsule<'py> = Bound<'py, PyAny>;

/// A way to quantise: "fp8", "dynamic_fp8", "group_fp8" or "fp4".
#[pyclass(frozen, module = "symheap")]
pub struct Format(symheap::Format);

#[pymethods]
impl Format {
    #[new]
    #[pyo3(signature = (name, *, group_size=128, scale_layout="128x4"))]
    fn new(name: &str, group_size: usize, scale_layout: &str) -> Outcome<Self> {
        let layout = scale_layout.parse().map_err(|why: String| invalid("scale_layout", why))?;
        let format = match &*name.to_ascii_lowercase() {
            "fp8" => symheap::Format::Fp8,
            "dynamic_fp8" => symheap::Format::DynamicFp8,
            "group_fp8" => symheap::Format::GroupFp8(group_size),
            "fp4" => symheap::Format::Fp4(layout),
            _ => {
                let reason = format!("'{name}' is not fp8, dynamic_fp8, group_fp8 or fp4");
                return Err(invalid("name", reason));
            }
        };
        Ok(format.check(0).map(|()| Self(format))?)
    }

    /// The size of the quantised values.
    fn quant_bytes(&self, tokens: u32, hidden: u32) -> usize {
        self.0.quant_bytes(tokens as usize, hidden as usize)
    }

    /// The size of the scales, with their padding.
    fn scale_bytes(&self, tokens: u32, hidden: u32) -> usize {
        self.0.scale_bytes(tokens as usize, hidden as usize)
    }

    fn __repr__(&self) -> String {
        format!("<symheap.Format {:?}>", self.0)
    }
}

/// The input, output, method, `fp32_acc`, `pdl`, `complete_late` and epilogue.
#[derive(FromPyObject)]
pub struct Arguments<'py>(
    Capsule<'py>,
    Capsule<'py>,
    PyBackedStr,
    bool,
    bool,
    bool,
    Option<EpilogueArguments<'py>>,
);

/// The residual, gamma, `norm_out`, format, `quant_out`, `scale_out`, the scale in memory and by
/// value, eps and `weight_bias`.
#[derive(FromPyObject)]
struct EpilogueArguments<'py>(
    Capsule<'py>,
    Capsule<'py>,
    Option<Capsule<'py>>,
    Option<Bound<'py, Format>>,
    Option<Capsule<'py>>,
    Option<Capsule<'py>>,
    Option<Capsule<'py>>,
    f32,
    f32,
    f32,
);

pub fn method(name: &str) -> Outcome<Method> {
    name.parse().map_err(|why: String| invalid("method", why))
}

impl Arguments<'_> {
    pub fn describe<'v>(&self, views: &'v Views<'_>) -> Outcome<AllReduce<'v>> {
        let Self(input, output, name, fp32_acc, pdl, completes_late, epilogue) = self;
        let input = Operand::read(input, "input")?;
        let sums = views.tensor(&input)?;
        // Before the output, which by default is the residual.
        let epilogue = epilogue.as_ref().map(|own| own.describe(views, &input)).transpose()?;
        let output = Operand::write(output, "output")?;
        output.check_shape(input.shape)?;
        let call = AllReduce::new(sums, views.tensor(&output)?)
            .method(method(name)?)
            .fp32_acc(*fp32_acc)
            .pdl(*pdl)
            .complete_late(*completes_late);
        Ok(epilogue.map_or(call, |epilogue| call.epilogue(epilogue)))
    }
}

impl EpilogueArguments<'_> {
    fn describe<'v>(&self, views: &'v Views<'_>, input: &Operand<'_>) -> Outcome<Epilogue<'v>> {
        let Self(
            residual,
            gamma,
            norm_out,
            format,
            quant_out,
            scale_out,
            in_memory,
            scale,
            eps,
            bias,
        ) = self;
        let like_input = |operand: Operand<'_>, shape| {
            operand.check_type(input)?;
            operand.check_shape(shape)?;
            views.tensor(&operand)
        };
        let row = &input.shape[input.shape.len().saturating_sub(1)..];
        let residual = like_input(Operand::read(residual, "residual")?, input.shape)?;
        let gamma = like_input(Operand::read(gamma, "gamma")?, row)?;
        let mut epilogue =
            Epilogue::new(residual, gamma).eps(*eps).weight_bias(*bias).scale(*scale);
        if let Some(out) = norm_out {
            epilogue =
                epilogue.norm_out(like_input(Operand::write(out, "norm_out")?, input.shape)?);
        }
        match (format, quant_out) {
            (Some(format), Some(out)) => {
                epilogue = epilogue
                    .quant_out(format.get().0, views.bytes(&Operand::write(out, "quant_out")?)?);
            }
            (Some(_), None) => return Err(invalid("quant_out", "a format needs one")),
            (None, Some(_)) => return Err(invalid("format", "quant_out needs one")),
            (None, None) => {}
        }
        if let Some(out) = scale_out {
            epilogue = epilogue.scale_out(views.bytes(&Operand::write(out, "scale_out")?)?);
        }
        if let Some(scale) = in_memory {
            let scale = views.tensor(&Operand::read(scale, "scale")?)?;
            if scale.dtype() != Dtype::Fp32 {
                return Err(invalid("scale", format!("it is {}, not float32", scale.dtype())));
            }
            epilogue = epilogue.scale(Scale::Device(scale.as_bytes().cast()?));
        }
        Ok(epilogue)
    }
}
