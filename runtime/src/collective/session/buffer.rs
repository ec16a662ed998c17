//! The memory in which sessions run, one after another.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use super::Session;
use crate::{
    collective::Communicator,
    memory::SymmetricBuffer,
    stream::{Event, Stream},
    types::{Error, Result},
};

/// Each result starts on such a boundary.
const ALIGNMENT: usize = 256;
const MOST_CALLS: usize = 1024;

/// Symmetric memory for [`Session`]s, from [`Communicator::session_buffer`].
///
/// Dropping it waits for nobody, and so leaves its space taken until the runtime is destroyed.
pub struct SessionBuffer<'c> {
    pub(super) communicator: &'c Communicator,
    pub(super) memory: SymmetricBuffer<u8>,
    pub(super) side_stream: Stream,
    /// Marks the caller's work for the side stream.
    pub(super) ready: Event,
    /// Marks the end of each call of a session.
    pub(super) done: Vec<Event>,
    overlap_bytes: AtomicUsize,
    pub(super) is_open: AtomicBool,
}

impl Communicator {
    /// Room for sessions of up to `max_bytes`, as [`SessionBuffer::bytes_for`] counts them, and
    /// `max_calls` calls. A batch is one call. Collective.
    pub fn session_buffer(&self, max_bytes: usize, max_calls: usize) -> Result<SessionBuffer<'_>> {
        let context = self.group.context();
        let create = || {
            if !(1..=MOST_CALLS).contains(&max_calls) {
                return Err(Error::invalid(
                    "max_calls",
                    format!("{max_calls} is not from 1 to {MOST_CALLS}"),
                ));
            }
            let event = || context.device.untimed_event().map(Event);
            let side_stream = Stream::new(context, context.device.urgent_queue()?, false)?;
            Ok((side_stream, event()?, (0..max_calls).map(|_| event()).collect::<Result<_>>()?))
        };
        let (side_stream, ready, done) = self.group.vote("create a session buffer", create())?;
        self.group.exchange().agree("the calls in a session", max_calls)?;
        self.prepare_collectives(&[])?;
        Ok(SessionBuffer {
            communicator: self,
            memory: self.group.alloc(max_bytes)?,
            side_stream,
            ready,
            done,
            // On a shared GPU the kernel was faster than the copies at every size.
            overlap_bytes: if self.machine.shared_gpu { usize::MAX } else { 1 << 20 }.into(),
            is_open: false.into(),
        })
    }
}

impl SessionBuffer<'_> {
    /// The room that `ranks` need for tensors whose slices have these sizes in bytes: the inputs of
    /// gathers, and the outputs of reduce-scatters.
    pub fn bytes_for(ranks: usize, slices: impl IntoIterator<Item = usize>) -> usize {
        let region = |bytes: usize| bytes.saturating_mul(ranks).checked_next_multiple_of(ALIGNMENT);
        slices
            .into_iter()
            .map(|bytes| region(bytes).unwrap_or(usize::MAX))
            .fold(0, usize::saturating_add)
    }

    /// Calls whose slices have this many bytes together run on a stream of their own, beside the
    /// caller's work, and within a domain gathers then use the copy engines. By default 1 MiB;
    /// on a shared GPU, none do.
    pub fn overlap_from(&self) -> usize {
        self.overlap_bytes.load(Ordering::Relaxed)
    }

    /// Changes that. All members must do so before the same call.
    pub fn set_overlap_from(&self, bytes: usize) {
        self.overlap_bytes.store(bytes, Ordering::Relaxed);
    }

    /// Opens a session for work on `stream`. Local; only one can be open.
    pub fn open<'b>(&'b self, stream: &'b Stream) -> Result<Session<'b>> {
        // In-place inputs must not be written before the last session has ended, on any stream.
        self.communicator.follow_earlier_calls(stream)?;
        if self.is_open.swap(true, Ordering::Acquire) {
            return Err(Error::invalid("session", "another one is open"));
        }
        Ok(Session::new(self, stream))
    }

    /// Waits for all members' devices, then returns the space to the heap. Collective.
    pub fn destroy(self) -> Result<()> {
        self.memory.free()
    }
}
