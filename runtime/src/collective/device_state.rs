//! The part of a communicator's records that lies in device memory, where kernels write it cheaply.

use std::{
    iter,
    mem::offset_of,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
        mpsc,
    },
    thread,
    time::Duration,
};

use symheap_kernels::abi::{self, Counters, MAX_BLOCKS, RECORDED_CALLS};

use crate::{
    backend::Queue,
    context::{Context, Token},
    memory::DeviceBuffer,
    process::Moment,
    types::Result,
};

const ANSWER_TIME: Duration = Duration::from_millis(200);
const HEAD_WORDS: usize = size_of::<abi::DeviceState>() / size_of::<u64>();

pub(super) struct DeviceState {
    /// The kernels' `DeviceState`, then a waiting time for each slot of calls, and for each peer.
    words: DeviceBuffer<u64>,
    counters: DeviceBuffer<Counters>,
    /// Its own, since every other stream may be stuck.
    queue: Box<dyn Queue>,
    is_being_read: AtomicBool,
}

/// What the device holds at one moment.
pub(super) struct Reading {
    pub state: abi::DeviceState,
    /// The calls that a grid's first block has begun. It is the last block that records them.
    pub begun: u64,
}

impl DeviceState {
    pub fn new(context: &Arc<Context>, peers: usize, start_epoch: u64) -> Result<Arc<Self>> {
        let first = [Counters { call: 0, epoch: start_epoch }; MAX_BLOCKS as usize];
        let counters = DeviceBuffer::holding(context, &first)?;
        let words = DeviceBuffer::new(context, HEAD_WORDS + RECORDED_CALLS + peers)?;
        // SAFETY: the write covers exactly the buffer, which nothing uses yet.
        unsafe { context.service.fill(words.as_slice().address(), 0, words.as_slice().bytes()) }?;
        Ok(Arc::new(Self {
            words,
            counters,
            queue: context.device.queue()?,
            is_being_read: false.into(),
        }))
    }

    pub fn tokens(&self) -> [&Token; 2] {
        [&self.counters.token, &self.words.token]
    }

    pub fn counters(&self) -> u64 {
        self.counters.as_slice().address()
    }

    pub fn address(&self) -> u64 {
        self.words.as_slice().address()
    }

    /// Makes every later kernel return at once.
    pub fn poison(&self) -> Result<()> {
        let address = self.address() + offset_of!(abi::DeviceState, poison) as u64;
        // SAFETY: the word is in the buffer.
        unsafe { self.queue.upload(address, &u64::MAX.to_ne_bytes()) }
    }

    pub fn waiting_times(&self) -> Result<impl Iterator<Item = Duration>> {
        Ok(self.read()?.into_iter().skip(HEAD_WORDS + RECORDED_CALLS).map(Duration::from_nanos))
    }

    /// The same waiting by call, in nanoseconds. `slot_of_call` in prims/wait.cuh deals them out.
    ///
    /// # Safety
    /// The state that `watch` points to must be alive, and belong to `context`.
    pub unsafe fn waiting_by_slot(context: &Context, watch: abi::Watch) -> Result<Vec<u64>> {
        let mut slots = vec![0; RECORDED_CALLS];
        let address = watch.ledger + size_of::<abi::DeviceState>() as u64;
        // SAFETY: the buffer has these words after its head.
        unsafe { context.service.download(bytemuck::cast_slice_mut(&mut slots), address) }?;
        Ok(slots)
    }

    /// None if the device does not answer soon. A CUDA call can block behind another thread's, so
    /// it runs on a thread that can be left behind.
    pub fn try_read(self: &Arc<Self>) -> Option<Reading> {
        if self.is_being_read.swap(true, Ordering::Acquire) {
            return None;
        }
        let ((sender, receiver), state) = (mpsc::channel(), Arc::clone(self));
        let read = move || {
            let reading = state.take_reading();
            state.is_being_read.store(false, Ordering::Release);
            let _ = sender.send(reading);
        };
        thread::Builder::new().name("symheap-state".into()).spawn(read).ok()?;
        // In short waits, since the watchdog's clock runs only while it is read.
        let start = Moment::now();
        let mut attempts = iter::repeat_with(|| receiver.recv_timeout(ANSWER_TIME / 4));
        attempts.find(|own| own.is_ok() || start.elapsed() >= ANSWER_TIME)?.ok()?.ok()
    }

    /// The counter comes first, so that the record is at least as new.
    fn take_reading(&self) -> Result<Reading> {
        let mut first = [Counters { call: 0, epoch: 0 }];
        // SAFETY: the buffer holds one for each block.
        unsafe { self.queue.download(bytemuck::cast_slice_mut(&mut first), self.counters()) }?;
        let state = *bytemuck::from_bytes(bytemuck::cast_slice(&self.read()?[..HEAD_WORDS]));
        Ok(Reading { state, begun: first[0].call })
    }

    fn read(&self) -> Result<Vec<u64>> {
        let mut words = vec![0; self.words.as_slice().len()];
        // SAFETY: the buffer is this long.
        unsafe { self.queue.download(bytemuck::cast_slice_mut(&mut words), self.address()) }?;
        Ok(words)
    }
}
