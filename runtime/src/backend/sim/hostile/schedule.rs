//! Runs all ranks' graphs on one thread, in an order that the seed alone decides.

use std::{cell::RefCell, collections::HashMap, sync::Arc};

use rand::{
    Rng,
    seq::{IndexedRandom, SliceRandom},
};

use super::{
    super::{
        abi::Proxy,
        block::{Block, Kernel, Stacks, State},
        lane::{ActorHandle, Suspend},
        machine::Machine,
        queue::Work,
    },
    clocks::{Actor, VectorClock},
    races::Identity,
    world::{Source, World},
};

/// No test's schedule is this long unless it never ends.
const MOST_TURNS: u64 = 20_000_000;

/// One rank's part in a run.
pub(super) struct RankGraph {
    pub machine: Arc<Machine>,
    pub work: Arc<[Work]>,
}

/// A rank's first actor is its stream. The others are enough for the threads of any kernel.
pub(super) fn actors_per_rank(graphs: &[RankGraph]) -> usize {
    let threads = |work: &Work| match work {
        Work::Launch(kernel) => kernel.shape.blocks * kernel.shape.threads,
        _ => 0,
    };
    1 + graphs.iter().flat_map(|graph| graph.work.iter()).map(threads).max().unwrap_or(0) as usize
}

struct Resident {
    block: Block,
    first_actor: Actor,
    /// For each thread, the hash of its last poll, and whether it sleeps until that memory changes.
    polls: Vec<(Option<u64>, bool)>,
}

struct RankRun<'a> {
    graph: &'a RankGraph,
    stream: Actor,
    /// How often it is picked, against the others.
    speed: u32,
    next_step: usize,
    /// The running kernel, and its blocks that have not started.
    kernel: Option<(&'a Kernel, Vec<u32>)>,
    resident: Vec<Resident>,
}

pub(super) struct Schedule<'a> {
    world: &'a RefCell<World>,
    stacks: &'a mut Stacks,
    ranks: Vec<RankRun<'a>>,
    most_resident: usize,
    /// Sleeping threads, by the vector that they poll.
    sleepers: HashMap<u64, Vec<Actor>>,
}

impl<'a> Schedule<'a> {
    pub fn new(
        world: &'a RefCell<World>,
        graphs: &'a [RankGraph],
        most_resident: usize,
        stacks: &'a mut Stacks,
    ) -> Self {
        let stride = actors_per_rank(graphs);
        let run = |(rank, graph)| RankRun {
            graph,
            stream: rank * stride,
            speed: 1 << world.borrow_mut().random.random_range(0..8),
            next_step: 0,
            kernel: None,
            resident: Vec::new(),
        };
        Self {
            world,
            stacks,
            ranks: graphs.iter().enumerate().map(run).collect(),
            most_resident,
            sleepers: HashMap::new(),
        }
    }

    pub fn run(mut self) -> Result<(), String> {
        let outcome = self.run_to_end();
        self.ranks
            .into_iter()
            .flat_map(|rank| rank.resident)
            .for_each(|own| own.block.retire(self.stacks));
        outcome
    }

    fn run_to_end(&mut self) -> Result<(), String> {
        let eagerness = 1 << self.world.borrow_mut().random.random_range(0..8);
        for _ in 0..MOST_TURNS {
            let ready: Vec<usize> = (0..self.ranks.len())
                .filter(|&rank| self.ranks[rank].can_move(self.most_resident))
                .collect();
            let mut world = self.world.borrow_mut();
            let World { random, memory, finding, .. } = &mut *world;
            finding.take().map_or(Ok(()), Err)?;
            if ready.is_empty() && memory.in_flight() == 0 {
                return self.ranks.iter().try_for_each(|rank| rank.check_is_done(&world));
            }
            let mover = ready.choose_weighted(random, |&rank| self.ranks[rank].speed).ok().copied();
            let mover =
                mover.filter(|_| memory.in_flight() == 0 || !random.random_ratio(eagerness, 256));
            for _ in 0..mover
                .map_or_else(|| random.random_range(1..=memory.in_flight().div_ceil(4)), |_| 0)
            {
                memory.deliver(random.random_range(0..memory.in_flight()));
            }
            drop(world);
            mover.map_or(Ok(()), |rank| self.take_turn(rank))?;
            self.wake_sleepers();
        }
        Err("deadlock: the kernels run on without end".into())
    }

