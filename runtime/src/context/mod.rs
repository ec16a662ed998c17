//! One rank's state, shared by every handle that the runtime gives out. Nothing is process-global.

mod arena;
mod defects;
mod lifetime;

use std::{
    collections::HashMap,
    sync::{Arc, atomic::AtomicU16},
    time::Duration,
};

pub(crate) use arena::Arena;
#[cfg(feature = "testing")]
pub use defects::Defects;
#[cfg(feature = "testing")]
pub(crate) use defects::Delay;
pub(crate) use defects::Planter;
pub use defects::Proneness;
pub(crate) use lifetime::{Lifetimes, Open, Token};
use parking_lot::Mutex;
use symheap_kernels::{Cache, Program};

use crate::{
    backend::{Device, Function, Heap, Queue},
    process::Interrupt,
    types::{Backend, MulticastMode, Result, SelfTests, Topology},
    watch::Watchdog,
};

pub(crate) struct Context {
    pub backend: Backend,
    pub device: Arc<dyn Device>,
    pub heap: Box<dyn Heap>,
    pub arena: Mutex<Arena>,
    pub topology: Topology,
    pub cache: Cache,
    pub timeout: Duration,
    pub interrupt: Interrupt,
    pub multicast_mode: MulticastMode,
    /// For set-up work, which must not queue behind the caller's.
    pub service: Box<dyn Queue>,
    pub hold_kernel: Function,
    /// A planted bug: in this header of the kernels, the first text is replaced by the second.
    pub planted_edit: Option<[&'static str; 3]>,
    pub planter: Option<Arc<Planter>>,
    /// By source and name. Kernels stay loaded until teardown, so each is loaded once.
    pub functions: Mutex<HashMap<(String, String), Function>>,
    /// The lowest bootstrap channel that none of this rank's groups uses.
    pub next_channel: AtomicU16,
    pub self_tests: Mutex<SelfTests>,
    pub lifetimes: Arc<Lifetimes>,
    pub watchdog: Watchdog,
}

impl Context {
    /// Keeps teardown from starting while the caller queues work.
    pub fn enter(&self) -> Result<Open<'_>> {
        self.lifetimes.enter()
    }

    pub fn load(&self, program: &Program, name: &str) -> Result<Function> {
        let _open = self.enter()?;
        let key = (program.source.clone(), name.to_owned());
        if let Some(&function) = self.functions.lock().get(&key) {
            return Ok(function);
        }
        let edit = |edit| defects::with_edit(program.clone(), edit);
        let edited = self.planted_edit.map(edit).transpose()?;
        let program = edited.as_ref().unwrap_or(program);
        let load = |program: &Program| self.compile_and_load(program, name);
        let function = match &self.planter {
            Some(planter) => planter.load(program, load),
            None => load(program),
        }?;
        self.functions.lock().insert(key, function);
        Ok(function)
    }

    /// For one of the program's streams.
    pub fn queue(&self) -> Result<Box<dyn Queue>> {
        let queue = self.device.queue()?;
        Ok(match &self.planter {
            Some(planter) => planter.afflict(queue, self.hold_kernel),
            None => queue,
        })
    }

    fn compile_and_load(&self, program: &Program, name: &str) -> Result<Function> {
        // Loading is no progress: it may be waiting for a kernel that hangs.
        let compile = || self.device.compile(&self.cache, program);
        let compiled = self.watchdog.shared.while_compiling(compile)?;
        let load = || self.device.load(&compiled, program, name);
        // Registering a module with NVSHMEM waits for the whole device.
        if program.uses_network && self.backend == Backend::Cuda {
            self.lifetimes.outside_capture("load an unprepared kernel that crosses domains", load)
        } else {
            load()
        }
    }
}
