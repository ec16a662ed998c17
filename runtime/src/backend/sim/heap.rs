//! The simulator's symmetric heap: shared memory, at a different address in every rank.

use std::{io, sync::Arc};

use super::{machine::Machine, model::SimulatedDevice, network::Network};
use crate::{
    backend::{Export, Heap, HeapRequest, Setup},
    bootstrap::Exchange,
    plan::domains,
    types::{Error, Result},
};

pub(super) struct SimHeap {
    machine: Arc<Machine>,
    bases: Vec<Option<u64>>,
    pes: Vec<usize>,
    has_switch: bool,
    setup: Setup,
}

impl SimHeap {
    pub fn open(
        machine: Arc<Machine>,
        world: &Exchange,
        request: &HeapRequest,
        model: SimulatedDevice,
    ) -> Result<Self> {
        let own_host = &request.hosts[world.index()];
        let neighbours = request.neighbours(world.index()).count();
        let own = machine.memory.create(request.bytes, neighbours);
        let own = world.confirm(
            "reserve the symmetric heap",
            own.map_err(Error::system("create shared memory")),
        )?;
        let exports = world
            .vote("share the symmetric heap", Ok(machine.memory.export(own, request.bytes)))?;

        let map = |(rank, export): (usize, Option<Export>)| match export {
            _ if rank == world.index() => Ok(Some(own)),
            Some(export) if request.hosts[rank] == *own_host => {
                machine.memory.import(&export).map(Some)
            }
            _ => Ok(None),
        };
        let bases: io::Result<Vec<_>> = exports.into_iter().enumerate().map(map).collect();
        let bases = bases.map_err(Error::system("map a peer's shared memory"));
        let bases = world.confirm("map the symmetric heap", bases)?;
        // Host by host, as on a GPU, so that a rank that is taken for a PE shows here too.
        let pes = domains::number_in_order(domains::first_alike(request.hosts));
        // SAFETY: `close` removes the network before it unmaps the heap.
        let network = unsafe {
            Network::new(
                world.bootstrap(),
                &pes,
                own..own + request.bytes as u64,
                model.network_seed,
            )
        };
        *machine.network.lock() = Some(network);
        let setup = Setup {
            network: crate::types::Network::Simulated,
            nic: None,
            has_gdrcopy: false,
            variables: Vec::new(),
            warnings: Vec::new(),
            why_queue_pairs_ignored: request.queue_pairs.map(|_| "the simulator has none".into()),
        };
        Ok(Self { machine, bases, pes, has_switch: model.switch, setup })
    }
}

impl Heap for SimHeap {
    fn base_of(&self, rank: usize) -> Option<u64> {
        self.bases[rank]
    }

    fn pe_of(&self, rank: usize) -> usize {
        self.pes[rank]
    }

    fn setup(&self) -> &Setup {
        &self.setup
    }

    fn has_multicast(&self) -> bool {
        self.has_switch
    }

    fn map_multicast(&self, members: &Exchange) -> Result<u64> {
        let bases = members.members().iter().filter_map(|&rank| self.bases[rank]).collect();
        let address = self.machine.switch.bind(bases);
        let address = address.ok_or_else(|| Error::System("the simulated switch is full".into()));
        members.confirm("map the heap for multicast", address)
    }

    fn versions(&self) -> Vec<(String, String)> {
        Vec::new()
    }

    fn close(&self) -> Result<()> {
        *self.machine.network.lock() = None;
        self.bases.iter().flatten().for_each(|&base| self.machine.memory.unmap(base));
        Ok(())
    }
}
