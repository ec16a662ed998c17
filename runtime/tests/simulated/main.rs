//! The runtime on the simulator, with all ranks as threads of this process.

mod arithmetic;
mod campaign;
mod disagreements;
mod domains;
mod epilogue;
mod failures;
mod fusions;
mod growth;
mod harness;
mod hazards;
mod hostile;
mod kernels;
mod lifetimes;
mod lives;
mod movement;
mod reductions;
mod registration;
mod self_test;
mod sessions;
mod setup;
mod streams;
mod subgroups;
