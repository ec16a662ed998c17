//! The operands of a MoE finalize, from Python's objects to the library's description.

use pyo3::prelude::*;
use symheap::Dtype;

use crate::{
    error::{Outcome, invalid},
    heap::Views,
    operand::{Argument, Operand},
};

/// The fields of a `symheap.Experts`.
#[derive(FromPyObject)]
pub struct Experts {
    expert_out: Py<PyAny>,
    row_of: Py<PyAny>,
    expert_weight: Py<PyAny>,
    shared_out: Option<Py<PyAny>>,
}

impl Experts {
    pub fn tensors(&self) -> impl Iterator<Item = &Py<PyAny>> {
        [&self.expert_out, &self.row_of, &self.expert_weight].into_iter().chain(&self.shared_out)
    }
}

/// The same in one call.
pub struct ExpertArguments<'a, 'py> {
    expert_out: Argument<'a, 'py>,
    row_of: Argument<'a, 'py>,
    expert_weight: Argument<'a, 'py>,
    shared_out: Option<Argument<'a, 'py>>,
}

impl<'a, 'py> ExpertArguments<'a, 'py> {
    pub fn new(py: Python<'py>, given: &'a Experts) -> PyResult<Self> {
        let argument = |tensor: &'a Py<PyAny>, name| Argument::new(tensor.bind(py), name);
        Ok(Self {
            expert_out: argument(&given.expert_out, "expert_out")?,
            row_of: argument(&given.row_of, "row_of")?,
            expert_weight: argument(&given.expert_weight, "expert_weight")?,
            shared_out: given
                .shared_out
                .as_ref()
                .map(|own| argument(own, "shared_out"))
                .transpose()?,
        })
    }

    pub fn tensors(&self) -> impl Iterator<Item = &Argument<'a, 'py>> {
        [&self.expert_out, &self.row_of, &self.expert_weight].into_iter().chain(&self.shared_out)
    }

    pub fn describe<'v>(
        &self,
        views: &'v Views<'_>,
        input: &Operand<'_>,
    ) -> Outcome<symheap::Experts<'v>> {
        let (expert_out, row_of) = (self.expert_out.read()?, self.row_of.read()?);
        let weights = self.expert_weight.read()?;
        expert_out.check_type(input)?;
        expert_out.check_shape(&with_last(expert_out.shape, input.shape))?;
        row_of.check_shape(&with_last(input.shape, row_of.shape))?;
        weights.check_shape(row_of.shape)?;
        let of_type = |operand: &Operand<'_>, dtype| match operand.dtype.reducible() == Some(dtype)
        {
            true => views.bytes(operand),
            false => {
                Err(invalid(operand.name, format!("it is {}, not {dtype}", operand.dtype.name())))
            }
        };
        let experts = symheap::Experts::new(
            views.tensor(&expert_out)?,
            of_type(&row_of, Dtype::Int32)?.cast()?,
            of_type(&weights, Dtype::Fp32)?.cast()?,
        );
        let Some(shared_out) = &self.shared_out else { return Ok(experts) };
        let shared_out = shared_out.read()?;
        shared_out.check_type(input)?;
        shared_out.check_shape(input.shape)?;
        Ok(experts.shared_out(views.tensor(&shared_out)?))
    }
}

/// `shape`, with the last axis of `other`.
fn with_last(shape: &[i64], other: &[i64]) -> Vec<i64> {
    shape[..shape.len().saturating_sub(1)].iter().chain(other.last()).copied().collect()
}
