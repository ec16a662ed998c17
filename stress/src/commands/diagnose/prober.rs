//! Runs rounds of probes on the device. probe.cu has the kernels.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use symheap::{
    Backend, DeviceBuffer, DeviceSlice, Error, Event, Kernel, KernelArgs, LaunchShape, Result,
    SymmetricBuffer,
};

use super::{
    cluster::{Cluster, Probe},
    readings::Reading,
};
use crate::{
    support::{context::Rank, failure::Failure, report::Reach},
    timing::timer::micros,
};

const SOURCE: &str = include_str!("probe.cu");
const ACROSS_DOMAINS: &str = concat!("#define ACROSS_DOMAINS\n", include_str!("probe.cu"));
const VECTOR_BYTES: usize = 16;
/// Each run of trips has one more before it, in which the partners only meet.
const TRIPS: usize = 9;
const BULK_TRIPS: usize = 3;
/// Of a kernel that is timed from the stream, the fastest of this many launches counts.
const LAUNCHES: usize = 5;

/// What one end of a probe saw.
#[derive(Default, Serialize, Deserialize)]
struct Side {
    /// probe.cu's `times`, without and with bulk data.
    trips_ns: Vec<i64>,
    bulk_trips_ns: Vec<i64>,
    empty_kernel: Duration,
    copy: Duration,
    wrong_words: u64,
    has_given_up: bool,
}

/// Why a round has no readings.
pub enum Halt {
    /// These probes ran into the timeout. That fails the communicator, so no more can run.
    Unanswered(Vec<Probe>),
    Failed(Failure),
}

impl<E: Into<Failure>> From<E> for Halt {
    fn from(failure: E) -> Self {
        Self::Failed(failure.into())
    }
}

pub struct Prober<'a> {
    rank: &'a Rank,
    cluster: &'a Cluster,
    /// The pattern that this rank sends, the place where its partner's lands, and the flag.
    memory: SymmetricBuffer<u8>,
    bulk_bytes: usize,
    is_bulk_timed: bool,
    times: DeviceBuffer<i64>,
    wrong: DeviceBuffer<u64>,
    events: [Event; 2],
    copy: Kernel,
    verify_and_clear: Kernel,
    bounce_in_domain: Kernel,
    bounce_across: Option<Kernel>,
    rounds: u64,
}

impl<'a> Prober<'a> {
    /// Bulk data is always sent and checked, but only timed if `is_bulk_timed`. Collective.
    pub fn new(
        rank: &'a Rank,
        cluster: &'a Cluster,
        bulk_bytes: usize,
        is_bulk_timed: bool,
    ) -> Result<Self> {
        let Rank { runtime, communicator, stream } = rank;
        let world = communicator.group();
        let memory = world.alloc(2 * bulk_bytes + VECTOR_BYTES)?;
        runtime.send_puts_at_once();
        let create = || {
            let across = || world.network_kernel(ACROSS_DOMAINS, "bounce");
            let prober = Self {
                rank,
                cluster,
                memory,
                bulk_bytes,
                is_bulk_timed,
                times: runtime.alloc(1 + TRIPS)?,
                wrong: runtime.alloc(1)?,
                events: [runtime.event()?, runtime.event()?],
                copy: world.kernel(SOURCE, "copy")?,
                verify_and_clear: world.kernel(SOURCE, "verify_and_clear")?,
                bounce_in_domain: world.kernel(SOURCE, "bounce")?,
                bounce_across: (cluster.domains.len() > 1).then(across).transpose()?,
                rounds: 0,
            };
            stream.fill(&prober.memory, 0)?;
            let (fill, source) = (world.kernel(SOURCE, "fill")?, prober.source()?.address());
            prober.launch_bulk(&fill, source, bulk_bytes, world.rank())?;
            stream.synchronize().map(|()| prober)
        };
        world.vote("prepare its probes", create())
    }

