//! Planting defects of the hardware, and probing for them. context/defects has the mechanism.

use std::{
    mem::offset_of,
    ptr,
    sync::atomic::{AtomicU64, Ordering},
};

use symheap_kernels::abi::Status;

use super::{Communicator, rails::Peers};
use crate::{
    context::{Defects, Delay},
    memory::Mapped,
    types::{Error, Result},
};

impl Communicator {
    /// Replaces this rank's planted defects. Late traffic is seen only by this communicator's calls
    /// and by kernels that it watches, even those that are queued already. The other defects strike
    /// what is launched or captured from now on. No stream may be held.
    pub fn plant(&self, defects: &Defects) -> Result<()> {
        let (context, Defects { has_bad_sums, kernel_delay, traffic_delays }) =
            (self.group.context(), defects);
        let planter = context.planter.as_ref().filter(|planter| {
            (planter.proneness.bad_sums || !has_bad_sums)
                && (planter.proneness.late_traffic || traffic_delays.is_empty())
        });
        let planter =
            planter.ok_or_else(|| Error::invalid("defects", "the runtime is not prone to them"))?;

        // A delay for each peer, and then a word that stays 0.
        let peers = Peers::of(&self.group)?.ranks;
        let table_bytes = peers.len() * size_of::<u64>();
        let table = Mapped::new(context, table_bytes + size_of::<u64>())?;
        for (word, &peer) in table.words().iter().zip(&peers) {
            let delay = traffic_delays.get(peer).copied().unwrap_or_default();
            word.store(delay.as_nanos().try_into().unwrap_or(u64::MAX / 2), Ordering::Relaxed);
        }
        let never_released = table.address() + table_bytes as u64;
        let delay = Delay { duration: *kernel_delay, never_released };
        planter.set(*has_bad_sums, (!kernel_delay.is_zero()).then_some(delay), table.token.clone());

        let spare = self.recorder.watch().status as usize + offset_of!(Status, spare);
        // SAFETY: the status is host memory, which the recorder keeps and accesses only atomically.
        let spare = unsafe { AtomicU64::from_ptr(ptr::with_exposed_provenance_mut(spare)) };
        spare.store(table.address(), Ordering::Release);
        Ok(())
    }

    /// The `Poll::peer` by which a kernel that it watches names member `rank`.
    pub fn peer_number(&self, rank: usize) -> Result<usize> {
        let number = Peers::of(&self.group)?.ranks.iter().position(|&peer| peer == rank);
        number.ok_or_else(|| Error::invalid("rank", "it is no member"))
    }
}
