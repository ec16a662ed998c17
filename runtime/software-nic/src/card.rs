//! The card: one more client of the GPU, which maps every rank's heap and copies between them.

use std::{
    collections::BTreeMap,
    os::fd::{AsRawFd, OwnedFd},
    ptr,
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use cudarc::driver::{
    result,
    sys::{self, CUdevice_attribute as Attribute},
};
use software_nic::{Chunk, HEAP_SPAN, RING_SLOTS, Ring, Rings};
use symheap_kernels::{Cache, Fabric, Nvrtc, Program};

/// Between two lives of its kernel the card maps new memory, and sees whether the job has ended.
const KERNEL_LIFE: Duration = Duration::from_millis(50);
const THREADS: u32 = 512;

pub struct Card<'a> {
    rings: &'a Rings,
    kernel: sys::CUfunction,
    /// The device's addresses of the rings, and of the range in which all heaps lie.
    rings_address: u64,
    heaps_address: u64,
    /// The size of each mapped chunk, by its address.
    chunks: BTreeMap<u64, u64>,
}

fn program() -> Program {
    let source = format!("#define RING_SLOTS {RING_SLOTS}\n#define THREADS {THREADS}\n")
        + include_str!("card.cu");
    Program::new("software_nic", &source, 1, Fabric::Unicast)
}

impl<'a> Card<'a> {
    /// Takes the first visible GPU. Its resources go when the process ends.
    pub fn open(rings: &'a Rings) -> Result<Self> {
        // SAFETY: the pointers are to live locals, the image is a whole cubin, and the rings outlive
        // the card, which alone launches the kernel.
        unsafe {
            ensure!(sys::is_culib_present(), "this machine has no NVIDIA driver");
            result::init()?;
            let device = result::device::get(0)?;
            // Otherwise this thread would spin, and the ranks need all the cores.
            let flags = sys::CUctx_flags::CU_CTX_SCHED_BLOCKING_SYNC as u32;
            sys::cuDevicePrimaryCtxSetFlags_v2(device, flags).result()?;
            result::ctx::set_current(result::primary_ctx::retain(device)?)?;

            let attribute = |name| result::device::get_attribute(device, name);
            let sm = 10 * attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?
                + attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
            let image = Cache::from_environment().get(&Nvrtc::new(sm as u32)?, &program())?.image;
            let module = result::module::load_data(image.as_ptr().cast())?;
            let kernel = result::module::get_function(module, c"serve".into())?;
            // SYMHEAP_KERNEL makes two blocks fit on an SM.
            let resident = 2 * attribute(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?;
            ensure!(
                rings.len() <= resident as usize,
                "its share of the GPU serves {resident} ranks"
            );

            let (host, mut rings_address, mut heaps_address) = (rings.as_ptr() as _, 0, 0);
            let mapped = sys::CU_MEMHOSTREGISTER_DEVICEMAP;
            sys::cuMemHostRegister_v2(host, size_of_val(&**rings), mapped).result()?;
            sys::cuMemHostGetDevicePointer_v2(&mut rings_address, host, 0).result()?;
            let span = rings.len() * HEAP_SPAN as usize;
            sys::cuMemAddressReserve(&mut heaps_address, span, 0, 0, 0).result()?;
            Ok(Self { rings, kernel, rings_address, heaps_address, chunks: BTreeMap::new() })
        }
    }

    /// Maps `chunk`, in place of what an earlier start of NVSHMEM had there.
    pub fn map(&mut self, Chunk { address, bytes }: Chunk, memory: OwnedFd) -> Result<()> {
        let overlaps =
            |start: u64, length: u64| start < address + bytes && address < start + length;
        let replaced: Vec<_> =
            self.chunks.iter().map(|(&start, &length)| (start, length)).collect();
        let kind = sys::CUmemAllocationHandleType::CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
        let (to, mut allocation) = (self.heaps_address + address, 0);
        // SAFETY: the pointers are to live locals, zero is valid for the access's fields, and no
        // kernel of ours is running.
        unsafe {
            for (start, length) in replaced.into_iter().filter(|&(at, length)| overlaps(at, length))
            {
                sys::cuMemUnmap(self.heaps_address + start, length as usize).result()?;
                self.chunks.remove(&start);
            }
            let descriptor = memory.as_raw_fd() as usize as _;
            sys::cuMemImportFromShareableHandle(&mut allocation, descriptor, kind).result()?;
            sys::cuMemMap(to, bytes as usize, 0, allocation, 0).result()?;
            sys::cuMemRelease(allocation).result()?;
            let mut access: sys::CUmemAccessDesc = std::mem::zeroed();
            access.location.type_ = sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE;
            access.flags = sys::CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
            sys::cuMemSetAccess(to, bytes as usize, &access, 1).result()?;
        }
        self.chunks.insert(address, bytes);
        Ok(())
    }

    /// Does the ranks' work for one life of the kernel.
    pub fn serve(&self) -> Result<()> {
        let life_ns = KERNEL_LIFE.as_nanos() as u64;
        let mut arguments =
            [self.rings_address, size_of::<Ring>() as u64, self.heaps_address, life_ns];
        let (grid, block) = ((self.rings.len() as u32, 1, 1), (THREADS, 1, 1));
        // SAFETY: the arguments are card.cu's `Args`, and the plug-ins post only mapped addresses.
        let launched = unsafe {
            let mut parameters = [arguments.as_mut_ptr().cast()];
            result::launch_kernel(self.kernel, grid, block, 0, ptr::null_mut(), &mut parameters)
        };
        launched.and_then(|()| result::ctx::synchronize()).context("its kernel failed")
    }
}

#[cfg(test)]
mod tests {
    use symheap_kernels::Compiler;

    use super::*;

    #[test]
    fn the_kernel_compiles() {
        let compiled = Nvrtc::new(90).and_then(|compiler| compiler.compile(&program()));
        let image = compiled.unwrap_or_else(|error| panic!("{error}"));
        assert!(image.windows(5).any(|bytes| bytes == b"serve"));
    }
}
