//! Finding out from a bare pointer whether peers can reach the memory.

use std::{collections::BTreeMap, ffi::c_void, ptr};

use parking_lot::{RwLock, RwLockReadGuard};
use symheap::{DeviceSlice, Dtype, Group, Registration, Result, SymmetricBuffer, Tensor};

use crate::{bytes_of, invalid, ordinary};

enum Region {
    Symmetric(SymmetricBuffer<u8>),
    Registered(Registration<'static, u8>),
}

impl Region {
    fn as_slice(&self) -> DeviceSlice<'_, u8> {
        match self {
            Self::Symmetric(buffer) => buffer.as_slice(),
            Self::Registered(registration) => registration.as_slice(),
        }
    }

    /// Collective.
    ///
    /// # Safety
    /// No graph that uses it may be replayed afterwards.
    unsafe fn release(self) -> Result<()> {
        match self {
            Self::Symmetric(buffer) => buffer.free(),
            // SAFETY: the caller's promise.
            Self::Registered(registration) => unsafe { registration.unregister() },
        }
    }
}

#[derive(Default)]
struct State {
    /// By address, and none overlaps another. Each has a number, which is the same on all members.
    live: BTreeMap<u64, (u64, Region)>,
    /// Those that peers still map, although calls no longer find them.
    forgotten: Vec<(u64, Region)>,
    added: u64,
}

/// A group's symmetric buffers and registrations.
pub struct Regions {
    group: Group,
    state: RwLock<State>,
}

/// Keeps the regions from changing while a call is queued.
pub struct Views<'a>(RwLockReadGuard<'a, State>);

impl Regions {
    pub(crate) fn new(group: Group) -> Self {
        Self { group, state: RwLock::default() }
    }

    /// For one call.
    pub fn views(&self) -> Views<'_> {
        Views(self.state.read())
    }

    /// New symmetric memory. Collective.
    pub fn allocate(&self, bytes: usize) -> Result<*mut c_void> {
        let buffer = self.group.alloc(bytes.max(1))?;
        let address = buffer.as_slice().address();
        self.add(Region::Symmetric(buffer));
        Ok(ptr::with_exposed_provenance_mut(address as usize))
    }

    /// Collective. False, on all members alike, if one's memory could not be shared.
    ///
    /// # Safety
    /// The memory must be this rank's device memory, for as long as calls find it.
    pub unsafe fn register(&self, pointer: *const c_void, bytes: usize) -> Result<bool> {
        // SAFETY: the caller's promise.
        let memory = unsafe { ordinary(pointer, bytes, "pointer") }.and_then(|memory| {
            let views = self.views();
            let last = views.last_before(memory.address() + bytes as u64).map(Region::as_slice);
            match last.filter(|own| own.address() + own.len() as u64 > memory.address()) {
                _ if bytes == 0 => Err(invalid("bytes", "it is zero")),
                Some(_) => Err(invalid("pointer", "it overlaps symmetric or registered memory")),
                None => Ok(memory),
            }
        });
        let registration = self.group.register(self.group.vote("register memory", memory)?)?;
        let is_shared = registration.is_shared();
        self.add(Region::Registered(registration));
        Ok(is_shared)
    }

    fn add(&self, region: Region) {
        let mut state = self.state.write();
        state.added += 1;
        let number = state.added;
        state.live.insert(region.as_slice().address(), (number, region));
    }

    /// Frees or unregisters the region that starts at `pointer`. Collective. If members name
    /// different regions, or one names none, all keep theirs.
    ///
    /// # Safety
    /// No graph that uses it may be replayed afterwards.
    pub unsafe fn release(&self, pointer: *const c_void) -> Result<()> {
        let address = pointer.addr() as u64;
        let own = self.state.read().live.get(&address).map(|&(number, _)| number);
        let numbers = self.group.host_all_gather(own)?;
        if let Some(rank) = numbers.iter().position(Option::is_none) {
            let reason = format!("on rank {rank} it starts no symmetric or registered memory");
            return Err(invalid("pointer", reason));
        }
        if let Some(rank) = numbers.iter().position(|&number| number != numbers[0]) {
            return Err(invalid("pointer", format!("ranks 0 and {rank} name different memory")));
        }
        let removed = self.state.write().live.remove(&address);
        // SAFETY: the caller's promise.
        removed.map_or(Ok(()), |(_, region)| unsafe { region.release() })
    }

    /// Makes calls treat the region at `pointer` as ordinary memory. Local: it is released with all.
    pub fn forget(&self, pointer: *const c_void) {
        let mut state = self.state.write();
        let removed = state.live.remove(&(pointer.addr() as u64));
        state.forgotten.extend(removed);
    }

    /// Collective.
    ///
    /// # Safety
    /// No graph that uses one may be replayed afterwards.
    pub(crate) unsafe fn release_all(self) -> Result<()> {
        let State { live, forgotten: mut all, .. } = self.state.into_inner();
        all.extend(live.into_values());
        all.sort_by_key(|&(number, _)| number);
        // SAFETY: the caller's promise.
        all.into_iter().try_for_each(|(_, region)| unsafe { region.release() })
    }
}

