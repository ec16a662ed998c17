//! The caller's own allocations, mapped by its peers so that collectives need not copy them.

use bytemuck::Pod;
use symheap_kernels::abi::VECTOR_BYTES;

use super::{DeviceSlice, Origin};
use crate::{Group, Result, backend::Export};

/// Where this rank reaches the registered memory of each member in its domain.
pub(crate) struct Mapping {
    pub group: Group,
    /// The same on all members.
    pub id: u32,
    pub addresses: Vec<u64>,
    /// What must be closed again.
    imports: Vec<u64>,
}

impl Mapping {
    /// Maps every member's `memory`, or nobody's if one cannot share it. Collective.
    pub fn open(group: &Group, memory: DeviceSlice<'_, u8>) -> Result<Option<Self>> {
        let (context, exchange) = (group.context(), group.exchange());
        let _open = context.enter()?;
        let shareable = context.topology.has_ipc(group.domain().members())
            && !memory.is_empty()
            && memory.address().is_multiple_of(VECTOR_BYTES as u64);
        let export = memory.check_owner(context, "memory").map(|()| {
            (shareable.then(|| context.device.export(memory.address(), memory.len()))).flatten()
        });
        let exports: Option<Vec<Export>> =
            exchange.vote("register memory", export)?.into_iter().collect();
        let Some(exports) = exports else { return Ok(None) };

        let id = group.next_registration();
        let mut mapping =
            Self { group: group.clone(), id, addresses: Vec::new(), imports: Vec::new() };
        let neighbours = (0..group.domain().size()).filter_map(|at| group.rank_of_neighbour(at));
        for (rank, export) in neighbours.map(|rank| (rank, &exports[rank])) {
            if rank == group.rank() {
                mapping.addresses.push(memory.address());
            } else if let Ok(base) = context.device.import(export) {
                mapping.imports.push(base);
                mapping.addresses.push(base + export.offset);
            }
        }
        let mapped = exchange
            .vote("map registered memory", Ok(mapping.addresses.len() == group.domain().size()))?;
        if mapped.contains(&false) {
            // SAFETY: no kernel has seen these addresses.
            return unsafe { mapping.unmap() }.map(|()| None);
        }
        Ok(Some(mapping))
    }

    /// Waits for the device, then unmaps. Collective: when it returns, nobody maps this rank's memory.
    pub fn close(&self) -> Result<()> {
        let context = self.group.context();
        let _open = context.enter()?;
        let idle =
            context.refuse_during_capture("unregister").and_then(|()| context.device.synchronize());
        // SAFETY: the device is idle, and the views that led here are gone.
        self.group.vote("unregister memory", idle.and_then(|()| unsafe { self.unmap() }))
    }

    /// # Safety
    /// Nothing may use the addresses any more.
    unsafe fn unmap(&self) -> Result<()> {
        // SAFETY: the caller's promise.
        self.imports
            .iter()
            .try_for_each(|&base| unsafe { self.group.context().device.close_import(base) })
    }

    /// `memory`, which must be what was registered, as a view that collectives do not copy.
    pub fn view<'a, T: Pod>(&'a self, memory: DeviceSlice<'a, T>) -> DeviceSlice<'a, T> {
        DeviceSlice::new(
            memory.address(),
            memory.len(),
            Origin::Registered { mapping: self, offset: 0 },
        )
    }
}

/// Ordinary memory that the other members of a group have mapped, from [`Group::register`].
///
/// Dropping it waits for nobody, and so leaves the mappings in place.
pub struct Registration<'a, T> {
    memory: DeviceSlice<'a, T>,
    mapping: Option<Mapping>,
}

impl<'a, T: Pod> Registration<'a, T> {
    pub(crate) fn new(group: &Group, memory: DeviceSlice<'a, T>) -> Result<Self> {
        group.exchange().agree("the bytes to register", memory.bytes())?;
        Ok(Self { memory: memory.as_ordinary(), mapping: Mapping::open(group, memory.as_bytes())? })
    }

    /// False, on all members alike, if one's memory could not be shared. Calls then stage it.
    pub fn is_shared(&self) -> bool {
        self.mapping.is_some()
    }

    /// The view to pass to collectives. As with symmetric memory, all ranks must pass the same range.
    pub fn as_slice(&self) -> DeviceSlice<'_, T> {
        self.mapping.as_ref().map_or(self.memory, |mapping| mapping.view(self.memory))
    }

    /// Waits for the device and removes the mappings, after which the memory may be freed. Collective.
    ///
    /// # Safety
    /// Graphs that use the registration must not be replayed afterwards.
    pub unsafe fn unregister(self) -> Result<()> {
        self.mapping.map_or(Ok(()), |mapping| mapping.close())
    }
}
