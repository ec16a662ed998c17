//! Sessions. The library's types borrow from each other, which Python's objects cannot, so here
//! each keeps its owner alive and checks at run time what Rust checks when compiling.

use std::{mem::ManuallyDrop, sync::Arc};

use parking_lot::Mutex;
use pyo3::prelude::*;
use symheap::{DeviceSlice, Gathered, Tensor};

use crate::{
    communicator::{Communicator, Target},
    dlpack::{Argument, Code},
    error::{Outcome, invalid},
    export::{Memory, bytes_of},
};

#[pyfunction]
pub fn session_bytes(ranks: usize, slices: Vec<usize>) -> usize {
    symheap::SessionBuffer::bytes_for(ranks, slices)
}

/// # Safety
/// The caller must keep `owner` alive for as long as it uses the result.
unsafe fn unbound<T>(owner: &Arc<T>) -> &'static T {
    // SAFETY: the caller's promise; what an `Arc` holds never moves.
    unsafe { &*Arc::as_ptr(owner) }
}

/// In both structs a field borrows from those below it, which are dropped later.
struct Buffer {
    memory: symheap::SessionBuffer<'static>,
    _communicator: Arc<symheap::Communicator>,
}

struct Open {
    /// By their call's number, until they are waited for.
    results: Vec<Option<Results>>,
    /// Dropping it would queue a barrier, which garbage collection must not.
    session: ManuallyDrop<Box<symheap::Session<'static>>>,
    target: Arc<Target>,
    buffer: Arc<Buffer>,
}

enum Results {
    Gathered(symheap::Pending<'static, Vec<Gathered<'static, u8>>>),
    Summed(symheap::Pending<'static, Vec<Tensor<'static>>>),
}

/// The number of a session, and of one of its calls.
#[pyclass(frozen, module = "symheap._native")]
pub struct Pending(u64, usize);

#[derive(Default)]
struct State {
    open: Option<Open>,
    sessions: u64,
    buffer: Option<Arc<Buffer>>,
}

#[pyclass(frozen, module = "symheap._native")]
pub struct SessionBuffer {
    communicator: Py<Communicator>,
    /// Locked only without the GIL.
    state: Mutex<State>,
}

#[pymethods]
impl SessionBuffer {
    #[new]
    fn new(
        py: Python<'_>,
        owner: Py<Communicator>,
        max_bytes: usize,
        max_calls: usize,
        overlap_from: Option<usize>,
    ) -> Outcome<Self> {
        let communicator = owner.get().open()?;
        // SAFETY: `Buffer` keeps it.
        let memory =
            py.detach(|| unsafe { unbound(&communicator) }.session_buffer(max_bytes, max_calls))?;
        overlap_from.inspect(|&bytes| memory.set_overlap_from(bytes));
        let buffer = Some(Arc::new(Buffer { memory, _communicator: communicator }));
        Ok(Self { communicator: owner, state: State { buffer, ..State::default() }.into() })
    }

    /// Returns the session's number.
    fn open(&self, py: Python<'_>, stream: Option<&Bound<'_, PyAny>>) -> PyResult<u64> {
        let target = Arc::new(self.communicator.get().target(py, stream)?);
        let open = || -> Outcome<u64> {
            let mut state = self.state.lock();
            let buffer =
                state.buffer.clone().ok_or_else(|| invalid("session buffer", "it is closed"))?;
            // SAFETY: `Open` keeps both.
            let session = unsafe { unbound(&buffer).memory.open(&unbound(&target).stream) }?;
            let session = ManuallyDrop::new(Box::new(session));
            state.open = Some(Open { results: Vec::new(), session, target, buffer });
            state.sessions += 1;
            Ok(state.sessions)
        };
        Ok(py.detach(open)?)
    }

    fn inputs(
        &self,
        py: Python<'_>,
        number: u64,
        is_scatter: bool,
        shapes: Vec<Vec<i64>>,
        code: Code,
    ) -> Outcome<Vec<Memory>> {
        let ranks = self.communicator.get().open()?.group().size();
        let slices = shapes
            .iter()
            .map(|shape| Ok(bytes_of(shape, code)? / if is_scatter { ranks } else { 1 }));
        let slices = slices.collect::<Outcome<Vec<_>>>()?;
        let layouts = shapes.into_iter().map(|shape| (shape, code));
        let places = self.with_session(py, number, |session, _| {
            if is_scatter {
                session.scatter_inputs(&slices)
            } else {
                session.gather_inputs(&slices)
            }
        })?;
        self.export(places, layouts)
    }

