//! Creating a communicator.

use std::path::PathBuf;

use super::{Communicator, Rounding, rails::Rails, recorder::Recorder, self_test, tuned};
use crate::{
    context::{Arena, Token},
    group::Group,
    memory::DeviceSlice,
    plan::{Layout, Machine, Planner, rail::RailPreference},
    types::{Backend, Error, MAX_HEAP_BYTES, Multicast, Result},
};

/// Options for a [`Communicator`], from [`Group::communicator`]. All members must pass the same.
#[derive(Clone)]
#[must_use]
pub struct CommunicatorBuilder {
    group: Group,
    scratch_bytes: usize,
    max_sms: u32,
    deterministic: bool,
    start_epoch: u64,
    tuning_file: Option<PathBuf>,
    is_watched: bool,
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
        // Little on the simulator, so that ordinary tests cut messages into chunks.
        let scratch_bytes = match group.context().backend {
            Backend::Cuda => 96 << 20,
            Backend::Sim => 2 * Layout::MIN_SCRATCH_BYTES,
        };
        Self {
            group,
            scratch_bytes,
            max_sms: u32::MAX,
            deterministic: false,
            start_epoch: 0,
            tuning_file: None,
            is_watched: true,
            pdl: true,
            rail_preference: RailPreference::default(),
        }
    }

    /// The space through which data passes, in chunks if it is larger. At least 256 KiB; by default
    /// 96 MiB on a GPU.
    pub fn scratch_bytes(self, scratch_bytes: usize) -> Self {
        Self { scratch_bytes, ..self }
    }

    /// Leaves the other SMs to compute kernels: no grid that waits for peers has more blocks than this.
    pub fn max_sms(self, max_sms: u32) -> Self {
        Self { max_sms, ..self }
    }

    /// Makes `auto` pick only methods whose bits do not depend on the message's size.
    pub fn deterministic(self, deterministic: bool) -> Self {
        Self { deterministic, ..self }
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

    /// Overrides the cost model's choice of how data crosses the network, to test or time another.
    #[cfg(feature = "testing")]
    pub fn rail_preference(self, rail_preference: RailPreference) -> Self {
        Self { rail_preference, ..self }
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
        if self.max_sms == 0 {
            return Err(Error::invalid("max_sms", "it is zero"));
        }
        Ok(Layout::new(self.group.domain().size(), self.group.rail()?.len(), self.scratch_bytes))
    }

    /// Creates it. Collective; it returns only when every member's workspace is ready for signals.
    pub fn create(self) -> Result<Communicator> {
        let (group, context) = (&self.group, self.group.context());
        let _open = context.enter()?;
        let layout = group.vote("create a communicator", self.layout())?;
        let options = (self.scratch_bytes, self.max_sms, self.deterministic, self.start_epoch);
        group.exchange().agree("(scratch bytes, SM cap, deterministic, start epoch)", options)?;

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
        let mut planner = Planner {
            ranks: group.domain().size(),
            domains: machine.domains,
            sm,
            multicast: group.multicast(),
            multicast_failure: None,
            max_blocks: machine.max_blocks,
            max_threads: devices().map(|device| device.block_threads).min().unwrap_or(1),
            layout,
            rules,
            prices,
            rail_preference: self.rail_preference,
            deterministic: self.deterministic,
        };

        let workspace = group.alloc::<u8>(layout.bytes())?;
        let id = group.next_communicator();
        let prepare = || {
            for (range, byte) in layout.initial_contents() {
                let area = workspace.as_slice().slice(range)?;
                // SAFETY: the range is within the workspace, which nothing uses yet.
                unsafe { context.service.fill(area.address(), byte, area.bytes()) }?;
            }
            let recorder = Recorder::new(group, id, self.start_epoch, &workspace.token)?;
            let rails = Rails::new(group, &layout)?;
            context.service.synchronize()?;
            Ok((recorder, rails))
        };
        let staging = workspace.as_slice().slice(layout.staging.offset as usize..)?;
        let prepared = group
            .vote("prepare a workspace", prepare())
            .and_then(|prepared| Ok((prepared, test_hardware(group, staging)?)));
        let ((recorder, rails), switch) = match prepared {
            Ok(prepared) => prepared,
            Err(error) => return workspace.free().and(Err(error)),
        };
        planner.multicast_failure = switch.clone().and_then(Result::err);
        let own = group.members()[group.rank()];
        Ok(Communicator {
            group: group.clone(),
            machine,
            rule_source,
            planner,
            token: Token::joining(
                recorder.tokens().into_iter().chain(rails.tokens()).chain([&workspace.token]),
            ),
            pdl: self.pdl,
            workspace,
            recorder,
            rails,
            multicast_rounding: switch.and_then(Result::ok),
            is_watched: self.is_watched,
            competes_for_sms: topology.usable_multiprocessors(own)
                < topology.ranks()[own].device.multiprocessors,
            kernels: Default::default(),
            last_plan: Default::default(),
            registrar: Default::default(),
            tamper: Default::default(),
        })
    }
}

/// What the switch's self-test found, if there is one. A network has no substitute, so its failure is
/// an error.
fn test_hardware(
    group: &Group,
    memory: DeviceSlice<'_, u8>,
) -> Result<Option<Result<Rounding, String>>> {
    let context = group.context();
    let spans_hosts = context.topology.spans_hosts(group.members());
    if group.shape().0 > 1
        && (spans_hosts || context.backend == Backend::Sim)
        && let Some(why) = self_test::network(group, memory)?
    {
        return Err(Error::Unsupported(format!("the network failed its self-test: {why}")));
    }
    match group.multicast() {
        Multicast::Hardware => self_test::multicast(group, memory).map(Some),
        _ => Ok(None),
    }
}
