//! The GPU back end: the CUDA driver through cudarc, and NVSHMEM for the heap.

mod ipc;
mod nvshmem;
mod preflight;
mod queue;
mod teams;
mod transport;

use std::{
    ffi::{CStr, CString},
    mem::ManuallyDrop,
    ptr,
    sync::OnceLock,
};

use cudarc::driver::{
    result,
    sys::{self, CUdevice_attribute as Attribute, CUresult},
};
pub(crate) use nvshmem::NvshmemHeap;
use parking_lot::Mutex;
use symheap_kernels::{Cache, Compiled, Compiler, Nvrtc, NvshmemLinker, Program, Toolkits, abi};

use super::{Device, DeviceInfo, Event, Export, Function, Heap, HeapRequest, MemoryKind, Queue};
use crate::{
    bootstrap::Exchange,
    types::{Error, Result},
};

const OLDEST_SM: u32 = 80;
/// `cuFuncGetParamInfo` arrived in CUDA 12.4.
const OLDEST_DRIVER: i32 = 12_040;

/// Whether the machine lacks an NVIDIA driver or device, as opposed to having a broken one.
pub(super) fn is_absent() -> bool {
    // SAFETY: `cuInit` is reached only once the library is known to load.
    unsafe {
        !sys::is_culib_present()
            || matches!(
                sys::cuInit(0),
                CUresult::CUDA_ERROR_NO_DEVICE | CUresult::CUDA_ERROR_STUB_LIBRARY
            )
    }
}

/// Turns the driver's status into ours. `action` completes "cannot ...".
fn check<T>(action: &str, outcome: Result<T, result::DriverError>) -> Result<T> {
    outcome.map_err(|error| {
        let meaning = error.error_string().map(|text| text.to_string_lossy()).unwrap_or_default();
        Error::System(format!("cannot {action}: {meaning} ({:?})", error.0))
    })
}

fn driver_version() -> Result<i32> {
    let mut version = 0;
    // SAFETY: the pointer is to a live local.
    let status = unsafe { sys::cuDriverGetVersion(&mut version) };
    check("read the driver's version", status.result()).map(|()| version)
}

/// The installed copies of CUDA and NVSHMEM that the driver can run.
fn toolkits() -> Result<Toolkits> {
    Ok(Toolkits::installed().for_driver(driver_version()?))
}

/// The device's primary context, which NVSHMEM and frameworks use too. It is never released.
#[derive(Clone, Copy, Debug)]
struct Context(usize);

impl Context {
    /// Runs a driver call with this context current on the calling thread.
    fn call<T>(
        self,
        action: &str,
        call: impl FnOnce() -> Result<T, result::DriverError>,
    ) -> Result<T> {
        // SAFETY: the context is retained for the life of the process.
        check(action, unsafe { result::ctx::set_current(self.0 as _) }.and_then(|()| call()))
    }

    /// The same, for a call that a framework's capture forbids by default, even on other threads
    /// and streams.
    fn call_despite_capture<T>(
        self,
        action: &str,
        call: impl FnOnce() -> Result<T, result::DriverError>,
    ) -> Result<T> {
        let mut mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: the pointer is to a live local. The second exchange restores the thread's mode.
        let mut exchange = || unsafe { sys::cuThreadExchangeStreamCaptureMode(&mut mode).result() };
        self.call(action, || {
            exchange()?;
            let outcome = call();
            exchange().and(outcome)
        })
    }
}

pub(crate) struct Gpu {
    context: Context,
    device: sys::CUdevice,
    info: DeviceInfo,
    driver_version: i32,
    /// Unloading NVRTC at exit races with its own destructors.
    compiler: ManuallyDrop<Nvrtc>,
    /// Made when the first kernel crosses domains.
    linker: ManuallyDrop<OnceLock<Result<NvshmemLinker>>>,
    /// Each with whether NVSHMEM knows it.
    modules: Mutex<Vec<(usize, bool)>>,
}

