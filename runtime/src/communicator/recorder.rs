//! The host's side of a communicator's flight recorder: it reads what kernels/cuda/prims/wait.cuh and
//! call.cuh write, and sets their deadline.

use std::{
    mem::offset_of,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
        mpsc,
    },
    thread,
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use symheap_kernels::abi::{
    Counters, Ledger, MAX_BLOCKS, Phase, RECORDED_CALLS, RailAction, Status, Waiter, Watch,
};

use crate::{
    CallRecord, CommunicatorState, DeviceBuffer, Dtype, ExpiredWait, Group, Method, Plan, Result,
    Wait,
    backend::Queue,
    memory::Mapped,
    plan::rail::Algorithm,
    stream::StreamOrder,
    watch::{CommunicatorId, VERDICT_TIME, Watched},
};

/// The device gets this long to say which calls have finished.
const DEVICE_ANSWER_TIME: Duration = Duration::from_millis(200);

/// What a kernel records of its plan, in one word.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Label {
    method: Option<Method>,
    dtype: Dtype,
    rail: Option<Algorithm>,
    blocks: u16,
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

pub(super) struct Recorder {
    id: CommunicatorId,
    group: Group,
    /// The domain's ranks, then the rail's, numbered in the group: what a wait's `peer` indexes.
    peers: Vec<usize>,
    pub order: Arc<StreamOrder>,
    counters: DeviceBuffer<Counters>,
    device: Arc<DeviceLedger>,
    status: Mapped,
    /// The call and round in which the waits stand, and since when.
    standing: Mutex<Option<((u64, u32), Instant)>>,
}

struct DeviceLedger {
    words: DeviceBuffer<u64>,
    /// Its own, since every other stream may be stuck.
    queue: Box<dyn Queue>,
    is_being_read: AtomicBool,
}

impl DeviceLedger {
    fn read(&self) -> Result<Vec<u64>> {
        let mut words = vec![0; self.words.as_slice().len()];
        // SAFETY: the buffer is this long.
        unsafe {
            self.queue
                .download(bytemuck::cast_slice_mut(&mut words), self.words.as_slice().address())
        }?;
        Ok(words)
    }
}

impl Recorder {
    pub fn new(group: &Group, id: CommunicatorId, start_epoch: u64) -> Result<Arc<Self>> {
        let context = group.context();
        let neighbours = (0..group.domain().size()).filter_map(|at| group.rank_of_neighbour(at));
        let peers: Vec<usize> = neighbours.chain(group.rail()?).collect();
        let words =
            DeviceBuffer::new(context, size_of::<Ledger>() / size_of::<u64>() + peers.len())?;
        let counters = DeviceBuffer::new(context, MAX_BLOCKS as usize)?;
        let first = [Counters { call: 0, epoch: start_epoch }; MAX_BLOCKS as usize];
        // SAFETY: each write covers exactly its buffer, which nothing uses yet.
        unsafe {
            context.service.fill(words.as_slice().address(), 0, words.as_slice().bytes())?;
            context.service.upload(counters.as_slice().address(), bytemuck::cast_slice(&first))?;
        }
        let recorder = Arc::new(Self {
            id,
            group: group.clone(),
            peers,
            order: StreamOrder::new(context.device.event()?),
            counters,
            device: Arc::new(DeviceLedger {
                words,
                queue: context.device.queue()?,
                is_being_read: false.into(),
            }),
            status: Mapped::new(context, size_of::<Status>())?,
            standing: Mutex::default(),
        });
        recorder.renew(context.timeout + VERDICT_TIME);
        context.watchdog.shared.watch(Arc::<Self>::downgrade(&recorder));
        Ok(recorder)
    }

    pub fn counters(&self) -> u64 {
        self.counters.as_slice().address()
    }

    pub fn watch(&self) -> Watch {
        Watch { ledger: self.device.words.as_slice().address(), status: self.status.address() }
    }

    /// Makes every later kernel return at once.
    pub fn poison(&self) -> Result<()> {
        let address = self.watch().ledger + offset_of!(Ledger, poison) as u64;
        // SAFETY: the word is in the ledger.
        unsafe { self.device.queue.upload(address, &u64::MAX.to_ne_bytes()) }
    }

    /// The time for which this rank has waited for each member, where that is not zero.
    pub fn waited(&self) -> Result<Vec<(usize, Duration)>> {
        let times = self.device.read()?.split_off(size_of::<Ledger>() / size_of::<u64>());
        let waits = self.peers.iter().zip(times).filter(|&(_, time)| time > 0);
        Ok(waits.map(|(&peer, time)| (peer, Duration::from_nanos(time))).collect())
    }

    pub fn is_aborted(&self) -> bool {
        self.read(offset_of!(Status, abort)) != 0
    }

    pub fn expired_wait(&self) -> Option<ExpiredWait> {
        let block = self.read(offset_of!(Status, expired)).checked_sub(1)? as u32;
        let Place { phase, peer, expected, seen, .. } = self.place(block).unwrap_or_default();
        Some(ExpiredWait {
            rank: self.group.rank(),
            peer: self.peers[peer % self.peers.len()],
            call: phase.and(self.calls().last().map(|(call, _)| call.number)),
            phase: phase.map_or("user", Phase::name).into(),
            block,
            expected,
            seen,
        })
    }

    fn read(&self, offset: usize) -> u64 {
        self.status.word(offset).load(Ordering::Acquire)
    }

