//! A call's description in the flight recorder.

use super::{BatchPlan, Plan};
use crate::types::{Dtype, Method, Operation, Pattern};

/// What a kernel records of its call, in one word.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Label {
    /// None if the call's number is only used up.
    pub operation: Option<Operation>,
    pub method: Option<Method>,
    pub pattern: Pattern,
    pub dtype: Option<Dtype>,
    pub fp32_acc: bool,
    pub blocks: u32,
    pub hidden: u32,
}

/// The bits of each field. An entry has room for 56.
const WIDTHS: [u32; 7] = [4, 5, 5, 4, 1, 9, 17];

impl Label {
    pub fn of(plan: &Plan) -> Self {
        Self {
            operation: Some(Operation::AllReduce),
            method: Some(plan.method()),
            pattern: plan.pattern(),
            dtype: Some(plan.kernel.dtype),
            fp32_acc: !plan.is_stepwise(),
            blocks: plan.shape().blocks,
            hidden: plan.fusion.map_or(0, |fusion| fusion.hidden as u32),
        }
    }

    /// Of anything but an all-reduce.
    pub fn of_batch(operation: Operation, dtype: Option<Dtype>, plan: &BatchPlan) -> Self {
        Self {
            operation: Some(operation),
            method: None,
            pattern: Pattern::AllReduce,
            dtype,
            fp32_acc: true,
            blocks: plan.grid.shape.blocks,
            hidden: 0,
        }
    }

    pub fn encode(&self) -> u64 {
        // 0 stands for none.
        let fields = [
            self.operation.map_or(0, |operation| operation as u32 + 1),
            self.method.map_or(0, |method| method as u32 + 1),
            self.pattern as u32,
            self.dtype.map_or(0, |dtype| dtype as u32 + 1),
            self.fp32_acc.into(),
            self.blocks,
            self.hidden,
        ];
        fields.iter().zip(WIDTHS).rfold(0, |word, (&field, width)| word << width | u64::from(field))
    }

    pub fn decode(mut word: u64) -> Option<Self> {
        let [operation, method, pattern, dtype, fp32_acc, blocks, hidden] = WIDTHS.map(|width| {
            let field = word as u32 & ((1 << width) - 1);
            word >>= width;
            field
        });
        Some(Self {
            operation: Operation::ALL.into_iter().find(|&own| own as u32 + 1 == operation),
            method: Method::all().find(|&own| own as u32 + 1 == method),
            pattern: Pattern::all().nth(pattern as usize)?,
            dtype: Dtype::ALL.iter().copied().find(|&own| own as u32 + 1 == dtype),
            fp32_acc: fp32_acc == 1,
            blocks,
            hidden,
        })
    }
}
