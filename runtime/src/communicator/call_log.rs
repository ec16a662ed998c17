//! The flight recorder's entries, which kernels/cuda/prims/call.cuh writes.

use std::collections::BTreeMap;

use symheap_kernels::abi::RECORDED_CALLS;

use crate::{
    CallRecord, Dtype, Method, Operation, Pattern, Plan,
    plan::{BatchPlan, rail::Algorithm},
};

/// What a kernel records of its call, in one word.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Label {
    /// None if the call's number is only used up.
    pub operation: Option<Operation>,
    pub method: Option<Method>,
    pub pattern: Pattern,
    pub dtype: Option<Dtype>,
    pub rail: Option<Algorithm>,
    pub fp32_acc: bool,
    pub blocks: u32,
    pub hidden: u32,
}

/// The bits of each field. An entry has room for 56.
const WIDTHS: [u32; 8] = [4, 5, 5, 4, 4, 1, 9, 17];

impl Label {
    pub fn of(plan: &Plan) -> Self {
        Self {
            operation: Some(Operation::AllReduce),
            method: Some(plan.method()),
            pattern: plan.pattern(),
            dtype: Some(plan.kernel.dtype),
            rail: plan.rail,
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
            rail: plan.rail,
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
            self.rail.map_or(0, |rail| rail as u32 + 1),
            self.fp32_acc.into(),
            self.blocks,
            self.hidden,
        ];
        fields.iter().zip(WIDTHS).rfold(0, |word, (&field, width)| word << width | u64::from(field))
    }

    fn decode(mut word: u64) -> Option<Self> {
        let [operation, method, pattern, dtype, rail, fp32_acc, blocks, hidden] =
            WIDTHS.map(|width| {
                let field = word as u32 & ((1 << width) - 1);
                word >>= width;
                field
            });
        Some(Self {
            operation: Operation::ALL.into_iter().find(|&own| own as u32 + 1 == operation),
            method: Method::all().find(|&own| own as u32 + 1 == method),
            pattern: Pattern::all().nth(pattern as usize)?,
            dtype: Dtype::ALL.iter().copied().find(|&own| own as u32 + 1 == dtype),
            rail: Algorithm::ALL.into_iter().find(|&own| own as u32 + 1 == rail),
            fp32_acc: fp32_acc == 1,
            blocks,
            hidden,
        })
    }
}

/// The latest calls, by number.
#[derive(Clone, Default)]
pub(super) struct CallLog(BTreeMap<u64, (CallRecord, Label)>);

impl CallLog {
    /// Takes entries in any order, and passes over empty and half-written ones.
    pub fn extend(&mut self, entries: impl Iterator<Item = [u64; 4]>) {
        self.0.extend(entries.filter_map(decode).map(|entry| (entry.0.number, entry)));
        self.0 = self.0.split_off(&self.started().saturating_sub(RECORDED_CALLS as u64));
    }

    pub fn started(&self) -> u64 {
        self.0.keys().next_back().map_or(0, |last| last + 1)
    }

    pub fn last_label(&self) -> Option<Label> {
        self.0.values().next_back().map(|&(_, label)| label)
    }

    /// Oldest first.
    pub fn calls(&self) -> Vec<CallRecord> {
        self.0.values().map(|&(call, _)| call).collect()
    }
}

fn decode(words: [u64; 4]) -> Option<(CallRecord, Label)> {
    // The low bytes differ while an entry is being overwritten.
    let is_whole = words.iter().all(|&word| word as u8 == words[0] as u8);
    let [number, label, bytes, fingerprint] = words.map(|word| word >> 8);
    let (number, label) = (number.checked_sub(1).filter(|_| is_whole)?, Label::decode(label)?);
    let Label { operation, method, pattern, dtype, fp32_acc, hidden, .. } = label;
    let count = bytes / dtype.map_or(1, Dtype::size) as u64;
    Some((
        CallRecord {
            number,
            operation,
            method,
            pattern,
            hidden,
            fp32_acc,
            dtype,
            count,
            fingerprint,
        },
        label,
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_largest_label_fits_its_entry_and_torn_entries_are_passed_over() {
        let label = Label {
            operation: Operation::ALL.last().copied(),
            method: Method::all().last(),
            pattern: Pattern::all().last().unwrap(),
            dtype: Dtype::ALL.last().copied(),
            rail: Algorithm::ALL.last().copied(),
            fp32_acc: true,
            blocks: 256,
            hidden: crate::MAX_HIDDEN as u32,
        };
        let entry = |call: u64| [call + 1, label.encode(), 8, 9].map(|word| word << 8 | 1);
        let mut torn = entry(6);
        torn[3] += 1;
        let mut log = CallLog::default();
        log.extend([entry(5), torn, [0; 4], entry(4)].into_iter());
        assert_eq!((log.started(), log.calls().len(), log.last_label()), (6, 2, Some(label)));
    }
}