    /// Oldest first.
    fn calls(&self) -> Vec<(CallRecord, Label)> {
        let entry = |slot: usize| {
            let words = [0, 1, 2, 3]
                .map(|word| self.read(offset_of!(Status, calls) + 8 * (4 * slot + word)));
            // The low bytes differ while an entry is being overwritten.
            let is_whole = words.iter().all(|&word| word as u8 == words[0] as u8);
            let [number, label, bytes, fingerprint] = words.map(|word| word >> 8);
            let (number, label) =
                (number.checked_sub(1).filter(|_| is_whole)?, Label::decode(label)?);
            let Label { method, dtype, .. } = label;
            Some((
                CallRecord {
                    number,
                    method,
                    dtype,
                    count: bytes / dtype.size() as u64,
                    fingerprint,
                },
                label,
            ))
        };
        let mut calls: Vec<_> = (0..RECORDED_CALLS).filter_map(entry).collect();
        calls.sort_unstable_by_key(|(call, _)| call.number);
        calls
    }

    fn place(&self, block: u32) -> Option<Place> {
        let field = |offset| {
            self.read(offset_of!(Status, waiters) + block as usize * size_of::<Waiter>() + offset)
        };
        let place = Some(field(offset_of!(Waiter, place))).filter(|&place| place != 0)?;
        Some(Place {
            round: (place >> 32) as u32,
            step: (place >> 24 & 0xff) as usize,
            phase: Phase::ALL.get((place >> 20 & 0xf) as usize - 1).copied(),
            peer: (place & 0xf_ffff) as usize,
            expected: field(offset_of!(Waiter, expected)),
            seen: field(offset_of!(Waiter, seen)),
        })
    }

    /// None for a wait in a user's kernel.
    fn wait(&self, block: u32, algorithm: Option<Algorithm>) -> Option<Wait> {
        let Place { round, step, phase, peer, expected, seen } = self.place(block)?;
        let in_job = |peer: usize| self.group.members()[self.peers[peer % self.peers.len()]];
        let rail = algorithm.filter(|_| phase == Some(Phase::Network)).and_then(|algorithm| {
            let (ranks, rail) =
                (self.group.domain().size(), &self.peers[self.group.domain().size()..]);
            let own = rail.iter().position(|&rank| rank == self.group.rank())?;
            let steps = algorithm.schedule(rail.len() as u32, own as u32).steps;
            let puts =
                steps.get(..step)?.iter().filter(|done| done.action == RailAction::Put as u32);
            Some((
                steps.get(step)?.flag,
                puts.map(|put| (in_job(ranks + put.domain as usize), put.flag)).collect(),
            ))
        });
        Some(Wait { block, round, phase: phase?, peer: in_job(peer), expected, seen, rail })
    }

    /// The calls that all of the last grid's blocks have finished. A CUDA call can block behind
    /// another thread's, so it runs on a thread that can be left behind.
    fn finished(&self, started: u64, blocks: usize) -> Option<u64> {
        if self.device.is_being_read.swap(true, Ordering::Acquire) {
            return None;
        }
        let ((sender, receiver), device) = (mpsc::channel(), Arc::clone(&self.device));
        let read = move || {
            let words = device.read();
            device.is_being_read.store(false, Ordering::Release);
            let _ = sender.send(words);
        };
        thread::Builder::new().name("symheap-ledger".into()).spawn(read).ok()?;
        let words = receiver.recv_timeout(DEVICE_ANSWER_TIME).ok()?.ok()?;
        let by_block = &words[offset_of!(Ledger, finished) / size_of::<u64>()..][..blocks];
        Some(
            started.saturating_sub(
                by_block.iter().any(|&low| low != u64::from(started as u32)).into(),
            ),
        )
    }
}

/// One block's `Waiter`, unpacked.
#[derive(Default)]
struct Place {
    round: u32,
    step: usize,
    phase: Option<Phase>,
    peer: usize,
    expected: u64,
    seen: u64,
}

impl Watched for Recorder {
    fn abort(&self) {
        self.status.word(offset_of!(Status, abort)).store(1, Ordering::Release);
    }

    fn state(&self, ask_device: bool) -> Option<CommunicatorState> {
        let (calls, labels): (Vec<CallRecord>, Vec<Label>) = self.calls().into_iter().unzip();
        let started = calls.last().map_or(0, |call| call.number + 1);
        let (blocks, rail) = labels.last().map_or((1, None), |label| (label.blocks, label.rail));
        let waits: Vec<Wait> =
            (0..blocks.into()).filter_map(|block| self.wait(block, rail)).collect();

        let mut standing = self.standing.lock();
        let place = waits.iter().map(|wait| (started, wait.round)).min();
        *standing = place
            .map(|place| standing.filter(|own| own.0 == place).unwrap_or((place, Instant::now())));
        let stalled_for = standing.map_or(Duration::ZERO, |(_, since)| since.elapsed());
        drop(standing);

        let finished = match waits.is_empty() {
            true => ask_device.then(|| self.finished(started, blocks.into())).flatten(),
            false => Some(started.saturating_sub(1)),
        };
        let (enqueued, expired) =
            (self.order.enqueued(), self.read(offset_of!(Status, expired)) != 0);
        Some(CommunicatorState {
            id: self.id,
            enqueued,
            started,
            finished,
            calls,
            waits,
            stalled_for,
            expired,
        })
    }

    fn renew(&self, deadline: Duration) {
        let nanoseconds = deadline.as_nanos().try_into().unwrap_or(u64::MAX);
        self.status.word(offset_of!(Status, timeout_ns)).store(nanoseconds, Ordering::Relaxed);
    }
}