    fn take_turn(&mut self, rank: usize) -> Result<(), String> {
        let own = &self.ranks[rank];
        let Some((_, waiting)) = &own.kernel else { return self.start_step(rank) };
        let awake: Vec<usize> = (0..own.resident.len())
            .filter(|&at| own.resident[at].awake().next().is_some())
            .collect();
        let may_admit = !waiting.is_empty() && own.resident.len() < self.most_resident;
        let choice =
            self.world.borrow_mut().random.random_range(0..awake.len() + usize::from(may_admit));
        match awake.get(choice) {
            Some(&at) => self.run_threads(rank, at),
            None => return self.admit_block(rank),
        }
        Ok(())
    }

    fn start_step(&mut self, rank: usize) -> Result<(), String> {
        let (own, world) = (&mut self.ranks[rank], &mut *self.world.borrow_mut());
        world.actors[own.stream].identity =
            Identity { actor: own.stream, rank, step: own.next_step, block_and_thread: None };
        own.next_step += 1;
        match own.graph.work[own.next_step - 1] {
            Work::Copy { to, from, bytes } => {
                world.copy(own.stream, to, Source::Memory(from), bytes)
            }
            Work::Fill { to, byte, bytes } => world.copy(own.stream, to, Source::Byte(byte), bytes),
            Work::Launch(ref kernel) => {
                // The boundary between kernels is a fence of every kind.
                world.release(own.stream);
                let stream = &mut world.actors[own.stream];
                [Proxy::Multicast, Proxy::Bulk]
                    .into_iter()
                    .for_each(|proxy| stream.known.fence(proxy));
                stream.inherited = stream.known.clone();
                let mut blocks: Vec<u32> = (0..kernel.shape.blocks).collect();
                blocks.shuffle(&mut world.random);
                own.kernel = Some((kernel, blocks));
                Ok(())
            }
            _ => Err("a graph holds only kernels, copies and fills".into()),
        }
    }

    fn admit_block(&mut self, rank: usize) -> Result<(), String> {
        let (own, world) = (&mut self.ranks[rank], &mut *self.world.borrow_mut());
        let Some((kernel, number)) =
            own.kernel.as_mut().and_then(|(kernel, waiting)| Some((*kernel, waiting.pop()?)))
        else {
            return Ok(());
        };
        let first_actor = own.stream + 1 + (number * kernel.shape.threads) as usize;
        let (inherited, step) = (world.actors[own.stream].inherited.clone(), own.next_step - 1);
        for (thread, actor) in (0..kernel.shape.threads).zip(first_actor..) {
            let state = &mut world.actors[actor];
            state.identity =
                Identity { actor, rank, step, block_and_thread: Some((number, thread)) };
            (state.known, state.inherited) = (inherited.clone(), inherited.clone());
            (state.block, state.may_overlap, state.has_polled_data) =
                (first_actor, kernel.shape.pdl, false);
        }
        let thread = |thread: u32| {
            Some(ActorHandle { model: self.world, number: first_actor + thread as usize })
        };
        // SAFETY: the graph keeps its memory alive, and `run` retires every block.
        let block =
            unsafe { Block::start(kernel, number, &own.graph.machine, self.stacks, thread) };
        let polls = vec![(None, false); kernel.shape.threads as usize];
        own.resident.push(Resident {
            block: block.map_err(|error| error.to_string())?,
            first_actor,
            polls,
        });
        Ok(())
    }

