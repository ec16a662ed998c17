//! One module for each command, which owns its flags. None imports another.

pub mod all_gather;
pub mod apply;
pub mod barrier;
pub mod bench;
pub mod check;
pub mod diagnose;
pub mod info;
pub mod report;
pub mod status;
pub mod suite;
pub mod sweep;
pub mod tune;
