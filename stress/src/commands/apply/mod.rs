//! `stress apply`: one collective on tensors from a file.

mod inputs;

use std::path::{Path, PathBuf};

use clap::{ArgAction, Args};
use inputs::{EpilogueInputs, Input};
use serde_json::json;
use symheap::{Dtype, Format, Method, Pattern, Plan, ScaleLayout};

use crate::{
    oracle::{
        collective::{CollectiveArgs, Kind},
        device::Oracle,
        epilogue::{self, ShardingArgs},
        host::Inputs,
        tolerance::Tolerance,
        trial::{BumpAllocator, Trial},
    },
    support::{
        context::{Context, Rank},
        failure::{Failure, Outcome, evidence},
        files,
        named_files::NamedFiles,
        tensor_file::{self, Entry, TensorFile},
        values::{self, MethodChoice},
    },
};

/// Outputs reach rank 0 in pieces, because every rank receives what all of them send.
const GATHER_BYTES: usize = 1 << 20;

#[derive(Debug, Args)]
pub struct ApplyArgs {
    /// Holds `input` of shape [ranks, ...], in a float or integer type. A fused pattern takes `input`
    /// [ranks, tokens, hidden], `residual` [tokens, hidden] and `gamma` [hidden]. A MoE finalize takes
    /// `expert_out`, `row_of`, `expert_weight` and perhaps `shared_out` in place of `input`
    #[arg(long, value_name = "IN.safetensors")]
    input: PathBuf,
    /// Gets what the pattern writes, each with a leading axis of ranks
    #[arg(long, value_name = "OUT.safetensors")]
    output: PathBuf,
    #[command(flatten)]
    collectives: CollectiveArgs,
    /// What an all-reduce writes
    #[arg(long, default_value = "kAllReduce", value_name = "P")]
    pattern: Pattern,
    #[command(flatten)]
    sharding: ShardingArgs,
    /// If false, ordered methods round after each addition
    #[arg(long, default_value = "true", action = ArgAction::Set, value_parser = values::boolean, value_name = "true|false")]
    fp32_acc: bool,
    /// Added to the mean square
    #[arg(long, default_value_t = 1e-6, allow_negative_numbers = true, value_name = "X")]
    eps: f32,
    /// Added to gamma
    #[arg(long, default_value_t = 0.0, allow_negative_numbers = true, value_name = "X")]
    weight_bias: f32,
    /// FP8 divides by it; FP4's scales are multiplied by it
    #[arg(long, default_value_t = 1.0, allow_negative_numbers = true, value_name = "X")]
    scale: f32,
    /// Elements that share an FP8 group scale: 8, 16, 32, 64 or 128
    #[arg(long, default_value_t = 128, value_name = "N")]
    group_size: usize,
    /// Where the scales of FP4 and MXFP8 lie
    #[arg(long, default_value = "128x4", value_name = "128x4|8x4|linear")]
    scale_layout: ScaleLayout,
}

impl ApplyArgs {
    pub fn files(&self) -> NamedFiles {
        NamedFiles::default().reads("--input", [&self.input]).writes("--output", [&self.output])
    }

    fn warn_about_unused(&self, context: &mut Context, method: Method, dtype: Dtype) {
        if method != Method::Auto {
            context.warn_about_auto_flags();
        }
        if context.common.dtypes() != [dtype] {
            context.warn_if_given(&["dtype"], &format!("the input file holds {dtype}"));
        }
        self.sharding.warn_if_unused(context, [self.pattern]);
        let format = self.pattern.format(self.group_size, self.scale_layout);
        for (flags, are_used) in [
            (&["eps", "weight-bias"][..], self.pattern != Pattern::AllReduce),
            (&["scale"], matches!(format, Some(Format::Fp8 | Format::Fp4(_)))),
            (&["group-size"], matches!(format, Some(Format::GroupFp8(_)))),
            (&["scale-layout"], matches!(format, Some(Format::Fp4(_) | Format::Mxfp8(_)))),
        ] {
            if !are_used {
                context.warn_if_given(flags, &format!("{} does not use it", self.pattern));
            }
        }
    }
}

