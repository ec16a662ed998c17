//! Keeps one communicator's calls in order when they come from several streams, and counts them.
//!
//! Two of its kernels running at once would share flags and scratch space. So when a call arrives
//! on another stream than the last, that stream first waits for the earlier one.

use std::sync::{
    Arc,
    atomic::{AtomicBool, AtomicU64, Ordering},
};

use parking_lot::{Mutex, MutexGuard};

use super::{Access, Stream};
use crate::{backend::Event, context::Token, types::Result};

pub(crate) struct StreamOrder {
    last: Mutex<Option<LastTurn>>,
    handover: Box<dyn Event>,
    /// Whether `handover` is recorded as each turn ends, and not only when the stream changes.
    marks_each_turn: bool,
    /// The claim on the communicator's workspace, which is revoked when it is destroyed.
    workspace: Token,
    enqueued: AtomicU64,
    /// Set once someone else's capture holds a call: its replays cannot be counted.
    has_lost_count: AtomicBool,
    at_end: Box<dyn Fn(Option<u64>) + Send + Sync>,
}

impl Drop for StreamOrder {
    fn drop(&mut self) {
        (self.at_end)(self.enqueued());
    }
}

/// A graph's calls on one communicator.
pub(super) struct Share {
    pub order: Arc<StreamOrder>,
    pub calls: u64,
}

struct LastTurn {
    stream: Stream,
    /// Present if `handover` marks the turn's end, with the id of the capture that held it.
    mark: Option<Option<u64>>,
}

/// Held while the work is queued.
pub(crate) struct Turn<'a> {
    last: MutexGuard<'a, Option<LastTurn>>,
    to_mark: Option<(&'a dyn Event, &'a Access<'a>)>,
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        if let (Some((event, access)), Some(last)) = (self.to_mark, &mut *self.last) {
            // If it fails, the next stream meets the same error when it tries for itself.
            last.mark =
                access.queue().record(event).and_then(|()| access.queue().capture_id()).ok();
        }
    }
}

impl StreamOrder {
    /// `at_end` gets the count of calls once neither the communicator nor a graph can add one.
    pub fn new(
        handover: Box<dyn Event>,
        marks_each_turn: bool,
        workspace: Token,
        at_end: impl Fn(Option<u64>) + Send + Sync + 'static,
    ) -> Arc<Self> {
        Arc::new(Self {
            last: Mutex::default(),
            handover,
            marks_each_turn,
            workspace,
            enqueued: 0.into(),
            has_lost_count: false.into(),
            at_end: Box::new(at_end),
        })
    }

    pub fn is_destroyed(&self) -> bool {
        self.workspace.is_revoked()
    }

    pub fn enqueued(&self) -> Option<u64> {
        (!self.has_lost_count.load(Ordering::Relaxed))
            .then(|| self.enqueued.load(Ordering::Relaxed))
    }

    pub fn lose_count(&self) {
        self.has_lost_count.store(true, Ordering::Relaxed);
    }

    /// Prepares a stream for that many `calls`.
    pub fn take_turn<'a>(
        self: &'a Arc<Self>,
        access: &'a Access<'a>,
        calls: u64,
    ) -> Result<Turn<'a>> {
        let (stream, mut last) = (access.stream, self.last.lock());
        if let Some(recording) = &*access.recording {
            // Nothing runs yet; each replay will take a turn.
            let mut uses = recording.uses.lock();
            let share = uses.communicators.entry(Arc::as_ptr(self).addr());
            share.or_insert_with(|| Share { order: Arc::clone(self), calls: 0 }).calls += calls;
            return Ok(Turn { last, to_mark: None });
        }
        if stream.0.is_borrowed && access.queue().capture_id()?.is_some() {
            self.lose_count();
        }
        match &*last {
            Some(earlier) if Arc::ptr_eq(&earlier.stream.0, &stream.0) => {}
            earlier => {
                if let Some(earlier) = earlier {
                    self.hand_over(earlier, access)?;
                }
                *last = Some(LastTurn { stream: stream.clone(), mark: None });
            }
        }
        self.enqueued.fetch_add(calls, Ordering::Relaxed);
        Ok(Turn { last, to_mark: self.marks_each_turn.then_some((&*self.handover, access)) })
    }

    fn hand_over(&self, earlier: &LastTurn, to: &Access<'_>) -> Result<()> {
        let capture = to.queue().capture_id()?;
        let from = match earlier.mark {
            Some(its_own) if its_own == capture => return to.queue().wait(&*self.handover),
            Some(_) => return Ok(()),
            None => earlier.stream.access()?,
        };
        match &*from.recording {
            Some(recording) if capture.is_none() => to.queue().wait(&*recording.start),
            None if from.queue().capture_id()? == capture => {
                from.queue().record(&*self.handover)?;
                to.queue().wait(&*self.handover)
            }
            // Across the edge of someone else's capture no event can pass; its owner orders replays.
            _ => Ok(()),
        }
    }
}
