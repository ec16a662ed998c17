//! Other libraries' all-reduces, to time and check against. Their waits cannot be ended, so
//! callers run them under the watchdog.

mod library;
mod mpi;
mod nccl;
mod nvshmem;

pub use self::{library::Library, mpi::Mpi, nccl::Nccl, nvshmem::Nvshmem};
