//! The calls that queue work. No Python frame stands before them, since one would add a tenth to
//! the cost of a launch. Each releases the GIL, since even a launch can compile or wait.

use pyo3::prelude::*;
use symheap::BarrierMode;

use crate::{
    autograd::having_written, call::Arguments, communicator::Communicator, operand::Argument,
    plain, shapes::check_slices,
};

type Object<'py> = Bound<'py, PyAny>;

/// The base of `symheap.Communicator`.
#[pyclass(frozen, subclass, module = "symheap._native")]
pub struct Collectives(Py<Communicator>);

#[pymethods]
impl Collectives {
    #[new]
    fn new(native: Py<Communicator>) -> Self {
        Self(native)
    }

    /// Sums `input` over all members, and returns `output`.
    ///
    /// That is by default the input itself, or with an epilogue, its residual.
    #[pyo3(signature = (
        input, output=None, *, epilogue=None, method="auto", fp32_acc=true, pdl=false,
        complete_late=false, stream=None,
    ))]
    #[expect(clippy::too_many_arguments, reason = "they are Python's keywords")]
    fn all_reduce<'py>(
        &self,
        input: &Object<'py>,
        output: Option<&Object<'py>>,
        epilogue: Option<&Object<'py>>,
        #[pyo3(from_py_with = plain::method)] method: &str,
        #[pyo3(from_py_with = plain::fp32_acc)] fp32_acc: bool,
        #[pyo3(from_py_with = plain::pdl)] pdl: bool,
        #[pyo3(from_py_with = plain::complete_late)] complete_late: bool,
        stream: Option<&Object<'py>>,
    ) -> PyResult<Object<'py>> {
        let target = self.0.get().target(input.py(), stream)?;
        let arguments = Arguments::new(input, output, epilogue, method, fp32_acc)?;
        let views = self.0.get().job().heap.views_for(arguments.tensors())?;
        let call = arguments.describe(&views)?.pdl(pdl).complete_late(complete_late);
        let queued =
            target.queue(input.py(), |open, stream| open.all_reduce(&call, stream).map(drop));
        having_written(arguments.written(), queued)?;
        Ok(arguments.output().tensor().clone())
    }

    /// Fills `output` with every member's `input`, in rank order along the first axis, and
    /// returns it.
    #[pyo3(signature = (input, output, *, stream=None))]
    fn all_gather<'py>(
        &self,
        input: &Object<'py>,
        output: &Object<'py>,
        stream: Option<&Object<'py>>,
    ) -> PyResult<Object<'py>> {
        let target = self.0.get().target(input.py(), stream)?;
        let (from, to) = (Argument::new(input, "input")?, Argument::new(output, "output")?);
        let views = self.0.get().job().heap.views_for([&from, &to])?;
        let (own, all) = (from.read()?, to.write()?);
        all.check_type(&own)?;
        check_slices(&own, &all, target.ranks())?;
        let (own, all) = (views.bytes(&own)?, views.bytes(&all)?);
        let queued = target.queue(input.py(), |open, stream| open.all_gather(own, all, stream));
        having_written([&to], queued)?;
        Ok(output.clone())
    }

    /// Sums `input` over all members, and returns this rank's slice of that, along the first
    /// axis, in `output`.
    #[pyo3(signature = (input, output, *, stream=None))]
    fn reduce_scatter<'py>(
        &self,
        input: &Object<'py>,
        output: &Object<'py>,
        stream: Option<&Object<'py>>,
    ) -> PyResult<Object<'py>> {
        let target = self.0.get().target(input.py(), stream)?;
        let (from, to) = (Argument::new(input, "input")?, Argument::new(output, "output")?);
        let views = self.0.get().job().heap.views_for([&from, &to])?;
        let (all, own) = (from.read()?, to.write()?);
        check_slices(&own, &all, target.ranks())?;
        let (all, own) = (views.tensor(&all)?, views.tensor(&own)?);
        let queued = target.queue(input.py(), |open, stream| open.reduce_scatter(all, own, stream));
        having_written([&to], queued)?;
        Ok(output.clone())
    }

    /// No member's stream goes on before all have come here.
    #[pyo3(signature = (*, flat=false, stream=None))]
    fn barrier(
        &self,
        py: Python<'_>,
        #[pyo3(from_py_with = plain::flat)] flat: bool,
        stream: Option<&Object<'_>>,
    ) -> PyResult<()> {
        let mode = if flat { BarrierMode::Flat } else { BarrierMode::Hybrid };
        Ok(self.0.get().target(py, stream)?.queue(py, |open, stream| open.barrier(mode, stream))?)
    }
}
