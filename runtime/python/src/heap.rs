//! The symmetric tensors that Python holds: those that are live, and those that have outlived
//! their memory. An address cannot tell them apart, since freed memory is handed out again.
//! It also knows the ordinary tensors that peers have mapped.

use std::collections::BTreeMap;

use parking_lot::{Mutex, RwLock, RwLockReadGuard};
use pyo3::prelude::*;
use symheap::{DeviceSlice, Group, Registration, SymmetricBuffer, Tensor};

use crate::{
    dlpack::Device,
    error::{Failure, Outcome, invalid},
    export::{Trace, storage_of},
    job::Lease,
    operand::{Argument, Operand},
    pool,
};

pub struct Allocation {
    pub buffer: SymmetricBuffer<u8>,
    pub trace: Trace,
}

pub struct Heap {
    device: Device,
    /// By address. Written only without the GIL, since a call reads it while it waits.
    live: RwLock<BTreeMap<u64, Allocation>>,
    /// Those that Python may still hold.
    stale: Mutex<Vec<Trace>>,
    /// As `live`. Python keeps their tensors.
    registered: RwLock<BTreeMap<u64, Registration<'static, u8>>>,
    /// What PyTorch's allocator draws on. As `live`.
    pool: RwLock<Option<SymmetricBuffer<u8>>>,
}

impl Heap {
    pub fn new(device: Device) -> Self {
        Self {
            device,
            live: RwLock::default(),
            stale: Mutex::default(),
            registered: RwLock::default(),
            pool: RwLock::default(),
        }
    }

    pub fn add(&self, allocation: Allocation) {
        self.live.write().insert(allocation.buffer.as_slice().address(), allocation);
    }

    /// The address of the allocation that `tensor` starts.
    pub fn find(&self, tensor: &Argument<'_, '_>) -> PyResult<u64> {
        let storage = storage_of(tensor.tensor())?;
        self.refuse_stale([tensor])?;
        let (operand, live) = (tensor.read()?, self.live.read_recursive());
        // PyTorch gives a tensor without elements no address.
        let found = live.iter().find(|&(&address, own)| {
            address == operand.address || own.buffer.as_slice().is_empty() && own.trace.is(storage)
        });
        let (&address, own) = found.ok_or_else(not_live)?;
        if !own.trace.is(storage) && self.stale.lock().iter().any(|old| old.covers(address)) {
            let reason = "it may be a view of a freed tensor. Pass the one that empty returned";
            return Err(invalid("tensor", reason).into());
        }
        Ok(address)
    }

    /// Collective.
    pub fn free(&self, address: u64) -> Outcome<()> {
        let Allocation { buffer, trace } =
            self.live.write().remove(&address).ok_or_else(not_live)?;
        buffer.free()?;
        self.mark_stale([trace]);
        Ok(())
    }

    /// False if peers cannot map it. Collective.
    ///
    /// # Safety
    /// It must be this device's memory, and stay allocated until it is unregistered.
    pub unsafe fn register(&self, group: &Group, address: u64, bytes: usize) -> Outcome<bool> {
        let end = address + bytes as u64;
        let is_known = {
            let (live, registered) = (self.live.read_recursive(), self.registered.read_recursive());
            let symmetric = live.range(..end).map(|own| own.1.buffer.as_slice());
            let mut earlier = symmetric.chain(registered.range(..end).map(|own| own.1.as_slice()));
            earlier.any(|own| own.address() + own.len() as u64 > address)
        };
        let memory = match is_known {
            true => Err(invalid("tensor", "it is symmetric, or is registered already").0),
            // SAFETY: the caller's promise.
            false => unsafe { DeviceSlice::from_raw(address, bytes) },
        };
        group.vote("register a tensor", memory.clone().map(drop))?;
        let registration = group.register(memory?)?;
        let is_shared = registration.is_shared();
        self.registered.write().extend(is_shared.then_some((address, registration)));
        Ok(is_shared)
    }

    /// Collective.
    pub fn unregister(&self, address: u64) -> Outcome<()> {
        let registration = self.registered.write().remove(&address);
        // SAFETY: the manual forbids replaying a graph after the end of what it uses.
        Ok(registration.map_or(Ok(()), |own| unsafe { own.unregister() })?)
    }

    /// Collective.
    pub fn open_pool(&self, group: &Group, bytes: usize, lease: Lease) -> Outcome<()> {
        group
            .vote("open a memory pool", pool::check_none_is_open().map_err(|failure| failure.0))?;
        let buffer = group.alloc(bytes)?;
        pool::open(buffer.as_slice(), lease);
        *self.pool.write() = Some(buffer);
        Ok(())
    }

