//! Planted defects of the hardware, which only the `testing` feature can ask for.
//!
//! They lie beneath the collectives and users' kernels alike, so a diagnosis must find them by their
//! symptoms. A rank that is prone to one compiles its kernels from edited headers. The machine code
//! of every other rank is what it always is.
#![cfg_attr(not(feature = "testing"), expect(dead_code))]

mod edits;
mod queue;

use std::{collections::HashMap, sync::Arc, time::Duration};

pub(super) use edits::with_edit;
use parking_lot::Mutex;
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use symheap_kernels::Program;

use super::Token;
use crate::{
    backend::{Function, Queue},
    types::Result,
};

/// A kernel that sums goes wrong once in each run of this many launches.
const LAUNCHES_A_FLIP: u64 = 5;

/// The defects that can be planted in a rank. Any of them allows slow kernels.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Proneness {
    /// Each kernel that sums is compiled a second time, with a flaw.
    pub bad_sums: bool,
    /// Waits can be lengthened, and no call takes the fast path.
    pub late_traffic: bool,
}

/// What is wrong with one rank's hardware.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Defects {
    /// In about one launch of five, one thread of a kernel flips a bit of its sums.
    pub has_bad_sums: bool,
    /// Each kernel starts this much later.
    pub kernel_delay: Duration,
    /// By member: how much later this rank sees that member's signals. It may be empty.
    pub traffic_delays: Vec<Duration>,
}

pub(crate) struct Planter {
    pub proneness: Proneness,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    has_bad_sums: bool,
    delay: Option<Delay>,
    /// By the handle of the sound kernel.
    twins: HashMap<usize, Twin>,
    /// Queued kernels and graphs may read this memory until teardown.
    kept: Vec<Token>,
}

#[derive(Clone, Copy)]
pub(crate) struct Delay {
    pub duration: Duration,
    /// The address of a word that stays 0, for the kernel `hold`.
    pub never_released: u64,
}

struct Twin {
    flawed: Function,
    launches: u64,
}

impl Planter {
    pub fn new(proneness: Proneness) -> Arc<Self> {
        Arc::new(Self { proneness, state: Mutex::default() })
    }

    /// Loads `program` through `load`, in each form that this rank's defects need.
    pub fn load(
        &self,
        program: &Program,
        load: impl Fn(&Program) -> Result<Function>,
    ) -> Result<Function> {
        let late = self.proneness.late_traffic.then(|| edits::late_traffic(program)).transpose()?;
        let program = late.as_ref().unwrap_or(program);
        let function = load(program)?;
        if self.proneness.bad_sums && edits::can_sum(program) {
            let flawed = load(&edits::bad_sums(program)?)?;
            self.state.lock().twins.insert(function.handle, Twin { flawed, launches: 0 });
        }
        Ok(function)
    }

    /// `queue`, with launches that suffer from the defects. `hold` is the kernel of that name.
    pub fn afflict(self: &Arc<Self>, queue: Box<dyn Queue>, hold: Function) -> Box<dyn Queue> {
        Box::new(queue::Afflicted { queue, hold, planter: Arc::clone(self) })
    }

    /// For the launches from now on.
    pub fn set(&self, has_bad_sums: bool, delay: Option<Delay>, memory: Token) {
        let mut state = self.state.lock();
        (state.has_bad_sums, state.delay) = (has_bad_sums, delay);
        state.kept.push(memory);
    }

    /// The kernel to launch in place of `function`, and the delay before it.
    fn next_launch(&self, function: Function) -> (Function, Option<Delay>) {
        let State { has_bad_sums, delay, twins, .. } = &mut *self.state.lock();
        let Some(twin) = twins.get_mut(&function.handle).filter(|_| *has_bad_sums) else {
            return (function, *delay);
        };
        twin.launches += 1;
        (if goes_wrong(twin.launches - 1) { twin.flawed } else { function }, *delay)
    }
}

/// Its place in each run varies, so that no rhythm of calls always misses it.
fn goes_wrong(launch: u64) -> bool {
    let mut random = ChaCha8Rng::seed_from_u64(launch / LAUNCHES_A_FLIP);
    launch % LAUNCHES_A_FLIP == random.random_range(0..LAUNCHES_A_FLIP)
}
