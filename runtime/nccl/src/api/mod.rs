//! The exported functions. They check and convert their arguments, and no more.

mod collectives;
mod lifecycle;
mod memory;
mod queries;
mod unserved;
