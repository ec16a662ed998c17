//! A communicator's symmetric memory, and how it grows.
//!
//! A larger workspace is added beside the earlier ones, which graphs may still use. All take their
//! epochs from the same counters, so calls can pass from one to another at any time.

use std::{ops::Range, sync::OnceLock};

use parking_lot::Mutex;

use super::Communicator;
use crate::{
    context::Arena,
    group::Group,
    memory::SymmetricBuffer,
    plan::{Layout, Planner, Step},
    stream::Stream,
    types::{Error, Result},
};

/// The one size between the first and the limit is this many times below the limit.
const MIDDLE_DIVISOR: usize = 12;

/// Memory, and the planner that knows its layout.
pub(super) struct Workspace {
    pub planner: Planner,
    pub memory: SymmetricBuffer<u8>,
}

impl Workspace {
    /// Collective. It returns only when every member's is ready for signals.
    pub fn new(group: &Group, planner: Planner) -> Result<Self> {
        let (service, memory) = (&group.context().service, group.alloc(planner.layout.bytes())?);
        let fill = || {
            for (range, byte) in planner.layout.initial_contents() {
                let area = memory.as_slice().slice(range)?;
                // SAFETY: the range is within the workspace, which nothing uses yet.
                unsafe { service.fill(area.address(), byte, area.bytes()) }?;
            }
            service.synchronize()
        };
        match group.vote("prepare a workspace", fill()) {
            Ok(()) => Ok(Self { planner, memory }),
            Err(error) => memory.free().and(Err(error)),
        }
    }
}

/// What a growing communicator may add.
#[derive(Default)]
pub(super) struct Growth {
    /// Ascending. One that was tried and found no room holds nothing.
    larger: Vec<(Layout, OnceLock<Option<Workspace>>)>,
    /// In the heap: more room for sends and receives. It is this rank's own affair, since a receiver
    /// tells its senders where to write.
    transfer_room: Mutex<Option<Range<usize>>>,
}

impl Growth {
    /// From `first` scratch bytes up to `limit`.
    pub fn new(first: usize, limit: usize, lay_out: impl Fn(usize) -> Layout) -> Self {
        let sizes = [limit / MIDDLE_DIVISOR, limit].into_iter().filter(|&size| size > first);
        Self {
            larger: sizes.map(|size| (lay_out(size), OnceLock::new())).collect(),
            ..Self::default()
        }
    }

    /// Collective.
    pub fn free(self, group: &Group) -> Result<()> {
        for workspace in self.larger.into_iter().filter_map(|(_, own)| own.into_inner()?) {
            workspace.memory.free()?;
        }
        if let Some(room) = self.transfer_room.into_inner() {
            group.context().arena.lock().give_back(room);
        }
        Ok(())
    }
}

impl Communicator {
    /// The largest so far.
    pub(super) fn workspace(&self) -> &Workspace {
        let mut larger = self.growth.larger.iter().rev();
        larger.find_map(|(_, own)| own.get()?.as_ref()).unwrap_or(&self.first)
    }

    /// What `plan` gives, and the workspace for which. If its steps would take several rounds, the
    /// workspace first grows where it can. Plans are the same on all members, so all do that together.
    pub(super) fn plan_in_workspace<T: AsRef<[Step]>>(
        &self,
        stream: &Stream,
        plan: impl Fn(&Planner) -> Result<T>,
    ) -> Result<(&Workspace, T)> {
        loop {
            let workspace = self.workspace();
            let steps = plan(&workspace.planner)?;
            if self.growth.larger.is_empty() || !self.grow(workspace, steps.as_ref(), stream)? {
                return Ok((workspace, steps));
            }
        }
    }

    /// Tries the least size that would end the rounds, or else the greatest. False if none is left to try.
    fn grow(&self, current: &Workspace, steps: &[Step], stream: &Stream) -> Result<bool> {
        let (rounds, held) = (Step::rounds_of(steps), current.planner.layout.staging.stride);
        let untried = || {
            let larger = self.growth.larger.iter();
            larger.filter(|(layout, own)| layout.staging.stride > held && own.get().is_none())
        };
        let enough = untried().find(|(layout, _)| layout.staging.stride / held >= rounds);
        let Some((layout, place)) = enough.or(untried().next_back()).filter(|_| rounds > 1) else {
            return Ok(false);
        };
        if stream.is_capturing()? {
            return Ok(false);
        }
        self.poll_error().map_or(Ok(()), Err)?;
        let planner = Planner { layout: *layout, ..current.planner.clone() };
        let workspace = match Workspace::new(&self.group, planner) {
            Ok(workspace) => Some(workspace),
            // More rounds are only slower.
            Err(Error::Setup { .. }) => None,
            Err(error) => return Err(error),
        };
        place.get_or_init(|| workspace);
        Ok(true)
    }

    /// Where in the heap this rank takes the chunks of messages that have `bytes` together.
    ///
    /// That is the first workspace's area for an epilogue's sums. No peer writes there unless this
    /// rank has entered the call, so it is the one area that is free between collectives.
    pub(super) fn transfer_room(&self, bytes: usize) -> Range<usize> {
        let sums = self.first.planner.layout.sums;
        let start = self.first.memory.heap_offset() + sums.offset as usize;
        let usual = start..start + sums.stride as usize;
        let Some((largest, _)) = self.growth.larger.last().filter(|_| bytes > usual.len()) else {
            return usual;
        };
        let mut room = self.growth.transfer_room.lock();
        if room.is_none() {
            let size = Arena::block_size(largest.sums.stride as usize);
            let mut arena = self.group.context().arena.lock();
            let start = Arena::first_common_fit(&[arena.free_ranges()], size);
            *room = start.map(|start| start..start + size).filter(|own| arena.take(own.clone()));
        }
        room.clone().unwrap_or(usual)
    }
}
