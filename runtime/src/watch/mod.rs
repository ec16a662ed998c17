//! Hang detection: a watchdog thread on each rank, and the diagnosis that they reach together.

mod agent;
mod diagnosis;
mod records;
mod status;
mod steps;
mod stragglers;

use std::{
    sync::{
        Arc, OnceLock, Weak,
        atomic::{AtomicBool, AtomicU64, Ordering},
    },
    thread::{self, JoinHandle},
    time::Duration,
};

use parking_lot::{Condvar, Mutex, MutexGuard};
pub(crate) use records::CommunicatorId;
use records::Snapshot;
pub use records::{CallRecord, CommunicatorState, TransferWait, Wait};
use status::Inquiries;
pub use status::{JobStatus, LocalJob, RankState, RankStatus};
use steps::Steps;
pub use stragglers::{Straggler, WaitMatrix};

use crate::{
    backend::Device,
    bootstrap::{
        Exchange, StepWait, WaitWatcher,
        tcp::{Channel, random_token},
    },
    process::{Backoff, Interrupt, Moment, Process},
    types::{Error, Result, VERDICT_TIME, Verdict},
};

/// A rank that has waited this long has the others questioned.
const SUSPICION: Duration = Duration::from_millis(250);
/// The same for a step on the host, where ranks often wait for one that compiles.
const SUSPICION_ON_HOST: Duration = Duration::from_secs(1);
/// Another rank's longer timeout holds for this long after the leader last told of it.
const GRANT_TIME: Duration = Duration::from_secs(2);
/// A device that has not drained after this long is busy.
const PROBE_TIME: Duration = Duration::from_millis(200);
/// That it has drained is believed for this long after the probe began.
const PROBE_VALIDITY: Duration = Duration::from_secs(2);
/// A question is answered with this many of each communicator's latest calls.
const CALLS_TOLD: usize = 4;
/// And with this many of the communicators that were dropped last.
const DROPPED_TOLD: usize = 16;

/// What a program does about a verdict. Both methods run on the watchdog's thread, on every rank that
/// it reaches, even while the other threads are stuck inside NVSHMEM.
pub trait VerdictHandler: Send + Sync {
    /// The verdict is fixed. On its [`reporter`](Verdict::reporter) this runs before any other rank
    /// knows. If a rank died, the launcher may end the process within a second.
    fn decided(&self, verdict: &Verdict);

    /// Every reachable rank has drained its streams, so the process may exit.
    fn settled(&self, verdict: &Verdict);
}

/// Something on this rank that waits on the device.
pub(crate) trait Watched: Send + Sync {
    /// Ends its waits.
    fn abort(&self);

    /// For a communicator, its records. Asking the device may take a moment.
    fn state(&self, _ask_device: bool) -> Option<CommunicatorState> {
        None
    }

    /// The same, if it is a communicator on a split of the group with this channel.
    fn abort_if_split_from(&self, _channel: u16) {}

    /// Sets its kernels' deadline anew. It is a short one if nobody will look again.
    fn renew(&self, _is_last_time: bool) {}

