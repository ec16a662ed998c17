//! Lets the card map a rank's GPU memory.

use std::{
    os::fd::{FromRawFd, OwnedFd},
    ptr,
};

use anyhow::Result;
use cudarc::driver::sys;

pub(crate) struct Allocation {
    pub start: u64,
    pub bytes: u64,
    pub memory: OwnedFd,
}

impl Allocation {
    /// The one that holds `address`.
    pub fn export(address: u64) -> Result<Self> {
        let (mut start, mut bytes, mut allocation, mut descriptor) = (0, 0, 0, -1);
        let kind = sys::CUmemAllocationHandleType::CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
        // SAFETY: the pointers are to live locals, the driver checks the address, and the descriptor is new.
        unsafe {
            sys::cuMemGetAddressRange_v2(&mut start, &mut bytes, address).result()?;
            sys::cuMemRetainAllocationHandle(&mut allocation, address as _).result()?;
            let to = ptr::from_mut(&mut descriptor).cast();
            let exported = sys::cuMemExportToShareableHandle(to, allocation, kind, 0).result();
            sys::cuMemRelease(allocation).result().and(exported)?;
            Ok(Self { start, bytes: bytes as u64, memory: OwnedFd::from_raw_fd(descriptor) })
        }
    }
}
