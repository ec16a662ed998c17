//! The crate's one error.

use std::path::PathBuf;

use crate::locate::NotFound;

/// Why a kernel could not be built.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// A library, header or tool is not installed.
    #[error(transparent)]
    NotFound(#[from] NotFound),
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
    pub(crate) fn io(path: impl Into<PathBuf>) -> impl FnOnce(std::io::Error) -> Self {
        move |cause| Self::Io { path: path.into(), cause }
    }
}
