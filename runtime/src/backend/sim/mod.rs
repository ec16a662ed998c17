//! The simulator: runs the kernels' own source on the CPU, lane by lane.

mod abi;
mod block;
mod heap;
#[cfg_attr(not(feature = "testing"), expect(dead_code))]
mod hostile;
mod memory;
mod network;
mod queue;
mod scheduler;
mod switch;
mod traffic;

use std::{
    ptr,
    sync::{Arc, OnceLock},
};

use libloading::Library;
use parking_lot::{Condvar, Mutex};
use symheap_kernels::{Cache, Compiler, HostCompiler, Program};
pub use traffic::Traffic;
#[cfg(feature = "testing")]
pub use {hostile::Adversary, traffic::Link};

use super::{Device, DeviceInfo, Event, Export, Function, Heap, HeapRequest, MemoryKind, Queue};
use crate::{Error, Result, bootstrap::Exchange};

/// Fills fresh memory, so that reading it unwritten shows. As a float of any width it is huge.
pub(crate) const POISON: u8 = 0x7b;

/// The simulated device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SimulatedDevice {
    /// The largest grid.
    pub multiprocessors: u32,
    /// The largest block.
    pub block_threads: u32,
    /// Whether `multimem` instructions work, through a simulated switch.
    pub switch: bool,
    /// Whether that switch truncates its 16-bit sums, instead of rounding them to nearest.
    pub switch_truncates: bool,
    /// Fixes the order in which the network delivers puts.
    pub network_seed: u64,
    /// A planted bug: in this header of the kernels, the first text is replaced by the second. It
    /// applies on a GPU too.
    pub edit: Option<[&'static str; 3]>,
    /// A planted fault: this rank fails its collective step with this number, from 0.
    pub failing_step: Option<usize>,
}

impl Default for SimulatedDevice {
    /// Small, so that a fiber has much to do between switches; odd, so that little divides evenly.
    fn default() -> Self {
        Self {
            multiprocessors: 3,
            block_threads: 64,
            switch: false,
            switch_truncates: false,
            network_seed: 0,
            edit: None,
            failing_step: None,
        }
    }
}

/// One rank's state. Each stream's thread holds it too, so nothing vanishes under a running kernel.
#[derive(Default)]
struct Machine {
    memory: memory::Memory,
    libraries: Mutex<Vec<Library>>,
    switch: switch::Switch,
    /// Present while the heap is open.
    network: Mutex<Option<network::Network>>,
    /// Present while someone is counting.
    traffic: Mutex<Option<Traffic>>,
    /// The PEs of this rank's domain, to which NVSHMEM would turn a put into stores.
    domain: OnceLock<Vec<usize>>,
    /// Work that is queued or running, on any stream.
    pending: Mutex<usize>,
    idle: Condvar,
    /// The first failure of a kernel. As on a GPU, it is sticky.
    fault: OnceLock<Error>,
}

impl Machine {
    fn start_work(&self) {
        *self.pending.lock() += 1;
    }

    fn finish_work(&self) {
        let mut pending = self.pending.lock();
        *pending -= 1;
        if *pending == 0 {
            self.idle.notify_all();
        }
    }

    /// Lets the network do something. A failure becomes the device's, and gives the default.
    fn with_network<T: Default>(
        &self,
        action: impl FnOnce(&mut network::Network) -> Result<T>,
    ) -> T {
        let outcome = self.network.lock().as_mut().map_or(Ok(T::default()), action);
        outcome.map_err(|error| self.fault.get_or_init(|| error)).unwrap_or_default()
    }

    fn count(&self, update: impl FnOnce(&mut Traffic)) {
        self.traffic.lock().as_mut().map(update);
    }

    fn check(&self) -> Result<()> {
        self.fault.get().cloned().map_or(Ok(()), Err)
    }
}

pub(crate) struct Simulator {
    machine: Arc<Machine>,
    model: SimulatedDevice,
    compiler: HostCompiler,
    rank: usize,
}

