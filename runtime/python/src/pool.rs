//! A part of the heap that PyTorch's allocator draws on, each rank as it pleases.
//!
//! PyTorch passes its two functions no state, so a process has one open pool at a time.

use std::{
    ffi::{c_int, c_void},
    ptr,
};

use parking_lot::Mutex;
use range_alloc::RangeAllocator;
use symheap::DeviceSlice;

use crate::{
    error::{Outcome, invalid},
    job::Lease,
};

/// As much as PyTorch expects of `cudaMalloc`.
const ALIGNMENT: u64 = 512;

struct Slab {
    /// Of addresses.
    allocator: RangeAllocator<u64>,
    is_open: bool,
    _lease: Lease,
}

impl Slab {
    fn holds(&self, address: u64) -> bool {
        self.allocator.initial_range().contains(&address)
    }
}

/// A closed one stays until PyTorch has given all of it back.
static SLABS: Mutex<Vec<Slab>> = Mutex::new(Vec::new());

pub fn check_none_is_open() -> Outcome<()> {
    match SLABS.lock().iter().any(|slab| slab.is_open) {
        true => Err(invalid("communicator", "this process has a memory pool already")),
        false => Ok(()),
    }
}

pub fn open(memory: DeviceSlice<'_, u8>, lease: Lease) {
    let allocator = RangeAllocator::new(memory.address()..memory.address() + memory.len() as u64);
    SLABS.lock().push(Slab { allocator, is_open: true, _lease: lease });
}

pub fn close(memory: DeviceSlice<'_, u8>) {
    with_slab_at(memory.address(), |slab| slab.is_open = false);
}

fn with_slab_at(address: u64, change: impl FnOnce(&mut Slab)) {
    let mut slabs = SLABS.lock();
    let Some(at) = slabs.iter().position(|slab| slab.holds(address)) else { return };
    change(&mut slabs[at]);
    if !slabs[at].is_open && slabs[at].allocator.is_empty() {
        slabs.swap_remove(at);
    }
}

fn block_size(bytes: usize) -> Option<u64> {
    (bytes.max(1) as u64).checked_next_multiple_of(ALIGNMENT)
}

/// Null if there is no room, which PyTorch raises as its own error.
#[unsafe(no_mangle)]
extern "C" fn symheap_pool_alloc(
    bytes: usize,
    _device: c_int,
    _stream: *mut c_void,
) -> *mut c_void {
    let mut slabs = SLABS.lock();
    let open = slabs.iter_mut().find(|slab| slab.is_open).zip(block_size(bytes));
    let block = open.and_then(|(slab, size)| slab.allocator.allocate_range(size).ok());
    ptr::with_exposed_provenance_mut(block.map_or(0, |own| own.start as usize))
}

#[unsafe(no_mangle)]
extern "C" fn symheap_pool_free(
    block: *mut c_void,
    bytes: usize,
    _device: c_int,
    _stream: *mut c_void,
) {
    let start = block.addr() as u64;
    if let Some(size) = block_size(bytes) {
        with_slab_at(start, |slab| slab.allocator.free_range(start..start + size));
    }
}
