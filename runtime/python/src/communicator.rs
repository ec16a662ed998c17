//! The collectives. Each releases the GIL, since even a launch can compile or wait.

use std::sync::Arc;

use parking_lot::Mutex;
use pyo3::prelude::*;
use symheap::{BarrierMode, Error, Group, Stream};

use crate::{
    call::{Arguments, Given},
    dlpack::{Argument, Code, DataType},
    error::{Failure, Outcome, invalid},
    export::{Memory, bytes_of},
    job::Job,
};

#[derive(Clone, Copy, FromPyObject)]
#[pyo3(from_item_all)]
struct Options {
    scratch_bytes: Option<usize>,
    max_sms: Option<u32>,
    deterministic: bool,
}

#[pyclass(frozen, module = "symheap._native")]
pub struct Communicator {
    job: Py<Job>,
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
        Self::create(py, job, world, options)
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

    fn free(&self, py: Python<'_>, tensor: Bound<'_, PyAny>) -> PyResult<()> {
        let (_open, address) = (self.open()?, Argument::new(tensor, "tensor")?.read()?.address);
        let free = || -> Outcome<()> {
            let buffer = self.job().take_buffer(address);
            Ok(buffer
                .ok_or_else(|| invalid("tensor", "it is not a live one from empty"))?
                .free()?)
        };
        Ok(py.detach(free)?)
    }

    fn all_reduce(&self, py: Python<'_>, given: Given<'_>, stream: usize) -> PyResult<()> {
        let (open, arguments, views) = (self.open()?, Arguments::new(given)?, self.job().views());
        let call = arguments.describe(&views)?;
        Ok(self.queue(py, &open, stream, |stream| open.all_reduce(&call, stream).map(drop))?)
    }

    fn plan(&self, given: Given<'_>) -> PyResult<String> {
        let (open, arguments, views) = (self.open()?, Arguments::new(given)?, self.job().views());
        Ok(open.supports(&arguments.describe(&views)?).map_err(Failure)?.to_string())
    }

    fn prepare(&self, py: Python<'_>, given: Given<'_>) -> PyResult<()> {
        let (open, arguments, views) = (self.open()?, Arguments::new(given)?, self.job().views());
        let call = arguments.describe(&views)?;
        Ok(py.detach(|| open.prepare_calls(&[call])).map_err(Failure)?)
    }

    fn prepare_collectives(&self, py: Python<'_>, codes: Vec<Code>) -> Outcome<()> {
        let dtypes: Option<Vec<_>> =
            codes.into_iter().map(|code| DataType::of(code).summable()).collect();
        let dtypes =
            dtypes.ok_or_else(|| invalid("dtypes", "they must be bfloat16, float16 or float32"))?;
        let open = self.open()?;
        Ok(py.detach(|| open.prepare_collectives(&dtypes))?)
    }

    fn all_gather(
        &self,
        input: Bound<'_, PyAny>,
        output: Bound<'_, PyAny>,
        stream: usize,
    ) -> PyResult<()> {
        let (py, open) = (input.py(), self.open()?);
        let (input, output) = (Argument::new(input, "input")?, Argument::new(output, "output")?);
        let (views, input, output) = (self.job().views(), input.read()?, output.write()?);
        output.check_type(&input)?;
        let (input, output) = (views.bytes(&input)?, views.bytes(&output)?);
        Ok(self.queue(py, &open, stream, |stream| open.all_gather(input, output, stream))?)
    }

    fn reduce_scatter(
        &self,
        input: Bound<'_, PyAny>,
        output: Bound<'_, PyAny>,
        stream: usize,
    ) -> PyResult<()> {
        let (py, open) = (input.py(), self.open()?);
        let (input, output) = (Argument::new(input, "input")?, Argument::new(output, "output")?);
        let views = self.job().views();
        let (input, output) = (views.tensor(&input.read()?)?, views.tensor(&output.write()?)?);
        Ok(self.queue(py, &open, stream, |stream| open.reduce_scatter(input, output, stream))?)
    }

    fn barrier(&self, py: Python<'_>, is_flat: bool, stream: usize) -> Outcome<()> {
        let (open, mode) =
            (self.open()?, if is_flat { BarrierMode::Flat } else { BarrierMode::Hybrid });
        self.queue(py, &open, stream, |stream| open.barrier(mode, stream))
    }

    fn synchronize(&self, py: Python<'_>, stream: usize) -> Outcome<()> {
        let (open, stream) = (self.open()?, self.job().stream(stream)?);
        Ok(py.detach(|| open.synchronize(&stream))?)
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
        let mut builder = group.communicator().deterministic(options.deterministic);
        if let Some(bytes) = options.scratch_bytes {
            builder = builder.scratch_bytes(bytes);
        }
        if let Some(sms) = options.max_sms {
            builder = builder.max_sms(sms);
        }
        let open = Some(Arc::new(py.detach(|| builder.create())?)).into();
        Ok(Self { job, group, options, open })
    }

    pub fn job(&self) -> &Job {
        self.job.get()
    }

    pub fn open(&self) -> Outcome<Arc<symheap::Communicator>> {
        Ok(self.open.lock().clone().ok_or(Error::Closed)?)
    }

    /// Host tensors have no stream that would keep them alive, so simulated work ends here.
    pub fn queue<T: Send>(
        &self,
        py: Python<'_>,
        open: &symheap::Communicator,
        stream: usize,
        work: impl FnOnce(&Stream) -> symheap::Result<T> + Send,
    ) -> Outcome<T> {
        let stream = self.job().stream(stream)?;
        py.detach(|| {
            let queued = work(&stream);
            let ended = if self.job().is_simulated() { open.synchronize(&stream) } else { Ok(()) };
            Ok(queued.and_then(|value| ended.map(|()| value))?)
        })
    }
}
