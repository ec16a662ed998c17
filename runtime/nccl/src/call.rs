//! A call whose arguments have been checked, and how it runs on the runtime.

use std::ops::Range;

use symheap::{AllReduce, DeviceSlice, Dtype, Reduction, Result, Stream, Tensor, Transfer};
use symheap_ffi::Views;

use crate::{
    communicator::{Communicator, Live},
    premultiply::{Premultiplier, VECTOR_BYTES},
};

/// The program's device memory.
pub type Memory = DeviceSlice<'static, u8>;

pub struct Arithmetic {
    pub dtype: Dtype,
    pub reduction: Reduction,
    pub premultiplier: Option<Premultiplier>,
}

/// Ranks are numbered as NCCL does.
pub enum Call {
    AllReduce {
        input: Memory,
        output: Memory,
        arithmetic: Arithmetic,
    },
    ReduceScatter {
        input: Memory,
        output: Memory,
        arithmetic: Arithmetic,
    },
    /// Only the root has an output.
    Reduce {
        input: Memory,
        output: Option<Memory>,
        arithmetic: Arithmetic,
        root: usize,
    },
    AllGather {
        input: Memory,
        output: Memory,
    },
    AllToAll {
        input: Memory,
        output: Memory,
    },
    Broadcast {
        input: Memory,
        output: Memory,
        root: usize,
    },
    /// A collective that is made of messages: a gather or a scatter.
    Exchange(Vec<Message>),
    /// Sends and receives. Those of a group become one call.
    PointToPoint(Vec<Message>),
}

#[derive(Clone, Copy)]
pub struct Message {
    data: Memory,
    peer: usize,
    is_send: bool,
}

impl Message {
    pub fn send(data: Memory, peer: usize) -> Self {
        Self { data, peer, is_send: true }
    }

    pub fn receive(data: Memory, peer: usize) -> Self {
        Self { data, peer, is_send: false }
    }

    /// One in that `direction` for each of the `ranks`, with its slice of `whole`.
    pub fn with_each(
        direction: fn(Memory, usize) -> Self,
        whole: Memory,
        ranks: usize,
    ) -> Result<Vec<Self>> {
        (0..ranks).map(|rank| Ok(direction(slice_of(whole, rank, ranks)?, rank))).collect()
    }
}

fn slice_of(whole: DeviceSlice<'_, u8>, rank: usize, ranks: usize) -> Result<DeviceSlice<'_, u8>> {
    let bytes = whole.len() / ranks;
    whole.slice(rank * bytes..(rank + 1) * bytes)
}

fn span(memory: Memory) -> Range<u64> {
    memory.address()..memory.address() + memory.len() as u64
}

fn overlap(a: Memory, b: Memory) -> bool {
    span(a).start.max(span(b).start) < span(a).end.min(span(b).end)
}

impl Call {
    /// Queues it.
    pub fn run(&self, communicator: &Communicator, live: &Live, stream: &Stream) -> Result<()> {
        let (own, views) = (&live.endpoint.communicator, live.endpoint.regions.views());
        let runner = Runner { communicator, live, views, stream };
        let (ranks, window) = (communicator.size(), |memory| runner.views.find(memory, "buffer"));
        match *self {
            Self::AllReduce { input, output, ref arithmetic } => {
                let input = runner.operand(window(input)?, arithmetic)?;
                let call = AllReduce::new(input, window(output)?.typed(arithmetic.dtype)?);
                own.all_reduce(&call.reduction(arithmetic.reduction), stream).map(drop)
            }
            Self::ReduceScatter { input, output, ref arithmetic } => {
                runner.reduce_scatter(input, output, arithmetic)
            }
            // Windows cannot serve rooted calls, for which other ranks need not pass both buffers.
            Self::Reduce { input, output, ref arithmetic, root } => {
                runner.reduce(runner.operand(input, arithmetic)?, output, arithmetic, root)
            }
            Self::Broadcast { input, output, root } => {
                own.broadcast(input, output, communicator.member(root), stream)
            }
            Self::AllGather { input, output } if communicator.is_in_order => {
                own.all_gather(input, window(output)?, stream)
            }
            Self::AllGather { input, output } => {
                let mut messages = Message::with_each(Message::receive, output, ranks)?;
                messages.extend((0..ranks).map(|rank| Message::send(input, rank)));
                runner.transfer(&messages)
            }
            Self::AllToAll { input, output } if communicator.is_in_order => {
                let input =
                    if overlap(input, output) { runner.copies(&[input])?[0] } else { input };
                own.all_to_all(input, window(output)?, stream)
            }
            Self::AllToAll { input, output } => {
                let sends = Message::with_each(Message::send, input, ranks)?;
                let receives = Message::with_each(Message::receive, output, ranks)?;
                runner.transfer(&[sends, receives].concat())
            }
            Self::Exchange(ref messages) | Self::PointToPoint(ref messages) => {
                runner.transfer(messages)
            }
        }
    }
}

struct Runner<'a> {
    communicator: &'a Communicator,
    live: &'a Live,
    views: Views<'a>,
    stream: &'a Stream,
}