pub fn run(args: &ApplyArgs, context: &mut Context) -> Outcome {
    let [MethodChoice::One(method)] = context.common.method[..] else {
        return Err(Failure::Usage("apply runs one method, so --method must name just one".into()));
    };
    let [collective] = args.collectives.list(context)?[..] else {
        return Err(Failure::Usage(
            "apply runs one call, so --collective and --op must each name just one".into(),
        ));
    };
    let file = TensorFile::open(&args.input)?;
    let tensor = Input::read(&file, args.pattern, context.job.size())?;
    let inputs = tensor.of_ranks();
    let shape = output_shape(collective.kind, &tensor.shape).map_err(|why| file.bad(why))?;
    if args.pattern != Pattern::AllReduce && !collective.is_plain_sum(tensor.dtype) {
        return Err(Failure::Usage(format!(
            "a fused --pattern follows all_reduce sum of bf16, fp16 or fp32, not {collective} of {}",
            tensor.dtype
        )));
    }
    let epilogue = EpilogueInputs::read(args, &file, &tensor)?;
    if context.job.rank() == 0 {
        files::check_writable(&args.output)?;
    }

    let (ranks, dtype, setting) =
        (context.job.size(), tensor.dtype, epilogue.as_ref().map(|own| own.setting));
    let count = inputs.count() / collective.kind.slices(ranks)[0];
    let footprint = Trial::footprint(count * collective.kind.most_slices(ranks), dtype, setting);
    let rank = context.start(footprint, 0)?;
    let Rank { communicator, stream, .. } = &rank;
    let is_all_reduce = collective.kind == Kind::AllReduce;
    if is_all_reduce {
        context.choose_methods(communicator)?;
    }
    args.warn_about_unused(context, method, dtype);
    let world = communicator.group();
    let memory = world.alloc::<u8>(footprint)?;
    let mut memory = BumpAllocator::new(memory.as_slice());
    let mut trial = match setting {
        Some(_) => Trial::allocate(&mut memory, count, dtype, setting, 0)?,
        None => Trial::allocate_for(&mut memory, collective, (count, dtype), ranks)?,
    };
    trial.fused.iter_mut().for_each(|fused| fused.is_generated = false);
    let call = trial.call().method(method).fp32_acc(args.fp32_acc);
    if is_all_reduce {
        communicator.supports(&call)?;
        communicator.prepare_calls(&[call])?;
    } else {
        communicator.prepare_operation(collective.kind.operation(), collective.reduction, dtype)?;
    }

    let oracle = setting.map(|_| Oracle::new(&rank)).transpose()?;
    let upload = || {
        if let (Some(oracle), Some(fused), Some(own)) = (&oracle, trial.fused, &epilogue) {
            oracle.generate(&[trial])?;
            own.upload(&fused, stream, world.rank())?;
        }
        // A reduce writes only the root's, and a sharded residual only some rows.
        stream.fill(trial.output.as_bytes(), 0)?;
        match tensor.is_finalized() {
            true => Ok(()),
            false => stream.upload(trial.input.as_bytes(), inputs.ranks[world.rank()]),
        }
    };
    world.vote("upload its input", upload())?;
    let plan = match is_all_reduce {
        true => Some(communicator.all_reduce(&call, stream)?),
        false => trial.issue(&rank).map(|()| None)?,
    };
    communicator.synchronize(stream)?;
    plan.iter().for_each(|plan| context.record(plan, communicator));
    context.record_multicast(communicator);

    // A wrong output is written too: someone will want to look at it.
    let written = write_outputs(&rank, &trial, &shape, &args.output)?;
    let residual = epilogue.and_then(|own| own.residual);
    written.and(check(&rank, oracle.as_ref(), &trial, (&inputs, residual), plan))?;
    context.report.calls_checked = 1;
    context.console.say(format_args!("Wrote {}.", args.output.display()));
    Ok(())
}

