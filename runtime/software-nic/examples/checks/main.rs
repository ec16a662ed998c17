//! What only the software NIC can show. scripts/test-gpu runs each of these.
//!
//!     scripts/software-nic -np 4 --hostile checks ordering
//!     scripts/software-nic -np 8 --hosts 4 checks traffic
//!     scripts/software-nic -np 8 checks bare-put
//!     scripts/software-nic -np 4 --personality ibrc --stall-proxy rank=1,put=1,ms=9000 checks stalled-sum
//!     scripts/software-nic -np 4 --stall-proxy rank=1,put=1,ms=9000 checks stalled-packet
//!     scripts/software-nic -np 4 --stall-proxy rank=1,put=1,ms=9000 checks stalled-barrier

mod bare_put;
mod ordering;
mod stall;
mod traffic;

use anyhow::{Result, ensure};
use clap::{Parser, ValueEnum};
use symheap::{
    Backend, Bootstrap, Communicator, DeviceSlice, Group, Kernel, KernelArgs, LaunchShape,
    MpiBootstrap, Network, Runtime, RuntimeBuilder, Stream,
};

#[derive(Clone, Copy, ValueEnum)]
enum Check {
    /// The kernels pass, and fail without their fence, their quiet or their look at every word
    Ordering,
    /// The simulator counts the same puts and bytes as the NIC
    Traffic,
    /// A sum gives up on a proxy thread that does not answer
    StalledSum,
    /// So do the peers that await its packet
    StalledPacket,
    /// And a barrier
    StalledBarrier,
    /// Times puts alone
    BarePut,
}

#[derive(Parser)]
struct Cli {
    check: Check,
}

/// One rank, with a communicator over all.
struct Rank {
    runtime: Runtime,
    world: Group,
    communicator: Communicator,
    stream: Stream,
}

impl Rank {
    /// `rail` is a preference, as `stress --rail` takes it.
    fn start(
        mpi: &MpiBootstrap,
        builder: RuntimeBuilder,
        scratch_bytes: usize,
        rail: Option<&str>,
    ) -> Result<Self> {
        let runtime = builder.init(mpi.clone())?;
        let is_on_rig = *runtime.topology().network() == Network::SoftwareNic;
        ensure!(
            is_on_rig || runtime.backend() == Backend::Sim,
            "run this under scripts/software-nic"
        );
        let (world, stream) = (runtime.world(), runtime.stream()?);
        let rail = rail.map(str::parse).transpose().map_err(anyhow::Error::msg)?;
        let options = world.communicator().rail_preference(rail.unwrap_or_default());
        let communicator = options.scratch_bytes(scratch_bytes).create()?;
        Ok(Self { runtime, world, communicator, stream })
    }

    fn say(&self, line: impl std::fmt::Display) {
        if self.world.rank() == 0 {
            println!("{line}");
        }
    }
}

/// A put that nobody waits for, as another user of NVSHMEM might leave in flight before a barrier.
struct ForeignPut(Kernel);

impl ForeignPut {
    /// The 32-bit words that it sends. Its memory holds them, then room for a peer's, then a flag.
    const WORDS: usize = 256;

    fn new(rank: &Rank) -> Result<Self> {
        let source = r#"#include "symheap.cuh"
            using namespace symheap;
            struct Args { Vec* memory; u64 vectors, pe; };
            SYMHEAP_KERNEL(send, Args, 32) {
              Vec* const to = args.memory + args.vectors;
              put_signal(to, args.memory, args.vectors, (u64*)(to + args.vectors), 1, args.pe);
            }"#;
        Ok(Self(rank.world.network_kernel(source, "send")?))
    }

    /// The next rail of the next host, where no signal of the sender's barrier follows the put.
    fn receiver(world: &Group, sender: usize) -> usize {
        let (hosts, rails) = world.shape();
        (sender / rails + 1) % hosts * rails + (sender + 1) % rails
    }

    fn queue(&self, rank: &Rank, memory: DeviceSlice<u32>) -> Result<()> {
        let memory = memory.slice(..2 * Self::WORDS + 2)?;
        let pe = rank.world.pe_of(Self::receiver(&rank.world, rank.world.rank()));
        let arguments =
            KernelArgs::new().pointer(memory).value([Self::WORDS as u64 / 4, pe as u64]);
        // SAFETY: the arguments are its `Args`, and the memory has room for all three parts.
        Ok(unsafe { self.0.launch(&rank.stream, LaunchShape::new(1, 32), &arguments) }?)
    }
}

fn main() -> Result<()> {
    let (Cli { check }, mpi) = (Cli::parse(), MpiBootstrap::new()?);
    let outcome = match check {
        Check::Ordering => ordering::run(&mpi),
        Check::BarePut => bare_put::run(&mpi),
        Check::Traffic => traffic::run(&mpi),
        Check::StalledSum | Check::StalledPacket | Check::StalledBarrier => stall::run(&mpi, check),
    };
    if let Err(error) = outcome {
        eprintln!("FAIL on rank {}: {error:#}", mpi.rank());
        mpi.abort(1);
    }
    mpi.finalize();
    Ok(())
}
