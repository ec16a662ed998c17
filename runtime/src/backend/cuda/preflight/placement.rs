//! Where the ranks were put: what NVSHMEM cannot work with, and what merely wastes the machine.

use std::collections::{BTreeMap, BTreeSet};

use super::{Cluster, environment::DISABLE_MNNVL};
use crate::{
    plan::domains,
    types::{Error, Result},
};

/// A rank's own thread spins while it waits for its GPU, and NVSHMEM's proxy thread always does.
const CORES_A_RANK: usize = 2;

impl Cluster<'_> {
    /// Each rank's PE. NVSHMEM describes the PEs of a rack, of a host and of a GPU each by a start
    /// and a stride, and finds a rail by dividing a PE's number by the size of a host.
    pub(super) fn number_pes(&self, uses_racks: bool) -> Result<Vec<usize>> {
        let hosts = self.request.hosts;
        if let Some(rank) =
            (0..hosts.len()).find(|&rank| hosts[rank] != self.surveys[rank].host_name)
        {
            return Err(Error::invalid(
                "placement",
                format!(
                    "several hosts are called {}, and NVSHMEM tells hosts apart only by name; give \
                     each its own (docker run --hostname)",
                    self.surveys[rank].host_name
                ),
            ));
        }
        // A host outside any rack is one by itself.
        let rack_of = |rank: usize| {
            self.surveys[rank].rack.filter(|_| uses_racks).map(|rack| rack.id).ok_or(&hosts[rank])
        };
        let racks = domains::first_alike(&Vec::from_iter((0..hosts.len()).map(rack_of)));
        domains::equal_sizes(&racks, |&rank| format!("the NVLink rack of host {}", hosts[rank]))
            .map_err(|error| Error::System(format!("{error}, unless {DISABLE_MNNVL}=1")))?;
        let pes = domains::number_in_order(racks.into_iter().zip(domains::first_alike(hosts)));
        self.check_strides(&pes).map(|()| pes)
    }

    fn check_strides(&self, pes: &[usize]) -> Result<()> {
        let mut sharers: BTreeMap<_, Vec<usize>> = BTreeMap::new();
        for (rank, (host, device)) in
            self.request.hosts.iter().zip(self.request.devices).enumerate()
        {
            sharers.entry((host, &device.uuid)).or_default().push(rank);
        }
        let is_uneven = |ranks: &&Vec<usize>| {
            ranks.windows(3).any(|three| pes[three[0]] + pes[three[2]] != 2 * pes[three[1]])
        };
        sharers.values().find(is_uneven).map_or(Ok(()), |ranks| {
            let why = format!("ranks {ranks:?} share a GPU, and NVSHMEM needs those evenly spaced");
            Err(Error::invalid("placement", why))
        })
    }

    /// Each host's name, ranks, and number of GPUs in use.
    fn hosts(&self) -> impl Iterator<Item = (&str, Vec<usize>, usize)> {
        let firsts = BTreeSet::from_iter(domains::first_alike(self.request.hosts));
        firsts.into_iter().map(|first| {
            let ranks: Vec<usize> = self.request.neighbours(first).collect();
            let gpus =
                BTreeSet::from_iter(ranks.iter().map(|&rank| &self.request.devices[rank].uuid));
            (self.request.hosts[first].as_str(), ranks, gpus.len())
        })
    }

    pub(super) fn idle_gpus(&self) -> Option<String> {
        self.hosts().find_map(|(host, ranks, used)| {
            let survey = &self.surveys[ranks[0]];
            let cause = match survey.gpus_visible {
                seen if seen < survey.gpus_installed => {
                    format!("a rank sees only {seen}; check CUDA_VISIBLE_DEVICES and the container's GPUs")
                }
                _ => "the program gave them the same device".into(),
            };
            (used < ranks.len().min(survey.gpus_installed)).then(|| {
                let (ranks, installed) = (ranks.len(), survey.gpus_installed);
                format!("the {ranks} ranks of host {host} share {used} of its {installed} GPUs: {cause}")
            })
        })
    }

    pub(super) fn hidden_gpus(&self) -> Option<String> {
        self.hosts().find_map(|(host, ranks, used)| {
            let seen = ranks.iter().map(|&rank| self.surveys[rank].gpus_visible).min()?;
            (seen < used).then(|| {
                format!(
                    "a rank of host {host} sees {seen} of the {used} GPUs that the job has there, so it \
                     cannot use NVLink to the others; use srun --gpu-bind=none, and do not set \
                     CUDA_VISIBLE_DEVICES for each rank"
                )
            })
        })
    }

    pub(super) fn few_cores(&self) -> Option<String> {
        let count =
            |cores: &[u64]| cores.iter().map(|word| word.count_ones() as usize).sum::<usize>();
        self.hosts().find_map(|(host, ranks, _)| {
            let sets = || ranks.iter().map(|&rank| self.surveys[rank].cores.clone());
            let join = |a: Vec<u64>, b: Vec<u64>| a.iter().zip(b).map(|(a, b)| a | b).collect();
            let (all, least) = (count(&sets().reduce(join)?), sets().map(|own| count(&own)).min()?);
            let finding = match ranks.len() {
                _ if least < CORES_A_RANK => format!("a rank of host {host} is bound to one core"),
                ranks if all < CORES_A_RANK * ranks => {
                    format!("the {ranks} ranks of host {host} have {all} cores")
                }
                _ => return None,
            };
            Some(format!(
                "{finding}, but each spins on two threads, so calls can take milliseconds; give each \
                 rank two cores (mpirun --bind-to none, srun -c 2)"
            ))
        })
    }
}
