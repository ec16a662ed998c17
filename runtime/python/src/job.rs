//! One rank's runtime, with the streams and symmetric tensors that Python has used on it.

use std::{collections::BTreeMap, ptr, sync::Arc, time::Duration};

use parking_lot::{Mutex, RwLock, RwLockReadGuard};
use pyo3::{prelude::*, types::PyBytes};
use symheap::{
    Backend, DeviceSlice, Error, Group, Runtime, SocketBootstrap, Stream, SymmetricBuffer, Tensor,
};

use crate::{
    dlpack::{Device, Operand},
    error::{Outcome, invalid},
    streams::raw_stream,
};

#[pyfunction]
pub fn has_gpu() -> bool {
    Backend::detect() == Backend::Cuda
}

#[derive(FromPyObject)]
#[pyo3(from_item_all)]
struct Options {
    backend: String,
    device: Option<usize>,
    heap_bytes: usize,
    timeout: f64,
    multicast: String,
    domain_size: Option<usize>,
}

/// Keeps the heap from being unmapped while a framework's tensor points into it.
#[derive(Clone)]
pub struct Lease(Arc<(Group, Device)>);

impl Lease {
    pub fn device(&self) -> Device {
        self.0.1
    }
}

#[pyclass(frozen, module = "symheap._native")]
pub struct Job {
    runtime: RwLock<Option<Runtime>>,
    lease: Lease,
    /// By their `CUstream`. The simulator has one, under 0.
    streams: Mutex<BTreeMap<usize, Stream>>,
    /// By address.
    buffers: RwLock<BTreeMap<u64, SymmetricBuffer<u8>>>,
}

#[pymethods]
impl Job {
    #[new]
    fn new(py: Python<'_>, rank: usize, all_gather: Py<PyAny>, options: Options) -> PyResult<Self> {
        let mut raised = None;
        let exchange = |own: &[u8]| {
            let all =
                Python::attach(|py| all_gather.call1(py, (PyBytes::new(py, own),))?.extract(py));
            all.map_err(|error: PyErr| Error::System(raised.insert(error).to_string()))
        };
        let started =
            py.detach(|| Self::start(options, || SocketBootstrap::connect(rank, exchange)));
        raised.map_or_else(|| Ok(started?), Err)
    }

    /// The GPU's ordinal; none on the simulator.
    #[getter]
    fn device(&self) -> Option<i32> {
        (!self.is_simulated()).then_some(self.lease.device().ordinal)
    }

    /// What start-up found that the user should hear of.
    #[getter]
    fn warnings(&self) -> Vec<String> {
        self.runtime.read().as_ref().map_or_else(Vec::new, |runtime| runtime.warnings().into())
    }

    /// Collective. If any rank still has a tensor in the heap, that stays until the process ends.
    fn close(&self, py: Python<'_>) -> Outcome<()> {
        py.detach(|| {
            let Some(runtime) = self.runtime.write().take() else { return Ok(()) };
            let idle = self.streams.lock().values().try_for_each(Stream::synchronize);
            let is_leased = Arc::strong_count(&self.lease.0) > 1;
            match self
                .world()
                .vote("close", idle)
                .and_then(|()| self.world().host_all_gather(is_leased))
            {
                Ok(leased) if !leased.contains(&true) => Ok(runtime.destroy()?),
                outcome => {
                    runtime.abandon();
                    Ok(outcome.map(drop)?)
                }
            }
        })
    }

    /// Local.
    fn abandon(&self, py: Python<'_>) {
        py.detach(|| self.runtime.write().take().map(Runtime::abandon));
    }
}

