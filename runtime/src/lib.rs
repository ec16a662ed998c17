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

mod all_reduce;
mod backend;
mod backoff;
mod bootstrap;
mod communicator;
mod context;
mod domains;
mod epilogue;
mod error;
mod group;
mod hosts;
mod kernel;
mod memory;
mod plan;
mod runtime;
mod sockets;
mod stream;
mod topology;
mod watch;

pub use all_reduce::{AllReduce, DelayPoint};
pub use backend::{Backend, DeviceInfo};
#[cfg(feature = "mpi")]
pub use bootstrap::MpiBootstrap;
pub use bootstrap::{Bootstrap, SocketBootstrap, ThreadBootstrap};
pub use communicator::{
    BarrierMode, Communicator, CommunicatorBuilder, Gathered, Pending, Rounding, RuleSource,
    Session, SessionBuffer,
};
pub use epilogue::{Epilogue, Format, MAX_HIDDEN, Pattern, Scale, ScaleLayout};
pub use error::{Error, ExpiredWait, Result};
pub use group::Group;
pub use half::{bf16, f16};
pub use kernel::{Kernel, KernelArgs, LaunchShape};
pub use memory::{DeviceBuffer, DeviceSlice, Element, Registration, SymmetricBuffer, Tensor};
pub use plan::{MAX_MESSAGE_BYTES, Machine, Method, Plan, Rule, Rules, Tuning};
pub use runtime::{MAX_HEAP_BYTES, Runtime, RuntimeBuilder};
pub use stream::{Event, Graph, Hold, Stream};
pub use symheap_kernels::Dtype;
pub use topology::{Multicast, MulticastMode, Network, RankInfo, Topology};
pub use watch::{
    CallRecord, CommunicatorState, Evidence, Operation, Straggler, Verdict, VerdictHandler,
    VerdictKind, Wait, WaitMatrix,
};

#[cfg(feature = "testing")]
pub mod testing;
