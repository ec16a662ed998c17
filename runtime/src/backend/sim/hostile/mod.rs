//! The simulator's hostile mode: all ranks under one seeded scheduler, on weak memory, with a
//! happens-before checker. docs/memory-model.md says what it models.

mod clocks;
mod memory;
mod races;
mod rendezvous;
mod schedule;
mod stages;
mod world;

#[cfg(feature = "testing")]
pub(crate) use rendezvous::Rendezvous;