impl Gpu {
    /// Opens device `ordinal`, or else the one that `local_rank` gets when they are dealt in turn.
    pub fn open(ordinal: Option<usize>, local_rank: usize) -> Result<Self> {
        if is_absent() {
            return Err(Error::System("this machine has no NVIDIA driver or no GPU".into()));
        }
        check("initialise CUDA", result::init())?;
        let driver_version = driver_version()?;
        if driver_version < OLDEST_DRIVER {
            return Err(Error::Unsupported("symheap needs a driver for CUDA 12.4 or later".into()));
        }
        let count = check("count GPUs", result::device::get_count())? as usize;
        let ordinal = ordinal.unwrap_or(local_rank % count.max(1));
        if ordinal >= count {
            return Err(Error::invalid("device", format!("{ordinal}, but {count} are visible")));
        }
        let device = check("open the GPU", result::device::get(ordinal as i32))?;
        // SAFETY: the driver has just returned `device`.
        let context = check("open the GPU", unsafe { result::primary_ctx::retain(device) })?;
        let context = Context(context as usize);
        let info = describe(context, device, ordinal)?;
        if info.sm < OLDEST_SM {
            let DeviceInfo { name, sm, .. } = info;
            return Err(Error::Unsupported(format!("{name} is sm_{sm}; sm_80 or later is needed")));
        }
        let compiler = ManuallyDrop::new(toolkits()?.nvrtc(info.sm)?);
        Ok(Self {
            context,
            device,
            info,
            driver_version,
            compiler,
            linker: Default::default(),
            modules: Mutex::default(),
        })
    }

    fn linker(&self) -> Result<&NvshmemLinker> {
        let create = || {
            let toolkits = toolkits()?;
            Ok(toolkits.linker(self.info.sm, &toolkits.nvshmem_files(nvshmem::release()?)?)?)
        };
        self.linker.get_or_init(create).as_ref().map_err(Error::clone)
    }

    /// Wraps a stream that the caller keeps alive.
    pub fn borrow_queue(&self, stream: usize) -> Box<dyn Queue> {
        Box::new(queue::CudaQueue::borrowed(self.context, stream))
    }
}

