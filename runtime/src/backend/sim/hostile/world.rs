//! What kernels' accesses do in a hostile run: they pass the checker, then reach weak memory.

use std::{
    cell::RefCell,
    hash::{DefaultHasher, Hash, Hasher},
    ops::Range,
};

use rand::Rng;
use rand_chacha::ChaCha8Rng;

use super::{
    super::{
        abi::{Access, Fence, Line, Operation, Order, Proxy, Reach},
        network,
    },
    clocks::{Actor, Knowledge},
    memory::{Message, Put, WeakMemory, bytes_at},
    races::{Checker, Event, Identity, VECTOR_BYTES},
};

#[derive(Clone)]
pub(super) struct ActorState {
    pub identity: Identity,
    /// Its block's number in the whole job.
    pub block: usize,
    pub time: u32,
    pub known: Knowledge,
    /// At its kernel's start. The boundary between kernels is a fence, so any atomic store releases this.
    pub inherited: Knowledge,
    /// What its relaxed loads have seen, which the kernel's end acquires.
    pub heard: Vec<Knowledge>,
    pub may_overlap: bool,
    pub has_polled_data: bool,
    /// The vectors that it has polled since it last spun, and a hash of what it saw.
    pub polled: (Vec<u64>, DefaultHasher),
}

pub(super) struct World {
    pub random: ChaCha8Rng,
    pub actors: Vec<ActorState>,
    pub memory: WeakMemory,
    pub checker: Checker,
    /// Every rank's mappings, ascending, each with the start of its owner's.
    pub mappings: Vec<(Range<u64>, u64)>,
    pub heaps: Vec<u64>,
    pub finding: Option<String>,
}

pub(super) enum Source {
    Memory(u64),
    Byte(u8),
}

/// One CUDA thread's way to the adversary.
#[derive(Clone, Copy)]
pub(in super::super) struct Thread {
    pub(super) world: *const RefCell<World>,
    pub(super) actor: Actor,
}

impl Thread {
    fn in_world<T: Default>(
        &self,
        action: impl FnOnce(&mut World, Actor) -> Result<T, String>,
    ) -> T {
        // SAFETY: the world outlives the run's fibers.
        let world = &mut *unsafe { &*self.world }.borrow_mut();
        action(world, self.actor)
            .map_err(|why| world.finding.get_or_insert(why))
            .unwrap_or_default()
    }

    /// Never before a poll, so that a thread that goes to sleep has seen the latest.
    pub fn is_preempted(&self, operation: &Operation) -> bool {
        self.in_world(|world, _| {
            Ok(operation.access != Access::Poll && world.random.random_ratio(1, 8))
        })
    }

    /// # Safety
    /// The operation's `data` must have its `bytes`.
    pub unsafe fn access(&self, operation: &Operation) {
        // SAFETY: the caller's promise.
        let data = unsafe { std::slice::from_raw_parts_mut(operation.data, operation.bytes) };
        self.in_world(|world, actor| world.access(actor, operation, data));
    }

    pub fn put(&self, put: &network::Put, line: Line) {
        self.in_world(|world, actor| world.put(actor, put, line));
    }

    pub fn fence(&self, fence: Fence) {
        self.in_world(|world, actor| {
            match fence {
                Fence::Alias => world.fence(actor, Proxy::Multicast),
                Fence::Bulk => world.fence(actor, Proxy::Bulk),
                Fence::PreviousKernel => world.actors[actor].may_overlap = false,
                Fence::Puts => world.memory.complete_puts_of(world.actors[actor].identity.rank),
            }
            Ok(())
        });
    }
}

impl World {
    /// All that `actor` knows, its own accesses so far included.
    pub fn release(&mut self, actor: Actor) -> Knowledge {
        let own = &mut self.actors[actor];
        own.known.learn(actor, own.time);
        own.time += 1;
        own.known.clone()
    }

    fn fence(&mut self, actor: Actor, proxy: Proxy) {
        self.release(actor);
        self.actors[actor].known.fence(proxy);
    }

    /// Checks a plain access of any length, and gives its owner's address.
    pub fn touch(
        &mut self,
        actor: Actor,
        range: Range<u64>,
        is_write: bool,
        line: Option<Line>,
    ) -> Result<Range<u64>, String> {
        let ActorState { identity: by, time, .. } = self.actors[actor];
        self.check(
            range,
            Event { by, time, line, is_write, reach: None, proxy: Proxy::Generic, nic_of: None },
        )
    }

