//! A part of the machine that is thought to be at fault, in the words that an operator needs.

use std::collections::BTreeSet;

use serde::Serialize;
use serde_json::{Map, Value};
use symheap::{DeviceInfo, RankInfo};

use super::text::{count, ranks_text};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Part {
    Gpu,
    /// The path between two ranks.
    Link,
    Nic,
    /// All of a domain.
    Host,
    /// The NICs that have one place in all domains.
    Rail,
    /// All paths between domains.
    Network,
    /// All GPUs, or all links, of several domains.
    Cluster,
}

/// Worst first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Problem {
    Corrupt,
    /// A signal never came through.
    Unresponsive,
    /// The driver has counted errors, though no result was wrong.
    Errors,
    Slow,
}

#[derive(Clone, Debug, Serialize)]
pub struct Suspect {
    pub kind: Part,
    pub problem: Problem,
    pub ranks: Vec<usize>,
    /// None for a part that lies between domains, which draining a host would not take away.
    pub host: Option<String>,
    /// These two are given for a GPU or a NIC.
    pub device: Option<DeviceInfo>,
    pub nic: Option<String>,
    /// With every address that is known.
    pub name: String,
    /// Its `summary` is a sentence.
    pub evidence: Map<String, Value>,
    pub next_step: &'static str,
}

/// What is held against a part, before it has been given a name.
#[derive(Clone, Debug, PartialEq)]
pub struct Charge {
    pub kind: Part,
    pub problem: Problem,
    pub ranks: Vec<usize>,
    pub summary: String,
    pub facts: Map<String, Value>,
}

impl Charge {
    pub fn against_gpu(rank: usize, problem: Problem, summary: String) -> Self {
        Self { kind: Part::Gpu, problem, ranks: vec![rank], summary, facts: Map::new() }
    }
}

impl Suspect {
    /// `job` has all ranks.
    pub fn new(charge: Charge, job: &[RankInfo]) -> Self {
        let Charge { kind, problem, ranks, summary, facts } = charge;
        let first = &job[ranks[0]];
        let is_in_one_domain = ranks.iter().all(|&rank| job[rank].domain == first.domain);
        let is_of_one_rank = matches!(kind, Part::Gpu | Part::Nic);
        Self {
            kind,
            problem,
            host: is_in_one_domain.then(|| first.host.clone()),
            device: is_of_one_rank.then(|| first.device.clone()),
            nic: first.nic.clone().filter(|_| is_of_one_rank),
            name: name(kind, &ranks, job),
            evidence: [("summary".into(), summary.into())].into_iter().chain(facts).collect(),
            next_step: next_step(kind, problem, is_in_one_domain),
            ranks,
        }
    }
}

fn name(kind: Part, ranks: &[usize], job: &[RankInfo]) -> String {
    let place = |rank: usize| {
        let RankInfo { host, device: DeviceInfo { pci, ordinal, uuid, .. }, nic, .. } = &job[rank];
        let gpu = pci.as_ref().map(|pci| format!(", GPU {ordinal}, PCI {pci}, UUID {uuid}"));
        let nic = nic.as_ref().map(|nic| format!(", NIC {nic}"));
        format!("rank {rank} (host {host}{}{})", gpu.unwrap_or_default(), nic.unwrap_or_default())
    };
    let hosts = BTreeSet::from_iter(ranks.iter().map(|&rank| job[rank].host.as_str()));
    let all = ranks_text(ranks);
    match kind {
        Part::Gpu => format!("the GPU of {}", place(ranks[0])),
        Part::Nic => format!("the NIC of {}", place(ranks[0])),
        Part::Link => format!("the link between {} and {}", place(ranks[0]), place(ranks[1])),
        Part::Host => format!("host {} ({all})", Vec::from_iter(hosts).join(", ")),
        Part::Rail => format!("the rail of rank {} ({})", ranks[0], count(ranks.len(), "NIC")),
        Part::Network => "the network between the domains".into(),
        Part::Cluster => "the whole cluster".into(),
    }
}

fn next_step(kind: Part, problem: Problem, is_in_one_domain: bool) -> &'static str {
    match (kind, problem) {
        (Part::Gpu, Problem::Slow) => {
            "Look at its clocks, cooling and other processes with `nvidia-smi -q`, and at its links \
             with `nvidia-smi nvlink -s`. If nothing shows, drain the host and reseat the GPU."
        }
        (Part::Gpu, _) => {
            "Drain the host, and distrust recent jobs on it. Run `dcgmi diag -r 3`, and look for Xid \
             messages in `dmesg`."
        }
        (Part::Link, Problem::Unresponsive) if !is_in_one_domain => {
            "Test this pair of NICs with `ib_write_bw --use_cuda`, and then each with a third."
        }
        (Part::Link, _) if is_in_one_domain => {
            "Drain the host. Compare both GPUs in `nvidia-smi nvlink -s` and `nvidia-smi nvlink -e`, \
             and read the fabric manager's log."
        }
        (Part::Link, _) => {
            "Both NICs do well with other partners, so look at the counters of the switches between."
        }
        (Part::Nic, _) => {
            "Drain the host. Check the NIC's rate and error counters, then its cable and switch port."
        }
        (Part::Host, _) => {
            "Drain the host. Look at what its ranks share: PCIe switches and ACS, busy CPU cores, the \
             NVSwitches and the leaf switch."
        }
        (Part::Rail, _) => "Look at the rail's switch, and at its uplinks.",
        (Part::Network | Part::Cluster, _) => {
            "Look at what all hosts share: switches, drivers and settings. If the hardware is slower \
             than the cost model by design, run `stress tune`, or raise --model-slack."
        }
    }
}
