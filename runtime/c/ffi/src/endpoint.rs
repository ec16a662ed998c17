//! One rank's end of a communicator, as C calls it: with raw streams and raw pointers.

use std::{
    collections::{BTreeMap, btree_map::Entry},
    ffi::c_void,
    sync::Arc,
};

use parking_lot::Mutex;
use symheap::{Backend, Communicator, Result, Stream};

use crate::{Job, Regions};

/// A communicator, with the streams and the shared memory that have been used on it.
pub struct Endpoint {
    /// The runtime that it belongs to.
    pub job: Arc<Job>,
    /// What runs its calls.
    pub communicator: Communicator,
    /// The memory on which its calls need no copy.
    pub regions: Regions,
    streams: Streams,
}

enum Streams {
    /// By their `CUstream`. The communicator tells streams apart by their wrappers, so each gets one.
    Borrowed(Mutex<BTreeMap<usize, Stream>>),
    /// It stands for all of the caller's.
    Simulated(Stream),
}

impl Endpoint {
    /// `communicator` must be of `job`.
    pub fn new(job: Arc<Job>, communicator: Communicator) -> Result<Self> {
        let streams = job.with_runtime(|runtime| match runtime.backend() {
            Backend::Sim => runtime.stream().map(Streams::Simulated),
            _ => Ok(Streams::Borrowed(Mutex::default())),
        })?;
        Ok(Self { job, regions: Regions::new(communicator.group().clone()), communicator, streams })
    }

    /// Whether it runs on the simulator.
    pub fn is_simulated(&self) -> bool {
        matches!(self.streams, Streams::Simulated(_))
    }

    /// The stream that a `cudaStream_t` means.
    ///
    /// # Safety
    /// It must be of this rank's GPU, and live until a call on another stream has been queued,
    /// unless the communicator has brief streams.
    pub unsafe fn stream(&self, raw: *mut c_void) -> Result<Stream> {
        let known = match &self.streams {
            Streams::Simulated(stream) => return Ok(stream.clone()),
            Streams::Borrowed(known) => known,
        };
        match known.lock().entry(raw.addr()) {
            Entry::Occupied(entry) => Ok(entry.get().clone()),
            Entry::Vacant(entry) => {
                // SAFETY: the runtime uses only the streams of a communicator's last two calls.
                let wrap = |runtime: &symheap::Runtime| unsafe { runtime.stream_from_raw(raw) };
                Ok(entry.insert(self.job.with_runtime(wrap)?).clone())
            }
        }
    }

    /// Comes last in each call. A C program has no way to wait for the simulator, so this does.
    pub fn finish_if_simulated(&self) -> Result<()> {
        match &self.streams {
            Streams::Simulated(stream) => stream.synchronize(),
            Streams::Borrowed(_) => Ok(()),
        }
    }

    /// Releases its workspace and its regions. Collective, unless it has failed or its runtime is
    /// closed: then they stay taken, and nobody is waited for.
    ///
    /// # Safety
    /// No graph that holds its calls may be replayed afterwards.
    pub unsafe fn destroy(self) -> Result<()> {
        if self.job.is_closed() || self.communicator.poll_error().is_some() {
            return Ok(());
        }
        self.communicator.destroy()?;
        // SAFETY: the caller's promise.
        unsafe { self.regions.release_all() }
    }
}
