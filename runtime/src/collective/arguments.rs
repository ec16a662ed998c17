//! A step's places as addresses, laid out as its kernel's struct.

use std::time::Duration;

use bytemuck::{Pod, Zeroable};
use symheap_kernels::abi::{
    self, AloneArgs, BatchTail, CallArgs, EpilogueArgs, FusedTail, MAX_DOMAIN_RANKS, Phase,
    RailFlow, Segment, TransferArgs, VECTOR_BYTES,
};

use super::{Communicator, DelayPoint, Tamper, options::LaunchOptions, submit::Submission};
use crate::{
    memory::{DeviceSlice, Origin},
    plan::{
        Call, Counted, Grid, Label, Lanes, Memory, Message, Place, Ring, RowJob, Rows, Spec, Tail,
    },
    types::{Error, Result},
};

/// `CallArgs`, its `RailFlow` and three windows, and the longest tail.
const MAX_WORDS: usize = (size_of::<CallArgs>() + size_of::<RailFlow>() + size_of::<BatchTail>())
    / size_of::<u64>()
    + 3 * (1 + MAX_DOMAIN_RANKS);
const _: () = assert!(size_of::<TransferArgs>() / size_of::<u64>() + MAX_DOMAIN_RANKS < MAX_WORDS);

/// On the stack, since it is filled for every call.
pub(super) struct Arguments {
    words: [u64; MAX_WORDS],
    len: usize,
}

impl Arguments {
    pub fn new() -> Self {
        Self { words: [0; MAX_WORDS], len: 0 }
    }

    pub fn words(&self) -> &[u64] {
        &self.words[..self.len]
    }

    fn push(&mut self, value: impl Pod) {
        let value = [value];
        let words: &[u64] = bytemuck::cast_slice(&value);
        self.reserve(words.len()).copy_from_slice(words);
    }

    fn reserve(&mut self, words: usize) -> &mut [u64] {
        self.len += words;
        &mut self.words[self.len - words..self.len]
    }

    /// Its addresses stay null unless peers reach `memory`.
    fn push_window(&mut self, communicator: &Communicator, memory: Option<DeviceSlice<'_, u8>>) {
        let window = self.reserve(1 + communicator.first.planner.ranks);
        match memory.map(|memory| memory.origin) {
            Some(Origin::Symmetric { offset, .. }) => {
                fill(window, communicator.group.window(offset))
            }
            Some(Origin::Registered { mapping, offset }) => {
                fill(&mut window[1..], mapping.addresses.iter().map(|start| start + offset as u64));
            }
            _ => {}
        }
    }
}

fn fill(words: &mut [u64], values: impl Iterator<Item = u64>) {
    words.iter_mut().zip(values).for_each(|(word, value)| *word = value);
}

