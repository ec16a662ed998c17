//! What is found out, decided and refused before NVSHMEM starts. Left to itself, NVSHMEM hangs or
//! ends the process on most of these.
//!
//! Each rank surveys its own surroundings. All that follows from the surveys is pure, so it can be
//! tested for clusters that we do not have.

pub(super) mod environment;
pub(super) mod nics;
mod placement;
mod probe;
mod settings;
#[cfg(test)]
mod tests;

use std::{fs, path::Path};

use environment::Choices;
use nics::Adapter;
use serde::{Deserialize, Serialize};
pub(super) use settings::Start;

use super::Gpu;
use crate::{
    backend::HeapRequest,
    bootstrap::Exchange,
    types::{DeviceInfo, MulticastMode, Result},
};

/// One rank's surroundings.
#[derive(Clone, Debug, Serialize, Deserialize)]
struct Survey {
    /// NVSHMEM knows a host only by this.
    host_name: String,
    gpus_installed: usize,
    gpus_visible: usize,
    /// A bit for each core on which the rank may run.
    cores: Vec<u64>,
    /// The host's kind of NIC, or why it has none that can be used.
    adapter: Result<Adapter, String>,
    has_gdrcopy: bool,
    rack: Option<Rack>,
    /// Why a GPU that advertises multicast could not set it up.
    multicast_failure: Option<String>,
    choices: Choices,
}

/// The hosts that NVLink joins, as in an NVL72.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
struct Rack {
    /// Its cluster and its clique there.
    id: ([u8; 16], u32),
    /// Whether memory can be shared with them, which takes NVIDIA's IMEX service.
    has_imex: bool,
}

/// All ranks' surveys, with what was asked for.
struct Cluster<'a> {
    request: &'a HeapRequest<'a>,
    surveys: &'a [Survey],
}

/// How this rank must start NVSHMEM. Collective.
pub(super) fn run(gpu: &Gpu, world: &Exchange, request: &HeapRequest) -> Result<Start> {
    let own = world.index();
    let surveys = world.vote("survey its host", survey(gpu, request, own))?;
    Cluster { request, surveys: &surveys }.start(own)
}

fn survey(gpu: &Gpu, request: &HeapRequest, rank: usize) -> Result<Survey> {
    let choices = Choices::of_user();
    let neighbours: Vec<&DeviceInfo> =
        request.neighbours(rank).map(|r| &request.devices[r]).collect();
    let wants_multicast = request.multicast != MulticastMode::Emulate && !request.shares_gpu();
    let multicast = match choices.disables_nvls {
        None if wants_multicast => probe::multicast(gpu, &neighbours),
        _ => Ok(()),
    };
    Ok(Survey {
        host_name: gethostname::gethostname().to_string_lossy().into_owned(),
        gpus_installed: fs::read_dir("/proc/driver/nvidia/gpus").map_or(0, Iterator::count),
        gpus_visible: probe::visible_gpus()?.len(),
        cores: allowed_cores(),
        adapter: nics::adapter(Path::new("/")),
        has_gdrcopy: has_gdrcopy(),
        rack: probe::rack(gpu),
        multicast_failure: multicast.err().map(|cause| cause.to_string()),
        choices,
    })
}

/// Whether the kernel module is there through which a proxy thread reaches GPU memory.
pub(super) fn has_gdrcopy() -> bool {
    Path::new("/dev/gdrdrv").exists()
}

fn allowed_cores() -> Vec<u64> {
    let mut cores = vec![0; size_of::<libc::cpu_set_t>() / size_of::<u64>()];
    // SAFETY: the vector has the size and the alignment of the set.
    unsafe { libc::sched_getaffinity(0, size_of_val(&*cores), cores.as_mut_ptr().cast()) };
    cores
}
