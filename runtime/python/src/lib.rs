//! The native part of the Python package. The Python files beside it hold the public API, and
//! `_native.pyi` describes this module to them.

mod call;
mod communicator;
mod dlpack;
mod error;
mod export;
mod job;
mod session;

#[pyo3::pymodule(name = "_native")]
mod native {
    #[pymodule_export]
    use crate::{
        call::Format,
        communicator::Communicator,
        dlpack::describe,
        export::Memory,
        job::{Job, has_gpu},
        session::{Pending, SessionBuffer, session_bytes},
    };

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");
}
