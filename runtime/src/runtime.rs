//! Start-up and teardown of one rank.

use std::{any::Any, path::PathBuf, sync::Arc, time::Duration};

use bytemuck::Pod;
use symheap_kernels::{Cache, Program};

use crate::{
    backend::{Device, Heap, HeapRequest, Setup, cuda::Gpu, sim},
    bootstrap::{
        Bootstrap, Exchange,
        hosts::{self, Host},
    },
    context::{Arena, Context, Lifetimes, Planter, Proneness},
    group::Group,
    memory::DeviceBuffer,
    plan::domains,
    process::Interrupt,
    stream::{Event, Stream},
    types::{
        Backend, DeviceInfo, Error, MAX_HEAP_BYTES, MulticastMode, RankInfo, Result, Topology,
        check_timeout,
    },
    watch::{Settings, VerdictHandler, Watchdog},
};

/// Options for [`Runtime`]. Except for the device, the cache and the outer rank, all ranks must pass the same.
#[derive(Clone)]
#[must_use]
pub struct RuntimeBuilder {
    backend: Option<Backend>,
    device: Option<usize>,
    heap_bytes: usize,
    timeout: Duration,
    setup_timeout: Duration,
    step_timeout: Option<Duration>,
    multicast: MulticastMode,
    domain_size: Option<usize>,
    queue_pairs: Option<u32>,
    cache: Option<PathBuf>,
    handler: Option<Arc<dyn VerdictHandler>>,
    outer_rank: Option<usize>,
    interrupt: Interrupt,
    simulated_device: sim::SimulatedDevice,
    proneness: Option<Proneness>,
}

impl RuntimeBuilder {
    /// Where kernels run. The default is [`Backend::detect`].
    pub fn backend(self, backend: Backend) -> Self {
        Self { backend: Some(backend), ..self }
    }

    /// The GPU's ordinal. By default a host's ranks take its GPUs in turn.
    pub fn device(self, ordinal: usize) -> Self {
        Self { device: Some(ordinal), ..self }
    }

    /// The size of the symmetric heap on each rank; 256 MiB by default. It never grows, and holds
    /// all symmetric buffers and workspaces.
    pub fn heap_bytes(self, heap_bytes: usize) -> Self {
        Self { heap_bytes, ..self }
    }

    /// The longest that a collective waits for a rank that makes no progress; 30 s by default.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// The same for set-up and teardown, where ranks may be compiling; 120 s by default.
    pub fn setup_timeout(self, setup_timeout: Duration) -> Self {
        Self { setup_timeout, ..self }
    }

    /// Replaces the set-up timeout once [`init`](Self::init) is over: in allocations, splits and
    /// teardown. A rank that is compiling, or inside NVSHMEM, still gets the set-up timeout.
    pub fn step_timeout(self, step_timeout: Duration) -> Self {
        Self { step_timeout: Some(step_timeout), ..self }
    }

    /// Which multicast to use.
    pub fn multicast(self, multicast: MulticastMode) -> Self {
        Self { multicast, ..self }
    }

    /// Cuts the detected domains into smaller ones, whose kernels reach all other ranks only through
    /// the network API. It must divide the detected size.
    pub fn domain_size(self, ranks: usize) -> Self {
        Self { domain_size: Some(ranks), ..self }
    }

    /// Reliable connections to each remote rank, where NVSHMEM's IBGDA transport is in use. 0, the
    /// default, leaves that to NVSHMEM.
    pub fn queue_pairs(self, queue_pairs: u32) -> Self {
        Self { queue_pairs: Some(queue_pairs).filter(|&count| count > 0), ..self }
    }

    /// Where compiled kernels are kept. The default is `SYMHEAP_CACHE_DIR`, or `~/.cache/symheap`.
    pub fn cache_folder(self, folder: impl Into<PathBuf>) -> Self {
        Self { cache: Some(folder.into()), ..self }
    }

    /// Hears of a verdict as soon as it is reached. Without one, calls just fail with it.
    pub fn on_verdict(self, handler: Arc<dyn VerdictHandler>) -> Self {
        Self { handler: Some(handler), ..self }
    }

    /// This rank's number in a larger job, if the runtime spans only a subgroup of that. Verdicts
    /// then give both numbers.
    pub fn outer_rank(self, rank: usize) -> Self {
        Self { outer_rank: Some(rank), ..self }
    }