impl Communicator {
    /// Fails if `place` reaches beyond the memory that it names.
    pub(super) fn view<'a>(
        &'a self,
        place: Place,
        of: &Submission<'a>,
    ) -> Result<DeviceSlice<'a, u8>> {
        let memory = match place.memory {
            Memory::Operand(number) => of.operands[number],
            Memory::Workspace => of.workspace.memory.as_slice(),
        };
        memory.slice(place.start..place.start + place.bytes)
    }

    /// Where member `peer` has what this rank has at `place`.
    pub(super) fn peer_address(
        &self,
        place: Place,
        peer: usize,
        of: &Submission<'_>,
    ) -> Result<u64> {
        let view = self.view(place, of)?;
        let Origin::Symmetric { offset, .. } = view.origin else {
            return Err(Error::invalid("output", "it is not symmetric"));
        };
        let address = self.group.window(offset).nth(1 + peer);
        address.ok_or_else(|| Error::invalid("output", format!("rank {peer} is in another domain")))
    }

    pub(super) fn write_call(
        &self,
        arguments: &mut Arguments,
        call: &Call,
        of: &Submission<'_>,
        options: LaunchOptions,
        tamper: Option<Tamper>,
    ) -> Result<()> {
        let Call { ref grid, label, places: [input, output], is_direct, .. } = *call;
        let views = [self.view(input, of)?, self.view(output, of)?];
        let direct = [0, 1].map(|side| Some(views[side]).filter(|_| is_direct[side]));
        let is_registered =
            |view: &DeviceSlice<'_, u8>| matches!(view.origin, Origin::Registered { .. });
        let is_skipped = tamper == Some(Tamper::Skip);
        let (delay_phase, delay) = match options.delay {
            Some((DelayPoint::Entry, duration)) => (Phase::Entry, duration),
            Some((DelayPoint::Middle, duration)) => (Phase::Exit, duration),
            _ => (Phase::Entry, Duration::ZERO),
        };
        let layout = &of.workspace.planner.layout;
        let (mut rail, mut flow) = self.rails.arguments(grid.rail, layout);
        if let Some(Ring::InDomain { chunks, share }) = grid.ring {
            (rail.scratch, flow.chunks) = (share.into(), chunks);
        }
        arguments.push(CallArgs {
            watch: self.recorder.watch(),
            counters: self.recorder.counters(),
            fingerprint: call.fingerprint,
            label: Label { operation: label.operation.filter(|_| !is_skipped), ..label }.encode(),
            input: views[0].address(),
            output: views[1].address(),
            bytes: call.bytes as u64,
            rank: self.group.domain().rank() as u32,
            rounds: if is_skipped { 0 } else { grid.rounds },
            span: grid.span,
            shard: grid.shard,
            scratch: grid.scratch.into(),
            delay_phase: delay_phase as u32,
            delay_us: delay.as_micros().try_into().unwrap_or(u32::MAX),
            drops_signal: (tamper == Some(Tamper::DropSignal)).into(),
            completes_late: options.completes_late.into(),
            is_registered: direct.iter().flatten().any(is_registered).into(),
            flags: layout.flags,
            staging: layout.staging,
            inbox: layout.inbox,
            rail,
        });
        arguments.push(flow);
        for memory in [Some(of.workspace.memory.as_slice()), direct[0], direct[1]] {
            arguments.push_window(self, memory);
        }
        self.write_tail(arguments, call, of)
    }

    fn write_tail(
        &self,
        arguments: &mut Arguments,
        call: &Call,
        of: &Submission<'_>,
    ) -> Result<()> {
        match &call.tail {
            Tail::None => {}
            Tail::Root(root) => arguments.push(u64::from(*root)),
            Tail::Epilogue => {
                let Grid { batch_rows, block_pieces, step_rows, warp_pieces, .. } = call.grid;
                let all = of.epilogue_arguments()?;
                arguments.push(FusedTail {
                    epilogue: EpilogueArgs {
                        batch_rows,
                        block_pieces,
                        step_rows,
                        warp_pieces,
                        ..all
                    },
                    statistics: of.workspace.planner.layout.statistics,
                });
                if matches!(call.spec, Spec::AfterExperts(_)) {
                    arguments.push(of.expert_arguments()?);
                }
            }
            Tail::Segments { segments, needs_entry } => {
                let mut tail = BatchTail {
                    members: self.rails.members.as_slice().address(),
                    segment_count: segments.len() as u32,
                    domains: self.first.planner.domains as u32,
                    needs_entry: (*needs_entry).into(),
                    ..Zeroable::zeroed()
                };
                for (written, planned) in tail.segments.iter_mut().zip(segments) {
                    *written = Segment {
                        input: self.view(planned.input, of)?.address(),
                        output: self.view(planned.output, of)?.address(),
                        offset: planned.offset as u64,
                        bytes: planned.bytes as u64,
                        first_round: planned.first_round,
                    };
                }
                arguments.push(tail);
            }
        }
        Ok(())
    }

    pub(super) fn write_transfer(
        &self,
        arguments: &mut Arguments,
        messages: &[Message],
        Counted { received, sent, unit_bytes }: Counted,
        of: &Submission<'_>,
        tamper: Option<Tamper>,
    ) -> Result<()> {
        let (context, layout) = (self.group.context(), &self.first.planner.layout);
        let Lanes { bytes: lane_bytes, most } = self.first.planner.lanes;
        let address = |place: Option<Place>| {
            place.map_or(Ok(0), |own| self.view(own, of).map(|view| view.address()))
        };
        let room = self.transfer_room(messages.iter().map(|own| own.place.bytes).sum());
        let mut all = TransferArgs {
            watch: self.recorder.watch(),
            counts: [address(received)?, address(sent)?],
            refusal: self.recorder.refusal_address(),
            unit_bytes: unit_bytes.map(|bytes| bytes as u64),
            heap_bytes: context.arena.lock().capacity() as u64,
            channels: self.first.memory.heap_offset() as u64 + layout.channels.offset,
            room: room.start as u64,
            room_vectors: (room.len() / VECTOR_BYTES).try_into().unwrap_or(u32::MAX),
            lane_bytes,
            most_lanes: most,
            rank: self.group.domain().rank() as u32,
            member: self.group.rank() as u32,
            members: self.group.size() as u32,
            // As `Peers` numbers them.
            first_remote: (self.first.planner.ranks + self.first.planner.domains) as u32,
            message_count: messages.len() as u32,
            drops_signal: (tamper == Some(Tamper::DropSignal)).into(),
            ..Zeroable::zeroed()
        };
        let mut chain = None;
        for (written, &Message { place, member, is_send }) in all.messages.iter_mut().zip(messages)
        {
            let follows = chain.replace((member, is_send)) == Some((member, is_send));
            let peer = self.rank_in_domain(member).map_or_else(
                || {
                    abi::Message::IS_REMOTE
                        | context.heap.pe_of(self.group.members()[member]) as u32
                },
                |rank| rank as u32,
            );
            *written = abi::Message {
                data: self.view(place, of)?.address(),
                bytes: place.bytes as u64,
                member: member as u32,
                route: peer
                    | (u32::from(is_send) * abi::Message::IS_SEND)
                    | (u32::from(follows) * abi::Message::FOLLOWS),
            };
        }
        arguments.push(all);
        fill(arguments.reserve(1 + self.first.planner.ranks), self.group.window(0));
        Ok(())
    }

    pub(super) fn write_rows(
        &self,
        arguments: &mut Arguments,
        &Rows { job, place, ref tokens, batch_rows, .. }: &Rows,
        of: &Submission<'_>,
    ) -> Result<()> {
        let (mut all, rows) = (of.epilogue_arguments()?, self.view(place, of)?);
        if job == RowJob::Normalize {
            // The kernel counts from token 0, and writes none before the first.
            let skipped = tokens.start as usize * (rows.len() / tokens.len());
            all.norm_out = rows.address().wrapping_sub(skipped as u64);
        }
        arguments.push(AloneArgs {
            epilogue: EpilogueArgs {
                first_token: tokens.start,
                end_token: tokens.end,
                batch_rows,
                block_pieces: batch_rows * all.row_pieces,
                ..all
            },
            sums: rows.address(),
            completes_late: of.options.completes_late.into(),
        });
        if job == RowJob::Experts {
            arguments.push(of.expert_arguments()?);
        }
        Ok(())
    }
}
