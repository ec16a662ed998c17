//! The flight recorder's entries, which kernels/cuda/prims/call.cuh writes.

use std::collections::BTreeMap;

use symheap_kernels::abi::RECORDED_CALLS;

use crate::{CallRecord, Dtype, Method, Plan, plan::rail::Algorithm};

/// What a kernel records of its plan, in one word.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Label {
    method: Option<Method>,
    dtype: Dtype,
    pub rail: Option<Algorithm>,
    pub blocks: u16,
}

impl Label {
    /// Without a method, the call's number is only used up.
    pub fn encode(plan: &Plan, has_method: bool) -> u64 {
        let method = if has_method { plan.method() as u8 } else { u8::MAX };
        let [low, high] = (plan.shape().blocks as u16).to_le_bytes();
        let rail = plan.rail.map_or(u8::MAX, |algorithm| algorithm as u8);
        u64::from_le_bytes([method, plan.kernel.dtype as u8, rail, low, high, 0, 0, 0])
    }

    fn decode(word: u64) -> Option<Self> {
        let [method, dtype, rail, low, high, ..] = word.to_le_bytes();
        Some(Self {
            method: Method::all().find(|&own| own as u8 == method),
            dtype: *Dtype::ALL.get(usize::from(dtype))?,
            rail: Algorithm::ALL.get(usize::from(rail)).copied(),
            blocks: u16::from_le_bytes([low, high]),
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
    let Label { method, dtype, .. } = label;
    let count = bytes / dtype.size() as u64;
    Some((CallRecord { number, method, dtype, count, fingerprint }, label))
}
