//! Times single gathers and reduce-scatters on a cold cache, beside NCCL and plain copies.

use symheap::{Backend, DeviceSlice, Dtype, Error, Result, SessionBuffer};

use super::{
    calls::{self, input_bytes},
    table::{self, Line},
};
use crate::{
    libraries::Nccl,
    oracle::{
        slices::{Contents, SliceOracle},
        trial::{Data, data_key},
    },
    support::{
        context::{Context, Rank},
        failure::Outcome,
        report::Row,
    },
    timing::timer::{Stopwatch, Timer, Timing},
};

/// A batch has the size of the single tensor, in this many.
const BATCH: usize = 4;
/// More than any GPU's L2.
const FLUSH_BYTES: usize = 256 << 20;
const ALIGNMENT: usize = 512;

#[derive(Clone, Copy)]
enum Contender {
    Session { is_in_place: bool, is_batched: bool },
    Nccl,
    NcclWindow,
    Copies,
}

const COLUMNS: [(&str, Contender); 7] = [
    ("single", Contender::Session { is_in_place: false, is_batched: false }),
    ("batched", Contender::Session { is_in_place: false, is_batched: true }),
    ("in_place", Contender::Session { is_in_place: true, is_batched: false }),
    ("in_place_batched", Contender::Session { is_in_place: true, is_batched: true }),
    ("nccl", Contender::Nccl),
    ("nccl_window", Contender::NcclWindow),
    ("copy", Contender::Copies),
];

pub fn session_bytes(ranks: usize, sizes: &[usize]) -> usize {
    sizes
        .iter()
        .max()
        .map_or(0, |&most| SessionBuffer::bytes_for(ranks, [most.div_ceil(BATCH); BATCH]))
}

struct Contest<'a> {
    rank: &'a Rank,
    oracle: &'a SliceOracle<'a>,
    buffer: &'a SessionBuffer<'a>,
    /// An input, and then room for all ranks'.
    ordinary: DeviceSlice<'a, u8>,
    nccl: Option<&'a Nccl<'a>>,
    window: Option<DeviceSlice<'a, u8>>,
}

pub fn run(
    context: &mut Context,
    rank: &Rank,
    oracle: &SliceOracle,
    buffer: &SessionBuffer,
    sizes: &[usize],
) -> Outcome {
    let (world, dtype) = (rank.communicator.group(), context.common.dtypes()[0]);
    let ranks = world.size();
    let room = (1 + ranks) * sizes.iter().max().unwrap_or(&0).next_multiple_of(ALIGNMENT * BATCH);
    let sharers = if context.report.shared_gpu { ranks } else { 1 };
    let flush_bytes = if context.backend == Backend::Sim { 0 } else { FLUSH_BYTES / sharers };
    let memory =
        world.vote("allocate its buffers", rank.runtime.alloc::<u8>(room + flush_bytes))?;
    let (ordinary, flush) = (memory.as_slice().slice(..room)?, memory.as_slice().slice(room..)?);
    let timer = Timer::new(rank)?;

    let nccl = world.watched("start NCCL", || Nccl::open(rank, true));
    let window = nccl
        .as_ref()
        .map_err(Error::clone)
        .and_then(|nccl| world.watched("start NCCL", || nccl.window(room)));
    for (name, failure) in [("nccl", nccl.as_ref().err()), ("nccl_window", window.as_ref().err())] {
        context.note_unavailable(name, failure)?;
    }
    context.report.versions.extend(nccl.iter().map(|nccl| ("nccl".into(), nccl.version())));
    let contest =
        Contest { rank, oracle, buffer, ordinary, nccl: nccl.as_ref().ok(), window: window.ok() };

    let mut lines = Vec::new();
    for (op, of) in [("all_gather", None), ("reduce_scatter", Some(dtype))] {
        for &size in sizes {
            let unit = BATCH * of.map_or(1, Dtype::size);
            let bytes = size / of.map_or(1, |_| ranks) / unit * unit;
            let key = data_key(context.common.seed, size as u64);
            let contents =
                Contents { dtype: of, data: Data::Random, key, bytes, is_foreign: false };
            let mut rows = Vec::new();
            for (at, (column, contender)) in COLUMNS.into_iter().enumerate() {
                let contents = Contents { key: key ^ (at as u64) << 56, ..contents };
                let timing =
                    world.watched(column, || contest.time(&timer, flush, contender, contents))?;
                oracle.judge(context, &format!("{op}, {column}, {size} bytes"), 0)?;
                let bus_share = (ranks - 1) as f64 / ranks as f64;
                let row = timing.map(|timing| timing.row(column, dtype, bytes * ranks, bus_share));
                let reduction = (op == "reduce_scatter").then_some("sum");
                let row = row.map(|row| Row { op, reduction, buffers: "session", ..row });
                context.report.results.extend(row.clone());
                rows.push(row);
            }
            lines.push(Line { op, size, rows });
            context.write_report()?;
        }
    }
    table::print(context, &COLUMNS.map(|column| column.0), &lines);
    context.say_unavailable();
    Ok(())
}

