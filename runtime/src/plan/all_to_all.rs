//! The steps of an all-to-all. Its operands are the input and the output, and then any counts of
//! theirs that lie on the device.
//!
//! Equal slices within one domain have a kernel of their own. All else is sends and receives, after
//! a barrier that gives them a call number and holds the ranks to the same call.

use symheap_kernels::{Collective, Delivery, abi::VECTOR_BYTES};

use super::{
    Call, Label, Place, Planner, Shared, Spec, Step, Tail, fingerprint,
    step::{Counted, Message, Segment},
};
use crate::types::{Operation, Result};

const INPUT: usize = 0;
const OUTPUT: usize = 1;

/// How one operand of an `all_to_all_v` is divided among the members.
#[derive(Clone, Debug)]
pub(crate) enum Split {
    /// Each member's bytes.
    Known(Vec<usize>),
    /// By the counts in the operand of this number, of so many bytes each.
    Counted { operand: usize, unit_bytes: usize, capacity: usize },
}

impl Planner {
    /// For member `rank`, with slices of `bytes`. Peers reach the `output` if it is shared.
    pub fn all_to_all_steps(
        &self,
        bytes: usize,
        output: Option<Shared>,
        rank: usize,
    ) -> Result<Vec<Step>> {
        if self.domains == 1 {
            return Ok(vec![self.within_domain(bytes, output)?]);
        }
        let split = Split::Known(vec![bytes; self.members()]);
        self.exchange(Operation::AllToAll, bytes, [&split, &split], rank)
    }

    /// `splits` are the input's and the output's.
    pub fn all_to_all_v_steps(&self, splits: [&Split; 2], rank: usize) -> Result<Vec<Step>> {
        self.exchange(Operation::AllToAllV, 0, splits, rank)
    }

    fn within_domain(&self, bytes: usize, output: Option<Shared>) -> Result<Step> {
        let output = output.filter(|_| bytes.is_multiple_of(VECTOR_BYTES));
        let staged = output.is_none();
        let delivery = Delivery::AllToAll { staged };
        let grid = self.plan_batch_as(delivery.description(), None, [bytes].into_iter())?;
        let [from, to] = [INPUT, OUTPUT].map(|side| Place::operand(side, 0..bytes * self.ranks));
        let label = Label::plain(Operation::AllToAll, None, &grid);
        let segment = Segment { input: from, output: to, bytes, offset: 0, first_round: 0 };
        Ok(Step::Call(Call {
            spec: Spec::Delivery(delivery),
            grid,
            label,
            fingerprint: fingerprint([
                label.encode(),
                grid.word(),
                bytes as u64,
                Shared::word(output),
            ]),
            bytes,
            places: [from, to],
            is_direct: [false, !staged],
            tail: Tail::Segments { segments: vec![segment], needs_entry: true },
        }))
    }

    fn exchange(
        &self,
        operation: Operation,
        bytes: usize,
        splits: [&Split; 2],
        rank: usize,
    ) -> Result<Vec<Step>> {
        let barrier = self.barrier_call(Collective::Barrier, operation, bytes)?;
        let members = self.members();
        let mut messages = Vec::with_capacity(2 * members);
        for (side, split) in [INPUT, OUTPUT].into_iter().zip(splits) {
            let mut start = 0;
            messages.extend((0..members).map(|member| {
                let range = match *split {
                    Split::Known(ref sizes) => {
                        start += sizes[member];
                        start - sizes[member]..start
                    }
                    Split::Counted { capacity, .. } => 0..capacity,
                };
                Message { place: Place::operand(side, range), member, is_send: side == INPUT }
            }));
        }
        let [(sent, of_sent), (received, of_received)] = splits.map(|split| match *split {
            Split::Known(_) => (None, 0),
            Split::Counted { operand, unit_bytes, .. } => {
                (Some(Place::operand(operand, 0..members * size_of::<i64>())), unit_bytes)
            }
        });
        let counted = Counted { received, sent, unit_bytes: [of_received, of_sent] };
        let transfers = self.transfer_steps(messages, counted, rank);
        Ok([Step::Call(barrier)].into_iter().chain(transfers).collect())
    }
}
