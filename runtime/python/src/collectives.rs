//! The calls that queue work. No Python frame stands before them, since one would add a tenth to
//! the cost of a launch. Each releases the GIL, since even a launch can compile or wait.

use pyo3::prelude::*;
use symheap::BarrierMode;

use crate::{call::Arguments, communicator::Communicator, dlpack::Argument};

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
        method: &str,
        fp32_acc: bool,
        pdl: bool,
        complete_late: bool,
        stream: Option<&Object<'py>>,
    ) -> PyResult<Object<'py>> {
        let target = self.0.get().target(input.py(), stream)?;
        let arguments = Arguments::new(input, output, epilogue, method, fp32_acc)?;
        let views = self.0.get().job().views();
        let call = arguments.describe(&views)?.pdl(pdl).complete_late(complete_late);
        target.queue(input.py(), |open, stream| open.all_reduce(&call, stream).map(drop))?;
        Ok(arguments.output().tensor().clone())
    }

    /// Fills `output` with every member's `input`, in rank order, and returns it.
    #[pyo3(signature = (input, output, *, stream=None))]
    fn all_gather<'py>(
        &self,
        input: &Object<'py>,
        output: &Object<'py>,
        stream: Option<&Object<'py>>,
    ) -> PyResult<Object<'py>> {
        let target = self.0.get().target(input.py(), stream)?;
        let (from, to) = (Argument::new(input, "input")?, Argument::new(output, "output")?);
        let (views, from, to) = (self.0.get().job().views(), from.read()?, to.write()?);
        to.check_type(&from)?;
        let (from, to) = (views.bytes(&from)?, views.bytes(&to)?);
        target.queue(input.py(), |open, stream| open.all_gather(from, to, stream))?;
        Ok(output.clone())
    }

    /// Sums `input` over all members, and returns this rank's slice of that in `output`.
    #[pyo3(signature = (input, output, *, stream=None))]
    fn reduce_scatter<'py>(
        &self,
        input: &Object<'py>,
        output: &Object<'py>,
        stream: Option<&Object<'py>>,
    ) -> PyResult<Object<'py>> {
        let target = self.0.get().target(input.py(), stream)?;
        let (from, to) = (Argument::new(input, "input")?, Argument::new(output, "output")?);
        let views = self.0.get().job().views();
        let (from, to) = (views.tensor(&from.read()?)?, views.tensor(&to.write()?)?);
        target.queue(input.py(), |open, stream| open.reduce_scatter(from, to, stream))?;
        Ok(output.clone())
    }

    /// No member's stream goes on before all have come here.
    #[pyo3(signature = (*, flat=false, stream=None))]
    fn barrier(&self, py: Python<'_>, flat: bool, stream: Option<&Object<'_>>) -> PyResult<()> {
        let mode = if flat { BarrierMode::Flat } else { BarrierMode::Hybrid };
        Ok(self.0.get().target(py, stream)?.queue(py, |open, stream| open.barrier(mode, stream))?)
    }
}
