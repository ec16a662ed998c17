//! A kernel of the user's own on the symmetric heap: put, get, signal, wait and multicast.
//!
//!     cargo build --release --example own_kernel
//!     mpirun -np 4 target/release/examples/own_kernel

use symheap::{Bootstrap, KernelArgs, LaunchShape, Runtime};

const ELEMENTS: usize = 1024;

fn run(bootstrap: impl Bootstrap + 'static) -> symheap::Result<()> {
    let runtime = Runtime::builder().init(bootstrap)?;
    let (world, stream) = (runtime.world(), runtime.stream()?);
    let (rank, ranks) = (world.rank(), world.size());
    let communicator = world.communicator().create()?;
    let kernel = world.kernel(include_str!("own_kernel.cu"), "rotate_and_sum");
    let kernel = world.vote("compile the example", kernel)?;

    let values = world.alloc::<f32>(ELEMENTS)?;
    let inbox = world.alloc::<f32>(ELEMENTS)?;
    let sums = world.alloc::<f32>(ELEMENTS)?;
    let flags = world.alloc::<u64>(3 * ranks)?;
    let fetched = runtime.alloc::<f32>(ELEMENTS)?;
    let values_of = |rank| (0..ELEMENTS).map(|i| (i * (rank + 1)) as f32).collect::<Vec<_>>();
    stream.fill(&flags, 0)?;
    // The vote keeps a fast rank's first signal from being wiped by a slow rank's fill.
    world.vote("upload its values", stream.upload(&values, &values_of(rank)))?;

    let arguments = KernelArgs::new()
        .watch(&communicator)
        .window(&values)?
        .window(&inbox)?
        .window(&sums)?
        .window(&flags)?
        .pointer(&fetched)
        .value(1u64)
        .value(rank as u32)
        .value(ELEMENTS as u32 / 4);
    // SAFETY: the arguments follow `Args`, and each buffer is as long as the kernel assumes.
    unsafe { kernel.launch(&stream, LaunchShape::new(1, 128), &arguments) }?;
    communicator.synchronize(&stream)?;

    assert_eq!(stream.download(&inbox)?, values_of((rank + 2 * ranks - 2) % ranks));
    assert_eq!(stream.download(&sums)?, values_of(ranks * (ranks + 1) / 2 - 1));
    if rank == 0 {
        let (backend, multicast) = (runtime.backend(), world.multicast());
        println!("{ranks} ranks agree (back end {backend}, multicast {multicast})");
    }
    runtime.destroy()
}

fn main() -> symheap::Result<()> {
    let mpi = symheap::MpiBootstrap::new()?;
    run(mpi.clone())?;
    mpi.finalize();
    Ok(())
}

#[test]
fn runs_with_ranks_as_threads() {
    // A GPU takes one rank a process.
    let ranks = if symheap::Backend::detect() == symheap::Backend::Sim { 3 } else { 1 };
    std::thread::scope(|scope| {
        for bootstrap in symheap::ThreadBootstrap::world(ranks) {
            scope.spawn(|| run(bootstrap).unwrap());
        }
    });
}
