//! NVSHMEM's settings, which it takes only from the environment.

use std::{env, fs};

use crate::{Error, Result, backend::HeapRequest};

const QUEUE_PAIRS: &str = "NVSHMEM_IBGDA_NUM_RC_PER_PE";

fn on_one_host(request: &HeapRequest) -> bool {
    request.hosts.iter().all(|host| *host == request.hosts[0])
}

/// The user's own values win.
pub(super) fn set_defaults(request: &HeapRequest) {
    let queue_pairs = request.queue_pairs.unwrap_or(0).to_string();
    let defaults = [
        // NCCL would serve only NVSHMEM's own collectives, and costs memory and seconds.
        (true, "NVSHMEM_DISABLE_NCCL", "1"),
        (on_one_host(request), "NVSHMEM_REMOTE_TRANSPORT", "none"),
        (on_one_host(request), "NVSHMEM_BOOTSTRAP_UID_SOCK_IFNAME", "lo"),
        // Before 3.8 NVSHMEM tries to make a multicast group of one GPU repeated, and fails.
        (request.shared_gpu, "NVSHMEM_DISABLE_NVLS", "1"),
        (request.queue_pairs.is_some(), QUEUE_PAIRS, &queue_pairs),
    ];
    for (applies, name, value) in defaults {
        if applies && env::var_os(name).is_none() {
            // SAFETY: `RuntimeBuilder::init` tells callers to keep other threads off the
            // environment meanwhile, or to set these themselves.
            unsafe { env::set_var(name, value) };
        }
    }
}

fn variable(name: &str) -> Option<String> {
    env::var(name).ok().map(|value| value.to_ascii_lowercase())
}

fn uses_ibgda() -> bool {
    variable("NVSHMEM_IB_ENABLE_IBGDA").is_some_and(|on| !matches!(&*on, "0" | "false"))
}

/// Why a GPU job will not have the number of queue pairs that was asked for.
pub(crate) fn why_queue_pairs_ignored(request: &HeapRequest) -> Option<String> {
    let asked = request.queue_pairs?.to_string();
    match variable(QUEUE_PAIRS) {
        _ if on_one_host(request) => Some("ranks on one host use no network transport".into()),
        _ if !uses_ibgda() => {
            Some("only IBGDA has the setting, and NVSHMEM_IB_ENABLE_IBGDA is not set".into())
        }
        None => Some("another library had already started NVSHMEM".into()),
        Some(set) => (set != asked).then(|| format!("{QUEUE_PAIRS} is {set}")),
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
    let transport = variable("NVSHMEM_REMOTE_TRANSPORT");
    missing_transport(transport.as_deref(), uses_ibgda(), has_entries("/sys/class/infiniband"))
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
