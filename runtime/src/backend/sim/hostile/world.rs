//! What kernels' accesses do in a hostile run: they pass the checker, then reach weak memory.

use std::{
    borrow::Cow,
    cell::RefCell,
    collections::{BTreeSet, HashMap},
    hash::{DefaultHasher, Hash, Hasher},
    ops::Range,
};

use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::{
    super::{
        abi::{Access, Fence, Line, Operation, Order, Proxy, Put, Reach, StageUse},
        lane::MemoryModel,
        machine::Machine,
        memory::Mapping,
    },
    clocks::{Actor, VectorClock},
    memory::{Message, PUT_WORD_BYTES, PendingPut, WeakMemory, bytes_at},
    races::{Checker, Event, Identity, PutWrite, VECTOR_BYTES},
    stages::Stages,
};

#[derive(Clone)]
pub(super) struct ActorState {
    pub identity: Identity,
    /// Its block's number in the whole job.
    pub block: usize,
    pub time: u32,
    pub known: VectorClock,
    /// At its kernel's start. The boundary between kernels is a fence, so any atomic store releases this.
    pub inherited: VectorClock,
    /// What its relaxed loads have seen, which the kernel's end acquires.
    pub unacquired: Vec<VectorClock>,
    /// What it has acquired from NICs, which holds only once the transport has flushed their writes.
    pub unflushed: Vec<VectorClock>,
    pub may_overlap: bool,
    pub has_polled_data: bool,
    /// The vectors that it has polled since it last spun, and a hash of what it saw.
    pub polled: (Vec<u64>, DefaultHasher),
}

pub(super) struct World {
    pub random: ChaCha8Rng,
    pub actors: Vec<ActorState>,
    pub memory: WeakMemory,
    checker: Checker,
    /// By block.
    pub stages: HashMap<usize, Stages>,
    /// Every rank's mappings, ascending, each with the start of its owner's.
    mappings: Vec<(Range<u64>, u64)>,
    /// The start of each rank's heap.
    heaps: Vec<u64>,
    /// By each rank, so far.
    puts_issued: Vec<u32>,
    /// The first one.
    pub finding: Option<String>,
    /// The barrier, fence or wait that instrumented kernels leave out, and those that they came to.
    removed: Option<u32>,
    pub reached: BTreeSet<u32>,
}

pub(super) enum Source {
    Memory(u64),
    Byte(u8),
}

impl MemoryModel for RefCell<World> {
    /// Never before a poll, so that a thread that goes to sleep has seen the latest.
    fn preempts(&self, operation: &Operation) -> bool {
        operation.access != Access::Poll && self.borrow_mut().random.random_ratio(1, 8)
    }

    fn access(&self, actor: Actor, operation: &Operation, data: &mut [u8]) {
        self.borrow_mut().attempt(|world| world.access(actor, operation, data));
    }

    fn put(&self, actor: Actor, put: &Put, line: Line) {
        self.borrow_mut().attempt(|world| world.put(actor, put, line));
    }

    fn fence(&self, actor: Actor, fence: Fence) {
        self.borrow_mut().fence(actor, fence);
    }

    fn use_stage(&self, actor: Actor, stage: u64, how: StageUse, line: Line) {
        self.borrow_mut().attempt(|world| world.use_stage(actor, stage, how, line));
    }

    fn fail(&self, actor: Actor, why: &str, line: Line) {
        self.borrow_mut().attempt(|world| {
            Err(format!("fault: {why} at {line} ({})", world.actors[actor].identity))
        });
    }

    fn is_removed(&self, site: u32) -> bool {
        let mut world = self.borrow_mut();
        world.reached.insert(site);
        world.removed == Some(site)
    }
}

