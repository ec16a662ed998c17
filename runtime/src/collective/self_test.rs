//! Known-answer tests of the switch and the network, which no test machine of ours has.
//! kernels/cuda/self_test has their kernels.

use std::time::Duration;

use half::{bf16, f16};
use symheap_kernels::{
    Program,
    abi::{VECTOR_BYTES, WARP_LANES},
};

use crate::{
    group::Group,
    memory::DeviceSlice,
    process::Moment,
    stream::KernelArgs,
    types::{Backend, Error, LaunchShape, Multicast, Result, Rounding},
};

/// A NaN with a payload, -0, a subnormal and an ordinary value: a store must keep every bit.
const PATTERN: [u32; 4] = [0xffff_fffe, 0x8000_0000, 0x0000_0001, 0x3f80_0000];
const PUT_TIME: Duration = Duration::from_secs(5);

/// The first element of each 16-bit type's terms, by its byte: the bits of a power of two whose
/// neighbour above is 2 away, and of 1.5. Their sum is the neighbour if it is rounded.
const ROUNDING_PROBES: [(usize, [u16; 2]); 2] = [
    (0, [bf16::from_f32_const(256.0).to_bits(), bf16::from_f32_const(1.5).to_bits()]),
    (512, [f16::from_f32_const(2048.0).to_bits(), f16::from_f32_const(1.5).to_bits()]),
];

/// What the switch's self-test found, if there is one. A network has no substitute, so its failure is
/// an error. Collective. A rank tries its network once in a job, and each of its multicast groups.
pub(super) fn once(
    group: &Group,
    memory: DeviceSlice<'_, u8>,
) -> Result<Option<Result<Rounding, String>>> {
    let (context, domain) = (group.context(), group.domain().members());
    let known = &context.self_tests;
    let crosses = group.shape().0 > 1
        && (context.backend == Backend::Sim || context.topology.spans_hosts(group.members()));
    let has_switch = group.multicast() == Multicast::Hardware;
    if !crosses && !has_switch {
        return Ok(None);
    }
    let network_works = known.lock().network_works;
    let own = (network_works, known.lock().switches.get(domain).cloned());
    let all = group.exchange().vote("recall its self-tests", Ok(own))?;
    if crosses && !all.iter().all(|(works, _)| *works) {
        if let Some(why) = network(group, memory)? {
            return Err(Error::Unsupported(format!("the network failed its self-test: {why}")));
        }
        known.lock().network_works = true;
    }
    let recalled: Option<Vec<_>> = all.into_iter().map(|(_, switch)| switch).collect();
    // The worst counts, as in the test itself.
    let found = match recalled.and_then(|all| all.into_iter().max()) {
        _ if !has_switch => return Ok(None),
        Some(worst) => worst,
        None => multicast(group, memory)?,
    };
    known.lock().switches.insert(domain.into(), found.clone());
    Ok(Some(found))
}

/// How the switch rounds, or what went wrong on the first rank where something did. `memory` is
/// symmetric. Collective.
fn multicast(group: &Group, memory: DeviceSlice<'_, u8>) -> Result<Result<Rounding, String>> {
    const PLACES: [usize; 5] = [0, 96, 192, 288, 384];
    let (rank, ranks) = (group.domain().rank(), group.domain().size());
    // Whole numbers whose sums are exact in every type.
    let in_all_types = |value: &dyn Fn(usize) -> usize| -> Vec<u8> {
        let values = |count| (0..count).map(|index| value(index) as f32);
        (values(256).flat_map(|x| bf16::from_f32(x).to_le_bytes()))
            .chain(values(256).flat_map(|x| f16::from_f32(x).to_le_bytes()))
            .chain(values(128).flat_map(f32::to_le_bytes))
            .collect()
    };
    let term = |rank: usize, index: usize| (rank + index) % 2 + index % 3;
    let mut start = in_all_types(&|index| term(rank, index));
    start.resize(PLACES[4] * VECTOR_BYTES, 0);
    let set = |bytes: &mut [u8], at: usize, bits: u16| {
        bytes[at..at + 2].copy_from_slice(&bits.to_le_bytes())
    };
    for (at, terms) in ROUNDING_PROBES {
        set(&mut start, at, terms.get(rank).copied().unwrap_or(0));
    }

    let arguments = KernelArgs::new().value(PATTERN).value(rank as u64).window(memory)?;
    // The struct's size is a multiple of a vector's.
    let arguments = if ranks % 2 == 1 { arguments.value(0u64) } else { arguments };
    let found =
        run(group, &Program::multicast_test(ranks), memory, &start, |launch| launch(&arguments))?;
    let mut sums = in_all_types(&|index| (0..ranks).map(|rank| term(rank, index)).sum());
    let mut rounding = Rounding::Nearest;
    for (at, [below, _]) in ROUNDING_PROBES {
        let is_truncated = found[PLACES[1] * VECTOR_BYTES + at..].starts_with(&below.to_le_bytes());
        set(&mut sums, at, if is_truncated { below } else { below + 1 });
        rounding = if is_truncated { Rounding::Truncated } else { rounding };
    }
    let expected = [
        ("load-reduce", sums),
        ("store", bytemuck::cast_slice(&PATTERN).repeat(ranks)),
        ("flag", (0..ranks as u64).flat_map(|rank| (!rank).to_le_bytes()).collect()),
    ];
    let wrong = expected
        .iter()
        .zip(&PLACES[1..])
        .find(|((_, bytes), at)| !found[*at * VECTOR_BYTES..].starts_with(bytes));
    let wrong = wrong.map(|((name, _), _)| format!("a multicast {name} gave a wrong answer"));
    let failure = first_failure(group, wrong)?;
    let roundings = group.exchange().vote("compare the switch's rounding", Ok(rounding))?;
    Ok(failure.map_or(Ok(roundings.into_iter().fold(rounding, Ord::max)), Err))
}