impl Job {
    fn start(
        options: Options,
        connect: impl FnOnce() -> symheap::Result<SocketBootstrap>,
    ) -> Outcome<Self> {
        let timeout = Duration::try_from_secs_f64(options.timeout);
        let mut builder = Runtime::builder()
            .backend(options.backend.parse().map_err(|why: String| invalid("backend", why))?)
            .multicast(options.multicast.parse().map_err(|why: String| invalid("multicast", why))?)
            .timeout(timeout.map_err(|why| invalid("timeout", why.to_string()))?)
            .heap_bytes(options.heap_bytes);
        if let Some(ordinal) = options.device {
            builder = builder.device(ordinal);
        }
        if let Some(ranks) = options.domain_size {
            builder = builder.domain_size(ranks);
        }
        let runtime = builder.init(connect()?)?;
        let (world, mut streams) = (runtime.world(), BTreeMap::new());
        let mut device = Device::cuda(runtime.topology().ranks()[world.rank()].device.ordinal);
        if runtime.backend() == Backend::Sim {
            streams.insert(0, runtime.stream()?);
            device = Device::CPU;
        }
        Ok(Self {
            runtime: Some(runtime).into(),
            lease: Lease(Arc::new((world, device))),
            streams: streams.into(),
            buffers: RwLock::default(),
        })
    }

    pub fn world(&self) -> &Group {
        &self.lease.0.0
    }

    pub fn lease(&self) -> Lease {
        self.lease.clone()
    }

    pub fn is_simulated(&self) -> bool {
        self.lease.device() == Device::CPU
    }

    /// The stream that a call's `stream` argument means. It may run Python code.
    pub fn stream(&self, py: Python<'_>, given: Option<&Bound<'_, PyAny>>) -> PyResult<Stream> {
        Ok(self.wrap_stream(raw_stream(py, self.device(), given)?)?)
    }

    fn wrap_stream(&self, raw: usize) -> Outcome<Stream> {
        if let Some(known) = self.streams.lock().get(&raw) {
            return Ok(known.clone());
        }
        let runtime = self.runtime.read();
        let runtime = runtime.as_ref().ok_or(Error::Closed)?;
        // SAFETY: the package's documentation asks for a stream of this device that stays alive, as
        // PyTorch's do.
        let stream = unsafe { runtime.stream_from_raw(ptr::with_exposed_provenance_mut(raw)) }?;
        Ok(self.streams.lock().entry(raw).or_insert(stream).clone())
    }

    pub fn add_buffer(&self, buffer: SymmetricBuffer<u8>) {
        self.buffers.write().insert(buffer.as_slice().address(), buffer);
    }

    pub fn take_buffer(&self, address: u64) -> Option<SymmetricBuffer<u8>> {
        self.buffers.write().remove(&address)
    }

    pub fn views(&self) -> Views<'_> {
        Views { buffers: self.buffers.read_recursive(), device: self.lease.device() }
    }
}

/// Turns operands into the library's views: symmetric ones, where they lie in such a tensor.
pub struct Views<'j> {
    buffers: RwLockReadGuard<'j, BTreeMap<u64, SymmetricBuffer<u8>>>,
    device: Device,
}

impl Views<'_> {
    pub fn bytes(&self, operand: &Operand<'_>) -> Outcome<DeviceSlice<'_, u8>> {
        let (&Operand { name, address, device, .. }, bytes) = (operand, operand.bytes());
        if device != self.device {
            let reason =
                format!("it is on {}, but must be on {}", device.name(), self.device.name());
            return Err(invalid(name, reason));
        }
        if let Some((start, buffer)) = self.buffers.range(..=address).next_back() {
            // Tested here, because `slice` would word an error for every ordinary tensor.
            let (buffer, offset) = (buffer.as_slice(), (address - start) as usize);
            if offset < buffer.len() && bytes <= buffer.len() - offset {
                return Ok(buffer.slice(offset..offset + bytes)?);
            }
        }
        // SAFETY: it is this device's memory. On a GPU the framework keeps it for work on its stream;
        // on the simulator calls end before they return.
        Ok(unsafe { DeviceSlice::from_raw(address, bytes) }?)
    }

    pub fn tensor(&self, operand: &Operand<'_>) -> Outcome<Tensor<'_>> {
        let dtype = operand.dtype.summable().ok_or_else(|| {
            let reason =
                format!("it is {}, not bfloat16, float16 or float32", operand.dtype.name());
            invalid(operand.name, reason)
        })?;
        self.bytes(operand)?.typed(dtype).map_err(|_| invalid(operand.name, "it is not aligned"))
    }
}
