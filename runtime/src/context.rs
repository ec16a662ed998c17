//! One rank's state, shared by every handle that the runtime gives out. Nothing is process-global.

use std::{
    collections::HashMap,
    sync::{
        Arc, Weak,
        atomic::{AtomicBool, AtomicU16, Ordering},
    },
    time::Duration,
};

use parking_lot::{Mutex, RwLock, RwLockReadGuard};
use symheap_kernels::{Cache, Program};

use crate::{
    Backend, Error, MulticastMode, Result, Topology,
    backend::{Device, Function, Heap, MemoryKind, Queue},
    memory::Arena,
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
    pub multicast_mode: MulticastMode,
    /// For set-up work, which must not queue behind the caller's.
    pub service: Box<dyn Queue>,
    pub hold_kernel: Function,
    /// A planted bug: in this header of the kernels, the first text is replaced by the second.
    pub planted_edit: Option<[&'static str; 3]>,
    /// By source and name. Kernels stay loaded until teardown, so each is loaded once.
    pub functions: Mutex<HashMap<(String, String), Function>>,
    /// The lowest bootstrap channel that none of this rank's groups uses.
    pub next_channel: AtomicU16,
    pub lifetimes: Lifetimes,
    pub watchdog: Watchdog,
}

/// Keeps device memory and kernels alive for the work that may still use them.
///
/// Freeing device memory waits for running kernels, which may wait for peers, and `Drop` must not.
/// So dropped memory is only noted here, and freed by a later allocation or by teardown.
#[derive(Default)]
pub(crate) struct Lifetimes {
    closed: RwLock<bool>,
    graphs: Mutex<Vec<Weak<GraphLife>>>,
    dropped: Mutex<Vec<Dropped>>,
}

/// Lives from the start of a capture until its graph is dropped.
#[derive(Default)]
pub(crate) struct GraphLife {
    pub captured: AtomicBool,
}

struct Dropped {
    address: u64,
    kind: MemoryKind,
    /// The graphs that could refer to it.
    graphs: Vec<Weak<GraphLife>>,
}

impl Context {
    /// Keeps teardown from starting while the caller queues work.
    pub fn enter(&self) -> Result<RwLockReadGuard<'_, bool>> {
        let closed = self.lifetimes.closed.read_recursive();
        if *closed { Err(Error::Closed) } else { Ok(closed) }
    }

    pub fn refuse_work(&self) {
        *self.lifetimes.closed.write() = true;
    }

    /// The same, and waits for what is queued.
    pub fn close(&self) -> Result<()> {
        self.refuse_work();
        self.device.synchronize()?;
        // SAFETY: the device is idle, and stays so.
        unsafe { self.device.unload_all() }?;
        self.free(std::mem::take(&mut *self.lifetimes.dropped.lock()))
    }

    pub fn load(&self, program: &Program, name: &str) -> Result<Function> {
        let _open = self.enter()?;
        let key = (program.source.clone(), name.to_owned());
        if let Some(&function) = self.functions.lock().get(&key) {
            return Ok(function);
        }
        // Registering a module with NVSHMEM waits for the whole device.
        if program.uses_network && self.backend == Backend::Cuda {
            self.refuse_during_capture("load an unprepared kernel that crosses domains")?;
        }
        let edited = self.planted_edit.map(|edit| with_edit(program, edit)).transpose()?;
        let program = edited.as_ref().unwrap_or(program);
        let function = self
            .watchdog
            .shared
            .while_compiling(|| self.device.load(&self.cache, program, name))?;
        self.functions.lock().insert(key, function);
        Ok(function)
    }

    pub fn begin_graph(&self) -> Arc<GraphLife> {
        let life = Arc::default();
        let mut graphs = self.lifetimes.graphs.lock();
        graphs.retain(|graph| graph.strong_count() > 0);
        graphs.push(Arc::downgrade(&life));
        life
    }

    /// Set-up waits for the device, which would wreck a capture.
    pub fn refuse_during_capture(&self, action: &str) -> Result<()> {
        let graphs = self.lifetimes.graphs.lock();
        if graphs.iter().filter_map(Weak::upgrade).all(|life| life.captured.load(Ordering::Relaxed))
        {
            return Ok(());
        }
        Err(Error::invalid("call", format!("cannot {action} while a graph is being captured")))
    }

    pub fn allocate(self: &Arc<Self>, bytes: usize, kind: MemoryKind) -> Result<Allocation> {
        let _open = self.enter()?;
        self.refuse_during_capture("allocate")?;
        let unused = |block: &mut Dropped| block.graphs.iter().all(|g| g.strong_count() == 0);
        let blocks: Vec<_> = self.lifetimes.dropped.lock().extract_if(.., unused).collect();
        if !blocks.is_empty() {
            self.device.synchronize()?;
            self.free(blocks)?;
        }
        let address = self.device.alloc(bytes.max(1), kind)?;
        Ok(Allocation { context: Arc::clone(self), address, kind })
    }

    /// The device must have been idle since `blocks` were dropped.
    fn free(&self, blocks: Vec<Dropped>) -> Result<()> {
        // SAFETY: their owners are gone, their graphs cannot run, and queued work has ended.
        blocks.iter().try_for_each(|block| unsafe { self.device.free(block.address, block.kind) })
    }
}

fn with_edit(program: &Program, [path, from, to]: [&str; 3]) -> Result<Program> {
    let mut program = program.clone();
    let header = program.headers.iter_mut().find(|(own, text)| own == path && text.contains(from));
    let (_, text) =
        header.ok_or_else(|| Error::invalid("edit", format!("{path} lacks `{from}`")))?;
    *text = text.replacen(from, to, 1);
    Ok(program)
}

/// Memory outside the symmetric heap.
pub(crate) struct Allocation {
    pub context: Arc<Context>,
    pub address: u64,
    kind: MemoryKind,
}

impl Drop for Allocation {
    fn drop(&mut self) {
        let Lifetimes { closed, graphs, dropped } = &self.context.lifetimes;
        let block =
            Dropped { address: self.address, kind: self.kind, graphs: graphs.lock().clone() };
        if !*closed.read_recursive() {
            dropped.lock().push(block);
        } else if self.context.device.synchronize().is_ok() {
            let _ = self.context.free(vec![block]);
        }
    }
}
