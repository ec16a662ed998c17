//! Shapes that have the right size, but in which a call's result would be read wrongly. The
//! library sees only bytes, so they are caught here.

use symheap::{Dtype, Format, ScaleLayout};

use crate::{
    error::{Outcome, invalid},
    operand::Operand,
};

/// The size of a word of FP8 groups' scales, and the words that a column of them is padded to.
const WORD_BYTES: usize = 4;
const COLUMN_PADDING: usize = 4;

/// Checks that `all` can hold a slice like `own` from each of `ranks`, one after another. A wrong
/// size is left to the library.
pub fn check_slices(own: &Operand<'_>, all: &Operand<'_>, ranks: usize) -> Outcome<()> {
    let count = ranks as i64;
    let is_usual = match (own.shape, all.shape) {
        (_, [first, rest @ ..]) if *first == count && rest == own.shape => true,
        ([first, rest @ ..], [joined, others @ ..]) => *joined == first * count && rest == others,
        _ => false,
    };
    if is_usual
        || own.bytes() == 0
        || own.bytes().checked_mul(ranks) != Some(all.bytes())
        || has_ranks_first(own.shape, all.shape, count)
    {
        return Ok(());
    }
    let reason = format!(
        "{} has shape {:?} and {} has {:?}, but the slices of the {ranks} ranks follow each other \
         along the first axis. Give {} the shape {:?}, or flatten it",
        own.name,
        own.shape,
        all.name,
        all.shape,
        all.name,
        [&[count], own.shape].concat(),
    );
    Err(invalid("output", reason))
}

/// Whether `all` is `[ranks, *own]` with some axes merged or split.
fn has_ranks_first(own: &[i64], all: &[i64], ranks: i64) -> bool {
    let (own, all) = (squeezed(own), squeezed(all));
    let stacked = squeezed(&[&[ranks], &own[..]].concat());
    let is_joined_further_in = |axis: usize| {
        let inserted = [&own[..axis], &[ranks], &own[axis..]].concat();
        let mut widened = own.clone();
        widened.get_mut(axis).into_iter().for_each(|length| *length *= ranks);
        all == inserted || all == widened
    };
    if all == stacked || ranks == 1 && all == own {
        return true;
    }
    let merges = |fine: &[i64], coarse: &[i64]| {
        row_lengths(coarse).all(|length| row_lengths(fine).any(|other| other == length))
    };
    !(1..=own.len()).any(is_joined_further_in) && (merges(&stacked, &all) || merges(&all, &own))
}

fn squeezed(shape: &[i64]) -> Vec<i64> {
    shape.iter().copied().filter(|&length| length != 1).collect()
}

/// The elements in one step along each axis but the last.
fn row_lengths(shape: &[i64]) -> impl Iterator<Item = i64> {
    (1..shape.len()).map(|axis| shape[axis..].iter().product())
}

/// What an epilogue quantises.
#[derive(Clone, Copy)]
pub struct Quantized {
    pub format: Format,
    tokens: usize,
    hidden: usize,
}

impl Quantized {
    pub fn new(format: Format, input: &Operand<'_>) -> Self {
        let (&hidden, tokens) = input.shape.split_last().unwrap_or((&1, &[]));
        Self { format, tokens: tokens.iter().product::<i64>() as usize, hidden: hidden as usize }
    }

    /// Any tensor is room for the codes, but for their transpose.
    pub fn check_codes(self, out: &Operand<'_>) -> Outcome<()> {
        self.check_not_transposed(out, self.format.quant_bytes(1, self.hidden))
    }

    /// The bytes from a `scale_out`'s first element that the call may write.
    pub fn room_for_scales(self, out: &Operand<'_>) -> Outcome<usize> {
        let groups = self.hidden / self.format.block_size();
        let columns = match self.format {
            Format::GroupFp8(_) => groups.div_ceil(WORD_BYTES),
            Format::GroupFp8F32(_) => groups,
            other => {
                out.check_contiguous()?;
                if matches!(
                    other,
                    Format::Fp4(ScaleLayout::Linear) | Format::Mxfp8(ScaleLayout::Linear)
                ) {
                    self.check_not_transposed(out, groups)?;
                }
                return Ok(out.bytes());
            }
        };
        let rows = self.tokens.next_multiple_of(COLUMN_PADDING);
        let is_f32 = out.dtype.reducible() == Some(Dtype::Fp32);
        let wants_f32 = matches!(self.format, Format::GroupFp8F32(_));
        if let (&[length, width], &[down, across]) = (out.shape, out.strides)
            && [length, width, across] == [self.tokens, columns, rows].map(|count| count as i64)
            && (down == 1 || length == 1)
            && columns > 0
            && out.dtype.bytes() == WORD_BYTES
            && is_f32 == wants_f32
        {
            return Ok(self.format.scale_bytes(self.tokens, self.hidden));
        }
        let is_by_token = match *out.shape {
            [ref tokens @ .., width] if tokens.iter().product::<i64>() > 1 => {
                let row_bytes = width as usize * out.dtype.bytes();
                [groups, columns].contains(&(width as usize))
                    && ![WORD_BYTES, WORD_BYTES * rows].contains(&row_bytes)
            }
            _ => false,
        };
        if out.check_contiguous().is_ok() && (self.tokens == 0 || !is_by_token) {
            return Ok(out.bytes());
        }
        let reason = format!(
            "it is {} of shape {:?} and strides {:?}, but these scales are column-major. Pass {} \
             of shape [{}, {columns}] and strides [1, {rows}], or a flat tensor",
            out.dtype.name(),
            out.shape,
            out.strides,
            if wants_f32 { "float32" } else { "int32" },
            self.tokens,
        );
        Err(invalid(out.name, reason))
    }

    fn check_not_transposed(self, out: &Operand<'_>, row_bytes: usize) -> Outcome<()> {
        match *out.shape {
            [length @ (2..), width @ (2..)]
                if length != width
                    && width as usize == self.tokens
                    && length as usize * out.dtype.bytes() == row_bytes =>
            {
                let reason = format!("its shape is {:?}, but the tokens come first", out.shape);
                Err(invalid(out.name, reason))
            }
            _ => Ok(()),
        }
    }
}
