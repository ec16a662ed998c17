//! Checks the reuse of stages: the parts of shared memory that bulk copies fill.
//!
//! A thread that has seen a stage's copy land is taken to read the stage. Before the next copy into
//! it starts, that thread must have fenced the async proxy, and then met the starter at a barrier.

use std::collections::BTreeMap;

use super::{
    super::abi::Proxy,
    clocks::{Actor, VectorClock},
    races::Event,
};

struct Read {
    stage: u64,
    event: Event,
    /// The reader's time at its first fence since.
    fenced_at: Option<u32>,
}

/// One block's reads since each stage was last filled, by reader.
#[derive(Default)]
pub(super) struct Stages(BTreeMap<Actor, Vec<Read>>);

impl Stages {
    pub fn read(&mut self, stage: u64, event: Event) {
        self.0.entry(event.by.actor).or_default().push(Read { stage, event, fenced_at: None });
    }

    pub fn fence(&mut self, actor: Actor, time: u32) {
        for read in self.0.get_mut(&actor).into_iter().flatten() {
            read.fenced_at.get_or_insert(time);
        }
    }

    pub fn refill(&mut self, stage: u64, copy: Event, known: &VectorClock) -> Result<(), String> {
        for (&reader, reads) in &mut self.0 {
            for Read { event, fenced_at, .. } in reads.extract_if(.., |read| read.stage == stage) {
                let Some(time) = fenced_at else {
                    return Err(format!(
                        "race: no Bulk proxy fence lies between {event} and {copy}"
                    ));
                };
                if reader != copy.by.actor && !known.covers(Proxy::Generic, reader, time) {
                    return Err(format!("race: nothing orders {copy} after {event}"));
                }
            }
        }
        Ok(())
    }
}
