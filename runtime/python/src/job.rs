//! One rank's runtime, with the streams and symmetric tensors that Python has used on it.

use std::{collections::BTreeMap, process, ptr, sync::Arc};

use parking_lot::Mutex;
use pyo3::{prelude::*, types::PyBytes};
use symheap::{Backend, Error, Group, Runtime, SocketBootstrap, Stream};

use crate::{
    dlpack::Device,
    error::Outcome,
    heap::Heap,
    options::{CommunicatorOptions, runtime_builder},
};

#[pyfunction]
pub fn has_gpu() -> bool {
    Backend::detect() == Backend::Cuda
}

/// Keeps the heap from being unmapped while a framework's tensor points into it.
pub type Lease = Arc<Group>;

/// All that holds threads, sockets or memory, none of which a closed job may keep.
struct Running {
    runtime: Runtime,
    lease: Lease,
    /// By their `CUstream`.
    streams: BTreeMap<usize, Stream>,
}

#[pyclass(frozen, module = "symheap._native")]
pub struct Job {
    running: Mutex<Option<Running>>,
    process: u32,
    pub device: Device,
    pub heap: Heap,
    pub communicator_options: CommunicatorOptions,
}

#[pymethods]
impl Job {
    #[new]
    fn new(
        py: Python<'_>,
        rank: usize,
        all_gather: Py<PyAny>,
        options: &Bound<'_, PyAny>,
    ) -> PyResult<Self> {
        let (builder, communicator_options) =
            (runtime_builder(options)?, CommunicatorOptions::new(options)?);
        let mut raised = None;
        let exchange = |own: &[u8]| {
            let all =
                Python::attach(|py| all_gather.call1(py, (PyBytes::new(py, own),))?.extract(py));
            all.map_err(|error: PyErr| Error::System(raised.insert(error).to_string()))
        };
        let started = py.detach(|| -> Outcome<Self> {
            let runtime = builder.init(SocketBootstrap::connect(rank, exchange)?)?;
            Ok(Self::start(runtime, communicator_options))
        });
        raised.map_or_else(|| Ok(started?), Err)
    }

    /// The GPU's ordinal; none on the simulator.
    #[getter]
    pub fn gpu(&self) -> Option<i32> {
        (!self.is_simulated()).then_some(self.device.ordinal)
    }

    /// What start-up found that the user should hear of.
    #[getter]
    fn warnings(&self) -> Outcome<Vec<String>> {
        self.with_running(|running| Ok(running.runtime.warnings().into()))
    }

    /// Collective. If any rank still has a tensor in the heap, that is not freed.
    fn close(&self, py: Python<'_>) -> Outcome<()> {
        py.detach(|| {
            let Some(Running { runtime, lease, streams }) = self.stop() else { return Ok(()) };
            runtime.announce_closing();
            let (world, idle) =
                (runtime.world(), streams.values().try_for_each(Stream::synchronize));
            let is_leased = Arc::strong_count(&lease) > 1;
            match world.vote("close", idle).and_then(|()| world.host_all_gather(is_leased)) {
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
        py.detach(|| self.stop().map(|running| running.runtime.abandon()));
    }
}

impl Job {
    fn start(runtime: Runtime, communicator_options: CommunicatorOptions) -> Self {
        let (world, streams) = (runtime.world(), BTreeMap::new());
        let device = match runtime.backend() {
            Backend::Sim => Device::CPU,
            _ => Device::cuda(runtime.topology().ranks()[world.rank()].device.ordinal),
        };
        let running = Some(Running { runtime, lease: Arc::new(world), streams }).into();
        let (process, heap) = (process::id(), Heap::new(device));
        Self { running, process, device, heap, communicator_options }
    }

    /// Whether this process is a forked child of the rank. What it ends must go on in the parent.
    pub fn is_inherited(&self) -> bool {
        process::id() != self.process
    }

    fn stop(&self) -> Option<Running> {
        if self.is_inherited() {
            return None;
        }
        self.heap.forget();
        self.running.lock().take()
    }

    /// `work` must neither wait nor run Python code.
    fn with_running<T>(&self, work: impl FnOnce(&mut Running) -> symheap::Result<T>) -> Outcome<T> {
        Ok(self.running.lock().as_mut().map_or(Err(Error::Closed), work)?)
    }

    pub fn world(&self) -> Outcome<Group> {
        self.with_running(|running| Ok(running.runtime.world()))
    }

    /// A new stream, on the simulator alone: on a GPU they are the caller's.
    pub fn simulated_stream(&self) -> Outcome<Option<Stream>> {
        self.with_running(|running| {
            self.is_simulated().then(|| running.runtime.stream()).transpose()
        })
    }

    pub fn lease(&self) -> Outcome<Lease> {
        self.with_running(|running| Ok(Arc::clone(&running.lease)))
    }

    pub fn is_simulated(&self) -> bool {
        self.device == Device::CPU
    }

    /// The GPU's stream whose `CUstream` is `raw`.
    pub fn stream(&self, raw: usize) -> Outcome<Stream> {
        self.with_running(|Running { runtime, streams, .. }| {
            if let Some(known) = streams.get(&raw) {
                return Ok(known.clone());
            }
            // SAFETY: the package's documentation asks for a stream of this device that stays
            // alive, as PyTorch's do.
            let stream = unsafe { runtime.stream_from_raw(ptr::with_exposed_provenance_mut(raw)) }?;
            Ok(streams.entry(raw).or_insert(stream).clone())
        })
    }
}
