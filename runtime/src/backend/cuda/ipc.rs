//! Sharing ordinary allocations between processes, over CUDA IPC.

use cudarc::driver::sys;

use super::Context;
use crate::{
    backend::Export,
    types::{Error, Result},
};

/// None for memory that CUDA IPC cannot carry, such as a pool's or a virtual mapping's.
pub(super) fn export(context: Context, address: u64, bytes: usize) -> Option<Export> {
    let (mut base, mut size, mut handle) = (0, 0, sys::CUipcMemHandle { reserved: [0; _] });
    // SAFETY: the pointers are to live locals, and the driver checks the address.
    let exported = context.call_despite_capture("share memory", || unsafe {
        sys::cuMemGetAddressRange_v2(&mut base, &mut size, address).result()?;
        sys::cuIpcGetMemHandle(&mut handle, base).result()
    });
    let offset =
        exported.ok().map(|()| address - base).filter(|&at| at as usize + bytes <= size)?;
    Some(Export { handle: bytemuck::cast_slice(&handle.reserved).into(), offset })
}

pub(super) fn import(context: Context, export: &Export) -> Result<u64> {
    let reserved = bytemuck::try_pod_read_unaligned(&export.handle);
    let handle =
        sys::CUipcMemHandle { reserved: reserved.map_err(Error::system("read a handle"))? };
    let (mut base, flags) = (0, sys::CUipcMem_flags::CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS as u32);
    // SAFETY: the pointer is to a live local, and the driver checks the handle.
    let open = || unsafe { sys::cuIpcOpenMemHandle_v2(&mut base, handle, flags).result() };
    context.call_despite_capture("map a peer's memory", open).map(|()| base)
}
