//! How an all-to-all's tensors are cut along their first axis.

use pyo3::{intern, prelude::*};
use symheap::{Counts, Dtype};

use crate::{
    dlpack::Device,
    error::{Outcome, invalid},
    heap::Views,
    operand::{Argument, Operand},
    plain,
};

/// What the splits of one call have in common.
#[derive(Clone, Copy)]
pub struct Cut {
    pub row_bytes: usize,
    pub ranks: usize,
    pub device: Device,
}

/// What goes to each rank, or comes from each.
pub enum Splits<'a, 'py> {
    Bytes(Vec<usize>),
    /// The kernel reads them when it runs.
    Rows {
        counter: Argument<'a, 'py>,
        row_bytes: usize,
    },
}

impl<'a, 'py> Splits<'a, 'py> {
    /// If none are `given`, the ranks get equal parts of `tensor`.
    pub fn new(
        given: Option<&'a Bound<'py, PyAny>>,
        name: &'static str,
        tensor: &Argument<'_, '_>,
        Cut { row_bytes, ranks, device }: Cut,
    ) -> PyResult<Self> {
        let rows = match given {
            None => vec![equal_rows(&tensor.read()?, ranks)?; ranks],
            Some(given) => {
                if given.hasattr(intern!(given.py(), "__dlpack__"))? {
                    let counter = Argument::new(given, name)?;
                    if counter.read_strided()?.device == device {
                        return Ok(Self::Rows { counter, row_bytes });
                    }
                }
                plain::read(given, name)?
            }
        };
        let length = tensor.read()?.shape.first().map_or(0, |&length| length as usize);
        let total = rows.iter().fold(0, |total: usize, &part| total.saturating_add(part));
        if rows.len() != ranks || total > length {
            let reason = format!("{rows:?} are not {ranks} parts of at most {length} rows in all");
            return Err(invalid(name, reason).into());
        }
        Ok(Self::Bytes(rows.into_iter().map(|part| part * row_bytes).collect()))
    }

    pub fn tensor(&self) -> Option<&Argument<'a, 'py>> {
        if let Self::Rows { counter, .. } = self { Some(counter) } else { None }
    }

    pub fn counts<'v>(&'v self, views: &'v Views<'_>) -> Outcome<Counts<'v>> {
        let (counter, row_bytes) = match self {
            Self::Bytes(bytes) => return Ok(Counts::Host(bytes)),
            Self::Rows { counter, row_bytes } => (counter.read()?, *row_bytes),
        };
        if counter.dtype.reducible() != Some(Dtype::Int64) {
            let reason = format!("it is {}, not int64", counter.dtype.name());
            return Err(invalid(counter.name, reason));
        }
        Ok(Counts::DeviceRows(views.tensor(&counter)?.as_bytes().cast()?, row_bytes))
    }
}

fn equal_rows(tensor: &Operand<'_>, ranks: usize) -> Outcome<usize> {
    let Operand { name, shape, .. } = *tensor;
    let rows = shape.first().map(|&rows| rows as usize).filter(|rows| rows.is_multiple_of(ranks));
    let reason = || format!("the first axis of {shape:?} is not a multiple of {ranks}");
    Ok(rows.ok_or_else(|| invalid(name, reason()))? / ranks)
}

/// The size of one step along the first axis, which must be the same in both.
pub fn row_bytes(input: &Operand<'_>, output: &Operand<'_>) -> Outcome<usize> {
    output.check_type(input)?;
    match (input.shape, output.shape) {
        ([_, row @ ..], [_, other @ ..]) if row == other => {
            Ok(row.iter().product::<i64>() as usize * input.dtype.bytes())
        }
        (own, other) => {
            let reason = format!(
                "its shape is {other:?} and the input's is {own:?}, but both need a first axis, \
                 and may differ only in that"
            );
            Err(invalid(output.name, reason))
        }
    }
}