    fn all_gather(
        &self,
        py: Python<'_>,
        number: u64,
        inputs: Vec<Bound<'_, PyAny>>,
    ) -> PyResult<Pending> {
        let (inputs, views) = (as_inputs(&inputs)?, self.communicator.get().job().views());
        let inputs = inputs.iter().map(|input| views.bytes(&input.read()?));
        let inputs = inputs.collect::<Outcome<Vec<_>>>()?;
        Ok(self.with_session(py, number, |session, results| {
            results.push(Some(Results::Gathered(session.all_gather_batch(&inputs)?)));
            Ok(Pending(number, results.len() - 1))
        })?)
    }

    fn reduce_scatter(
        &self,
        py: Python<'_>,
        number: u64,
        inputs: Vec<Bound<'_, PyAny>>,
    ) -> PyResult<Pending> {
        let (inputs, views) = (as_inputs(&inputs)?, self.communicator.get().job().views());
        let inputs = inputs.iter().map(|input| views.tensor(&input.read()?));
        let inputs = inputs.collect::<Outcome<Vec<_>>>()?;
        Ok(self.with_session(py, number, |session, results| {
            results.push(Some(Results::Summed(session.reduce_scatter_batch(&inputs)?)));
            Ok(Pending(number, results.len() - 1))
        })?)
    }

    fn wait(
        &self,
        py: Python<'_>,
        pending: &Pending,
        layouts: Vec<(Vec<i64>, Code)>,
    ) -> Outcome<Vec<Memory>> {
        let places = self.with_session(py, pending.0, |_, results| {
            Ok(match results.get_mut(pending.1).and_then(Option::take) {
                Some(Results::Gathered(own)) => {
                    own.wait()?.iter().map(Gathered::as_slice).collect()
                }
                Some(Results::Summed(own)) => own.wait()?.iter().map(Tensor::as_bytes).collect(),
                None => return Err(invalid("handle", "it has been waited for").0),
            })
        })?;
        self.export(places, layouts.into_iter())
    }

    fn end(&self, py: Python<'_>, number: u64) -> Outcome<()> {
        let Some(open) = py.detach(|| {
            let mut state = self.state.lock();
            (state.sessions == number).then(|| state.open.take()).flatten()
        }) else {
            return Ok(());
        };
        let Open { results, session, target, buffer: _kept } = open;
        drop(results);
        target.queue(py, move |_, _| ManuallyDrop::into_inner(session).end())
    }

    /// Collective.
    fn close(&self, py: Python<'_>) -> Outcome<()> {
        py.detach(|| {
            let mut state = self.state.lock();
            if state.open.is_some() {
                return Err(invalid("session buffer", "a session is still open"));
            }
            let buffer = state.buffer.take().and_then(Arc::into_inner);
            Ok(buffer.map_or(Ok(()), |buffer| buffer.memory.destroy())?)
        })
    }
}

impl SessionBuffer {
    fn with_session<T: Send>(
        &self,
        py: Python<'_>,
        number: u64,
        work: impl FnOnce(
            &'static symheap::Session<'static>,
            &mut Vec<Option<Results>>,
        ) -> symheap::Result<T>
        + Send,
    ) -> Outcome<T> {
        self.communicator.get().open()?;
        py.detach(|| {
            let mut state = self.state.lock();
            let is_current = state.sessions == number;
            let open = state.open.as_mut().filter(|_| is_current);
            let open = open.ok_or_else(|| invalid("session", "it has ended"))?;
            let session = &raw const **open.session;
            // SAFETY: the box outlives `results`, and of other borrows only addresses are kept.
            open.target.settle(work(unsafe { &*session }, &mut open.results))
        })
    }

    fn export(
        &self,
        places: Vec<DeviceSlice<'_, u8>>,
        layouts: impl Iterator<Item = (Vec<i64>, Code)>,
    ) -> Outcome<Vec<Memory>> {
        let job = self.communicator.get().job();
        places
            .into_iter()
            .zip(layouts)
            .map(|(place, (shape, code))| Memory::new(job, place, shape, code))
            .collect()
    }
}

fn as_inputs<'a, 'py>(tensors: &'a [Bound<'py, PyAny>]) -> PyResult<Vec<Argument<'a, 'py>>> {
    tensors.iter().map(|tensor| Argument::new(tensor, "input")).collect()
}
