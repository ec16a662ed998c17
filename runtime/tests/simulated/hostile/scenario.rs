//! A few calls of one kind in a graph, between copies that overwrite their operands as soon as they may.

use std::{collections::BTreeSet, ops::Range};

use symheap::{
    AllReduce, BarrierMode, CommunicatorBuilder, Counts, DeviceSlice, Epilogue, Experts, Format,
    KernelArgs, LaunchShape, Method, Reduction, Result, SessionBuffer, Transfer,
    testing::{Adversary, SimulatedDevice},
};

use crate::harness::{Rank, integers, job_with_options, simulator, sum_of_integers};

/// Elements in each call: small ones between large, so that grids and buffer copies change.
const COUNTS: [usize; 4] = [420, 12, 420, 132];
const HIDDEN: usize = 420;
const ROOM: usize = 8192;
/// The elements that self_test/network.cuh sends.
const SELF_TEST_COUNT: usize = 256;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Sum(Method),
    /// With the epilogue that needs both row statistics.
    Fused(Method),
    /// The same with a sharded residual.
    Sharded(Method),
    /// A sharded residual with only the norm, which replaces the input.
    ShardedInPlace(Method),
    /// A MoE finalize that only copies the input, and then the norm.
    AfterExperts(Method),
    Gather,
    Scatter,
    /// From the last rank.
    Broadcast,
    /// To the last rank.
    Reduce,
    AllToAll,
    /// With its counts on the device.
    AllToAllV,
    /// Each rank sends two messages to one, and receives two from another.
    Ring,
    /// By the kernel, or by copies.
    Session {
        copies: bool,
    },
    /// After a user's put to the next domain, or a store to the next rank.
    Barrier(BarrierMode),
    /// A user's sum, by the `signal` and `wait` of symheap.cuh.
    OwnKernel,
    /// The known-answer test of the network.
    SelfTest,
}

#[derive(Clone, Copy, Debug)]
pub struct Scenario {
    pub kind: Kind,
    pub symmetric: bool,
    /// Gives each rank's symmetric operands another place.
    pub is_pooled: bool,
    pub ranks: usize,
    pub domain_size: usize,
    pub switch: bool,
    /// Multiplies the first call's size, so that it takes several rounds or chunks.
    pub scale: usize,
    /// How many ranks have operands off a 16-byte boundary, which the fast path does not take.
    pub skewed_ranks: usize,
    /// Makes the second call empty, so that no data keeps its ranks together.
    pub has_empty_call: bool,
    /// The grid that an all-reduce asks for.
    pub blocks: Option<u32>,
    pub chunk_vectors: Option<u32>,
    pub scratch_bytes: usize,
    /// How data should cross the network, if not as the cost model says.
    pub rail: Option<&'static str>,
    pub resident_blocks: usize,
    /// With 64, a block can hold a row in its registers.
    pub block_threads: u32,
    pub edit: Option<[&'static str; 3]>,
}

/// Instrumented headers, and the site in them that is left out.
#[derive(Clone, Copy, Default)]
pub struct Mutant {
    pub headers: &'static [(String, String)],
    pub removed: Option<u32>,
}

pub struct Outcome {
    /// The first race, deadlock or wrong result.
    pub failure: Option<String>,
    pub sites_reached: BTreeSet<u32>,
}

/// The memory of one call.
#[derive(Clone, Copy)]
struct Operands<'a> {
    input: DeviceSlice<'a, f32>,
    output: DeviceSlice<'a, f32>,
    /// What lies at and behind the input.
    pool: DeviceSlice<'a, f32>,
    /// These two are the call's alone, so they can be checked after the last call.
    result: DeviceSlice<'a, f32>,
    /// An epilogue's norm, and behind it a scale for each row.
    norm: DeviceSlice<'a, f32>,
}

/// The memory that only some kinds of call use.
struct Extras<'a> {
    zeros: DeviceSlice<'a, f32>,
    quant: DeviceSlice<'a, f32>,
    /// A count for each rank.
    ones: DeviceSlice<'a, i64>,
    /// Symmetric: a flag for each rank, then a counter.
    flags: DeviceSlice<'a, u64>,
    sessions: Option<SessionBuffer<'a>>,
}

