//! An all-reduce, from Python's arguments to the library's description.

use pyo3::prelude::*;
use symheap::{AllReduce, Method, Reduction};

use crate::{
    epilogue::EpilogueArguments,
    error::{Outcome, invalid},
    heap::Views,
    operand::Argument,
};

pub struct Arguments<'a, 'py> {
    input: Argument<'a, 'py>,
    output: Option<Argument<'a, 'py>>,
    op: Reduction,
    epilogue: Option<EpilogueArguments<'a, 'py>>,
    method: Method,
    fp32_acc: bool,
}

impl<'a, 'py> Arguments<'a, 'py> {
    pub fn new(
        input: &'a Bound<'py, PyAny>,
        output: Option<&'a Bound<'py, PyAny>>,
        op: Reduction,
        epilogue: Option<&'a Bound<'py, PyAny>>,
        method: &str,
        fp32_acc: bool,
    ) -> PyResult<Self> {
        Ok(Self {
            input: Argument::new(input, "input")?,
            output: output.map(|output| Argument::new(output, "output")).transpose()?,
            op,
            epilogue: epilogue.map(EpilogueArguments::new).transpose()?,
            method: method.parse().map_err(|why: String| invalid("method", why))?,
            fp32_acc,
        })
    }

    /// What gets the sum: by default the input, or an epilogue's residual if there is one.
    pub fn output(&self) -> &Argument<'a, 'py> {
        let residual = self.epilogue.as_ref().and_then(|epilogue| epilogue.residual.as_ref());
        self.output.as_ref().or(residual).unwrap_or(&self.input)
    }

    pub fn tensors(&self) -> impl Iterator<Item = &Argument<'a, 'py>> {
        let of_epilogue = self.epilogue.iter().flat_map(EpilogueArguments::tensors);
        [&self.input].into_iter().chain(&self.output).chain(of_epilogue)
    }

    pub fn written(&self) -> impl Iterator<Item = &Argument<'a, 'py>> {
        let finalized = self.epilogue.iter().flat_map(|own| &own.experts).map(|_| &self.input);
        [self.output()]
            .into_iter()
            .chain(finalized)
            .chain(self.epilogue.iter().flat_map(EpilogueArguments::written))
    }

    pub fn describe<'v>(&self, views: &'v Views<'_>) -> Outcome<AllReduce<'v>> {
        let input = self.input.read()?;
        let sums = views.tensor(&input)?;
        let (epilogue, output) = match &self.epilogue {
            None => (None, self.output().write_beside(&input)?),
            Some(own) => {
                let residual = own.residual.as_ref().map(Argument::read).transpose()?;
                let epilogue = own.describe(views, &input, residual.as_ref())?;
                (Some(epilogue), self.output().write_beside(residual.as_ref().unwrap_or(&input))?)
            }
        };
        output.check_shape(input.shape)?;
        let call = AllReduce::new(sums, views.tensor(&output)?);
        let call = call.reduction(self.op).method(self.method).fp32_acc(self.fp32_acc);
        Ok(epilogue.map_or(call, |epilogue| call.epilogue(epilogue)))
    }
}
