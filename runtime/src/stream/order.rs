//! Keeps one communicator's calls in order when they come from several streams.
//!
//! Two of its kernels running at once would share flags and scratch space. So when a call arrives
//! on another stream than the last, that stream first waits for the earlier one.

use std::sync::Arc;

use parking_lot::{Mutex, MutexGuard};

use super::Stream;
use crate::{Result, backend::Event};

pub(crate) struct StreamOrder {
    last: Mutex<Option<Stream>>,
    handover: Box<dyn Event>,
}

/// Held while the work is queued.
pub(crate) type Turn<'a> = MutexGuard<'a, Option<Stream>>;

impl StreamOrder {
    pub fn new(handover: Box<dyn Event>) -> Arc<Self> {
        Arc::new(Self { last: Mutex::default(), handover })
    }

    pub fn take_turn<'a>(self: &'a Arc<Self>, stream: &Stream) -> Result<Turn<'a>> {
        let mut last = self.last.lock();
        if let Some(communicators) = &mut *stream.0.capture.lock() {
            // Nothing runs yet; each replay will take a turn. Sorted, so that locks cannot cross.
            if let Err(at) = communicators.binary_search_by_key(&Arc::as_ptr(self), Arc::as_ptr) {
                communicators.insert(at, Arc::clone(self));
            }
            return Ok(last);
        }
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
