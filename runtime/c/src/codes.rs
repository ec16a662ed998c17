//! Enumerations. They are integers, since C may pass any value. A number never changes its meaning.

use symheap::{Dtype, Format, Operation, Reduction, Result, ScaleLayout};
use symheap_ffi::invalid;

/// An element type: one of SYMHEAP_DTYPE_*.
pub type DtypeCode = i32;

/// Element types. Collectives that only move data move any other type as SYMHEAP_DTYPE_UINT8.
pub const SYMHEAP_DTYPE_BF16: DtypeCode = 1;
pub const SYMHEAP_DTYPE_FP16: DtypeCode = 2;
pub const SYMHEAP_DTYPE_FP32: DtypeCode = 3;
pub const SYMHEAP_DTYPE_FP64: DtypeCode = 4;
pub const SYMHEAP_DTYPE_INT8: DtypeCode = 5;
pub const SYMHEAP_DTYPE_UINT8: DtypeCode = 6;
pub const SYMHEAP_DTYPE_INT32: DtypeCode = 7;
pub const SYMHEAP_DTYPE_UINT32: DtypeCode = 8;
pub const SYMHEAP_DTYPE_INT64: DtypeCode = 9;
pub const SYMHEAP_DTYPE_UINT64: DtypeCode = 10;

pub(crate) fn dtype(code: DtypeCode) -> Result<Dtype> {
    Ok(match code {
        SYMHEAP_DTYPE_BF16 => Dtype::Bf16,
        SYMHEAP_DTYPE_FP16 => Dtype::Fp16,
        SYMHEAP_DTYPE_FP32 => Dtype::Fp32,
        SYMHEAP_DTYPE_FP64 => Dtype::Fp64,
        SYMHEAP_DTYPE_INT8 => Dtype::Int8,
        SYMHEAP_DTYPE_UINT8 => Dtype::Uint8,
        SYMHEAP_DTYPE_INT32 => Dtype::Int32,
        SYMHEAP_DTYPE_UINT32 => Dtype::Uint32,
        SYMHEAP_DTYPE_INT64 => Dtype::Int64,
        SYMHEAP_DTYPE_UINT64 => Dtype::Uint64,
        _ => return unknown("dtype", code),
    })
}

/// How elements are combined: one of SYMHEAP_REDUCTION_*.
pub type ReductionCode = i32;

/// Reductions. Integers wrap, and a NaN wins a minimum or a maximum.
pub const SYMHEAP_REDUCTION_SUM: ReductionCode = 0;
pub const SYMHEAP_REDUCTION_PROD: ReductionCode = 1;
pub const SYMHEAP_REDUCTION_MIN: ReductionCode = 2;
pub const SYMHEAP_REDUCTION_MAX: ReductionCode = 3;
pub const SYMHEAP_REDUCTION_AVG: ReductionCode = 4;

pub(crate) fn reduction(code: ReductionCode) -> Result<Reduction> {
    Ok(match code {
        SYMHEAP_REDUCTION_SUM => Reduction::Sum,
        SYMHEAP_REDUCTION_PROD => Reduction::Prod,
        SYMHEAP_REDUCTION_MIN => Reduction::Min,
        SYMHEAP_REDUCTION_MAX => Reduction::Max,
        SYMHEAP_REDUCTION_AVG => Reduction::Avg,
        _ => return unknown("reduction", code),
    })
}

/// A kind of call: one of SYMHEAP_OPERATION_*.
pub type OperationCode = i32;

/// Kinds of call, for symheap_prepare.
pub const SYMHEAP_OPERATION_ALL_REDUCE: OperationCode = 1;
pub const SYMHEAP_OPERATION_ALL_GATHER: OperationCode = 2;
pub const SYMHEAP_OPERATION_REDUCE_SCATTER: OperationCode = 3;
pub const SYMHEAP_OPERATION_BROADCAST: OperationCode = 4;
pub const SYMHEAP_OPERATION_REDUCE: OperationCode = 5;
pub const SYMHEAP_OPERATION_ALL_TO_ALL: OperationCode = 6;
pub const SYMHEAP_OPERATION_ALL_TO_ALL_V: OperationCode = 7;
pub const SYMHEAP_OPERATION_TRANSFER: OperationCode = 8;
pub const SYMHEAP_OPERATION_BARRIER: OperationCode = 9;

pub(crate) fn operation(code: OperationCode) -> Result<Operation> {
    Ok(match code {
        SYMHEAP_OPERATION_ALL_REDUCE => Operation::AllReduce,
        SYMHEAP_OPERATION_ALL_GATHER => Operation::AllGather,
        SYMHEAP_OPERATION_REDUCE_SCATTER => Operation::ReduceScatter,
        SYMHEAP_OPERATION_BROADCAST => Operation::Broadcast,
        SYMHEAP_OPERATION_REDUCE => Operation::Reduce,
        SYMHEAP_OPERATION_ALL_TO_ALL => Operation::AllToAll,
        SYMHEAP_OPERATION_ALL_TO_ALL_V => Operation::AllToAllV,
        SYMHEAP_OPERATION_TRANSFER => Operation::Send,
        SYMHEAP_OPERATION_BARRIER => Operation::Barrier,
        _ => return unknown("operation", code),
    })
}

/// How an epilogue quantises: one of SYMHEAP_FORMAT_*. docs/fused.md has the formulas and layouts.
pub type FormatCode = i32;

/// No quantised output.
pub const SYMHEAP_FORMAT_NONE: FormatCode = 0;
/// E4M3 of the value divided by the epilogue's scale.
pub const SYMHEAP_FORMAT_FP8: FormatCode = 1;
/// E4M3, with a float scale for each token.
pub const SYMHEAP_FORMAT_DYNAMIC_FP8: FormatCode = 2;
/// E4M3, with an exponent byte for each group of elements.
pub const SYMHEAP_FORMAT_GROUP_FP8: FormatCode = 3;
/// E4M3, with a float scale for each group of elements.
pub const SYMHEAP_FORMAT_GROUP_FP8_F32: FormatCode = 4;
/// NVFP4, with its scales in tiles of 128 tokens by 4, in tiles of 8 by 4, or row by row.
pub const SYMHEAP_FORMAT_FP4_128X4: FormatCode = 5;
pub const SYMHEAP_FORMAT_FP4_8X4: FormatCode = 6;
pub const SYMHEAP_FORMAT_FP4_LINEAR: FormatCode = 7;

pub(crate) fn format(code: FormatCode, group_size: usize) -> Result<Option<Format>> {
    Ok(Some(match code {
        SYMHEAP_FORMAT_NONE => return Ok(None),
        SYMHEAP_FORMAT_FP8 => Format::Fp8,
        SYMHEAP_FORMAT_DYNAMIC_FP8 => Format::DynamicFp8,
        SYMHEAP_FORMAT_GROUP_FP8 => Format::GroupFp8(group_size),
        SYMHEAP_FORMAT_GROUP_FP8_F32 => Format::GroupFp8F32(group_size),
        SYMHEAP_FORMAT_FP4_128X4 => Format::Fp4(ScaleLayout::Swizzled128x4),
        SYMHEAP_FORMAT_FP4_8X4 => Format::Fp4(ScaleLayout::Swizzled8x4),
        SYMHEAP_FORMAT_FP4_LINEAR => Format::Fp4(ScaleLayout::Linear),
        _ => return unknown("format", code),
    }))
}

fn unknown<T>(argument: &str, code: i32) -> Result<T> {
    Err(invalid(argument, format!("{code} is none of SYMHEAP_{}_*", argument.to_uppercase())))
}
