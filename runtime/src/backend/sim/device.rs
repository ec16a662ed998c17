//! The simulator as a [`Device`].

use std::{ptr, sync::Arc};

use libloading::Library;
use symheap_kernels::{Cache, Compiled, Compiler, HostCompiler, Program};

#[cfg(feature = "testing")]
use super::traffic::Traffic;
use super::{
    heap::SimHeap,
    lane::Entry,
    machine::Machine,
    model::{POISON, SimulatedDevice},
    queue::{SimEvent, SimQueue},
};
use crate::{
    backend::{Device, DeviceInfo, Event, Export, Function, Heap, HeapRequest, MemoryKind, Queue},
    bootstrap::Exchange,
    types::{Error, Result},
};

pub(crate) struct Simulator {
    pub(super) machine: Arc<Machine>,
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

    #[cfg(feature = "testing")]
    pub fn send_puts_at_once(&self) {
        self.machine.network.lock().iter_mut().for_each(|network| network.is_prompt = true);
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

    fn compile(&self, cache: &Cache, program: &Program) -> Result<Compiled> {
        Ok(cache.get(&self.compiler, &self.model.specialize(program))?)
    }

    fn load(&self, compiled: &Compiled, _: &Program, name: &str) -> Result<Function> {
        // SAFETY: the file is our compiler's output, where SYMHEAP_KERNEL gives the symbols these
        // types. It stays loaded until `unload_all`.
        let load = || unsafe {
            let library = Library::new(&compiled.path)?;
            let entry = *library.get::<Entry>(name.as_bytes())?;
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
        Ok(Box::new(SimQueue::new(Arc::clone(&self.machine))?))
    }

    fn event(&self) -> Result<Box<dyn Event>> {
        Ok(Box::new(SimEvent::default()))
    }

    fn synchronize(&self) -> Result<()> {
        self.machine.wait_until_idle();
        self.machine.check()
    }

    fn open_heap(&self, world: &Exchange, request: &HeapRequest) -> Result<Box<dyn Heap>> {
        let machine = Arc::clone(&self.machine);
        Ok(Box::new(SimHeap::open(machine, world, request, self.model)?))
    }
}