impl World {
    /// For one machine a rank, and this many streams and threads in all.
    pub fn new(machines: &[&Machine], actors: usize, seed: u64, removed: Option<u32>) -> Self {
        let nothing = VectorClock::nothing(actors + machines.len());
        let fresh = ActorState {
            identity: Identity::default(),
            block: 0,
            time: 1,
            known: nothing.clone(),
            inherited: nothing,
            unacquired: Vec::new(),
            unflushed: Vec::new(),
            may_overlap: false,
            has_polled_data: false,
            polled: Default::default(),
        };
        let all: Vec<_> = machines.iter().flat_map(|machine| machine.memory.mappings()).collect();
        let owners_start = |file| {
            all.iter().find(|own| own.file == file && own.is_owners).map(|own| own.range.start)
        };
        let with_owner = |own: &Mapping| Some((own.range.clone(), owners_start(own.file)?));
        let mut mappings: Vec<_> = all.iter().filter_map(with_owner).collect();
        mappings.sort_by_key(|(range, _)| range.start);
        let heap_of = |machine: &&Machine| machine.with_network(|network| Ok(network.heap_start()));
        Self {
            random: ChaCha8Rng::seed_from_u64(seed),
            actors: vec![fresh; actors],
            memory: WeakMemory::default(),
            checker: Checker::default(),
            stages: HashMap::new(),
            mappings,
            heaps: machines.iter().map(heap_of).collect(),
            puts_issued: vec![0; machines.len()],
            finding: None,
            removed,
            reached: BTreeSet::new(),
        }
    }

    fn attempt(&mut self, action: impl FnOnce(&mut Self) -> Result<(), String>) {
        if let Err(finding) = action(self) {
            self.finding.get_or_insert(finding);
        }
    }

    /// All that `actor` knows, its own accesses so far included.
    pub fn release(&mut self, actor: Actor) -> VectorClock {
        let own = &mut self.actors[actor];
        own.known.learn(actor, own.time);
        own.time += 1;
        own.known.clone()
    }

    fn fence(&mut self, actor: Actor, fence: Fence) {
        let rank = self.actors[actor].identity.rank;
        let (nic, own) = (self.nic_of(rank), &mut self.actors[actor]);
        if let (Fence::Bulk | Fence::BulkShared, Some(stages)) =
            (fence, self.stages.get_mut(&own.block))
        {
            stages.fence(actor, own.time);
        }
        match fence {
            Fence::Alias => self.fence_proxy(actor, Proxy::Multicast),
            Fence::Bulk => self.fence_proxy(actor, Proxy::Bulk),
            Fence::BulkShared => {}
            Fence::PreviousKernel => own.may_overlap = false,
            Fence::Puts => {
                own.known.learn(nic, self.puts_issued[rank]);
                self.memory.complete_puts_of(rank);
            }
            Fence::Arrivals => own.unflushed.drain(..).for_each(|clock| own.known.join(&clock)),
        }
    }

    /// NICs are numbered after all other actors.
    fn nic_of(&self, rank: usize) -> Actor {
        self.actors.len() + rank
    }

    fn fence_proxy(&mut self, actor: Actor, proxy: Proxy) {
        self.release(actor);
        self.actors[actor].known.fence(proxy);
    }

    fn use_stage(
        &mut self,
        actor: Actor,
        stage: u64,
        how: StageUse,
        line: Line,
    ) -> Result<(), String> {
        let event = self.plain_event(actor, how == StageUse::Refill, Some(line));
        let own = &self.actors[actor];
        let stages = self.stages.entry(own.block).or_default();
        match how {
            StageUse::Read => stages.read(stage, event),
            StageUse::Refill => stages.refill(stage, event, &own.known)?,
        }
        Ok(())
    }

    fn plain_event(&self, actor: Actor, is_write: bool, line: Option<Line>) -> Event {
        let ActorState { identity: by, time, .. } = self.actors[actor];
        Event { by, time, line, is_write, reach: None, proxy: Proxy::Generic, put: None }
    }

