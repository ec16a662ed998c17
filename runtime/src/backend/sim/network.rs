//! The simulator's network. It holds kernels to the rules of RDMA, which a shared GPU cannot.
//!
//! A put leaves only when its sender can go no further, and only then is its source read. Puts
//! leave in a seeded random order, travel as bootstrap messages, and land when someone polls for them.

use std::{
    collections::BTreeMap,
    hash::{DefaultHasher, Hash, Hasher},
    ops::Range,
    ptr,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
};

use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::abi::Put;
use crate::{
    bootstrap::Bootstrap,
    types::{Error, Result},
};

/// Groups take channels from the bottom.
const CHANNEL: u16 = 32_766;

/// Offset of the data, offset of the flag, its value, and the serial steps behind the put.
type Header = [u64; 4];
const NO_FLAG: u64 = u64::MAX;

struct Pending {
    put: Put,
    steps: u64,
    checksum: u64,
}

pub(super) struct Network {
    bootstrap: Arc<dyn Bootstrap>,
    /// By PE.
    ranks: Vec<usize>,
    heap: Range<u64>,
    random: ChaCha8Rng,
    pending: Vec<Pending>,
    is_flushed: bool,
    /// Whether puts leave at once, and land at the first poll, so that delays can be measured.
    pub is_prompt: bool,
    /// The serial steps behind the latest signals and packets, by their first address.
    steps_behind: BTreeMap<u64, u64>,
}

impl Network {
    /// # Safety
    /// `heap` must stay mapped for as long as the network lives.
    pub unsafe fn new(
        bootstrap: Arc<dyn Bootstrap>,
        pes: &[usize],
        heap: Range<u64>,
        seed: u64,
    ) -> Self {
        let mut random = ChaCha8Rng::seed_from_u64(seed);
        random.set_stream(bootstrap.rank() as u64);
        let mut ranks: Vec<usize> = (0..pes.len()).collect();
        ranks.sort_by_key(|&rank| pes[rank]);
        Self {
            bootstrap,
            ranks,
            heap,
            random,
            pending: Vec::new(),
            is_flushed: true,
            is_prompt: false,
            steps_behind: BTreeMap::new(),
        }
    }

    pub fn heap_start(&self) -> u64 {
        self.heap.start
    }

    /// `steps` counts the puts that had to land one after another for this one to start, and itself.
    pub fn put(&mut self, put: Put, steps: u64) -> Result<()> {
        self.offset("target", put.to, put.bytes)?;
        if put.flag != 0 {
            self.offset("signal", put.flag, 8)?;
        }
        if put.pe as usize >= self.ranks.len() {
            return Err(Error::System(format!("a kernel sent a put to PE {}", put.pe)));
        }
        let checksum = checksum(self.source(&put)?);
        self.pending.push(Pending { put, steps, checksum });
        if self.is_prompt { self.advance().map(drop) } else { Ok(()) }
    }

    /// Sends some of the waiting puts. True while there is more to do.
    pub fn advance(&mut self) -> Result<bool> {
        while !self.pending.is_empty() && (self.is_prompt || self.random.random_bool(0.75)) {
            let at = self.random.random_range(0..self.pending.len());
            let Pending { put, steps, checksum: at_issue } = self.pending.swap_remove(at);
            let source = self.source(&put)?;
            if checksum(source) != at_issue {
                return Err(Error::System(
                    "a kernel changed the source of a put that was in flight".into(),
                ));
            }
            let flag = put.flag.checked_sub(self.heap.start).unwrap_or(NO_FLAG);
            let header: Header = [put.to - self.heap.start, flag, put.value, steps];
            let message = [bytemuck::bytes_of(&header), source].concat();
            self.bootstrap.send(self.ranks[put.pe as usize], CHANNEL, &message)?;
            self.is_flushed = false;
        }
        self.is_flushed = self.is_flushed || self.bootstrap.try_flush()?;
        Ok(!self.is_flushed || !self.pending.is_empty())
    }