    /// A reading for each probe of `round`, which run side by side. Collective.
    pub fn run(&mut self, round: &[Probe]) -> Result<Vec<Reading>, Halt> {
        let world = self.rank.communicator.group();
        let own = round.iter().find(|probe| probe.contains(world.rank()));
        let side = match own.map_or(Ok(Side::default()), |&probe| self.take_part(probe)) {
            Err(Error::Timeout(_)) => Ok(Side { has_given_up: true, ..Side::default() }),
            side => side,
        };
        self.rounds += 1;
        // No rank goes on before all have cleared their landing place.
        let sides = world.host_all_gather(world.vote("probe", side)?)?;
        let is_unanswered = |probe: &Probe| probe.ranks().any(|rank| sides[rank].has_given_up);
        if round.iter().any(is_unanswered) {
            return Err(Halt::Unanswered(round.iter().copied().filter(is_unanswered).collect()));
        }
        Ok(round.iter().map(|&probe| self.reading(probe, &sides)).collect())
    }

    fn reading(&self, probe: Probe, sides: &[Side]) -> Reading {
        let [server, partner] = probe.ends().map(|rank| &sides[rank]);
        let (latency_us, bulk_us) = match self.cluster.reach(probe) {
            Reach::Gpu => (micros(server.empty_kernel), micros(server.copy)),
            Reach::Link => (
                one_way_us(&server.trips_ns, &partner.trips_ns),
                micros(server.copy.max(partner.copy)),
            ),
            Reach::Network => (
                one_way_us(&server.trips_ns, &partner.trips_ns),
                one_way_us(&server.bulk_trips_ns, &partner.bulk_trips_ns),
            ),
        };
        Reading {
            latency_us,
            bulk_us: self.is_bulk_timed.then_some(bulk_us),
            wrong_words: probe.ranks().map(|rank| sides[rank].wrong_words).sum(),
        }
    }

    fn take_part(&self, probe: Probe) -> Result<Side> {
        let Rank { communicator, stream, .. } = self.rank;
        let own = communicator.group().rank();
        let (partner, reach, mut side) =
            (probe.other(own), self.cluster.reach(probe), Side::default());
        if reach != Reach::Network {
            let landing = self.on_peer(self.landing()?, partner);
            let launches = if self.is_bulk_timed { LAUNCHES } else { 1 };
            side.copy = self.fastest_copy(landing, self.bulk_bytes, launches)?;
        }
        if reach == Reach::Gpu {
            side.empty_kernel = self.fastest_copy(0, 0, LAUNCHES)?;
        } else {
            // Its first signal also says that the partner's copy has landed.
            side.trips_ns = self.bounce(probe, 0, TRIPS, VECTOR_BYTES)?;
        }
        if reach == Reach::Network {
            let trips = if self.is_bulk_timed { BULK_TRIPS } else { 0 };
            side.bulk_trips_ns = self.bounce(probe, 1, trips, self.bulk_bytes)?;
        }
        stream.fill(&self.wrong, 0)?;
        let landing = self.landing()?.address();
        self.launch_bulk(&self.verify_and_clear, landing, self.bulk_bytes, partner)?;
        Ok(Side { wrong_words: stream.download(&self.wrong)?[0], ..side })
    }

    /// The stream is held while each is queued, so that the host is out of the measurement.
    fn fastest_copy(&self, to: u64, bytes: usize, launches: usize) -> Result<Duration> {
        let (stream, [start, end]) = (&self.rank.stream, &self.events);
        (0..launches).try_fold(Duration::MAX, |fastest, _| {
            let hold = stream.hold(Duration::from_secs(1))?;
            stream.record(start)?;
            self.launch_bulk(&self.copy, to, bytes, 0)?;
            stream.record(end)?;
            drop(hold);
            Ok(fastest.min(end.since(start)?))
        })
    }

