//! Creating a communicator.

use std::path::PathBuf;

use super::{
    Communicator,
    rails::Rails,
    recorder::Recorder,
    self_test, tuned,
    workspace::{Growth, Workspace},
};
use crate::{
    context::{Arena, Token},
    group::Group,
    plan::{Lanes, Layout, Machine, Planner, rail::RailPreference},
    types::{Backend, Error, MAX_HEAP_BYTES, Multicast, Result},
};

/// Options for a [`Communicator`], from [`Group::communicator`]. All members must pass the same.
#[derive(Clone)]
#[must_use]
pub struct CommunicatorBuilder {
    group: Group,
    scratch_bytes: Option<usize>,
    is_growing: bool,
    max_sms: u32,
    deterministic: bool,
    multicast_slices: Option<bool>,
    start_epoch: u64,
    tuning_file: Option<PathBuf>,
    is_watched: bool,
    has_brief_streams: bool,
    pdl: bool,
    rail_preference: RailPreference,
}

impl Group {
    /// Options for a new communicator over this group.
    pub fn communicator(&self) -> CommunicatorBuilder {
        CommunicatorBuilder::new(self.clone())
    }
}

impl CommunicatorBuilder {
    fn new(group: Group) -> Self {
        Self {
            group,
            scratch_bytes: None,
            is_growing: false,
            max_sms: u32::MAX,
            deterministic: false,
            multicast_slices: None,
            start_epoch: 0,
            tuning_file: None,
            is_watched: true,
            has_brief_streams: false,
            pdl: true,
            rail_preference: RailPreference::default(),
        }
    }

    /// The space through which data passes, in chunks if it is larger. At least 256 KiB; by default
    /// 96 MiB on a GPU.
    pub fn scratch_bytes(self, scratch_bytes: usize) -> Self {
        Self { scratch_bytes: Some(scratch_bytes), ..self }
    }

    /// Starts with a workspace of under 1 MiB among eight ranks, and lets it grow towards
    /// [`scratch_bytes`](Self::scratch_bytes) when a call would otherwise take several chunks. That
    /// call meets the other members on the host, so they must make it eagerly too. Captured calls,
    /// and those for which the heap has no room, make do with what there is.
    ///
    /// A communicator with the default size also grows, if the heap has no room for all of it.
    pub fn growing(self) -> Self {
        Self { is_growing: true, ..self }
    }

    /// Leaves the other SMs to compute kernels: no grid that waits for peers has more blocks than this.
    pub fn max_sms(self, max_sms: u32) -> Self {
        Self { max_sms, ..self }
    }

    /// Makes `auto` pick only methods whose bits do not depend on the message's size.
    pub fn deterministic(self, deterministic: bool) -> Self {
        Self { deterministic, ..self }
    }

    /// Whether all-gather and reduce-scatter use multicast, in hardware or emulated, on symmetric
    /// operands in one domain. A reduce-scatter's sums are then bounded, and not ordered. By default
    /// only gathers do, through a switch and from five ranks.
    pub fn multicast_slices(self, is_used: bool) -> Self {
        Self { multicast_slices: Some(is_used), ..self }
    }

    /// Whether gathers, reduce-scatters and barriers use programmatic dependent launch, as they do
    /// by default. An all-reduce has [its own option](crate::AllReduce::pdl). Members may differ.
    pub fn pdl(self, pdl: bool) -> Self {
        Self { pdl, ..self }
    }

    /// The tuning table for `auto`. By default it is [`Tuning::default_path`](crate::Tuning::default_path),
    /// if that exists.
    pub fn tuning_file(self, path: impl Into<PathBuf>) -> Self {
        Self { tuning_file: Some(path.into()), ..self }
    }

    /// Starts the protocol counters here instead of at 0, to test wrap-around.
    pub fn start_epoch(self, start_epoch: u64) -> Self {
        Self { start_epoch, ..self }
    }

    /// Leaves out the flight recorder, the mismatch check and the deadlines, to measure their cost.
    /// A wait then gives up, in silence, after a fixed number of polls.
    #[cfg(feature = "testing")]
    pub fn unwatched(self) -> Self {
        Self { is_watched: false, ..self }
    }

    /// Lets you destroy a [wrapped stream](crate::Runtime::stream_from_raw) as soon as a call on it
    /// has been queued. Each call then records an event, which a call on another stream waits for.
    /// Without this, that call uses the earlier stream itself, and one stream costs no events.
    pub fn brief_streams(self) -> Self {
        Self { has_brief_streams: true, ..self }
    }

    /// Overrides the cost model's choice of how data crosses the network, to test or time another.
    #[cfg(feature = "testing")]
    pub fn rail_preference(self, rail_preference: RailPreference) -> Self {
        Self { rail_preference, ..self }
    }

    /// The symmetric heap that the communicator will take on each rank, whatever it is used for. One
    /// that grows takes this much at first.
    pub fn workspace_bytes(&self) -> Result<usize> {
        self.check()?;
        Ok(Arena::block_size(self.layout(self.first_scratch(self.is_growing)).bytes()))
    }

    fn full_scratch(&self) -> usize {
        // Little on the simulator, so that ordinary tests cut messages into chunks.
        self.scratch_bytes.unwrap_or(match self.group.context().backend {
            Backend::Cuda => 96 << 20,
            Backend::Sim => 2 * Layout::MIN_SCRATCH_BYTES,
        })
    }

