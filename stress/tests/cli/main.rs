//! The `stress` program as users run it: under mpirun, on the simulator.

mod apply;
mod bench;
mod campaign;
mod check;
mod diagnose;
mod diagnose_campaign;
mod files;
mod fused;
mod gpu_sources;
mod harness;
mod launchers;
mod lifecycle;
mod networks;
mod nightly;
mod ranks;
mod scale_out;
mod sessions;
mod status;
mod stored;
mod suite;
mod summary;
mod sweep;
mod trap;
mod tune;
mod usage;
mod verdicts;
