//! The flight recorder's entries, which kernels/cuda/prims/call.cuh writes.

use std::collections::BTreeMap;

use symheap_kernels::abi::RECORDED_CALLS;

use crate::{
    plan::Label,
    types::{Dtype, Operation},
    watch::CallRecord,
};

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
    let Label { operation, method, pattern, arithmetic, fp32_acc, hidden_or_root, .. } = label;
    let (reduction, dtype) = arithmetic.unzip();
    let root = operation.is_some_and(Operation::has_root).then_some(hidden_or_root as usize);
    let hidden = if root.is_some() { 0 } else { hidden_or_root };
    let count = bytes / dtype.map_or(1, Dtype::size) as u64;
    Some((
        CallRecord {
            number,
            operation,
            method,
            pattern,
            hidden,
            fp32_acc,
            sharded_residual: label.is_sharded,
            dtype,
            reduction,
            root,
            count,
            fingerprint,
        },
        label,
    ))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::types::{MAX_HIDDEN, Method, Pattern, Reduction};

    #[test]
    fn the_largest_label_fits_its_entry_and_torn_entries_are_passed_over() {
        let label = Label {
            operation: Operation::all().last(),
            method: Method::all().last(),
            pattern: Pattern::all().last().unwrap(),
            arithmetic: Reduction::ALL.last().copied().zip(Dtype::EVERY.last().copied()),
            fp32_acc: true,
            is_sharded: true,
            blocks: 256,
            hidden_or_root: MAX_HIDDEN as u32,
        };
        let entry = |call: u64| [call + 1, label.encode(), 8, 9].map(|word| word << 8 | 1);
        let mut torn = entry(6);
        torn[3] += 1;
        let mut log = CallLog::default();
        log.extend([entry(5), torn, [0; 4], entry(4)].into_iter());
        assert_eq!((log.started(), log.calls().len(), log.last_label()), (6, 2, Some(label)));
    }
}
