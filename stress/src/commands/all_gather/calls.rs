//! One session call of either kind, on generated data.

use symheap::{DeviceSlice, Result, Session};

use crate::oracle::slices::{Contents, SliceOracle};

/// Waits for a call, and gives its results.
pub type Handle<'s> = Box<dyn FnOnce() -> Result<Vec<DeviceSlice<'s, u8>>> + 's>;

/// The size of the input that holds `contents`.
pub fn input_bytes(contents: &Contents, ranks: usize) -> usize {
    contents.bytes * if contents.dtype.is_some() { ranks } else { 1 }
}

/// Queues filling the inputs: in place, or else at the start of each of `ordinary`.
pub fn fill_inputs<'s>(
    oracle: &SliceOracle,
    session: &'s Session,
    tensors: &[Contents],
    ordinary: Option<&[DeviceSlice<'s, u8>]>,
    ranks: usize,
) -> Result<Vec<DeviceSlice<'s, u8>>> {
    let sizes: Vec<usize> = tensors.iter().map(|tensor| tensor.bytes).collect();
    let inputs = match ordinary {
        Some(places) => places
            .iter()
            .zip(tensors)
            .map(|(place, own)| place.slice(..input_bytes(own, ranks)))
            .collect(),
        None if tensors[0].dtype.is_some() => session.scatter_inputs(&sizes),
        None => session.gather_inputs(&sizes),
    }?;
    tensors.iter().zip(&inputs).try_for_each(|(&contents, &input)| oracle.fill(contents, input))?;
    Ok(inputs)
}

pub fn issue<'s>(
    session: &'s Session,
    first: &Contents,
    inputs: &[DeviceSlice<u8>],
    is_batched: bool,
) -> Result<Handle<'s>> {
    Ok(match (first.dtype, is_batched) {
        (None, false) => {
            let pending = session.all_gather(inputs[0])?;
            Box::new(|| Ok(vec![pending.wait()?.as_slice()]))
        }
        (None, true) => {
            let pending = session.all_gather_batch(inputs)?;
            Box::new(|| Ok(pending.wait()?.iter().map(|result| result.as_slice()).collect()))
        }
        (Some(dtype), false) => {
            let pending = session.reduce_scatter(inputs[0].typed(dtype)?)?;
            Box::new(|| Ok(vec![pending.wait()?.as_bytes()]))
        }
        (Some(dtype), true) => {
            let inputs =
                inputs.iter().map(|input| input.typed(dtype)).collect::<Result<Vec<_>>>()?;
            let pending = session.reduce_scatter_batch(&inputs)?;
            Box::new(|| Ok(pending.wait()?.iter().map(|result| result.as_bytes()).collect()))
        }
    })
}
