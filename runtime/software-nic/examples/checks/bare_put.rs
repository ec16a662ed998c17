//! Times puts and nothing else: the floor for a collective that sends as much. Every rank sends to
//! the next host at once, and its next put waits for the one that it gets. It relies on puts that
//! land in order, so it is not for a hostile NIC.

use anyhow::{Result, ensure};
use symheap::{BarrierMode, KernelArgs, LaunchShape, MpiBootstrap, Runtime};

use crate::Rank;

/// The all-reduces whose least traffic is timed, after one small put.
const MESSAGE_BYTES: [usize; 3] = [1 << 20, 4 << 20, 32 << 20];
const SMALL_BYTES: usize = 8 << 10;
const PUTS: usize = 100;
const VECTOR_WORDS: usize = 2;

/// Each vector of the source holds its number, and each put starts a line further on, so that its
/// last vector tells it from the others.
const SOURCE: &str = r#"#include "symheap.cuh"
    using namespace symheap;
    struct Args { Vec *from, *to; u64* elapsed_ns; u64 vectors, puts, next, previous; };
    SYMHEAP_KERNEL(relay, Args, 32) {
      u64* const last = reinterpret_cast<u64*>(args.to + args.vectors - 1);
      const u64 start = now_ns();
      for (u32 n = 1; n <= args.puts; ++n) {
        put_each(1, [&](u32) {
          return Put{true, args.to, args.from + 8 * n, u32(args.vectors), nullptr, 0, u32(args.next)};
        });
        const u64 expected = args.vectors - 1 + 8 * n;
        const auto has_landed = [&] {
          return test_signal(last, expected, args.previous) || load_flag<Order::kRelaxed>(last) > expected;
        };
        if (threadIdx.x == 0) idle_for(1000000000, has_landed);
        if (!__syncthreads_and(threadIdx.x != 0 || has_landed())) return;
      }
      if (threadIdx.x == 0) store_scalar(args.elapsed_ns, now_ns() - start);
    }"#;

pub fn run(mpi: &MpiBootstrap) -> Result<()> {
    let rank = Rank::start(mpi, Runtime::builder(), 4 << 20, None)?;
    let (hosts, rails) = rank.world.shape();
    let least = MESSAGE_BYTES.map(|bytes| 2 * (bytes - bytes / hosts) / rails);
    for bytes in [SMALL_BYTES].into_iter().chain(least) {
        let micros = time(&rank, bytes.div_ceil(16))?;
        let rate = bytes as f64 / micros / 1e3;
        rank.say(format_args!("A put of {bytes} bytes takes {micros:.2} us: {rate:.1} GB/s"));
    }
    Ok(rank.runtime.destroy()?)
}

/// One put's time on the slowest rank, in microseconds.
fn time(Rank { runtime, world, communicator, stream }: &Rank, vectors: usize) -> Result<f64> {
    let source = Vec::from_iter((0..(vectors + 8 * PUTS) as u64).flat_map(|n| [n; VECTOR_WORDS]));
    let (from, to) = (world.alloc::<u64>(source.len())?, world.alloc::<u64>(source.len())?);
    let (elapsed, kernel) = (runtime.alloc::<u64>(1)?, world.network_kernel(SOURCE, "relay")?);
    let (ranks, rails) = (world.size(), world.shape().1);
    let [next, previous] =
        [rails, ranks - rails].map(|far| world.pe_of((world.rank() + far) % ranks));
    let arguments = KernelArgs::new()
        .pointer(from.as_slice())
        .pointer(to.as_slice())
        .pointer(elapsed.as_slice())
        .value([vectors, PUTS, next, previous].map(|field| field as u64));
    stream.upload(&from, &source)?;
    stream.fill(&to, 0)?;
    stream.fill(&elapsed, 0)?;
    communicator.barrier(BarrierMode::Hybrid, stream)?;
    // SAFETY: the arguments are its `Args`, and both buffers have room for the last put.
    unsafe { kernel.launch(stream, LaunchShape::new(1, 32), &arguments) }?;
    communicator.barrier(BarrierMode::Hybrid, stream)?;
    communicator.synchronize(stream)?;
    let all = world.host_all_gather(stream.download(&elapsed)?[0])?;
    ensure!(!all.contains(&0), "a put did not land");
    from.free().and(to.free())?;
    Ok(all.into_iter().max().unwrap_or(0) as f64 / PUTS as f64 / 1e3)
}
