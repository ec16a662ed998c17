//! Users' own kernels on the symmetric heap.

use std::sync::Arc;

use bytemuck::Pod;
use symheap_kernels::{Fabric, Program};

use super::Stream;
use crate::{
    backend::Function,
    context::Context,
    group::Group,
    memory::{DeviceSlice, Origin},
    types::{Error, LaunchShape, Result},
};

/// What CUDA allows any kernel without opting in to more.
const MAX_THREADS: u32 = 1024;
const MAX_SHARED_BYTES: u32 = 48 << 10;

/// The one struct that a kernel takes, built field by field with C's layout.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct KernelArgs {
    words: Vec<u64>,
    bytes: usize,
}

impl KernelArgs {
    /// No fields yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// A field of plain data.
    pub fn value<T: Pod>(mut self, value: T) -> Self {
        let start = self.bytes.next_multiple_of(align_of::<T>());
        self.bytes = start + size_of::<T>();
        self.words.resize(self.bytes.div_ceil(size_of::<u64>()), 0);
        bytemuck::cast_slice_mut(&mut self.words)[start..self.bytes]
            .copy_from_slice(bytemuck::bytes_of(&value));
        self
    }

    /// A pointer to this rank's memory.
    pub fn pointer<'a, T: Pod>(self, memory: impl Into<DeviceSlice<'a, T>>) -> Self {
        self.value(memory.into().address())
    }

    /// A `Window`: where symmetric memory lies on each rank of this rank's domain, in the group that
    /// allocated it.
    pub fn window<'a, T: Pod>(self, memory: impl Into<DeviceSlice<'a, T>>) -> Result<Self> {
        let Origin::Symmetric { group, offset, is_pooled: false, .. } = memory.into().origin else {
            return Err(Error::invalid("memory", "only symmetric memory has a window"));
        };
        Ok(group.window(offset).fold(self, Self::value))
    }

    pub(crate) fn words(&self) -> &[u64] {
        &self.words
    }
}

/// A loaded kernel, from [`Group::kernel`](crate::Group::kernel).
pub struct Kernel {
    context: Arc<Context>,
    function: Function,
}

impl Group {
    /// Compiles the user's own CUDA C++ for this group, and loads the `SYMHEAP_KERNEL` called
    /// `name`. The source may include `symheap.cuh`, and sees the ranks of [`domain`](Self::domain).
    /// Local to this rank.
    pub fn kernel(&self, source: &str, name: &str) -> Result<Kernel> {
        self.load_kernel(source, name, false)
    }

    pub(crate) fn load_kernel(
        &self,
        source: &str,
        name: &str,
        uses_network: bool,
    ) -> Result<Kernel> {
        let fabric =
            if self.multicast_base().is_some() { Fabric::Hardware } else { Fabric::Emulated };
        // Not named for the kernel, so that all kernels of one source share a compilation.
        let program = Program::new("own_source", source, self.domain().size(), fabric);
        let function = self.context().load(&Program { uses_network, ..program }, name)?;
        Ok(Kernel { context: Arc::clone(self.context()), function })
    }
}

impl Kernel {
    /// Queues the kernel. Blocks that wait for each other must all fit on the device at once:
    /// [`Communicator::max_blocks`](crate::Communicator::max_blocks) is such a number.
    ///
    /// A kernel can follow any pointer that it finds. So a graph that holds one keeps every
    /// [`DeviceBuffer`](crate::DeviceBuffer) that is dropped while the graph lives.
    ///
    /// # Safety
    /// `arguments` must match the kernel's struct, and the kernel must stay within memory that is
    /// live while it runs.
    pub unsafe fn launch(
        &self,
        stream: &Stream,
        shape: LaunchShape,
        arguments: &KernelArgs,
    ) -> Result<()> {
        stream.check_owner(&self.context)?;
        let access = stream.access()?;
        let (given, needed) = (arguments.bytes, self.function.argument_bytes);
        if arguments.words.len() != needed.div_ceil(size_of::<u64>()) {
            let reason = format!("they take {given} bytes, but the kernel's struct takes {needed}");
            return Err(Error::invalid("arguments", reason));
        }
        let threads_fit = (1..=MAX_THREADS).contains(&shape.threads);
        if shape.blocks == 0 || !threads_fit || shape.shared_bytes > MAX_SHARED_BYTES {
            return Err(Error::invalid("shape", format!("no device can launch {shape:?}")));
        }
        access.keep_all();
        // SAFETY: the caller's promise.
        unsafe { access.queue().launch(self.function, shape, &arguments.words) }
    }
}
