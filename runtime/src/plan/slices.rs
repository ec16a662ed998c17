//! What all-gather and reduce-scatter share: tensors that have a slice for each member.
//!
//! Each tensor is two operands: all its slices, and then this rank's own.

use symheap_kernels::{Collective, Fabric, abi::MAX_SEGMENTS};

use super::{
    Call, Label, Place, Planner, Shared, Spec, Tail, batch::rounds_for,
    defaults::FEWEST_RANKS_FOR_SWITCH, fingerprint, step::Segment,
};
use crate::types::{Dtype, Multicast, Operation, Reduction, Result};

#[derive(Clone, Copy, Debug)]
pub(crate) struct Sliced {
    /// Its place among the request's tensors.
    pub number: usize,
    /// Of one slice.
    pub bytes: usize,
    /// Where peers reach all the slices, if they can.
    pub shared: Option<Shared>,
}

impl Sliced {
    pub(super) fn own(&self) -> Place {
        Place::operand(2 * self.number + 1, 0..self.bytes)
    }

    /// `count` slices, from that of member `first` on.
    pub(super) fn slices(&self, first: usize, count: usize) -> Place {
        Place::operand(2 * self.number, first * self.bytes..(first + count) * self.bytes)
    }
}

/// The tensors that one call takes.
pub(super) fn batches(tensors: &[Sliced]) -> impl Iterator<Item = &[Sliced]> {
    tensors.chunks(MAX_SEGMENTS)
}

/// How one batch moves.
#[derive(Clone, Copy)]
pub(super) struct Movement {
    pub operation: Operation,
    pub collective: Collective,
    /// Only a reduction has one, and then all the slices are the input.
    pub arithmetic: Option<(Reduction, Dtype)>,
    pub is_direct: bool,
    pub needs_entry: bool,
}

impl Planner {
    /// Whether peers reach all of `batch` through the first tensor's window.
    pub(super) fn is_reachable(&self, batch: &[Sliced]) -> bool {
        let follows_first = |tensor: &Sliced| {
            tensor.shared.zip(batch[0].shared).is_some_and(|(own, first)| {
                own.registration == first.registration && own.offset >= first.offset
            })
        };
        self.domains == 1 && batch.iter().all(follows_first)
    }

    /// The kernel of `collective` on operands in the heap.
    pub fn kernel_in_heap(&self, collective: Collective, reduction: Reduction) -> Spec {
        let pays = self.multicast == Multicast::Hardware && self.ranks >= FEWEST_RANKS_FOR_SWITCH;
        let is_wanted = match collective {
            Collective::GatherByPush => self.multicast_slices.unwrap_or(pays),
            // A switch does not add in rank order, so this is never the default.
            Collective::ScatterByPull(dtype) => {
                self.multicast_slices == Some(true) && reduction.is_plain_sum(dtype)
            }
            _ => false,
        };
        match self.multicast {
            _ if !is_wanted || self.multicast_failure.is_some() => {
                Spec::Collective(collective, reduction)
            }
            Multicast::Hardware => Spec::Multicast(collective, Fabric::Hardware),
            Multicast::Emulated => Spec::Multicast(collective, Fabric::Emulated),
            Multicast::Unavailable => Spec::Collective(collective, reduction),
        }
    }

    /// A barrier stands for the call when the data has moved by other means.
    pub(super) fn batch_call(&self, movement: Movement, batch: &[Sliced]) -> Result<Call> {
        let Movement { operation, collective, arithmetic, is_direct, needs_entry } = movement;
        let moves_data = collective != Collective::Barrier;
        let sizes = batch.iter().map(|tensor| tensor.bytes);
        let grid = self.plan_batch(collective, sizes.clone().filter(|_| moves_data))?;
        let shared = |tensor: &Sliced| tensor.shared.filter(|_| is_direct);
        let all_of = |tensor: &Sliced| tensor.slices(0, self.ranks * self.domains);

        let mut next_round = 0;
        let segment = |tensor: &Sliced| {
            let (all, own) = (all_of(tensor), tensor.own());
            let (input, output) = if arithmetic.is_some() { (all, own) } else { (own, all) };
            let places = shared(tensor).zip(shared(&batch[0]));
            let offset = places.map_or(0, |(own, first)| own.offset - first.offset);
            let first_round = next_round;
            next_round += rounds_for(&grid, tensor.bytes);
            Segment { input, output, bytes: tensor.bytes, offset, first_round }
        };
        let tail = match moves_data {
            true => Tail::Segments { segments: batch.iter().map(segment).collect(), needs_entry },
            false => Tail::None,
        };
        let label = Label::plain(operation, arithmetic, &grid);
        let kind = [label.encode(), needs_entry.into(), grid.word()];
        let tensors = batch.iter().flat_map(|own| [own.bytes as u64, Shared::word(shared(own))]);
        let reduction = arithmetic.map(|own| own.0).unwrap_or_default();
        // Only the heap has a multicast address.
        let spec = match shared(&batch[0]) {
            Some(Shared { registration: None, .. }) => self.kernel_in_heap(collective, reduction),
            _ => Spec::Collective(collective, reduction),
        };
        Ok(Call {
            spec,
            grid,
            label,
            fingerprint: fingerprint(kind.into_iter().chain(tensors)),
            bytes: sizes.sum(),
            places: [all_of(&batch[0]); 2],
            is_direct: [is_direct; 2],
            tail,
        })
    }
}
