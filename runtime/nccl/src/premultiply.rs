//! Premultiplied sums: a kernel scales the input into scratch memory, and an ordinary sum follows.

use std::{
    collections::{HashMap, hash_map::Entry},
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
};

use symheap::{DeviceSlice, Dtype, Error, Group, Kernel, KernelArgs, LaunchShape, Result, Stream};
use symheap_ffi::invalid;

use crate::abi::{Op, REDUCTIONS};

/// The kernel writes whole vectors of this size.
pub const VECTOR_BYTES: usize = 16;
const THREADS: u32 = 256;
/// Enough to fill any GPU. Each thread loops over the rest.
const MAX_BLOCKS: usize = 1024;

#[derive(Clone, Copy)]
pub enum Scalar {
    /// Its bytes, from the lowest.
    Immediate(u64),
    /// Read when the call runs.
    OnDevice(DeviceSlice<'static, u8>),
}

#[derive(Clone)]
pub struct Premultiplier {
    kernel: Arc<Kernel>,
    dtype: Dtype,
    scalar: Scalar,
}

impl Premultiplier {
    /// Queues the kernel. `output` must be aligned, with room for the input's last vector.
    pub fn scale(
        &self,
        input: DeviceSlice<'_, u8>,
        output: DeviceSlice<'_, u8>,
        stream: &Stream,
    ) -> Result<()> {
        let vectors = input.len().div_ceil(VECTOR_BYTES);
        let (address, immediate) = match self.scalar {
            Scalar::Immediate(bytes) => (0, bytes),
            Scalar::OnDevice(memory) => (memory.address(), 0),
        };
        let arguments = KernelArgs::new()
            .pointer(input)
            .pointer(output.slice(..vectors * VECTOR_BYTES)?)
            .value(address)
            .value(immediate)
            .value(input.len() as u64)
            .value(self.dtype.size() as u32);
        let blocks = vectors.div_ceil(THREADS as usize).clamp(1, MAX_BLOCKS) as u32;
        // SAFETY: the arguments follow `Args`, and the kernel stays within the three views.
        unsafe { self.kernel.launch(stream, LaunchShape::new(blocks, THREADS), &arguments) }
    }
}

/// The reductions that a program has made for one communicator.
#[derive(Default)]
pub struct Premultipliers {
    live: HashMap<Op, Premultiplier>,
    kernels: HashMap<Dtype, Arc<Kernel>>,
}

impl Premultipliers {
    pub fn create(&mut self, group: &Group, dtype: Dtype, scalar: Scalar) -> Result<Op> {
        let kernel = match self.kernels.entry(dtype) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => {
                entry.insert(group.kernel(&source(dtype)?, "premultiply")?.into())
            }
        };
        let premultiplier = Premultiplier { kernel: Arc::clone(kernel), dtype, scalar };
        loop {
            if let Entry::Vacant(entry) = self.live.entry(next_op()) {
                return Ok(*entry.insert_entry(premultiplier).key());
            }
        }
    }

    pub fn get(&self, op: Op, dtype: Dtype) -> Result<Premultiplier> {
        match self.live.get(&op).ok_or_else(|| unknown(op))? {
            own if own.dtype == dtype => Ok(own.clone()),
            own => Err(invalid("op", format!("it was made for {}, not {dtype}", own.dtype))),
        }
    }

    pub fn destroy(&mut self, op: Op) -> Result<()> {
        self.live.remove(&op).map(drop).ok_or_else(|| unknown(op))
    }
}

/// Counted for the whole process, so that a stale number, or another communicator's, is refused.
fn next_op() -> Op {
    static MADE: AtomicU64 = AtomicU64::new(0);
    let first = REDUCTIONS.len() as u64;
    (first + MADE.fetch_add(1, Ordering::Relaxed) % (Op::MAX as u64 - first)) as Op
}

fn unknown(op: Op) -> Error {
    invalid("op", format!("{op} is none that was made for this communicator and still lives"))
}

fn source(dtype: Dtype) -> Result<String> {
    // Products that wrap have the same bits with and without a sign.
    let element = match dtype {
        Dtype::Bf16 => "Bf16",
        Dtype::Fp16 => "F16",
        Dtype::Fp32 => "F32",
        Dtype::Fp64 => "F64",
        Dtype::Int8 | Dtype::Uint8 => "Integer<u8>",
        Dtype::Int32 | Dtype::Uint32 => "Integer<u32>",
        Dtype::Int64 | Dtype::Uint64 => "Integer<u64>",
        _ => return Err(Error::Unsupported(format!("{dtype} cannot be premultiplied"))),
    };
    Ok(format!("#define ELEMENT {element}\n{}", include_str!("premultiply.cu")))
}

#[cfg(test)]
mod tests {
    use symheap_kernels::{Cache, Fabric, Program, Toolkits};

    use super::*;

    #[test]
    fn the_kernel_compiles_for_a_gpu() {
        let nvrtc = Toolkits::installed().nvrtc(90).unwrap_or_else(|error| panic!("{error}"));
        for &dtype in Dtype::EVERY {
            let program = Program::new("premultiply", &source(dtype).unwrap(), 8, Fabric::Emulated);
            let compiled = Cache::from_environment().get(&nvrtc, &program);
            assert!(
                compiled.unwrap_or_else(|error| panic!("{error}")).image.starts_with(b"\x7fELF")
            );
        }
    }
}
