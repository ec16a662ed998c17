//! A call's description in the flight recorder.

use super::{Grid, Plan};
use crate::types::{Dtype, Method, Operation, Pattern, Reduction};

/// What a kernel records of its call, in one word.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Label {
    /// None if the call's number is only used up.
    pub operation: Option<Operation>,
    pub method: Option<Method>,
    pub pattern: Pattern,
    /// Of a call that reduces.
    pub arithmetic: Option<(Reduction, Dtype)>,
    pub fp32_acc: bool,
    pub is_sharded: bool,
    pub blocks: u32,
    /// The length of an epilogue's rows, or the root.
    pub hidden_or_root: u32,
}

/// The bits of each field. An entry has room for 56.
const WIDTHS: [u32; 9] = [4, 5, 5, 3, 4, 1, 1, 9, 24];

impl Label {
    pub fn of(plan: &Plan) -> Self {
        let arithmetic = Some((plan.reduction(), plan.kernel.dtype));
        Self {
            method: Some(plan.method()),
            pattern: plan.pattern(),
            fp32_acc: !plan.is_stepwise(),
            is_sharded: plan.is_sharded(),
            hidden_or_root: plan.fusion.map_or(0, |fusion| fusion.hidden as u32),
            ..Self::plain(Operation::AllReduce, arithmetic, &plan.grid)
        }
    }

    /// Of a call that has no method, epilogue or root.
    pub fn plain(
        operation: Operation,
        arithmetic: Option<(Reduction, Dtype)>,
        grid: &Grid,
    ) -> Self {
        Self {
            operation: Some(operation),
            method: None,
            pattern: Pattern::AllReduce,
            arithmetic,
            fp32_acc: true,
            is_sharded: false,
            blocks: grid.shape.blocks,
            hidden_or_root: 0,
        }
    }

    pub fn encode(&self) -> u64 {
        // 0 stands for none.
        let fields = [
            self.operation.map_or(0, |operation| operation as u32 + 1),
            self.method.map_or(0, |method| method as u32 + 1),
            self.pattern as u32,
            self.arithmetic.map_or(0, |(reduction, _)| reduction as u32 + 1),
            self.arithmetic.map_or(0, |(_, dtype)| dtype as u32),
            self.fp32_acc.into(),
            self.is_sharded.into(),
            self.blocks,
            self.hidden_or_root,
        ];
        fields.iter().zip(WIDTHS).rfold(0, |word, (&field, width)| word << width | u64::from(field))
    }

    pub fn decode(mut word: u64) -> Option<Self> {
        let [
            operation,
            method,
            pattern,
            reduction,
            dtype,
            fp32_acc,
            sharded,
            blocks,
            hidden_or_root,
        ] = WIDTHS.map(|width| {
            let field = word as u32 & ((1 << width) - 1);
            word >>= width;
            field
        });
        let reduction = Reduction::ALL.iter().copied().find(|&own| own as u32 + 1 == reduction);
        Some(Self {
            operation: Operation::all().find(|&own| own as u32 + 1 == operation),
            method: Method::all().find(|&own| own as u32 + 1 == method),
            pattern: Pattern::all().nth(pattern as usize)?,
            arithmetic: reduction.zip(Dtype::EVERY.get(dtype as usize).copied()),
            fp32_acc: fp32_acc == 1,
            is_sharded: sharded == 1,
            blocks,
            hidden_or_root,
        })
    }
}