impl Scenario {
    pub fn of(kind: Kind, symmetric: bool) -> Self {
        Self {
            kind,
            symmetric,
            is_pooled: false,
            ranks: 3,
            domain_size: 3,
            switch: false,
            scale: 1,
            skewed_ranks: 0,
            has_empty_call: false,
            blocks: None,
            chunk_vectors: None,
            scratch_bytes: 256 << 10,
            rail: None,
            resident_blocks: 3,
            block_threads: 32,
            edit: None,
        }
    }

    pub fn across(self, domains: usize, domain_size: usize) -> Self {
        Self { ranks: domains * domain_size, domain_size, ..self }
    }

    pub fn by(self, rail: &'static str) -> Self {
        Self { rail: Some(rail), ..self }
    }

    /// The first race, deadlock or wrong result under any of `seeds`.
    pub fn first_failure(self, seeds: Range<u64>) -> Option<String> {
        self.outcome(seeds, Mutant::default()).failure
    }

    /// # Panics
    /// If a kernel does not compile.
    pub fn outcome(self, seeds: Range<u64>, mutant: Mutant) -> Outcome {
        let device = SimulatedDevice {
            chunk_vectors: self.chunk_vectors,
            headers: mutant.headers,
            block_threads: self.block_threads,
            switch: self.switch,
            edit: self.edit,
            ..Default::default()
        };
        let builder = simulator().domain_size(self.domain_size).simulated_device(device);
        let adversary = Adversary::new(self.ranks, self.resident_blocks).without(mutant.removed);
        let preference = self.rail.map(|text| text.parse().unwrap()).unwrap_or_default();
        let options = |usual: CommunicatorBuilder| {
            let usual = usual.scratch_bytes(self.scratch_bytes);
            usual.rail_preference(preference).multicast_slices(self.switch)
        };
        let by_rank = job_with_options(self.ranks, builder, options, |rank| {
            self.run(rank, &adversary, seeds.clone()).unwrap()
        });
        let failure = by_rank.into_iter().next().flatten();
        Outcome { failure, sites_reached: adversary.sites_reached() }
    }

    fn run(self, rank: &Rank, adversary: &Adversary, seeds: Range<u64>) -> Result<Option<String>> {
        let (stream, room) = (&rank.stream, ROOM * self.scale);
        let (symmetric, ordinary) =
            (rank.world.alloc::<f32>(2 * room)?, rank.runtime.alloc::<f32>(2 * room)?);
        let pool = if self.symmetric { symmetric.as_slice() } else { ordinary.as_slice() };
        let pool = pool.slice(usize::from(rank.number < self.skewed_ranks)..)?;
        let pool = if self.is_pooled { pool.as_pooled().slice(8 * rank.number..)? } else { pool };
        let [inputs, results, norms, zeros, quant] =
            [4, 4, 4, 1, 1].map(|rooms| rank.runtime.alloc::<f32>(rooms * room));
        let (inputs, results, norms, zeros, quant) = (inputs?, results?, norms?, zeros?, quant?);
        let flags = rank.world.alloc::<u64>(self.ranks + 1)?;
        let ones = rank.runtime.alloc::<i64>(self.ranks)?;
        stream.upload(&ones, &vec![1; self.ranks])?;
        stream.fill(&zeros, 0)?;
        stream.fill(flags.as_slice(), 0)?;
        let sessions = matches!(self.kind, Kind::Session { .. })
            .then(|| rank.communicator.session_buffer(SessionBuffer::bytes_for(1, [4 * room]), 1));
        let extras = Extras {
            zeros: zeros.as_slice(),
            quant: quant.as_slice(),
            ones: ones.as_slice(),
            flags: flags.as_slice(),
            sessions: sessions.transpose()?,
        };
        let mut calls = Vec::new();
        for (start, count) in (0..).step_by(room).zip(self.counts()) {
            let [taken, given] = self.sizes(count);
            let operands = Operands {
                input: pool.slice(..taken)?,
                output: pool.slice(room..room + given)?,
                pool,
                result: results.as_slice().slice(start..start + given)?,
                norm: norms.as_slice().slice(start..start + given + given / HIDDEN)?,
            };
            calls.push((inputs.as_slice().slice(start..start + taken)?, operands));
        }

        let graph = stream.capture(|| {
            calls.iter().try_for_each(|&(source, operands)| {
                stream.copy(operands.input, source)?;
                self.queue(rank, operands, &extras)
            })
        })?;
        for seed in seeds {
            let key = |call: usize| 4 * seed as usize + call;
            for (call, &(source, _)) in calls.iter().enumerate() {
                stream.upload(source, &integers(key(call), rank.number, source.len()))?;
            }
            if let Err(finding) = adversary.replay(rank.number, &graph, seed) {
                return Ok(Some(finding));
            }
            let mut wrong = None;
            for (call, &(source, operands)) in calls.iter().enumerate() {
                let expected = self.expected(key(call), rank.number, source.len());
                let is_right = stream.download(operands.result)? == expected
                    && self.has_right_norm(
                        &stream.download(operands.norm)?,
                        key(call),
                        source.len(),
                    );
                wrong = wrong.or((!is_right).then_some(call));
            }
            if let Some(call) = rank.world.host_all_gather(wrong)?.into_iter().flatten().next() {
                return Ok(Some(format!("seed {seed}: wrong result in call {call}")));
            }
        }
        Ok(None)
    }

