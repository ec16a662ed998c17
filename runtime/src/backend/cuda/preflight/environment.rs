//! NVSHMEM takes its settings only from the environment.

use std::{collections::BTreeMap, env};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

pub const TRANSPORT: &str = "NVSHMEM_REMOTE_TRANSPORT";
pub const PROVIDER: &str = "NVSHMEM_LIBFABRIC_PROVIDER";
pub const IBGDA: &str = "NVSHMEM_IB_ENABLE_IBGDA";
pub const QUEUE_PAIRS: &str = "NVSHMEM_IBGDA_NUM_RC_PER_PE";
pub const DISABLE_NVLS: &str = "NVSHMEM_DISABLE_NVLS";
pub const DISABLE_MNNVL: &str = "NVSHMEM_DISABLE_MNNVL";
pub const DISABLE_NCCL: &str = "NVSHMEM_DISABLE_NCCL";
pub const INTERFACE: &str = "NVSHMEM_BOOTSTRAP_UID_SOCK_IFNAME";

pub type Variables = BTreeMap<&'static str, String>;

/// What the latest start set. The next one must not take that for the user's choice.
static OURS: Mutex<Variables> = Mutex::new(BTreeMap::new());

/// The variables that bear on how NVSHMEM starts, as the user has set them.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Choices {
    pub transport: Option<String>,
    pub provider: Option<String>,
    pub uses_ibgda: bool,
    pub disables_nvls: Option<bool>,
    pub disables_mnnvl: Option<bool>,
    /// The interfaces named for symheap or NCCL, whose syntax NVSHMEM shares.
    pub interfaces: Option<String>,
}

impl Choices {
    pub fn of_user() -> Self {
        let name = |variable| users(variable).map(|value| value.to_ascii_lowercase());
        let interfaces = users("SYMHEAP_SOCKET_IFNAME").or_else(|| users("NCCL_SOCKET_IFNAME"));
        Self {
            transport: name(TRANSPORT),
            provider: name(PROVIDER),
            uses_ibgda: switch(IBGDA).unwrap_or(false),
            disables_nvls: switch(DISABLE_NVLS),
            disables_mnnvl: switch(DISABLE_MNNVL),
            interfaces: interfaces.map(|list| list.replace(' ', "")),
        }
    }
}

/// The value that the user has given a variable.
pub fn users(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty() && OURS.lock().get(name) != Some(value))
}

/// The same for one that NVSHMEM reads as a boolean, by its first character.
pub fn switch(name: &str) -> Option<bool> {
    users(name).map(|value| !value.starts_with(['0', 'n', 'N', 'f', 'F']))
}

/// Sets those of `defaults` that the user has not, in place of an earlier start's, and gives them.
pub fn apply(defaults: &Variables) -> Variables {
    let mut applied = defaults.clone();
    applied.retain(|name, _| users(name).is_none());
    let earlier = std::mem::replace(&mut *OURS.lock(), applied.clone());
    // SAFETY: `RuntimeBuilder::init` tells callers to keep other threads off the environment
    // meanwhile, or to set these themselves.
    unsafe {
        for (name, value) in earlier {
            if env::var(name) == Ok(value) {
                env::remove_var(name);
            }
        }
        applied.iter().for_each(|(name, value)| env::set_var(name, value));
    }
    applied
}

/// Why a job that spans hosts, or does not, will lack the number of queue pairs that was `asked` for.
pub fn why_queue_pairs_ignored(asked: u32, spans_hosts: bool) -> Option<String> {
    match env::var(QUEUE_PAIRS) {
        _ if !spans_hosts => Some("ranks on one host use no network transport".into()),
        _ if switch(IBGDA) != Some(true) => {
            Some(format!("only IBGDA has the setting, and {IBGDA} is not set"))
        }
        Err(_) => Some("another library had already started NVSHMEM".into()),
        Ok(set) => (set != asked.to_string()).then(|| format!("{QUEUE_PAIRS} is {set}")),
    }
}
