//! CUDA streams, events and graphs.

use std::{
    ptr, thread,
    time::{Duration, Instant},
};

use cudarc::driver::{result, sys};

use super::Context;
use crate::{
    backend::{Event, Function, Graph, Queue, own},
    types::{LaunchShape, Result},
};

/// Null and `CU_STREAM_LEGACY` name the same one.
const LEGACY_STREAM: [usize; 2] = [0, 1];

pub(super) struct CudaQueue {
    context: Context,
    stream: usize,
    owned: bool,
}

impl CudaQueue {
    pub fn new(context: Context, is_urgent: bool) -> Result<Self> {
        let (mut stream, flags) =
            (ptr::null_mut(), sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32);
        // The driver clamps a priority to its range, in which lower numbers go first.
        let priority = if is_urgent { -100 } else { 0 };
        // SAFETY: the pointer is to a live local.
        let create =
            || unsafe { sys::cuStreamCreateWithPriority(&mut stream, flags, priority).result() };
        context.call("create a stream", create)?;
        Ok(Self { context, stream: stream as usize, owned: true })
    }

    pub fn borrowed(context: Context, stream: usize) -> Self {
        Self { context, stream, owned: false }
    }

    fn call<T>(
        &self,
        action: &str,
        call: impl FnOnce(sys::CUstream) -> Result<T, result::DriverError>,
    ) -> Result<T> {
        self.context.call(action, || call(self.stream as _))
    }
}

impl Drop for CudaQueue {
    fn drop(&mut self) {
        if self.owned {
            // SAFETY: the stream is ours. The driver returns at once and lets its work finish.
            let _ = self.call("destroy a stream", |s| unsafe { result::stream::destroy(s) });
        }
    }
}

impl Queue for CudaQueue {
    fn raw(&self) -> usize {
        self.stream
    }

    unsafe fn launch(
        &self,
        function: Function,
        shape: LaunchShape,
        arguments: &[u64],
    ) -> Result<()> {
        // SAFETY: zero is a valid value of each field.
        let mut overlap: sys::CUlaunchAttribute = unsafe { std::mem::zeroed() };
        overlap.id =
            sys::CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
        overlap.value.programmaticStreamSerializationAllowed = 1;
        let config = sys::CUlaunchConfig {
            gridDimX: shape.blocks,
            gridDimY: 1,
            gridDimZ: 1,
            blockDimX: shape.threads,
            blockDimY: 1,
            blockDimZ: 1,
            sharedMemBytes: shape.shared_bytes,
            hStream: self.stream as _,
            attrs: &mut overlap,
            numAttrs: shape.pdl.into(),
        };
        let mut parameters = [arguments.as_ptr().cast_mut().cast()];
        // SAFETY: the driver copies the one parameter before it returns; the rest is the caller's.
        self.call("launch a kernel", |_| unsafe {
            let parameters = parameters.as_mut_ptr();
            sys::cuLaunchKernelEx(&config, function.handle as _, parameters, ptr::null_mut())
                .result()
        })
    }

    unsafe fn copy(&self, to: u64, from: u64, bytes: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        self.call("copy memory", |s| unsafe { result::memcpy_dtod_async(to, from, bytes, s) })
    }

    unsafe fn fill(&self, to: u64, byte: u8, bytes: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        self.call("fill memory", |s| unsafe { result::memset_d8_async(to, byte, bytes, s) })
    }

    unsafe fn upload(&self, to: u64, from: &[u8]) -> Result<()> {
        // SAFETY: the caller's promise, and the slice outlives the wait.
        self.call("copy to the GPU", |s| unsafe { result::memcpy_htod_async(to, from, s) })?;
        self.synchronize()
    }

    unsafe fn download(&self, to: &mut [u8], from: u64) -> Result<()> {
        let stream = self.stream as sys::CUstream;
        // SAFETY: the caller's promise, and the slice outlives the wait.
        self.context.call_despite_capture("copy from the GPU", || unsafe {
            // A copy to pageable memory would hold a driver lock for as long as the stream is busy.
            result::stream::synchronize(stream)?;
            result::memcpy_dtoh_async(to, from, stream)?;
            result::stream::synchronize(stream)
        })
    }

    fn record(&self, event: &dyn Event) -> Result<()> {
        let event = own::<CudaEvent>(event, "event")?.event;
        // SAFETY: both handles are live.
        self.call("record an event", |s| unsafe { result::event::record(event as _, s) })
    }

    fn wait(&self, event: &dyn Event) -> Result<()> {
        let event = own::<CudaEvent>(event, "event")?.event;
        let flags = sys::CUevent_wait_flags::CU_EVENT_WAIT_DEFAULT;
        // SAFETY: both handles are live.
        self.call("wait for an event", |s| unsafe {
            result::stream::wait_event(s, event as _, flags)
        })
    }

