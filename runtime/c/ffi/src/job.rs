//! A runtime that several handles share, and that is ended when the process exits.

use std::{
    process,
    sync::{
        Arc, Once, Weak,
        atomic::{AtomicU32, Ordering},
    },
};

use parking_lot::{Mutex, RwLock};
use symheap::{Error, Result, Runtime, RuntimeBuilder, SocketBootstrap};

use crate::{Meeting, guard};

/// Each with the process that started it.
static JOBS: Mutex<Vec<(u32, Weak<Job>)>> = Mutex::new(Vec::new());
/// The process that last started one. A forked child must not touch locks that it inherited.
static STARTER: AtomicU32 = AtomicU32::new(0);

/// One rank's runtime, until it is closed.
pub struct Job(RwLock<Option<Runtime>>);

impl Job {
    /// Collective over the ranks of `meeting`.
    pub fn start(builder: RuntimeBuilder, meeting: &mut Meeting) -> Result<Arc<Self>> {
        let bootstrap = SocketBootstrap::connect(meeting.rank(), |own| meeting.all_gather(&own))?;
        let job = Arc::new(Self(Some(builder.init(bootstrap)?).into()));

        let mut jobs = JOBS.lock();
        jobs.retain(|(_, job)| job.strong_count() > 0);
        jobs.push((process::id(), Arc::downgrade(&job)));
        STARTER.store(process::id(), Ordering::Relaxed);
        static AT_EXIT: Once = Once::new();
        // SAFETY: the function takes nothing, and does not unwind.
        AT_EXIT.call_once(|| _ = unsafe { libc::atexit(abandon_open_jobs) });
        Ok(job)
    }

    /// `work` must not wait for other ranks.
    pub fn with_runtime<T>(&self, work: impl FnOnce(&Runtime) -> Result<T>) -> Result<T> {
        self.0.read().as_ref().map_or(Err(Error::Closed), work)
    }

    /// Whether it has been destroyed or abandoned.
    pub fn is_closed(&self) -> bool {
        self.0.read().is_none()
    }

    /// [`Runtime::destroy`], unless it is closed.
    pub fn destroy(&self) -> Result<()> {
        self.take().map_or(Ok(()), Runtime::destroy)
    }

    /// [`Runtime::abandon`], unless it is closed.
    pub fn abandon(&self) {
        if let Some(runtime) = self.take() {
            runtime.abandon();
        }
    }

    fn take(&self) -> Option<Runtime> {
        self.0.write().take()
    }
}

/// A watchdog reads memory that CUDA unmaps at exit, and its peers would take it for dead. This is
/// registered after CUDA's own handlers, and so runs before them.
extern "C" fn abandon_open_jobs() {
    if STARTER.load(Ordering::Relaxed) == process::id() {
        let _ = guard(|| {
            let jobs = std::mem::take(&mut *JOBS.lock());
            let own = jobs.iter().filter(|(starter, _)| *starter == process::id());
            own.filter_map(|(_, job)| job.upgrade()).for_each(|job| job.abandon());
            Ok(())
        });
    }
}
