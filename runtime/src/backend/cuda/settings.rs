//! NVSHMEM's settings, which it takes only from the environment.

use std::{env, fs};

use crate::{Error, Result, backend::HeapRequest};

fn on_one_host(request: &HeapRequest) -> bool {
    request.hosts.iter().all(|host| *host == request.hosts[0])
}

/// The user's own values win.
pub(super) fn set_defaults(request: &HeapRequest) {
    let defaults = [
        // NCCL would serve only NVSHMEM's own collectives, and costs memory and seconds.
        (true, "NVSHMEM_DISABLE_NCCL", "1"),
        (on_one_host(request), "NVSHMEM_REMOTE_TRANSPORT", "none"),
        (on_one_host(request), "NVSHMEM_BOOTSTRAP_UID_SOCK_IFNAME", "lo"),
        // Before 3.8 NVSHMEM tries to make a multicast group of one GPU repeated, and fails.
        (request.shared_gpu, "NVSHMEM_DISABLE_NVLS", "1"),
    ];
    for (applies, name, value) in defaults {
        if applies && env::var_os(name).is_none() {
            // SAFETY: `RuntimeBuilder::init` tells callers to keep other threads off the
            // environment meanwhile, or to set these themselves.
            unsafe { env::set_var(name, value) };
        }
    }
}

/// Without a way between hosts, NVSHMEM would exit the process.
pub(super) fn check_transport(request: &HeapRequest) -> Result<()> {
    let has_entries =
        |folder| fs::read_dir(folder).is_ok_and(|mut entries| entries.next().is_some());
    // An IMEX channel means that NVLink itself may join the hosts.
    if on_one_host(request) || has_entries("/dev/nvidia-caps-imex-channels") {
        return Ok(());
    }
    let variable = |name| env::var(name).ok().map(|value| value.to_ascii_lowercase());
    let ibgda =
        variable("NVSHMEM_IB_ENABLE_IBGDA").is_some_and(|on| !matches!(&*on, "0" | "false"));
    let transport = variable("NVSHMEM_REMOTE_TRANSPORT");
    missing_transport(transport.as_deref(), ibgda, has_entries("/sys/class/infiniband"))
        .map_or(Ok(()), |why| Err(Error::System(format!("the job spans hosts, but {why}"))))
}

fn missing_transport(
    transport: Option<&str>,
    ibgda: bool,
    has_verbs: bool,
) -> Option<&'static str> {
    match transport {
        Some("ucx" | "libfabric") => None,
        Some("none") if !ibgda => Some("NVSHMEM_REMOTE_TRANSPORT is none"),
        _ if has_verbs => None,
        _ => Some(
            "this one has no InfiniBand or RoCE device; NVSHMEM_REMOTE_TRANSPORT names another transport",
        ),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_set_ups_that_cannot_work_are_refused() {
        assert!(missing_transport(None, false, false).unwrap().contains("InfiniBand"));
        assert!(missing_transport(Some("none"), false, true).unwrap().contains("none"));
        assert_eq!(missing_transport(None, false, true), None);
        assert_eq!(missing_transport(Some("none"), true, true), None);
        assert_eq!(missing_transport(Some("libfabric"), false, false), None);
    }
}
