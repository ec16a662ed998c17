//! Where the ranks are, and who can reach whose memory.

use std::{fmt, str::FromStr};

use serde::{Deserialize, Serialize};
use symheap_kernels::abi::MAX_BLOCKS;

use super::{Backend, DeviceInfo};

/// One rank of the job.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct RankInfo {
    /// Its host's name.
    pub host: String,
    /// Its device.
    pub device: DeviceInfo,
    /// The ranks of one domain map each other's memory. Domains are numbered from 0.
    pub domain: usize,
    /// Whether it can use hardware multicast.
    pub multicast: bool,
    /// The NIC through which it reaches other hosts; none if it uses none, or that is unknown.
    pub nic: Option<String>,
    /// Whether its host has GDRCopy's kernel module.
    #[serde(default)]
    pub gdrcopy: bool,
}

/// The ranks of the job. It is the same on all of them.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Topology {
    ranks: Vec<RankInfo>,
    network: Network,
}

impl Topology {
    pub(crate) fn new(ranks: Vec<RankInfo>, network: Network) -> Self {
        Self { ranks, network }
    }

    /// The ranks, in order.
    pub fn ranks(&self) -> &[RankInfo] {
        &self.ranks
    }

    /// The number of domains.
    pub fn domains(&self) -> usize {
        self.ranks.iter().map(|rank| rank.domain + 1).max().unwrap_or(0)
    }

    /// How the domains reach each other.
    pub fn network(&self) -> &Network {
        if self.domains() > 1 { &self.network } else { &Network::Unused }
    }

    /// Whether `ranks` are on more than one host.
    pub(crate) fn spans_hosts(&self, ranks: &[usize]) -> bool {
        ranks.iter().any(|&rank| self.ranks[rank].host != self.ranks[ranks[0]].host)
    }

    /// Whether the ranks of a `domain` can open each other's handles of CUDA IPC. A domain can be a
    /// rack, but such a handle means something only on its own host.
    pub(crate) fn has_ipc(&self, domain: &[usize]) -> bool {
        !self.spans_hosts(domain)
    }

    /// Whether any GPU runs more than one rank. Timings then say nothing about NVLink.
    pub fn shares_gpu(&self) -> bool {
        any_shared(self.ranks.iter().map(|rank| &rank.device))
    }

    /// The SMs that `rank` can count on. Kernels wait for each other, so all of a GPU's ranks must
    /// fit on it together.
    pub(crate) fn usable_multiprocessors(&self, rank: usize) -> u32 {
        self.multiprocessors_of(rank, self.halves_grids())
    }

    /// Those of them that it has even while other ranks' blocks stay where they are.
    pub(crate) fn sure_multiprocessors(&self, rank: usize) -> u32 {
        self.multiprocessors_of(rank, self.has_mps_shares())
    }

    fn multiprocessors_of(&self, rank: usize, is_halved: bool) -> u32 {
        let device = &self.ranks[rank].device;
        let sharers = self.ranks.iter().filter(|other| other.device.uuid == device.uuid).count();
        // Under MPS a rank sees only its part, but the parts may add up to more than the GPU.
        let percent = device.mps_percent.unwrap_or(100).clamp(1, 100);
        let share = device.multiprocessors * 100 / (sharers as u32 * percent).max(100);
        let parts = if is_halved { 2 } else { 1 };
        share.min(device.multiprocessors / parts).clamp(1, MAX_BLOCKS)
    }

    /// MPS reserves nothing, and other ranks' blocks can fill some of a rank's share: docs/hangs.md.
    fn has_mps_shares(&self) -> bool {
        let is_limited = |rank: &RankInfo| rank.device.mps_percent.is_some_and(|own| own < 100);
        self.ranks.iter().any(is_limited) && self.shares_gpu()
    }

    /// A rail needs its whole grid resident, so there all take only half of such a share.
    pub(crate) fn halves_grids(&self) -> bool {
        self.domains() > 1 && self.has_mps_shares()
    }

    /// The multicast that a group of `members` gets.
    pub(crate) fn multicast(
        &self,
        members: &[usize],
        backend: Backend,
        mode: MulticastMode,
    ) -> Multicast {
        let hardware = members.len() > 1 && members.iter().all(|&rank| self.ranks[rank].multicast);
        // Between separate GPUs, emulation would pass for the real thing while being slower.
        let stand_in = backend == Backend::Sim || self.shares_gpu() || members.len() == 1;
        match mode {
            MulticastMode::Emulate => Multicast::Emulated,
            _ if hardware => Multicast::Hardware,
            _ if stand_in => Multicast::Emulated,
            _ => Multicast::Unavailable,
        }
    }
}

pub(crate) fn any_shared<'a>(devices: impl Iterator<Item = &'a DeviceInfo>) -> bool {
    let mut seen = std::collections::HashSet::new();
    !devices.into_iter().all(|device| seen.insert(&device.uuid))
}

