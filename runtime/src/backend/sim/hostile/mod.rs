//! The simulator's hostile mode: all ranks under one seeded scheduler, on weak memory, with a
//! happens-before checker. docs/memory-model.md says what it models.

mod clocks;
mod memory;
mod races;
mod schedule;
mod world;

use std::{
    any::Any,
    cell::RefCell,
    sync::{Arc, Barrier},
};

use clocks::Knowledge;
use parking_lot::Mutex;
use rand::SeedableRng;
use rand_chacha::ChaCha8Rng;
use schedule::Schedule;
pub(super) use world::Thread;
use world::{ActorState, World};

use super::{
    Machine, Simulator,
    block::Stacks,
    queue::{SimGraph, Work},
};
use crate::{Graph, backend::own};

/// One rank's part in a run.
struct Entrant {
    machine: Arc<Machine>,
    work: Arc<[Work]>,
}

/// Replays the graphs of a simulated job whose ranks are threads of this process.
pub struct Adversary {
    most_resident: usize,
    meeting: Barrier,
    entrants: Mutex<Vec<Option<Entrant>>>,
    /// The stacks, and the last run's outcome.
    referee: Mutex<(Stacks, Result<(), String>)>,
}

impl Adversary {
    /// For a job of `ranks`, each of which has room for `most_resident` blocks at a time.
    pub fn new(ranks: usize, most_resident: usize) -> Self {
        Self {
            most_resident,
            meeting: Barrier::new(ranks),
            entrants: Mutex::new((0..ranks).map(|_| None).collect()),
            referee: Mutex::new((Stacks::default(), Ok(()))),
        }
    }

    /// Runs every rank's graph to its end, under schedule `seed`. All ranks call it, with idle
    /// devices, and all get the first race or deadlock. Their communicators are then unusable.
    ///
    /// # Panics
    /// If the graph is not the simulator's.
    pub fn replay(&self, rank: usize, graph: &Graph, seed: u64) -> Result<(), String> {
        let (device, executable) = graph.parts();
        let simulator = own::<Simulator>(device as &dyn Any, "graph").expect("a simulated device");
        let work = &own::<SimGraph>(executable as &dyn Any, "graph").expect("a simulated graph").0;
        self.entrants.lock()[rank] =
            Some(Entrant { machine: Arc::clone(&simulator.machine), work: Arc::clone(work) });
        if self.meeting.wait().is_leader() {
            let entrants: Vec<Entrant> =
                self.entrants.lock().iter_mut().filter_map(Option::take).collect();
            let (stacks, outcome) = &mut *self.referee.lock();
            *outcome = run(&entrants, seed, self.most_resident, stacks)
                .map_err(|why| format!("seed {seed}: {why}"));
        }
        self.meeting.wait();
        self.referee.lock().1.clone()
    }
}

fn run(
    entrants: &[Entrant],
    seed: u64,
    most_resident: usize,
    stacks: &mut Stacks,
) -> Result<(), String> {
    let threads = |work: &Work| {
        if let Work::Launch(kernel) = work { kernel.shape.blocks * kernel.shape.threads } else { 0 }
    };
    let stride = 1
        + entrants.iter().flat_map(|own| own.work.iter()).map(threads).max().unwrap_or(0) as usize;
    let nothing = Knowledge::nothing(stride * entrants.len());
    let fresh = ActorState {
        identity: Default::default(),
        block: 0,
        time: 1,
        known: nothing.clone(),
        inherited: nothing,
        heard: Vec::new(),
        may_overlap: false,
        has_polled_data: false,
        polled: Default::default(),
    };

    let all: Vec<_> = entrants.iter().flat_map(|own| own.machine.memory.mappings()).collect();
    let owners = |file| all.iter().find(|own| own.1 == file && own.2).map(|own| own.0.start);
    let mut mappings: Vec<_> =
        all.iter().filter_map(|(range, file, _)| Some((range.clone(), owners(*file)?))).collect();
    mappings.sort_by_key(|(range, _)| range.start);
    let world = RefCell::new(World {
        random: ChaCha8Rng::seed_from_u64(seed),
        actors: vec![fresh; stride * entrants.len()],
        memory: Default::default(),
        checker: Default::default(),
        mappings,
        heaps: entrants
            .iter()
            .map(|own| own.machine.with_network(|network| Ok(network.heap_start())))
            .collect(),
        finding: None,
    });
    Schedule::new(&world, entrants, stride, most_resident, stacks).run()
}
