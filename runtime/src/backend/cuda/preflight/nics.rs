//! A host's RDMA devices, as the kernel lists them. `root` is `/`, except in tests.

use std::{
    fmt, fs,
    path::{Path, PathBuf},
};

use serde::{Deserialize, Serialize};

/// The kinds of NIC that need different transports.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Adapter {
    Efa,
    Slingshot,
    /// InfiniBand or RoCE. Last, since hosts of the other kinds may manage their switches with one.
    Verbs,
}

impl fmt::Display for Adapter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Efa => "EFA",
            Self::Slingshot => "Slingshot",
            Self::Verbs => "InfiniBand or RoCE",
        })
    }
}

struct Nic {
    name: String,
    adapter: Adapter,
    is_up: bool,
    /// Its place in the PCI tree.
    path: PathBuf,
}

fn entries(folder: PathBuf) -> Vec<PathBuf> {
    let mut paths: Vec<_> =
        fs::read_dir(folder).into_iter().flatten().flatten().map(|e| e.path()).collect();
    paths.sort();
    paths
}

fn list(root: &Path) -> Vec<Nic> {
    let nic = |folder: &Path, adapter, is_up| Nic {
        name: folder.file_name().unwrap_or_default().to_string_lossy().into(),
        adapter,
        is_up,
        path: folder.join("device").canonicalize().unwrap_or_default(),
    };
    let verbs = entries(root.join("sys/class/infiniband")).into_iter().map(|folder| {
        let is_efa = folder.join("device/driver").read_link().is_ok_and(|to| to.ends_with("efa"));
        let is_active = |port: &PathBuf| {
            fs::read_to_string(port.join("state")).is_ok_and(|state| state.contains("ACTIVE"))
        };
        let is_up = entries(folder.join("ports")).iter().any(is_active);
        nic(&folder, if is_efa { Adapter::Efa } else { Adapter::Verbs }, is_up)
    });
    let slingshot = entries(root.join("sys/class/cxi"));
    verbs.chain(slingshot.iter().map(|folder| nic(folder, Adapter::Slingshot, true))).collect()
}

/// The kind that the host's job should use. The error completes "host a ...".
pub(super) fn adapter(root: &Path) -> Result<Adapter, String> {
    let nics = list(root);
    let names = Vec::from_iter(nics.iter().map(|nic| nic.name.as_str())).join(", ");
    match nics.iter().filter(|nic| nic.is_up).map(|nic| nic.adapter).min() {
        None if nics.is_empty() => Err("has no InfiniBand, RoCE, EFA or Slingshot device".into()),
        None => Err(format!("has no active port on {names}")),
        Some(Adapter::Efa | Adapter::Verbs) if !root.join("dev/infiniband").exists() => {
            Err(format!("has {names} but no /dev/infiniband, which a container must be given"))
        }
        Some(adapter) => Ok(adapter),
    }
}

