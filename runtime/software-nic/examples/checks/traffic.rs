//! Makes the same calls on the GPU and on the simulator, and compares what each rank sent.

use std::sync::atomic::Ordering::Relaxed;

use anyhow::{Result, ensure};
use software_nic::MeetingPlace;
use symheap::{
    AllReduce, Backend, BarrierMode, DeviceSlice, Dtype, Method, MpiBootstrap, Runtime,
    testing::SimulatedDevice,
};

use crate::Rank;

/// Small, so that the longest message takes several rounds.
const SCRATCH_BYTES: usize = 2 << 20;
const COUNTS: [usize; 4] = [0, 2048, 50_001, 300_000];

#[derive(Clone, Copy, Debug)]
enum Call {
    Sum(Method, usize),
    Gather(usize),
    Scatter(usize),
    Barrier(BarrierMode),
}

impl Call {
    fn all() -> Vec<Self> {
        let sums = Method::all().flat_map(|method| COUNTS.map(|count| Self::Sum(method, count)));
        let slices = COUNTS.into_iter().flat_map(|n| [Self::Gather(n / 8), Self::Scatter(n / 8)]);
        sums.chain(slices)
            .chain([BarrierMode::Hybrid, BarrierMode::Flat].map(Self::Barrier))
            .collect()
    }

    /// When it returns, every rank has received all that was sent.
    fn run(self, rank: &Rank, memory: DeviceSlice<f32>) -> symheap::Result<()> {
        let Rank { world, communicator, stream, .. } = rank;
        let (input, output) =
            (memory.slice(..memory.len() / 2)?, memory.slice(memory.len() / 2..)?);
        match self {
            Self::Sum(method, count) => {
                let call = AllReduce::new(input.slice(..count)?, output.slice(..count)?);
                communicator.all_reduce(&call.method(method), stream).map(drop)
            }
            Self::Gather(count) => communicator.all_gather(
                input.slice(..count)?,
                output.slice(..count * world.size())?,
                stream,
            ),
            Self::Scatter(count) => communicator.reduce_scatter(
                input.slice(..count * world.size())?,
                output.slice(..count)?,
                stream,
            ),
            Self::Barrier(mode) => communicator.barrier(mode, stream),
        }?;
        communicator.synchronize(stream)?;
        world.host_all_gather(()).map(drop)
    }
}

/// The bytes, the puts and the signals that this rank sends in each call, as `count` gives them for one.
fn traffic(
    rank: &Rank,
    count: impl Fn(&dyn Fn() -> symheap::Result<()>) -> Result<[u64; 3]>,
) -> Result<Vec<[u64; 3]>> {
    let memory = rank.world.alloc::<f32>(2 * COUNTS[3] * rank.world.size().div_ceil(8))?;
    rank.communicator.prepare(&Vec::from_iter(Method::all()), &[Dtype::Fp32])?;
    rank.communicator.prepare_collectives(&[Dtype::Fp32])?;
    Call::all().into_iter().map(|call| count(&|| call.run(rank, memory.as_slice()))).collect()
}

pub fn run(mpi: &MpiBootstrap) -> Result<()> {
    let gpu = Rank::start(mpi, Runtime::builder(), SCRATCH_BYTES, None)?;
    let place = MeetingPlace::find()?;
    let rings = place.rings(&place.options()?)?;
    let counts = &rings[gpu.world.pe_of(gpu.world.rank())].counts;
    let so_far = || [&counts.bytes, &counts.puts, &counts.signals].map(|count| count.load(Relaxed));
    let on_rig = traffic(&gpu, |call| {
        let before = so_far();
        call()?;
        Ok([0, 1, 2].map(|at| so_far()[at] - before[at]))
    })?;
    // The same grid gives the same plan.
    let device =
        SimulatedDevice { multiprocessors: gpu.communicator.max_blocks(), ..Default::default() };
    gpu.runtime.destroy()?;

    let builder = Runtime::builder().backend(Backend::Sim).simulated_device(device);
    let sim = Rank::start(mpi, builder, SCRATCH_BYTES, None)?;
    let simulated = traffic(&sim, |call| {
        let network = sim.runtime.count_traffic(call)?.unwrap_or_default().network;
        // A signal that follows no data is no put to NVSHMEM.
        let puts = if network.bytes > 0 { network.messages } else { 0 };
        Ok([network.bytes, puts, network.signals])
    })?;
    for ((call, on_rig), simulated) in Call::all().iter().zip(&on_rig).zip(&simulated) {
        ensure!(
            on_rig == simulated,
            "{call:?}: the NIC saw {on_rig:?}, the simulator {simulated:?}"
        );
    }
    let [bytes, puts, signals] = [0, 1, 2].map(|at| on_rig.iter().map(|own| own[at]).sum::<u64>());
    ensure!(bytes > 0, "nothing was sent");
    sim.world.host_all_gather(())?;
    sim.say(format_args!(
        "The counts agree on every rank in {} calls; rank 0 sent {bytes} bytes, {puts} puts and {signals} signals",
        on_rig.len()
    ));
    Ok(sim.runtime.destroy()?)
}
