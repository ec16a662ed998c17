//! For symheap's own tests and benchmarks. Outside the compatibility promise.

use std::{any::Any, collections::BTreeSet};

pub use symheap_kernels::locate;

pub use crate::{
    backend::sim::{Link, SimulatedDevice, Traffic},
    collective::Tamper,
    context::{Defects, Proneness},
    plan::rail::RailPreference,
};
use crate::{
    backend::{
        cuda::NvshmemHeap,
        sim::{Rendezvous, Simulator},
    },
    collective::Communicator,
    group::Group,
    memory::{Origin, Tensor},
    runtime::Runtime,
    stream::{Graph, Kernel, Stream},
    types::{Dtype, Error, Result},
};

/// The hostile simulator: replays the graphs of a job whose ranks are threads of this process.
pub struct Adversary(Rendezvous);

impl Adversary {
    /// For a job of `ranks`, each of which has room for `most_resident` blocks at a time.
    pub fn new(ranks: usize, most_resident: usize) -> Self {
        Self(Rendezvous::new(ranks, most_resident))
    }

    /// Makes `sim::is_removed(site)` true in kernels. Instrumented [headers](SimulatedDevice::headers)
    /// ask that before each barrier, fence and wait.
    #[must_use]
    pub fn without(mut self, site: Option<u32>) -> Self {
        self.0.removed = site;
        self
    }

    /// Runs every rank's graph to its end, under schedule `seed`. All ranks call it, with idle
    /// devices, and all get the first race or deadlock. Their communicators are then unusable.
    ///
    /// # Panics
    /// If the graph is not the simulator's.
    pub fn replay(&self, rank: usize, graph: &Graph, seed: u64) -> Result<(), String> {
        let (device, executable) = graph.parts();
        self.0.replay(rank, device, executable, seed)
    }

    /// The sites about which kernels have asked, in all replays so far.
    pub fn sites_reached(&self) -> BTreeSet<u32> {
        self.0.reached()
    }
}

impl Communicator {
    /// Plants a fault in this rank's next call.
    pub fn tamper_with_next_call(&self, tamper: Tamper) {
        *self.tamper.lock() = Some(tamper);
    }

    /// As if a graph of someone else's held one of its calls.
    pub fn lose_count_of_calls(&self) {
        self.recorder.order.lose_count();
    }
}

impl Group {
    /// As [`kernel`](Self::kernel), for one that calls `put_signal` as another user of NVSHMEM might.
    pub fn network_kernel(&self, source: &str, name: &str) -> Result<Kernel> {
        self.load_kernel(source, name, true)
    }

    /// The number by which such a kernel names member `rank`.
    pub fn pe_of(&self, rank: usize) -> usize {
        self.context().heap.pe_of(self.members()[rank])
    }
}

impl Runtime {
    /// What this rank's kernels send while `work` runs. On a GPU it runs nothing and gives nothing.
    pub fn count_traffic(&self, work: impl FnOnce() -> Result<()>) -> Result<Option<Traffic>> {
        let device = &*self.context.device;
        let Some(simulator) = (device as &dyn Any).downcast_ref::<Simulator>() else {
            return Ok(None);
        };
        device.synchronize()?;
        let world = self.world();
        let domain = world.domain();
        simulator.start_counting((0..domain.size()).map(|rank| domain.pe_of(rank)).collect());
        let outcome = work().and_then(|()| device.synchronize());
        let traffic = simulator.stop_counting();
        outcome.map(|()| traffic)
    }

    /// Stops the simulator's network from holding puts back, as it does on purpose. A GPU's never does.
    pub fn send_puts_at_once(&self) {
        let simulator = (&*self.context.device as &dyn Any).downcast_ref::<Simulator>();
        simulator.into_iter().for_each(Simulator::send_puts_at_once);
    }

    /// Why NVSHMEM's own collectives cannot run here; nothing if they can.
    pub fn why_no_nvshmem_collectives(&self) -> Option<String> {
        self.nvshmem().err().map(|why| why.to_string())
    }

    /// Queues NVSHMEM's own sum over all ranks, on symmetric operands. Its waits have no deadline.
    pub fn nvshmem_reduce(
        &self,
        input: Tensor<'_>,
        output: Tensor<'_>,
        stream: &Stream,
    ) -> Result<()> {
        let access = stream.access()?;
        if !Dtype::ALL.contains(&input.dtype()) {
            return Err(Error::invalid("input", "it is not bf16, fp16 or fp32"));
        }
        let is_symmetric = |tensor: Tensor<'_>| {
            matches!(tensor.as_bytes().origin, Origin::Symmetric { is_pooled: false, .. })
        };
        if !is_symmetric(input)
            || !is_symmetric(output)
            || input.as_bytes().len() != output.as_bytes().len()
        {
            return Err(Error::invalid(
                "output",
                "both operands must be symmetric, and of one size",
            ));
        }
        let operands = [input.as_bytes(), output.as_bytes()];
        access.keep(operands.iter().filter_map(|view| view.origin.token()));
        let addresses = operands.map(|view| view.address());
        // SAFETY: both operands are in the heap, of one size, and kept.
        unsafe { self.nvshmem()?.reduce(addresses, input.count(), input.dtype(), stream.as_raw()) }
    }

    /// Queues NVSHMEM's own barrier of all ranks. Its waits have no deadline.
    pub fn nvshmem_barrier(&self, stream: &Stream) -> Result<()> {
        let _open = self.context.enter()?;
        // SAFETY: the stream is live.
        unsafe { self.nvshmem()?.barrier(stream.as_raw()) }
    }

    /// The bytes in use on the device, by all its users, and in this rank's symmetric heap.
    pub fn memory_in_use(&self) -> Result<(usize, usize)> {
        let arena = self.context.arena.lock();
        let free: usize = arena.free_ranges().iter().map(|range| range.len()).sum();
        Ok((self.context.device.bytes_in_use()?, arena.capacity() - free))
    }

    fn nvshmem(&self) -> Result<&NvshmemHeap> {
        match (&*self.context.heap as &dyn Any).downcast_ref::<NvshmemHeap>() {
            None => Err(Error::Unsupported("NVSHMEM needs a GPU".into())),
            Some(heap) if heap.is_limited() => Err(Error::Unsupported(
                "on a shared GPU, NVSHMEM's collectives run only under MPS with the SMs divided up"
                    .into(),
            )),
            Some(heap) => Ok(heap),
        }
    }
}
