//! Memory on which collectives need no copy, and copies for programs without the CUDA runtime.

use std::{
    ffi::{c_int, c_void},
    ptr,
};

use symheap_ffi::{Out, invalid, slice_from_raw};

use crate::{
    communicator::{COMMUNICATORS, CommunicatorHandle, CudaStream, on_stream},
    status::{Status, status_of},
};

/// Allocates uninitialised symmetric memory, on which the communicator's calls need no copy.
/// Collective, with the same size on all members, and all must pass a call the same part of it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn symheap_alloc(
    communicator: *mut CommunicatorHandle,
    bytes: usize,
    pointer: *mut *mut c_void,
) -> Status {
    status_of(|| {
        // SAFETY: the caller's promise.
        let pointer = unsafe { Out::new(pointer, "pointer") }?;
        pointer.set(ptr::null_mut());
        pointer.set(COMMUNICATORS.get(communicator)?.regions.allocate(bytes)?);
        Ok(())
    })
}

/// Lets the members map each other's memory, which then serves as symmetric memory does. Collective,
/// with the same size on all members. Keep the memory allocated until it is released.
///
/// If one member's memory cannot be shared, calls copy it on all. `is_shared` tells, unless NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn symheap_register(
    communicator: *mut CommunicatorHandle,
    pointer: *mut c_void,
    bytes: usize,
    is_shared: *mut c_int,
) -> Status {
    // SAFETY: the caller's promise.
    status_of(|| unsafe {
        let outcome = COMMUNICATORS.get(communicator)?.regions.register(pointer, bytes)?;
        if !is_shared.is_null() {
            is_shared.write(outcome.into());
        }
        Ok(())
    })
}

/// Waits for the GPU, and then undoes the symheap_alloc or symheap_register of `pointer`.
/// Collective. No graph that uses the memory may be launched afterwards.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn symheap_release(
    communicator: *mut CommunicatorHandle,
    pointer: *mut c_void,
) -> Status {
    // SAFETY: the caller's promise.
    status_of(|| unsafe { COMMUNICATORS.get(communicator)?.regions.release(pointer) })
}

/// Copies from the host to the device after the stream's earlier work, and waits for that. Local.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn symheap_upload(
    communicator: *mut CommunicatorHandle,
    device: *mut c_void,
    host: *const c_void,
    bytes: usize,
    stream: *mut CudaStream,
) -> Status {
    // SAFETY: the caller's promise.
    unsafe {
        on_stream(communicator, stream, |_, views, stream| {
            let to = views.of(device, bytes, "device")?;
            stream.upload(to, slice_from_raw(host.cast::<u8>(), bytes, "host")?)
        })
    }
}

/// Copies from the device to the host after the stream's earlier work, and waits for that. Local.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn symheap_download(
    communicator: *mut CommunicatorHandle,
    host: *mut c_void,
    device: *const c_void,
    bytes: usize,
    stream: *mut CudaStream,
) -> Status {
    // SAFETY: the caller's promise.
    unsafe {
        on_stream(communicator, stream, |_, views, stream| {
            if host.is_null() && bytes > 0 {
                return Err(invalid("host", "it is null"));
            }
            let data = stream.download(views.of(device, bytes, "device")?)?;
            host.cast::<u8>().copy_from(data.as_ptr(), bytes);
            Ok(())
        })
    }
}
