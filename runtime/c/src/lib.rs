//! `libsymheap.so`: the runtime for C and C++.
//!
//! cbindgen makes `include/symheap.h` from what is `pub` here, with its doc comments, so those are
//! written for a reader in C. What they ask of a caller is each function's safety contract.

mod all_reduce;
mod codes;
mod collectives;
mod communicator;
mod memory;
mod runtime;
mod sized;
mod status;
