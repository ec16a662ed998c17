//! Telling PyTorch what a call has written. Autograd would otherwise compute gradients from the
//! new values of a tensor that it has saved, without a word.

use pyo3::prelude::*;
use symheap::Error;

use crate::{
    error::{Failure, Outcome},
    operand::Argument,
};

/// Gives the `outcome` of a call, after marking what it writes. A call that was refused has
/// written nothing, and one that failed later may have.
pub fn having_written<'a, 'py: 'a, T>(
    tensors: impl IntoIterator<Item = &'a Argument<'a, 'py>>,
    outcome: Outcome<T>,
) -> PyResult<T> {
    if !matches!(outcome, Err(Failure(Error::InvalidArgument { .. } | Error::Unsupported(_)))) {
        for tensor in tensors {
            tensor.write_marker().map(|mark| mark.call1(((tensor.tensor(),),))).transpose()?;
        }
    }
    Ok(outcome?)
}
