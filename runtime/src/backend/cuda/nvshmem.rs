//! The symmetric heap on NVSHMEM.
//!
//! NVSHMEM exits the process on most misuse, so each step is checked and voted on before the next.

use std::{collections::BTreeSet, ffi::c_void, sync::OnceLock};

use nvshmem_sys::{self as sys, Nvshmem};
use parking_lot::{Mutex, MutexGuard};

use super::{
    Context, Gpu,
    preflight::{self, environment},
    teams::Teams,
    toolkits, transport,
};
#[cfg(feature = "testing")]
use crate::types::Dtype;
use crate::{
    backend::{Heap, HeapRequest, Setup},
    bootstrap::Exchange,
    types::{Error, Network, Result},
};

/// The library is one to a process, is never unloaded, and takes one caller at a time.
fn library() -> Result<MutexGuard<'static, Nvshmem>> {
    static LIBRARY: OnceLock<Result<Mutex<Nvshmem>>> = OnceLock::new();
    let loaded = LIBRARY.get_or_init(|| {
        // A copy that another library has loaded must be shared: two would fight over the GPU.
        // SAFETY: the file is NVSHMEM, whose ABI nvshmem-sys tests.
        let nvshmem = unsafe {
            let flags = libc::RTLD_NOW | libc::RTLD_NOLOAD;
            match libloading::os::unix::Library::open(Some("libnvshmem_host.so.3"), flags) {
                Ok(loaded) => Nvshmem::from_library(loaded),
                Err(_) => Nvshmem::new(toolkits()?.nvshmem_library()?),
            }
        };
        nvshmem.map(Mutex::new).map_err(Error::system("load NVSHMEM 3.4 or later"))
    });
    loaded.as_ref().map(Mutex::lock).map_err(Error::clone)
}

fn check(function: &str, status: i32) -> Result<()> {
    match status {
        0 => Ok(()),
        _ => {
            Err(Error::System(format!("{function} returned {status}; NVSHMEM_DEBUG=INFO says why")))
        }
    }
}

pub(crate) struct NvshmemHeap {
    context: Context,
    /// These two are by rank.
    bases: Vec<Option<u64>>,
    pes: Vec<usize>,
    local: u64,
    version: String,
    teams: Mutex<Teams>,
    setup: Setup,
}

impl NvshmemHeap {
    pub(super) fn open(gpu: &Gpu, world: &Exchange, request: &HeapRequest) -> Result<Self> {
        let context = gpu.context;
        let nvshmem =
            world.confirm("load NVSHMEM", context.call("use the GPU", || Ok(())).and(library()))?;
        let version = version(&nvshmem).map(|number| number.to_string()).join(".");
        world.agree("NVSHMEM's version", version.clone())?;
        let is_running = is_ready(&nvshmem);
        world.agree("whether NVSHMEM is already running", is_running)?;
        let (mut variables, mut warnings) = Default::default();
        if !is_running {
            let start = preflight::run(gpu, world, request)?;
            (variables, warnings) = (environment::apply(&start.variables), start.warnings);
            initialise(&nvshmem, world, start.pes[world.index()], &warnings)?;
        }
        let pes = world.vote("join NVSHMEM", own_pe(&nvshmem, world))?;
        if BTreeSet::from_iter(&pes).len() < pes.len() {
            return Err(Error::System("these ranks belong to different running NVSHMEMs".into()));
        }
        if is_running {
            // NVSHMEM counts its users, so the one that started it cannot take the heap away.
            let mut attributes = sys::nvshmemx_init_attr_t::initializer();
            // SAFETY: the pointer is to a live local. A running NVSHMEM does not bootstrap again.
            let status = unsafe { nvshmem.nvshmemx_hostlib_init_attr(0, &mut attributes) };
            world.confirm("join NVSHMEM", check("nvshmemx_hostlib_init_attr", status))?;
        }

        // SAFETY: NVSHMEM is ready, and all ranks ask for the same size.
        let local = unsafe { nvshmem.nvshmem_malloc(request.bytes) };
        let reserved = match local.is_null() {
            true => Err(Error::System(format!("nvshmem_malloc found no {} bytes", request.bytes))),
            false => Ok(()),
        };
        world.confirm("reserve the symmetric heap", reserved)?;
        // SAFETY: `local` is in the heap, and the PEs exist.
        let base_of = |&pe: &usize| unsafe { nvshmem.nvshmem_ptr(local, pe as i32) } as u64;
        let bases: Vec<_> =
            pes.iter().map(base_of).map(|base| (base != 0).then_some(base)).collect();
        let (network, nic) = match bases.contains(&None) {
            true => transport::find(request, world.index()),
            false => (Network::Stores, None),
        };
        let ignored = |asked| environment::why_queue_pairs_ignored(asked, request.spans_hosts());
        let setup = Setup {
            network,
            nic,
            has_gdrcopy: preflight::has_gdrcopy(),
            variables: variables.into_iter().map(|(name, value)| (name.into(), value)).collect(),
            warnings,
            why_queue_pairs_ignored: request.queue_pairs.and_then(ignored),
        };
        let teams = Teams::new(multicast_teams(&nvshmem, local)).into();
        Ok(Self { context, bases, pes, local: local as u64, version, teams, setup })
    }