/// The NIC of the rank at `place` in its host, whose ranks have the GPUs at `pci_addresses`. NVSHMEM
/// has no call that tells, so this follows its documented variables, and otherwise takes the nearest.
pub fn of_rank(
    root: &Path,
    pci_addresses: &[&str],
    place: usize,
    variable: impl Fn(&str) -> Option<String>,
    takes_turns: bool,
) -> Option<String> {
    // Entries are `name:port`, or `name:port:ranks` in a mapping.
    let name_in = |entry: &str| entry.split(':').next().unwrap_or(entry).trim().to_owned();
    let (mut nics, adapter) = (list(root), adapter(root).ok()?);
    nics.retain(|nic| nic.is_up && nic.adapter == adapter);
    if let Some(names) = variable("NVSHMEM_HCA_LIST") {
        let (excludes, names) = (names.starts_with('^'), names.trim_start_matches('^'));
        nics.retain(|nic| names.split(',').any(|entry| name_in(entry) == nic.name) != excludes);
    }
    if takes_turns {
        let repeated = |entry: &str| {
            let ranks = entry.split(':').nth(2).and_then(|count| count.trim().parse().ok());
            std::iter::repeat_n(name_in(entry), ranks.unwrap_or(1))
        };
        return match variable("NVSHMEM_HCA_PE_MAPPING") {
            Some(mapping) => mapping.split(',').flat_map(repeated).cycle().nth(place),
            None => nics.iter().cycle().nth(place).map(|nic| nic.name.clone()),
        };
    }
    // Among NICs that are equally near, a rank takes the one with the fewest users.
    let (mut users, mut chosen) = (vec![0; nics.len()], None);
    for address in &pci_addresses[..=place] {
        let gpu = root.join("sys/bus/pci/devices").join(address).canonicalize().ok()?;
        let shared = |nic: &Nic| gpu.iter().zip(&nic.path).take_while(|(a, b)| a == b).count();
        let at =
            (0..nics.len()).min_by_key(|&at| (std::cmp::Reverse(shared(&nics[at])), users[at]))?;
        users[at] += 1;
        chosen = Some(nics[at].name.clone());
    }
    chosen
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    struct Machine(tempfile::TempDir);

    impl Machine {
        fn new() -> Self {
            Self(tempfile::tempdir().unwrap())
        }

        fn folder(&self, path: &str) -> PathBuf {
            let folder = self.0.path().join(path);
            fs::create_dir_all(&folder).unwrap();
            folder
        }

        fn nic(&self, name: &str, switch: &str, driver: &str, state: &str) {
            let device = self.folder(&format!("sys/devices/{switch}/{name}"));
            symlink(format!("../drivers/{driver}"), device.join("driver")).unwrap();
            let class = self.folder(&format!("sys/class/infiniband/{name}"));
            symlink(device, class.join("device")).unwrap();
            fs::create_dir_all(class.join("ports/1")).unwrap();
            fs::write(class.join("ports/1/state"), state).unwrap();
        }

        fn gpu(&self, address: &str, switch: &str) {
            let device = self.folder(&format!("sys/devices/{switch}/{address}"));
            symlink(device, self.folder("sys/bus/pci/devices").join(address)).unwrap();
        }
    }

    #[test]
    fn a_host_says_what_it_has_or_what_it_lacks() {
        let machine = Machine::new();
        let found = || adapter(machine.0.path());
        assert!(found().unwrap_err().starts_with("has no InfiniBand"));
        machine.nic("mlx5_0", "a", "mlx5_core", "1: DOWN\n");
        assert_eq!(found().unwrap_err(), "has no active port on mlx5_0");
        machine.nic("mlx5_1", "a", "mlx5_core", "4: ACTIVE\n");
        assert!(found().unwrap_err().contains("no /dev/infiniband"));
        machine.folder("dev/infiniband");
        assert_eq!(found(), Ok(Adapter::Verbs));
        machine.folder("sys/class/cxi/cxi0");
        assert_eq!(found(), Ok(Adapter::Slingshot));
        machine.nic("rdmap79s0", "a", "efa", "4: ACTIVE\n");
        assert_eq!(found(), Ok(Adapter::Efa));
    }

    #[test]
    fn a_rank_gets_the_nearest_free_nic_unless_the_variables_say_otherwise() {
        let (machine, gpus) = (Machine::new(), ["0000:10:00.0", "0000:11:00.0", "0000:90:00.0"]);
        machine.folder("dev/infiniband");
        gpus.iter().zip(["a", "a", "b"]).for_each(|(gpu, switch)| machine.gpu(gpu, switch));
        for (name, switch) in [("mlx5_0", "b"), ("mlx5_1", "a"), ("mlx5_2", "a")] {
            machine.nic(name, switch, "mlx5_core", "4: ACTIVE\n");
        }
        let numbers = |name: &str, value: &str, takes_turns| {
            let variable = |asked: &str| (asked == name).then(|| value.to_owned());
            let nic = |place| of_rank(machine.0.path(), &gpus, place, variable, takes_turns);
            String::from_iter((0..3).map(|place| nic(place).unwrap().replace("mlx5_", "")))
        };
        assert_eq!(numbers("", "", false), "120");
        assert_eq!(numbers("NVSHMEM_HCA_LIST", "^mlx5_1:1", false), "220");
        assert_eq!(numbers("NVSHMEM_HCA_LIST", "mlx5_0:1,mlx5_2:1", true), "020");
        assert_eq!(numbers("NVSHMEM_HCA_PE_MAPPING", "mlx5_2:1:2,mlx5_0:1:2", true), "220");
    }
}
