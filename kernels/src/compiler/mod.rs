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

use crate::{error::Error, program::Program};

/// Turns a program into something that a back end can load.
pub trait Compiler: Send + Sync {
    /// The compiler's name and version, for reports.
    fn version(&self) -> &str;

    /// Everything besides the version and the program that shapes the output.
    fn options(&self) -> &[String];

    /// The extension of its output files.
    fn extension(&self) -> &'static str;

    /// The other programs that it builds into the output of `program`.
    fn linked_programs(&self, _program: &Program) -> Vec<Program> {
        Vec::new()
    }

    /// Compiles `program`.
    fn compile(&self, program: &Program) -> Result<Vec<u8>, Error>;
}
