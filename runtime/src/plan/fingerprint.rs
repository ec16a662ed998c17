//! What ranks must agree on, in the form that their flags carry.

/// Aligned memory that peers can reach where it lies.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Shared {
    /// The number of its registration; none in the symmetric heap.
    pub registration: Option<u32>,
    pub offset: usize,
}

impl Shared {
    /// In the heap, at a place that each rank tells the others when the call runs.
    pub const POOLED: Self = Self { registration: Some(u32::MAX), offset: 0 };

    pub fn is_pooled(self) -> bool {
        self.registration == Self::POOLED.registration
    }

    /// For a fingerprint.
    pub fn word(shared: Option<Self>) -> u64 {
        let number = |registration: Option<u32>| registration.map_or(0, |id| u64::from(id) + 1);
        shared.map_or(u64::MAX, |at| number(at.registration) << 40 ^ at.offset as u64)
    }
}

/// A hash of all that ranks must agree on. It is part of every flag's value, so ranks that
/// disagree never pass a barrier together, nor touch each other's buffers.
pub(crate) fn fingerprint(fields: impl IntoIterator<Item = u64>) -> u64 {
    // The finaliser of SplitMix64, which is a bijection.
    fields.into_iter().fold(1, |hash: u64, field| {
        let x = hash.wrapping_add(field).wrapping_add(0x9e37_79b9_7f4a_7c15);
        let x = (x ^ x >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let x = (x ^ x >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        x ^ x >> 31
    })
}
