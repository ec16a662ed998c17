//! Which transport a running NVSHMEM has, whoever started it.

use std::{fs, path::Path};

use super::preflight::{environment, nics};
use crate::{backend::HeapRequest, types::Network};

/// These take over from the proxy's transport, which stays loaded for the host's calls.
const DRIVEN_BY_GPU: [&str; 2] = ["ibgda", "gpunetio"];

/// The transport, and the NIC of `rank`.
pub(super) fn find(request: &HeapRequest, rank: usize) -> (Network, Option<String>) {
    let name = loaded_transport(&fs::read_to_string("/proc/self/maps").unwrap_or_default());
    // SAFETY: the name is a C string, and the symbol is not used.
    let has_rig =
        unsafe { !libc::dlsym(libc::RTLD_DEFAULT, c"symheap_software_nic".as_ptr()).is_null() };
    if has_rig {
        return (Network::SoftwareNic, Some("software".into()));
    }
    let neighbours: Vec<usize> = request.neighbours(rank).collect();
    let gpus: Option<Vec<&str>> =
        neighbours.iter().map(|&r| request.devices[r].pci.as_deref()).collect();
    let takes_turns = environment::switch("NVSHMEM_ENABLE_NIC_PE_MAPPING") == Some(true);
    let nic = gpus.and_then(|gpus| {
        let place = neighbours.partition_point(|&other| other < rank);
        nics::of_rank(Path::new("/"), &gpus, place, environment::users, takes_turns)
    });
    (Network::Transport(name.unwrap_or_else(|| "unknown".into())), nic)
}

/// NVSHMEM unloads the plug-in of a transport that failed to start, so the process's `maps` tell.
fn loaded_transport(maps: &str) -> Option<String> {
    let names =
        maps.lines().filter_map(|line| line.split_once("/nvshmem_transport_")?.1.split('.').next());
    names.max_by_key(|name| DRIVEN_BY_GPU.contains(name)).map(String::from)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_transport_that_kernels_use_is_named() {
        let line = |file| format!("7f00-7f10 r-xp 00000000 fd:00 12 /opt/nvshmem/lib/{file}\n");
        let mut maps = line("libnvshmem_host.so.3") + &line("nvshmem_bootstrap_uid.so.3");
        assert_eq!(loaded_transport(&maps), None);
        maps += &line("nvshmem_transport_ibrc.so.3.0.0");
        assert_eq!(loaded_transport(&maps).unwrap(), "ibrc");
        maps.insert_str(0, &line("nvshmem_transport_ibgda.so.3"));
        assert_eq!(loaded_transport(&maps).unwrap(), "ibgda");
    }
}
