//! The caller's own allocations, mapped by its peers so that collectives need not copy them.

use bytemuck::Pod;
use symheap_kernels::abi::VECTOR_BYTES;

use super::{DeviceSlice, Origin};
use crate::{backend::Export, context::Token, group::Group, types::Result};

/// Where this rank reaches the registered memory of each member in its domain.
pub(crate) struct Mapping {
    pub group: Group,
    /// The same on all members.
    pub id: u32,
    pub addresses: Vec<u64>,
    /// A claim on the mappings, and with them on this rank's own memory.
    pub token: Token,
    /// A claim on that memory alone; none if it is the caller's.
    pub memory: Option<Token>,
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
        // Before the vote, which can succeed on a peer and still fail here.
        let own = memory.origin.token();
        let token = Token::joining(own);
        if matches!(export, Ok(Some(_))) {
            context.lifetimes.begin_export(&token);
        }
        let exports: Option<Vec<Export>> =
            exchange.vote("register memory", export)?.into_iter().collect();
        let Some(exports) = exports else {
            context.lifetimes.release_export(&token);
            return Ok(None);
        };

        let mut mapping = Self {
            group: group.clone(),
            id: group.next_registration(),
            addresses: Vec::new(),
            token,
            memory: own.cloned(),
        };
        let neighbours = (0..group.domain().size()).filter_map(|at| group.rank_of_neighbour(at));
        for (rank, export) in neighbours.map(|rank| (rank, &exports[rank])) {
            if rank == group.rank() {
                mapping.addresses.push(memory.address());
            } else if let Ok(base) = context.device.import(export) {
                context.lifetimes.add_import(&mapping.token, base);
                mapping.addresses.push(base + export.offset);
            }
        }
        let mapped = exchange
            .vote("map registered memory", Ok(mapping.addresses.len() == group.domain().size()))?;
        if mapped.contains(&false) {
            // SAFETY: no kernel has seen these addresses.
            return unsafe { mapping.unmap(Ok(())) }.map(|()| None);
        }
        Ok(Some(mapping))
    }

    /// Waits for the device, then unmaps. Collective: when it returns, nobody maps this rank's memory.
    pub fn close(&self) -> Result<()> {
        let context = self.group.context();
        let _open = context.enter()?;
        let revoked = context.lifetimes.revoke(&self.token, "unregister");
        // SAFETY: once it is revoked no work uses it, and the views that led here are gone.
        unsafe { self.unmap(revoked) }
    }

    /// Collective.
    ///
    /// # Safety
    /// If `unused` is `Ok`, nothing may use the addresses any more.
    unsafe fn unmap(&self, unused: Result<()>) -> Result<()> {
        let lifetimes = &self.group.context().lifetimes;
        // SAFETY: the caller's promise.
        let closed = unused.and_then(|()| unsafe { lifetimes.close_imports(self.token.id()) });
        self.group.vote("unregister memory", closed)?;
        lifetimes.release_export(&self.token);
        Ok(())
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
/// Dropping it waits for nobody, and so leaves the mappings in place until the runtime is
/// destroyed. A [`DeviceBuffer`](crate::DeviceBuffer) stays allocated for that long, even if it is dropped.
pub struct Registration<'a, T> {
    memory: DeviceSlice<'a, T>,
    mapping: Option<Mapping>,
}

impl Group {
    /// Lets the members map each other's `memory`, over CUDA IPC, so that this group's collectives
    /// need not copy it. Collective, with the same size on all members. Multimem methods still stage it.
    pub fn register<'a, T: Pod>(
        &self,
        memory: impl Into<DeviceSlice<'a, T>>,
    ) -> Result<Registration<'a, T>> {
        Registration::new(self, memory.into())
    }
}

impl<'a, T: Pod> Registration<'a, T> {
    fn new(group: &Group, memory: DeviceSlice<'a, T>) -> Result<Self> {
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
    /// Replaying a [`Graph`](crate::Graph) that uses the registration is an error afterwards.
    ///
    /// # Safety
    /// A graph that uses it, and that was captured by other means than
    /// [`Stream::capture`](crate::Stream::capture), must not be replayed afterwards.
    pub unsafe fn unregister(self) -> Result<()> {
        self.mapping.map_or(Ok(()), |mapping| mapping.close())
    }
}
