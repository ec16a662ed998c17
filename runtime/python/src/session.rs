//! Sessions. The library's types borrow from each other, which Python's objects cannot, so here
//! each keeps its owner alive and checks at run time what Rust checks when compiling.

use std::{mem::ManuallyDrop, sync::Arc};

use parking_lot::Mutex;
use pyo3::prelude::*;
use symheap::{DeviceSlice, Gathered, Tensor};

use crate::{
    autograd::having_written,
    communicator::{Communicator, Target},
    dlpack::Code,
    error::{Outcome, invalid},
    export::{Memory, Trace, bytes_of},
    heap::Heap,
    operand::Argument,
    plain::{self, Shape},
    signals,
};

#[pyfunction]
pub fn session_bytes(
    ranks: usize,
    #[pyo3(from_py_with = plain::slice_bytes)] slices: Vec<usize>,
) -> usize {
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
    calls: Calls,
    /// Dropping it would queue a barrier, which garbage collection must not.
    session: ManuallyDrop<Box<symheap::Session<'static>>>,
    target: Arc<Target>,
    buffer: Arc<Buffer>,
}

enum Results {
    Gathered(symheap::Pending<'static, Vec<Gathered<'static, u8>>>),
    Summed(symheap::Pending<'static, Vec<Tensor<'static>>>),
    Arrived(Vec<DeviceSlice<'static, u8>>),
}

impl Results {
    fn wait(self) -> symheap::Result<Vec<DeviceSlice<'static, u8>>> {
        Ok(match self {
            Self::Gathered(own) => own.wait()?.iter().map(Gathered::as_slice).collect(),
            Self::Summed(own) => own.wait()?.iter().map(Tensor::as_bytes).collect(),
            Self::Arrived(places) => places,
        })
    }
}

/// A session's results by their call's number, until they are waited for.
#[derive(Default)]
struct Calls(Vec<Option<Results>>);

/// Without its end, nothing else orders a session's calls before the reuse of their inputs.
impl Drop for Calls {
    fn drop(&mut self) {
        self.0.drain(..).flatten().for_each(|results| drop(results.wait()));
    }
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

#[pyclass(frozen, weakref, module = "symheap._native")]
pub struct SessionBuffer {
    communicator: Py<Communicator>,
    /// Locked only without the GIL.
    state: Mutex<State>,
    /// The tensors that the latest session has handed out.
    exported: Mutex<Vec<Trace>>,
}

#[pymethods]
impl SessionBuffer {
    #[new]
    fn new(
        py: Python<'_>,
        owner: Py<Communicator>,
        #[pyo3(from_py_with = plain::max_bytes)] max_bytes: usize,
        #[pyo3(from_py_with = plain::max_calls)] max_calls: usize,
        #[pyo3(from_py_with = plain::overlap_from)] overlap_from: Option<usize>,
    ) -> Outcome<Self> {
        let communicator = owner.get().open()?;
        // SAFETY: `Buffer` keeps it.
        let memory =
            py.detach(|| unsafe { unbound(&communicator) }.session_buffer(max_bytes, max_calls))?;
        overlap_from.inspect(|&bytes| memory.set_overlap_from(bytes));
        let buffer = Some(Arc::new(Buffer { memory, _communicator: communicator }));
        let state = State { buffer, ..State::default() }.into();
        Ok(Self { communicator: owner, state, exported: Mutex::default() })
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
            state.open = Some(Open { calls: Calls::default(), session, target, buffer });
            self.mark_exported_stale();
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
        #[pyo3(from_py_with = plain::shapes)] shapes: Vec<Shape>,
        code: Code,
    ) -> Outcome<Vec<Memory>> {
        let ranks = self.communicator.get().open()?.group().size();
        let slices = shapes
            .iter()
            .map(|shape| Ok(bytes_of(&shape.0, code)? / if is_scatter { ranks } else { 1 }));
        let slices = slices.collect::<Outcome<Vec<_>>>()?;
        let layouts = shapes.into_iter().map(|shape| (shape.0, code));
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
        let tensors = as_inputs(&inputs)?;
        let views = self.heap().views_for(&tensors)?;
        let inputs = tensors.iter().map(|input| views.bytes(&input.read()?));
        let inputs = inputs.collect::<Outcome<Vec<_>>>()?;
        Ok(self
            .call(py, number, |session| session.all_gather_batch(&inputs).map(Results::Gathered))?)
    }

    fn reduce_scatter(
        &self,
        py: Python<'_>,
        number: u64,
        inputs: Vec<Bound<'_, PyAny>>,
    ) -> PyResult<Pending> {
        let tensors = as_inputs(&inputs)?;
        let views = self.heap().views_for(&tensors)?;
        let inputs = tensors.iter().map(|input| views.tensor(&input.read()?));
        let inputs = inputs.collect::<Outcome<Vec<_>>>()?;
        let queued = self
            .call(py, number, |session| session.reduce_scatter_batch(&inputs).map(Results::Summed));
        // An input that is in place gets this rank's sums.
        let is_in_place = |input: &Tensor<'_>| {
            self.exported.lock().iter().any(|place| place.covers(input.as_bytes().address()))
        };
        let in_place = tensors.iter().zip(&inputs).filter(|(_, input)| is_in_place(input));
        having_written(in_place.map(|(tensor, _)| tensor), queued)
    }

