//! Groups of ranks: they allocate symmetric memory and create communicators together.

use std::sync::{
    Arc,
    atomic::{AtomicU32, Ordering},
};

use bytemuck::Pod;
use serde::{Serialize, de::DeserializeOwned};
use symheap_kernels::{Fabric, Program, abi::MAX_DOMAIN_RANKS};

use crate::{
    CommunicatorBuilder, DeviceSlice, Error, Kernel, Multicast, Registration, Result,
    SymmetricBuffer, bootstrap::Exchange, context::Context,
};

/// MPI promises no larger tag.
const LAST_CHANNEL: u16 = 32_767;

/// Some ranks of the job. Clones are the same group.
///
/// Its collective methods must be called by all members, in the same order.
#[derive(Clone)]
pub struct Group(Arc<State>);

struct State {
    context: Arc<Context>,
    exchange: Exchange,
    /// Where this rank maps the members' heaps; none if the group spans domains.
    bases: Option<Vec<u64>>,
    multicast: Multicast,
    multicast_base: Option<u64>,
    registrations: AtomicU32,
}

impl Group {
    pub(crate) fn new(context: Arc<Context>, exchange: Exchange) -> Result<Self> {
        let members = exchange.members();
        let bases: Option<Vec<_>> =
            members.iter().map(|&rank| context.heap.base_of(rank)).collect();
        let bases = bases.filter(|bases| bases.len() <= MAX_DOMAIN_RANKS);
        let all_mapped = exchange.vote("form a group", Ok(bases.is_some()))?.iter().all(|&is| is);
        let bases = bases.filter(|_| all_mapped);

        let mut multicast =
            context.topology.multicast(members, context.backend, context.multicast_mode);
        let mut multicast_base = None;
        if multicast == Multicast::Hardware {
            // A switch can run out of groups. The other methods still work then.
            match all_mapped.then(|| context.heap.map_multicast(&exchange)) {
                Some(Ok(base)) => multicast_base = Some(base),
                None | Some(Err(Error::Setup { .. })) => multicast = Multicast::Unavailable,
                Some(Err(error)) => return Err(error),
            }
        }
        Ok(Self(Arc::new(State {
            context,
            exchange,
            bases,
            multicast,
            multicast_base,
            registrations: 0.into(),
        })))
    }

    /// This rank's number in the group.
    pub fn rank(&self) -> usize {
        self.0.exchange.index()
    }

    /// The number of members.
    pub fn size(&self) -> usize {
        self.members().len()
    }

    /// The members' ranks in the whole job, ascending.
    pub fn members(&self) -> &[usize] {
        self.0.exchange.members()
    }

    /// The multicast that the group has.
    pub fn multicast(&self) -> Multicast {
        self.0.multicast
    }

    /// The group of the members that pass the same `color`, in their present order. Collective.
    pub fn split(&self, color: u64) -> Result<Self> {
        let next_channel = &self.context().next_channel;
        let own = (color, next_channel.load(Ordering::Relaxed));
        let votes = self.exchange().vote("split a group", Ok(own))?;
        let channel = votes.iter().map(|&(_, channel)| channel).max().unwrap_or(own.1);
        if channel >= LAST_CHANNEL {
            return Err(Error::Unsupported(format!(
                "a job can split {LAST_CHANNEL} times at most"
            )));
        }
        next_channel.fetch_max(channel + 1, Ordering::Relaxed);
        let members = self.members().iter().zip(&votes).filter(|(_, vote)| vote.0 == color);
        let exchange = self.exchange().subset(members.map(|(&rank, _)| rank).collect(), channel);
        Self::new(Arc::clone(self.context()), exchange)
    }

    /// `len` uninitialised elements on every member, at the same place in their heaps. Collective.
    /// Other groups may allocate other sizes meanwhile.
    pub fn alloc<T: Pod>(&self, len: usize) -> Result<SymmetricBuffer<T>> {
        SymmetricBuffer::new(self, len)
    }

    /// Lets the members map each other's `memory`, over CUDA IPC, so that this group's collectives
    /// need not copy it. Collective, with the same size on all members. Multimem methods still stage it.
    pub fn register<'a, T: Pod>(
        &self,
        memory: impl Into<DeviceSlice<'a, T>>,
    ) -> Result<Registration<'a, T>> {
        Registration::new(self, memory.into())
    }

    /// Options for a new communicator over this group.
    pub fn communicator(&self) -> CommunicatorBuilder {
        CommunicatorBuilder::new(self.clone())
    }

    /// Compiles the user's own CUDA C++ for this group, and loads the `SYMHEAP_KERNEL` called
    /// `name`. The source may include `symheap.cuh`. Local to this rank.
    pub fn kernel(&self, source: &str, name: &str) -> Result<Kernel> {
        let fabric =
            if self.0.multicast_base.is_some() { Fabric::Hardware } else { Fabric::Emulated };
        let function =
            self.context().load(&Program::new(name, source, self.size(), fabric), name)?;
        Ok(Kernel::new(Arc::clone(self.context()), function))
    }

    /// Every member's `value`, exchanged between the hosts. Collective, within the runtime's
    /// timeout. `T` must not need a self-describing format.
    pub fn host_all_gather<T: Serialize + DeserializeOwned>(&self, value: T) -> Result<Vec<T>> {
        self.exchange().vote_within(self.context().timeout, "exchange values", Ok(value))
    }

    /// Gives each member its own result if all succeeded, and otherwise the first failure.
    /// Collective, within the set-up timeout. `step` completes "rank 3 failed to ...".
    pub fn vote<T>(&self, step: &str, result: Result<T>) -> Result<T> {
        self.exchange().confirm(step, result)
    }

    pub(crate) fn context(&self) -> &Arc<Context> {
        &self.0.context
    }

    pub(crate) fn exchange(&self) -> &Exchange {
        &self.0.exchange
    }

    pub(crate) fn next_registration(&self) -> u32 {
        self.0.registrations.fetch_add(1, Ordering::Relaxed)
    }

    pub(crate) fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    /// Whether every member of `other` is a member of this group.
    pub(crate) fn covers(&self, other: &Self) -> bool {
        self.is(other)
            || other.members().iter().all(|rank| self.members().binary_search(rank).is_ok())
    }

    /// The words of a device `Window` on the place `offset` bytes into the members' heaps.
    pub(crate) fn window(&self, offset: usize) -> Result<impl Iterator<Item = u64>> {
        let bases = self.0.bases.as_ref().ok_or_else(|| {
            Error::Unsupported(format!(
                "the group's ranks do not all map each other's memory: a collective needs one \
                 domain of at most {MAX_DOMAIN_RANKS} ranks"
            ))
        })?;
        let at = move |base: &u64| base + offset as u64;
        Ok(std::iter::once(self.0.multicast_base.as_ref().map_or(0, at))
            .chain(bases.iter().map(at)))
    }

    pub(crate) fn multicast_base(&self) -> Option<u64> {
        self.0.multicast_base
    }
}
