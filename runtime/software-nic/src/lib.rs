//! A NIC made of software, so that one GPU can run NVSHMEM's remote path. docs/software-nic.md
//! says how to use it.
//!
//! ```text
//! kernel -> NVSHMEM's proxy thread -> plugin -> wire -> ring -> card -> the peer's heap
//! '------------------------- each rank ----------------------' '- a process of its own -'
//! ```
//!
//! This library is the transport plug-in, and the program beside it is the card. The plug-in decides
//! when and in which order data moves. The card only copies, since a CUDA call on the proxy thread
//! could wait for the very kernel that is waiting for the put. It is also a plug-in for NCCL.

mod export;
mod meeting;
mod nccl;
mod options;
mod plugin;
mod ring;
mod wire;

pub use meeting::{Chunk, MeetingPlace};
pub use options::Options;
pub use ring::{Counts, HEAP_SPAN, RING_SLOTS, Ring, Rings};
