//! The steps of a group of sends and receives. kernels/cuda/transfer has their kernel.

use std::collections::HashMap;

use symheap_kernels::{
    Delivery,
    abi::{MAX_MESSAGES, TRANSFER_SLOTS, VECTOR_BYTES},
};

use super::{
    Layout, Planner, Step,
    grid::LINE_VECTORS,
    step::{Counted, Message},
};
use crate::types::LaunchShape;

/// A message gets one more lane for each such part of the room, up to this size.
const LANES_IN_ROOM: u64 = 256;
const MOST_LANE_BYTES: u64 = 32 << 10;

/// How all members cut their messages: transfer/lanes.cuh.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Lanes {
    pub bytes: u32,
    pub most: u32,
}

impl Lanes {
    /// For a communicator whose workspace has the `first` layout, and may grow to the `full` one.
    pub fn new(first: &Layout, full: &Layout, max_blocks: u32) -> Self {
        let least_slots = MAX_MESSAGES as u64 * u64::from(TRANSFER_SLOTS) * LINE_VECTORS;
        let with_a_line_each = first.sums.stride / VECTOR_BYTES as u64 / least_slots;
        Self {
            bytes: (full.sums.stride / LANES_IN_ROOM).min(MOST_LANE_BYTES) as u32,
            most: with_a_line_each.min(first.channel_lanes.min(max_blocks).into()) as u32,
        }
    }
}

impl Planner {
    /// For member `rank`. Messages between two ranks match in the order given.
    ///
    /// Where they do not fit in one launch, every rank takes its messages in one order: the first for
    /// each member before the second, and nearer members before farther ones. So the earliest that is
    /// unfinished is always under way on both sides.
    pub fn transfer_steps(
        &self,
        messages: Vec<Message>,
        counted: Counted,
        rank: usize,
    ) -> Vec<Step> {
        let members = self.members();
        let mut seen: HashMap<(usize, bool), usize> = HashMap::new();
        let with_turn = |message: Message| {
            let repeat =
                *seen.entry((message.member, message.is_send)).and_modify(|n| *n += 1).or_default();
            let (from, to) =
                if message.is_send { (rank, message.member) } else { (message.member, rank) };
            ((repeat, (to + members - from) % members), message)
        };
        let mut turns: Vec<_> = messages.into_iter().map(with_turn).collect();
        turns.sort_by_key(|&(turn, _)| turn);

        let row = Delivery::Transfer.description();
        let threads = self.max_threads.min(row.max_threads(self.ranks));
        let capacity = MAX_MESSAGES.min(threads as usize);
        let mut launches: Vec<Vec<_>> = Vec::new();
        for pair in turns.chunk_by(|a, b| a.0 == b.0) {
            match launches.last_mut().filter(|last| last.len() + pair.len() <= capacity) {
                Some(last) => last.extend_from_slice(pair),
                None => launches.push(pair.into()),
            }
        }

        let Lanes { bytes: lane_bytes, most } = self.lanes;
        let step = |mut turns: Vec<((usize, usize), Message)>| {
            // The kernel takes those that go one way between two ranks as neighbours.
            turns.sort_by_key(|&((_, distance), message)| (distance, message.is_send));
            let messages: Vec<Message> = turns.into_iter().map(|(_, message)| message).collect();
            // At most, since a message that leaves the domain has fewer.
            let lanes =
                |own: &Message| (own.place.bytes / lane_bytes as usize + 1).min(most as usize);
            let blocks = (messages.iter().map(lanes).sum::<usize>() as u32).min(self.max_blocks);
            let shape = LaunchShape::new(blocks, threads).shared_bytes((row.shared_bytes)(threads));
            Step::Transfer { shape, messages, counted }
        };
        launches.into_iter().map(step).collect()
    }
}
