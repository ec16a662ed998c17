//! The only way to a stream's queue. While it is held, no capture of the stream begins or ends, so
//! work is either queued or recorded, and never half of each.

use std::collections::BTreeMap;

use parking_lot::{Mutex, RwLockReadGuard};

use super::{Stream, order::Share};
use crate::{
    backend::{Event, Queue},
    context::{Open, Token},
    types::{Error, Result},
};

/// A capture in progress.
pub(super) struct Recording {
    /// The end of the work that was queued before it began.
    pub start: Box<dyn Event>,
    pub uses: Mutex<Uses>,
}

/// What a graph's work uses.
#[derive(Default)]
pub(super) struct Uses {
    /// By their ids.
    pub tokens: BTreeMap<usize, Token>,
    /// In one order for all graphs, so that the locks of two replays cannot cross.
    pub communicators: BTreeMap<usize, Share>,
    claim_on_all: Option<Token>,
}

pub(crate) struct Access<'a> {
    pub stream: &'a Stream,
    pub(super) recording: RwLockReadGuard<'a, Option<Recording>>,
    _open: Open<'a>,
}

impl Stream {
    pub(crate) fn access(&self) -> Result<Access<'_>> {
        let _open = self.context().enter()?;
        // Recursive, or a capture that waits for a blocked reader would stop all other threads.
        Ok(Access { stream: self, recording: self.0.recording.read_recursive(), _open })
    }

    /// For operations that have no place in a graph.
    pub(crate) fn access_outside_capture(&self) -> Result<Access<'_>> {
        let access = self.access()?;
        if access.recording.is_some() {
            return Err(cannot_be_captured());
        }
        Ok(access)
    }
}

pub(super) fn cannot_be_captured() -> Error {
    Error::invalid("stream", "this cannot be captured in a graph")
}

impl Access<'_> {
    pub fn queue(&self) -> &dyn Queue {
        &*self.stream.0.queue
    }

    /// Comes before a call that blocks on the queue, which the program could not interrupt.
    pub fn wait_interruptibly(&self) -> Result<()> {
        let interrupt = &self.stream.context().interrupt;
        if !interrupt.is_possible() {
            return Ok(());
        }
        interrupt.repeat(|limit| self.queue().synchronize_for(limit))
    }

    /// Keeps the memory of `tokens` for the work that is queued next. Only a graph must hold them:
    /// nothing is released before the device has finished what is queued.
    pub fn keep<'t>(&self, tokens: impl IntoIterator<Item = &'t Token>) {
        if let Some(recording) = &*self.recording {
            let held = tokens.into_iter().map(|token| (token.id(), token.clone()));
            recording.uses.lock().tokens.extend(held);
        }
    }

    /// The same for work that does not say what it uses.
    pub fn keep_all(&self) {
        if let Some(recording) = &*self.recording {
            let claim = || self.stream.context().lifetimes.claim_all();
            recording.uses.lock().claim_on_all.get_or_insert_with(claim);
        }
    }
}
