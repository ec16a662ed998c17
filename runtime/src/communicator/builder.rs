//! Creating a communicator.

use std::sync::Arc;

use super::{Communicator, monitor::Monitor};
use crate::{
    Backend, Error, Group, MAX_HEAP_BYTES, Result,
    memory::Arena,
    plan::{
        Planner,
        layout::{self, Layout},
    },
    stream::StreamOrder,
};

/// Options for a [`Communicator`], from [`Group::communicator`]. All members must pass the same.
#[derive(Clone)]
#[must_use]
pub struct CommunicatorBuilder {
    group: Group,
    scratch_bytes: usize,
    start_epoch: u64,
}

impl CommunicatorBuilder {
    pub(crate) fn new(group: Group) -> Self {
        // Little on the simulator, so that ordinary tests cut messages into chunks.
        let scratch_bytes = match group.context().backend {
            Backend::Cuda => 64 << 20,
            Backend::Sim => Layout::MIN_SCRATCH_BYTES,
        };
        Self { group, scratch_bytes, start_epoch: 0 }
    }

    /// The space through which ordinary operands pass, in chunks if they are larger. At least
    /// 256 KiB; by default 64 MiB on a GPU.
    pub fn scratch_bytes(self, scratch_bytes: usize) -> Self {
        Self { scratch_bytes, ..self }
    }

    /// Starts the protocol counters here instead of at 0, to test wrap-around.
    pub fn start_epoch(self, start_epoch: u64) -> Self {
        Self { start_epoch, ..self }
    }

    /// The symmetric heap that the communicator will take on each rank, whatever it is used for.
    pub fn workspace_bytes(&self) -> Result<usize> {
        self.layout().map(|layout| Arena::block_size(layout.bytes()))
    }

    fn layout(&self) -> Result<Layout> {
        if !(Layout::MIN_SCRATCH_BYTES..=MAX_HEAP_BYTES).contains(&self.scratch_bytes) {
            let reason = format!("{} is not between 256 KiB and 1 TiB", self.scratch_bytes);
            return Err(Error::invalid("scratch_bytes", reason));
        }
        Ok(Layout::new(self.group.size(), self.scratch_bytes))
    }

    /// Creates it. Collective; it returns only when every member's workspace is ready for signals.
    pub fn create(self) -> Result<Communicator> {
        let (group, context) = (&self.group, self.group.context());
        let _open = context.enter()?;
        let layout = group.window(0).and_then(|_| self.layout());
        let layout = group.vote("create a communicator", layout)?;
        group
            .exchange()
            .agree("(scratch bytes, start epoch)", (self.scratch_bytes, self.start_epoch))?;

        let workspace = group.alloc::<u8>(layout.bytes())?;
        let prepare = || {
            let flags = workspace.as_slice().slice(..layout::end(layout.flags) as usize)?;
            // SAFETY: the range is within the workspace, which nothing uses yet.
            unsafe { context.service.fill(flags.address(), 0, flags.bytes()) }?;
            let monitor = Monitor::new(group, self.start_epoch)?;
            context.service.synchronize()?;
            Ok((monitor, StreamOrder::new(context.device.event()?)))
        };
        let (monitor, order) = match group.vote("prepare a workspace", prepare()) {
            Ok(prepared) => prepared,
            Err(error) => return workspace.free().and(Err(error)),
        };

        let devices = || group.members().iter().map(|&rank| &context.topology.ranks()[rank].device);
        let blocks =
            group.members().iter().map(|&rank| context.topology.usable_multiprocessors(rank));
        let planner = Planner {
            ranks: group.size(),
            multicast: group.multicast(),
            max_blocks: blocks.min().unwrap_or(1),
            max_threads: devices().map(|device| device.block_threads).min().unwrap_or(1),
            layout,
        };
        Ok(Communicator {
            has_pdl: context.topology.ranks()[context.rank].device.sm >= 90,
            group: group.clone(),
            planner,
            workspace,
            monitor: Arc::new(monitor),
            order,
            kernels: Default::default(),
        })
    }
}
