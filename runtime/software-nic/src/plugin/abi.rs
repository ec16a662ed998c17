//! Version 3 of NVSHMEM's interface for transports, which is that of NVSHMEM 3.4.5. The wheels do
//! not hold its header, `internal/host_transport/transport.h`, so the parts in use are restated here.

use std::ffi::{c_int, c_void};

/// Major x 10,000 + minor x 100 + patch.
pub const VERSION: c_int = 30_000;
pub const ATTRIBUTE_CONNECTED: c_int = 1 << 1;
/// A CPU can write to the peer, read from it and run atomics there.
pub const REACHED_BY_CPU: c_int = 0b111 << 4;

pub mod transfer {
    pub const PUT: i32 = 1;
    pub const PUT_VALUE: i32 = 2;
    pub const GET: i32 = 4;
    pub const GET_VALUE: i32 = 5;
}

pub mod atomic {
    pub const SET: i32 = 3;
    pub const ADD: i32 = 4;
    /// NVSHMEM's own barriers use this one.
    pub const SIGNAL: i32 = 8;
    pub const SIGNAL_SET: i32 = 9;
    pub const SIGNAL_ADD: i32 = 10;
}

/// What we keep in the 512 bytes that NVSHMEM hands to all PEs for each registered range. They have
/// no alignment.
#[repr(C, packed)]
#[derive(Clone, Copy)]
pub struct Registration {
    pub heap_base: u64,
    pub start: u64,
    pub bytes: u64,
}

/// One side of a transfer. `address` is in the process that owns the memory.
#[repr(C)]
pub struct Memory {
    pub address: *const u8,
    _offset: u64,
    pub registration: *const Registration,
}

#[repr(C)]
pub struct TransferVerb {
    pub operation: i32,
    pub is_nonblocking: c_int,
    _is_on_stream: c_int,
    _stream: *mut c_void,
}

#[repr(C)]
pub struct TransferSize {
    pub elements: usize,
    pub element_bytes: c_int,
    _strides: [isize; 2],
}

#[repr(C)]
pub struct AtomicVerb {
    pub operation: i32,
    _operands_in_use: [c_int; 3],
}

#[repr(C)]
pub struct AtomicTarget {
    pub memory: Memory,
    _for_fetches: [u64; 4],
    pub value: u64,
    _for_comparisons: [u64; 2],
}

#[repr(C)]
pub struct AtomicSize {
    _type: c_int,
    pub bytes: c_int,
}

type Simple = Option<unsafe extern "C" fn(*mut Transport) -> c_int>;
/// Takes a PE, and whether the proxy thread is calling.
type ForPeer = Option<unsafe extern "C" fn(*mut Transport, c_int, c_int) -> c_int>;

#[repr(C)]
pub struct Operations {
    pub can_reach_peer: unsafe extern "C" fn(&mut c_int, *const c_void, *mut Transport) -> c_int,
    pub connect: unsafe extern "C" fn(*mut Transport, *const c_int, c_int) -> c_int,
    pub register: unsafe extern "C" fn(*mut Registration, u64, u64, *mut Transport, bool) -> c_int,
    pub release: extern "C" fn(*mut Registration, *mut Transport) -> c_int,
    pub finalize: Simple,
    pub show_info: extern "C" fn(*mut Transport, c_int) -> c_int,
    pub progress: Simple,
    pub transfer: unsafe extern "C" fn(
        *mut Transport,
        c_int,
        TransferVerb,
        &Memory,
        &Memory,
        TransferSize,
        c_int,
    ) -> c_int,
    pub atomic: unsafe extern "C" fn(
        *mut Transport,
        c_int,
        *mut c_void,
        AtomicVerb,
        &AtomicTarget,
        AtomicSize,
        c_int,
    ) -> c_int,
    pub fence: ForPeer,
    pub quiet: ForPeer,
    pub make_visible: Simple,
    /// If it is set, a kernel asks the proxy thread for that after each signal that it sees.
    pub make_visible_at_target: Simple,
    pub share_with_device: Simple,
}

/// The plug-in allocates it, and NVSHMEM fills in the fields from `heap_base` on.
#[repr(C)]
pub struct Transport {
    pub version: c_int,
    _kind: c_int,
    _reach: usize,
    pub operations: Operations,
    _bootstrap: usize,
    pub state: *mut c_void,
    _shared: [usize; 3],
    pub attributes: c_int,
    _devices: c_int,
    _atomics_complete_on_quiet: bool,
    pub is_initialised: bool,
    _needs_no_proxy: bool,
    pub heap_base: u64,
    _limits: [u64; 2],
    _atomic_size_and_index: [c_int; 2],
    pub pe: c_int,
    pub pes: c_int,
    _maps: [usize; 2],
}

impl Transport {
    pub fn new(operations: Operations) -> Self {
        Self {
            version: VERSION,
            _kind: 0,
            _reach: 0,
            operations,
            _bootstrap: 0,
            state: std::ptr::null_mut(),
            _shared: [0; 3],
            attributes: ATTRIBUTE_CONNECTED,
            _devices: 0,
            _atomics_complete_on_quiet: false,
            is_initialised: true,
            _needs_no_proxy: false,
            heap_base: 0,
            _limits: [0; 2],
            _atomic_size_and_index: [0; 2],
            pe: 0,
            pes: 0,
            _maps: [0; 2],
        }
    }
}

#[cfg(test)]
mod tests {
    use std::mem::offset_of;

    use super::*;

    /// The figures are those that g++ gives for the header, on x86-64.
    #[test]
    fn the_structs_have_the_headers_layout() {
        let transport = [
            offset_of!(Transport, operations),
            offset_of!(Transport, state),
            offset_of!(Transport, attributes),
            offset_of!(Transport, is_initialised),
            offset_of!(Transport, heap_base),
            offset_of!(Transport, pe),
            size_of::<Transport>(),
        ];
        assert_eq!(transport, [16, 136, 168, 177, 184, 216, 240]);
        let transfers = [size_of::<TransferVerb>(), size_of::<Memory>(), size_of::<TransferSize>()];
        assert_eq!(transfers, [24, 24, 32]);
        let atomics = [size_of::<AtomicVerb>(), size_of::<AtomicTarget>(), size_of::<AtomicSize>()];
        assert_eq!((atomics, offset_of!(AtomicTarget, value)), ([16, 80, 8], 56));
    }
}
