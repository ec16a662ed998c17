//! `libsymheap_nccl.so`: NCCL's C API on symheap. docs/nccl.md says how it behaves.
//!
//! Each function first hands what is not its own to the real NCCL, if the process has one. What
//! NCCL's manual asks of a caller is each function's safety contract.
//!
//! A call is checked in `api`, held back by `group` if one is open, and run by `call`. A new
//! communicator goes through `init`, where `choice` decides who serves it.

#![allow(non_snake_case, reason = "the exported names are NCCL's")]

mod abi;
mod api;
mod call;
mod choice;
mod communicator;
mod group;
mod init;
mod premultiply;
mod process;
mod real;
mod scratch;
mod settings;
mod status;
