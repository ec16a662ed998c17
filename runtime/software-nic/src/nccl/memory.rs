//! NCCL's buffers on the GPU, as the card maps them.

use std::{
    collections::HashMap,
    sync::{Arc, Weak},
};

use anyhow::{Result, ensure};

use crate::{Chunk, HEAP_SPAN, MeetingPlace, export::Allocation, ring::MOST_HEAP_BYTES};

/// One allocation.
pub(super) struct Mapped {
    start: u64,
    on_card: Chunk,
}

impl Mapped {
    /// The card's address for `bytes` at `address`. A stray one would fault every client of MPS.
    pub fn on_card(&self, address: u64, bytes: u64) -> Result<u64> {
        let is_inside = self.start <= address && address + bytes <= self.start + self.on_card.bytes;
        ensure!(is_inside, "a buffer leaves its allocation");
        Ok(self.on_card.address + (address - self.start))
    }
}

/// They lie behind the rank's heap, and the card keeps them until the job ends.
#[derive(Default)]
pub(super) struct Mappings {
    /// By their starts. Once NCCL has let go of one, its address may come to mean another.
    registered: HashMap<u64, Weak<Mapped>>,
    used_bytes: u64,
}

impl Mappings {
    /// That of `pe` which holds `address`.
    pub fn holding(&mut self, pe: usize, address: u64) -> Result<Arc<Mapped>> {
        let Allocation { start, bytes, memory } = Allocation::export(address)?;
        if let Some(known) = self.registered.get(&start).and_then(Weak::upgrade) {
            return Ok(known);
        }
        let offset = MOST_HEAP_BYTES + self.used_bytes;
        ensure!(offset + bytes <= HEAP_SPAN, "NCCL has registered too much memory");
        let on_card = Chunk { address: pe as u64 * HEAP_SPAN + offset, bytes };
        MeetingPlace::find()?.offer(on_card, &memory)?;
        self.used_bytes += bytes;
        let mapped = Arc::new(Mapped { start, on_card });
        self.registered.insert(start, Arc::downgrade(&mapped));
        Ok(mapped)
    }
}
