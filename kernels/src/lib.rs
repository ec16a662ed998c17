//! The CUDA C++ sources of symheap, and the way from a description of a kernel to machine code:
//! [`KernelSpec`] -> [`Program`] -> [`Compiler`] -> [`Cache`].
//!
//! This crate serves the `symheap` runtime. Programs should use that one.

pub mod abi;
mod cache;
mod collective;
mod compiler;
mod dtype;
mod epilogue;
pub mod locate;
mod program;
mod spec;

pub use cache::{Cache, Compiled};
pub use collective::Collective;
pub use compiler::{Compiler, HostCompiler, Nvrtc, NvshmemFiles, NvshmemLinker, Toolkits};
pub use dtype::Dtype;
pub use epilogue::{EpilogueSpec, Quantizer};
pub use program::Program;
pub use spec::{Fabric, KernelSpec, Protocol};

use std::path::PathBuf;

/// Why a kernel could not be built.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// A library, header or tool is not installed.
    #[error(transparent)]
    NotFound(#[from] locate::NotFound),
    /// A compiler could not be loaded or started.
    #[error("cannot use {tool}: {cause}")]
    Tool {
        /// The compiler's name or path.
        tool: String,
        /// What went wrong, and the remedy if one is known.
        cause: String,
    },
    /// The compiler rejected the source.
    #[error("kernel {name} does not compile:\n{log}")]
    Compile {
        /// The kernel's name.
        name: String,
        /// The compiler's messages.
        log: String,
    },
    /// The cache or a temporary folder could not be used.
    #[error("cannot write {}: {cause} (SYMHEAP_CACHE_DIR moves the kernel cache)", path.display())]
    Io {
        /// The file or folder.
        path: PathBuf,
        /// The system's error.
        cause: std::io::Error,
    },
}

impl Error {
    fn io(path: impl Into<PathBuf>) -> impl FnOnce(std::io::Error) -> Self {
        move |cause| Self::Io { path: path.into(), cause }
    }
}