    fn counts(self) -> [usize; 4] {
        let [first, second, third, fourth] = COUNTS;
        [first * self.scale, if self.has_empty_call { 0 } else { second }, third, fourth]
    }

    /// Of a call's input and output.
    fn sizes(self, count: usize) -> [usize; 2] {
        match self.kind {
            Kind::Gather | Kind::Session { .. } => [count, self.ranks * count],
            Kind::Scatter => [self.ranks * count, count],
            Kind::AllToAll | Kind::AllToAllV => [self.ranks * count; 2],
            Kind::Fused(_) | Kind::Sharded(_) | Kind::ShardedInPlace(_) | Kind::AfterExperts(_) => {
                [count.next_multiple_of(HIDDEN); 2]
            }
            Kind::SelfTest => [SELF_TEST_COUNT; 2],
            _ => [count; 2],
        }
    }

    fn expected(self, key: usize, rank: usize, taken: usize) -> Vec<f32> {
        match self.kind {
            Kind::Sharded(_) | Kind::ShardedInPlace(_) => {
                let each = (taken / HIDDEN).div_ceil(self.ranks) * HIDDEN;
                let sums = sum_of_integers(key, self.ranks, taken).into_iter().enumerate();
                sums.map(|(at, sum)| if at / each == rank { sum } else { 0.0 }).collect()
            }
            Kind::Sum(_) | Kind::Fused(_) | Kind::AfterExperts(_) | Kind::OwnKernel => {
                sum_of_integers(key, self.ranks, taken)
            }
            Kind::Gather | Kind::Session { .. } => {
                (0..self.ranks).flat_map(|own| integers(key, own, taken)).collect()
            }
            Kind::Scatter => {
                let slice = taken / self.ranks;
                sum_of_integers(key, self.ranks, taken)[rank * slice..][..slice].into()
            }
            Kind::Broadcast => integers(key, self.ranks - 1, taken),
            Kind::Reduce if rank + 1 == self.ranks => sum_of_integers(key, self.ranks, taken),
            Kind::Reduce => vec![0.0; taken],
            Kind::AllToAll | Kind::AllToAllV => {
                let slice = taken / self.ranks;
                let from = |own| integers(key, own, taken)[rank * slice..][..slice].to_vec();
                (0..self.ranks).flat_map(from).collect()
            }
            Kind::Barrier(_) | Kind::SelfTest | Kind::Ring => {
                integers(key, (rank + self.ranks - self.stride()) % self.ranks, taken)
            }
        }
    }

    fn has_right_norm(self, norm: &[f32], key: usize, count: usize) -> bool {
        let sums = || sum_of_integers(key, self.ranks, count);
        match self.kind {
            Kind::Fused(_) | Kind::Sharded(_) => is_norm_of(norm, &sums()),
            Kind::AfterExperts(_) | Kind::ShardedInPlace(_) => is_norm_of(&norm[..count], &sums()),
            _ => true,
        }
    }

    /// To the rank that gets this one's data, where only one does.
    fn stride(self) -> usize {
        if self.ranks > self.domain_size { self.domain_size + 1 } else { 1 }
    }

