//! Telling hosts apart, even when they have the same name.

use std::{collections::HashMap, fs};

use serde::{Deserialize, Serialize};

/// Where a process runs. Processes with equal values reach each other over loopback.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct Host {
    pub name: String,
    /// The running kernel and the network namespace. Many images call every host `localhost`.
    identity: (String, String),
}

impl Host {
    pub fn own() -> Self {
        let kernel = fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
        let namespace = fs::read_link("/proc/self/ns/net").unwrap_or_default();
        Self {
            name: gethostname::gethostname().to_string_lossy().into_owned(),
            identity: (kernel, namespace.to_string_lossy().into_owned()),
        }
    }
}

/// What to call each rank's host: its name, with `#2`, `#3` and so on for further hosts of that name.
pub(crate) fn labels(hosts: &[Host]) -> Vec<String> {
    let mut namesakes: HashMap<&str, usize> = HashMap::new();
    let mut known: HashMap<&Host, String> = HashMap::new();
    let mut labels = Vec::new();
    for host in hosts {
        let label = known.entry(host).or_insert_with(|| {
            match namesakes.entry(&host.name).and_modify(|count| *count += 1).or_insert(1) {
                1 => host.name.clone(),
                count => format!("{}#{count}", host.name),
            }
        });
        labels.push(label.clone());
    }
    labels
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn hosts_of_one_name_get_labels_of_their_own() {
        let host = |(name, kernel): (&str, &str)| Host {
            name: name.into(),
            identity: (kernel.into(), String::new()),
        };
        let hosts = [("node", "x"), ("node", "y"), ("other", "z"), ("node", "x")].map(host);
        assert_eq!(labels(&hosts), ["node", "node#2", "other", "node"]);
    }
}