    fn enter(&self) -> Result<MutexGuard<'static, Nvshmem>> {
        self.context.call("use the GPU", || Ok(())).and(library())
    }
}

/// Those of NVSHMEM's own teams that have a multicast address for `heap`, with their PEs.
fn multicast_teams(nvshmem: &Nvshmem, heap: *mut c_void) -> Vec<(sys::nvshmem_team_t, Vec<usize>)> {
    let world = sys::NVSHMEM_TEAM_WORLD;
    let newer = (version(nvshmem) >= [3, 7, 0]).then_some(sys::NVSHMEM_TEAM_MC_SHARED);
    let teams = [world, sys::NVSHMEM_TEAM_SHARED, sys::NVSHMEMX_TEAM_NODE].into_iter().chain(newer);
    // SAFETY: NVSHMEM is ready and has these teams, and the address is in its heap.
    unsafe {
        let pes_of = |team| {
            let in_world = |pe| nvshmem.nvshmem_team_translate_pe(team, pe, world) as usize;
            (0..nvshmem.nvshmem_team_n_pes(team)).map(in_world).collect()
        };
        let with_address = teams.filter(|&team| !nvshmem.nvshmemx_mc_ptr(team, heap).is_null());
        with_address.map(|team| (team, pes_of(team))).collect()
    }
}

/// Collective over the `members`.
fn make_team(nvshmem: &Nvshmem, members: &Exchange) -> Result<sys::nvshmem_team_t> {
    let mut config = sys::nvshmem_team_config_t::initializer();
    let status = match members.index() {
        // SAFETY: the pointer is to a live local.
        0 => unsafe { nvshmem.nvshmemx_team_get_uniqueid(&mut config.uniqueid) },
        _ => 0,
    };
    let id = check("nvshmemx_team_get_uniqueid", status).map(|()| config.uniqueid);
    config.uniqueid = members.vote("name a multicast team", id)?[0];
    let (mut team, mask) = (sys::NVSHMEM_TEAM_INVALID, sys::NVSHMEM_TEAM_CONFIG_MASK_UNIQUEID);
    let (size, index) = (members.members().len() as i32, members.index() as i32);
    // SAFETY: the pointers are to live locals, and every member makes this call.
    let status =
        unsafe { nvshmem.nvshmemx_team_init(&mut team, &mut config, mask.into(), size, index) };
    members.confirm("create a multicast team", check("nvshmemx_team_init", status)).map(|()| team)
}

#[cfg(feature = "testing")]
impl NvshmemHeap {
    /// Whether NVSHMEM would exit the process on a reduction: ranks share a GPU without proper MPS.
    pub fn is_limited(&self) -> bool {
        // SAFETY: allowed at any time.
        let status = library().map(|nvshmem| unsafe { nvshmem.nvshmemx_init_status() });
        status == Ok(sys::NVSHMEM_STATUS_LIMITED_MPG as i32)
    }

    /// # Safety
    /// `stream` must be live.
    pub unsafe fn barrier(&self, stream: *mut c_void) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.enter()?.nvshmemx_barrier_all_on_stream(stream.cast()) };
        Ok(())
    }

    /// # Safety
    /// Both operands must be `count` elements of the heap, and `stream` must be live.
    pub unsafe fn reduce(
        &self,
        [from, to]: [u64; 2],
        count: usize,
        dtype: Dtype,
        stream: *mut c_void,
    ) -> Result<()> {
        let (nvshmem, all, stream) = (self.enter()?, sys::NVSHMEM_TEAM_WORLD, stream.cast());
        // SAFETY: the caller's promise.
        let status = unsafe {
            match dtype {
                Dtype::Bf16 => nvshmem
                    .nvshmemx_bfloat16_sum_reduce_on_stream(all, to as _, from as _, count, stream),
                Dtype::Fp16 => nvshmem
                    .nvshmemx_half_sum_reduce_on_stream(all, to as _, from as _, count, stream),
                _ => nvshmem
                    .nvshmemx_float_sum_reduce_on_stream(all, to as _, from as _, count, stream),
            }
        };
        check("nvshmemx_sum_reduce_on_stream", status)
    }
}

impl Heap for NvshmemHeap {
    fn base_of(&self, rank: usize) -> Option<u64> {
        self.bases[rank]
    }

    fn pe_of(&self, rank: usize) -> usize {
        self.pes[rank]
    }

    fn setup(&self) -> &Setup {
        &self.setup
    }

    fn has_multicast(&self) -> bool {
        self.teams.lock().has_multicast()
    }

