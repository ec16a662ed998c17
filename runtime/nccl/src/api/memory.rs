//! Allocation, registered buffers, and windows.

use std::{
    collections::BTreeMap,
    ffi::{c_int, c_void},
    ptr,
    sync::Arc,
};

use parking_lot::Mutex;
use symheap::{Error, Result};
use symheap_ffi::{
    Handles, Out,
    cuda::{self, Allocation},
    invalid, ordinary,
};

use crate::{
    abi::{Comm, Status, WINDOW_SYMMETRIC},
    communicator::{COMMUNICATORS, Live},
    real::{forward_if, is_foreign},
    status::status_of,
};

/// By address.
static ALLOCATIONS: Mutex<BTreeMap<u64, Arc<Allocation>>> = Mutex::new(BTreeMap::new());
static BUFFERS: Handles<Registered> = Handles::new("handle");
static WINDOWS: Handles<Registered> = Handles::new("win");

struct Registered {
    comm: usize,
    address: usize,
    /// Whether the communicator's calls look it up.
    is_region: bool,
}

impl Registered {
    fn pointer(&self) -> *mut c_void {
        ptr::with_exposed_provenance_mut(self.address)
    }
}

/// The real NCCL allocates if it can, because its own communicators' windows take no other memory.
#[unsafe(no_mangle)]
unsafe extern "C" fn ncclMemAlloc(pointer: *mut *mut c_void, bytes: usize) -> Status {
    forward_if!(true, ncclMemAlloc(pointer, bytes));
    status_of(|| {
        // SAFETY: the caller's promise.
        let pointer = unsafe { Out::new(pointer, "ptr") }?;
        let allocation = Allocation::new(cuda::current_device()?, bytes)?;
        pointer.set(ptr::with_exposed_provenance_mut(allocation.address() as usize));
        ALLOCATIONS.lock().insert(allocation.address(), allocation.into());
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ncclMemFree(pointer: *mut c_void) -> Status {
    forward_if!(true, ncclMemFree(pointer));
    status_of(|| {
        let allocation = ALLOCATIONS.lock().remove(&(pointer.addr() as u64));
        match allocation.is_some() || pointer.is_null() {
            true => Ok(()),
            false => Err(invalid("ptr", "it is not from ncclMemAlloc, or has been freed")),
        }
    })
}

/// A hint that symheap cannot use: one rank registers alone, and promises nothing about offsets.
#[unsafe(no_mangle)]
unsafe extern "C" fn ncclCommRegister(
    comm: Comm,
    buffer: *mut c_void,
    bytes: usize,
    handle: *mut *mut c_void,
) -> Status {
    forward_if!(is_foreign(comm), ncclCommRegister(comm, buffer, bytes, handle));
    // SAFETY: the caller's promise.
    status_of(|| unsafe { register(&BUFFERS, comm, buffer, bytes, handle, |_| Ok(false)) })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ncclCommDeregister(comm: Comm, handle: *mut c_void) -> Status {
    forward_if!(is_foreign(comm), ncclCommDeregister(comm, handle));
    status_of(|| deregister(&BUFFERS, comm, handle))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ncclCommWindowRegister(
    comm: Comm,
    buffer: *mut c_void,
    bytes: usize,
    window: *mut *mut c_void,
    flags: c_int,
) -> Status {
    forward_if!(is_foreign(comm), ncclCommWindowRegister(comm, buffer, bytes, window, flags));
    // SAFETY: the caller's promise.
    status_of(|| unsafe {
        let map =
            |live: &Live| Ok(flags & WINDOW_SYMMETRIC != 0 && make_region(live, buffer, bytes)?);
        register(&WINDOWS, comm, buffer, bytes, window, map)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ncclCommWindowDeregister(comm: Comm, window: *mut c_void) -> Status {
    forward_if!(is_foreign(comm), ncclCommWindowDeregister(comm, window));
    status_of(|| deregister(&WINDOWS, comm, window))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ncclWinGetUserPtr(
    comm: Comm,
    window: *mut c_void,
    pointer: *mut *mut c_void,
) -> Status {
    forward_if!(is_foreign(comm), ncclWinGetUserPtr(comm, window, pointer));
    status_of(|| {
        // SAFETY: the caller's promise.
        unsafe { Out::new(pointer, "outUserPtr") }?.set(find(&WINDOWS, comm, window)?.pointer());
        Ok(())
    })
}

/// `prepare` tells whether it has made the memory a region.
///
/// # Safety
/// `handle` must be null or writable.
unsafe fn register(
    table: &Handles<Registered>,
    comm: Comm,
    buffer: *mut c_void,
    bytes: usize,
    handle: *mut *mut c_void,
    prepare: impl FnOnce(&Live) -> Result<bool>,
) -> Result<()> {
    // SAFETY: the caller's promise. The view is only checked.
    let (handle, memory) =
        unsafe { (Out::new(handle, "handle")?, ordinary(buffer, bytes, "buff")?) };
    let is_region = prepare(&*COMMUNICATORS.get(comm)?.live()?)?;
    let address = memory.address() as usize;
    handle.set(table.insert(Registered { comm: comm.addr(), address, is_region })?);
    Ok(())
}

/// Makes a window a region, unless it overlaps another or differs in size between ranks. Collective.
///
/// # Safety
/// The memory must be this rank's device memory, until it is deregistered.
unsafe fn make_region(live: &Live, buffer: *mut c_void, bytes: usize) -> Result<bool> {
    // SAFETY: the caller's promise.
    let is_mapped = match unsafe { live.endpoint.regions.register(buffer, bytes) } {
        Err(Error::InvalidArgument { .. } | Error::Mismatch(_)) => return Ok(false),
        outcome => outcome?,
    };
    if is_mapped {
        live.mapped.lock().extend(allocation_around(buffer.addr() as u64));
    }
    Ok(true)
}

fn allocation_around(address: u64) -> Option<Arc<Allocation>> {
    let allocations = ALLOCATIONS.lock();
    let (start, nearest) = allocations.range(..=address).next_back()?;
    (address - start < nearest.bytes() as u64).then(|| Arc::clone(nearest))
}

fn find(table: &Handles<Registered>, comm: Comm, handle: *mut c_void) -> Result<Arc<Registered>> {
    let own = Some(table.get(handle)?).filter(|own| own.comm == comm.addr());
    own.ok_or_else(|| invalid("comm", "the memory was registered with another"))
}

/// Local, as in NCCL. Peers keep their mappings until the communicator ends.
fn deregister(table: &Handles<Registered>, comm: Comm, handle: *mut c_void) -> Result<()> {
    let communicator = COMMUNICATORS.get(comm)?;
    if !handle.is_null() {
        drop(find(table, comm, handle)?);
        let registered = table.take(handle)?;
        if registered.is_region
            && let Ok(live) = communicator.live()
        {
            live.endpoint.regions.forget(registered.pointer());
        }
    }
    Ok(())
}
