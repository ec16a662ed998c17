//! The `stress` program as users run it: under mpirun, on the simulator.

mod apply;
mod bench;
mod check;
mod fused;
mod harness;
mod launchers;
mod networks;
mod nightly;
mod scale_out;
mod sessions;
mod stored;
mod suite;
mod summary;
mod sweep;
mod tune;
mod usage;
mod verdicts;