    /// The times of `trips`, in the round's first or second `turn`.
    fn bounce(&self, probe: Probe, turn: u64, trips: usize, bytes: usize) -> Result<Vec<i64>> {
        let Rank { communicator, stream, .. } = self.rank;
        let world = communicator.group();
        let (partner, flag) = (probe.other(world.rank()), self.flag()?);
        let (kernel, peer_flag) = match &self.bounce_across {
            Some(across) if self.cluster.reach(probe) == Reach::Network => (across, 0),
            _ => (&self.bounce_in_domain, self.on_peer(flag, partner)),
        };
        let serves = usize::from(probe.ends()[0] == world.rank());
        let (pe, peer) = (world.pe_of(partner), communicator.peer_number(partner)?);
        let arguments = (KernelArgs::new().watch(communicator).pointer(flag).value(peer_flag))
            .pointer(self.landing()?)
            .pointer(self.source()?)
            .pointer(&self.times)
            .value((2 * self.rounds + turn) * (1 + TRIPS as u64))
            .value([bytes / VECTOR_BYTES, 1 + trips, serves, pe, peer].map(|word| word as u32));
        let shape = LaunchShape::new(1, self.grid().threads);
        // SAFETY: the arguments are `BounceArgs`, `bytes` fit both places, and `times` has the trips.
        unsafe { kernel.launch(stream, shape, &arguments) }?;
        communicator.synchronize(stream)?;
        stream.download(self.times.as_slice().slice(1..1 + trips)?)
    }

    /// `to` is a source or a landing place, here or on a peer. `author` is the rank whose pattern it is.
    fn launch_bulk(&self, kernel: &Kernel, to: u64, bytes: usize, author: usize) -> Result<()> {
        let arguments = (KernelArgs::new().value(to).pointer(self.source()?).pointer(&self.wrong))
            .value([bytes / VECTOR_BYTES, author].map(|word| word as u64));
        // SAFETY: the arguments are `BulkArgs`, and each such place has at least `bytes`.
        unsafe { kernel.launch(&self.rank.stream, self.grid(), &arguments) }
    }

    fn grid(&self) -> LaunchShape {
        match self.rank.runtime.backend() {
            Backend::Sim => LaunchShape::new(1, 1),
            _ => LaunchShape::new(4 * self.rank.communicator.max_blocks(), 512),
        }
    }

    fn source(&self) -> Result<DeviceSlice<'_, u8>> {
        self.memory.as_slice().slice(..self.bulk_bytes)
    }

    fn landing(&self) -> Result<DeviceSlice<'_, u8>> {
        self.memory.as_slice().slice(self.bulk_bytes..2 * self.bulk_bytes)
    }

    fn flag(&self) -> Result<DeviceSlice<'_, u8>> {
        self.memory.as_slice().slice(2 * self.bulk_bytes..)
    }

    /// Where `peer`, of this domain, has what this rank has at `place`.
    fn on_peer(&self, place: DeviceSlice<'_, u8>, peer: usize) -> u64 {
        let start = self.memory.peer_address(peer).expect("a domain maps all its members");
        start + (place.address() - self.memory.as_slice().address())
    }
}

/// Half of the median trip. Each trip is a lower bound, as probe.cu explains, so it may be negative.
fn one_way_us(server_ns: &[i64], partner_ns: &[i64]) -> f64 {
    let mut trips = Vec::from_iter(server_ns.iter().zip(partner_ns).map(|(all, held)| all - held));
    trips.sort_unstable();
    trips.get(trips.len() / 2).map_or(0.0, |&trip| trip.max(0) as f64 / 2e3)
}

#[cfg(test)]
mod tests {
    use symheap_kernels::{Cache, Compiler, Fabric, Nvrtc, NvshmemFiles, NvshmemLinker, Program};

    use super::*;

    #[test]
    fn the_probes_compile_for_a_gpu() {
        let nvrtc = Nvrtc::new(90).expect("this test needs NVRTC");
        let linker = NvshmemFiles::find((3, 4)).and_then(|files| NvshmemLinker::new(90, &files));
        let linker = linker.expect("this test needs NVSHMEM");
        let alone = include_str!("../../oracle/alone.cu");
        let cases: [(&dyn Compiler, _); 3] =
            [(&nvrtc, alone), (&nvrtc, SOURCE), (&linker, ACROSS_DOMAINS)];
        for (compiler, source) in cases {
            let program = Program::new("probes", source, 8, Fabric::Emulated);
            assert!(Cache::from_environment().get(compiler, &program).unwrap().path.is_file());
        }
    }

    #[test]
    fn a_few_disturbed_trips_do_not_change_the_time() {
        let server = [9_000, 900_000, 8_000, 1_000, 8_500];
        assert_eq!(one_way_us(&server, &[1_000, 500, 1_000, 700_000, 500]), 4.0);
        assert_eq!(one_way_us(&[100], &[900]), 0.0);
    }
}