    fn wait(
        &self,
        py: Python<'_>,
        pending: &Pending,
        layouts: Vec<(Vec<i64>, Code)>,
    ) -> Outcome<Vec<Memory>> {
        let places = self.with_session(py, pending.0, |_, calls| {
            let results = calls.0.get_mut(pending.1).and_then(Option::take);
            results.ok_or_else(|| invalid("handle", "it has been waited for").0)?.wait()
        })?;
        self.export(places, layouts.into_iter())
    }

    /// Queues the session's barrier. The simulator waits for it only if it `settles`.
    fn end(&self, py: Python<'_>, number: u64, settles: bool) -> Outcome<()> {
        if !self.may_end()? {
            return Ok(());
        }
        py.detach(|| {
            let mut state = self.state.lock();
            let open = (state.sessions == number).then(|| state.open.take()).flatten();
            drop(state);
            let Some(Open { mut calls, session, target, buffer: _kept }) = open else {
                return Ok(());
            };
            calls.0.clear();
            let queued = ManuallyDrop::into_inner(session).end();
            if settles { target.settle(queued) } else { Ok(queued?) }
        })
    }

    /// Lets go of the memory without freeing it, unless a call is still using it. Local.
    fn forget(&self, py: Python<'_>) {
        py.detach(|| {
            if let Some(mut state) = self.state.try_lock() {
                (state.open, state.buffer) = (None, None);
            }
        });
    }

    /// Collective.
    fn close(&self, py: Python<'_>) -> Outcome<()> {
        if !self.may_end()? {
            return Ok(());
        }
        py.detach(|| {
            let mut state = self.state.lock();
            if state.open.is_some() {
                return Err(invalid("session buffer", "a session is still open"));
            }
            self.mark_exported_stale();
            let buffer = state.buffer.take().and_then(Arc::into_inner);
            Ok(buffer.map_or(Ok(()), |buffer| buffer.memory.destroy())?)
        })
    }
}

impl SessionBuffer {
    fn heap(&self) -> &Heap {
        &self.communicator.get().job().heap
    }

    fn may_end(&self) -> Outcome<bool> {
        signals::refuse_handler()?;
        Ok(!self.communicator.get().job().is_inherited())
    }

    fn mark_exported_stale(&self) {
        self.heap().mark_stale(std::mem::take(&mut *self.exported.lock()));
    }

    fn call(
        &self,
        py: Python<'_>,
        number: u64,
        queue: impl FnOnce(&'static symheap::Session<'static>) -> symheap::Result<Results> + Send,
    ) -> Outcome<Pending> {
        let is_simulated = self.communicator.get().job().is_simulated();
        self.with_session(py, number, |session, calls| {
            let results = queue(session)?;
            // A call on the buffer's own stream must end before it returns too, since it reads
            // host tensors.
            calls.0.push(Some(if is_simulated {
                Results::Arrived(results.wait()?)
            } else {
                results
            }));
            Ok(Pending(number, calls.0.len() - 1))
        })
    }

    fn with_session<T: Send>(
        &self,
        py: Python<'_>,
        number: u64,
        work: impl FnOnce(&'static symheap::Session<'static>, &mut Calls) -> symheap::Result<T> + Send,
    ) -> Outcome<T> {
        self.communicator.get().open()?;
        py.detach(|| {
            let mut state = self.state.lock();
            let is_current = state.sessions == number;
            let open = state.open.as_mut().filter(|_| is_current);
            let open = open.ok_or_else(|| invalid("session", "it has ended"))?;
            let session = &raw const **open.session;
            // SAFETY: the box outlives `calls`, and of other borrows only addresses are kept.
            open.target.settle(work(unsafe { &*session }, &mut open.calls))
        })
    }

    fn export(
        &self,
        places: Vec<DeviceSlice<'_, u8>>,
        layouts: impl Iterator<Item = (Vec<i64>, Code)>,
    ) -> Outcome<Vec<Memory>> {
        let job = self.communicator.get().job();
        let export = |(place, (shape, code))| Memory::new(job, place, shape, code);
        let all = places.into_iter().zip(layouts).map(export).collect::<Outcome<Vec<_>>>()?;
        self.exported.lock().extend(all.iter().map(Memory::trace));
        Ok(all)
    }
}

fn as_inputs<'a, 'py>(tensors: &'a [Bound<'py, PyAny>]) -> PyResult<Vec<Argument<'a, 'py>>> {
    tensors.iter().map(|tensor| Argument::new(tensor, "input")).collect()
}