    /// Says that the memory of these tensors is no longer theirs.
    pub fn mark_stale(&self, traces: impl IntoIterator<Item = Trace>) {
        let mut stale = self.stale.lock();
        stale.extend(traces);
        stale.retain(Trace::is_held);
    }

    /// It may run Python code, but only for a tensor that lies where a stale one does.
    fn refuse_stale<'a, 'py: 'a>(
        &self,
        tensors: impl IntoIterator<Item = &'a Argument<'a, 'py>>,
    ) -> PyResult<()> {
        let mut stale = self.stale.lock();
        stale.retain(Trace::is_held);
        if stale.is_empty() {
            return Ok(());
        }
        drop(stale);
        for tensor in tensors {
            let Operand { name, address, .. } = tensor.read_strided()?;
            if !self.stale.lock().iter().any(|old| old.covers(address)) {
                continue;
            }
            let storage = storage_of(tensor.tensor())?;
            if self.stale.lock().iter().any(|old| old.is(storage)) {
                let reason = "it has been freed, or belongs to a session that has ended";
                return Err(invalid(name, reason).into());
            }
        }
        Ok(())
    }

    /// Lets go of all allocations without freeing them, unless a call is still using them.
    pub fn forget(&self) {
        drop(self.live.try_write().map(|mut live| std::mem::take(&mut *live)));
        drop(self.registered.try_write().map(|mut all| std::mem::take(&mut *all)));
        self.pool.read_recursive().iter().for_each(|own| pool::close(own.as_slice()));
        drop(self.pool.try_write().map(|mut own| own.take()));
    }

    /// Refuses those of a call's `tensors` that are stale. Read them only afterwards.
    pub fn views_for<'a, 'py: 'a>(
        &self,
        tensors: impl IntoIterator<Item = &'a Argument<'a, 'py>>,
    ) -> PyResult<Views<'_>> {
        self.refuse_stale(tensors)?;
        Ok(Views {
            live: self.live.read_recursive(),
            registered: self.registered.read_recursive(),
            pool: self.pool.read_recursive(),
            device: self.device,
        })
    }
}

fn not_live() -> Failure {
    invalid("tensor", "it is not a live one from empty")
}

/// Turns operands into the library's views: symmetric, registered or pooled, where they lie in such memory.
pub struct Views<'h> {
    live: RwLockReadGuard<'h, BTreeMap<u64, Allocation>>,
    registered: RwLockReadGuard<'h, BTreeMap<u64, Registration<'static, u8>>>,
    pool: RwLockReadGuard<'h, Option<SymmetricBuffer<u8>>>,
    device: Device,
}

impl Views<'_> {
    pub fn bytes(&self, operand: &Operand<'_>) -> Outcome<DeviceSlice<'_, u8>> {
        self.span(operand, operand.bytes())
    }

    /// The `bytes` from the operand's first element, which must not reach past its last.
    pub fn span(&self, operand: &Operand<'_>, bytes: usize) -> Outcome<DeviceSlice<'_, u8>> {
        let &Operand { name, address, device, .. } = operand;
        if device != self.device {
            let reason =
                format!("it is on {}, but must be on {}", device.name(), self.device.name());
            return Err(invalid(name, reason));
        }
        let symmetric = self.live.range(..=address).next_back().map(|own| own.1.buffer.as_slice());
        let registered = self.registered.range(..=address).next_back().map(|own| own.1.as_slice());
        let pooled = self.pool.as_ref().map(|own| own.as_slice().as_pooled());
        let pooled = pooled.filter(|own| own.address() <= address);
        for buffer in symmetric.into_iter().chain(registered).chain(pooled) {
            // Tested here, because `slice` would word an error for every ordinary tensor.
            let offset = (address - buffer.address()) as usize;
            if offset < buffer.len() && bytes <= buffer.len() - offset {
                return Ok(buffer.slice(offset..offset + bytes)?);
            }
        }
        // SAFETY: it is this device's memory. On a GPU the framework keeps it for work on its stream;
        // on the simulator calls end before they return.
        Ok(unsafe { DeviceSlice::from_raw(address, bytes) }?)
    }

    pub fn tensor(&self, operand: &Operand<'_>) -> Outcome<Tensor<'_>> {
        let dtype = operand.dtype.reducible_as(operand.name)?;
        self.bytes(operand)?.typed(dtype).map_err(|_| invalid(operand.name, "it is not aligned"))
    }
}
