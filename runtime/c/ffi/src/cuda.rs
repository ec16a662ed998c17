//! The calling thread's CUDA context, and device memory that belongs to no runtime.

use std::{ptr, sync::OnceLock};

use cudarc::driver::{
    DriverError, result,
    sys::{self, CUstreamCaptureMode},
};
use symheap::{Backend, Error, Result};

/// Empty until a call needs the device, because a process that has initialised CUDA cannot fork.
static BACKEND: OnceLock<Backend> = OnceLock::new();

/// [`Backend::detect`], asked once.
pub fn backend() -> Backend {
    *BACKEND.get_or_init(Backend::detect)
}

fn check<T>(action: &str, outcome: Result<T, DriverError>) -> Result<T> {
    outcome.map_err(|error| Error::System(format!("cannot {action}: {:?}", error.0)))
}

/// A CUDA context that was current on some thread.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Context(usize);

impl Context {
    /// The calling thread's, if it has one.
    pub fn current() -> Option<Self> {
        let current = (backend() == Backend::Cuda).then(result::ctx::get_current)?;
        current.ok().flatten().map(|context| Self(context.expose_provenance()))
    }

    /// Makes it the calling thread's, as `cudaSetDevice` would.
    pub fn make_current(self) -> Result<()> {
        let context = ptr::with_exposed_provenance_mut(self.0);
        // SAFETY: the driver gave out the handle, and a program keeps the contexts that it uses.
        check("select a GPU", unsafe { result::ctx::set_current(context) })
    }
}

/// The GPU that `cudaGetDevice` would name.
pub fn current_device() -> Result<usize> {
    let mut ordinal = 0;
    if Context::current().is_some() {
        // SAFETY: the pointer is to a live local.
        check("find the current GPU", unsafe { sys::cuCtxGetDevice(&mut ordinal) }.result())?;
    }
    Ok(ordinal as usize)
}

/// The runtime makes its own context current. Dropping this gives the thread its own back.
pub(crate) struct CallersContext(Option<Context>);

impl CallersContext {
    pub fn save() -> Self {
        Self(BACKEND.get().and_then(|_| Context::current()))
    }
}

impl Drop for CallersContext {
    fn drop(&mut self) {
        if let Some(saved) = self.0.filter(|&saved| Some(saved) != Context::current()) {
            // Only a context that was destroyed meanwhile is refused, and that is no loss.
            let _ = saved.make_current();
        }
    }
}

/// Uninitialised memory on one GPU, or on the host where there is none.
pub struct Allocation {
    /// None on the host.
    context: Option<Context>,
    address: u64,
    bytes: usize,
}

impl Allocation {
    /// It may be made while a graph is being captured.
    pub fn new(device: usize, bytes: usize) -> Result<Self> {
        let action = format!("allocate {bytes} bytes");
        let (context, address) = match backend() {
            Backend::Cuda => check(&action, allocate_on_gpu(device, bytes.max(1)))
                .map(|(context, address)| (Some(context), address))?,
            // SAFETY: any size may be asked for. The alignment is CUDA's.
            _ => (None, unsafe { libc::memalign(256, bytes.max(1)) }.expose_provenance() as u64),
        };
        match address {
            0 => Err(Error::System(format!("cannot {action}: out of memory"))),
            _ => Ok(Self { context, address, bytes }),
        }
    }

    /// Where it starts.
    pub fn address(&self) -> u64 {
        self.address
    }

    /// Its size.
    pub fn bytes(&self) -> usize {
        self.bytes
    }
}

/// The GPU's primary context is retained for good, as the runtime does.
fn allocate_on_gpu(ordinal: usize, bytes: usize) -> Result<(Context, u64), DriverError> {
    let mut mode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
    // SAFETY: the handles come from the driver, and the memory is only handed out. The second
    // exchange restores the thread's mode.
    unsafe {
        let device = result::device::get(ordinal as i32)?;
        let context = result::primary_ctx::retain(device)?;
        result::ctx::set_current(context)?;
        sys::cuThreadExchangeStreamCaptureMode(&mut mode).result()?;
        let address = result::malloc_sync(bytes);
        sys::cuThreadExchangeStreamCaptureMode(&mut mode).result()?;
        Ok((Context(context.expose_provenance()), address?))
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        match self.context {
            // These fail only when the context is lost, and the memory with it.
            Some(context) => {
                let _ = context.make_current();
                // SAFETY: it came from the driver, which first waits for the device.
                let _ = unsafe { result::free_sync(self.address) };
            }
            // SAFETY: it came from `memalign`, and simulated calls end before they return.
            None => unsafe { libc::free(ptr::with_exposed_provenance_mut(self.address as usize)) },
        }
    }
}