    fn queue(self, rank: &Rank, operands: Operands, extras: &Extras) -> Result<()> {
        let Rank { communicator, stream, .. } = rank;
        let Operands { input, output, result, norm, .. } = operands;
        let sum = |method| {
            let call = AllReduce::new(input, output).method(method).pdl(true);
            self.blocks.map_or(call, |blocks| call.blocks(blocks))
        };
        let plain_norm = || -> Result<_> {
            let (zeros, count) = (extras.zeros, input.len());
            let epilogue = Epilogue::new(zeros.slice(..count)?, zeros.slice(..HIDDEN)?);
            Ok(epilogue.weight_bias(1.0).norm_out(norm.slice(..count)?))
        };
        match self.kind {
            Kind::Sum(method) => communicator.all_reduce(&sum(method), stream).map(drop),
            Kind::AfterExperts(method) => {
                let tokens = extras.zeros.slice(..input.len() / HIDDEN)?;
                let experts = Experts::new(extras.zeros.slice(..HIDDEN)?, tokens.cast()?, tokens);
                let epilogue = plain_norm()?.moe_finalize(experts.shared_out(input));
                let call = sum(method).with_operands(extras.quant.slice(..input.len())?, output);
                communicator.all_reduce(&call.epilogue(epilogue), stream).map(drop)
            }
            Kind::Fused(method) | Kind::Sharded(method) => {
                let is_sharded = matches!(self.kind, Kind::Sharded(_));
                if is_sharded {
                    stream.fill(output, 0)?;
                }
                let epilogue = (plain_norm()?.sharded_residual(is_sharded))
                    .quant_out(Format::DynamicFp8, extras.quant.as_bytes())
                    .scale_out(norm.slice(input.len()..)?.as_bytes());
                communicator.all_reduce(&sum(method).epilogue(epilogue), stream).map(drop)
            }
            Kind::ShardedInPlace(method) => {
                stream.fill(output, 0)?;
                let epilogue = plain_norm()?.sharded_residual(true).norm_out(input);
                communicator.all_reduce(&sum(method).epilogue(epilogue), stream)?;
                stream.copy(norm.slice(..input.len())?, input)
            }
            Kind::OwnKernel => return own_sum(rank, operands, extras.flags),
            Kind::SelfTest => return self.self_test(rank, operands),
            Kind::Gather => communicator.all_gather(input, output, stream),
            Kind::Scatter => communicator.reduce_scatter(input, output, stream),
            Kind::Broadcast => communicator.broadcast(input, output, self.ranks - 1, stream),
            Kind::Reduce => {
                stream.fill(output, 0)?;
                communicator.reduce(input, output, self.ranks - 1, Reduction::Sum, stream)
            }
            Kind::AllToAll => communicator.all_to_all(input, output, stream),
            Kind::AllToAllV => {
                let counts = Counts::DeviceRows(extras.ones, input.len() / self.ranks);
                communicator.all_to_all_v(input, counts, output, counts, stream)
            }
            Kind::Ring => {
                let [next, previous] = [self.stride(), self.ranks - self.stride()]
                    .map(|distance| (rank.number + distance) % self.ranks);
                let cut = input.len() / 12 * 4;
                let ring = [
                    Transfer::send(input.slice(..cut)?, next),
                    Transfer::send(input.slice(cut..)?, next),
                    Transfer::recv(output.slice(..cut)?, previous),
                    Transfer::recv(output.slice(cut..)?, previous),
                ];
                communicator.transfer(&ring, stream)
            }
            Kind::Session { copies } => {
                let buffer = extras.sessions.as_ref().unwrap();
                buffer.set_overlap_from(if copies { 0 } else { usize::MAX });
                let session = buffer.open(stream)?;
                stream.copy(result, session.all_gather(input)?.wait()?.as_slice())?;
                return session.end();
            }
            Kind::Barrier(mode) => {
                self.send(rank, input, output)?;
                communicator.barrier(mode, stream)?;
                stream.copy(result, output)?;
                return communicator.barrier(mode, stream);
            }
        }?;
        stream.copy(result, output)?;
        stream.fill(output, 0x7b)
    }

    /// Between barriers, since the kernel needs its flag cleared and leaves its put in flight.
    fn self_test(self, rank: &Rank, Operands { pool, result, .. }: Operands) -> Result<()> {
        let Rank { communicator, stream, world, .. } = rank;
        let part = |nth: usize| pool.slice(nth * SELF_TEST_COUNT..(nth + 1) * SELF_TEST_COUNT);
        let (seen, flag) = (part(2)?, part(3)?);
        let pes = [self.stride(), self.ranks - self.stride()]
            .map(|distance| world.pe_of((rank.number + distance) % self.ranks) as u64);
        let arguments = KernelArgs::new().pointer(pool).value(pes).value(u64::MAX);
        let kernel = world.network_kernel("#include \"self_test/network.cuh\"", "test_network")?;
        stream.fill(flag, 0)?;
        communicator.barrier(BarrierMode::Flat, stream)?;
        // SAFETY: the arguments are its `NetworkTestArgs`, and the pool holds all four parts.
        unsafe { kernel.launch(stream, LaunchShape::new(1, 32), &arguments) }?;
        stream.copy(result, seen)?;
        communicator.barrier(BarrierMode::Flat, stream)
    }

