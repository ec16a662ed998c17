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
    handover: Mutex<Handover>,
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

/// How a call finds the end of the one before it.
pub(crate) enum Handover {
    /// By an event that is recorded on the last call's stream when a call comes on another.
    OnChange { last: Option<Stream>, event: Box<dyn Event> },
    /// By events that are recorded after every call, so that no earlier stream is touched. No event
    /// can pass the edge of someone else's capture, so captured calls have one of their own.
    AfterEach { eager: Box<dyn Event>, captured: Box<dyn Event>, capture: Option<u64> },
}

/// Held while the work is queued.
pub(crate) struct Turn<'a> {
    handover: MutexGuard<'a, Handover>,
    to_mark: Option<(&'a Access<'a>, Option<u64>)>,
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        if let (Some((access, id)), Handover::AfterEach { eager, captured, capture }) =
            (self.to_mark, &mut *self.handover)
        {
            *capture = id.or(*capture);
            // It fails only on a stream that has failed, which its owner finds out.
            let _ = access.queue().record(if id.is_some() { &**captured } else { &**eager });
        }
    }
}

impl StreamOrder {
    /// `at_end` gets the count of calls once neither the communicator nor a graph can add one.
    pub fn new(
        handover: Handover,
        workspace: Token,
        at_end: impl Fn(Option<u64>) + Send + Sync + 'static,
    ) -> Arc<Self> {
        Arc::new(Self {
            handover: handover.into(),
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
        let (stream, mut handover) = (access.stream, self.handover.lock());
        if let Some(recording) = &*access.recording {
            // Nothing runs yet; each replay will take a turn.
            let mut uses = recording.uses.lock();
            let share = uses.communicators.entry(Arc::as_ptr(self).addr());
            share.or_insert_with(|| Share { order: Arc::clone(self), calls: 0 }).calls += calls;
            return Ok(Turn { handover, to_mark: None });
        }
        let id = if stream.0.is_borrowed { access.queue().capture_id()? } else { None };
        if id.is_some() {
            self.lose_count();
        }
        match &mut *handover {
            Handover::OnChange { last: Some(last), .. } if Arc::ptr_eq(&last.0, &stream.0) => {}
            Handover::OnChange { last, event } => {
                if let Some(earlier) = last {
                    hand_over(&**event, &earlier.access()?, access)?;
                }
                *last = Some(stream.clone());
            }
            // Also on the same handle, which may be another stream by now, or on another thread.
            Handover::AfterEach { eager, .. } if id.is_none() => access.queue().wait(&**eager)?,
            Handover::AfterEach { captured, capture, .. } if *capture == id => {
                access.queue().wait(&**captured)?
            }
            Handover::AfterEach { .. } => {}
        }
        self.enqueued.fetch_add(calls, Ordering::Relaxed);
        Ok(Turn { handover, to_mark: Some((access, id)) })
    }
}

fn hand_over(event: &dyn Event, from: &Access<'_>, to: &Access<'_>) -> Result<()> {
    let capture = to.queue().capture_id()?;
    match &*from.recording {
        Some(recording) if capture.is_none() => to.queue().wait(&*recording.start),
        None if from.queue().capture_id()? == capture => {
            from.queue().record(event)?;
            to.queue().wait(event)
        }
        // Across the edge of someone else's capture no event can pass; its owner orders replays.
        _ => Ok(()),
    }
}
