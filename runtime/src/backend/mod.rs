//! What the runtime needs from a machine, and the two machines that provide it.
//!
//! Addresses are plain `u64`s here. The layers above own the memory and check the bounds.

pub(crate) mod cuda;
pub(crate) mod sim;

use std::{any::Any, time::Duration};

use serde::{Deserialize, Serialize};
use symheap_kernels::{Cache, Compiled, Program};

use crate::{
    bootstrap::Exchange,
    types::{Backend, DeviceInfo, Error, LaunchShape, MulticastMode, Network, Result, any_shared},
};

impl Backend {
    /// [`Sim`](Self::Sim) only where no NVIDIA driver or device exists. A broken GPU still gives
    /// [`Cuda`](Self::Cuda), so that set-up fails instead of passing on the simulator.
    pub fn detect() -> Self {
        if cuda::is_absent() { Self::Sim } else { Self::Cuda }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum MemoryKind {
    Device,
    /// Host memory that kernels reach at the same address.
    Mapped,
}

/// A loaded kernel. It lives until its device's `unload_all`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Function {
    pub handle: usize,
    pub argument_bytes: usize,
}

/// A place in an allocation, in a form that another process can open.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Export {
    pub handle: Vec<u8>,
    pub offset: u64,
}

pub(crate) trait Device: Any + Send + Sync {
    fn info(&self) -> DeviceInfo;
    /// Names and versions of the software beneath.
    fn versions(&self) -> Vec<(String, String)>;
    /// Compiles `program` unless it is cached.
    fn compile(&self, cache: &Cache, program: &Program) -> Result<Compiled>;
    /// Loads the kernel `name` from what `compile` made of `program`. It may wait for the device.
    fn load(&self, compiled: &Compiled, program: &Program, name: &str) -> Result<Function>;
    /// # Safety
    /// No kernel is running, and none will be launched again.
    unsafe fn unload_all(&self) -> Result<()>;
    fn alloc(&self, bytes: usize, kind: MemoryKind) -> Result<u64>;
    /// # Safety
    /// `address` came from `alloc` with this `kind`, and nothing uses it any more.
    unsafe fn free(&self, address: u64, kind: MemoryKind) -> Result<()>;
    /// How peers can map `bytes` at `address`; none if that memory cannot be shared.
    fn export(&self, address: u64, bytes: usize) -> Option<Export>;
    /// Maps a peer's allocation, and gives its start.
    fn import(&self, export: &Export) -> Result<u64>;
    /// # Safety
    /// `base` came from `import`, and nothing uses it any more.
    unsafe fn close_import(&self, base: u64) -> Result<()>;
    #[cfg(feature = "testing")]
    fn bytes_in_use(&self) -> Result<usize>;
    fn queue(&self) -> Result<Box<dyn Queue>>;
    /// One whose kernels go before those of others.
    fn urgent_queue(&self) -> Result<Box<dyn Queue>> {
        self.queue()
    }
    fn event(&self) -> Result<Box<dyn Event>>;
    /// One that only orders queues. Taking the time would hold up a GPU's queue for microseconds.
    fn untimed_event(&self) -> Result<Box<dyn Event>> {
        self.event()
    }
    /// Waits for all queues.
    fn synchronize(&self) -> Result<()>;
    /// Reserves `bytes` on every rank and maps the peers' copies. Collective over the whole job.
    fn open_heap(&self, world: &Exchange, request: &HeapRequest) -> Result<Box<dyn Heap>>;
}

pub(crate) struct HeapRequest<'a> {
    pub bytes: usize,
    /// Each rank's host and device.
    pub hosts: &'a [String],
    pub devices: &'a [DeviceInfo],
    pub multicast: MulticastMode,
    pub queue_pairs: Option<u32>,
}

impl HeapRequest<'_> {
    pub fn spans_hosts(&self) -> bool {
        self.hosts.iter().any(|host| *host != self.hosts[0])
    }

    pub fn shares_gpu(&self) -> bool {
        any_shared(self.devices.iter())
    }

    /// The ranks on the host of `rank`, ascending, itself included.
    pub fn neighbours(&self, rank: usize) -> impl Iterator<Item = usize> {
        (0..self.hosts.len()).filter(move |&other| self.hosts[other] == self.hosts[rank])
    }
}

/// What came of opening a heap, for people to read.
#[derive(Clone, Debug)]
pub(crate) struct Setup {
    /// What carries a put to another domain.
    pub network: Network,
    pub nic: Option<String>,
    pub has_gdrcopy: bool,
    /// The environment variables that were set for NVSHMEM.
    pub variables: Vec<(String, String)>,
    pub warnings: Vec<String>,
    pub why_queue_pairs_ignored: Option<String>,
}

/// The symmetric heap: one block of memory on every rank.
pub(crate) trait Heap: Any + Send + Sync {
    /// Where this process maps the copy of `rank`, if it does.
    fn base_of(&self, rank: usize) -> Option<u64>;
    /// The number by which a put names `rank`.
    fn pe_of(&self, rank: usize) -> usize;
    fn setup(&self) -> &Setup;
    /// Whether this rank could join a multicast group.
    fn has_multicast(&self) -> bool;
    /// The multicast address of the members' copies. Collective over them.
    fn map_multicast(&self, members: &Exchange) -> Result<u64>;
    fn versions(&self) -> Vec<(String, String)>;
    /// Collective over the whole job, with all devices idle.
    fn close(&self) -> Result<()>;
}

/// A stream. Its `unsafe` methods need every address that the work touches to be live until it ends.
pub(crate) trait Queue: Send + Sync {
    /// The `CUstream`, or 0 on the simulator.
    fn raw(&self) -> usize;
    unsafe fn launch(
        &self,
        function: Function,
        shape: LaunchShape,
        arguments: &[u64],
    ) -> Result<()>;
    unsafe fn copy(&self, to: u64, from: u64, bytes: usize) -> Result<()>;
    unsafe fn fill(&self, to: u64, byte: u8, bytes: usize) -> Result<()>;
    /// Waits for earlier work, and for the copy.
    unsafe fn upload(&self, to: u64, from: &[u8]) -> Result<()>;
    /// Waits for earlier work, and for the copy.
    unsafe fn download(&self, to: &mut [u8], from: u64) -> Result<()>;
    fn record(&self, event: &dyn Event) -> Result<()>;
    fn wait(&self, event: &dyn Event) -> Result<()>;
    fn synchronize(&self) -> Result<()>;
    /// The same for at most `limit`. True if the work has ended.
    fn synchronize_for(&self, limit: Duration) -> Result<bool>;
    /// Identifies the capture that the queue is in, whoever began it.
    fn capture_id(&self) -> Result<Option<u64>>;
    fn begin_capture(&self) -> Result<()>;
    fn end_capture(&self) -> Result<Box<dyn Graph>>;
    unsafe fn replay(&self, graph: &dyn Graph) -> Result<()>;
}

pub(crate) trait Event: Any + Send + Sync {
    /// Waits for this event, and gives the time from `start` to it.
    fn since(&self, start: &dyn Event) -> Result<Duration>;
}

pub(crate) trait Graph: Any + Send + Sync {}

/// A back end's own type behind one of the traits above.
fn own<'a, T: Any>(object: &'a dyn Any, argument: &str) -> Result<&'a T> {
    object.downcast_ref().ok_or_else(|| Error::invalid(argument, "it is another back end's"))
}