impl Views<'_> {
    /// A view that needs no copy if the memory lies within one region.
    ///
    /// # Safety
    /// As for [`DeviceSlice::from_raw`].
    pub unsafe fn of(
        &self,
        pointer: *const c_void,
        bytes: usize,
        argument: &str,
    ) -> Result<DeviceSlice<'_, u8>> {
        // SAFETY: the caller's promise.
        self.find(unsafe { ordinary(pointer, bytes, argument) }?, argument)
    }

    /// The same for a view of ordinary `memory`.
    pub fn find<'a>(
        &'a self,
        memory: DeviceSlice<'a, u8>,
        argument: &str,
    ) -> Result<DeviceSlice<'a, u8>> {
        let Some(region) = self.last_before(memory.address().saturating_add(1)) else {
            return Ok(memory);
        };
        let (whole, bytes) = (region.as_slice(), memory.len());
        let offset = (memory.address() - whole.address()) as usize;
        match (whole.len().saturating_sub(offset), region) {
            (0, _) => Ok(memory),
            (room, _) if bytes <= room => whole.slice(offset..offset + bytes),
            (room, Region::Symmetric(_)) => {
                let reason = format!("{bytes} bytes are needed, but its buffer ends after {room}");
                Err(invalid(argument, reason))
            }
            (_, Region::Registered(_)) => Ok(memory),
        }
    }

    /// The same for `count` elements.
    ///
    /// # Safety
    /// As for [`DeviceSlice::from_raw`].
    pub unsafe fn tensor(
        &self,
        pointer: *const c_void,
        count: usize,
        dtype: Dtype,
        argument: &str,
    ) -> Result<Tensor<'_>> {
        // SAFETY: the caller's promise.
        let memory = unsafe { self.of(pointer, bytes_of(count, dtype.size())?, argument) }?;
        let misaligned = |_| invalid(argument, format!("{pointer:p} is not aligned for {dtype}"));
        memory.typed(dtype).map_err(misaligned)
    }

    fn last_before(&self, end: u64) -> Option<&Region> {
        self.0.live.range(..end).next_back().map(|(_, (_, region))| region)
    }
}

#[cfg(test)]
mod tests {
    use std::thread;

    use symheap::{AllReduce, Backend, Method, Runtime, ThreadBootstrap};

    use super::*;

    fn check_on_one_rank(bootstrap: ThreadBootstrap) -> Result<()> {
        let runtime = Runtime::builder().backend(Backend::Sim).heap_bytes(16 << 20);
        let runtime = runtime.init(bootstrap)?;
        let (world, regions) = (runtime.world(), Regions::new(runtime.world()));
        let communicator = world.communicator().create()?;
        let is_staged = |start: *mut c_void, offset: usize, bytes: usize| {
            let views = regions.views();
            // SAFETY: nothing is queued.
            let data = unsafe { views.of(start.wrapping_byte_add(offset), bytes, "data") }?;
            let call = AllReduce::in_place(data.typed(Dtype::Fp32)?).method(Method::TwoShot);
            communicator.supports(&call).map(|plan| plan.is_staged())
        };

        let symmetric = regions.allocate(1024)?;
        assert_eq!(is_staged(symmetric, 512, 512), Ok(false));
        assert_eq!(is_staged(symmetric, 1024, 512), Ok(true));
        assert!(is_staged(symmetric, 528, 512).is_err());

        let buffer = runtime.alloc::<u8>(2048)?;
        let own = ptr::with_exposed_provenance_mut::<c_void>(buffer.as_slice().address() as usize);
        // SAFETY: the buffer outlives the regions, and there is no graph.
        unsafe {
            assert_eq!(regions.register(own, 1024), Ok(true));
            assert!(regions.register(own.byte_add(1008), 32).is_err());
            assert!(regions.release([own, symmetric][world.rank()]).is_err());
            assert_eq!(is_staged(own, 512, 512), Ok(false));
            assert_eq!(is_staged(own, 528, 512), Ok(true));
            regions.forget(own);
            assert_eq!(is_staged(own, 512, 512), Ok(true));
            regions.release(symmetric)?;
            assert!(regions.release(symmetric).is_err());
            regions.release_all()?;
        }
        runtime.destroy()
    }

    #[test]
    fn only_memory_within_a_live_region_goes_without_a_copy() {
        thread::scope(|scope| {
            for bootstrap in ThreadBootstrap::world(2) {
                scope.spawn(|| check_on_one_rank(bootstrap).unwrap());
            }
        });
    }
}