impl Contest<'_> {
    /// None if it cannot run.
    fn time(
        &self,
        timer: &Timer,
        flush: DeviceSlice<u8>,
        contender: Contender,
        contents: Contents,
    ) -> Outcome<Option<Timing>> {
        let time = |run: &dyn Fn(&Stopwatch) -> Result<()>| timer.time_cold(flush, run);
        let by_nccl = |memory: Option<DeviceSlice<u8>>| {
            self.nccl
                .zip(memory)
                .map(|(nccl, memory)| time(&|watch| self.run_nccl(watch, nccl, memory, contents)))
        };
        match contender {
            Contender::Nccl => by_nccl(Some(self.ordinary)),
            Contender::NcclWindow => by_nccl(self.window),
            Contender::Copies => contents
                .dtype
                .is_none()
                .then(|| time(&|watch| self.run_copies(watch, contents.bytes))),
            Contender::Session { is_in_place, is_batched } => {
                Some(time(&|watch| self.run_session(watch, contents, is_in_place, is_batched)))
            }
        }
        .transpose()
    }

    fn run_session(
        &self,
        watch: &Stopwatch,
        whole: Contents,
        is_in_place: bool,
        is_batched: bool,
    ) -> Result<()> {
        let (parts, ranks) =
            (if is_batched { BATCH } else { 1 }, self.rank.communicator.group().size());
        let part = |at| Contents {
            bytes: whole.bytes / parts,
            key: whole.key ^ (at as u64) << 52,
            ..whole
        };
        let tensors: Vec<Contents> = (0..parts).map(part).collect();
        let stride = input_bytes(&tensors[0], ranks).next_multiple_of(ALIGNMENT);
        let places =
            (0..parts).map(|at| self.ordinary.slice(at * stride..)).collect::<Result<Vec<_>>>()?;

        let session = self.buffer.open(&self.rank.stream)?;
        let inputs = calls::fill_inputs(
            self.oracle,
            &session,
            &tensors,
            (!is_in_place).then_some(&places),
            ranks,
        )?;
        watch.start()?;
        let results = calls::issue(&session, &whole, &inputs, is_batched)?()?;
        watch.stop()?;
        tensors
            .iter()
            .zip(results)
            .try_for_each(|(&contents, result)| self.oracle.check(contents, result, 0))?;
        session.end()
    }

    fn run_nccl(
        &self,
        watch: &Stopwatch,
        nccl: &Nccl,
        memory: DeviceSlice<u8>,
        contents: Contents,
    ) -> Result<()> {
        let bytes = input_bytes(&contents, self.rank.communicator.group().size());
        let (input, output) =
            (memory.slice(..bytes)?, memory.slice(bytes.next_multiple_of(ALIGNMENT)..)?);
        self.oracle.fill(contents, input)?;
        watch.start()?;
        match contents.dtype {
            None => nccl.all_gather(input, output),
            Some(dtype) => {
                nccl.reduce_scatter(input, output.slice(..contents.bytes)?.typed(dtype)?)
            }
        }?;
        watch.stop()?;
        self.oracle.check(Contents { is_foreign: true, ..contents }, output, 0)
    }

    /// What a gather writes, as plain copies on this rank's device.
    fn run_copies(&self, watch: &Stopwatch, bytes: usize) -> Result<()> {
        let slice = |at: usize| self.ordinary.slice(at * bytes..(at + 1) * bytes);
        watch.start()?;
        (1..=self.rank.communicator.group().size())
            .try_for_each(|at| self.rank.stream.copy(slice(at)?, slice(0)?))?;
        watch.stop()
    }
}
