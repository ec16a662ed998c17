//! The plain data that kernels hand to the simulator. Mirrors kernels/cuda/arch/sim_host.cuh.

use std::{
    ffi::{CStr, c_char},
    fmt,
};

macro_rules! kernel_enums {
    ($($name:ident { $($variant:ident),* })*) => {$(
        #[repr(u32)]
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[allow(dead_code, reason = "kernels construct them")]
        pub(super) enum $name { $($variant),* }
    )*};
}
kernel_enums! {
    Access { Load, Store, Poll, Post, Signal, Probe, Count }
    Order { Relaxed, Acquire, Release }
    Reach { System, Gpu }
    Proxy { Generic, Multicast, Bulk }
    Fence { Alias, Bulk, BulkShared, PreviousKernel, Puts, Arrivals }
    StageUse { Read, Refill }
}

/// A place in the kernels' source.
#[repr(C)]
#[derive(Clone, Copy)]
pub(super) struct Line {
    pub file: *const c_char,
    pub number: u32,
}

impl fmt::Display for Line {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // SAFETY: it is a string of a kernel, which stays loaded until teardown.
        let path = unsafe { CStr::from_ptr(self.file) }.to_string_lossy();
        let folder = path.rmatch_indices('/').nth(1).map_or(0, |(at, _)| at + 1);
        write!(f, "{}:{}", &path[folder..], self.number)
    }
}

#[repr(C)]
#[derive(Clone, Copy)]
pub(super) struct Operation {
    pub line: Line,
    pub access: Access,
    pub order: Order,
    pub reach: Reach,
    pub proxy: Proxy,
    pub address: u64,
    pub data: *mut u8,
    pub bytes: usize,
}

/// A put. Without a signal its `flag` is 0. All addresses are the sender's own, as in NVSHMEM.
#[repr(C)]
#[derive(Clone, Copy)]
pub(super) struct Put {
    pub to: u64,
    pub from: u64,
    pub bytes: u64,
    pub flag: u64,
    pub value: u64,
    pub pe: u64,
}
