//! Owned device memory.

use std::{marker::PhantomData, ops::Range, sync::Arc};

use bytemuck::Pod;

use super::{DeviceSlice, Origin};
use crate::{
    backend::{MemoryKind, sim},
    context::{Arena, Context, Token},
    group::Group,
    types::{Backend, Error, MAX_HEAP_BYTES, Result},
};

fn checked_bytes<T>(len: usize) -> Result<usize> {
    (len.checked_mul(size_of::<T>()).filter(|&bytes| bytes <= MAX_HEAP_BYTES))
        .ok_or_else(|| Error::invalid("len", format!("{len} elements take more than 1 TiB")))
}

/// Ordinary device memory, from [`Runtime::alloc`](crate::Runtime::alloc).
///
/// It may be dropped while queued work, a graph or a peer uses it: it is freed once they are done.
pub struct DeviceBuffer<T> {
    context: Arc<Context>,
    address: u64,
    pub(crate) token: Token,
    len: usize,
    _element: PhantomData<T>,
}

impl<T: Pod> DeviceBuffer<T> {
    pub(crate) fn new(context: &Arc<Context>, len: usize) -> Result<Self> {
        let (address, token) =
            context.lifetimes.allocate(checked_bytes::<T>(len)?, MemoryKind::Device)?;
        Ok(Self { context: Arc::clone(context), address, token, len, _element: PhantomData })
    }

    pub(crate) fn holding(context: &Arc<Context>, values: &[T]) -> Result<Self> {
        let buffer = Self::new(context, values.len())?;
        // SAFETY: the write covers exactly the buffer, which nothing uses yet.
        unsafe { context.service.upload(buffer.address, bytemuck::cast_slice(values)) }?;
        Ok(buffer)
    }

    /// A view of all of it.
    pub fn as_slice(&self) -> DeviceSlice<'_, T> {
        let origin = Origin::Local { context: &self.context, token: Some(&self.token) };
        DeviceSlice::new(self.address, self.len, origin)
    }
}

/// Memory at the same place in the heap of every member of a group, from [`Group::alloc`].
/// Collectives work on it without a copy.
///
/// Dropping it waits for nobody, and so leaves its space taken until the runtime is destroyed.
/// [`free`](Self::free) returns it sooner.
///
/// ```
/// # use symheap::*;
/// # let runtime = Runtime::builder().backend(Backend::Sim).init(ThreadBootstrap::alone())?;
/// let data = runtime.world().alloc::<f32>(1024)?;
/// assert_eq!(data.as_slice().len(), 1024);
/// data.free()?;
/// # Ok::<(), Error>(())
/// ```
pub struct SymmetricBuffer<T> {
    group: Group,
    block: Range<usize>,
    pub(crate) token: Token,
    len: usize,
    _element: PhantomData<T>,
}

impl Group {
    /// `len` uninitialised elements on every member, at the same place in their heaps. Collective.
    /// Other groups may allocate other sizes meanwhile.
    pub fn alloc<T: Pod>(&self, len: usize) -> Result<SymmetricBuffer<T>> {
        SymmetricBuffer::new(self, len)
    }
}

impl<T: Pod> SymmetricBuffer<T> {
    fn new(group: &Group, len: usize) -> Result<Self> {
        let (context, exchange) = (group.context(), group.exchange());
        let _open = context.enter()?;
        let bytes = context.lifetimes.outside_capture("allocate", || checked_bytes::<T>(len));
        let bytes = exchange.confirm("allocate symmetric memory", bytes)?;
        exchange.agree("the bytes to allocate", bytes)?;
        let size = Arena::block_size(bytes);

        let block = loop {
            let holes = context.arena.lock().free_ranges();
            let holes = exchange.vote("find symmetric memory", Ok(holes))?;
            let offset = Arena::first_common_fit(&holes, size).ok_or_else(|| Error::Setup {
                rank: group.members()[0],
                step: "allocate symmetric memory".into(),
                cause: format!(
                    "the heap of {} bytes has no room for {bytes} more; raise heap_bytes",
                    context.arena.lock().capacity()
                ),
            })?;
            // Another thread may have taken the place since, for another group.
            let taken = context.arena.lock().take(offset..offset + size);
            if exchange.vote("take symmetric memory", Ok(taken))?.iter().all(|&taken| taken) {
                break offset..offset + size;
            }
            if taken {
                context.arena.lock().give_back(offset..offset + size);
            }
        };
        let buffer = Self {
            group: group.clone(),
            block,
            token: Token::default(),
            len,
            _element: PhantomData,
        };
        if context.backend == Backend::Sim {
            // SAFETY: the block is this buffer's, in a heap that `_open` keeps mapped.
            let poisoned = unsafe { context.service.fill(buffer.address(), sim::POISON, size) };
            exchange.confirm("poison fresh memory", poisoned.and(context.service.synchronize()))?;
        }
        Ok(buffer)
    }

    /// A view of all of it.
    pub fn as_slice(&self) -> DeviceSlice<'_, T> {
        let origin = Origin::Symmetric {
            group: &self.group,
            token: &self.token,
            offset: self.block.start,
            is_pooled: false,
        };
        DeviceSlice::new(self.address(), self.len, origin)
    }

    /// The address at which this rank reaches member `rank`'s copy; none outside its domain.
    pub fn peer_address(&self, rank: usize) -> Option<u64> {
        let rank = self
            .group
            .members()
            .get(rank)
            .filter(|rank| self.group.domain().members().contains(rank))?;
        let base = self.group.context().heap.base_of(*rank)?;
        Some(base + self.block.start as u64)
    }

    /// The address that `multimem` instructions take; none without hardware multicast.
    pub fn multicast_address(&self) -> Option<u64> {
        self.group.multicast_base().map(|base| base + self.block.start as u64)
    }

    /// Waits for all members' devices, then returns the space to the heap. Collective.
    /// Replaying a graph that uses the buffer is an error afterwards.
    pub fn free(self) -> Result<()> {
        let (context, exchange) = (self.group.context(), self.group.exchange());
        let _open = context.enter()?;
        exchange.confirm("free symmetric memory", context.lifetimes.revoke(&self.token, "free"))?;
        exchange.agree("the buffer to free", self.block.clone())?;
        context.arena.lock().give_back(self.block);
        Ok(())
    }

    pub(crate) fn heap_offset(&self) -> usize {
        self.block.start
    }

    fn address(&self) -> u64 {
        self.peer_address(self.group.rank()).expect("a rank maps its own heap")
    }
}

impl<'a, T: Pod> From<&'a DeviceBuffer<T>> for DeviceSlice<'a, T> {
    fn from(buffer: &'a DeviceBuffer<T>) -> Self {
        buffer.as_slice()
    }
}

impl<'a, T: Pod> From<&'a SymmetricBuffer<T>> for DeviceSlice<'a, T> {
    fn from(buffer: &'a SymmetricBuffer<T>) -> Self {
        buffer.as_slice()
    }
}
