//! Asks the driver for what NVSHMEM will ask it, while a refusal is still only an error.

use std::ffi::CString;

use cudarc::driver::{
    result,
    sys::{self, CUdevice_attribute as Attribute, CUmemAllocationHandleType as Sharing},
};
use nvml_wrapper_sys::bindings as nvml;

use super::{
    super::{Gpu, check, uuid_of},
    Rack,
};
use crate::types::{DeviceInfo, Result};

/// The GPUs that this process sees, each with its UUID.
pub(super) fn visible_gpus() -> Result<Vec<(sys::CUdevice, String)>> {
    let describe = |ordinal| result::device::get(ordinal).and_then(|gpu| Ok((gpu, uuid_of(gpu)?)));
    let all = result::device::get_count().and_then(|count| (0..count).map(describe).collect());
    check("list the GPUs", all)
}

fn supports(gpu: &Gpu, feature: Attribute) -> bool {
    // SAFETY: the device came from the driver.
    unsafe { result::device::get_attribute(gpu.device, feature) }.is_ok_and(|value| value != 0)
}

/// Memory or a multicast group.
struct Handle(sys::CUmemGenericAllocationHandle);

impl Drop for Handle {
    fn drop(&mut self) {
        // SAFETY: the handle is ours, and nothing maps it.
        unsafe { sys::cuMemRelease(self.0) };
    }
}

fn allocate(gpu: &Gpu, bytes: usize, sharing: Sharing) -> Result<Handle, result::DriverError> {
    let mut handle = 0;
    // SAFETY: the pointers are to live locals, and zero is valid for each field.
    unsafe {
        let mut properties: sys::CUmemAllocationProp = std::mem::zeroed();
        properties.type_ = sys::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED;
        properties.requestedHandleTypes = sharing;
        properties.location.type_ = sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE;
        properties.location.id = gpu.device;
        sys::cuMemCreate(&mut handle, bytes, &properties, 0).result()?;
    }
    Ok(Handle(handle))
}

/// Makes a multicast group of the `neighbours`, and binds memory of this GPU to it. Without a working
/// fabric manager a GPU still advertises multicast, and only these steps fail.
pub(super) fn multicast(gpu: &Gpu, neighbours: &[&DeviceInfo]) -> Result<()> {
    let mut members = visible_gpus()?;
    members.retain(|(_, uuid)| neighbours.iter().any(|neighbour| neighbour.uuid == *uuid));
    if members.len() < 2 || !supports(gpu, Attribute::CU_DEVICE_ATTRIBUTE_MULTICAST_SUPPORTED) {
        return Ok(());
    }
    let sharing = Sharing::CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;

    let mut properties = sys::CUmulticastObjectProp {
        numDevices: members.len() as u32,
        size: 0,
        handleTypes: sharing.0.into(),
        flags: 0,
    };
    // SAFETY: the pointers are to live locals, and the handles outlive the binding.
    unsafe {
        let group = gpu.context.call("create a multicast group", || {
            let least = sys::CUmulticastGranularity_flags::CU_MULTICAST_GRANULARITY_MINIMUM;
            let (mut bytes, mut group) = (0, 0);
            sys::cuMulticastGetGranularity(&mut bytes, &properties, least).result()?;
            properties.size = bytes;
            sys::cuMulticastCreate(&mut group, &properties).result().map(|()| Handle(group))
        })?;
        // Binding would wait for ever for a member that is missing.
        for (member, _) in members {
            let add = || sys::cuMulticastAddDevice(group.0, member).result();
            gpu.context.call("add a GPU to a multicast group", add)?;
        }
        gpu.context.call("bind memory to a multicast group", || {
            let memory = allocate(gpu, properties.size, sharing)?;
            sys::cuMulticastBindMem(group.0, 0, memory.0, 0, properties.size, 0).result()?;
            sys::cuMulticastUnbind(group.0, gpu.device, 0, properties.size).result()
        })
    }
}

/// The rack that NVSHMEM will take this GPU to be in, by the same signs.
pub(super) fn rack(gpu: &Gpu) -> Option<Rack> {
    const PAGE_BYTES: usize = 2 << 20;
    if !supports(gpu, Attribute::CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_FABRIC_SUPPORTED) {
        return None;
    }
    let fabric = fabric_of(gpu.info.pci.as_deref()?)?;
    let has_joined = u32::from(fabric.state) == nvml::NVML_GPU_FABRIC_STATE_COMPLETED;
    (has_joined && fabric.clusterUuid != [0; 16]).then(|| {
        let share = || allocate(gpu, PAGE_BYTES, Sharing::CU_MEM_HANDLE_TYPE_FABRIC);
        let has_imex = gpu.context.call("allocate fabric memory", share).is_ok();
        Rack { id: (fabric.clusterUuid, fabric.cliqueId), has_imex }
    })
}

/// None without NVML, and then NVSHMEM finds no rack either.
fn fabric_of(pci: &str) -> Option<nvml::nvmlGpuFabricInfo_v2_t> {
    let (pci, mut device) = (CString::new(pci).ok()?, std::ptr::null_mut());
    // SAFETY: the library is NVML, the pointers are to live locals, and the struct's first field
    // tells NVML its version and size.
    unsafe {
        let nvml = nvml::NvmlLib::new("libnvidia-ml.so.1").ok()?;
        let query = *nvml.nvmlDeviceGetGpuFabricInfoV.as_ref().ok()?;
        let mut fabric: nvml::nvmlGpuFabricInfo_v2_t = std::mem::zeroed();
        fabric.version = 2 << 24 | size_of_val(&fabric) as u32;
        (nvml.nvmlInit_v2() == 0).then_some(())?;
        let is_known = nvml.nvmlDeviceGetHandleByPciBusId_v2(pci.as_ptr(), &mut device) == 0
            && query(device, std::ptr::from_mut(&mut fabric).cast()) == 0;
        nvml.nvmlShutdown();
        is_known.then_some(fabric)
    }
}
