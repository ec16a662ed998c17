//! A few calls of one kind in a graph, between copies that overwrite their operands as soon as they may.

use symheap::{
    AllReduce, BarrierMode, DeviceSlice, Epilogue, Format, KernelArgs, LaunchShape, Method, Result,
    SessionBuffer,
    testing::{Adversary, SimulatedDevice},
};

use crate::harness::{Rank, integers, job_with_scratch, simulator, sum_of_integers};

/// Elements in each call: small ones between large, so that grids and buffer copies change.
const COUNTS: [usize; 4] = [420, 12, 420, 132];
const HIDDEN: usize = 420;
const ROOM: usize = 8192;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Sum(Method),
    /// With the epilogue that needs both row statistics.
    Fused(Method),
    Gather,
    Scatter,
    /// By the kernel, or by copies.
    Session {
        copies: bool,
    },
    /// After a user's put to the next domain, or a store to the next rank.
    Barrier(BarrierMode),
}

#[derive(Clone, Copy, Debug)]
pub struct Scenario {
    pub kind: Kind,
    pub symmetric: bool,
    pub ranks: usize,
    pub domain_size: usize,
    pub switch: bool,
    /// Multiplies the first call's size, so that it takes several rounds or chunks.
    pub scale: usize,
    /// How many ranks have operands off a 16-byte boundary, which the express form does not take.
    pub skewed_ranks: usize,
    pub resident_blocks: usize,
    /// With 64, a block can hold a row in its registers.
    pub block_threads: u32,
    pub edit: Option<[&'static str; 3]>,
}

impl Scenario {
    pub fn of(kind: Kind, symmetric: bool) -> Self {
        Self {
            kind,
            symmetric,
            ranks: 3,
            domain_size: 3,
            switch: false,
            scale: 1,
            skewed_ranks: 0,
            resident_blocks: 3,
            block_threads: 32,
            edit: None,
        }
    }

    pub fn across(self, domains: usize, domain_size: usize) -> Self {
        Self { ranks: domains * domain_size, domain_size, ..self }
    }

    /// The first race, deadlock or wrong result under any of `seeds`.
    pub fn first_failure(self, seeds: std::ops::Range<u64>) -> Option<String> {
        let device = SimulatedDevice {
            block_threads: self.block_threads,
            switch: self.switch,
            edit: self.edit,
            ..Default::default()
        };
        let builder = simulator().domain_size(self.domain_size).simulated_device(device);
        let adversary = Adversary::new(self.ranks, self.resident_blocks);
        let by_rank = job_with_scratch(self.ranks, builder, 256 << 10, |rank| {
            self.run(rank, &adversary, seeds.clone()).unwrap()
        });
        by_rank.into_iter().next().flatten()
    }

