//! Collects every rank's graph from that rank's thread, so that one thread can run them all.

use std::{
    cell::RefCell,
    collections::BTreeSet,
    sync::{Arc, Barrier},
};

use parking_lot::Mutex;

use super::{
    super::{block::Stacks, device::Simulator, queue::SimGraph},
    schedule::{RankGraph, Schedule, actors_per_rank},
    world::World,
};
use crate::backend::{Device, Graph, own};

pub(crate) struct Rendezvous {
    /// The number of the barrier, fence or wait that instrumented kernels leave out.
    pub removed: Option<u32>,
    most_resident: usize,
    barrier: Barrier,
    state: Mutex<State>,
}

struct State {
    graphs: Vec<Option<RankGraph>>,
    stacks: Stacks,
    /// Of the last run.
    outcome: Result<(), String>,
    /// In any run.
    reached: BTreeSet<u32>,
}

impl Rendezvous {
    pub fn new(ranks: usize, most_resident: usize) -> Self {
        let state = State {
            graphs: (0..ranks).map(|_| None).collect(),
            stacks: Stacks::default(),
            outcome: Ok(()),
            reached: BTreeSet::new(),
        };
        Self { removed: None, most_resident, barrier: Barrier::new(ranks), state: state.into() }
    }

    /// Every rank calls it, and gets the first finding.
    pub fn replay(
        &self,
        rank: usize,
        device: &dyn Device,
        graph: &dyn Graph,
        seed: u64,
    ) -> Result<(), String> {
        let machine = &own::<Simulator>(device, "graph").expect("a simulated device").machine;
        let work = &own::<SimGraph>(graph, "graph").expect("a simulated graph").0;
        self.state.lock().graphs[rank] =
            Some(RankGraph { machine: Arc::clone(machine), work: Arc::clone(work) });
        if self.barrier.wait().is_leader() {
            self.run(&mut self.state.lock(), seed);
        }
        self.barrier.wait();
        self.state.lock().outcome.clone()
    }

    pub fn reached(&self) -> BTreeSet<u32> {
        self.state.lock().reached.clone()
    }

    fn run(&self, state: &mut State, seed: u64) {
        let graphs: Vec<RankGraph> = state.graphs.iter_mut().filter_map(Option::take).collect();
        let machines: Vec<_> = graphs.iter().map(|graph| &*graph.machine).collect();
        let actors = actors_per_rank(&graphs) * graphs.len();
        let world = RefCell::new(World::new(&machines, actors, seed, self.removed));
        let outcome = Schedule::new(&world, &graphs, self.most_resident, &mut state.stacks).run();
        state.outcome = outcome.map_err(|why| format!("seed {seed}: {why}"));
        state.reached.extend(world.into_inner().reached);
    }
}