    fn check(&mut self, range: Range<u64>, event: Event) -> Result<Range<u64>, String> {
        let at = self.mappings.partition_point(|(mapping, _)| mapping.end < range.end);
        let found = self.mappings.get(at).filter(|(mapping, _)| mapping.start <= range.start);
        let (mapping, owners) = found.ok_or_else(|| format!("out of bounds: {event}"))?;
        let range = range.start - mapping.start + owners..range.end - mapping.start + owners;

        let own = &self.actors[event.by.actor];
        if own.may_overlap {
            return Err(format!("race: {event} comes before the wait for the previous kernel"));
        }
        let overlaps = |other: &Range<u64>| other.start.max(range.start) < other.end.min(range.end);
        if self
            .memory
            .puts
            .iter()
            .any(|put| overlaps(&put.to) || (event.is_write && overlaps(&put.from)))
        {
            return Err(format!("race: {event} meets a put that is still in flight"));
        }
        let mut start = range.start;
        while start < range.end {
            let end = range.end.min((start / VECTOR_BYTES + 1) * VECTOR_BYTES);
            self.checker.check(
                start,
                (end - start) as usize,
                event,
                &own.known,
                own.has_polled_data,
            )?;
            start = end;
        }
        Ok(range)
    }

    fn access(
        &mut self,
        actor: Actor,
        operation: &Operation,
        data: &mut [u8],
    ) -> Result<(), String> {
        let Operation { line, access, order, reach, proxy, address, bytes, .. } = *operation;
        let ActorState { identity: by, block, time, .. } = self.actors[actor];
        let is_write = matches!(access, Access::Store | Access::Post | Access::Signal);
        let atomic =
            matches!(access, Access::Poll | Access::Post | Access::Signal).then_some(reach);
        let event =
            Event { by, time, line: Some(line), is_write, reach: atomic, proxy, nic_of: None };
        let address = self.check(address..address + bytes as u64, event)?.start;
        match access {
            Access::Probe => {}
            Access::Load => self.memory.load(block, address, data),
            Access::Store => self.memory.store(block, address, data, None),
            Access::Poll => self.poll(actor, address, data, operation),
            Access::Post | Access::Signal => {
                let message = self.message(actor, order, reach);
                let unit = if access == Access::Post { size_of::<u32>() } else { bytes };
                for (part, at) in data.chunks(unit).zip((address..).step_by(unit)) {
                    self.memory.store(block, at, part, Some(message.clone()));
                }
            }
        }
        Ok(())
    }

    fn message(&mut self, actor: Actor, order: Order, reach: Reach) -> Message {
        let ActorState { identity: Identity { rank, .. }, block, .. } = self.actors[actor];
        let inherited = self.actors[actor].inherited.clone();
        let near = if order == Order::Release { self.release(actor) } else { inherited.clone() };
        if (order, reach) == (Order::Release, Reach::System) {
            self.memory.show_all(block);
        }
        Message { rank, far: if reach == Reach::System { near.clone() } else { inherited }, near }
    }

    fn poll(&mut self, actor: Actor, address: u64, data: &mut [u8], operation: &Operation) {
        let own = &mut self.actors[actor];
        self.memory.load(own.block, address, data);
        own.polled.0.push(address / VECTOR_BYTES);
        data.hash(&mut own.polled.1);
        own.has_polled_data |=
            operation.reach == Reach::System && data.len() == VECTOR_BYTES as usize;
        let Some(message) = self.memory.message_at(address) else { return };
        let is_near = message.rank == own.identity.rank;
        let told = if is_near { &message.near } else { &message.far };
        if operation.order == Order::Acquire && (is_near || operation.reach == Reach::System) {
            own.known.join(told);
        } else if !own.heard.iter().any(|heard| heard.is(told)) {
            own.heard.push(told.clone());
        }
    }

    fn put(&mut self, actor: Actor, put: &network::Put, line: Line) -> Result<(), String> {
        let own_heap = self.heaps[self.actors[actor].identity.rank];
        let [to, flag] =
            [put.to, put.flag].map(|address| address - own_heap + self.heaps[put.pe as usize]);
        let from = self.touch(actor, put.from..put.from + put.bytes, false, Some(line))?;
        let ActorState { identity: by, time, .. } = self.actors[actor];
        let (line, nic_of) = (Some(line), Some(put.pe as usize));
        let write =
            Event { by, time, line, is_write: true, reach: None, proxy: Proxy::Generic, nic_of };
        let to = self.check(to..to + put.bytes, write)?;
        let message = self.message(actor, Order::Release, Reach::System);
        self.memory.puts.push(Put { from, to, flag, value: put.value, message });
        Ok(())
    }

    /// A stream's own copy or fill.
    pub fn copy(
        &mut self,
        actor: Actor,
        to: u64,
        from: Source,
        bytes: usize,
    ) -> Result<(), String> {
        let mut touch =
            |start: u64, is_write| self.touch(actor, start..start + bytes as u64, is_write, None);
        // SAFETY: `touch` has found each range among the ranks' mappings.
        unsafe {
            let data = match from {
                Source::Memory(from) => bytes_at(touch(from, false)?.start, bytes).to_vec(),
                Source::Byte(byte) => vec![byte; bytes],
            };
            bytes_at(touch(to, true)?.start, bytes).copy_from_slice(&data);
        }
        Ok(())
    }

    /// What `actor` has polled since this was last asked, and a hash of the values.
    pub fn take_polls(&mut self, actor: Actor) -> (Vec<u64>, u64) {
        let (vectors, seen) = std::mem::take(&mut self.actors[actor].polled);
        (vectors, seen.finish())
    }
}
