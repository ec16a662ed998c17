//! Device memory for the calls that need a copy of their input.

use std::collections::HashMap;

use parking_lot::Mutex;
use symheap::{DeviceSlice, Result, Stream};
use symheap_ffi::cuda::Allocation;

const MIN_BYTES: usize = 64 << 10;

/// A block for each stream, whose order keeps its uses apart.
pub struct Scratch {
    device: usize,
    /// By their `CUstream`, the largest last. Outgrown ones stay, since a graph may use them.
    blocks: Mutex<HashMap<usize, Vec<Allocation>>>,
}

impl Scratch {
    pub fn new(device: usize) -> Self {
        Self { device, blocks: Mutex::default() }
    }

    /// Aligned memory for one call on `stream`.
    pub fn take(&self, bytes: usize, stream: &Stream) -> Result<DeviceSlice<'_, u8>> {
        let mut all = self.blocks.lock();
        let blocks = all.entry(stream.as_raw().addr()).or_default();
        let block = match blocks.last() {
            Some(largest) if largest.bytes() >= bytes => largest,
            _ => {
                let size = bytes.next_power_of_two().max(MIN_BYTES);
                blocks.push(Allocation::new(self.device, size)?);
                &blocks[blocks.len() - 1]
            }
        };
        // SAFETY: the block is this large, and is freed only once the device has finished with it.
        unsafe { DeviceSlice::from_raw(block.address(), bytes) }
    }
}
