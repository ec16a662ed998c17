//! The native part of the Python package. The Python files beside it complete the public API, and
//! `_native.pyi` describes this module to them.

mod autograd;
mod call;
mod collectives;
mod communicator;
mod dlpack;
mod epilogue;
mod error;
mod experts;
mod export;
mod heap;
mod job;
mod operand;
mod options;
mod plain;
mod pool;
mod session;
mod shapes;
mod signals;
mod splits;
mod streams;

#[pyo3::pymodule(name = "_native")]
mod native {
    #[pymodule_export]
    use crate::{
        collectives::Collectives,
        communicator::{Communicator, TimeoutGuard},
        epilogue::{Epilogue, Format},
        export::Memory,
        job::{Job, has_gpu},
        operand::describe,
        session::{Pending, SessionBuffer, session_bytes},
        signals::is_in_signal_handler,
    };

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");
}
