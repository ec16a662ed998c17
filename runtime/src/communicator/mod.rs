//! Communicators: request -> plan -> launch.

mod all_reduce;
mod barrier;
mod batch;
mod builder;
mod call_log;
mod health;
mod launch;
mod ledger;
mod rails;
mod recorder;
mod registrar;
mod self_test;
mod session;
mod tuned;

use std::{collections::HashMap, sync::Arc};

use all_reduce::Routine;
pub use barrier::BarrierMode;
pub use builder::CommunicatorBuilder;
pub(crate) use launch::Conduct;
use launch::Spec;
pub use launch::Tamper;
use parking_lot::Mutex;
use rails::Rails;
use recorder::Recorder;
use registrar::Registrar;
pub use self_test::Rounding;
pub use session::{Gathered, Pending, Session, SessionBuffer};
use symheap_kernels::abi::Watch;
pub use tuned::RuleSource;

use crate::{
    Dtype, Group, Machine, Method, Plan, Result, SymmetricBuffer,
    backend::Function,
    plan::{Planner, Request},
};

/// Runs collectives over a group, in a workspace of fixed size.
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
    group: Group,
    planner: Planner,
    workspace: SymmetricBuffer<u8>,
    recorder: Arc<Recorder>,
    rails: Rails,
    multicast_rounding: Option<Rounding>,
    is_watched: bool,
    /// Whether other ranks' blocks can take the SMs that this one sees.
    competes_for_sms: bool,
    kernels: Mutex<HashMap<Spec, Function>>,
    /// Engines repeat one call for every layer.
    last_routine: Mutex<Option<(Request, Routine)>>,
    machine: Machine,
    rule_source: RuleSource,
    registrar: Registrar,
    /// For the next call.
    pub(crate) tamper: Mutex<Option<Tamper>>,
}

impl Communicator {
    /// The ranks that take part.
    pub fn group(&self) -> &Group {
        &self.group
    }

    /// The largest grid that is sure to be resident at once, on every member.
    pub fn max_blocks(&self) -> u32 {
        self.planner.max_blocks
    }

    /// The key under which a [`Tuning`](crate::Tuning) holds rules for this communicator.
    pub fn machine(&self) -> &Machine {
        &self.machine
    }

    /// Where the rules of `auto` came from.
    pub fn rule_source(&self) -> &RuleSource {
        &self.rule_source
    }

    /// What `auto` does, by ascending size: the largest message of each range, and its plan.
    pub fn auto_plans(&self, dtype: Dtype, symmetric: bool) -> Result<Vec<(usize, Plan)>> {
        self.planner.auto_plans(dtype, symmetric)
    }

    /// Why hardware multicast failed its self-test, so that `auto` avoids it; nothing if it did not.
    pub fn multicast_failure(&self) -> Option<&str> {
        self.planner.multicast_failure.as_deref()
    }

    /// How the switch rounded 16-bit sums in its self-test; nothing without working hardware multicast.
    pub fn multicast_rounding(&self) -> Option<Rounding> {
        self.multicast_rounding
    }

    /// Why `method` cannot run here, whatever the operands; nothing if it can.
    pub fn why_unsupported(&self, method: Method) -> Option<String> {
        self.planner.kernels(method, Dtype::Bf16).err().map(|reason| reason.to_string())
    }

    /// Waits for all members' devices, then frees the workspace. Collective. Replaying a graph
    /// that used the communicator does nothing afterwards.
    pub fn destroy(self) -> Result<()> {
        self.workspace.free()?;
        self.recorder.poison()?;
        self.registrar.close()
    }

    pub(crate) fn watch(&self) -> Watch {
        self.recorder.watch()
    }
}