    /// Gives some of a block's threads a turn each.
    fn run_threads(&mut self, rank: usize, at: usize) {
        let resident = &mut self.ranks[rank].resident[at];
        let mut threads: Vec<usize> = resident.awake().collect();
        let count =
            self.world.borrow_mut().random.random_range(1..=2 * threads.len()).min(threads.len());
        threads.shuffle(&mut self.world.borrow_mut().random);
        for &thread in &threads[..count] {
            let (fiber, actor) =
                (&mut resident.block.fibers[thread], resident.first_actor + thread);
            fiber.step();
            let (vectors, seen) = self.world.borrow_mut().take_polls(actor);
            let seen = Some(seen)
                .filter(|_| matches!(fiber.state, State::Suspended(Suspend::Spin { spins: 2.. })));
            // Only a poll that gave the same twice has nothing left to act on.
            let sleeps = seen.is_some() && seen == resident.polls[thread].0 && !vectors.is_empty();
            resident.polls[thread] = (seen, sleeps);
            vectors
                .into_iter()
                .filter(|_| sleeps)
                .for_each(|vector| self.sleepers.entry(vector).or_default().push(actor));
        }
        if !resident.block.complete_barriers() {
            return;
        }
        let (world, actors) = (
            &mut *self.world.borrow_mut(),
            resident.first_actor..resident.first_actor + resident.polls.len(),
        );
        let mut all = world.actors[actors.start].known.clone();
        for (actor, next) in actors.clone().zip(actors.clone().skip(1)) {
            if !world.actors[next].known.is(&world.actors[actor].known) {
                all.join(&world.actors[next].known);
            }
        }
        for actor in actors.clone() {
            all.learn(actor, world.actors[actor].time);
            world.actors[actor].time += 1;
        }
        actors.clone().for_each(|actor| world.actors[actor].known = all.clone());
        // The first thread's request to the transport now comes after the signals that all have seen.
        for actor in actors.clone().skip(1) {
            let seen = std::mem::take(&mut world.actors[actor].unflushed);
            world.actors[actors.start].unflushed.extend(seen);
        }
        if resident.block.fibers.iter().all(|fiber| fiber.state == State::Finished) {
            self.ranks[rank].end_block(at, all, world).retire(self.stacks);
        }
    }

    fn wake_sleepers(&mut self) {
        let changed = std::mem::take(&mut self.world.borrow_mut().memory.changed);
        for actor in
            changed.into_iter().filter_map(|vector| self.sleepers.remove(&vector)).flatten()
        {
            let residents = self.ranks.iter_mut().flat_map(|rank| &mut rank.resident);
            let mut polls =
                residents.filter_map(|own| own.polls.get_mut(actor.checked_sub(own.first_actor)?));
            polls.next().into_iter().for_each(|poll| *poll = (None, false));
        }
    }
}

impl RankRun<'_> {
    fn can_move(&self, most_resident: usize) -> bool {
        self.kernel.as_ref().map_or(self.next_step < self.graph.work.len(), |(_, waiting)| {
            (!waiting.is_empty() && self.resident.len() < most_resident)
                || self.resident.iter().any(|own| own.awake().next().is_some())
        })
    }

    /// Hands the stream `all` that the block knew, and all that it saw without acquiring it.
    fn end_block(&mut self, at: usize, mut all: VectorClock, world: &mut World) -> Block {
        let Resident { block, first_actor, polls } = self.resident.swap_remove(at);
        let mut joined: Vec<VectorClock> = Vec::new();
        for unacquired in world.actors[first_actor..][..polls.len()]
            .iter_mut()
            .flat_map(|own| own.unacquired.drain(..).chain(own.unflushed.drain(..)))
        {
            if !joined.iter().any(|own| own.is(&unacquired)) {
                all.join(&unacquired);
                joined.push(unacquired);
            }
        }
        world.memory.flush_block(first_actor);
        world.stages.remove(&first_actor);
        let stream = &mut world.actors[self.stream];
        stream.known.join(&all);
        stream.known.fence(Proxy::Multicast);
        self.kernel.take_if(|(_, waiting)| waiting.is_empty() && self.resident.is_empty());
        block
    }

    fn check_is_done(&self, world: &World) -> Result<(), String> {
        let Some(stuck) = self.resident.first() else { return Ok(()) };
        Err(match stuck.polls.iter().position(|&(_, sleeps)| sleeps) {
            Some(thread) => format!(
                "deadlock: {} waits for what nobody will store",
                world.actors[stuck.first_actor + thread].identity
            ),
            None => format!(
                "deadlock: the threads of {} wait at different barriers",
                world.actors[stuck.first_actor].identity
            ),
        })
    }
}

impl Resident {
    fn awake(&self) -> impl Iterator<Item = usize> {
        (0..self.polls.len()).filter(|&thread| match self.block.fibers[thread].state {
            State::Ready(_) | State::Suspended(Suspend::Preempted) => true,
            State::Suspended(Suspend::Spin { .. }) => !self.polls[thread].1,
            State::Suspended(_) | State::Finished => false,
        })
    }
}
