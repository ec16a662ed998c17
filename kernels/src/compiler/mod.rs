//! The compilers that take the same source.

mod archive;
mod host;
mod jit_link;
mod linker;
mod nvrtc;
mod target;
mod toolkits;
mod version;

pub use host::HostCompiler;
pub use linker::{NvshmemFiles, NvshmemLinker};
pub use nvrtc::Nvrtc;
pub use toolkits::Toolkits;

use crate::{Error, Program};

/// Turns a program into something that a back end can load.
pub trait Compiler: Send + Sync {
    /// The compiler's name and version, for reports.
    fn version(&self) -> &str;

    /// Everything besides the version and the program that shapes the output.
    fn options(&self) -> &[String];

    /// The extension of its output files.
    fn extension(&self) -> &'static str;

    /// Compiles `program`.
    fn compile(&self, program: &Program) -> Result<Vec<u8>, Error>;
}
