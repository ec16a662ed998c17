//! Where kernels run, and the grids that they run in.

use std::{fmt, str::FromStr};

use serde::{Deserialize, Serialize};

use super::Result;

/// Where kernels run.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Backend {
    /// An NVIDIA GPU, with NVSHMEM.
    Cuda,
    /// The CPU, running the same kernel source lane by lane. Its timings mean nothing.
    Sim,
}

impl fmt::Display for Backend {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Cuda => "cuda",
            Self::Sim => "sim",
        })
    }
}

impl FromStr for Backend {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        ([Self::Cuda, Self::Sim].into_iter())
            .find(|backend| text.trim().eq_ignore_ascii_case(&backend.to_string()))
            .ok_or_else(|| format!("unknown back end '{text}'; they are cuda and sim"))
    }
}

/// One rank's device.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct DeviceInfo {
    /// The product name.
    pub name: String,
    /// The same for ranks that share a GPU, and otherwise different.
    pub uuid: String,
    /// Its address on the host's bus, as `0000:18:00.0`. The simulator has none.
    pub pci: Option<String>,
    /// The device's number on its host.
    pub ordinal: usize,
    /// The compute capability, as 90 for 9.0. The simulator claims 90.
    pub sm: u32,
    /// The SMs that this rank can see.
    pub multiprocessors: u32,
    /// The largest block that collectives launch.
    pub block_threads: u32,
    /// The part of the GPU, in percent, to which MPS confines this rank.
    pub mps_percent: Option<u32>,
}

#[cfg(test)]
impl DeviceInfo {
    pub(crate) fn sample(uuid: &str) -> Self {
        Self {
            name: "H100".into(),
            uuid: uuid.into(),
            pci: None,
            ordinal: 0,
            sm: 90,
            multiprocessors: 132,
            block_threads: 512,
            mps_percent: None,
        }
    }
}

/// A one-dimensional grid.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct LaunchShape {
    /// Blocks in the grid.
    pub blocks: u32,
    /// Threads in a block.
    pub threads: u32,
    /// Shared memory for each block.
    pub shared_bytes: u32,
    /// Whether the kernel may start while the one before it runs.
    pub pdl: bool,
}

impl LaunchShape {
    /// A grid without shared memory.
    pub fn new(blocks: u32, threads: u32) -> Self {
        Self { blocks, threads, shared_bytes: 0, pdl: false }
    }

    /// Gives each block `shared_bytes`, which the kernel reaches by `shared_memory<T>()`.
    #[must_use]
    pub fn shared_bytes(self, shared_bytes: u32) -> Self {
        Self { shared_bytes, ..self }
    }
}
