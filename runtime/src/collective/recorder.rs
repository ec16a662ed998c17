//! The host's side of a communicator's flight recorder: it reads what kernels/cuda/prims/wait.cuh and
//! call.cuh write, and sets their deadline.

use std::{
    mem::offset_of,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use parking_lot::Mutex;
use symheap_kernels::abi::{
    MAX_BLOCKS, OWN_BLOCKS_PHASE, OWN_TRANSPORT_PHASE, Phase, RECORDED_CALLS, Status,
    TRANSFER_PHASE, Waiter, Watch,
};

use super::{call_log::CallLog, device_state::DeviceState, rails::Peers, timeouts::Timeouts};
use crate::{
    context::Token,
    group::Group,
    memory::Mapped,
    process::Moment,
    stream::{Handover, StreamOrder},
    types::{Error, ExpiredWait, Members, Result, VERDICT_TIME},
    watch::{CommunicatorId, CommunicatorState, TransferWait, Wait, Watched},
};

/// A kernel's clock runs on while its job is suspended. So while the watchdog runs, it is the host
/// that ends a wait, and the kernel's own deadline is only a last resort: this much later.
const LAST_RESORT: Duration = Duration::from_secs(24 * 3600);
/// On a shared GPU a kernel that spins takes others' time, so there it is this many timeouts.
const LAST_RESORT_IF_SHARED: u32 = 10;

/// After the status comes the word in which a transfer tells that counts on the device did not fit.
const REFUSAL: usize = size_of::<Status>();

type Standing = (u64, u32, u8);

pub(crate) struct Recorder {
    id: CommunicatorId,
    group: Group,
    /// What a wait's `peer` indexes.
    peers: Peers,
    pub order: Arc<StreamOrder>,
    device_state: Arc<DeviceState>,
    status: Mapped,
    /// The latest calls that the host has learnt of.
    log: Mutex<CallLog>,
    /// The call, round and tick in which the waits stand, and since when.
    standing: Mutex<Option<(Standing, Moment)>>,
    /// Since when some block has always been found waiting, in whatever kernel.
    waiting_since: Mutex<Option<Moment>>,
    last_resort: Duration,
    pub(super) timeouts: Mutex<Timeouts>,
    pub is_closing: AtomicBool,
}

impl Recorder {
    pub fn new(
        group: &Group,
        id: CommunicatorId,
        start_epoch: u64,
        has_brief_streams: bool,
        workspace: &Token,
    ) -> Result<Arc<Self>> {
        let context = group.context();
        let peers = Peers::of(group)?;
        let (shared, process) =
            (Arc::downgrade(&context.watchdog.shared), context.lifetimes.process);
        let at_end = move |enqueued| {
            if let Some(shared) = shared.upgrade().filter(|_| !process.has_forked()) {
                shared.note_dropped(id, enqueued);
            }
        };
        let event = || context.device.untimed_event();
        let handover = match has_brief_streams {
            true => Handover::AfterEach { eager: event()?, captured: event()?, capture: None },
            false => Handover::OnChange { last: None, event: event()? },
        };
        let recorder = Arc::new(Self {
            id,
            group: group.clone(),
            device_state: DeviceState::new(context, peers.ranks.len(), start_epoch)?,
            peers,
            order: StreamOrder::new(handover, workspace.clone(), at_end),
            log: Mutex::default(),
            status: Mapped::new(context, REFUSAL + size_of::<u64>())?,
            standing: Mutex::default(),
            waiting_since: Mutex::default(),
            last_resort: match context.topology.shares_gpu() {
                true => context.timeout * LAST_RESORT_IF_SHARED,
                false => LAST_RESORT,
            },
            timeouts: Mutex::default(),
            is_closing: false.into(),
        });
        recorder.renew(false);
        context.watchdog.shared.watch(Arc::<Self>::downgrade(&recorder));
        Ok(recorder)
    }

    /// Of all that kernels write for it.
    pub fn tokens(&self) -> [&Token; 3] {
        let [counters, state] = self.device_state.tokens();
        [counters, state, &self.status.token]
    }

    pub fn counters(&self) -> u64 {
        self.device_state.counters()
    }

    pub fn watch(&self) -> Watch {
        Watch { ledger: self.device_state.address(), status: self.status.address() }
    }

    /// Makes every later kernel return at once.
    pub fn poison(&self) -> Result<()> {
        self.device_state.poison()
    }

    /// The time for which this rank has waited for each member, where that is not zero.
    pub fn waited(&self) -> Result<Vec<(usize, Duration)>> {
        let waits = self.peers.ranks.iter().copied().zip(self.device_state.waiting_times()?);
        Ok(waits.filter(|(_, time)| !time.is_zero()).collect())
    }

    /// Such a child may not even have the memory in which the records lie.
    pub fn is_in_forked_child(&self) -> bool {
        self.group.context().lifetimes.process.has_forked()
    }

    pub fn is_aborted(&self) -> bool {
        self.read(offset_of!(Status, abort)) != 0
    }

    pub fn refusal_address(&self) -> u64 {
        self.status.address() + REFUSAL as u64
    }

    pub fn refusal(&self) -> Option<Error> {
        let operand = if self.read(REFUSAL).checked_sub(1)? == 0 { "output" } else { "input" };
        let reason = format!("one is negative, or together they exceed the {operand}");
        Some(Error::invalid(&format!("{operand}_counts"), reason))
    }

    pub fn expired_wait(&self) -> Option<ExpiredWait> {
        let block = self.read(offset_of!(Status, expired)).checked_sub(1)? as u32;
        let Place { phase, is_local, is_transfer, is_for_transport, peer, expected, seen, .. } =
            self.place(block).unwrap_or_default();
        let name = phase
            .map(|phase| Wait::phase_name(phase, is_for_transport))
            .or(is_local.then_some("epilogue"));
        Some(ExpiredWait {
            rank: self.group.rank(),
            peer: self.peer(peer),
            call: name.and(self.known_calls(None).started().checked_sub(1)),
            phase: name.unwrap_or(if is_transfer { TransferWait::PHASE } else { "user" }).into(),
            block,
            expected,
            seen,
        })
    }

    fn peer(&self, index: usize) -> usize {
        self.peers.ranks[index % self.peers.ranks.len()]
    }

    fn read(&self, offset: usize) -> u64 {
        self.status.word(offset).load(Ordering::Acquire)
    }

    /// Adds what a waiting kernel has mirrored, and `recorded`, to what was known before.
    fn known_calls(&self, recorded: Option<&[[u64; 4]]>) -> CallLog {
        let mirrored = (0..RECORDED_CALLS).map(|slot| {
            [0, 1, 2, 3].map(|word| self.read(offset_of!(Status, calls) + 8 * (4 * slot + word)))
        });
        let mut log = self.log.lock();
        log.extend(mirrored.chain(recorded.unwrap_or_default().iter().copied()));
        log.clone()
    }

    fn places(&self) -> impl Iterator<Item = Place> {
        (0..MAX_BLOCKS).filter_map(|block| self.place(block))
    }

    fn place(&self, block: u32) -> Option<Place> {
        let field = |offset| {
            self.read(offset_of!(Status, waiters) + block as usize * size_of::<Waiter>() + offset)
        };
        let place = Some(field(offset_of!(Waiter, place))).filter(|&place| place != 0)?;
        let phase = (place >> 20 & 0xf) as usize - 1;
        let is_for_transport = phase == OWN_TRANSPORT_PHASE;
        Some(Place {
            is_for_transport,
            round: (place >> 32) as u32,
            tick: (place >> 24) as u8,
            phase: Phase::ALL.get(phase).copied().or(is_for_transport.then_some(Phase::Network)),
            is_transfer: phase == TRANSFER_PHASE,
            is_local: phase == OWN_BLOCKS_PHASE,
            peer: (place & 0xf_ffff) as usize,
            expected: field(offset_of!(Waiter, expected)),
            seen: field(offset_of!(Waiter, seen)),
        })
    }

    /// None unless it is a collective's wait for another rank, or for the transport.
    fn wait(&self, block: u32) -> Option<Wait> {
        let Place { round, tick, phase, is_for_transport, peer, expected, seen, .. } =
            self.place(block)?;
        Some(Wait {
            block,
            round,
            phase: phase?,
            is_for_transport,
            peer: self.group.members()[self.peer(peer)],
            expected,
            seen,
            tick,
        })
    }
}

/// One block's `Waiter`, unpacked.
#[derive(Default)]
struct Place {
    round: u32,
    tick: u8,
    phase: Option<Phase>,
    /// Whether it waits for another block of its own grid.
    is_local: bool,
    is_transfer: bool,
    is_for_transport: bool,
    peer: usize,
    expected: u64,
    seen: u64,
}

impl Watched for Recorder {
    fn abort(&self) {
        self.status.word(offset_of!(Status, abort)).store(1, Ordering::Release);
    }

    fn state(&self, ask_device: bool) -> Option<CommunicatorState> {
        // Read before the counts, which are then final.
        let is_closing = self.is_closing.load(Ordering::Acquire);
        let on_device = ask_device.then(|| self.device_state.try_read()).flatten();
        let log = self.known_calls(on_device.as_ref().map(|on_device| &on_device.state.calls[..]));
        let started = log.started();
        let blocks = log.last_label().map_or(1, |label| label.blocks);
        // Waits in a call that is begun and not recorded are of a grid for which the GPU has not found
        // room. That call counts as not started.
        let is_partly_started = on_device.as_ref().is_some_and(|own| own.begun > started);
        let waiting_blocks = if is_partly_started { 0 } else { blocks };
        let is_behind = |&low: &u64| ((low as u32).wrapping_sub(started as u32) as i32) < 0;
        let has_finished =
            on_device.map(|own| !own.state.finished[..blocks as usize].iter().any(is_behind));
        let waits: Vec<Wait> = (0..waiting_blocks).filter_map(|block| self.wait(block)).collect();
        let in_transfers: Vec<Place> = self.places().filter(|place| place.is_transfer).collect();
        let transfer = |&Place { peer, expected, seen, .. }: &Place| TransferWait {
            peer: self.group.members()[self.peer(peer)],
            expected,
            seen,
        };

        let mut standing = self.standing.lock();
        // A transfer's round counts its chunks, so the sum changes while any block advances.
        let progress = in_transfers.iter().map(|place| place.round).reduce(u32::wrapping_add);
        let place = waits.iter().map(|wait| (started, wait.round, wait.tick)).min();
        let place = place.or(progress.map(|round| (started, round, u8::MAX)));
        *standing = place
            .map(|place| standing.filter(|own| own.0 == place).unwrap_or((place, Moment::now())));
        let stalled_for = standing.map_or(Duration::ZERO, |(_, since)| since.elapsed());
        drop(standing);

        let finished = match waits.is_empty() {
            true => has_finished.map(|has_finished| started.saturating_sub((!has_finished).into())),
            false => Some(started.saturating_sub(1)),
        };
        let (enqueued, expired) =
            (self.order.enqueued(), self.read(offset_of!(Status, expired)) != 0);
        let usual = self.group.context().timeout;
        let timeout = self.timeouts.lock().of_call(started.saturating_sub(1), usual);
        Some(CommunicatorState {
            id: self.id,
            group_size: self.group.size(),
            members: Members::new(self.group.members()),
            enqueued,
            started,
            finished,
            calls: log.calls(),
            waits,
            transfers: in_transfers.iter().map(transfer).collect(),
            stalled_for,
            expired,
            timeout,
            is_closing,
            is_aborted: self.is_aborted() || self.refusal().is_some(),
        })
    }

    fn abort_if_split_from(&self, channel: u16) {
        if self.group.exchange().is_split_from(channel) {
            self.abort();
        }
    }

    fn renew(&self, is_last_time: bool) {
        let places: Vec<Place> = self.places().collect();
        let mut since = self.waiting_since.lock();
        *since = (!places.is_empty()).then(|| since.unwrap_or_else(Moment::now));
        let waited = since.map_or(Duration::ZERO, Moment::elapsed);

        let usual = self.group.context().timeout;
        let limit = self.longest_timeout().unwrap_or_default().max(usual) + VERDICT_TIME;
        // A wait in a collective or a transfer ends with a verdict. No other does, such as one in a
        // user's kernel.
        let is_overdue = waited >= limit
            && places.iter().all(|place| place.phase.is_none() && !place.is_transfer);
        let deadline =
            if is_last_time || is_overdue { limit } else { waited + limit + self.last_resort };
        let nanoseconds = deadline.as_nanos().try_into().unwrap_or(u64::MAX);
        self.status.word(offset_of!(Status, timeout_ns)).store(nanoseconds, Ordering::Relaxed);
    }

    fn longest_timeout(&self) -> Option<Duration> {
        self.timeouts.lock().longest(self.group.context().timeout)
    }
}

impl Drop for Recorder {
    /// Its kernels may still be queued, or in a graph, and nobody will watch them.
    fn drop(&mut self) {
        if !self.is_in_forked_child() {
            self.renew(true);
        }
    }
}
