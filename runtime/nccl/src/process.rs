//! The one job that a process can be in.

use std::{
    process,
    sync::{Arc, LazyLock},
};

use parking_lot::Mutex;
use symheap::{Group, Result, Runtime, Verdict, VerdictHandler};
use symheap_ffi::{Job, Meeting, cuda, random_token};

use crate::{
    choice::{Standing, Survey},
    real,
    settings::{self, Settings},
    status::say,
};

/// This process's place in its job. Each live communicator holds a reference.
pub struct Membership {
    pub job: Arc<Job>,
    pub world: Group,
    pub device: usize,
    name: u128,
    process: u32,
}

enum State {
    Free,
    /// A communicator that may start a job is being created.
    Claimed,
    Member(Arc<Membership>),
}

static STATE: Mutex<State> = Mutex::new(State::Free);

/// What the process can offer to a communicator that is being created.
pub enum Offer {
    Claim(Claim),
    Member(Arc<Membership>),
    Nothing(String),
}

impl Offer {
    pub fn for_device(device: usize) -> Self {
        let mut state = STATE.lock();
        match &*state {
            State::Free => {
                *state = State::Claimed;
                Self::Claim(Claim { device })
            }
            State::Claimed => Self::Nothing("is creating another first communicator".into()),
            State::Member(own) if own.process != process::id() => {
                Self::Nothing("is a fork of a process that had a communicator".into())
            }
            State::Member(own) if own.device != device => {
                Self::Nothing(format!("uses GPU {device}, but first used GPU {}", own.device))
            }
            State::Member(own) => Self::Member(Arc::clone(own)),
        }
    }

    pub fn survey(&self) -> Result<Survey> {
        static TOKEN: LazyLock<Result<u128>> = LazyLock::new(random_token);
        let standing = match self {
            Self::Claim(_) => Standing::Free,
            Self::Member(own) => Standing::Member { job: own.name, rank: own.world.rank() },
            Self::Nothing(why) => Standing::Unable(why.clone()),
        };
        Ok(Survey {
            process: (TOKEN.clone()?, process::id()),
            standing,
            has_nccl: real::is_present(),
        })
    }
}

/// The right to start the process's job. Dropping it unused gives that up.
pub struct Claim {
    device: usize,
}

impl Claim {
    /// Collective over the `meeting`, whose ranks must pass the same `name`.
    pub fn start(
        &self,
        meeting: &mut Meeting,
        name: u128,
        settings: &Settings,
    ) -> Result<Arc<Membership>> {
        let rank = meeting.rank();
        let builder = Runtime::builder()
            .backend(cuda::backend())
            .device(self.device)
            .heap_bytes(settings.heap_bytes)
            .timeout(settings.timeout)
            .setup_timeout(settings.setup_timeout())
            .on_verdict(Arc::new(Announcer { rank }));
        let job = Job::start(builder, meeting)?;
        let world = job.with_runtime(|runtime| {
            if rank == 0 {
                introduce(runtime);
            }
            Ok(runtime.world())
        })?;
        let (device, process) = (self.device, process::id());
        let membership = Arc::new(Membership { job, world, device, name, process });
        *STATE.lock() = State::Member(Arc::clone(&membership));
        Ok(membership)
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        let mut state = STATE.lock();
        if matches!(*state, State::Claimed) {
            *state = State::Free;
        }
    }
}

impl Membership {
    /// Whether only the process and the caller hold it.
    pub fn has_one_user(self: &Arc<Self>) -> bool {
        Arc::strong_count(self) == 2
    }

    /// Ends the job, so that the next communicator can start another. Collective over the job.
    pub fn end(&self) -> Result<()> {
        let destroyed = self.job.destroy();
        *STATE.lock() = State::Free;
        destroyed
    }

    /// The same without waiting for anyone, and so without freeing the heap.
    pub fn abandon(&self) {
        self.job.abandon();
        *STATE.lock() = State::Free;
    }
}

fn introduce(runtime: &Runtime) {
    if settings::is_verbose() {
        let (version, ranks) = (env!("CARGO_PKG_VERSION"), runtime.world().size());
        say(format_args!("{version} serves NCCL's API for {ranks} ranks on {}", runtime.backend()));
    }
    runtime.warnings().iter().for_each(|warning| say(format_args!("warning: {warning}")));
}

/// Prints a verdict once for the whole job, before any rank can exit because of it.
struct Announcer {
    rank: usize,
}

impl VerdictHandler for Announcer {
    fn decided(&self, verdict: &Verdict) {
        if verdict.reporter == self.rank {
            say(verdict);
        }
    }

    fn settled(&self, _: &Verdict) {}
}