/// Collective. The inner outcome is rank 0's, of writing the file.
fn write_outputs(rank: &Rank, trial: &Trial, shape: &[usize], path: &Path) -> Outcome<Outcome> {
    let (dtype, output) = (Some(trial.input.dtype()), trial.output.as_bytes());
    let name = match trial.fused {
        None => Some("output"),
        Some(fused) => fused.setting.pattern.has_residual().then_some("residual_out"),
    };
    let mut outputs = Vec::from_iter(name.map(|name| (name, dtype, shape.to_vec(), output)));
    for (name, memory) in trial.fused.iter().flat_map(|fused| fused.outputs()) {
        outputs.push(match name {
            "norm_out" => (name, dtype, shape.into(), memory),
            "quant_out" => {
                let row = trial
                    .fused
                    .and_then(|fused| fused.setting.format)
                    .map_or(0, |own| own.quant_bytes(1, shape[2]));
                (name, None, vec![shape[0], shape[1], row], memory)
            }
            _ => (name, None, vec![shape[0], memory.len()], memory),
        });
    }
    let gathered = outputs.iter().map(|own| gather_on_rank_0(rank, &rank.stream.download(own.3)?));
    let gathered = gathered.collect::<Outcome<Vec<_>>>()?;
    let entries = outputs
        .into_iter()
        .zip(&gathered)
        .map(|((name, dtype, shape, _), bytes)| Entry { name, dtype, shape, bytes });
    let is_writer = rank.communicator.group().rank() == 0;
    Ok(if is_writer { tensor_file::write(path, &entries.collect::<Vec<_>>()) } else { Ok(()) })
}

/// For an input of this shape, whose first axis counts the ranks.
fn output_shape(kind: Kind, input: &[usize]) -> Result<Vec<usize>, String> {
    let (ranks, mut shape) = (input[0], input.to_vec());
    let is_sliced = kind.slices(ranks)[0] > 1;
    if is_sliced && !input.get(1).is_some_and(|length| length.is_multiple_of(ranks)) {
        let name = kind.name();
        return Err(format!(
            "`input` has shape {input:?}, but {name} cuts its second axis into {ranks}"
        ));
    }
    match kind {
        Kind::AllGather => shape.insert(1, ranks),
        Kind::ReduceScatter if is_sliced => shape[1] /= ranks,
        _ => {}
    }
    Ok(shape)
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

/// The host checks the sums, and the oracle what an epilogue made of them.
fn check(
    rank: &Rank,
    oracle: Option<&Oracle>,
    trial: &Trial,
    (inputs, residual): (&Inputs, Option<&[u8]>),
    plan: Option<Plan>,
) -> Outcome {
    let (world, output) =
        (rank.communicator.group(), rank.stream.download(trial.output.as_bytes())?);
    let (collective, dtype) = (trial.collective, inputs.dtype);
    let tolerance = plan.map_or_else(
        || Tolerance::of_other(collective, dtype, &rank.communicator),
        |plan| Tolerance::of(&plan, dtype, world.size()),
    );
    let sharded = trial.fused.map(|fused| fused.setting).filter(|own| own.is_sharded);
    let is_own = |index: &usize| {
        sharded.is_none_or(|own| {
            rank.communicator.own_tokens(trial.count / own.hidden).contains(&(index / own.hidden))
        })
    };
    let first_wrong = match trial.is_plain_sum() {
        true => inputs.wrong_in(&output, residual, tolerance).find(is_own),
        false => inputs.first_wrong(collective, world.rank(), &output, tolerance),
    };
    let mut first_wrong = first_wrong.map(|index| index as u64);
    let mut digest = None;
    if let Some(oracle) = oracle {
        let finding = oracle.verify(&[*trial])?[0];
        digest = sharded.map(|_| finding.digest);
        first_wrong = first_wrong.or((finding.wrong > 0).then_some(finding.first_wrong));
    }
    // Ranks take different times over a large file, which the set-up deadline allows for.
    world.vote("check its output", Ok(()))?;
    let (by_rank, digests): (Vec<_>, Vec<_>) =
        world.host_all_gather((first_wrong, digest))?.into_iter().unzip();
    let Some(&first) = by_rank.iter().flatten().next() else {
        if digests.iter().all(|&own| own == digest) {
            return Ok(());
        }
        let message = "each rank's own rows are right, but the copies of them differ".into();
        return Err(Failure::wrong_output(Vec::new(), 0, message, evidence(&json!({}))));
    };
    let culprits: Vec<usize> = (0..world.size()).filter(|&rank| by_rank[rank].is_some()).collect();
    let (method, (output, index)) =
        (plan.map_or(collective.kind.name(), |own| own.method().name()), epilogue::place(first));
    let output = if oracle.is_some() { output } else { "output" };
    let message =
        format!("{method} is wrong on rank(s) {culprits:?}, first in {output} at index {index}");
    let evidence = evidence(&json!({ "method": method, "output": output, "index": index }));
    Err(Failure::wrong_output(culprits, 0, message, evidence))
}
