//! `--reference`: a second opinion on each output, from another library.

use approx::abs_diff_eq;
use clap::ValueEnum;
use serde_json::json;
use symheap::{DeviceBuffer, Dtype, Result};

use crate::{
    libraries::{Library, Mpi, Nccl},
    oracle::{
        device::Oracle,
        host,
        tolerance::Tolerance,
        trial::{Data, Trial},
    },
    support::{
        context::{Context, Rank},
        failure::{Failure, Outcome, evidence},
    },
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Choice {
    Nccl,
    Mpi,
}

pub struct Reference<'a> {
    name: &'static str,
    library: Box<dyn Library + 'a>,
    buffer: DeviceBuffer<u8>,
}

impl<'a> Reference<'a> {
    /// Collective.
    pub fn open(
        choice: Choice,
        rank: &'a Rank,
        context: &Context,
        max_bytes: usize,
    ) -> Result<Self> {
        let (name, library): (_, Box<dyn Library>) = match choice {
            Choice::Nccl => ("NCCL", Box::new(Nccl::open(rank, false)?)),
            Choice::Mpi => ("MPI", Box::new(Mpi::open(rank, context)?)),
        };
        let buffer = rank.communicator.group().vote("allocate", rank.runtime.alloc(max_bytes))?;
        context.console.say(format_args!("Results are also checked against {name}."));
        Ok(Self { name, library, buffer })
    }

    /// Compares the output of `trial`, which was call number `call`. Collective.
    pub fn compare(&self, oracle: &Oracle, trial: &Trial, call: u64) -> Outcome {
        let (world, stream) = (oracle.rank.communicator.group(), &oracle.rank.stream);
        let (dtype, count) = (trial.input.dtype(), trial.input.count());
        let sum_by_library = |input: &[u8]| -> Result<Vec<f32>> {
            let operand = self.buffer.as_slice().slice(..input.len())?;
            stream.upload(operand, input)?;
            world.watched(self.name, || {
                self.library.all_reduce(operand.typed(dtype)?, operand.typed(dtype)?)?;
                Ok(host::to_floats(dtype, &stream.download(operand)?))
            })
        };
        let input = oracle.input(trial, world.rank(), 0..count)?;
        let theirs = sum_by_library(&input)?;
        let magnitudes = host::to_floats(dtype, &input).into_iter().map(f32::abs);
        let magnitudes = sum_by_library(&host::from_floats(dtype, magnitudes))?;
        let ours = host::to_floats(dtype, &stream.download(trial.output.as_bytes())?);

        let slack = if trial.data == Data::Integers { 0.0 } else { slack(dtype, world.size()) };
        let differs = (0..count).find(|&i| !agree(ours[i], theirs[i], slack * magnitudes[i]));
        let by_rank = world.host_all_gather(differs.map(|i| (i, ours[i], theirs[i])))?;
        let Some((index, ours, theirs)) = by_rank.iter().flatten().next() else { return Ok(()) };
        let name = self.name;
        Err(Failure::wrong_output(
            (0..world.size()).filter(|&rank| by_rank[rank].is_some()).collect(),
            call,
            format!("call {call} gave {ours} at index {index}, but {name} gave {theirs}"),
            evidence(&json!({ "reference": name, "index": index })),
        ))
    }
}

/// Either side may round after every addition, and so may the sum of the magnitudes.
fn slack(dtype: Dtype, ranks: usize) -> f32 {
    3.0 * Tolerance::slack(dtype, ranks, ranks as u32) as f32
}

fn agree(ours: f32, theirs: f32, bound: f32) -> bool {
    match (ours.is_finite(), theirs.is_finite()) {
        // Libraries may flush subnormals.
        (true, true) => {
            abs_diff_eq!(ours, theirs, epsilon = bound + f32::from(half::f16::MIN_POSITIVE))
        }
        _ => ours == theirs || (ours.is_nan() && theirs.is_nan()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn outputs_agree_only_within_the_bound_and_in_kind() {
        assert!(
            agree(1.0, 1.1, 0.2) && agree(f32::NAN, f32::NAN, f32::NAN) && agree(0.0, -0.0, 0.0)
        );
        assert!(!agree(1.0, 2.0, 0.0) && !agree(1.0, f32::NAN, 9.0));
        assert!(!agree(f32::INFINITY, f32::NEG_INFINITY, f32::INFINITY));
    }
}