    /// Lets the program end waits on the host, on Ctrl-C for example. A thread that waits calls
    /// `is_wanted` about every 50 ms, and gives [`Error::Interrupted`] if that is true.
    ///
    /// Queued work goes on, so a wait for a stream may be repeated. A group whose collective step
    /// was interrupted gives [`Error::Aborted`] for all later ones.
    pub fn interrupt_when(self, is_wanted: Arc<dyn Fn() -> bool + Send + Sync>) -> Self {
        Self { interrupt: Interrupt(Some(is_wanted)), ..self }
    }

    /// The device that the simulator imitates.
    #[cfg(feature = "testing")]
    pub fn simulated_device(self, simulated_device: sim::SimulatedDevice) -> Self {
        Self { simulated_device, ..self }
    }

    /// Lets [`Communicator::plant`](crate::Communicator::plant) give this rank such defects.
    #[cfg(feature = "testing")]
    pub fn prone_to(self, proneness: Proneness) -> Self {
        Self { proneness: Some(proneness), ..self }
    }

    /// Starts this rank. Collective over the job: if one rank fails, all get its error.
    ///
    /// On a GPU it may set the `NVSHMEM_*` variables that docs/library.md lists. Unless you have set
    /// them, no other thread may read the environment from C meanwhile.
    pub fn init(self, bootstrap: impl Bootstrap + 'static) -> Result<Runtime> {
        let mut world =
            Exchange::world(Arc::new(bootstrap), self.setup_timeout, self.interrupt.clone());
        *world.steps_to_failure.lock() = self.simulated_device.failing_step;
        let rank = world.index();
        let backend = self.backend.unwrap_or_else(Backend::detect);
        let hosts = hosts::labels(&world.vote("start", self.validate().map(|()| Host::own()))?);
        let settings = (backend, self.heap_bytes, self.multicast, self.domain_size, self.timeout);
        world.agree("(back end, heap bytes, multicast, domain size, timeout)", settings)?;
        domains::check_placement(&hosts, self.domain_size)?;

        let local_rank = hosts[..rank].iter().filter(|host| **host == hosts[rank]).count();
        let device =
            world.confirm("open its device", self.open_device(backend, rank, local_rank))?;
        let own = (device.info(), self.outer_rank.unwrap_or(rank));
        let (devices, outer_ranks): (Vec<_>, _) =
            world.vote("describe its device", Ok(own))?.into_iter().unzip();
        let cache = self.cache.clone().map_or_else(Cache::from_environment, Cache::at);
        // The first kernel also shows that the compiler and the cache work, before NVSHMEM starts.
        let hold = Program::hold();
        let prepared = (device.compile(&cache, &hold))
            .and_then(|compiled| device.load(&compiled, &hold, "hold"))
            .and_then(|hold| Ok((hold, device.queue()?)));
        let (hold_kernel, service) = world.confirm("compile a kernel", prepared)?;

        let place = |(host, gpu): (&String, &DeviceInfo)| {
            format!("host {host}, GPU {}: {}", gpu.ordinal, gpu.name)
        };
        let settings = Settings {
            timeout: self.timeout,
            setup_timeout: self.setup_timeout,
            handler: self.handler.clone(),
            hosts: hosts.clone(),
            places: hosts.iter().zip(&devices).map(place).collect(),
            outer_ranks,
        };
        let watchdog = Watchdog::start(&world, Arc::clone(&device), settings)?;
        world.watched_by(watchdog.shared.clone());

        let arena = Arena::new(self.heap_bytes);
        let request = HeapRequest {
            bytes: arena.capacity(),
            hosts: &hosts,
            devices: &devices,
            multicast: self.multicast,
            queue_pairs: self.queue_pairs,
        };
        let heap = world
            .inside_library("set up the symmetric heap", || device.open_heap(&world, &request))?;
        let topology = self.find_topology(&world, &*heap, hosts, devices).inspect_err(|error| {
            if !matches!(error, Error::RanksMissing { .. } | Error::Verdict(_) | Error::Interrupted)
            {
                let _ = heap.close();
            }
        })?;

        world.vote_timeout = self.step_timeout.unwrap_or(self.setup_timeout);
        let context = Arc::new(Context {
            backend,
            lifetimes: Lifetimes::new(Arc::clone(&device), self.interrupt.clone()),
            device,
            heap,
            arena: arena.into(),
            topology,
            cache,
            timeout: self.timeout,
            interrupt: self.interrupt,
            multicast_mode: self.multicast,
            service,
            hold_kernel,
            planted_edit: self.simulated_device.edit,
            planter: self.proneness.map(Planter::new),
            functions: Default::default(),
            next_channel: 1.into(),
            self_tests: Default::default(),
            watchdog,
        });
        Ok(Runtime { world: Group::new(Arc::clone(&context), world)?, context })
    }

