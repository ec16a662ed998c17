//! What a file holds for each rank.

use std::borrow::Cow;

use symheap::{Dtype, Pattern, Result, Stream};

use super::ApplyArgs;
use crate::{
    oracle::{
        epilogue::{EpilogueConfig, Fused, Routing},
        host::{self, Inputs},
    },
    support::{
        failure::Outcome,
        tensor_file::{HostTensor, TensorFile},
        values::{self, MAX_BYTES},
    },
};

/// The input of all ranks. After a MoE finalize, it is what the host makes of the experts' rows.
pub struct Input<'a> {
    pub dtype: Dtype,
    pub shape: Vec<usize>,
    bytes: Cow<'a, [u8]>,
    experts: Option<Experts<'a>>,
}

impl<'a> Input<'a> {
    pub fn read(file: &'a TensorFile, pattern: Pattern, ranks: usize) -> Outcome<Self> {
        if pattern == Pattern::MoeNorm {
            let experts = Experts::read(file, ranks)?;
            let (dtype, shape) = (experts.dtype, vec![ranks, experts.tokens, experts.hidden]);
            let bytes = (0..ranks).flat_map(|rank| experts.finalized(rank, ranks)).collect();
            return Ok(Self { dtype, shape, bytes, experts: Some(experts) });
        }
        let HostTensor { dtype, shape, bytes } = by_rank(file, "input", ranks)?;
        Ok(Self { dtype, shape, bytes: bytes.into(), experts: None })
    }

    pub fn of_ranks(&self) -> Inputs<'_> {
        let ranks = self.shape[0];
        let slices = (0..ranks).map(|rank| share(&self.bytes, rank, ranks));
        Inputs { dtype: self.dtype, ranks: slices.collect() }
    }

    pub fn is_finalized(&self) -> bool {
        self.experts.is_some()
    }
}

/// What a fused pattern reads besides the input.
pub struct EpilogueInputs<'a> {
    pub setting: EpilogueConfig,
    pub residual: Option<&'a [u8]>,
    gamma: &'a [u8],
    input: &'a Input<'a>,
}

impl<'a> EpilogueInputs<'a> {
    /// None for the plain sum.
    pub fn read(args: &ApplyArgs, file: &'a TensorFile, input: &'a Input) -> Outcome<Option<Self>> {
        let ApplyArgs { pattern, eps, weight_bias, scale, .. } = *args;
        if pattern == Pattern::AllReduce {
            return Ok(None);
        }
        let [_, tokens, hidden] = input.shape[..] else {
            let why = format!("`input` has shape {:?}, not [ranks, tokens, hidden]", input.shape);
            return Err(file.bad(why));
        };
        let read_residual = || exactly(file, "residual", input.dtype, &[tokens, hidden]);
        let residual = pattern.has_residual().then(read_residual).transpose()?;
        let gamma = exactly(file, "gamma", input.dtype, &[hidden])?;
        let format = pattern.format(args.group_size, args.scale_layout);
        values::hidden_size(&hidden.to_string()).map_err(|why| file.bad(why))?;
        format.map_or(Ok(()), |format| format.check(hidden))?;
        let setting = EpilogueConfig {
            pattern,
            format,
            hidden,
            eps,
            weight_bias,
            scale,
            scale_on_device: false,
            is_sharded: args.sharding.applies_to(pattern),
            routing: input.experts.as_ref().map(|experts| experts.routing),
        };
        Ok(Some(Self { setting, residual, gamma, input }))
    }

    pub fn upload(&self, fused: &Fused, stream: &Stream, rank: usize) -> Result<()> {
        self.residual.map_or(Ok(()), |bytes| stream.upload(fused.residual.as_bytes(), bytes))?;
        stream.upload(fused.gamma.as_bytes(), self.gamma)?;
        let tensors = self.input.experts.iter().flat_map(|experts| experts.tensors);
        (tensors.zip(fused.of_experts))
            .try_for_each(|(all, own)| stream.upload(own, share(all, rank, self.input.shape[0])))
    }
}

struct Experts<'a> {
    dtype: Dtype,
    tokens: usize,
    hidden: usize,
    routing: Routing,
    /// In the order of [`Fused::of_experts`].
    tensors: [&'a [u8]; 4],
}

