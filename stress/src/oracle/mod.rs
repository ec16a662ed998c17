//! What the right answer is. The device checks every element; the host, with arithmetic of its own,
//! explains what the device finds and checks files.

pub mod alone;
pub mod collective;
pub mod device;
pub mod epilogue;
mod fused;
mod general;
pub mod host;
pub mod judge;
mod origin;
pub mod reference;
pub mod slices;
pub mod splits;
pub mod task;
pub mod tolerance;
pub mod trial;
