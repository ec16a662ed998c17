//! What can be fused into an all-reduce, from Python's objects to the library's description.

use pyo3::{PyClass, PyTraverseError, PyVisit, intern, prelude::*, types::PyFloat};
use symheap::{Dtype, Scale};

use crate::{
    error::{Outcome, invalid},
    experts::{ExpertArguments, Experts},
    heap::Views,
    operand::{Argument, Operand},
    plain,
    shapes::Quantized,
};

/// The base of `symheap.Format`.
#[pyclass(frozen, subclass, module = "symheap._native")]
pub struct Format(symheap::Format);

#[pymethods]
impl Format {
    #[new]
    #[pyo3(signature = (name, *, group_size=128, scale_layout="128x4"))]
    fn new(
        #[pyo3(from_py_with = plain::name)] name: &str,
        #[pyo3(from_py_with = plain::group_size)] group_size: usize,
        #[pyo3(from_py_with = plain::scale_layout)] scale_layout: &str,
    ) -> Outcome<Self> {
        let layout = scale_layout.parse().map_err(|why: String| invalid("scale_layout", why))?;
        let format = match &*name.to_ascii_lowercase() {
            "fp8" => symheap::Format::Fp8,
            "dynamic_fp8" => symheap::Format::DynamicFp8,
            "group_fp8" => symheap::Format::GroupFp8(group_size),
            "group_fp8_f32" => symheap::Format::GroupFp8F32(group_size),
            "mxfp8" => symheap::Format::Mxfp8(layout),
            "fp4" => symheap::Format::Fp4(layout),
            _ => {
                let reason = format!(
                    "'{name}' is not fp8, dynamic_fp8, group_fp8, group_fp8_f32, mxfp8 or fp4"
                );
                return Err(invalid("name", reason));
            }
        };
        Ok(format.check(0).map(|()| Self(format))?)
    }

    /// The size of the quantised values.
    fn quant_bytes(
        &self,
        #[pyo3(from_py_with = plain::tokens)] tokens: u32,
        #[pyo3(from_py_with = plain::hidden)] hidden: u32,
    ) -> usize {
        self.0.quant_bytes(tokens as usize, hidden as usize)
    }

    /// The size of the scales, with their padding.
    fn scale_bytes(
        &self,
        #[pyo3(from_py_with = plain::tokens)] tokens: u32,
        #[pyo3(from_py_with = plain::hidden)] hidden: u32,
    ) -> usize {
        self.0.scale_bytes(tokens as usize, hidden as usize)
    }

    fn __repr__(&self) -> String {
        format!("<symheap.Format {:?}>", self.0)
    }
}

enum GivenScale {
    Value(f64),
    InMemory(Py<PyAny>),
}

impl GivenScale {
    fn new(scale: Bound<'_, PyAny>) -> PyResult<Self> {
        // A failed look-up is slow, so the usual float is spared it.
        if !scale.is_instance_of::<PyFloat>() && scale.hasattr(intern!(scale.py(), "__dlpack__"))? {
            return Ok(Self::InMemory(scale.unbind()));
        }
        Ok(Self::Value(plain::read(&scale, "scale")?))
    }

    fn tensor(&self) -> Option<&Py<PyAny>> {
        if let Self::InMemory(tensor) = self { Some(tensor) } else { None }
    }
}

/// A `symheap.Epilogue`, checked, in a form that a call reads quickly.
#[pyclass(frozen, module = "symheap._native")]
pub struct Epilogue {
    residual: Option<Py<PyAny>>,
    gamma: Py<PyAny>,
    norm_out: Option<Py<PyAny>>,
    format: Option<symheap::Format>,
    quant_out: Option<Py<PyAny>>,
    scale_out: Option<Py<PyAny>>,
    scale: GivenScale,
    eps: f64,
    weight_bias: f64,
    sharded_residual: bool,
    experts: Option<Experts>,
}

#[pymethods]
impl Epilogue {
    #[new]
    #[expect(clippy::too_many_arguments, reason = "they are Python's keywords")]
    fn new(
        residual: Option<Py<PyAny>>,
        gamma: Py<PyAny>,
        norm_out: Option<Py<PyAny>>,
        format: Option<&Bound<'_, PyAny>>,
        quant_out: Option<Py<PyAny>>,
        scale_out: Option<Py<PyAny>>,
        scale: Bound<'_, PyAny>,
        #[pyo3(from_py_with = plain::eps)] eps: f64,
        #[pyo3(from_py_with = plain::weight_bias)] weight_bias: f64,
        #[pyo3(from_py_with = plain::sharded_residual)] sharded_residual: bool,
        experts: Option<&Bound<'_, PyAny>>,
    ) -> PyResult<Self> {
        let format = match (format, &quant_out) {
            (Some(format), Some(_)) => Some(instance::<Format>(format, "format")?.get().0),
            (Some(_), None) => Err(invalid("quant_out", "a format needs one"))?,
            (None, Some(_)) => Err(invalid("format", "quant_out needs one"))?,
            (None, None) => None,
        };
        let experts = experts.map(|own| {
            let reason = || format!("it is a {}, not a symheap.Experts", type_name(own));
            own.extract().map_err(|_| invalid("experts", reason()))
        });
        let scale = GivenScale::new(scale)?;
        Ok(Self {
            residual,
            gamma,
            norm_out,
            format,
            quant_out,
            scale_out,
            scale,
            eps,
            weight_bias,
            sharded_residual,
            experts: experts.transpose()?,
        })
    }

    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        let optional = [&self.residual, &self.norm_out, &self.quant_out, &self.scale_out]
            .into_iter()
            .flatten();
        let of_experts = self.experts.iter().flat_map(Experts::tensors);
        let mut tensors =
            optional.chain([&self.gamma]).chain(self.scale.tensor()).chain(of_experts);
        tensors.try_for_each(|tensor| visit.call(tensor))
    }
}

