//! An all-reduce, from Python's arguments to the library's description.

use pyo3::{intern, prelude::*, pybacked::PyBackedStr, types::PyFloat};
use symheap::{AllReduce, Dtype, Epilogue, Method, Scale};

use crate::{
    dlpack::{Argument, Operand},
    error::{Outcome, invalid},
    job::Views,
};

type Object<'py> = Bound<'py, PyAny>;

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

/// The input, output, epilogue, method, `fp32_acc`, `pdl` and `complete_late`.
pub type Given<'py> =
    (Object<'py>, Option<Object<'py>>, Option<Object<'py>>, PyBackedStr, bool, bool, bool);

pub struct Arguments<'py> {
    input: Argument<'py>,
    output: Argument<'py>,
    epilogue: Option<EpilogueArguments<'py>>,
    method: Method,
    fp32_acc: bool,
    pdl: bool,
    completes_late: bool,
}

impl<'py> Arguments<'py> {
    pub fn new(given: Given<'py>) -> PyResult<Self> {
        let (input, output, epilogue, method, fp32_acc, pdl, completes_late) = given;
        let input = Argument::new(input, "input")?;
        let epilogue = epilogue.as_ref().map(EpilogueArguments::new).transpose()?;
        let output = match (output, &epilogue) {
            (Some(output), _) => Argument::new(output, "output")?,
            (None, Some(epilogue)) => epilogue.residual.renamed("output"),
            (None, None) => input.renamed("output"),
        };
        let method = method.parse().map_err(|why: String| invalid("method", why))?;
        Ok(Self { input, output, epilogue, method, fp32_acc, pdl, completes_late })
    }

    pub fn describe<'v>(&self, views: &'v Views<'_>) -> Outcome<AllReduce<'v>> {
        let input = self.input.read()?;
        let sums = views.tensor(&input)?;
        // Before the output, which by default is the residual.
        let epilogue = self.epilogue.as_ref().map(|own| own.describe(views, &input)).transpose()?;
        let output = self.output.write()?;
        output.check_shape(input.shape)?;
        let call = AllReduce::new(sums, views.tensor(&output)?)
            .method(self.method)
            .fp32_acc(self.fp32_acc)
            .pdl(self.pdl)
            .complete_late(self.completes_late);
        Ok(epilogue.map_or(call, |epilogue| call.epilogue(epilogue)))
    }
}

/// The attributes of a `symheap.Epilogue`.
#[derive(FromPyObject)]
struct GivenEpilogue<'py> {
    residual: Object<'py>,
    gamma: Object<'py>,
    norm_out: Option<Object<'py>>,
    format: Option<Object<'py>>,
    quant_out: Option<Object<'py>>,
    scale_out: Option<Object<'py>>,
    scale: Object<'py>,
    eps: f32,
    weight_bias: f32,
}

struct EpilogueArguments<'py> {
    residual: Argument<'py>,
    gamma: Argument<'py>,
    norm_out: Option<Argument<'py>>,
    quant_out: Option<(symheap::Format, Argument<'py>)>,
    scale_out: Option<Argument<'py>>,
    scale: ScaleArgument<'py>,
    eps: f32,
    weight_bias: f32,
}

enum ScaleArgument<'py> {
    Value(f32),
    InMemory(Argument<'py>),
}

impl<'py> EpilogueArguments<'py> {
    fn new(epilogue: &Object<'py>) -> PyResult<Self> {
        let given: GivenEpilogue<'py> =
            epilogue.extract().map_err(|why: PyErr| invalid("epilogue", why.to_string()))?;
        let optional = |tensor: Option<_>, name| tensor.map(|t| Argument::new(t, name)).transpose();
        let format = given.format.map(|format| match format.cast::<Format>() {
            Ok(format) => Ok(format.get().0),
            Err(_) => Err(invalid("format", format!("{format:?} is not a symheap.Format"))),
        });
        let quant_out = match (format.transpose()?, optional(given.quant_out, "quant_out")?) {
            (Some(_), None) => Err(invalid("quant_out", "a format needs one"))?,
            (None, Some(_)) => Err(invalid("format", "quant_out needs one"))?,
            (format, out) => format.zip(out),
        };
        // A failed look-up is slow, so the usual float is spared it.
        let is_tensor = !given.scale.is_instance_of::<PyFloat>()
            && given.scale.hasattr(intern!(epilogue.py(), "__dlpack__"))?;
        let scale = match is_tensor {
            true => ScaleArgument::InMemory(Argument::new(given.scale, "scale")?),
            false => ScaleArgument::Value(
                given.scale.extract().map_err(|why: PyErr| invalid("scale", why.to_string()))?,
            ),
        };
        Ok(Self {
            residual: Argument::new(given.residual, "residual")?,
            gamma: Argument::new(given.gamma, "gamma")?,
            norm_out: optional(given.norm_out, "norm_out")?,
            quant_out,
            scale_out: optional(given.scale_out, "scale_out")?,
            scale,
            eps: given.eps,
            weight_bias: given.weight_bias,
        })
    }

    fn describe<'v>(&self, views: &'v Views<'_>, input: &Operand<'_>) -> Outcome<Epilogue<'v>> {
        let like_input = |operand: Operand<'_>, shape| {
            operand.check_type(input)?;
            operand.check_shape(shape)?;
            views.tensor(&operand)
        };
        let row = &input.shape[input.shape.len().saturating_sub(1)..];
        let residual = like_input(self.residual.read()?, input.shape)?;
        let gamma = like_input(self.gamma.read()?, row)?;
        let mut epilogue =
            Epilogue::new(residual, gamma).eps(self.eps).weight_bias(self.weight_bias);
        if let Some(out) = &self.norm_out {
            epilogue = epilogue.norm_out(like_input(out.write()?, input.shape)?);
        }
        if let Some((format, out)) = &self.quant_out {
            epilogue = epilogue.quant_out(*format, views.bytes(&out.write()?)?);
        }
        if let Some(out) = &self.scale_out {
            epilogue = epilogue.scale_out(views.bytes(&out.write()?)?);
        }
        match &self.scale {
            ScaleArgument::Value(scale) => Ok(epilogue.scale(*scale)),
            ScaleArgument::InMemory(scale) => {
                let scale = views.tensor(&scale.read()?)?;
                if scale.dtype() != Dtype::Fp32 {
                    return Err(invalid("scale", format!("it is {}, not float32", scale.dtype())));
                }
                Ok(epilogue.scale(Scale::Device(scale.as_bytes().cast()?)))
            }
        }
    }
}