    fn synchronize(&self) -> Result<()> {
        // SAFETY: the stream is live.
        self.call("wait for a stream", |s| unsafe { result::stream::synchronize(s) })
    }

    /// It spins, as the driver's own wait does by default.
    fn synchronize_for(&self, limit: Duration) -> Result<bool> {
        let start = Instant::now();
        self.call("wait for a stream", |s| {
            loop {
                // SAFETY: the stream is live.
                match unsafe { sys::cuStreamQuery(s) } {
                    sys::CUresult::CUDA_ERROR_NOT_READY if start.elapsed() < limit => {
                        thread::yield_now()
                    }
                    sys::CUresult::CUDA_ERROR_NOT_READY => return Ok(false),
                    status => return status.result().map(|()| true),
                }
            }
        })
    }

    fn capture_id(&self) -> Result<Option<u64>> {
        // The legacy stream cannot be captured, and asking about it fails while a blocking stream is.
        if LEGACY_STREAM.contains(&self.stream) {
            return Ok(None);
        }
        let idle = sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
        let (mut status, mut id) = (idle, 0);
        // SAFETY: the stream is live, and the outputs left null are optional.
        self.call("query a capture", |s| unsafe {
            let (graph, nodes, edges, count) = Default::default();
            sys::cuStreamGetCaptureInfo_v3(s, &mut status, &mut id, graph, nodes, edges, count)
                .result()
        })?;
        Ok((status != idle).then_some(id))
    }

    fn begin_capture(&self) -> Result<()> {
        // Relaxed, so that a kernel can be loaded on first use.
        let mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: the stream is live.
        self.call("begin a capture", |s| unsafe { result::stream::begin_capture(s, mode) })
    }

    fn end_capture(&self) -> Result<Box<dyn Graph>> {
        // SAFETY: the stream is live, and the executable does not refer to the graph it came from.
        let executable = self.call("end a capture", |s| unsafe {
            let graph = result::stream::end_capture(s)?;
            let mut executable = ptr::null_mut();
            let status = sys::cuGraphInstantiateWithFlags(&mut executable, graph, 0);
            result::graph::destroy(graph)?;
            status.result()?;
            // Otherwise the first replay allocates, which can wait for a held stream.
            result::graph::upload(executable, s).map(|()| executable)
        })?;
        Ok(Box::new(CudaGraph { context: self.context, executable: executable as usize }))
    }

    unsafe fn replay(&self, graph: &dyn Graph) -> Result<()> {
        let executable = own::<CudaGraph>(graph, "graph")?.executable;
        // SAFETY: both handles are live; the rest is the caller's promise.
        self.call("replay a graph", |s| unsafe { result::graph::launch(executable as _, s) })
    }
}

pub(super) struct CudaEvent {
    context: Context,
    event: usize,
}

impl CudaEvent {
    pub fn new(context: Context, is_timed: bool) -> Result<Self> {
        use sys::CUevent_flags::{CU_EVENT_DEFAULT, CU_EVENT_DISABLE_TIMING};
        let flags = if is_timed { CU_EVENT_DEFAULT } else { CU_EVENT_DISABLE_TIMING };
        let create = || result::event::create(flags);
        Ok(Self { context, event: context.call("create an event", create)? as usize })
    }
}

impl Event for CudaEvent {
    fn since(&self, start: &dyn Event) -> Result<Duration> {
        let start = own::<Self>(start, "event")?.event;
        // SAFETY: both events are live.
        let milliseconds = self.context.call("time two events", || unsafe {
            result::event::synchronize(self.event as _)?;
            result::event::elapsed(start as _, self.event as _)
        })?;
        Ok(Duration::from_secs_f64(f64::from(milliseconds.max(0.0)) / 1e3))
    }
}

impl Drop for CudaEvent {
    fn drop(&mut self) {
        // SAFETY: the event is ours. The driver returns at once even if it is pending.
        let destroy = || unsafe { result::event::destroy(self.event as _) };
        let _ = self.context.call("destroy an event", destroy);
    }
}

struct CudaGraph {
    context: Context,
    executable: usize,
}

impl Graph for CudaGraph {}

impl Drop for CudaGraph {
    fn drop(&mut self) {
        // SAFETY: the executable is ours. The driver lets a running replay finish.
        let destroy = || unsafe { result::graph::exec_destroy(self.executable as _) };
        let _ = self.context.call("destroy a graph", destroy);
    }
}

#[cfg(test)]
mod tests {
    use super::{super::OLDEST_DRIVER, sys};

    /// cudarc looks a function up at its first call, and panics if the driver lacks it.
    #[test]
    fn the_bindings_offer_nothing_that_the_oldest_driver_lacks() {
        assert_eq!(sys::CUDA_VERSION, OLDEST_DRIVER as u32);
    }
}