    /// The longest timeout that the program asks for on it.
    fn longest_timeout(&self) -> Option<Duration> {
        None
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Stage {
    Watching,
    Decided,
    Drained,
    Settled,
}

/// When a wait for the device began, and whether it has ended.
type Probe = (Moment, Arc<AtomicBool>);

/// What the watchdog thread shares with the rest of the rank.
pub(crate) struct Shared {
    rank: usize,
    places: Vec<String>,
    outer_ranks: Vec<usize>,
    timeout: Duration,
    setup_timeout: Duration,
    handler: Option<Arc<dyn VerdictHandler>>,
    device: Arc<dyn Device>,
    watched: Mutex<Vec<Weak<dyn Watched>>>,
    dropped: Mutex<Vec<(CommunicatorId, Option<u64>)>>,
    steps: Mutex<Steps>,
    /// The longest timeout that any rank asks for, and when the leader told of it.
    granted: Mutex<Option<(Duration, Moment)>>,
    probe: Mutex<Option<Probe>>,
    /// The threads that are compiling, and when one last finished.
    compiling: Mutex<(usize, Option<Moment>)>,
    /// The calls known to have started on all communicators, and when that last changed.
    progress: Mutex<(u64, Moment)>,
    /// How often the thread has read its sockets.
    rounds: AtomicU64,
    verdict: OnceLock<Verdict>,
    stage: Mutex<Stage>,
    stage_changed: Condvar,
    is_closing: AtomicBool,
    is_abandoning: AtomicBool,
    is_leaving: AtomicBool,
    is_stopping: AtomicBool,
}

impl WaitWatcher for Shared {
    fn begin_wait(&self, wait: &Arc<StepWait>) {
        self.steps.lock().enter(wait);
    }

    fn longest_timeout(&self) -> Duration {
        self.own_longest_timeout().max(self.granted()).unwrap_or_default()
    }

    fn check(&self) -> Result<()> {
        self.verdict.get().map_or(Ok(()), |verdict| Err(Error::Verdict(Box::new(verdict.clone()))))
    }
}

impl Shared {
    pub fn watch(&self, object: Weak<dyn Watched>) {
        let mut watched = self.watched.lock();
        watched.retain(|object| object.strong_count() > 0);
        watched.push(object);
    }

    pub fn note_dropped(&self, id: CommunicatorId, enqueued: Option<u64>) {
        let mut dropped = self.dropped.lock();
        dropped.truncate(DROPPED_TOLD - 1);
        dropped.insert(0, (id, enqueued));
    }

    /// Fails if a verdict comes soon.
    pub fn await_verdict(&self, interrupt: &Interrupt) -> Result<()> {
        let start = Moment::now();
        interrupt.repeat(|limit| {
            Ok(self.wait_for(Stage::Decided, limit) || start.elapsed() >= 2 * VERDICT_TIME)
        })?;
        self.check()
    }

    /// Runs `work`, during which this rank counts as making progress.
    pub fn while_compiling<T>(&self, work: impl FnOnce() -> T) -> T {
        self.compiling.lock().0 += 1;
        scopeguard::defer! {
            let mut compiling = self.compiling.lock();
            *compiling = (compiling.0 - 1, Some(Moment::now()));
        }
        work()
    }

    /// From here on this rank makes no call.
    pub fn announce_closing(&self) {
        self.is_closing.store(true, Ordering::Release);
    }

    /// Ends this rank's votes on the group with this `channel`, and all its waits on that group's splits.
    pub fn abort_splits(&self, channel: u16) {
        self.steps.lock().abort(channel);
        self.watched().iter().for_each(|object| object.abort_if_split_from(channel));
    }

    /// From here on other ranks may go at any moment.
    pub fn begin_leaving(&self) {
        self.is_leaving.store(true, Ordering::Release);
    }

    /// Makes this rank's kernels stop waiting.
    fn abort_all(&self) {
        self.watched().iter().for_each(|object| object.abort());
    }

    fn watched(&self) -> Vec<Arc<dyn Watched>> {
        self.watched.lock().iter().filter_map(Weak::upgrade).collect()
    }

    fn granted(&self) -> Option<Duration> {
        self.granted.lock().filter(|(_, told)| told.elapsed() < GRANT_TIME).map(|own| own.0)
    }

    fn own_longest_timeout(&self) -> Option<Duration> {
        self.watched().iter().filter_map(|object| object.longest_timeout()).max()
    }

    fn renew_deadlines(&self, is_last_time: bool) {
        self.watched().iter().for_each(|object| object.renew(is_last_time));
    }

    /// Looks at everything once, and keeps track of progress.
    fn is_troubled(&self) -> bool {
        let suspicion = SUSPICION.min(self.timeout / 4);
        let (mut started, mut is_troubled) = (0, false);
        for state in self.watched().iter().filter_map(|object| object.state(false)) {
            started += state.started;
            is_troubled |= state.is_waiting() && (state.expired || state.stalled_for >= suspicion);
        }
        let mut progress = self.progress.lock();
        if started != progress.0 || self.compiling.lock().0 > 0 {
            *progress = (started, Moment::now());
        }
        is_troubled
            || self.steps.lock().waits(Duration::ZERO).iter().any(|wait| {
                let early = wait.limit.min(self.timeout).saturating_sub(VERDICT_TIME);
                wait.waited >= early.clamp(suspicion, SUSPICION_ON_HOST)
            })
    }

    fn snapshot(&self) -> Snapshot {
        // Read before the calls' counts, which are then final if the rank is closing.
        let is_closing = self.is_closing.load(Ordering::Acquire);
        let (longest_timeout, steps) = (self.own_longest_timeout(), self.steps.lock());
        let (host_waits, turns) =
            (steps.waits(longest_timeout.unwrap_or_default()), steps.turns.clone());
        drop(steps);
        let is_device_busy = self.probe().as_ref().and_then(|(since, is_drained)| {
            let is_busy = !is_drained.load(Ordering::Acquire);
            (!is_busy || since.elapsed() >= PROBE_TIME).then_some(is_busy)
        });

        // Only the device knows whether a waiting kernel's whole grid has started.
        let mut communicators: Vec<_> =
            self.watched().iter().filter_map(|object| object.state(true)).collect();
        for state in &mut communicators {
            state.calls.drain(..state.calls.len().saturating_sub(CALLS_TOLD));
        }
        self.is_troubled();
        let idle_for = self.progress.lock().1.elapsed();
        let (compiling, compiled) = *self.compiling.lock();
        Snapshot {
            communicators,
            dropped: self.dropped.lock().clone(),
            idle_for,
            host_waits,
            turns,
            longest_timeout,
            is_compiling: compiling > 0 || compiled.is_some_and(|at| at.elapsed() < self.timeout),
            is_closing,
            is_device_busy,
        }
    }

    /// Finds out whether the device has work, which the counts of calls cannot tell once someone
    /// else's graph holds some. It would wreck a capture, so only a rank about to be blamed is probed,
    /// or one that is closing.
    fn probe_device(&self) {
        let mut probe = self.probe();
        if probe.is_none() {
            let (device, is_drained) = (Arc::clone(&self.device), Arc::<AtomicBool>::default());
            *probe = Some((Moment::now(), Arc::clone(&is_drained)));
            let wait = move || is_drained.store(device.synchronize().is_ok(), Ordering::Release);
            let _ = thread::Builder::new().name("symheap-probe".into()).spawn(wait);
        }
    }

    fn probe(&self) -> MutexGuard<'_, Option<Probe>> {
        let mut probe = self.probe.lock();
        probe.take_if(|(since, is_drained)| {
            is_drained.load(Ordering::Acquire) && since.elapsed() > PROBE_VALIDITY
        });
        probe
    }

    /// For [`JobStatus`], which tells what is so now, and excuses nothing.
    fn present_snapshot(&self) -> Snapshot {
        let snapshot = self.snapshot();
        Snapshot { is_compiling: self.compiling.lock().0 > 0, ..snapshot }
    }

    /// A verdict on a dead rank cannot wait for a blocked driver, so the device is asked only if no
    /// waiting kernel has told the host where it is.
    fn current_call(&self) -> Option<u64> {
        self.watched().iter().find_map(|object| {
            let told = object.state(false)?;
            let state = if told.waits.is_empty() { object.state(true)? } else { told };
            state.started.checked_sub(1)
        })
    }

    fn accept(&self, verdict: Verdict) {
        self.handler.iter().for_each(|handler| handler.decided(&verdict));
        self.verdict.get_or_init(|| verdict);
        self.abort_all();
        self.reach(Stage::Decided);
    }

    fn drain(&self) {
        let _ = self.device.synchronize();
        self.reach(Stage::Drained);
    }

    fn stage(&self) -> Stage {
        *self.stage.lock()
    }

    fn reach(&self, stage: Stage) {
        if stage == Stage::Settled && self.stage() < stage {
            self.handler
                .iter()
                .zip(self.verdict.get())
                .for_each(|(handler, verdict)| handler.settled(verdict));
        }
        let mut own = self.stage.lock();
        *own = stage.max(*own);
        self.stage_changed.notify_all();
    }

    fn wait_for(&self, stage: Stage, limit: Duration) -> bool {
        !self
            .stage_changed
            .wait_while_for(&mut self.stage.lock(), |own| *own < stage, limit)
            .timed_out()
    }
}

/// This rank's watchdog. Dropping it ends the thread.
pub(crate) struct Watchdog {
    pub shared: Arc<Shared>,
    process: Process,
    waker: mio::Waker,
    thread: Mutex<Option<JoinHandle<()>>>,
}

pub(crate) struct Settings {
    pub timeout: Duration,
    /// How long a vote waits for a rank that is compiling.
    pub setup_timeout: Duration,
    pub handler: Option<Arc<dyn VerdictHandler>>,
    /// Each rank's host.
    pub hosts: Vec<String>,
    /// Each rank's host and GPU, in words.
    pub places: Vec<String>,
    pub outer_ranks: Vec<usize>,
}

impl Watchdog {
    /// Collective over the job. It has sockets of its own, since through MPI sends to a stopped rank
    /// end up blocking sends to healthy ones.
    pub fn start(world: &Exchange, device: Arc<dyn Device>, settings: Settings) -> Result<Self> {
        let Settings { timeout, setup_timeout, handler, hosts, places, outer_ranks } = settings;
        let (rank, process) = (world.index(), Process::here());
        let spans_hosts = hosts.iter().any(|host| *host != hosts[0]);
        let bind = || {
            let (channel, contact, waker) = Channel::bind(rank, spans_hosts)?;
            Ok((contact, random_token()?, channel, waker))
        };
        let bound = bind().map_err(Error::system::<std::io::Error>("listen on a socket"));
        let (contact, token, mut channel, waker) = world.confirm("start its watchdog", bound)?;
        let (contacts, tokens): (Vec<_>, Vec<_>) =
            world.vote("introduce its watchdog", Ok((contact, token)))?.into_iter().unzip();
        channel.join(tokens[0], contacts);
        // Only once a rank has been reached can the loss of its connection mean that it died.
        channel.close_ring(|own| world.confirm("connect its watchdog", own))?;

        let shared = Arc::new(Shared {
            rank,
            places,
            outer_ranks,
            timeout,
            setup_timeout,
            handler,
            device,
            watched: Mutex::default(),
            dropped: Mutex::default(),
            steps: Mutex::default(),
            granted: Mutex::default(),
            probe: Mutex::default(),
            compiling: Mutex::default(),
            progress: Mutex::new((0, Moment::now())),
            rounds: 0.into(),
            verdict: OnceLock::new(),
            stage: Stage::Watching.into(),
            stage_changed: Condvar::new(),
            is_closing: false.into(),
            is_abandoning: false.into(),
            is_leaving: false.into(),
            is_stopping: false.into(),
        });
        let inquiries = Inquiries::new(tokens[0], rank, hosts);
        let agent = agent::Agent::new(Arc::clone(&shared), channel, inquiries, tokens.len());
        let thread = thread::Builder::new().name("symheap-watch".into()).spawn(|| agent.run());
        let started =
            thread.map(|thread| Self { shared, process, waker, thread: Some(thread).into() });
        world.confirm("run its watchdog", started.map_err(Error::system("start a thread")))
    }