    fn map_multicast(&self, members: &Exchange) -> Result<u64> {
        let nvshmem = members.confirm("use NVSHMEM", self.enter())?;
        let pes = members.members().iter().map(|&rank| self.pes[rank]).collect();
        let team = self.teams.lock().of(pes, || make_team(&nvshmem, members))?;
        // SAFETY: the team exists, and the address is in the heap.
        let address = match unsafe { nvshmem.nvshmemx_mc_ptr(team, self.local as _) } as u64 {
            0 => Err(Error::System("NVSHMEM gave the team no multicast address".into())),
            address => Ok(address),
        };
        members.confirm("map the heap for multicast", address)
    }

    fn versions(&self) -> Vec<(String, String)> {
        vec![("nvshmem".into(), self.version.clone())]
    }

    fn close(&self) -> Result<()> {
        let nvshmem = self.enter()?;
        // SAFETY: all ranks are here with idle devices, and the runtime closes its heap only once.
        unsafe {
            self.teams.lock().take_made().for_each(|team| nvshmem.nvshmem_team_destroy(team));
            nvshmem.nvshmem_free(self.local as _);
            nvshmem.nvshmemx_hostlib_finalize();
        }
        Ok(())
    }
}

fn version(nvshmem: &Nvshmem) -> [i32; 3] {
    let (mut major, mut minor, mut patch) = (0, 0, 0);
    // SAFETY: the pointers are to live locals.
    unsafe { nvshmem.nvshmemx_vendor_get_version_info(&mut major, &mut minor, &mut patch) };
    [major, minor, patch]
}

/// The major and minor version of the loaded library.
pub(super) fn release() -> Result<(i32, i32)> {
    library().map(|nvshmem| version(&nvshmem)).map(|[major, minor, _]| (major, minor))
}

/// Gives a module NVSHMEM's device state.
///
/// # Safety
/// NVSHMEM must be ready, and the module linked with it. Call [`unregister`] before unloading.
pub(super) unsafe fn register(module: usize) -> Result<()> {
    // SAFETY: the caller's promise.
    check("nvshmemx_cumodule_init", unsafe { library()?.nvshmemx_cumodule_init(module as _) })
}

/// # Safety
/// The module must be registered, and idle.
pub(super) unsafe fn unregister(module: usize) -> Result<()> {
    // SAFETY: the caller's promise.
    check("nvshmemx_cumodule_finalize", unsafe {
        library()?.nvshmemx_cumodule_finalize(module as _)
    })
}

fn is_ready(nvshmem: &Nvshmem) -> bool {
    // SAFETY: allowed at any time.
    unsafe { nvshmem.nvshmemx_init_status() >= sys::NVSHMEM_STATUS_IS_INITIALIZED as i32 }
}

/// Rank 0, which makes the id, is always PE 0. A failure repeats the `warnings`, which may explain it.
fn initialise(nvshmem: &Nvshmem, world: &Exchange, pe: usize, warnings: &[String]) -> Result<()> {
    let mut id = sys::nvshmemx_uniqueid_t::initializer();
    let status = match world.index() {
        // SAFETY: the pointer is to a live local.
        0 => unsafe { nvshmem.nvshmemx_get_uniqueid(&mut id) },
        _ => 0,
    };
    let own = check("nvshmemx_get_uniqueid", status).map(|()| id.internal.to_vec());
    id.internal.copy_from_slice(&world.vote("create NVSHMEM's job id", own)?[0]);

    let mut attributes = sys::nvshmemx_init_attr_t::initializer();
    let (pe, pes) = (pe as i32, world.members().len() as i32);
    // SAFETY: `attributes` points to `id`, and both outlive the initialisation.
    let started = unsafe {
        let status = nvshmem.nvshmemx_set_attr_uniqueid_args(pe, pes, &id, &mut attributes);
        check("nvshmemx_set_attr_uniqueid_args", status).and_then(|()| {
            let flags = sys::NVSHMEMX_INIT_WITH_UNIQUEID as u32;
            let status = nvshmem.nvshmemx_hostlib_init_attr(flags, &mut attributes);
            check("nvshmemx_hostlib_init_attr", status)
        })
    };
    // 3.4 reports success even when it could not set up the GPU or a transport.
    let ready = started.and_then(|()| match is_ready(nvshmem) {
        true => Ok(()),
        false => {
            Err(Error::System("its GPU or transport failed; NVSHMEM_DEBUG=INFO says why".into()))
        }
    });
    let explained = |error| {
        let notes = warnings.iter().map(|warning| format!(". Note that {warning}"));
        Error::System(format!("{error}{}", String::from_iter(notes)))
    };
    world.confirm("initialise NVSHMEM", ready.map_err(explained))
}

/// A running NVSHMEM, or one whose bootstrap outlived an earlier job, may span other ranks.
fn own_pe(nvshmem: &Nvshmem, world: &Exchange) -> Result<usize> {
    // SAFETY: NVSHMEM is ready.
    let (pe, pes) = unsafe { (nvshmem.nvshmem_my_pe() as usize, nvshmem.nvshmem_n_pes() as usize) };
    match world.members().len() {
        ranks if ranks == pes => Ok(pe),
        ranks => Err(Error::System(format!("it has {pes} PEs, but this job has {ranks} ranks"))),
    }
}