    fn run(
        self,
        rank: &Rank,
        adversary: &Adversary,
        seeds: std::ops::Range<u64>,
    ) -> Result<Option<String>> {
        let (stream, room) = (&rank.stream, ROOM * self.scale);
        let (symmetric, ordinary) =
            (rank.world.alloc::<f32>(2 * room)?, rank.runtime.alloc::<f32>(2 * room)?);
        let pool = if self.symmetric { symmetric.as_slice() } else { ordinary.as_slice() };
        let pool = pool.slice(usize::from(rank.number < self.skewed_ranks)..)?;
        let (inputs, results) =
            (rank.runtime.alloc::<f32>(4 * room)?, rank.runtime.alloc::<f32>(4 * room)?);
        let extras = rank.runtime.alloc::<f32>(3 * room)?;
        stream.fill(&extras, 0)?;
        let sessions = rank.communicator.session_buffer(SessionBuffer::bytes_for(1, [4 * room]), 1);
        let sessions = matches!(self.kind, Kind::Session { .. }).then_some(sessions?);
        let calls = || {
            (0..).zip(COUNTS).map(|(call, count)| {
                (call, self.sizes(if call == 0 { count * self.scale } else { count }))
            })
        };

        let graph = stream.capture(|| {
            calls().try_for_each(|(call, [taken, given])| {
                let (input, output) = (pool.slice(..taken)?, pool.slice(room..room + given)?);
                let result = results.as_slice().slice(call * room..)?.slice(..given)?;
                stream.copy(input, inputs.as_slice().slice(call * room..)?.slice(..taken)?)?;
                self.queue(rank, [input, output, result], extras.as_slice(), sessions.as_ref())
            })
        })?;
        for seed in seeds {
            let key = |call: usize| 4 * seed as usize + call;
            for (call, [taken, _]) in calls() {
                stream.upload(
                    inputs.as_slice().slice(call * room..)?.slice(..taken)?,
                    &integers(key(call), rank.number, taken),
                )?;
            }
            if let Err(finding) = adversary.replay(rank.number, &graph, seed) {
                return Ok(Some(finding));
            }
            let mut wrong = None;
            for (call, [taken, given]) in calls() {
                let found =
                    stream.download(results.as_slice().slice(call * room..)?.slice(..given)?)?;
                wrong = wrong
                    .or((found != self.expected(key(call), rank.number, taken)).then_some(call));
            }
            if let Some(call) = rank.world.host_all_gather(wrong)?.into_iter().flatten().next() {
                return Ok(Some(format!("seed {seed}: wrong result in call {call}")));
            }
        }
        Ok(None)
    }

    /// Of a call's input and output.
    fn sizes(self, count: usize) -> [usize; 2] {
        match self.kind {
            Kind::Gather | Kind::Session { .. } => [count, self.ranks * count],
            Kind::Scatter => [self.ranks * count, count],
            Kind::Fused(_) => [count.next_multiple_of(HIDDEN); 2],
            _ => [count; 2],
        }
    }

    fn expected(self, key: usize, rank: usize, taken: usize) -> Vec<f32> {
        match self.kind {
            Kind::Sum(_) | Kind::Fused(_) => sum_of_integers(key, self.ranks, taken),
            Kind::Gather | Kind::Session { .. } => {
                (0..self.ranks).flat_map(|own| integers(key, own, taken)).collect()
            }
            Kind::Scatter => sum_of_integers(key, self.ranks, taken)
                .chunks(taken / self.ranks)
                .nth(rank)
                .unwrap()
                .into(),
            Kind::Barrier(_) => {
                integers(key, (rank + self.ranks - self.stride()) % self.ranks, taken)
            }
        }
    }

    /// To the rank that gets this one's data before a barrier.
    fn stride(self) -> usize {
        if self.ranks > self.domain_size { self.domain_size + 1 } else { 1 }
    }

    fn queue(
        self,
        rank: &Rank,
        [input, output, result]: [DeviceSlice<f32>; 3],
        extras: DeviceSlice<f32>,
        sessions: Option<&SessionBuffer>,
    ) -> Result<()> {
        let Rank { communicator, stream, .. } = rank;
        let sum = |method| AllReduce::new(input, output).method(method).pdl(true);
        match self.kind {
            Kind::Sum(method) => communicator.all_reduce(&sum(method), stream).map(drop),
            Kind::Fused(method) => {
                let [zeros, quant, scales] = [0, 1, 2].map(|at| {
                    extras.slice(at * extras.len() / 3..).unwrap().slice(..input.len()).unwrap()
                });
                let epilogue = Epilogue::new(zeros, zeros.slice(..HIDDEN)?)
                    .quant_out(Format::DynamicFp8, quant.as_bytes());
                communicator
                    .all_reduce(
                        &sum(method).epilogue(epilogue.scale_out(scales.as_bytes())),
                        stream,
                    )
                    .map(drop)
            }
            Kind::Gather => communicator.all_gather(input, output, stream),
            Kind::Scatter => communicator.reduce_scatter(input, output, stream),
            Kind::Session { copies } => {
                let buffer = sessions.unwrap();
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
