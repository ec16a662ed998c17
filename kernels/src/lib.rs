//! The CUDA C++ sources of symheap, and the way from a description of a kernel to machine code:
//! [`KernelSpec`] -> [`Program`] -> [`Compiler`] -> [`Cache`].
//!
//! This crate serves the `symheap` runtime. Programs should use that one.

pub mod abi;
mod cache;
mod collective;
mod compiler;
mod description;
mod dtype;
mod epilogue;
mod error;
mod fabric;
mod includes;
pub mod locate;
mod program;
mod reduction;
mod spec;
mod table;
mod template;

pub use cache::{Cache, Compiled};
pub use compiler::{Compiler, HostCompiler, Nvrtc, NvshmemFiles, NvshmemLinker, Toolkits};
pub use description::{Description, DirectOperands, Domains, EpilogueForm, ScratchArea, Usage};
pub use dtype::Dtype;
pub use epilogue::{EpilogueSpec, Quantizer, RowKernel};
pub use error::Error;
pub use fabric::Fabric;
pub use program::Program;
pub use reduction::Reduction;
pub use spec::KernelSpec;
pub use table::{Collective, Delivery, Protocol};