    /// Lands what PE `sender` has sent. If `flag`, a signal or a word of a packet, then holds `value`,
    /// gives the serial steps behind it.
    pub fn test(&mut self, flag: u64, value: u64, sender: usize) -> Result<Option<u64>> {
        while let Some(message) = self.receive(sender)? {
            let (header, data) = message.split_at(size_of::<Header>());
            let [to, signal, value, steps]: Header = bytemuck::pod_read_unaligned(header);
            let to = self.heap.start + to;
            self.offset("target", to, data.len() as u64)?;
            // SAFETY: the range is within the heap.
            unsafe {
                ptr::with_exposed_provenance_mut::<u8>(to as usize)
                    .copy_from(data.as_ptr(), data.len())
            };
            let mut shown = to..to + data.len() as u64;
            if signal != NO_FLAG {
                shown = self.heap.start + signal..self.heap.start + signal + 8;
                self.flag(shown.start)?.store(value, Ordering::Release);
            }
            self.steps_behind.retain(|start, _| !shown.contains(start));
            self.steps_behind.insert(shown.start, steps);
        }
        let arrived = self.flag(flag)?.load(Ordering::Acquire) == value;
        let steps = self.steps_behind.range(..=flag).next_back().map_or(0, |(_, &steps)| steps);
        Ok(arrived.then_some(steps))
    }

    fn receive(&self, sender: usize) -> Result<Option<Vec<u8>>> {
        let look = || self.bootstrap.try_receive(self.ranks[sender], CHANNEL);
        match look()? {
            // MPI may need one look to notice a message, and another to match it.
            None if self.is_prompt => look(),
            message => Ok(message),
        }
    }

    fn offset(&self, what: &str, address: u64, bytes: u64) -> Result<u64> {
        if self.heap.start <= address && address.saturating_add(bytes) <= self.heap.end {
            return Ok(address - self.heap.start);
        }
        Err(Error::System(format!("the {what} of a put is outside the symmetric heap")))
    }

    fn source(&self, put: &Put) -> Result<&[u8]> {
        self.offset("source", put.from, put.bytes)?;
        // SAFETY: the range is within the heap.
        Ok(unsafe {
            std::slice::from_raw_parts(
                ptr::with_exposed_provenance(put.from as usize),
                put.bytes as usize,
            )
        })
    }

    fn flag(&self, address: u64) -> Result<&AtomicU64> {
        self.offset("signal", address, 8)?;
        // SAFETY: the word is within the heap, and kernels check its alignment.
        Ok(unsafe { AtomicU64::from_ptr(ptr::with_exposed_provenance_mut(address as usize)) })
    }
}

fn checksum(bytes: &[u8]) -> u64 {
    let mut hasher = DefaultHasher::new();
    bytes.hash(&mut hasher);
    hasher.finish()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::bootstrap::ThreadBootstrap;

    /// A lone rank, which sends to itself, on a heap of 64 words.
    fn network() -> (Network, &'static [AtomicU64], impl Fn(u64, u64) -> Put) {
        let words: &[AtomicU64] = Vec::from_iter((0..64).map(AtomicU64::new)).leak();
        let start = words.as_ptr().expose_provenance() as u64;
        // SAFETY: the heap is leaked.
        let network = unsafe {
            Network::new(Arc::new(ThreadBootstrap::alone()), &[0], start..start + 512, 1)
        };
        let put = move |from: u64, to: u64| Put {
            to: start + 8 * to,
            from: start + 8 * from,
            bytes: 8,
            flag: start + 504,
            value: 99,
            pe: 0,
        };
        (network, words, put)
    }

    #[test]
    fn puts_land_late_and_out_of_order() {
        let (mut network, words, put) = network();
        (1..20).for_each(|from| network.put(put(from, 0), 3).unwrap());
        assert_eq!(network.test(put(0, 0).flag, 99, 0), Ok(None));
        while network.advance().unwrap() {}
        assert_eq!(network.test(put(0, 0).flag, 99, 0), Ok(Some(3)));
        assert!((1..19).contains(&words[0].load(Ordering::Relaxed)), "the last put landed last");
    }

    #[test]
    fn a_source_must_be_in_the_heap_and_stay_unchanged() {
        let (mut network, words, put) = network();
        assert!(
            network
                .put(put(64, 0), 1)
                .unwrap_err()
                .to_string()
                .contains("source of a put is outside")
        );
        network.put(put(1, 0), 1).unwrap();
        words[1].store(7, Ordering::Relaxed);
        let error = std::iter::repeat_with(|| network.advance()).find(|step| *step != Ok(true));
        assert!(error.unwrap().unwrap_err().to_string().contains("in flight"));
    }
}
