//! Streams: ordered queues of device work.

mod access;
mod graph;
mod kernel;
mod order;

use std::{
    sync::{
        Arc, OnceLock,
        atomic::{AtomicU64, Ordering},
    },
    time::Duration,
};

pub(crate) use access::Access;
use access::Recording;
use bytemuck::Pod;
pub use graph::Graph;
pub use kernel::{Kernel, KernelArgs};
pub(crate) use order::{Handover, StreamOrder};
use parking_lot::RwLock;
use symheap_kernels::abi::HoldArgs;

use crate::{
    backend::{self, Queue},
    context::Context,
    memory::{DeviceSlice, Mapped},
    types::{Error, LaunchShape, Result},
    watch::Watched,
};

/// An ordered queue of device work. Clones are the same stream.
#[derive(Clone)]
pub struct Stream(Arc<State>);

struct State {
    context: Arc<Context>,
    queue: Box<dyn Queue>,
    /// The caller's own stream, which others may capture.
    is_borrowed: bool,
    /// The last hold that was let go, where the device can see it. A borrowed stream gets it on
    /// first use, because it may be wrapped inside a framework's capture, which forbids allocating.
    released: OnceLock<Mapped>,
    last_ticket: AtomicU64,
    /// Present during [`Stream::capture`]. It is read for as long as work is being queued.
    recording: RwLock<Option<Recording>>,
}

impl State {
    fn released(&self) -> Result<&Mapped> {
        if let Some(word) = self.released.get() {
            return Ok(word);
        }
        let word = Mapped::new(&self.context, size_of::<u64>())?;
        Ok(self.released.get_or_init(|| word))
    }

    fn release(&self, ticket: u64) {
        let is_rank = !self.context.lifetimes.process.has_forked();
        if let Some(released) = self.released.get().filter(|_| is_rank) {
            released.word(0).fetch_max(ticket, Ordering::Release);
        }
    }
}

impl Watched for State {
    /// Ends every hold and sleep.
    fn abort(&self) {
        self.release(u64::MAX);
    }
}

impl Stream {
    pub(crate) fn new(
        context: &Arc<Context>,
        queue: Box<dyn Queue>,
        is_borrowed: bool,
    ) -> Result<Self> {
        let state = Arc::new(State {
            released: OnceLock::new(),
            context: Arc::clone(context),
            queue,
            is_borrowed,
            last_ticket: 0.into(),
            recording: RwLock::default(),
        });
        if !is_borrowed {
            state.released()?;
        }
        context.watchdog.shared.watch(Arc::<State>::downgrade(&state));
        Ok(Self(state))
    }

    /// The `CUstream`; null on the simulator.
    pub fn as_raw(&self) -> *mut std::ffi::c_void {
        std::ptr::with_exposed_provenance_mut(self.0.queue.raw())
    }

