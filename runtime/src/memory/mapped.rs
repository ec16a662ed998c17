//! Words of host memory that kernels read and write while they run.

use std::{
    ptr,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
};

use crate::{
    backend::MemoryKind,
    context::{Context, Token},
    types::Result,
};

pub(crate) struct Mapped {
    address: u64,
    pub token: Token,
    words: usize,
}

impl Mapped {
    /// `bytes` of zeros.
    pub fn new(context: &Arc<Context>, bytes: usize) -> Result<Self> {
        let words = bytes.div_ceil(size_of::<u64>());
        let (address, token) =
            context.lifetimes.allocate(words * size_of::<u64>(), MemoryKind::Mapped)?;
        let mapped = Self { address, token, words };
        mapped.words().iter().for_each(|word| word.store(0, Ordering::Relaxed));
        Ok(mapped)
    }

    /// The same on the host and on the device.
    pub fn address(&self) -> u64 {
        self.address
    }

    /// The word at byte `offset`.
    pub fn word(&self, offset: usize) -> &AtomicU64 {
        &self.words()[offset / size_of::<u64>()]
    }

    pub fn words(&self) -> &[AtomicU64] {
        let start = ptr::with_exposed_provenance(self.address() as usize);
        // SAFETY: the allocation is aligned host memory of this length, and lives as long as `self`.
        unsafe { std::slice::from_raw_parts(start, self.words) }
    }
}