/// What went wrong with a put along the rail, on the first rank where something did. Collective.
fn network(group: &Group, memory: DeviceSlice<'_, u8>) -> Result<Option<String>> {
    const BYTES: usize = 64 * VECTOR_BYTES;
    const PROGRESS: usize = 3 * BYTES + size_of::<u64>();
    const COPIED: u8 = 2;
    let rail = group.rail()?;
    let own = rail.iter().position(|&rank| rank == group.rank()).unwrap_or(0);
    let [next, previous] =
        [1, rail.len() - 1].map(|step| group.members()[rail[(own + step) % rail.len()]]);
    let message =
        |rank: usize| Vec::from_iter((0..BYTES).map(|at| (at * 7 + rank + at / 256) as u8));
    let mut start = message(group.members()[group.rank()]);
    start.resize(3 * BYTES + VECTOR_BYTES, 0);

    let (context, limit) = (group.context(), PUT_TIME.min(group.context().timeout));
    let pes = [next, previous].map(|rank| context.heap.pe_of(rank) as u64);
    // A kernel's clock runs on while the job is suspended, so the host's decides when the time is up.
    let found = run(group, &Program::network_test(), memory, &start, |launch| {
        let (began, mut progress) = (Moment::now(), [0]);
        loop {
            let left_ns = limit.saturating_sub(began.elapsed()).as_nanos() as u64;
            launch(&KernelArgs::new().pointer(memory).value(pes).value(left_ns))?;
            // SAFETY: the byte lies within `start`, which `memory` holds.
            unsafe { context.service.download(&mut progress, memory.address() + PROGRESS as u64) }?;
            if progress == [COPIED] || began.elapsed() >= limit {
                return Ok(());
            }
        }
    })?;
    let deed = if found[PROGRESS] == COPIED { "arrived with wrong data" } else { "never arrived" };
    let is_wrong = found[2 * BYTES..3 * BYTES] != message(previous);
    first_failure(group, is_wrong.then(|| format!("a put from rank {previous} {deed}")))
}

/// Lets `drive` run one warp on `memory`, as often as it likes. `memory` holds `start` on all ranks
/// before any begins, and the result is what it holds once all have ended.
fn run(
    group: &Group,
    program: &Program,
    memory: DeviceSlice<'_, u8>,
    start: &[u8],
    drive: impl FnOnce(&dyn Fn(&KernelArgs) -> Result<()>) -> Result<()>,
) -> Result<Vec<u8>> {
    let (context, address) = (group.context(), memory.slice(..start.len())?.address());
    let mut found = vec![0; start.len()];
    // SAFETY: the memory is this long and unused, the kernel stays within it, and the arguments are its struct.
    unsafe {
        let prepared = context
            .service
            .upload(address, start)
            .and_then(|()| context.load(program, &program.name));
        let function = group.vote("prepare a self-test", prepared)?;
        let launch = |arguments: &KernelArgs| {
            context.service.launch(function, LaunchShape::new(1, WARP_LANES), arguments.words())?;
            context.service.synchronize()
        };
        let ran = group.watched("run a self-test", || drive(&launch));
        group.vote("run a self-test", ran)?;
        group.vote("read a self-test", context.service.download(&mut found, address))?;
    }
    Ok(found)
}

fn first_failure(group: &Group, own: Option<String>) -> Result<Option<String>> {
    let all = group.exchange().vote("finish a self-test", Ok(own))?;
    Ok(group
        .members()
        .iter()
        .zip(all)
        .find_map(|(rank, why)| Some(format!("on rank {rank}, {}", why?))))
}
