//! The calls that queue work. `symheap.Communicator` documents them. Each releases the GIL, since
//! even a launch can compile or wait.

use pyo3::prelude::*;
use symheap::{BarrierMode, Reduction, Transfer};

use crate::{
    autograd::having_written,
    call::Arguments,
    communicator::Communicator,
    epilogue::native_epilogue,
    error::Outcome,
    heap::Heap,
    operand::Argument,
    plain,
    shapes::check_slices,
    splits::{Cut, Splits, row_bytes},
};

type Object<'py> = Bound<'py, PyAny>;

#[pyclass(frozen, module = "symheap._native")]
pub struct Collectives {
    communicator: Py<Communicator>,
    /// Whether autograd hears of what a call writes. It does not under torch.distributed.
    marks_writes: bool,
}

#[pymethods]
impl Collectives {
    #[new]
    fn new(communicator: Py<Communicator>, marks_writes: bool) -> Self {
        Self { communicator, marks_writes }
    }

    #[pyo3(signature = (
        input, output, op, stream=None, epilogue=None, method="auto", fp32_acc=true, pdl=false,
        complete_late=false,
    ))]
    #[expect(clippy::too_many_arguments, reason = "they are Python's keywords")]
    fn all_reduce<'py>(
        &self,
        input: &Object<'py>,
        output: Option<&Object<'py>>,
        #[pyo3(from_py_with = plain::op)] op: Reduction,
        stream: Option<&Object<'py>>,
        epilogue: Option<&Object<'py>>,
        #[pyo3(from_py_with = plain::method)] method: &str,
        #[pyo3(from_py_with = plain::fp32_acc)] fp32_acc: bool,
        #[pyo3(from_py_with = plain::pdl)] pdl: bool,
        #[pyo3(from_py_with = plain::complete_late)] complete_late: bool,
    ) -> PyResult<Object<'py>> {
        let target = self.communicator.get().target(input.py(), stream)?;
        let epilogue = epilogue.map(native_epilogue).transpose()?;
        let arguments = Arguments::new(input, output, op, epilogue.as_ref(), method, fp32_acc)?;
        let views = self.heap().views_for(arguments.tensors())?;
        let call = arguments.describe(&views)?.pdl(pdl).complete_late(complete_late);
        let queued =
            target.queue(input.py(), |open, stream| open.all_reduce(&call, stream).map(drop));
        self.having_written(arguments.written(), queued)?;
        Ok(arguments.output().tensor().clone())
    }

    #[pyo3(signature = (input, output, stream=None))]
    fn all_gather<'py>(
        &self,
        input: &Object<'py>,
        output: &Object<'py>,
        stream: Option<&Object<'py>>,
    ) -> PyResult<()> {
        let target = self.communicator.get().target(input.py(), stream)?;
        let (from, to) = (Argument::new(input, "input")?, Argument::new(output, "output")?);
        let views = self.heap().views_for([&from, &to])?;
        let (own, all) = (from.read()?, to.write()?);
        all.check_type(&own)?;
        check_slices(&own, &all, target.ranks())?;
        let (own, all) = (views.bytes(&own)?, views.bytes(&all)?);
        let queued = target.queue(input.py(), |open, stream| open.all_gather(own, all, stream));
        self.having_written([&to], queued)
    }

    #[pyo3(signature = (input, output, op, stream=None))]
    fn reduce_scatter<'py>(
        &self,
        input: &Object<'py>,
        output: &Object<'py>,
        #[pyo3(from_py_with = plain::op)] op: Reduction,
        stream: Option<&Object<'py>>,
    ) -> PyResult<()> {
        let target = self.communicator.get().target(input.py(), stream)?;
        let (from, to) = (Argument::new(input, "input")?, Argument::new(output, "output")?);
        let views = self.heap().views_for([&from, &to])?;
        let (all, own) = (from.read()?, to.write()?);
        check_slices(&own, &all, target.ranks())?;
        let (all, own) = (views.tensor(&all)?, views.tensor(&own)?);
        let queued =
            target.queue(input.py(), |open, stream| open.reduce_scatter_with(all, own, op, stream));
        self.having_written([&to], queued)
    }

    #[pyo3(signature = (input, output, root, op, stream=None))]
    fn reduce<'py>(
        &self,
        input: &Object<'py>,
        output: &Object<'py>,
        #[pyo3(from_py_with = plain::root)] root: usize,
        #[pyo3(from_py_with = plain::op)] op: Reduction,
        stream: Option<&Object<'py>>,
    ) -> PyResult<()> {
        let target = self.communicator.get().target(input.py(), stream)?;
        let (from, to) = (Argument::new(input, "input")?, Argument::new(output, "output")?);
        let views = self.heap().views_for([&from, &to])?;
        let is_root = root == target.rank();
        let (terms, result) = (from.read()?, if is_root { to.write() } else { to.read() }?);
        result.check_shape(terms.shape)?;
        let (terms, result) = (views.tensor(&terms)?, views.tensor(&result)?);
        let queued =
            target.queue(input.py(), |open, stream| open.reduce(terms, result, root, op, stream));
        self.having_written(is_root.then_some(&to), queued)
    }

    #[pyo3(signature = (tensor, root, stream=None))]
    fn broadcast<'py>(
        &self,
        tensor: &Object<'py>,
        #[pyo3(from_py_with = plain::root)] root: usize,
        stream: Option<&Object<'py>>,
    ) -> PyResult<()> {
        let target = self.communicator.get().target(tensor.py(), stream)?;
        let given = Argument::new(tensor, "tensor")?;
        let views = self.heap().views_for([&given])?;
        let data = views.bytes(&given.write()?)?;
        let queued =
            target.queue(tensor.py(), |open, stream| open.broadcast(data, data, root, stream));
        self.having_written((root != target.rank()).then_some(&given), queued)
    }

    #[pyo3(signature = (input, output, input_splits=None, output_splits=None, stream=None))]
    fn all_to_all<'py>(
        &self,
        input: &Object<'py>,
        output: &Object<'py>,
        input_splits: Option<&Object<'py>>,
        output_splits: Option<&Object<'py>>,
        stream: Option<&Object<'py>>,
    ) -> PyResult<()> {
        let (py, job) = (input.py(), self.communicator.get().job());
        let target = self.communicator.get().target(py, stream)?;
        let (from, to) = (Argument::new(input, "input")?, Argument::new(output, "output")?);
        let row_bytes = row_bytes(&from.read()?, &to.read()?)?;
        let cut = Cut { row_bytes, ranks: target.ranks(), device: job.device };
        let splits = [
            Splits::new(input_splits, "input_splits", &from, cut)?,
            Splits::new(output_splits, "output_splits", &to, cut)?,
        ];
        let counters = splits.iter().filter_map(Splits::tensor);
        let views = self.heap().views_for([&from, &to].into_iter().chain(counters))?;
        let (sent, received) = (views.bytes(&from.read()?)?, views.bytes(&to.write()?)?);
        let (sends, receives) = (splits[0].counts(&views)?, splits[1].counts(&views)?);
        let is_even = input_splits.is_none() && output_splits.is_none();
        let queued = target.queue(py, |open, stream| match is_even {
            true => open.all_to_all(sent, received, stream),
            false => open.all_to_all_v(sent, sends, received, receives, stream),
        });
        self.having_written([&to], queued)
    }

    /// Each item is a tensor and a peer.
    #[pyo3(signature = (sends, recvs, stream=None))]
    fn transfer<'py>(
        &self,
        py: Python<'py>,
        #[pyo3(from_py_with = plain::sends)] sends: Vec<(Object<'py>, Object<'py>)>,
        #[pyo3(from_py_with = plain::recvs)] recvs: Vec<(Object<'py>, Object<'py>)>,
        stream: Option<&Object<'py>>,
    ) -> PyResult<()> {
        let target = self.communicator.get().target(py, stream)?;
        let (sends, recvs) = (with_peers(&sends)?, with_peers(&recvs)?);
        let views = self.heap().views_for(sends.iter().chain(&recvs).map(|(tensor, _)| tensor))?;
        let mut transfers = Vec::with_capacity(sends.len() + recvs.len());
        for (tensor, peer) in &sends {
            transfers.push(Transfer::send(views.bytes(&tensor.read()?)?, *peer));
        }
        for (tensor, peer) in &recvs {
            transfers.push(Transfer::recv(views.bytes(&tensor.write()?)?, *peer));
        }
        let queued = target.queue(py, |open, stream| open.transfer(&transfers, stream));
        self.having_written(recvs.iter().map(|(tensor, _)| tensor), queued)
    }

    #[pyo3(signature = (flat=false, stream=None))]
    fn barrier(
        &self,
        py: Python<'_>,
        #[pyo3(from_py_with = plain::flat)] flat: bool,
        stream: Option<&Object<'_>>,
    ) -> PyResult<()> {
        let mode = if flat { BarrierMode::Flat } else { BarrierMode::Hybrid };
        let target = self.communicator.get().target(py, stream)?;
        Ok(target.queue(py, |open, stream| open.barrier(mode, stream))?)
    }
}

impl Collectives {
    fn heap(&self) -> &Heap {
        &self.communicator.get().job().heap
    }

    fn having_written<'a, 'py: 'a>(
        &self,
        tensors: impl IntoIterator<Item = &'a Argument<'a, 'py>>,
        queued: Outcome<()>,
    ) -> PyResult<()> {
        having_written(tensors.into_iter().filter(|_| self.marks_writes), queued)
    }
}

fn with_peers<'a, 'py>(
    pairs: &'a [(Object<'py>, Object<'py>)],
) -> PyResult<Vec<(Argument<'a, 'py>, usize)>> {
    let read =
        |(tensor, peer): &'a (_, _)| Ok((Argument::new(tensor, "tensor")?, plain::peer(peer)?));
    pairs.iter().map(read).collect()
}