    fn first_scratch(&self, is_growing: bool) -> usize {
        let least = Layout::least_scratch(self.group.size()).min(self.full_scratch());
        if is_growing { least } else { self.full_scratch() }
    }

    fn layout(&self, scratch_bytes: usize) -> Layout {
        let (domains, ranks) = self.group.shape();
        Layout::new(ranks, domains, scratch_bytes)
    }

    fn check(&self) -> Result<()> {
        let scratch_bytes = self.full_scratch();
        if !(Layout::MIN_SCRATCH_BYTES..=MAX_HEAP_BYTES).contains(&scratch_bytes) {
            let reason = format!("{scratch_bytes} is not between 256 KiB and 1 TiB");
            return Err(Error::invalid("scratch_bytes", reason));
        }
        if self.max_sms == 0 {
            return Err(Error::invalid("max_sms", "it is zero"));
        }
        self.group.rail().map(drop)
    }

    /// Collective.
    fn has_room_for(&self, layout: &Layout) -> Result<bool> {
        let holes = self.group.context().arena.lock().free_ranges();
        let holes = self.group.exchange().vote("find symmetric memory", Ok(holes))?;
        Ok(Arena::first_common_fit(&holes, Arena::block_size(layout.bytes())).is_some())
    }

    /// Creates it. Collective; it returns only when every member's workspace is ready for signals.
    pub fn create(self) -> Result<Communicator> {
        let (group, context) = (&self.group, self.group.context());
        let _open = context.enter()?;
        group.vote("create a communicator", self.check())?;
        let options = (self.full_scratch(), self.max_sms, self.deterministic, self.start_epoch);
        group.exchange().agree("(scratch bytes, SM cap, deterministic, start epoch)", options)?;
        group.exchange().agree("multicast_slices", self.multicast_slices)?;
        let full = self.layout(self.full_scratch());
        let has_room = self.has_room_for(&full)?;
        let is_growing = self.is_growing || (self.scratch_bytes.is_none() && !has_room);
        group.exchange().agree("whether the workspace grows", is_growing)?;
        let first_scratch = self.first_scratch(is_growing);
        let layout = self.layout(first_scratch);

        let topology = &context.topology;
        let devices = || group.members().iter().map(|&rank| &topology.ranks()[rank].device);
        let usable = group.members().iter().map(|&rank| topology.usable_multiprocessors(rank));
        let sm = devices().map(|device| device.sm).min().unwrap_or(0);
        let machine = Machine {
            gpu: topology.ranks()[group.members()[0]].device.name.clone(),
            ranks: group.size(),
            domains: group.size() / group.domain().size(),
            max_blocks: usable.fold(self.max_sms, u32::min),
            shared_gpu: topology.shares_gpu(),
            hardware_multicast: group.multicast() == Multicast::Hardware,
        };
        let (rules, prices, rule_source) =
            tuned::rules(group, &machine, sm, self.tuning_file.as_deref())?;
        let sure = group.members().iter().map(|&rank| topology.sure_multiprocessors(rank));
        let planner = Planner {
            ranks: group.domain().size(),
            domains: machine.domains,
            sm,
            multicast: group.multicast(),
            multicast_failure: None,
            max_blocks: machine.max_blocks,
            sure_blocks: sure.fold(machine.max_blocks, u32::min),
            leaves_sms_idle: topology.halves_grids(),
            max_threads: devices().map(|device| device.block_threads).min().unwrap_or(1),
            layout,
            lanes: Lanes::new(&layout, &full, machine.max_blocks),
            rules,
            prices,
            rail_preference: self.rail_preference,
            deterministic: self.deterministic,
            multicast_slices: self.multicast_slices,
        };

        let mut first = Workspace::new(group, planner)?;
        let id = group.next_communicator();
        let prepare = || {
            let recorder = Recorder::new(
                group,
                id,
                self.start_epoch,
                self.has_brief_streams,
                &first.memory.token,
            )?;
            let rails = Rails::new(group)?;
            context.service.synchronize()?;
            Ok((recorder, rails))
        };
        let staging = first.memory.as_slice().slice(layout.staging.offset as usize..)?;
        let prepared = group
            .vote("prepare a workspace", prepare())
            .and_then(|prepared| Ok((prepared, self_test::once(group, staging)?)));
        let ((recorder, rails), switch) = match prepared {
            Ok(prepared) => prepared,
            Err(error) => return first.memory.free().and(Err(error)),
        };
        first.planner.multicast_failure = switch.clone().and_then(Result::err);
        let own = group.members()[group.rank()];
        Ok(Communicator {
            group: group.clone(),
            machine,
            rule_source,
            token: Token::joining(recorder.tokens().into_iter().chain(rails.tokens())),
            pdl: self.pdl,
            first,
            growth: Growth::new(first_scratch, self.full_scratch(), |size| self.layout(size)),
            recorder,
            rails,
            multicast_rounding: switch.and_then(Result::ok),
            is_watched: self.is_watched,
            competes_for_sms: topology.usable_multiprocessors(own)
                < topology.ranks()[own].device.multiprocessors,
            kernels: Default::default(),
            last_plan: Default::default(),
            has_used_multicast: false.into(),
            registrar: Default::default(),
            tamper: Default::default(),
        })
    }
}
