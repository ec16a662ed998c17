//! Faults of other collective libraries that only a GPU can show. scripts/test-gpu runs it.
//!
//!     mpirun -np 2 target/release/examples/hazards

use std::time::Duration;

use symheap::{
    AllReduce, Backend, Bootstrap, DeviceSlice, Epilogue, Format, KernelArgs, LaunchShape, Method,
    MpiBootstrap, Result, Runtime,
};

const HIDDEN: usize = 512;
const COUNT: usize = 6 * HIDDEN;

fn values(rank: usize, count: usize) -> Vec<f32> {
    (0..count).map(|at| (1 + (at * 7 + rank) % 13) as f32).collect()
}

fn sums(ranks: usize, count: usize) -> Vec<f32> {
    let all: Vec<_> = (0..ranks).map(|rank| values(rank, count)).collect();
    (0..count).map(|at| all.iter().map(|own| own[at]).sum()).collect()
}

/// With PDL, every method must wait for a producer of its input, residual, gamma and scale.
fn a_late_producer(runtime: &Runtime) -> Result<()> {
    let (world, stream) = (runtime.world(), runtime.stream()?);
    let communicator = world.communicator().create()?;
    let len = 2 * COUNT + HIDDEN + 4;
    let (real, written) = (runtime.alloc::<f32>(len)?, runtime.alloc::<f32>(len)?);
    let (symmetric, ordinary) = (world.alloc::<f32>(len)?, runtime.alloc::<f32>(len)?);
    stream.upload(&real, &values(world.rank(), len))?;
    let load = |name| world.kernel(include_str!("hazards.cu"), name);
    let (late, early) = (load("copy_late")?, load("copy_early")?);
    let copy = |kernel: &symheap::Kernel, to: DeviceSlice<f32>, from: DeviceSlice<f32>, pdl| {
        let mut shape = LaunchShape::new(1, 128);
        shape.pdl = pdl;
        let arguments = KernelArgs::new().pointer(to).pointer(from).value(len as u64 / 4);
        // SAFETY: the arguments are `Args`, and both operands have `len` elements.
        unsafe { kernel.launch(&stream, shape, &arguments) }
    };
    let produce = |operands| {
        stream.fill(operands, 0xff).and_then(|()| copy(&late, operands, real.as_slice(), false))
    };

    if runtime.backend() == Backend::Cuda
        && runtime.topology().ranks()[world.rank()].device.sm >= 90
    {
        // Twice, since the first launch of a kernel can outlast the producer.
        for _ in 0..2 {
            produce(ordinary.as_slice())?;
            copy(&early, written.as_slice(), ordinary.as_slice(), true)?;
        }
        assert!(
            stream.download(&written)?[0].is_nan(),
            "kernels do not overlap, so nothing is tested"
        );
    } else if world.rank() == 0 {
        println!("NOT TESTED: kernels do not overlap here, so PDL has no effect");
    }

    let methods = Method::all().filter(|&method| communicator.why_unsupported(method).is_none());
    for (method, operands) in
        methods.flat_map(|m| [(m, symmetric.as_slice()), (m, ordinary.as_slice())])
    {
        let [input, residual] = [0, COUNT].map(|at| operands.slice(at..at + COUNT));
        let (gamma, scale) = (operands.slice(2 * COUNT..len - 4)?, operands.slice(len - 1..)?);
        let (output, quant) =
            (written.as_slice().slice(..COUNT)?, written.as_slice().slice(COUNT..)?);
        let epilogue =
            Epilogue::new(residual?, gamma).quant_out(Format::Fp8, quant.as_bytes()).scale(scale);
        let call = AllReduce::new(input?, output).method(method).epilogue(epilogue);
        communicator.prepare_calls(&[call])?;
        let run = |pdl| {
            stream.fill(&written, 0)?;
            produce(operands)?;
            communicator.all_reduce(&call.pdl(pdl), &stream)?;
            communicator.synchronize(&stream)?;
            stream.download(written.as_slice().cast::<u32>()?)
        };
        let in_order = run(false)?;
        assert!(in_order[..COUNT].iter().all(|&z| f32::from_bits(z) >= 2.0), "{method}");
        assert!(run(true)? == in_order, "{method} read something before its dependency wait");
    }
    communicator.destroy()
}

/// Each rank has another stream late, so calls start in different orders. One communicator must put
/// them back in order, and the full grids of two must fit on the GPU together.
fn crossed_streams(runtime: &Runtime) -> Result<()> {
    let world = runtime.world();
    let count = if runtime.backend() == Backend::Cuda { 1 << 20 } else { 1 << 10 };
    let (first, second) = (world.communicator().create()?, world.communicator().create()?);
    let streams = [runtime.stream()?, runtime.stream()?];
    let buffers = [world.alloc::<f32>(count)?, world.alloc::<f32>(count)?];
    let calls = buffers.each_ref().map(|own| AllReduce::in_place(own).method(Method::TwoShot));
    first.prepare_calls(&calls).and(second.prepare_calls(&calls))?;
    for communicators in [[&first, &first], [&first, &second]] {
        for (stream, buffer) in streams.iter().zip(&buffers) {
            stream.upload(buffer, &values(world.rank(), count))?;
        }
        streams[world.rank() % 2].sleep(Duration::from_millis(50))?;
        for at in 0..2 {
            communicators[at].all_reduce(&calls[at], &streams[at])?;
        }
        for at in 0..2 {
            communicators[at].synchronize(&streams[at])?;
            assert!(streams[at].download(&buffers[at])? == sums(world.size(), count));
        }
    }
    first.destroy().and(second.destroy())
}

fn run(bootstrap: impl Bootstrap + Clone + 'static) -> Result<()> {
    let builder = Runtime::builder().timeout(Duration::from_secs(10));
    let starter = builder.clone().init(bootstrap.clone())?;
    a_late_producer(&starter)?;
    // The second runtime joins a running NVSHMEM, and outlives the one that started it.
    let joiner = builder.clone().init(bootstrap.clone())?;
    starter.destroy()?;
    crossed_streams(&joiner)?;
    joiner.destroy()?;
    // The third starts it again.
    let again = builder.init(bootstrap.clone())?;
    crossed_streams(&again)?;
    if bootstrap.rank() == 0 {
        println!("No hazard showed (back end {})", again.backend());
    }
    again.destroy()
}

fn main() -> Result<()> {
    let mpi = MpiBootstrap::new()?;
    run(mpi.clone())?;
    mpi.finalize();
    Ok(())
}
