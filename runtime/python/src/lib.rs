//! The native part of the Python package. The Python files beside it complete the public API, and
//! `_native.pyi` describes this module to them.

mod call;
mod collectives;
mod communicator;
mod dlpack;
mod epilogue;
mod error;
mod export;
mod job;
mod session;
mod streams;

#[pyo3::pymodule(name = "_native")]
mod native {
    #[pymodule_export]
    use crate::{
        collectives::Collectives,
        communicator::Communicator,
        dlpack::describe,
        epilogue::{Epilogue, Format},
        export::Memory,
        job::{Job, has_gpu},
        session::{Pending, SessionBuffer, session_bytes},
    };

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");
}
