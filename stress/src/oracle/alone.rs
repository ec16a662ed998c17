//! Whether a GPU adds correctly when no other takes part. In a collective, one rank's wrong sum
//! reaches all the others, so only this can tell who made it.

use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use symheap::{Backend, Dtype, KernelArgs, Result};

use super::{
    host::{self, Inputs},
    task::grid,
};
use crate::support::{
    context::Rank,
    suspect::{Charge, Problem},
};

/// A fault may strike only now and then.
const LAUNCHES: usize = 40;
const VECTOR_BYTES: usize = 16;

/// A charge against each GPU that gets sums wrong. Collective.
pub fn test_sums(rank: &Rank, seed: u64) -> Result<Vec<Charge>> {
    let world = rank.communicator.group();
    let own = world.vote("add alone", wrong_launches(rank, seed))?;
    let charge = |(rank, wrong): (usize, usize)| {
        let summary = format!(
            "On its own, with no other rank involved, it got sums wrong in {wrong} of {LAUNCHES} kernels."
        );
        let mut charge = Charge::against_gpu(rank, Problem::Corrupt, summary);
        let facts = [("wrong_kernels", wrong), ("kernels", LAUNCHES)];
        charge.facts.extend(facts.map(|(name, number)| (name.into(), number.into())));
        charge
    };
    let by_rank = world.host_all_gather(own)?.into_iter().enumerate();
    Ok(by_rank.filter(|&(_, wrong)| wrong > 0).map(charge).collect())
}

fn wrong_launches(rank: &Rank, seed: u64) -> Result<usize> {
    let Rank { runtime, communicator, stream } = rank;
    let kernel = communicator.group().kernel(include_str!("alone.cu"), "add_alone")?;
    let vectors = if runtime.backend() == Backend::Sim { 16 } else { 2048 };
    let bytes = known_sums(vectors, seed);
    let (table, wrong) = (runtime.alloc::<u8>(bytes.len())?, runtime.alloc::<u64>(LAUNCHES)?);
    stream.upload(&table, &bytes)?;
    stream.fill(&wrong, 0)?;
    for launch in 0..LAUNCHES {
        let count = wrong.as_slice().slice(launch..)?;
        let arguments = KernelArgs::new().pointer(&table).pointer(count).value(vectors as u64);
        // SAFETY: the arguments are alone.cu's `Args`, and both buffers outlive the download.
        unsafe { kernel.launch(stream, grid(rank), &arguments) }?;
    }
    Ok(stream.download(&wrong)?.into_iter().filter(|&sums| sums > 0).count())
}

/// alone.cu's `table`.
fn known_sums(vectors: usize, seed: u64) -> Vec<u8> {
    let mut random = ChaCha8Rng::seed_from_u64(seed);
    let of_type = |dtype: Dtype| {
        let count = vectors * VECTOR_BYTES / dtype.size();
        let terms = [(); 3].map(|()| {
            host::from_floats(dtype, (0..count).map(|_| random.random_range(-100.0..100.0)))
        });
        let sums = [2, 3].map(|used| {
            Inputs { dtype, ranks: terms[..used].iter().map(Vec::as_slice).collect() }
                .ordered_sums()
        });
        [terms.concat(), sums.concat()].concat()
    };
    [Dtype::Bf16, Dtype::Fp16, Dtype::Fp32].map(of_type).concat()
}
