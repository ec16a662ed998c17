//! The planted faults that need to know an all-reduce's operands.

use symheap::{AllReduce, Result, Tensor};

use crate::{
    oracle::{device::Oracle, host::Inputs, trial::Trial},
    support::faults::{Fault, Kind, flip_last_byte},
};

/// Spoils `trial`'s finished output as a faulty kernel might have.
pub fn spoil(fault: Fault, oracle: &Oracle, trial: &Trial) -> Result<()> {
    let (stream, dtype) = (&oracle.rank.stream, trial.output.dtype());
    let (output, count) = (trial.output.as_bytes(), trial.output.count());
    // The call's number picks which of an epilogue's outputs is corrupted.
    let others = trial.fused.map(|fused| fused.outputs()).unwrap_or_default();
    let other = (fault.call as usize % (others.len() + 1)).checked_sub(1).map(|at| others[at].1);
    if let Some(other) = other.filter(|_| fault.kind == Kind::Corrupt) {
        return flip_last_byte(stream, other);
    }
    let sums = |trial: &Trial, dropped: usize| -> Result<Vec<u8>> {
        let mut inputs = oracle.inputs(trial, 0..count)?;
        inputs.iter_mut().rev().take(dropped).for_each(|input| input.fill(0));
        Ok(Inputs { dtype, ranks: inputs.iter().map(Vec::as_slice).collect() }.ordered_sums())
    };
    let mut bytes = stream.download(output)?;
    match fault.kind {
        // The top bit of the exponent, since a bounded method may differ in the lowest ones.
        Kind::Corrupt => bytes[(count / 2 + 1) * dtype.size() - 1] ^= 0x40,
        Kind::SwapShards => bytes.rotate_left(count / 2 * dtype.size()),
        Kind::DropRank => bytes = sums(trial, 1)?,
        Kind::Stale => bytes = sums(&Trial { key: !trial.key, ..*trial }, 0)?,
        _ => {}
    }
    stream.upload(output, &bytes)
}

/// By an element, or with an epilogue by a row.
pub fn shortened<'a>(call: AllReduce<'a>, trial: &Trial<'a>) -> Result<AllReduce<'a>> {
    let row = trial.fused.map_or(1, |fused| fused.setting.hidden);
    let cut = |tensor: Tensor<'a>| {
        let (bytes, dtype) = (tensor.as_bytes(), tensor.dtype());
        bytes.slice(..bytes.len() - row * dtype.size())?.typed(dtype)
    };
    let call = call.with_operands(cut(call.input())?, cut(call.output())?);
    let Some(mut fused) = trial.fused else { return Ok(call) };
    (fused.residual, fused.norm_out) = (cut(fused.residual)?, cut(fused.norm_out)?);
    Ok(call.epilogue(fused.epilogue()))
}
