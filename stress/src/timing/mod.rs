//! How calls are timed, for all the commands that time them.

pub mod buffers;
pub mod measure;
pub mod timer;
pub mod trace;
