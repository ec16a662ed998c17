//! The happens-before checker. docs/memory-model.md states its rules.

use std::{collections::HashMap, fmt};

use super::{
    super::abi::{Line, Proxy, Reach},
    clocks::{Actor, VectorClock},
};

/// Accesses are kept by aligned vector, with a bit for each of its bytes.
pub(super) const VECTOR_BYTES: u64 = 16;

/// Who makes an access. A stream's own copies have no block.
#[derive(Clone, Copy, Default)]
pub(super) struct Identity {
    pub actor: Actor,
    pub rank: usize,
    /// The place of the kernel or copy in the rank's graph.
    pub step: usize,
    pub block_and_thread: Option<(u32, u32)>,
}

impl fmt::Display for Identity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "rank {}, step {}", self.rank, self.step)?;
        self.block_and_thread
            .map_or(Ok(()), |(block, thread)| write!(f, ", block {block}, thread {thread}"))
    }
}

#[derive(Clone, Copy)]
pub(super) struct Event {
    pub by: Identity,
    pub time: u32,
    pub line: Option<Line>,
    pub is_write: bool,
    /// Of an atomic access.
    pub reach: Option<Reach>,
    pub proxy: Proxy,
    pub put: Option<PutWrite>,
}

/// What sets the write of a put apart. It outlasts its thread's later accesses, and its kernel.
#[derive(Clone, Copy)]
pub(super) struct PutWrite {
    /// The only rank that is sure to see it.
    pub receiver: usize,
    /// The sender's NIC, and the put's number there. Only its signal or a quiet tells of these.
    pub nic: Actor,
    pub number: u32,
    /// Whether it has no signal, so that its receiver polls the data itself.
    pub is_packet: bool,
}

impl fmt::Display for Event {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the {} ", if self.is_write { "write" } else { "read" })?;
        match self.line {
            Some(line) => write!(f, "at {line} ({})", self.by),
            None => write!(f, "by a copy ({})", self.by),
        }
    }
}

#[derive(Default)]
pub(super) struct Checker(HashMap<u64, Vec<(u16, Event)>>);

impl Checker {
    /// Records `event` on `bytes` at `address`, within one vector. `has_polled` says that its thread
    /// has taken data that shows its own arrival.
    pub fn check(
        &mut self,
        address: u64,
        bytes: usize,
        event: Event,
        known: &VectorClock,
        has_polled: bool,
    ) -> Result<(), String> {
        let mask = (((1u32 << bytes) - 1) << (address % VECTOR_BYTES)) as u16;
        let history = self.0.entry(address / VECTOR_BYTES).or_default();
        let is_own_read = |(own, past): &(u16, Event)| {
            own & mask != 0 && !past.is_write && past.by.actor == event.by.actor
        };
        let has_seen_it = history.iter().any(|entry| is_own_read(entry) && entry.1.reach.is_some());
        for (_, past) in history
            .iter()
            .filter(|(own, past)| own & mask != 0 && (past.is_write || event.is_write))
        {
            if !event.is_write && past.put.is_some_and(|put| put.receiver != event.by.rank) {
                return Err(format!(
                    "race: {event} is of what a NIC wrote to another GPU, by {past}"
                ));
            }
            let is_polled = if event.is_write { has_seen_it } else { event.reach.is_some() };
            if is_polled && past.put.is_some_and(|put| put.is_packet) {
                continue;
            }
            if past.put.is_some_and(|put| !known.covers(Proxy::Generic, put.nic, put.number)) {
                return Err(format!("race: {event} may find {past} still in flight"));
            }
            let is_near = |reach| reach == Reach::System || past.by.rank == event.by.rank;
            let are_atomic = past.reach.is_some_and(is_near) && event.reach.is_some_and(is_near);
            // Coherence orders a write after one that its thread has polled.
            let is_answer = has_seen_it && past.is_write && past.reach.is_some();
            // A sum cannot arrive before its terms were read, so it may overwrite them.
            let block =
                |own: &Event| (own.by.rank, own.by.step, own.by.block_and_thread.map(|at| at.0));
            let depends = has_polled && !past.is_write && block(past) == block(&event);
            let is_ordered = past.by.actor == event.by.actor
                || known.covers(Proxy::Generic, past.by.actor, past.time);
            if are_atomic || is_answer || depends {
                continue;
            }
            if !is_ordered {
                return Err(format!("race: nothing orders {event} after {past}"));
            }
            let crossed = if event.proxy == Proxy::Generic { past.proxy } else { event.proxy };
            if past.proxy != event.proxy && !known.covers(crossed, past.by.actor, past.time) {
                return Err(format!(
                    "race: no {crossed:?} proxy fence lies between {past} and {event}"
                ));
            }
        }
        if event.proxy != Proxy::Bulk {
            for entry in history.iter_mut().filter(|entry| event.is_write || is_own_read(entry)) {
                entry.0 &= !mask;
            }
            history.retain(|&(own, _)| own != 0);
            history.push((mask, event));
        }
        Ok(())
    }
}
