//! Hang detection: a watchdog thread on each rank, and the diagnosis that they reach together.

mod agent;
mod diagnosis;
mod records;
mod stragglers;

use std::{
    any::Any,
    sync::{
        Arc, OnceLock, Weak,
        atomic::{AtomicBool, AtomicUsize, Ordering},
    },
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use parking_lot::{Condvar, Mutex};
pub(crate) use records::CommunicatorId;
pub use records::{CallRecord, CommunicatorState, Wait};
use records::{HostWait, Snapshot};
pub use stragglers::{Straggler, WaitMatrix};

use crate::{
    backend::Device,
    bootstrap::{
        Exchange, WaitWatcher,
        tcp::{Channel, random_token},
    },
    types::{Error, Result, VERDICT_TIME, Verdict},
};

/// A rank that has waited this long has the others questioned.
const SUSPICION: Duration = Duration::from_millis(250);
/// A question is answered with this many of each communicator's latest calls.
const CALLS_TOLD: usize = 4;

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

    /// Lets its waits go on until they have lasted `deadline`.
    fn renew(&self, _deadline: Duration) {}
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Stage {
    Watching,
    Decided,
    Drained,
    Settled,
}

/// What the watchdog thread shares with the rest of the rank.
pub(crate) struct Shared {
    rank: usize,
    places: Vec<String>,
    timeout: Duration,
    handler: Option<Arc<dyn VerdictHandler>>,
    device: Arc<dyn Device>,
    watched: Mutex<Vec<Weak<dyn Watched>>>,
    host_waits: Mutex<Vec<Weak<(Instant, HostWait)>>>,
    compiling: AtomicUsize,
    /// The calls known to have started on all communicators, and when that last changed.
    progress: Mutex<(u64, Instant)>,
    verdict: OnceLock<Verdict>,
    stage: Mutex<Stage>,
    stage_changed: Condvar,
    is_leaving: AtomicBool,
    is_stopping: AtomicBool,
}

impl WaitWatcher for Shared {
    fn begin_wait(&self, step: &str, limit: Duration, is_unbounded: bool) -> Arc<dyn Any> {
        let wait = HostWait { step: step.into(), waited: Duration::ZERO, limit, is_unbounded };
        let wait = Arc::new((Instant::now(), wait));
        let mut waits = self.host_waits.lock();
        waits.retain(|wait| wait.strong_count() > 0);
        waits.push(Arc::downgrade(&wait));
        wait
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

    /// Fails if a verdict comes soon.
    pub fn await_verdict(&self) -> Result<()> {
        self.wait_for(Stage::Decided, 2 * VERDICT_TIME);
        self.check()
    }

    /// Runs `work`, during which this rank counts as making progress.
    pub fn while_compiling<T>(&self, work: impl FnOnce() -> T) -> T {
        self.compiling.fetch_add(1, Ordering::Relaxed);
        scopeguard::defer! { self.compiling.fetch_sub(1, Ordering::Relaxed); }
        work()
    }

    /// From here on other ranks may go without a word.
    pub fn begin_leaving(&self) {
        self.is_leaving.store(true, Ordering::Release);
    }

    /// Makes this rank's kernels stop waiting.
    pub fn abort_all(&self) {
        self.watched().iter().for_each(|object| object.abort());
    }

    fn watched(&self) -> Vec<Arc<dyn Watched>> {
        self.watched.lock().iter().filter_map(Weak::upgrade).collect()
    }

    fn host_waits(&self) -> Vec<HostWait> {
        let waits = self.host_waits.lock();
        let open = waits.iter().filter_map(Weak::upgrade);
        open.map(|wait| HostWait { waited: wait.0.elapsed(), ..wait.1.clone() }).collect()
    }

    /// Looks at everything once, keeps track of progress, and renews the device's deadlines.
    fn is_troubled(&self) -> bool {
        let suspicion = SUSPICION.min(self.timeout / 4);
        let (mut started, mut is_troubled) = (0, false);
        for (object, state) in
            self.watched().iter().filter_map(|object| Some((object, object.state(false)?)))
        {
            started += state.started;
            is_troubled |=
                !state.waits.is_empty() && (state.expired || state.stalled_for >= suspicion);
            // If this process stops, the kernels give up by themselves soon after.
            let cap = self.timeout * diagnosis::HARD_CAP;
            object.renew(state.stalled_for.clamp(self.timeout, cap) + VERDICT_TIME);
        }
        let mut progress = self.progress.lock();
        if started != progress.0 || self.compiling.load(Ordering::Relaxed) > 0 {
            *progress = (started, Instant::now());
        }
        is_troubled
            || self.host_waits().iter().any(|wait| {
                wait.waited + VERDICT_TIME >= wait.limit.min(self.timeout)
                    && wait.waited >= suspicion
            })
    }

    fn snapshot(&self) -> Snapshot {
        let mut communicators = self.current_states();
        for state in &mut communicators {
            state.calls.drain(..state.calls.len().saturating_sub(CALLS_TOLD));
        }
        self.is_troubled();
        let idle_for = self.progress.lock().1.elapsed();
        Snapshot { communicators, idle_for, host_waits: self.host_waits() }
    }

    fn current_call(&self) -> Option<u64> {
        self.current_states().iter().find_map(|state| state.started.checked_sub(1))
    }

    /// A kernel that waits has told the host where it is. Otherwise the device must be asked.
    fn current_states(&self) -> Vec<CommunicatorState> {
        let current = |object: &Arc<dyn Watched>| {
            let state = object.state(false)?;
            if state.waits.is_empty() { object.state(true) } else { Some(state) }
        };
        self.watched().iter().filter_map(current).collect()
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
    waker: mio::Waker,
    thread: Mutex<Option<JoinHandle<()>>>,
}

pub(crate) struct Settings {
    pub timeout: Duration,
    pub handler: Option<Arc<dyn VerdictHandler>>,
    pub spans_hosts: bool,
    /// Each rank's host and GPU, in words.
    pub places: Vec<String>,
}

impl Watchdog {
    /// Collective over the job. It has sockets of its own, since through MPI sends to a stopped rank
    /// end up blocking sends to healthy ones.
    pub fn start(world: &Exchange, device: Arc<dyn Device>, settings: Settings) -> Result<Self> {
        let (Settings { timeout, handler, spans_hosts, places }, rank) = (settings, world.index());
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
            timeout,
            handler,
            device,
            watched: Mutex::default(),
            host_waits: Mutex::default(),
            compiling: 0.into(),
            progress: Mutex::new((0, Instant::now())),
            verdict: OnceLock::new(),
            stage: Stage::Watching.into(),
            stage_changed: Condvar::new(),
            is_leaving: false.into(),
            is_stopping: false.into(),
        });
        let agent = agent::Agent::new(Arc::clone(&shared), channel, tokens.len());
        let thread = thread::Builder::new().name("symheap-watch".into()).spawn(|| agent.run());
        let started = thread.map(|thread| Self { shared, waker, thread: Some(thread).into() });
        world.confirm("run its watchdog", started.map_err(Error::system("start a thread")))
    }

    /// Ends the thread. It waits for no other rank.
    pub fn stop(&self) {
        let Some(thread) = self.thread.lock().take() else { return };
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
