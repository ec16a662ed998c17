//! What a group's collectives share.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering},
};

use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use super::{
    RuleSource, Tamper,
    all_reduce::{CachedPlan, Registrar},
    rails::Rails,
    recorder::Recorder,
    workspace::{Growth, Workspace},
};
use crate::{
    backend::Function,
    context::Token,
    group::Group,
    plan::{Machine, Plan, Prices, Spec},
    stream::KernelArgs,
    types::{Dtype, Method, Reduction, Result, Rounding},
};

/// Runs collectives over a group, in a workspace of its own.
///
/// All members must make the same calls in the same order. Calls run one after another, even when
/// they are queued on different streams; separate communicators run concurrently.
///
/// Dropping it waits for nobody, and so leaves the workspace taken until the runtime is destroyed.
///
/// ```
/// # use symheap::*;
/// # let runtime = Runtime::builder().backend(Backend::Sim).init(ThreadBootstrap::alone())?;
/// # let stream = runtime.stream()?;
/// let world = runtime.world();
/// let communicator = world.communicator().deterministic(true).create()?;
/// let (input, output) = (runtime.alloc::<u32>(2)?, runtime.alloc::<u32>(2 * world.size())?);
/// stream.upload(&input, &[7, 8])?;
/// communicator.all_gather(&input, &output, &stream)?;
/// communicator.synchronize(&stream)?;
/// assert_eq!(stream.download(&output)?, [7, 8].repeat(world.size()));
/// communicator.destroy()?;
/// # Ok::<(), Error>(())
/// ```
pub struct Communicator {
    pub(super) group: Group,
    /// It also serves the calls for which size does not matter.
    pub(super) first: Workspace,
    pub(super) growth: Growth,
    pub(crate) recorder: Arc<Recorder>,
    pub(super) rails: Rails,
    /// A claim on the memory of those two, which every call touches.
    pub(super) token: Token,
    pub(super) multicast_rounding: Option<Rounding>,
    pub(super) has_used_multicast: AtomicBool,
    pub(super) is_watched: bool,
    /// For the calls that have no such option of their own.
    pub(super) pdl: bool,
    /// Whether other ranks' blocks can take the SMs that this one sees.
    pub(super) competes_for_sms: bool,
    /// Read in every call, where the default hash would cost more than the planning.
    pub(super) kernels: Mutex<FxHashMap<Spec, Function>>,
    /// Engines repeat one call for every layer.
    pub(super) last_plan: Mutex<Option<Arc<CachedPlan>>>,
    pub(super) machine: Machine,
    pub(super) rule_source: RuleSource,
    pub(super) registrar: Registrar,
    /// For the next call.
    pub(crate) tamper: Mutex<Option<Tamper>>,
}

impl Communicator {
    /// The ranks that take part.
    pub fn group(&self) -> &Group {
        &self.group
    }

    /// The largest grid that is sure to be resident at once, on every member. Where ranks share a
    /// GPU under MPS, the second half of it may start only as blocks of the first half end.
    pub fn max_blocks(&self) -> u32 {
        self.first.planner.max_blocks
    }

    /// The key under which a [`Tuning`](crate::Tuning) holds rules for this communicator.
    pub fn machine(&self) -> &Machine {
        &self.machine
    }

    /// Where the rules of `auto` came from.
    pub fn rule_source(&self) -> &RuleSource {
        &self.rule_source
    }

    /// The cost model's prices: those of the tuning table, or else built-in estimates.
    pub fn prices(&self) -> &Prices {
        &self.first.planner.prices
    }

    /// What `auto` does, by ascending size: the largest message of each range, and its plan.
    pub fn auto_plans(&self, dtype: Dtype, symmetric: bool) -> Result<Vec<(usize, Plan)>> {
        self.workspace().planner.auto_plans(dtype, symmetric)
    }

    /// Why hardware multicast failed its self-test, so that `auto` avoids it; nothing if it did not.
    pub fn multicast_failure(&self) -> Option<&str> {
        self.first.planner.multicast_failure.as_deref()
    }

    /// How the switch rounded 16-bit sums in its self-test; nothing without working hardware multicast.
    pub fn multicast_rounding(&self) -> Option<Rounding> {
        self.multicast_rounding
    }

    /// Whether any call has been queued whose kernel uses multicast, in hardware or emulated.
    pub fn has_used_multicast(&self) -> bool {
        self.has_used_multicast.load(Ordering::Relaxed)
    }

    /// Why `method` cannot run here, whatever the operands; nothing if it can.
    pub fn why_unsupported(&self, method: Method) -> Option<String> {
        self.first
            .planner
            .kernels(method, Reduction::Sum, Dtype::Bf16)
            .err()
            .map(|reason| reason.to_string())
    }

    /// Waits for all members' devices, then frees the workspace. Collective. Replaying a graph
    /// that used the communicator does nothing afterwards.
    pub fn destroy(self) -> Result<()> {
        if self.recorder.is_in_forked_child() {
            return Ok(());
        }
        self.announce_closing();
        self.first.memory.free()?;
        self.growth.free(&self.group)?;
        self.recorder.poison()?;
        self.registrar.close()
    }
}

impl KernelArgs {
    /// A `Watch`, which bounds the kernel's waits. One that expires fails `communicator`.
    pub fn watch(self, communicator: &Communicator) -> Self {
        self.value(communicator.recorder.watch())
    }
}
