//! Users' own kernels on the symmetric heap.

use std::sync::Arc;

use bytemuck::Pod;

use crate::{
    Communicator, DeviceSlice, Error, Result, Stream, backend::Function, context::Context,
    memory::Origin,
};

/// What CUDA allows any kernel without opting in to more.
const MAX_THREADS: u32 = 1024;
const MAX_SHARED_BYTES: u32 = 48 << 10;

/// A one-dimensional grid.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct LaunchShape {
    /// Blocks in the grid.
    pub blocks: u32,
    /// Threads in a block.
    pub threads: u32,
    /// Shared memory for each block.
    pub shared_bytes: u32,
    /// Whether the kernel may start while the one before it runs.
    pub pdl: bool,
}

impl LaunchShape {
    /// A grid without shared memory.
    pub fn new(blocks: u32, threads: u32) -> Self {
        Self { blocks, threads, shared_bytes: 0, pdl: false }
    }

    /// Gives each block `shared_bytes`, which the kernel reaches by `shared_memory<T>()`.
    #[must_use]
    pub fn shared_bytes(self, shared_bytes: u32) -> Self {
        Self { shared_bytes, ..self }
    }
}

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
        let Origin::Symmetric { group, offset } = memory.into().origin else {
            return Err(Error::invalid("memory", "only symmetric memory has a window"));
        };
        Ok(group.window(offset).fold(self, Self::value))
    }

    pub(crate) fn words(&self) -> &[u64] {
        &self.words
    }

    /// A `Watch`, which bounds the kernel's waits. One that expires fails `communicator`.
    pub fn watch(self, communicator: &Communicator) -> Self {
        self.value(communicator.watch())
    }
}

/// A loaded kernel, from [`Group::kernel`](crate::Group::kernel).
pub struct Kernel {
    context: Arc<Context>,
    function: Function,
}

impl Kernel {
    pub(crate) fn new(context: Arc<Context>, function: Function) -> Self {
        Self { context, function }
    }

    /// Queues the kernel. Blocks that wait for each other must all fit on the device at once:
    /// [`Communicator::max_blocks`] is such a number.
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
        let _open = self.context.enter()?;
        stream.check_owner(&self.context)?;
        let (given, needed) = (arguments.bytes, self.function.argument_bytes);
        if arguments.words.len() != needed.div_ceil(size_of::<u64>()) {
            let reason = format!("they take {given} bytes, but the kernel's struct takes {needed}");
            return Err(Error::invalid("arguments", reason));
        }
        let threads_fit = (1..=MAX_THREADS).contains(&shape.threads);
        if shape.blocks == 0 || !threads_fit || shape.shared_bytes > MAX_SHARED_BYTES {
            return Err(Error::invalid("shape", format!("no device can launch {shape:?}")));
        }
        // SAFETY: the caller's promise.
        unsafe { stream.queue().launch(self.function, shape, &arguments.words) }
    }
}
