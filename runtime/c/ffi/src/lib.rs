//! What `libsymheap.so` and `libsymheap_nccl.so` share. It exports no C symbol, so that neither
//! library takes the other's place under `LD_PRELOAD`. It is outside the compatibility promise.

mod boundary;
pub mod cuda;
mod endpoint;
mod handles;
mod job;
mod regions;
mod rendezvous;

pub use boundary::{
    Failure, Out, bytes_of, c_text, guard, index, invalid, ordinary, slice_from_raw,
};
pub use endpoint::Endpoint;
pub use handles::{Handles, is_handle};
pub use job::Job;
pub use regions::{Regions, Views};
pub use rendezvous::{Meeting, UniqueId, random_token};