    /// Copies from the host after the stream's earlier work, and waits for that.
    pub fn upload<'a, T: Pod>(&self, to: impl Into<DeviceSlice<'a, T>>, from: &[T]) -> Result<()> {
        let to = to.into();
        let access = self.access_outside_capture()?;
        to.check_owner(self.context(), "to")?;
        check_lengths(to.len(), from.len())?;
        access.wait_interruptibly()?;
        // SAFETY: the view is live, and as long as the data.
        unsafe { access.queue().upload(to.address(), bytemuck::cast_slice(from)) }
    }

    /// Copies to the host after the stream's earlier work, and waits for that.
    pub fn download<'a, T: Pod>(&self, from: impl Into<DeviceSlice<'a, T>>) -> Result<Vec<T>> {
        let from = from.into();
        let access = self.access_outside_capture()?;
        from.check_owner(self.context(), "from")?;
        let mut data = vec![T::zeroed(); from.len()];
        access.wait_interruptibly()?;
        // SAFETY: the view is live, and as long as the data.
        unsafe { access.queue().download(bytemuck::cast_slice_mut(&mut data), from.address()) }?;
        Ok(data)
    }

    /// Queues a copy between two places on this rank's device.
    pub fn copy<'a, T: Pod>(
        &self,
        to: impl Into<DeviceSlice<'a, T>>,
        from: impl Into<DeviceSlice<'a, T>>,
    ) -> Result<()> {
        let (to, from) = (to.into(), from.into());
        let access = self.access()?;
        to.check_owner(self.context(), "to").and(from.check_owner(self.context(), "from"))?;
        check_lengths(to.len(), from.len())?;
        if to.overlaps(&from) {
            return Err(Error::invalid("to", "it overlaps the source"));
        }
        access.keep([to.origin.token(), from.origin.token()].into_iter().flatten());
        // SAFETY: both views are this long, and their memory is kept.
        unsafe { access.queue().copy(to.address(), from.address(), to.bytes()) }
    }

    /// Queues setting every byte of `to` to `byte`.
    pub fn fill<'a, T: Pod>(&self, to: impl Into<DeviceSlice<'a, T>>, byte: u8) -> Result<()> {
        let to = to.into();
        let access = self.access()?;
        to.check_owner(self.context(), "to")?;
        access.keep(to.origin.token());
        // SAFETY: the view's memory is kept.
        unsafe { access.queue().fill(to.address(), byte, to.bytes()) }
    }

    /// Marks the end of the work queued so far.
    pub fn record(&self, event: &Event) -> Result<()> {
        let access = self.access_outside_capture()?;
        access.queue().record(&*event.0)
    }

    /// Makes later work wait for the event's latest mark.
    pub fn wait(&self, event: &Event) -> Result<()> {
        let access = self.access_outside_capture()?;
        access.queue().wait(&*event.0)
    }

    /// Waits for the queued work. It cannot tell whether a collective gave up:
    /// [`Communicator::synchronize`](crate::Communicator::synchronize) does.
    pub fn synchronize(&self) -> Result<()> {
        let access = self.access_outside_capture()?;
        access.wait_interruptibly()?;
        access.queue().synchronize()
    }

    /// Keeps later work from starting until the guard is dropped or `limit` has passed, so that
    /// calls can be queued and then run back to back. Loading a kernel may wait for the hold.
    pub fn hold(&self, limit: Duration) -> Result<Hold<'_>> {
        let access = self.access_outside_capture()?;
        let ticket = self.0.last_ticket.fetch_add(1, Ordering::Relaxed) + 1;
        self.occupy(&access, ticket, limit)?;
        Ok(Hold { stream: self, ticket })
    }

    /// Queues a kernel that idles for `duration`.
    pub fn sleep(&self, duration: Duration) -> Result<()> {
        self.occupy(&self.access()?, u64::MAX, duration)
    }

    fn occupy(&self, access: &Access<'_>, ticket: u64, limit: Duration) -> Result<()> {
        let limit_ns = limit.as_nanos().try_into().unwrap_or(u64::MAX);
        let released = self.0.released()?;
        let arguments = [HoldArgs { released: released.address(), ticket, limit_ns }];
        let (function, shape) = (self.context().hold_kernel, LaunchShape::new(1, 1));
        access.keep([&released.token]);
        // SAFETY: the kernel reads only `released`, which is kept.
        unsafe { access.queue().launch(function, shape, bytemuck::cast_slice(&arguments)) }
    }

    /// By anyone.
    pub(crate) fn is_capturing(&self) -> Result<bool> {
        Ok(self.0.queue.capture_id()?.is_some())
    }

    pub(crate) fn context(&self) -> &Arc<Context> {
        &self.0.context
    }

    pub(crate) fn check_owner(&self, context: &Arc<Context>) -> Result<()> {
        if Arc::ptr_eq(self.context(), context) {
            return Ok(());
        }
        Err(Error::invalid("stream", "it belongs to another runtime"))
    }
}

fn check_lengths(to: usize, from: usize) -> Result<()> {
    if to == from {
        return Ok(());
    }
    Err(Error::invalid("to", format!("it has {to} elements, but the source has {from}")))
}

/// Lets its stream go on when dropped.
#[must_use = "dropping it lets the stream go on"]
pub struct Hold<'a> {
    stream: &'a Stream,
    ticket: u64,
}

impl Drop for Hold<'_> {
    fn drop(&mut self) {
        self.stream.0.release(self.ticket);
    }
}

/// A mark in a stream.
pub struct Event(pub(crate) Box<dyn backend::Event>);

impl Event {
    /// Waits for this event, and gives the device time from `start` to it.
    pub fn since(&self, start: &Event) -> Result<Duration> {
        self.0.since(&*start.0)
    }
}
