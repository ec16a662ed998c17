//! `stress apply`: one collective on tensors from a file.

use std::path::PathBuf;

use clap::Args;
use serde_json::json;
use symheap::{AllReduce, Plan};

use crate::{
    cli::{MethodChoice, values::MAX_BYTES},
    failure::{Failure, Outcome, evidence},
    files,
    oracle::{Tolerance, host::Inputs},
    session::{Rank, Session},
    tensor_file::{self, HostTensor, TensorFile},
};

/// Outputs reach rank 0 in pieces, because every rank receives what all of them send.
const GATHER_BYTES: usize = 1 << 20;

#[derive(Debug, Args)]
pub struct ApplyArgs {
    /// Holds `input` of shape [ranks, ...], in BF16, F16 or F32
    #[arg(long, value_name = "IN.safetensors")]
    input: PathBuf,
    /// Gets `output`, of the same shape
    #[arg(long, value_name = "OUT.safetensors")]
    output: PathBuf,
}

pub fn run(args: &ApplyArgs, session: &mut Session) -> Outcome {
    let [MethodChoice::One(method)] = session.common.method[..] else {
        return Err(Failure::Usage("apply runs one method, so --method must name just one".into()));
    };
    let file = TensorFile::open(&args.input)?;
    let tensor = file.tensor("input")?;
    let inputs = split_by_rank(&tensor, session.job.size()).map_err(|why| file.bad(why))?;
    if args.output.canonicalize().is_ok_and(|out| args.input.canonicalize().is_ok_and(|i| i == out))
    {
        return Err(Failure::Usage("--output is the input file, which would be lost".into()));
    }
    if session.job.rank() == 0 {
        files::check_writable(&args.output)?;
    }

    let own = inputs.ranks[session.job.rank()];
    let rank = session.start(2 * own.len(), 0)?;
    let Rank { communicator, stream, .. } = &rank;
    session.prepare_methods(communicator, &[tensor.dtype])?;
    let world = communicator.group();
    let (input, output) = (world.alloc::<u8>(own.len())?, world.alloc::<u8>(own.len())?);
    world.vote("upload its input", stream.upload(&input, own))?;
    let call = AllReduce::new(
        input.as_slice().typed(tensor.dtype)?,
        output.as_slice().typed(tensor.dtype)?,
    );
    let plan = communicator.all_reduce(&call.method(method), stream)?;
    communicator.synchronize(stream)?;
    session.record(&plan, communicator);
    let sums = stream.download(&output)?;

    let all = gather_on_rank_0(&rank, &sums)?;
    let written = match world.rank() {
        0 => tensor_file::write(&args.output, "output", tensor.dtype, &tensor.shape, &all),
        _ => Ok(()),
    };
    // A wrong output is written too: someone will want to look at it.
    let checked = check(&rank, &inputs, &sums, &plan);
    written.and(checked)?;
    session.report.calls_checked = 1;
    session.console.say(format_args!("Wrote {}.", args.output.display()));
    Ok(())
}

fn split_by_rank<'a>(tensor: &HostTensor<'a>, ranks: usize) -> Result<Inputs<'a>, String> {
    if tensor.shape.first() != Some(&ranks) {
        let shape = &tensor.shape;
        return Err(format!(
            "`input` has shape {shape:?}, but its first axis must be the number of ranks, {ranks}"
        ));
    }
    let bytes = tensor.bytes.len() / ranks;
    if bytes > MAX_BYTES {
        return Err(format!("`input` has {bytes} bytes a rank, and the limit is 16 GiB"));
    }
    let slices = (0..ranks).map(|rank| &tensor.bytes[rank * bytes..][..bytes]);
    Ok(Inputs { dtype: tensor.dtype, ranks: slices.collect() })
}

fn gather_on_rank_0(rank: &Rank, own: &[u8]) -> Outcome<Vec<u8>> {
    let world = rank.communicator.group();
    let mut all = vec![0; if world.rank() == 0 { own.len() * world.size() } else { 0 }];
    let step = GATHER_BYTES.div_ceil(world.size());
    for (at, piece) in own.chunks(step).enumerate() {
        let pieces = world.host_all_gather(piece.to_vec())?;
        for (of_rank, piece) in all.chunks_mut(own.len()).zip(pieces) {
            of_rank[at * step..][..piece.len()].copy_from_slice(&piece);
        }
    }
    Ok(all)
}

fn check(rank: &Rank, inputs: &Inputs, sums: &[u8], plan: &Plan) -> Outcome {
    let world = rank.communicator.group();
    let first_wrong = inputs.wrong_in(sums, Tolerance::of(plan, inputs.dtype, world.size())).next();
    // Ranks take different times over a large file, which the set-up deadline allows for.
    world.vote("check its output", Ok(()))?;
    let by_rank = world.host_all_gather(first_wrong)?;
    let Some(index) = by_rank.iter().flatten().next() else { return Ok(()) };
    let culprits: Vec<usize> = (0..world.size()).filter(|&rank| by_rank[rank].is_some()).collect();
    let method = plan.method();
    let message = format!("{method} is wrong on rank(s) {culprits:?}, first at index {index}");
    let evidence = evidence(&json!({ "method": method, "index": index }));
    Err(Failure::wrong_output(culprits, 0, message, evidence))
}
