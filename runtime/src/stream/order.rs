//! Keeps one communicator's calls in order when they come from several streams, and counts them.
//!
//! Two of its kernels running at once would share flags and scratch space. So when a call arrives
//! on another stream than the last, that stream first waits for the earlier one.

use std::sync::{
    Arc,
    atomic::{AtomicBool, AtomicU64, Ordering},
};

use parking_lot::{Mutex, MutexGuard};

use super::Stream;
use crate::{Result, backend::Event};

pub(crate) struct StreamOrder {
    last: Mutex<Option<Stream>>,
    handover: Box<dyn Event>,
    enqueued: AtomicU64,
    /// Set once someone else's capture holds a call: its replays cannot be counted.
    has_lost_count: AtomicBool,
}

/// A graph's calls on one communicator.
pub(super) type Share = (Arc<StreamOrder>, u64);

/// Held while the work is queued.
pub(crate) type Turn<'a> = MutexGuard<'a, Option<Stream>>;

impl StreamOrder {
    pub fn new(handover: Box<dyn Event>) -> Arc<Self> {
        Arc::new(Self {
            last: Mutex::default(),
            handover,
            enqueued: 0.into(),
            has_lost_count: false.into(),
        })
    }

    pub fn enqueued(&self) -> Option<u64> {
        (!self.has_lost_count.load(Ordering::Relaxed))
            .then(|| self.enqueued.load(Ordering::Relaxed))
    }

    /// Prepares `stream` for that many `calls`.
    pub fn take_turn<'a>(self: &'a Arc<Self>, stream: &Stream, calls: u64) -> Result<Turn<'a>> {
        let mut last = self.last.lock();
        if let Some(shares) = &mut *stream.0.capture.lock() {
            // Nothing runs yet; each replay will take a turn. Sorted, so that locks cannot cross.
            match shares.binary_search_by_key(&Arc::as_ptr(self), |(order, _)| Arc::as_ptr(order)) {
                Ok(at) => shares[at].1 += calls,
                Err(at) => shares.insert(at, (Arc::clone(self), calls)),
            }
            return Ok(last);
        }
        if stream.0.is_borrowed && stream.queue().capture_id()?.is_some() {
            self.has_lost_count.store(true, Ordering::Relaxed);
        }
        self.enqueued.fetch_add(calls, Ordering::Relaxed);
        match &*last {
            Some(earlier) if Arc::ptr_eq(&earlier.0, &stream.0) => return Ok(last),
            // Across the edge of someone else's capture no event can pass; its owner orders replays.
            Some(earlier) if earlier.queue().capture_id()? == stream.queue().capture_id()? => {
                earlier.queue().record(&*self.handover)?;
                stream.queue().wait(&*self.handover)?;
            }
            _ => {}
        }
        *last = Some(stream.clone());
        Ok(last)
    }
}
