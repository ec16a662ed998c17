//! A communicator's life, its symmetric tensors and its health. Whatever waits releases the GIL.

use std::sync::Arc;

use parking_lot::Mutex;
use pyo3::{prelude::*, pybacked::PyBackedStr};
use symheap::{AllReduce, Error, Group, Stream};

use crate::{
    call::Arguments,
    dlpack::{Argument, Code, DataType},
    error::{Failure, Outcome, invalid},
    export::{Memory, bytes_of},
    job::Job,
};

/// An all-reduce's input, output, epilogue, method and `fp32_acc`.
type Given<'py> =
    (Bound<'py, PyAny>, Option<Bound<'py, PyAny>>, Option<Bound<'py, PyAny>>, PyBackedStr, bool);

#[derive(Clone, Copy, FromPyObject)]
#[pyo3(from_item_all)]
struct Options {
    scratch_bytes: Option<usize>,
    max_sms: Option<u32>,
    deterministic: bool,
    pdl: bool,
}

#[pyclass(frozen, module = "symheap._native")]
pub struct Communicator {
    #[pyo3(get)]
    job: Py<Job>,
    /// Whether `init` made it.
    #[pyo3(get)]
    is_world: bool,
    group: Group,
    options: Options,
    /// Calls and session buffers share it while they last.
    open: Mutex<Option<Arc<symheap::Communicator>>>,
}

#[pymethods]
impl Communicator {
    #[new]
    fn new(py: Python<'_>, job: Py<Job>, options: Options) -> Outcome<Self> {
        let world = job.get().world().clone();
        Ok(Self { is_world: true, ..Self::create(py, job, world, options)? })
    }

    fn split(&self, py: Python<'_>, color: u64) -> Outcome<Self> {
        let parent = self.open()?;
        let group = py.detach(|| parent.group().split(color))?;
        Self::create(py, self.job.clone_ref(py), group, self.options)
    }

    /// The rank, the members, and the kind of multicast.
    fn place(&self) -> (usize, Vec<usize>, String) {
        (self.group.rank(), self.group.members().into(), self.group.multicast().to_string())
    }

    fn empty(&self, py: Python<'_>, shape: Vec<i64>, code: Code) -> Outcome<Memory> {
        let (open, bytes) = (self.open()?, bytes_of(&shape, code)?);
        let buffer = py.detach(|| open.group().alloc::<u8>(bytes))?;
        let memory = Memory::new(self.job(), buffer.as_slice(), shape, code)?;
        py.detach(|| self.job().add_buffer(buffer));
        Ok(memory)
    }

    fn free(&self, py: Python<'_>, tensor: &Bound<'_, PyAny>) -> PyResult<()> {
        let (_open, address) = (self.open()?, Argument::new(tensor, "tensor")?.read()?.address);
        let free = || -> Outcome<()> {
            let buffer = self.job().take_buffer(address);
            Ok(buffer
                .ok_or_else(|| invalid("tensor", "it is not a live one from empty"))?
                .free()?)
        };
        Ok(py.detach(free)?)
    }

    fn plan(&self, given: Given<'_>) -> PyResult<String> {
        self.with_call(given, |open, call| Ok(open.supports(call)?.to_string()))
    }

    fn prepare(&self, py: Python<'_>, given: Given<'_>) -> PyResult<()> {
        self.with_call(given, |open, call| py.detach(|| open.prepare_calls(&[*call])))
    }

    fn prepare_collectives(&self, py: Python<'_>, codes: Vec<Code>) -> Outcome<()> {
        let dtypes: Option<Vec<_>> =
            codes.into_iter().map(|code| DataType::of(code).summable()).collect();
        let dtypes =
            dtypes.ok_or_else(|| invalid("dtypes", "they must be bfloat16, float16 or float32"))?;
        let open = self.open()?;
        Ok(py.detach(|| open.prepare_collectives(&dtypes))?)
    }

    fn synchronize(&self, py: Python<'_>, stream: Option<&Bound<'_, PyAny>>) -> PyResult<()> {
        let Target { open, stream, .. } = self.target(py, stream)?;
        Ok(py.detach(|| open.synchronize(&stream)).map_err(Failure)?)
    }

    fn check(&self) -> Outcome<()> {
        Ok(self.open()?.poll_error().map_or(Ok(()), Err)?)
    }

    /// As JSON.
    fn dump_state(&self, py: Python<'_>) -> Outcome<String> {
        let open = self.open()?;
        let state = serde_json::to_string(&py.detach(|| open.dump_state()));
        Ok(state.map_err(|cause| Error::System(cause.to_string()))?)
    }

    fn abort(&self) -> Outcome<()> {
        self.open().map(|open| open.abort())
    }

    /// Collective if it `frees` the workspace, which it can only once nothing else uses it.
    fn close(&self, py: Python<'_>, frees: bool) -> Outcome<()> {
        let Some(open) = self.open.lock().take().filter(|_| frees) else { return Ok(()) };
        py.detach(|| {
            let alone = Arc::into_inner(open);
            let are_alone = self.group.host_all_gather(alone.is_some())?;
            Ok(alone.filter(|_| !are_alone.contains(&false)).map_or(Ok(()), |own| own.destroy())?)
        })
    }
}

impl Communicator {
    fn create(py: Python<'_>, job: Py<Job>, group: Group, options: Options) -> Outcome<Self> {
        let mut builder =
            group.communicator().deterministic(options.deterministic).pdl(options.pdl);
        if let Some(bytes) = options.scratch_bytes {
            builder = builder.scratch_bytes(bytes);
        }
        if let Some(sms) = options.max_sms {
            builder = builder.max_sms(sms);
        }
        let open = Some(Arc::new(py.detach(|| builder.create())?)).into();
        Ok(Self { job, is_world: false, group, options, open })
    }

    pub fn job(&self) -> &Job {
        self.job.get()
    }

    pub fn open(&self) -> Outcome<Arc<symheap::Communicator>> {
        Ok(self.open.lock().clone().ok_or(Error::Closed)?)
    }

    pub fn target(&self, py: Python<'_>, stream: Option<&Bound<'_, PyAny>>) -> PyResult<Target> {
        let (open, job) = (self.open()?, self.job());
        Ok(Target { open, stream: job.stream(py, stream)?, is_simulated: job.is_simulated() })
    }

    fn with_call<T>(
        &self,
        (input, output, epilogue, method, fp32_acc): Given<'_>,
        work: impl FnOnce(&symheap::Communicator, &AllReduce<'_>) -> symheap::Result<T>,
    ) -> PyResult<T> {
        let (open, output, epilogue) = (self.open()?, output.as_ref(), epilogue.as_ref());
        let arguments = Arguments::new(&input, output, epilogue, &method, fp32_acc)?;
        Ok(work(&open, &arguments.describe(&self.job().views())?).map_err(Failure)?)
    }
}

/// Where work is queued.
pub struct Target {
    open: Arc<symheap::Communicator>,
    pub stream: Stream,
    is_simulated: bool,
}

impl Target {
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
        Ok(queued.and_then(|value| ended.map(|()| value))?)
    }
}