    fn validate(&self) -> Result<()> {
        if !(1..=MAX_HEAP_BYTES).contains(&self.heap_bytes) {
            let reason = format!("{} is not between 1 and {MAX_HEAP_BYTES}", self.heap_bytes);
            return Err(Error::invalid("heap_bytes", reason));
        }
        check_timeout(self.timeout)?;
        self.step_timeout.map(check_timeout).transpose()?;
        check_timeout(self.setup_timeout.max(self.timeout)).map(drop)
    }

    fn open_device(
        &self,
        backend: Backend,
        rank: usize,
        local_rank: usize,
    ) -> Result<Arc<dyn Device>> {
        Ok(match backend {
            Backend::Cuda => Arc::new(Gpu::open(self.device, local_rank)?),
            Backend::Sim => Arc::new(sim::Simulator::open(self.simulated_device, rank)?),
        })
    }

    fn find_topology(
        &self,
        world: &Exchange,
        heap: &dyn Heap,
        hosts: Vec<String>,
        devices: Vec<DeviceInfo>,
    ) -> Result<Topology> {
        let first_mapped = (0..world.index()).find(|&rank| heap.base_of(rank).is_some());
        let Setup { network, nic, has_gdrcopy, .. } = heap.setup().clone();
        let own = (first_mapped.unwrap_or(world.index()), heap.has_multicast(), nic, has_gdrcopy);
        let places = world.vote("find its domain", Ok(own))?;
        if self.multicast == MulticastMode::Hardware
            && let Some(rank) = places.iter().position(|&(_, multicast, ..)| !multicast)
        {
            return Err(Error::Unsupported(format!(
                "hardware multicast was asked for, but rank {rank} has none: it takes two or more \
                 GPUs of sm_90 or later on an NVSwitch"
            )));
        }
        let leaders: Vec<usize> = places.iter().map(|&(leader, ..)| leader).collect();
        let domains = domains::assign(&leaders, self.domain_size)?;
        let ranks = hosts.into_iter().zip(devices).zip(domains).zip(places);
        let ranks = ranks.map(|(((host, device), domain), (_, multicast, nic, gdrcopy))| {
            RankInfo { host, device, domain, multicast, nic, gdrcopy }
        });
        Ok(Topology::new(ranks.collect(), network))
    }
}

/// One rank of a job: its device and its symmetric heap.
///
/// Dropping it waits for nobody, and so frees nothing that peers map. Call
/// [`destroy`](Self::destroy) on all ranks, or let the process end.
///
/// ```
/// # use symheap::*;
/// let runtime = Runtime::builder()
///     .backend(Backend::Sim)
///     .heap_bytes(16 << 20)
///     .timeout(std::time::Duration::from_secs(10))
///     .init(ThreadBootstrap::alone())?;
/// assert_eq!(runtime.world().size(), 1);
/// runtime.destroy()?;
/// # Ok::<(), Error>(())
/// ```
pub struct Runtime {
    pub(crate) context: Arc<Context>,
    world: Group,
}

impl Runtime {
    /// The default options.
    pub fn builder() -> RuntimeBuilder {
        RuntimeBuilder {
            backend: None,
            device: None,
            heap_bytes: 256 << 20,
            timeout: Duration::from_secs(30),
            setup_timeout: Duration::from_secs(120),
            step_timeout: None,
            multicast: MulticastMode::Auto,
            domain_size: None,
            queue_pairs: None,
            cache: None,
            handler: None,
            outer_rank: None,
            interrupt: Interrupt::default(),
            simulated_device: sim::SimulatedDevice::default(),
            proneness: None,
        }
    }

    /// Where kernels run.
    pub fn backend(&self) -> Backend {
        self.context.backend
    }

    /// All ranks of the job.
    pub fn world(&self) -> Group {
        self.world.clone()
    }

    /// Where the ranks are.
    pub fn topology(&self) -> &Topology {
        &self.context.topology
    }