impl Simulator {
    /// Counts afresh, for a rank whose domain has these PEs.
    #[cfg(feature = "testing")]
    pub fn start_counting(&self, domain: Vec<usize>) {
        self.machine.domain.get_or_init(|| domain);
        *self.machine.traffic.lock() = Some(Traffic::default());
    }

    #[cfg(feature = "testing")]
    pub fn stop_counting(&self) -> Option<Traffic> {
        self.machine.traffic.lock().take()
    }

    pub fn open(model: SimulatedDevice, rank: usize) -> Result<Self> {
        Ok(Self { machine: Arc::default(), model, compiler: HostCompiler::new()?, rank })
    }
}

impl Device for Simulator {
    fn info(&self) -> DeviceInfo {
        DeviceInfo {
            name: "simulator".into(),
            uuid: format!("sim-{}", self.rank),
            pci: None,
            ordinal: 0,
            sm: 90,
            multiprocessors: self.model.multiprocessors,
            block_threads: self.model.block_threads,
            mps_percent: None,
        }
    }

    fn versions(&self) -> Vec<(String, String)> {
        vec![("compiler".into(), self.compiler.version().into())]
    }

    fn load(&self, cache: &Cache, program: &Program, name: &str) -> Result<Function> {
        let mut program = program.clone();
        if self.model.switch_truncates {
            program.source.insert_str(0, "#define SYMHEAP_SWITCH_TRUNCATES\n");
        }
        let compiled = cache.get(&self.compiler, &program)?;
        // SAFETY: the file is our compiler's output, where SYMHEAP_KERNEL gives the symbols these
        // types. It stays loaded until `unload_all`.
        let load = || unsafe {
            let library = Library::new(&compiled.path)?;
            let entry = *library.get::<abi::Entry>(name.as_bytes())?;
            let size = library.get::<*const u64>(format!("{name}_argument_bytes").as_bytes())?;
            let function = Function { handle: entry as usize, argument_bytes: **size as usize };
            self.machine.libraries.lock().push(library);
            Ok(function)
        };
        load().map_err(Error::system::<libloading::Error>(&format!("load kernel {name}")))
    }

    unsafe fn unload_all(&self) -> Result<()> {
        self.machine.libraries.lock().clear();
        Ok(())
    }

    fn alloc(&self, bytes: usize, _: MemoryKind) -> Result<u64> {
        let address = self.machine.memory.create(bytes, 1);
        let address = address.map_err(Error::system("allocate simulated device memory"))?;
        // SAFETY: the mapping is new, and this long.
        unsafe {
            ptr::with_exposed_provenance_mut::<u8>(address as usize).write_bytes(POISON, bytes);
        }
        Ok(address)
    }

    unsafe fn free(&self, address: u64, _: MemoryKind) -> Result<()> {
        self.machine.memory.unmap(address);
        Ok(())
    }

    fn export(&self, address: u64, bytes: usize) -> Option<Export> {
        self.machine.memory.export(address, bytes)
    }

    fn import(&self, export: &Export) -> Result<u64> {
        self.machine.memory.import(export).map_err(Error::system("map a peer's memory"))
    }

    unsafe fn close_import(&self, base: u64) -> Result<()> {
        self.machine.memory.unmap(base);
        Ok(())
    }

    #[cfg(feature = "testing")]
    fn bytes_in_use(&self) -> Result<usize> {
        Ok(self.machine.memory.bytes_mapped())
    }

    fn queue(&self) -> Result<Box<dyn Queue>> {
        Ok(Box::new(queue::SimQueue::new(Arc::clone(&self.machine))?))
    }

    fn event(&self) -> Result<Box<dyn Event>> {
        Ok(Box::new(queue::SimEvent::default()))
    }

    fn synchronize(&self) -> Result<()> {
        self.machine.idle.wait_while(&mut self.machine.pending.lock(), |pending| *pending > 0);
        self.machine.check()
    }

    fn open_heap(&self, world: &Exchange, request: &HeapRequest) -> Result<Box<dyn Heap>> {
        let machine = Arc::clone(&self.machine);
        Ok(Box::new(heap::SimHeap::open(machine, world, request, self.model)?))
    }
}