/// What carries data between domains.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Network {
    /// There is one domain.
    Unused,
    /// The simulator's.
    Simulated,
    /// The ranks map each other's memory, so NVSHMEM turns each put into stores.
    Stores,
    /// NVSHMEM's proxy thread, and a test rig that plays the NIC on the ranks' own GPU.
    SoftwareNic,
    /// A real one, by NVSHMEM's name for its transport: `ibrc`, `ibgda` or `libfabric`, say.
    Transport(String),
}

impl fmt::Display for Network {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Unused => "unused",
            Self::Simulated => "simulated",
            Self::Stores => "stores",
            Self::SoftwareNic => "software_nic",
            Self::Transport(name) => name,
        })
    }
}

/// Which multicast to use.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum MulticastMode {
    /// Hardware if present; otherwise emulation if ranks are simulated or share a GPU.
    #[default]
    Auto,
    /// Set-up fails without the hardware.
    Hardware,
    /// Loops over peer pointers stand in for the switch.
    Emulate,
}

impl FromStr for MulticastMode {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.trim().to_ascii_lowercase().as_str() {
            "auto" => Ok(Self::Auto),
            "hardware" => Ok(Self::Hardware),
            "emulate" => Ok(Self::Emulate),
            _ => Err(format!("unknown mode '{text}'; the modes are auto, hardware and emulate")),
        }
    }
}

/// The multicast that a group has.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Multicast {
    /// `multimem` instructions, through NVSwitch.
    Hardware,
    /// The same protocols over peer pointers.
    Emulated,
    /// The multimem methods are unsupported.
    Unavailable,
}

impl fmt::Display for Multicast {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Hardware => "hardware",
            Self::Emulated => "emulated",
            Self::Unavailable => "unavailable",
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn gpus(
        uuids: &[u32],
        visible: u32,
        mps_percent: Option<u32>,
        multicast: &[usize],
    ) -> Topology {
        let rank = |(rank, uuid): (usize, &u32)| RankInfo {
            host: "host".into(),
            device: DeviceInfo {
                multiprocessors: visible,
                mps_percent,
                ..DeviceInfo::sample(&uuid.to_string())
            },
            nic: None,
            gdrcopy: false,
            domain: 0,
            multicast: multicast.contains(&rank),
        };
        Topology::new(uuids.iter().enumerate().map(rank).collect(), Network::Stores)
    }

    #[test]
    fn grids_of_ranks_that_share_a_gpu_fit_on_it_together() {
        assert_eq!(gpus(&[0, 1], 132, None, &[]).usable_multiprocessors(0), 132);
        assert_eq!(gpus(&[0; 8], 14, Some(12), &[]).usable_multiprocessors(0), 14);
        assert_eq!(gpus(&[0; 8], 132, None, &[]).usable_multiprocessors(0), 16);
        assert_eq!(gpus(&[0; 4], 66, Some(50), &[]).usable_multiprocessors(0), 33);
    }

    #[test]
    fn only_half_of_a_share_under_mps_is_sure() {
        assert_eq!(gpus(&[0; 7], 18, Some(14), &[]).sure_multiprocessors(0), 9);
        assert_eq!(gpus(&[0; 8], 132, None, &[]).sure_multiprocessors(0), 16);
        assert_eq!(gpus(&[0, 1], 66, Some(50), &[]).sure_multiprocessors(0), 66);
    }

    #[test]
    fn across_domains_a_rank_under_mps_takes_half_of_its_part() {
        let usable = |mut topology: Topology| {
            topology.ranks[1].domain = 1;
            topology.usable_multiprocessors(0)
        };
        assert_eq!(usable(gpus(&[0; 8], 14, Some(12), &[])), 7);
        assert_eq!(usable(gpus(&[0; 8], 26, Some(20), &[])), 13);
        assert_eq!(usable(gpus(&[0; 8], 132, None, &[])), 16);
        assert_eq!(usable(gpus(&[0, 1], 66, Some(50), &[])), 66);
    }

    #[test]
    fn ipc_does_not_reach_the_other_hosts_of_a_rack() {
        let mut rack = gpus(&[0, 1, 2], 132, None, &[]);
        rack.ranks[2].host = "other".into();
        assert!(rack.has_ipc(&[0, 1]) && !rack.has_ipc(&[0, 1, 2]));
    }

    #[test]
    fn separate_gpus_never_emulate_unasked() {
        let of = |topology: Topology, mode| topology.multicast(&[0, 1], Backend::Cuda, mode);
        let (auto, emulate) = (MulticastMode::Auto, MulticastMode::Emulate);
        assert_eq!(of(gpus(&[0, 1], 132, None, &[0, 1]), auto), Multicast::Hardware);
        assert_eq!(of(gpus(&[0, 1], 132, None, &[0]), auto), Multicast::Unavailable);
        assert_eq!(of(gpus(&[0, 1], 132, None, &[0, 1]), emulate), Multicast::Emulated);
        assert_eq!(of(gpus(&[0, 0], 132, None, &[]), auto), Multicast::Emulated);
    }
}
