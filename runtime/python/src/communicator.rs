//! A communicator's life, its symmetric tensors and its health. Whatever waits releases the GIL.

use std::sync::Arc;

use parking_lot::Mutex;
use pyo3::prelude::*;
use symheap::{AllReduce, Error, Group, Stream};

use crate::{
    autograd::having_written,
    call::Arguments,
    dlpack::{Code, DataType},
    epilogue::native_epilogue,
    error::{Failure, Outcome},
    export::{Memory, bytes_of},
    heap::Allocation,
    job::Job,
    operand::Argument,
    plain::{self, Shape},
    signals,
    streams::raw_stream,
};

/// An all-reduce's input, output and epilogue; and its `op`, method and `fp32_acc`.
type Given<'py> = (Object<'py>, Option<Object<'py>>, Option<Object<'py>>, [Object<'py>; 3]);
type Object<'py> = Bound<'py, PyAny>;

#[pyclass(frozen, module = "symheap._native")]
pub struct Communicator {
    #[pyo3(get)]
    job: Py<Job>,
    /// Whether `init` made it.
    #[pyo3(get)]
    is_world: bool,
    /// Calls and session buffers share it while they last.
    open: Mutex<Option<Arc<symheap::Communicator>>>,
    /// On the simulator each has its own, so that threads can wait on several at once.
    simulated_stream: Mutex<Option<Stream>>,
}

#[pymethods]
impl Communicator {
    #[new]
    fn new(py: Python<'_>, job: Py<Job>) -> Outcome<Self> {
        let world = job.get().world()?;
        Ok(Self { is_world: true, ..Self::create(py, job, &world)? })
    }

    fn split(
        &self,
        py: Python<'_>,
        #[pyo3(from_py_with = plain::color)] color: u64,
    ) -> Outcome<Self> {
        let parent = self.open()?;
        let group = py.detach(|| parent.group().split(color))?;
        Self::create(py, self.job.clone_ref(py), &group)
    }

    fn subgroup(
        &self,
        py: Python<'_>,
        #[pyo3(from_py_with = plain::members)] members: Vec<usize>,
    ) -> Outcome<Self> {
        let parent = self.open()?;
        let group = py.detach(|| parent.group().subgroup(&members))?;
        Self::create(py, self.job.clone_ref(py), &group)
    }

    /// Every member's `names`. Collective.
    fn gather_names(&self, py: Python<'_>, names: Vec<String>) -> Outcome<Vec<Vec<String>>> {
        let open = self.open()?;
        Ok(py.detach(|| open.group().host_all_gather(names))?)
    }

    /// The rank, the members, and the kind of multicast.
    fn place(&self) -> Outcome<(usize, Vec<usize>, String)> {
        let open = self.open()?;
        let group = open.group();
        Ok((group.rank(), group.members().into(), group.multicast().to_string()))
    }

    fn empty(
        &self,
        py: Python<'_>,
        #[pyo3(from_py_with = plain::shape)] shape: Shape,
        code: Code,
    ) -> Outcome<Memory> {
        let (open, bytes) = (self.open()?, bytes_of(&shape.0, code)?);
        let buffer = py.detach(|| open.group().alloc::<u8>(bytes))?;
        let memory = Memory::new(self.job(), buffer.as_slice(), shape.0, code)?;
        py.detach(|| self.job().heap.add(Allocation { buffer, trace: memory.trace() }));
        Ok(memory)
    }

    fn free(&self, py: Python<'_>, tensor: &Bound<'_, PyAny>) -> PyResult<()> {
        let (_open, tensor) = (self.open()?, Argument::new(tensor, "tensor")?);
        let address = self.job().heap.find(&tensor)?;
        // The memory's next owner will write it.
        having_written([&tensor], py.detach(|| self.job().heap.free(address)))
    }

    /// Its address, if peers have mapped it. The caller then keeps it.
    fn register(&self, py: Python<'_>, tensor: &Bound<'_, PyAny>) -> PyResult<Option<u64>> {
        let (open, heap) = (self.open()?, &self.job().heap);
        let tensor = Argument::new(tensor, "tensor")?;
        let (address, bytes) = (heap.views_for([&tensor])?.bytes(&tensor.read()?))
            .map(|view| (view.address(), view.len()))?;
        // SAFETY: the view was of this device, and `symheap.Communicator` keeps the tensor.
        let is_shared = py.detach(|| unsafe { heap.register(open.group(), address, bytes) })?;
        Ok(is_shared.then_some(address))
    }

    fn unregister(&self, py: Python<'_>, address: u64) -> Outcome<()> {
        let _open = self.open()?;
        py.detach(|| self.job().heap.unregister(address))
    }

    fn open_pool(
        &self,
        py: Python<'_>,
        #[pyo3(from_py_with = plain::max_bytes)] max_bytes: usize,
    ) -> Outcome<()> {
        let (open, lease) = (self.open()?, self.job().lease()?);
        py.detach(|| self.job().heap.open_pool(open.group(), max_bytes, lease))
    }

    fn plan(&self, given: Given<'_>) -> PyResult<String> {
        self.with_call(given, |open, call| Ok(open.supports(call)?.to_string()))
    }

    fn prepare(&self, py: Python<'_>, given: Given<'_>) -> PyResult<()> {
        self.with_call(given, |open, call| py.detach(|| open.prepare_calls(&[*call])))
    }

    fn prepare_collectives(&self, py: Python<'_>, codes: Vec<Code>) -> Outcome<()> {
        let dtypes = codes.into_iter().map(|code| DataType::of(code).reducible_as("dtypes"));
        let (dtypes, open) = (dtypes.collect::<Outcome<Vec<_>>>()?, self.open()?);
        Ok(py.detach(|| open.prepare_collectives(&dtypes))?)
    }

    fn synchronize(&self, py: Python<'_>, stream: Option<&Bound<'_, PyAny>>) -> PyResult<()> {
        let Target { open, stream, .. } = self.target(py, stream)?;
        Ok(py.detach(|| open.synchronize(&stream)).map_err(Failure)?)
    }

    fn check(&self) -> Outcome<()> {
        Ok(self.local()?.poll_error().map_or(Ok(()), Err)?)
    }

    /// As JSON.
    fn dump_state(&self, py: Python<'_>) -> Outcome<String> {
        let open = self.local()?;
        let state = serde_json::to_string(&py.detach(|| open.dump_state()));
        Ok(state.map_err(|cause| Error::System(cause.to_string()))?)
    }

    fn abort(&self) -> Outcome<()> {
        self.local().map(|open| open.abort())
    }

    fn announce_closing(&self) -> Outcome<()> {
        self.local().map(|open| open.announce_closing())
    }

    fn timeout(&self, py: Python<'_>, seconds: &Bound<'_, PyAny>) -> Outcome<TimeoutGuard> {
        let (open, timeout) = (self.local()?, plain::timeout(seconds, "seconds")?);
        Ok(TimeoutGuard(Some(py.detach(|| open.timeout(timeout))?).into()))
    }

    /// Collective if it `frees` the workspace, which it can only once nothing else uses it.
    fn close(&self, py: Python<'_>, frees: bool) -> Outcome<()> {
        if self.job().is_inherited() {
            return Ok(());
        }
        let (open, stream) = (self.open.lock().take(), self.simulated_stream.lock().take());
        py.detach(|| {
            drop(stream);
            let Some(open) = open.filter(|_| frees) else { return Ok(()) };
            open.announce_closing();
            let group = open.group().clone();
            let alone = Arc::into_inner(open);
            // Unlike the gather, a vote has the timeout of set-up steps.
            group.vote("close a communicator", Ok(()))?;
            let are_alone = group.host_all_gather(alone.is_some())?;
            Ok(alone.filter(|_| !are_alone.contains(&false)).map_or(Ok(()), |own| own.destroy())?)
        })
    }
}

impl Communicator {
    fn create(py: Python<'_>, job: Py<Job>, group: &Group) -> Outcome<Self> {
        let builder = job.get().communicator_options.builder(group);
        let open = Some(Arc::new(py.detach(|| builder.create())?)).into();
        let simulated_stream = job.get().simulated_stream()?.into();
        Ok(Self { job, is_world: false, open, simulated_stream })
    }

    pub fn job(&self) -> &Job {
        self.job.get()
    }

    pub fn open(&self) -> Outcome<Arc<symheap::Communicator>> {
        signals::refuse_handler()?;
        self.local()
    }

    /// For what involves no other rank, and so may happen in the middle of a wait.
    fn local(&self) -> Outcome<Arc<symheap::Communicator>> {
        Ok(self.open.lock().clone().ok_or(Error::Closed)?)
    }

    pub fn target(&self, py: Python<'_>, stream: Option<&Bound<'_, PyAny>>) -> PyResult<Target> {
        let (open, job) = (self.open()?, self.job());
        let (raw, is_simulated) = (raw_stream(py, job.gpu(), stream)?, job.is_simulated());
        let stream = match is_simulated {
            true => self.simulated_stream.lock().clone().ok_or(Failure(Error::Closed)),
            false => job.stream(raw),
        }?;
        Ok(Target { open, stream, is_simulated })
    }

    fn with_call<T>(
        &self,
        (input, output, epilogue, [op, method, fp32_acc]): Given<'_>,
        work: impl FnOnce(&symheap::Communicator, &AllReduce<'_>) -> symheap::Result<T>,
    ) -> PyResult<T> {
        let (open, epilogue) = (self.open()?, epilogue.as_ref().map(native_epilogue).transpose()?);
        let (output, op, epilogue) = (output.as_ref(), plain::op(&op)?, epilogue.as_ref());
        let (method, fp32_acc) = (plain::method(&method)?, plain::fp32_acc(&fp32_acc)?);
        let arguments = Arguments::new(&input, output, op, epilogue, method, fp32_acc)?;
        let views = self.job().heap.views_for(arguments.tensors())?;
        Ok(work(&open, &arguments.describe(&views)?).map_err(Failure)?)
    }
}

#[pyclass(frozen, module = "symheap._native")]
pub struct TimeoutGuard(Mutex<Option<symheap::TimeoutGuard>>);

#[pymethods]
impl TimeoutGuard {
    fn close(&self, py: Python<'_>) {
        py.detach(|| drop(self.0.lock().take()));
    }
}

/// Where work is queued.
pub struct Target {
    open: Arc<symheap::Communicator>,
    pub stream: Stream,
    pub is_simulated: bool,
}

impl Target {
    pub fn rank(&self) -> usize {
        self.open.group().rank()
    }

    pub fn ranks(&self) -> usize {
        self.open.group().size()
    }

    pub fn queue(
        &self,
        py: Python<'_>,
        work: impl FnOnce(&symheap::Communicator, &Stream) -> symheap::Result<()> + Send,
    ) -> Outcome<()> {
        py.detach(|| self.settle(work(&self.open, &self.stream)))
    }

    /// Host tensors have no stream that would keep them alive, so simulated work ends here.
    pub fn settle<T>(&self, queued: symheap::Result<T>) -> Outcome<T> {
        let ended = if self.is_simulated { self.open.synchronize(&self.stream) } else { Ok(()) };
        if ended == Err(Error::Interrupted) {
            self.open.abort();
            while self.stream.synchronize() == Err(Error::Interrupted) {}
        }
        Ok(queued.and_then(|value| ended.map(|()| value))?)
    }
}