fn describe(context: Context, device: sys::CUdevice, ordinal: usize) -> Result<DeviceInfo> {
    // SAFETY: `device` came from the driver.
    let attribute = |name| unsafe { result::device::get_attribute(device, name).map(|n| n as u32) };
    let percent = std::env::var("CUDA_MPS_ACTIVE_THREAD_PERCENTAGE").ok();
    context.call("describe the GPU", || {
        Ok(DeviceInfo {
            name: result::device::get_name(device)?,
            uuid: uuid_of(device)?,
            pci: Some(pci_address_of(device)?),
            ordinal,
            sm: 10 * attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?
                + attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?,
            multiprocessors: attribute(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?,
            block_threads: abi::MAX_THREADS,
            mps_percent: percent.and_then(|text| text.parse::<f32>().ok()).map(|p| p.ceil() as u32),
        })
    })
}

fn uuid_of(device: sys::CUdevice) -> Result<String, result::DriverError> {
    let mut id = sys::CUuuid { bytes: [0; _] };
    // SAFETY: the pointer is to a live local. The first version gives all MIG slices one id.
    unsafe { sys::cuDeviceGetUuid_v2(&mut id, device) }.result()?;
    Ok(id.bytes.iter().map(|byte| format!("{byte:02x}")).collect())
}

/// In lower case, as the kernel has it.
fn pci_address_of(device: sys::CUdevice) -> Result<String, result::DriverError> {
    let mut text = [0; 32];
    // SAFETY: the driver writes a C string of at most that length.
    let address = unsafe {
        sys::cuDeviceGetPCIBusId(text.as_mut_ptr(), text.len() as i32, device).result()?;
        CStr::from_ptr(text.as_ptr())
    };
    Ok(address.to_string_lossy().to_lowercase())
}

impl Device for Gpu {
    fn info(&self) -> DeviceInfo {
        self.info.clone()
    }

    fn versions(&self) -> Vec<(String, String)> {
        let driver = format!("{}.{}", self.driver_version / 1000, self.driver_version % 1000 / 10);
        vec![("cuda_driver".into(), driver), ("compiler".into(), self.compiler.version().into())]
    }

    fn compile(&self, cache: &Cache, program: &Program) -> Result<Compiled> {
        let compiler: &dyn Compiler =
            if program.uses_network { self.linker()? } else { &*self.compiler };
        Ok(cache.get(compiler, program)?)
    }

    fn load(&self, compiled: &Compiled, program: &Program, name: &str) -> Result<Function> {
        let image = &compiled.image;
        let symbol = CString::new(name).map_err(|_| Error::invalid("name", "it holds a NUL"))?;
        let action = format!("load kernel {name}");
        // SAFETY: the image is a whole cubin, by its checksum.
        let module = self.context.call_despite_capture(&action, || unsafe {
            result::module::load_data(image.as_ptr().cast())
        })?;
        // SAFETY: the module was linked with NVSHMEM, and `unload_all` withdraws it.
        let registered =
            program.uses_network.then(|| unsafe { nvshmem::register(module as usize) });
        self.modules.lock().push((module as usize, matches!(registered, Some(Ok(())))));
        registered.transpose()?;
        // SAFETY: the module is loaded, and the pointers are to live locals.
        self.context.call_despite_capture(&action, || unsafe {
            let function = result::module::get_function(module, symbol)?;
            let (mut offset, mut argument_bytes) = (0, 0);
            sys::cuFuncGetParamInfo(function, 0, &mut offset, &mut argument_bytes).result()?;
            Ok(Function { handle: function as usize, argument_bytes })
        })
    }

    fn alloc(&self, bytes: usize, kind: MemoryKind) -> Result<u64> {
        // SAFETY: the memory is handed out as an address; nothing reads it here.
        self.context.call(&format!("allocate {bytes} bytes"), || unsafe {
            match kind {
                MemoryKind::Device => result::malloc_sync(bytes),
                MemoryKind::Mapped => result::malloc_host(bytes, sys::CU_MEMHOSTALLOC_DEVICEMAP)
                    .map(|address| address as u64),
            }
        })
    }

    unsafe fn free(&self, address: u64, kind: MemoryKind) -> Result<()> {
        // SAFETY: the caller's promise.
        self.context.call("free memory", || unsafe {
            match kind {
                MemoryKind::Device => result::free_sync(address),
                MemoryKind::Mapped => {
                    result::free_host(ptr::with_exposed_provenance_mut(address as _))
                }
            }
        })
    }

    fn export(&self, address: u64, bytes: usize) -> Option<Export> {
        ipc::export(self.context, address, bytes)
    }

    fn import(&self, export: &Export) -> Result<u64> {
        ipc::import(self.context, export)
    }

    unsafe fn close_import(&self, base: u64) -> Result<()> {
        // SAFETY: the caller's promise. The driver counts the openings of one handle.
        self.context
            .call("unmap a peer's memory", || unsafe { sys::cuIpcCloseMemHandle(base).result() })
    }

    fn queue(&self) -> Result<Box<dyn Queue>> {
        Ok(Box::new(queue::CudaQueue::new(self.context, false)?))
    }

    fn urgent_queue(&self) -> Result<Box<dyn Queue>> {
        Ok(Box::new(queue::CudaQueue::new(self.context, true)?))
    }

    #[cfg(feature = "testing")]
    fn bytes_in_use(&self) -> Result<usize> {
        self.context.call("query memory", result::mem_get_info).map(|(free, total)| total - free)
    }

    fn event(&self) -> Result<Box<dyn Event>> {
        Ok(Box::new(queue::CudaEvent::new(self.context, true)?))
    }

    fn untimed_event(&self) -> Result<Box<dyn Event>> {
        Ok(Box::new(queue::CudaEvent::new(self.context, false)?))
    }

    fn synchronize(&self) -> Result<()> {
        self.context.call("wait for the GPU", result::ctx::synchronize)
    }

    fn open_heap(&self, world: &Exchange, request: &HeapRequest) -> Result<Box<dyn Heap>> {
        Ok(Box::new(NvshmemHeap::open(self, world, request)?))
    }

    unsafe fn unload_all(&self) -> Result<()> {
        // SAFETY: the caller's promise.
        self.modules.lock().drain(..).try_for_each(|(module, registered)| unsafe {
            if registered {
                nvshmem::unregister(module)?;
            }
            self.context.call("unload a kernel", || result::module::unload(module as _))
        })
    }
}