    /// Names and versions of the libraries in use.
    pub fn versions(&self) -> Vec<(String, String)> {
        let own = vec![("symheap".into(), env!("CARGO_PKG_VERSION").into())];
        [own, self.context.device.versions(), self.context.heap.versions()].concat()
    }

    /// What start-up found that does not stop the job, but that its user should hear of: multicast
    /// that cannot be set up, say, or too few cores. The same on all ranks.
    pub fn warnings(&self) -> &[String] {
        &self.context.heap.setup().warnings
    }

    /// The names and values of the environment variables that this rank set for NVSHMEM.
    pub fn nvshmem_variables(&self) -> &[(String, String)] {
        &self.context.heap.setup().variables
    }

    /// Why [`RuntimeBuilder::queue_pairs`] has had no effect; nothing if it had, or was not set.
    pub fn why_queue_pairs_ignored(&self) -> Option<&str> {
        self.context.heap.setup().why_queue_pairs_ignored.as_deref()
    }

    /// A new stream.
    pub fn stream(&self) -> Result<Stream> {
        Stream::new(&self.context, self.context.queue()?, false)
    }

    /// Wraps the caller's own `CUstream`.
    ///
    /// # Safety
    /// The stream must belong to this rank's device and outlive the runtime, or its last call if the
    /// communicators have [brief streams](crate::CommunicatorBuilder::brief_streams). Whatever is captured
    /// from it other than by [`Stream::capture`] must not be replayed after its buffers or its
    /// communicator are dropped or freed.
    pub unsafe fn stream_from_raw(&self, stream: *mut std::ffi::c_void) -> Result<Stream> {
        let gpu = (&*self.context.device as &dyn Any).downcast_ref::<Gpu>();
        let gpu =
            gpu.ok_or_else(|| Error::invalid("stream", "the simulator has no CUDA streams"))?;
        Stream::new(&self.context, gpu.borrow_queue(stream.expose_provenance()), true)
    }

    /// A new event.
    pub fn event(&self) -> Result<Event> {
        self.context.device.event().map(Event)
    }

    /// Ordinary device memory for `len` elements, uninitialised. Local to this rank. If buffers
    /// were dropped before, it waits for the device and frees them.
    pub fn alloc<T: Pod>(&self, len: usize) -> Result<DeviceBuffer<T>> {
        DeviceBuffer::new(&self.context, len)
    }

    /// Waits for this rank's device, then frees the heap and all that is in it. Collective over the
    /// job. Handles that are left give [`Error::Closed`].
    pub fn destroy(self) -> Result<()> {
        self.destroy_then("close", || ())
    }

    /// The same, and if that succeeds, runs `last_step` while the watchdog still answers. It is for
    /// a collective step of another library, such as `MPI_Finalize`: see [`Group::watched`].
    pub fn destroy_then(self, step: &str, last_step: impl FnOnce()) -> Result<()> {
        let (context, world) = (&self.context, self.world.exchange());
        if context.lifetimes.process.has_forked() {
            return Ok(());
        }
        context.lifetimes.refuse_work();
        self.announce_closing();
        let idle = context.lifetimes.close();
        context.watchdog.shared.begin_leaving();
        let closed = world.confirm("shut down", idle).and_then(|()| {
            context.lifetimes.release_all_exports();
            let step = "free the symmetric heap";
            world.confirm(step, world.inside_library(step, || context.heap.close()))
        });
        // A rank that wakes after a verdict must not go on: Open MPI's launcher can hang or crash
        // if one enters `MPI_Finalize` while the job is being aborted.
        let closed = closed.and_then(|()| context.watchdog.catch_up());
        let closed = closed.map(|()| world.inside_library(step, last_step));
        context.watchdog.stop();
        closed
    }

    /// [`Communicator::announce_closing`](crate::Communicator::announce_closing) for all of this
    /// rank's communicators. [`destroy`](Self::destroy) does this itself.
    pub fn announce_closing(&self) {
        self.context.watchdog.shared.announce_closing();
    }

    /// Leaves the job without waiting for anyone, even while other handles live on: queued
    /// collectives give up, the watchdog ends, and the heap stays mapped. Ranks that wait for this
    /// one hear within two seconds that it has died.
    pub fn abandon(self) {
        if !self.context.lifetimes.process.has_forked() {
            self.context.watchdog.begin_abandoning();
            self.context.lifetimes.refuse_work();
            self.context.watchdog.stop();
        }
    }
}
