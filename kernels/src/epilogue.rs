//! Descriptions of the epilogues: residual and RMSNorm, then a quantiser.

use crate::{
    abi::MAX_THREADS,
    description::Entry,
    dtype::Dtype,
    fabric::Fabric,
    program::Program,
    template::{Policy, Template},
};

/// The classes of cuda/epilogue/quantize.cuh.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Quantizer {
    /// None.
    Unquantized,
    /// FP8 by a given scale.
    StaticFp8,
    /// FP8 with a scale for each row.
    DynamicFp8,
    /// FP8 with a power of two for each group, which MXFP8 is too.
    GroupFp8,
    /// FP4 with an FP8 scale for each 16 elements.
    Nvfp4,
}

impl Quantizer {
    /// Every quantiser.
    pub const ALL: &[Self] =
        &[Self::Unquantized, Self::StaticFp8, Self::DynamicFp8, Self::GroupFp8, Self::Nvfp4];
}

/// What an epilogue is specialised for, besides the type. The row's length is not among it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct EpilogueSpec {
    /// What follows the norm.
    pub quantizer: Quantizer,
    /// Whether it moves an element at a time, for operands or rows that are not aligned.
    pub ragged: bool,
}

/// What a kernel that meets no peer does with whole rows.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum RowKernel {
    /// The whole epilogue.
    Epilogue,
    /// Only its stores and its quantiser, on rows that are already normalised.
    Delivery,
    /// The MoE finalize that comes before the sum.
    Experts,
}

impl EpilogueSpec {
    pub(crate) fn suffix(self) -> String {
        format!("_norm_{:?}{}", self.quantizer, if self.ragged { "_ragged" } else { "" })
            .to_lowercase()
    }

    pub(crate) fn policies(self, dtype: Dtype) -> [Policy; 2] {
        [
            ("Access", format!("RowAccess<{}, {}>", dtype.cuda_name(), self.ragged)),
            ("Quant", format!("{:?}<Access>", self.quantizer)),
        ]
    }

    /// The epilogue as a kernel of its own, named as the program is.
    pub fn program(self, dtype: Dtype) -> Program {
        self.program_of(RowKernel::Epilogue, dtype)
    }

    /// The same for any `kernel`.
    pub fn program_of(self, kernel: RowKernel, dtype: Dtype) -> Program {
        const ALONE: (&str, Entry) = ("epilogue/alone.cuh", Entry::EpilogueAlone);
        let (ending, function, (header, entry)) = match kernel {
            RowKernel::Epilogue => ("", "run_alone<Access, Quant>", ALONE),
            RowKernel::Delivery => ("_delivery", "deliver_alone<Access, Quant>", ALONE),
            RowKernel::Experts => (
                "_experts",
                "finalize_alone<Access>",
                ("epilogue/experts.cuh", Entry::ExpertsAlone),
            ),
        };
        let name = format!("symheap_{dtype}{}{ending}", self.suffix());
        let template = Template {
            name: &name,
            headers: vec![header],
            policies: self.policies(dtype).into(),
            entry,
            function,
            max_threads: MAX_THREADS,
            has_fast_path: false,
        };
        Program::new(&name, &template.fill(), 1, Fabric::Unicast)
    }
}