/// What a `symheap.Epilogue` holds. Anything else is left for `EpilogueArguments` to refuse.
pub fn native_epilogue<'py>(given: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
    Ok(given.getattr_opt(intern!(given.py(), "_native"))?.unwrap_or_else(|| given.clone()))
}

/// An `Epilogue` in one call. Its tensors are read anew, since they can be resized in place.
pub struct EpilogueArguments<'a, 'py> {
    given: &'a Epilogue,
    pub residual: Option<Argument<'a, 'py>>,
    pub experts: Option<ExpertArguments<'a, 'py>>,
    gamma: Argument<'a, 'py>,
    norm_out: Option<Argument<'a, 'py>>,
    quant_out: Option<Argument<'a, 'py>>,
    scale_out: Option<Argument<'a, 'py>>,
    scale: Option<Argument<'a, 'py>>,
}

impl<'a, 'py> EpilogueArguments<'a, 'py> {
    pub fn new(epilogue: &'a Bound<'py, PyAny>) -> PyResult<Self> {
        let (py, given) = (epilogue.py(), instance::<Epilogue>(epilogue, "epilogue")?.get());
        let optional = |tensor: Option<&'a Py<PyAny>>, name| {
            tensor.map(|tensor| Argument::new(tensor.bind(py), name)).transpose()
        };
        Ok(Self {
            given,
            residual: optional(given.residual.as_ref(), "residual")?,
            experts: given.experts.as_ref().map(|own| ExpertArguments::new(py, own)).transpose()?,
            gamma: Argument::new(given.gamma.bind(py), "gamma")?,
            norm_out: optional(given.norm_out.as_ref(), "norm_out")?,
            quant_out: optional(given.quant_out.as_ref(), "quant_out")?,
            scale_out: optional(given.scale_out.as_ref(), "scale_out")?,
            scale: optional(given.scale.tensor(), "scale")?,
        })
    }

    pub fn tensors(&self) -> impl Iterator<Item = &Argument<'a, 'py>> {
        let of_experts = self.experts.iter().flat_map(ExpertArguments::tensors);
        self.residual
            .iter()
            .chain([&self.gamma])
            .chain(&self.scale)
            .chain(of_experts)
            .chain(self.written())
    }

    /// Besides the call's output.
    pub fn written(&self) -> impl Iterator<Item = &Argument<'a, 'py>> {
        [&self.norm_out, &self.quant_out, &self.scale_out].into_iter().flatten()
    }

    /// `residual` is this epilogue's own, which the caller has read because it may be the output.
    pub fn describe<'v>(
        &self,
        views: &'v Views<'_>,
        input: &Operand<'_>,
        residual: Option<&Operand<'_>>,
    ) -> Outcome<symheap::Epilogue<'v>> {
        let like_input = |operand: &Operand<'_>, shape| {
            operand.check_type(input)?;
            operand.check_shape(shape)?;
            views.tensor(operand)
        };
        let (given, row) = (self.given, &input.shape[input.shape.len().saturating_sub(1)..]);
        let residual = residual.map(|own| like_input(own, input.shape)).transpose()?;
        let gamma = like_input(&self.gamma.read()?, row)?;
        let bare = symheap::Epilogue::without_residual(gamma);
        let mut epilogue = (residual.map_or(bare, |own| symheap::Epilogue::new(own, gamma)))
            .sharded_residual(given.sharded_residual)
            .eps(given.eps as f32)
            .weight_bias(given.weight_bias as f32);
        if let Some(experts) = &self.experts {
            epilogue = epilogue.moe_finalize(experts.describe(views, &input.writable()?)?);
        }
        if let Some(out) = &self.norm_out {
            epilogue = epilogue.norm_out(like_input(&out.write_beside(input)?, input.shape)?);
        }
        let quantized = given.format.map(|format| Quantized::new(format, input));
        if let (Some(quantized), Some(out)) = (quantized, &self.quant_out) {
            let out = out.write()?;
            quantized.check_codes(&out)?;
            epilogue = epilogue.quant_out(quantized.format, views.bytes(&out)?);
        }
        if let Some(out) = &self.scale_out {
            let out =
                if quantized.is_some() { out.read_strided() } else { out.read() }?.writable()?;
            let room = quantized.map_or(Ok(out.bytes()), |own| own.room_for_scales(&out))?;
            epilogue = epilogue.scale_out(views.span(&out, room)?);
        }
        if let GivenScale::Value(scale) = given.scale {
            epilogue = epilogue.scale(scale as f32);
        } else if let Some(scale) = &self.scale {
            let scale = views.tensor(&scale.read()?)?;
            if scale.dtype() != Dtype::Fp32 {
                return Err(invalid("scale", format!("it is {}, not float32", scale.dtype())));
            }
            epilogue = epilogue.scale(Scale::Device(scale.as_bytes().cast()?));
        }
        Ok(epilogue)
    }
}

fn instance<'a, 'py, T: PyClass>(
    object: &'a Bound<'py, PyAny>,
    argument: &str,
) -> Outcome<&'a Bound<'py, T>> {
    let reason =
        || format!("it is a {}, not a symheap.{}", type_name(object), <T as PyClass>::NAME);
    object.cast().map_err(|_| invalid(argument, reason()))
}

fn type_name(object: &Bound<'_, PyAny>) -> String {
    object.get_type().name().map_or_else(|_| "value".into(), |name| name.to_string())
}