impl Runner<'_> {
    /// The `input` of a reduction, multiplied first if that is asked for.
    fn operand<'s>(
        &'s self,
        input: DeviceSlice<'s, u8>,
        arithmetic: &Arithmetic,
    ) -> Result<Tensor<'s>> {
        let Some(premultiplier) = &arithmetic.premultiplier else {
            return input.typed(arithmetic.dtype);
        };
        let room =
            self.live.scratch.take(input.len().next_multiple_of(VECTOR_BYTES), self.stream)?;
        premultiplier.scale(input, room, self.stream)?;
        room.slice(..input.len())?.typed(arithmetic.dtype)
    }

    fn reduce(
        &self,
        input: Tensor<'_>,
        output: Option<Memory>,
        arithmetic: &Arithmetic,
        root: usize,
    ) -> Result<()> {
        let output = output.map_or(Ok(input), |output| output.typed(arithmetic.dtype))?;
        let (own, root) = (&self.live.endpoint.communicator, self.communicator.member(root));
        own.reduce(input, output, root, arithmetic.reduction, self.stream)
    }

    fn reduce_scatter(&self, input: Memory, output: Memory, arithmetic: &Arithmetic) -> Result<()> {
        let Communicator { rank, is_in_order, .. } = *self.communicator;
        if is_in_order {
            let input = self.operand(self.views.find(input, "sendbuff")?, arithmetic)?;
            let (own, output) = (&self.live.endpoint.communicator, output.typed(arithmetic.dtype)?);
            return own.reduce_scatter_with(input, output, arithmetic.reduction, self.stream);
        }
        let (input, ranks) =
            (self.operand(input, arithmetic)?.as_bytes(), self.communicator.size());
        (0..ranks).try_for_each(|root| {
            let slice = slice_of(input, root, ranks)?.typed(arithmetic.dtype)?;
            self.reduce(slice, (root == rank).then_some(output), arithmetic, root)
        })
    }

    /// NCCL's programs may receive into memory that they also send, so such sends go from a copy.
    fn transfer(&self, messages: &[Message]) -> Result<()> {
        let messages = needed(messages, self.communicator.rank);
        let mut receives = Vec::from_iter(messages.iter().filter(|own| !own.is_send));
        receives.sort_unstable_by_key(|own| own.data.address());
        let is_overwritten = |message: &&Message| {
            let next = receives.partition_point(|own| span(own.data).end <= message.data.address());
            message.is_send && receives.get(next).is_some_and(|own| overlap(own.data, message.data))
        };
        let overwritten =
            Vec::from_iter(messages.iter().filter(is_overwritten).map(|own| own.data));
        let mut copies = self.copies(&overwritten)?.into_iter();

        let transfers = messages.iter().map(|message| {
            let copy = if is_overwritten(&message) { copies.next() } else { None };
            let direction = if message.is_send { Transfer::send } else { Transfer::recv };
            direction(copy.unwrap_or(message.data), self.communicator.member(message.peer))
        });
        self.live.endpoint.communicator.transfer(&Vec::from_iter(transfers), self.stream)
    }

    /// Queues a copy of each of the `originals` to scratch memory.
    fn copies(&self, originals: &[Memory]) -> Result<Vec<DeviceSlice<'_, u8>>> {
        if originals.is_empty() {
            return Ok(Vec::new());
        }
        let padded = |memory: &Memory| memory.len().next_multiple_of(VECTOR_BYTES);
        let mut room = self.live.scratch.take(originals.iter().map(padded).sum(), self.stream)?;
        let copy = |original: &Memory| {
            let copy = room.slice(..original.len())?;
            room = room.slice(padded(original)..)?;
            self.stream.copy(copy, *original).map(|()| copy)
        };
        originals.iter().map(copy).collect()
    }
}

/// Without empty messages, which the other side may leave out, and without the one that an in-place
/// collective sends from this `rank` to where it already is.
fn needed(messages: &[Message], rank: usize) -> Vec<Message> {
    let mut needed = Vec::from_iter(messages.iter().copied().filter(|own| !own.data.is_empty()));
    if let [a, b] = Vec::from_iter(needed.iter().filter(|own| own.peer == rank))[..]
        && a.is_send != b.is_send
        && span(a.data) == span(b.data)
    {
        needed.retain(|own| own.peer != rank);
    }
    needed
}