    /// Checks a plain access of any length, and gives its owner's address.
    fn touch(
        &mut self,
        actor: Actor,
        range: Range<u64>,
        is_write: bool,
        line: Option<Line>,
    ) -> Result<Range<u64>, String> {
        self.check(range, self.plain_event(actor, is_write, line))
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
        let is_poll = !event.is_write && event.reach.is_some();
        let meets = |put: &PendingPut| {
            (overlaps(&put.to) && !(is_poll && put.signal.is_none()))
                || (event.is_write && overlaps(&put.from))
        };
        if self.memory.puts.iter().any(meets) {
            return Err(format!("race: {event} meets a put that is still in flight"));
        }
        // A flush is for this GPU's own accesses. A put that answers a signal needs none.
        let mut known = Cow::Borrowed(&own.known);
        if event.put.is_some() {
            own.unflushed.iter().for_each(|clock| known.to_mut().join(clock));
        }
        let mut start = range.start;
        while start < range.end {
            let end = range.end.min((start / VECTOR_BYTES + 1) * VECTOR_BYTES);
            self.checker.check(
                start,
                (end - start) as usize,
                event,
                &known,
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
        let is_write = !matches!(access, Access::Load | Access::Poll | Access::Probe);
        let atomic =
            (!matches!(access, Access::Load | Access::Store | Access::Probe)).then_some(reach);
        let event = Event { by, time, line: Some(line), is_write, reach: atomic, proxy, put: None };
        let address = self.check(address..address + bytes as u64, event)?.start;
        match access {
            Access::Probe => {}
            Access::Load => self.memory.load(block, address, data),
            Access::Store => self.memory.store(block, address, data, None),
            Access::Poll => self.poll(actor, address, data, operation),
            Access::Count => self.count(actor, address, data),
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

    /// An increment that acquires and releases within the GPU. `data` brings the count after which it
    /// wraps, and takes the count before.
    fn count(&mut self, actor: Actor, address: u64, data: &mut [u8]) {
        let (block, last) = (self.actors[actor].block, bytemuck::pod_read_unaligned::<u32>(data));
        self.memory.flush_block(block);
        self.memory.load(block, address, data);
        if let Some(earlier) = self.memory.message_at(address) {
            self.actors[actor].known.join(&earlier.near);
        }
        let before = bytemuck::pod_read_unaligned::<u32>(data);
        let after = if before < last { before + 1 } else { 0 };
        let message = self.message(actor, Order::Release, Reach::Gpu);
        self.memory.store_now(address, &after.to_ne_bytes(), message);
    }

    fn message(&mut self, actor: Actor, order: Order, reach: Reach) -> Message {
        let ActorState { identity: Identity { rank, .. }, block, .. } = self.actors[actor];
        // A put that is complete needs no release: any store that follows the quiet comes after it.
        let (nic, own) = (self.nic_of(rank), &mut self.actors[actor]);
        if own.inherited.time_of(nic) < own.known.time_of(nic) {
            own.inherited.learn(nic, own.known.time_of(nic));
        }
        let inherited = own.inherited.clone();
        let near = if order == Order::Release { self.release(actor) } else { inherited.clone() };
        if (order, reach) == (Order::Release, Reach::System) {
            self.memory.flush_block(block);
        }
        let far = if reach == Reach::System { near.clone() } else { inherited };
        Message { rank, near, far, by_nic: false }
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
        let acquires =
            operation.order == Order::Acquire && (is_near || operation.reach == Reach::System);
        let deferred = match (acquires, message.by_nic) {
            (true, false) => return own.known.join(told),
            (true, true) => &mut own.unflushed,
            (false, _) => &mut own.unacquired,
        };
        if !deferred.iter().any(|clock| clock.is(told)) {
            deferred.push(told.clone());
        }
    }

    fn put(&mut self, actor: Actor, put: &Put, line: Line) -> Result<(), String> {
        let rank = self.actors[actor].identity.rank;
        let [own_heap, its_heap] = [rank, put.pe as usize].map(|rank| self.heaps[rank]);
        let signal = (put.flag != 0).then(|| (put.flag - own_heap + its_heap, put.value));
        let from = self.touch(actor, put.from..put.from + put.bytes, false, Some(line))?;
        self.puts_issued[rank] += 1;
        let (nic, number, is_packet) =
            (self.nic_of(rank), self.puts_issued[rank], signal.is_none());
        let write = Event {
            put: Some(PutWrite { receiver: put.pe as usize, nic, number, is_packet }),
            reach: is_packet.then_some(Reach::System),
            ..self.plain_event(actor, true, Some(line))
        };
        let to = put.to - own_heap + its_heap;
        let to = self.check(to..to + put.bytes, write)?;
        let mut known = self.release(actor);
        self.memory.flush_block(self.actors[actor].block);
        // A word of a packet tells of what came before the put, but not of the other words.
        let mut cuts = vec![0, put.bytes];
        if is_packet {
            let words = put.bytes / PUT_WORD_BYTES as u64;
            cuts.extend(
                [0; 3].map(|_| self.random.random_range(0..=words) * PUT_WORD_BYTES as u64),
            );
            cuts.sort_unstable();
            cuts.dedup();
        } else {
            known.learn(nic, number);
        }
        let message = Message { rank, near: known.clone(), far: known, by_nic: !is_packet };
        self.memory.puts.extend(cuts.windows(2).map(|cut| {
            let [from, to] = [&from, &to].map(|all| all.start + cut[0]..all.start + cut[1]);
            PendingPut { from, to, signal, message: message.clone() }
        }));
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