impl<'a> Experts<'a> {
    fn read(file: &'a TensorFile, ranks: usize) -> Outcome<Self> {
        let three_axes = |name, axes| {
            let tensor = by_rank(file, name, ranks)?;
            match tensor.shape[..] {
                [_, first, second] => Ok((tensor, first, second)),
                _ => Err(file.bad(format!("`{name}` has shape {:?}, not {axes}", tensor.shape))),
            }
        };
        let (expert_out, rows, hidden) = three_axes("expert_out", "[ranks, rows, hidden]")?;
        let (_, tokens, top_k) = three_axes("row_of", "[ranks, tokens, k]")?;
        let dtype = expert_out.dtype;
        if !Dtype::ALL.contains(&dtype) {
            return Err(file.bad(format!("`expert_out` is {dtype}, not bf16, fp16 or fp32")));
        }
        values::hidden_size(&hidden.to_string()).map_err(|why| file.bad(why))?;
        if tokens.saturating_mul(hidden * dtype.size()) > MAX_BYTES {
            return Err(file.bad(format!("{tokens} rows of {hidden} exceed the limit of 16 GiB")));
        }
        let row_of = exactly(file, "row_of", Dtype::Int32, &[ranks, tokens, top_k])?;
        let weights = exactly(file, "expert_weight", Dtype::Fp32, &[ranks, tokens, top_k])?;
        let has_shared = file.has("shared_out");
        let shared =
            has_shared.then(|| exactly(file, "shared_out", dtype, &[ranks, tokens, hidden]));
        let is_stray =
            |row: &i32| *row != -1 && usize::try_from(*row).map_or(true, |at| at >= rows);
        if let Some(row) = numbers::<i32>(row_of).into_iter().find(is_stray) {
            return Err(file.bad(format!("`row_of` holds {row}, but `expert_out` has {rows} rows")));
        }
        let tensors = [expert_out.bytes, shared.transpose()?.unwrap_or_default(), row_of, weights];
        let routing = Routing { top_k, expert_rows: Some(rows), has_shared };
        Ok(Self { dtype, tokens, hidden, routing, tensors })
    }

    fn finalized(&self, rank: usize, ranks: usize) -> Vec<u8> {
        let Self { dtype, hidden, routing: Routing { top_k, has_shared, .. }, .. } = *self;
        let [expert_out, shared, row_of, weights] = self.tensors.map(|all| share(all, rank, ranks));
        let (row_of, weights) = (numbers::<i32>(row_of), numbers::<f32>(weights));
        let at = |bytes, index| host::float_at(dtype, bytes, index);
        let element = |index: usize| {
            let choices = (0..top_k).map(|k| index / hidden * top_k + k);
            let terms = choices.filter_map(|choice| {
                let row = usize::try_from(row_of[choice]).ok()?;
                Some(weights[choice] * at(expert_out, row * hidden + index % hidden))
            });
            terms.chain(has_shared.then(|| at(shared, index))).fold(0.0, |sum, term| sum + term)
        };
        host::from_floats(dtype, (0..self.tokens * hidden).map(element))
    }
}

/// A tensor whose first axis counts the ranks.
fn by_rank<'a>(file: &'a TensorFile, name: &str, ranks: usize) -> Outcome<HostTensor<'a>> {
    let tensor = file.tensor(name)?;
    let (shape, bytes) = (&tensor.shape, tensor.bytes.len() / ranks);
    if shape.first() != Some(&ranks) {
        return Err(file.bad(format!(
            "`{name}` has shape {shape:?}, but its first axis must be the number of ranks, {ranks}"
        )));
    }
    if bytes > MAX_BYTES {
        return Err(file.bad(format!("`{name}` has {bytes} bytes a rank, and the limit is 16 GiB")));
    }
    Ok(tensor)
}

fn exactly<'a>(
    file: &'a TensorFile,
    name: &str,
    dtype: Dtype,
    shape: &[usize],
) -> Outcome<&'a [u8]> {
    let found = file.tensor(name)?;
    if (found.dtype, &found.shape[..]) == (dtype, shape) {
        return Ok(found.bytes);
    }
    let (its_shape, its_type) = (found.shape, found.dtype);
    Err(file
        .bad(format!("`{name}` is {its_shape:?} x {its_type}, but must be {shape:?} x {dtype}")))
}

fn share(all: &[u8], rank: usize, ranks: usize) -> &[u8] {
    &all[rank * (all.len() / ranks)..][..all.len() / ranks]
}

fn numbers<T: bytemuck::Pod>(bytes: &[u8]) -> Vec<T> {
    bytes.chunks_exact(size_of::<T>()).map(bytemuck::pod_read_unaligned).collect()
}
