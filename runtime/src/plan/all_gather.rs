//! The steps of an all-gather.

use symheap_kernels::Collective;

use super::{
    Planner, Sliced, Step,
    slices::{Movement, batches},
};
use crate::types::{Operation, Result};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Gather {
    /// Into outputs that a peer may still be using.
    Plain,
    /// Into a session's memory, which nobody is.
    InSession,
    /// The same by the copy engines, within one domain.
    ByCopies,
}

impl Planner {
    /// For member `rank`.
    pub fn all_gather_steps(
        &self,
        gather: Gather,
        tensors: &[Sliced],
        rank: usize,
    ) -> Result<Vec<Step>> {
        let mut steps = Vec::new();
        for batch in batches(tensors) {
            let (collective, is_direct) = match gather {
                Gather::ByCopies => {
                    steps.extend(self.copies(batch, rank));
                    (Collective::Barrier, true)
                }
                _ if self.is_reachable(batch) => (Collective::GatherByPush, true),
                _ => (Collective::GatherByPull, false),
            };
            let movement = Movement {
                operation: Operation::AllGather,
                collective,
                arithmetic: None,
                is_direct,
                needs_entry: gather == Gather::Plain,
            };
            steps.push(Step::Call(self.batch_call(movement, batch)?));
        }
        Ok(steps)
    }

    /// Each rank starts with another peer, so that no link has two senders.
    fn copies(&self, batch: &[Sliced], rank: usize) -> impl Iterator<Item = Step> {
        let peers = (1..=self.ranks).map(move |step| (rank + step) % self.ranks);
        peers.flat_map(move |peer| {
            let filled = batch.iter().filter(|tensor| tensor.bytes > 0);
            filled.map(move |tensor| Step::Copy {
                from: tensor.own(),
                to: tensor.slices(rank, 1),
                peer,
            })
        })
    }
}