    /// Fails if a verdict has arrived, even one that is still unread because the process was stopped.
    pub fn catch_up(&self) -> Result<()> {
        let (rounds, start) = (|| self.shared.rounds.load(Ordering::Acquire), Moment::now());
        // The present round may have looked too early, and the next may only accept a connection.
        let (enough, mut backoff) = (rounds() + 3, Backoff::default());
        while rounds() < enough && start.elapsed() < VERDICT_TIME {
            let _ = self.waker.wake();
            backoff.pause();
        }
        self.shared.check()
    }

    /// Ends this rank's waits on the device. When it stops, ranks that wait for it will know at once.
    pub fn begin_abandoning(&self) {
        self.shared.is_abandoning.store(true, Ordering::Release);
        self.shared.abort_all();
    }

    /// Ends the thread. It waits for no other rank.
    pub fn stop(&self) {
        let Some(thread) = self.thread.lock().take() else { return };
        if self.process.has_forked() {
            // The thread is the parent's, and so is whatever the waker would wake.
            return std::mem::forget(thread);
        }
        // The last handle may be dropped by the watchdog's own threads.
        let is_own_thread = thread.thread().id() == thread::current().id();
        self.shared.is_stopping.store(true, Ordering::Release);
        let _ = self.waker.wake();
        if !is_own_thread {
            let _ = thread.join();
        }
    }
}

impl Drop for Watchdog {
    fn drop(&mut self) {
        self.stop();
    }
}
