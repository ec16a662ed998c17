//! Memory that shows a store as late, and in as many pieces, as PTX allows.
//!
//! A block's plain stores stay with it until it releases or ends. Its atomic ones, and network puts,
//! arrive one by one whenever the scheduler likes. Addresses here are those of the owner's mapping.

use std::{
    collections::{BTreeMap, HashMap},
    ops::Range,
    ptr,
};

use super::{clocks::VectorClock, races::VECTOR_BYTES};

/// A NIC writes this much at once, and promises no order beyond it.
pub(super) const PUT_WORD_BYTES: usize = 8;

/// What an acquire of an atomic store learns: on the storing rank, and on others.
#[derive(Clone)]
pub(super) struct Message {
    pub rank: usize,
    pub near: VectorClock,
    pub far: VectorClock,
    /// Whether it is a put's signal.
    pub by_nic: bool,
}

struct BufferedStore {
    bytes: usize,
    data: [u8; VECTOR_BYTES as usize],
    message: Option<Message>,
}

/// A put, or a piece of one that has no signal.
pub(super) struct PendingPut {
    pub from: Range<u64>,
    pub to: Range<u64>,
    /// The flag's address and value.
    pub signal: Option<(u64, u64)>,
    pub message: Message,
}

#[derive(Default)]
pub(super) struct WeakMemory {
    /// By block and address.
    buffered: BTreeMap<(usize, u64), BufferedStore>,
    /// Those of them that must arrive in the end.
    atomic: Vec<(usize, u64)>,
    pub puts: Vec<PendingPut>,
    /// By the address of a word.
    messages: HashMap<u64, Message>,
    /// The vectors that have changed since someone last took this list.
    pub changed: Vec<u64>,
}

/// # Safety
/// The range must be mapped, and nothing else may use it meanwhile.
pub(super) unsafe fn bytes_at<'a>(address: u64, bytes: usize) -> &'a mut [u8] {
    // SAFETY: the caller's promise.
    unsafe {
        std::slice::from_raw_parts_mut(ptr::with_exposed_provenance_mut(address as usize), bytes)
    }
}

impl WeakMemory {
    /// A block sees its own stores.
    pub fn load(&mut self, block: usize, address: u64, data: &mut [u8]) {
        self.flush_overlapping(block, address, data.len());
        // SAFETY: the world has found the address among the ranks' mappings.
        data.copy_from_slice(unsafe { bytes_at(address, data.len()) });
    }

    pub fn store(&mut self, block: usize, address: u64, new: &[u8], message: Option<Message>) {
        self.flush_overlapping(block, address, new.len());
        let mut data = [0; VECTOR_BYTES as usize];
        data[..new.len()].copy_from_slice(new);
        self.atomic.extend(message.is_some().then_some((block, address)));
        self.buffered.insert((block, address), BufferedStore { bytes: new.len(), data, message });
    }

    pub fn message_at(&self, address: u64) -> Option<&Message> {
        self.messages.get(&address)
    }

    pub fn flush_block(&mut self, block: usize) {
        let keys: Vec<_> =
            self.buffered.range((block, 0)..(block + 1, 0)).map(|(&key, _)| key).collect();
        keys.into_iter().for_each(|key| self.flush(key));
    }

    /// The stores and puts that are on their way.
    pub fn in_flight(&self) -> usize {
        self.atomic.len() + self.puts.len()
    }

    /// Lets the `nth` of those arrive.
    pub fn deliver(&mut self, nth: usize) {
        let Some(nth) = nth.checked_sub(self.atomic.len()) else {
            let key = self.atomic.swap_remove(nth);
            return if self.buffered.get(&key).is_some_and(|buffered| buffered.message.is_some()) {
                self.flush(key)
            };
        };
        let PendingPut { from, to, signal, message } = self.puts.swap_remove(nth);
        let bytes = (from.end - from.start) as usize;
        // SAFETY: the world has found both ranges among the ranks' mappings.
        let [source, target] = [from, to.clone()].map(|own| unsafe { bytes_at(own.start, bytes) });
        if let Some((flag, value)) = signal {
            target.copy_from_slice(source);
            return self.write(flag, &value.to_ne_bytes(), Some(message));
        }
        for (word, address) in source.chunks(PUT_WORD_BYTES).zip(to.step_by(PUT_WORD_BYTES)) {
            self.write(address, word, Some(message.clone()));
        }
    }

    /// An atomic store that every block sees at once, as that of a read-modify-write is.
    pub fn store_now(&mut self, address: u64, new: &[u8], message: Message) {
        self.write(address, new, Some(message));
    }

    pub fn complete_puts_of(&mut self, rank: usize) {
        while let Some(at) = self.puts.iter().position(|put| put.message.rank == rank) {
            self.deliver(self.atomic.len() + at);
        }
    }

    fn flush_overlapping(&mut self, block: usize, address: u64, bytes: usize) {
        let range = (block, address / VECTOR_BYTES * VECTOR_BYTES)..(block, address + bytes as u64);
        let overlaps = |(key, buffered): &(&(usize, u64), &BufferedStore)| {
            key.1 + buffered.bytes as u64 > address
        };
        while let Some((&key, _)) = self.buffered.range(range.clone()).find(overlaps) {
            self.flush(key);
        }
    }

    fn flush(&mut self, key: (usize, u64)) {
        if let Some(BufferedStore { bytes, data, message }) = self.buffered.remove(&key) {
            self.write(key.1, &data[..bytes], message);
        }
    }

    fn write(&mut self, address: u64, data: &[u8], message: Option<Message>) {
        // SAFETY: the world has found the address among the ranks' mappings.
        unsafe { bytes_at(address, data.len()) }.copy_from_slice(data);
        match message {
            Some(message) => self.messages.insert(address, message),
            None => self.messages.remove(&address),
        };
        self.changed.push(address / VECTOR_BYTES);
    }
}
