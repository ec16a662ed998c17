//! The simulator's hostile mode: all ranks under one seeded scheduler, on weak memory, with a
//! happens-before checker. docs/memory-model.md says what it models.
//!
//! A module imports only those before it in this order: `clocks`, `races`, `stages`, `memory`,
//! `world`, `schedule`, `rendezvous`.

mod clocks;
mod memory;
mod races;
mod rendezvous;
mod schedule;
mod stages;
mod world;

#[cfg(feature = "testing")]
pub(crate) use rendezvous::Rendezvous;
