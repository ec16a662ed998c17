//! GPU collectives on NVSHMEM's symmetric heap.
//!
//! Calls are stream-ordered and can be captured in graphs. Every wait for another rank is bounded.
//! Without a GPU the same kernels run on a simulator, so this example runs anywhere:
//!
//! ```
//! use symheap::{AllReduce, Backend, Runtime, ThreadBootstrap};
//!
//! fn rank(bootstrap: ThreadBootstrap) -> symheap::Result<()> {
//!     let runtime = Runtime::builder().backend(Backend::Sim).init(bootstrap)?;
//!     let (world, stream) = (runtime.world(), runtime.stream()?);
//!     let communicator = world.communicator().create()?;
//!
//!     let data = world.alloc::<f32>(3)?;
//!     stream.upload(&data, &[1.0, 2.0, world.rank() as f32])?;
//!     communicator.all_reduce(&AllReduce::in_place(&data), &stream)?;
//!     communicator.synchronize(&stream)?;
//!     assert_eq!(stream.download(&data)?, [2.0, 4.0, 1.0]);
//!
//!     runtime.destroy()
//! }
//!
//! let ranks = ThreadBootstrap::world(2).into_iter().map(|b| std::thread::spawn(|| rank(b)));
//! for thread in ranks.collect::<Vec<_>>() {
//!     thread.join().unwrap().unwrap();
//! }
//! ```

mod backend;
mod bootstrap;
mod collective;
mod context;
mod group;
mod memory;
mod plan;
mod process;
mod runtime;
mod stream;
#[cfg(test)]
mod tests;
mod types;
mod watch;

#[cfg(feature = "mpi")]
pub use bootstrap::MpiBootstrap;
pub use bootstrap::{Bootstrap, SocketBootstrap, ThreadBootstrap};
pub use collective::{
    AllReduce, BarrierMode, Communicator, CommunicatorBuilder, Counts, DelayPoint, Epilogue,
    Experts, Gathered, Pending, RuleSource, Scale, Session, SessionBuffer, TimeoutGuard, Transfer,
};
pub use group::Group;
pub use half::{bf16, f16};
pub use memory::{DeviceBuffer, DeviceSlice, Element, Registration, SymmetricBuffer, Tensor};
pub use plan::{Machine, Plan, Prices, Rule, Rules, Tuning, Work};
pub use runtime::{Runtime, RuntimeBuilder};
pub use stream::{Event, Graph, Hold, Kernel, KernelArgs, Stream};
pub use types::{
    Backend, Cause, DeviceInfo, Dtype, Error, Evidence, ExpiredWait, Format, LaunchShape, Link,
    MAX_HEAP_BYTES, MAX_HIDDEN, MAX_MESSAGE_BYTES, MAX_TIMEOUT, Method, Multicast, MulticastMode,
    Network, Operation, Pattern, RankInfo, Reduction, Result, Rounding, ScaleLayout, Topology,
    Verdict, VerdictKind,
};
pub use watch::{
    CallRecord, CommunicatorState, JobStatus, LocalJob, RankState, RankStatus, Straggler,
    TransferWait, VerdictHandler, Wait, WaitMatrix,
};

// For the crates of this workspace, and outside the compatibility promise.
#[doc(hidden)]
pub use process::Moment;

#[cfg(feature = "testing")]
pub mod testing;
