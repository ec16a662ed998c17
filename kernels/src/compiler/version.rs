//! Releases of CUDA.

use std::{fmt, fs, io, path::Path};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct CudaVersion {
    pub major: u32,
    pub minor: u32,
}

impl CudaVersion {
    /// From the form that the driver and the headers use: 12040 is 12.4.
    pub fn from_number(number: u32) -> Self {
        Self { major: number / 1000, minor: number % 1000 / 10 }
    }

    /// The release that the headers in `folder` belong to.
    pub fn of_headers(folder: &Path) -> io::Result<Self> {
        let text = fs::read_to_string(folder.join("cuda_runtime_api.h"))?;
        let number = |line: &str| line.strip_prefix("#define CUDART_VERSION")?.trim().parse().ok();
        let found = text.lines().find_map(number).map(Self::from_number);
        found.ok_or_else(|| io::Error::other("CUDART_VERSION is not defined"))
    }
}

impl fmt::Display for CudaVersion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.major, self.minor)
    }
}
