//! What a call does that takes time, counted for one rank.

use symheap_kernels::{Fabric, KernelSpec, Protocol, abi::VECTOR_BYTES};

use crate::plan::{Grid, rail::Arrival};

/// What a call does that takes time. [`Prices`](crate::Prices) say how much.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Work {
    pub(super) launches: u64,
    /// Waits for the domain, one after another.
    pub(super) hops: u64,
    /// Copied on the GPU while nothing else goes on.
    pub(super) staged_bytes: u64,
    /// Over the busier direction of its link to the domain.
    pub(super) domain_bytes: u64,
    /// Copied or added on the GPU, beside those and the network.
    pub(super) local_bytes: u64,
    /// Puts that each wait for the one before, and those of them that have signals.
    pub(super) steps: u64,
    pub(super) signalled_steps: u64,
    /// Times that the blocks go over a chunk, to fill it and after each step. The fast path has none.
    pub(super) passes: u64,
    /// To the transport, and those of them that go on the wire.
    pub(super) requests: u64,
    pub(super) messages: u64,
    pub(in crate::plan) network_bytes: u64,
    /// Of a round. All but one overlap the network with the rest.
    pub(super) chunks: u64,
}

impl Work {
    pub(crate) fn of_all_reduce(kernel: &KernelSpec, grid: &Grid, bytes: u64) -> Self {
        let (ranks, protocol) = (kernel.ranks as u64, kernel.protocol);
        let (hops, domain_bytes) = match (protocol.description().is_sharded, kernel.fabric) {
            _ if ranks == 1 => (0, 0),
            _ if protocol == Protocol::DoubleTree => (2 * u64::from(ranks.ilog2()), 2 * bytes),
            (true, Fabric::Hardware) => (2, bytes + bytes / ranks),
            (true, _) => (2, 2 * (bytes - bytes / ranks)),
            (false, _) => (2 - u64::from(kernel.staged), (ranks - 1) * bytes),
        };
        let copies = 2 * u64::from(kernel.staged) + 2 * u64::from(kernel.epilogue.is_some());
        let in_domain = Self {
            hops: hops * u64::from(grid.rounds),
            staged_bytes: copies * bytes,
            domain_bytes,
            local_bytes: if ranks == 1 { bytes } else { 0 },
            ..Self::default()
        };
        let is_fast = grid.rounds == 1
            && grid.span <= kernel.fast_path_vectors() * grid.shape.threads
            && grid.rail.is_some_and(|rail| rail.algorithm.suits_fast_path());
        let work = in_domain.with_rail(grid);
        match work.chunks > 1 && grid.ring.is_some() {
            true => work.with_overlapped_copies(),
            false => Self { passes: if is_fast { 0 } else { work.passes }, ..work },
        }
    }

    /// Of an all-gather or reduce-scatter through the workspace, or with no `slice_bytes` a barrier.
    pub(crate) fn of_batch([ranks, domains]: [u64; 2], grid: &Grid, slice_bytes: u64) -> Self {
        let chunks = grid.rail.map_or(1, |rail| rail.chunks);
        let in_domain = Self {
            hops: u64::from(grid.rounds) * u64::from(chunks),
            domain_bytes: (ranks - 1) * domains * slice_bytes,
            local_bytes: domains * slice_bytes,
            ..Self::default()
        };
        in_domain.with_rail(grid)
    }

    /// This sum `parts` times, each followed by an epilogue in a kernel of its own, over `bytes` in all.
    pub(crate) fn before_epilogues(self, parts: u64, bytes: u64) -> Self {
        Self {
            launches: 2 * parts,
            hops: parts * self.hops,
            staged_bytes: parts * self.staged_bytes + 2 * bytes,
            domain_bytes: parts * self.domain_bytes,
            local_bytes: parts * self.local_bytes,
            steps: parts * self.steps,
            signalled_steps: parts * self.signalled_steps,
            passes: parts * self.passes,
            requests: parts * self.requests,
            messages: parts * self.messages,
            network_bytes: parts * self.network_bytes,
            chunks: self.chunks,
        }
    }

    /// The copies join the rail's pipeline, in a pass of their own.
    fn with_overlapped_copies(self) -> Self {
        let (local_bytes, passes) = (self.local_bytes + self.staged_bytes, self.passes + 1);
        Self { staged_bytes: 0, local_bytes, passes, ..self }
    }

    fn with_rail(self, grid: &Grid) -> Self {
        let Some(rail) = grid.rail else { return Self { launches: 1, chunks: 1, ..self } };
        let (rounds, chunks) = (u64::from(grid.rounds), u64::from(rail.chunks));
        let part = u64::from(grid.shape.blocks) * u64::from(rail.stride) * VECTOR_BYTES as u64;
        let bytes_of = |parts: u32| rounds * chunks * part * u64::from(parts);
        let network_bytes = bytes_of(rail.profile.sent_parts);
        let is_signalled = rail.algorithm.arrival == Arrival::Signals;
        // NVSHMEM sends data with a signal as a put, a fence and the signal.
        let (requests, messages) = if is_signalled && part > 0 { (3, 2) } else { (1, 1) };
        let puts = rounds * chunks * u64::from(rail.profile.puts);
        // A packet is read, emptied and written again, even if nothing is added to it.
        let taken = if is_signalled { network_bytes / 2 } else { 3 * network_bytes / 2 };
        let steps = rounds * u64::from(rail.profile.stages);
        Self {
            launches: 1,
            local_bytes: self.local_bytes + bytes_of(rail.profile.parts) + taken,
            steps,
            signalled_steps: if is_signalled { steps } else { 0 },
            passes: steps + rounds,
            requests: puts * requests,
            messages: puts * messages,
            network_bytes,
            chunks,
            ..self
        }
    }
}
