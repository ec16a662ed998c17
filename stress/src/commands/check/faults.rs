//! The planted faults that need to know a call's operands.

use symheap::{Result, Tensor};

use crate::{
    oracle::{collective::Kind as CollectiveKind, device::Oracle, host::Inputs, trial::Trial},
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
    let rank = oracle.rank.communicator.group().rank();
    let results = |trial: &Trial, dropped: usize| -> Result<Vec<u8>> {
        let mut inputs = oracle.inputs(trial, 0..trial.input.count())?;
        inputs.iter_mut().rev().take(dropped).for_each(|input| input.fill(0));
        let inputs = Inputs { dtype, ranks: inputs.iter().map(Vec::as_slice).collect() };
        let element = |index| inputs.result(trial.collective, rank, index).to_le_bytes();
        Ok((0..count).flat_map(|index| element(index).into_iter().take(dtype.size())).collect())
    };
    let sound = stream.download(output)?;
    let mut bytes = sound.clone();
    match fault.kind {
        Kind::SwapShards => bytes.rotate_left(count / 2 * dtype.size()),
        Kind::DropRank => bytes = results(trial, 1)?,
        Kind::Stale => bytes = results(&Trial { key: !trial.key, ..*trial }, 0)?,
        _ => {}
    }
    // Also where the fault itself changes nothing, as when a broadcast loses a rank's input. It is
    // the top bit of a float's exponent, since a bounded method may differ in the lowest ones.
    if bytes == sound {
        bytes[(count / 2 + 1) * dtype.size() - 1] ^= 0x40;
    }
    stream.upload(output, &bytes)
}

/// By an element of each slice, or with an epilogue by a row.
pub fn shortened<'a>(trial: &Trial<'a>) -> Result<Trial<'a>> {
    let count = trial.count - trial.fused.map_or(1, |fused| fused.setting.hidden);
    let cut = |tensor: Tensor<'a>| {
        let bytes = tensor.count() / trial.count * count * tensor.dtype().size();
        tensor.as_bytes().slice(..bytes)?.typed(tensor.dtype())
    };
    let (mut short, is_in_place) = (*trial, overlap(trial.input, trial.output));
    (short.count, short.input, short.output) = (count, cut(trial.input)?, cut(trial.output)?);
    // In place, the own slice moves with its size.
    let within = |all: Tensor<'a>, own: Tensor<'a>| {
        let rank =
            (own.as_bytes().address() - all.as_bytes().address()) as usize / own.as_bytes().len();
        let bytes = count * own.dtype().size();
        all.as_bytes().slice(rank * bytes..(rank + 1) * bytes)?.as_ordinary().typed(own.dtype())
    };
    match trial.collective.kind {
        CollectiveKind::AllGather if is_in_place => {
            short.input = within(trial.output, trial.input)?
        }
        CollectiveKind::ReduceScatter if is_in_place => {
            short.output = within(trial.input, trial.output)?
        }
        // Counts on the device would not change, so it becomes an all-to-all without any.
        CollectiveKind::AllToAllV => short.splits = None,
        _ => {}
    }
    short.fused = trial.fused.map(|fused| fused.shortened(count)).transpose()?;
    Ok(short)
}

fn overlap(a: Tensor, b: Tensor) -> bool {
    let range = |own: Tensor| {
        own.as_bytes().address()..own.as_bytes().address() + own.as_bytes().len() as u64
    };
    range(a).contains(&range(b).start) || range(b).contains(&range(a).start)
}
