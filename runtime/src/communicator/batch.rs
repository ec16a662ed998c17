//! All-gather and reduce-scatter, of one tensor or several.

use bytemuck::{Pod, Zeroable};
use symheap_kernels::{
    Collective,
    abi::{BatchTail, MAX_SEGMENTS, Segment, VECTOR_BYTES},
};

use super::{
    Communicator, Conduct,
    call_log::Label,
    launch::{IS_PROFILED, Launch, Spec},
};
use crate::{
    DeviceSlice, Dtype, Error, MAX_MESSAGE_BYTES, Operation, Result, Stream, Tensor,
    plan::{Shared, fingerprint},
};

/// One tensor's two sides: a gather's output or a scatter's input, and the other.
#[derive(Clone, Copy)]
pub(super) struct Pair<'a> {
    /// A slice for each member.
    pub all: DeviceSlice<'a, u8>,
    pub own: DeviceSlice<'a, u8>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Movement {
    /// Into outputs that a peer may still be using.
    Gather,
    /// Into a session's memory, which nobody is.
    GatherInSession,
    /// The same by the copy engines, within one domain.
    GatherByCopies,
    Scatter(Dtype),
}

impl Communicator {
    /// Queues a gather of every member's `input` into `output`, in rank order and bit for bit.
    ///
    /// `input` may be this rank's slice of `output`. A symmetric `output` must be the same range on
    /// all ranks, and takes no copy.
    pub fn all_gather<'a, T: Pod>(
        &self,
        input: impl Into<DeviceSlice<'a, T>>,
        output: impl Into<DeviceSlice<'a, T>>,
        stream: &Stream,
    ) -> Result<()> {
        let pair = Pair { own: input.into().as_bytes(), all: output.into().as_bytes() };
        self.check_pair(pair, ["output", "input"])?;
        self.queue_batch(Movement::Gather, &[pair], stream)
    }

    /// Queues a sum of every member's `input`, of which `output` gets this rank's slice. Within one
    /// domain it has the bits of an ordered all-reduce.
    ///
    /// `output` may be this rank's slice of `input`. A symmetric `input` must be the same range on
    /// all ranks, and takes no copy.
    pub fn reduce_scatter<'a>(
        &self,
        input: impl Into<Tensor<'a>>,
        output: impl Into<Tensor<'a>>,
        stream: &Stream,
    ) -> Result<()> {
        let (input, output) = (input.into(), output.into());
        if input.dtype() != output.dtype() {
            return Err(Error::invalid(
                "output",
                format!("it is {}, but the input is {}", output.dtype(), input.dtype()),
            ));
        }
        let pair = Pair { all: input.as_bytes(), own: output.as_bytes() };
        self.check_pair(pair, ["input", "output"])?;
        self.queue_batch(Movement::Scatter(input.dtype()), &[pair], stream)
    }

    /// Compiles and loads the kernels of the barrier, all-gather, and reduce-scatter of `dtypes`.
    /// Collective. Otherwise each is compiled on first use.
    pub fn prepare_collectives(&self, dtypes: &[Dtype]) -> Result<()> {
        let all = Collective::all(dtypes, self.planner.domains > 1);
        self.load_together(Ok(all.into_iter().map(Spec::Collective).collect()))
    }

    fn check_pair(&self, Pair { all, own }: Pair<'_>, [of_all, of_own]: [&str; 2]) -> Result<()> {
        all.check_owner(self.group.context(), of_all)?;
        own.check_owner(self.group.context(), of_own)?;
        let (ranks, bytes) = (self.group.size(), own.len());
        if Some(all.len()) != bytes.checked_mul(ranks) || all.len() > MAX_MESSAGE_BYTES {
            let reason = format!(
                "it has {} bytes, but must have {ranks} x {bytes}, and at most 1 TiB",
                all.len()
            );
            return Err(Error::invalid(of_all, reason));
        }
        if own.overlaps(&all) && own.address() != all.address() + (self.group.rank() * bytes) as u64
        {
            return Err(Error::invalid(
                of_own,
                format!("it overlaps the {of_all} without being this rank's slice"),
            ));
        }
        Ok(())
    }

    /// The pairs must have been checked. Each eight are one call.
    pub(super) fn queue_batch(
        &self,
        movement: Movement,
        pairs: &[Pair<'_>],
        stream: &Stream,
    ) -> Result<()> {
        let _open = self.admit(stream)?;
        let _range = IS_PROFILED.then(|| nvtx::range!("symheap::{}", movement.operation().name()));
        // Planned twice, so that a failure queues nothing and success allocates nothing.
        if pairs.len() > MAX_SEGMENTS {
            pairs
                .chunks(MAX_SEGMENTS)
                .try_for_each(|pairs| self.describe(movement, pairs).map(drop))?;
        }
        for pairs in pairs.chunks(MAX_SEGMENTS) {
            let (launch, tail) = self.describe(movement, pairs)?;
            let _turn = self.recorder.order.take_turn(stream, 1)?;
            if movement == Movement::GatherByCopies {
                self.queue_copies(pairs, stream)?;
            }
            // SAFETY: the plan is for these pairs, whose sizes fit each other.
            unsafe {
                self.queue(
                    &Launch { tail: bytemuck::cast_slice(tail.as_slice()), ..launch },
                    stream,
                )
            }?;
        }
        Ok(())
    }

    fn describe<'a>(
        &'a self,
        movement: Movement,
        pairs: &[Pair<'a>],
    ) -> Result<(Launch<'a>, Option<BatchTail>)> {
        // Peers reach all tensors through the first one's window, in which they lie in order.
        let first = pairs[0].all;
        let place =
            |pair: &Pair<'_>| pair.all.shared_in(&self.group).filter(|_| self.planner.domains == 1);
        let is_shared = pairs.iter().all(|pair| {
            let places = place(pair).zip(place(&pairs[0]));
            places.is_some_and(|(own, first)| {
                own.registration == first.registration && own.offset >= first.offset
            })
        });
        let is_whole = pairs.iter().all(|pair| pair.own.len().is_multiple_of(VECTOR_BYTES));
        let (collective, dtype, is_direct) = match movement {
            Movement::GatherByCopies => (Collective::Barrier, None, true),
            Movement::Scatter(of) if is_shared && is_whole => {
                (Collective::ScatterByPull(of), Some(of), true)
            }
            Movement::Scatter(of) => (Collective::ScatterByPush(of), Some(of), false),
            _ if is_shared => (Collective::GatherByPush, None, true),
            _ => (Collective::GatherByPull, None, false),
        };
        let is_copied = movement == Movement::GatherByCopies;
        let sizes = pairs.iter().map(|pair| pair.own.len());
        let plan = self.planner.plan_batch(collective, sizes.clone().filter(|_| !is_copied))?;

        let mut tail = BatchTail {
            members: self.rails.members.as_slice().address(),
            segment_count: pairs.len() as u32,
            domains: self.planner.domains as u32,
            needs_entry: (movement == Movement::Gather).into(),
            ..Zeroable::zeroed()
        };
        let mut first_round = 0;
        for (segment, &Pair { all, own }) in tail.segments.iter_mut().zip(pairs) {
            let [input, output] =
                if dtype.is_some() { [all, own] } else { [own, all] }.map(|side| side.address());
            let offset = all.address().wrapping_sub(first.address());
            *segment = Segment { input, output, offset, bytes: own.len() as u64, first_round };
            first_round += plan.rounds_for(own.len());
        }
        let kind = [
            movement.operation() as u64,
            dtype.map_or(tail.needs_entry, |of| of as u64),
            plan.grid.word(),
        ];
        let tensors = pairs.iter().flat_map(|pair| {
            [pair.own.len() as u64, Shared::word(place(pair).filter(|_| is_direct))]
        });
        let launch = Launch {
            function: self.function(Spec::Collective(collective))?,
            grid: plan.grid,
            label: Label::of_batch(movement.operation(), dtype, &plan),
            fingerprint: fingerprint(kind.into_iter().chain(tensors)),
            bytes: sizes.sum(),
            operands: [(first, is_direct); 2],
            tail: &[],
            conduct: Conduct { pdl: !is_copied, ..Conduct::default() },
        };
        Ok((launch, (!is_copied).then_some(tail)))
    }

    /// Each rank starts with another peer, so that no link has two senders.
    fn queue_copies(&self, pairs: &[Pair<'_>], stream: &Stream) -> Result<()> {
        let (rank, ranks) = (self.group.rank(), self.group.size());
        for peer in (1..=ranks).map(|step| (rank + step) % ranks) {
            for Pair { all, own } in pairs {
                let start = all
                    .shared_in(&self.group)
                    .and_then(|at| self.group.window(at.offset).nth(1 + peer));
                let to = start.ok_or_else(|| Error::invalid("output", "it is not symmetric"))?
                    + (rank * own.len()) as u64;
                if to != own.address() && !own.is_empty() {
                    // SAFETY: the target is this rank's slice of the peer's copy of the output.
                    unsafe { stream.queue().copy(to, own.address(), own.len()) }?;
                }
            }
        }
        Ok(())
    }
}

impl Movement {
    fn operation(self) -> Operation {
        if matches!(self, Self::Scatter(_)) {
            Operation::ReduceScatter
        } else {
            Operation::AllGather
        }
    }
}