    /// A put that nobody waits for.
    fn send(self, rank: &Rank, input: DeviceSlice<f32>, output: DeviceSlice<f32>) -> Result<()> {
        const SOURCE: &str = r#"#include "symheap.cuh"
            using namespace symheap;
            struct Args { Window to; Vec *own, *from; u64 vectors, peer, is_far; };
            SYMHEAP_KERNEL(send, Args, 32) {
              if (!args.is_far) return put({args.to}, args.peer, args.from, args.vectors);
              put_signal(args.own, args.from, args.vectors, (u64*)(args.own + 1024), 1, args.peer);
            }"#;
        let fields = [
            input.len() / 4,
            (rank.number + self.stride()) % self.ranks,
            (self.ranks > self.domain_size).into(),
        ];
        let arguments = KernelArgs::new()
            .window(output)?
            .pointer(output)
            .pointer(input)
            .value(fields.map(|field| field as u64));
        // SAFETY: the arguments are its `Args`, and the pool has room for the flag behind the output.
        unsafe {
            rank.world.kernel(SOURCE, "send")?.launch(
                &rank.stream,
                LaunchShape::new(1, 32),
                &arguments,
            )
        }
    }
}

fn own_sum(rank: &Rank, operands: Operands, flags: DeviceSlice<u64>) -> Result<()> {
    const SOURCE: &str = r#"#include "symheap.cuh"
        using namespace symheap;
        struct Args { Watch watch; Window input, output, flags; Vec* result; u64 rank, vectors; };
        SYMHEAP_DEVICE bool meet(const Args& args, u64 step) {
          const View flags{args.flags};
          for (u32 peer = 0; peer < kRanks; ++peer) signal(flags, args.rank, peer, step);
          for (u32 peer = 0; peer < kRanks; ++peer)
            if (!wait(args.watch, flags.on<u64>(args.rank, peer), peer, step)) return false;
          return true;
        }
        SYMHEAP_KERNEL(sum, Args, 32) {
          u64* const counter = View{args.flags}.on<u64>(args.rank, kRanks);
          const u64 steps = load_scalar<u64>(counter);
          const Range all = {0, u32(args.vectors)};
          if (!meet(args, steps + 1)) return;
          transform(all.part(args.rank, all.end / kRanks + 1),
                    Multicast::load_reduce<F32>(View{args.input}), Multicast::store(View{args.output}));
          if (!meet(args, steps + 2)) return;
          get(args.result, View{args.output}, args.rank, all.end);
          if (threadIdx.x == 0) store_scalar(counter, steps + 2);
        }"#;
    let arguments = KernelArgs::new()
        .watch(&rank.communicator)
        .window(operands.input)?
        .window(operands.output)?
        .window(flags)?
        .pointer(operands.result)
        .value([rank.number, operands.input.len() / 4].map(|field| field as u64));
    let kernel = rank.world.kernel(SOURCE, "sum")?;
    // SAFETY: the arguments are its `Args`, and its three operands are of one length.
    unsafe { kernel.launch(&rank.stream, LaunchShape::new(1, 32), &arguments) }
}

/// Whether `found` is the RMS norm of each row of `sums`, followed by each row's FP8 scale. A row's
/// statistics pass through shared memory, where a race shows only as a wrong value.
fn is_norm_of(found: &[f32], sums: &[f32]) -> bool {
    const LARGEST_FP8: f32 = 448.0;
    let (mut norms, mut scales) = (Vec::new(), Vec::new());
    for row in sums.chunks(HIDDEN) {
        let root = (row.iter().map(|x| x * x).sum::<f32>() / HIDDEN as f32).sqrt();
        norms.extend(row.iter().map(|x| x / root));
        scales.push(row.iter().map(|x| x.abs()).fold(0.0, f32::max) / root / LARGEST_FP8);
    }
    let expected = norms.into_iter().chain(scales);
    expected.zip(found).all(|(expected, found)| (found - expected).abs() <= 1e-4 * expected.abs())
}
