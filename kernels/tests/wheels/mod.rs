//! NVIDIA's wheels, as scripts/test unpacks them, and a check that kernels link with them.

use std::path::{Path, PathBuf};

use symheap_kernels::{Cache, NvshmemFiles, NvshmemLinker, Program, Toolkits};

use crate::parallel::check_each;

/// CUDA 13.0 and NVSHMEM 3.4.
pub const CU13: &str = "wheels";

pub fn site(name: &str) -> PathBuf {
    let site = Path::new(env!("CARGO_MANIFEST_DIR")).join("../.deps").join(name);
    assert!(site.is_dir(), "this test cannot run without {site:?}; scripts/test installs it");
    site
}

pub fn toolkits(sites: &[&str]) -> Toolkits {
    Toolkits::in_wheels(sites.iter().copied().map(site))
}

pub fn nvshmem(site: &str, version: (i32, i32)) -> NvshmemFiles {
    succeeds(toolkits(&[site]).nvshmem_files(version))
}

/// Unlike `unwrap`, this shows a compiler's messages line by line.
#[track_caller]
pub fn succeeds<T>(outcome: Result<T, symheap_kernels::Error>) -> T {
    outcome.unwrap_or_else(|error| panic!("{error}"))
}

#[track_caller]
pub fn assert_refused<T>(outcome: Result<T, symheap_kernels::Error>, parts: &[&str]) {
    let Err(error) = outcome else { panic!("it was not refused with {parts:?}") };
    let message = error.to_string();
    for part in parts {
        assert!(message.contains(part), "{part} is not in: {message}");
    }
}

pub fn assert_links(linker: &NvshmemLinker, programs: impl IntoIterator<Item = Program>) {
    check_each(programs, |program| {
        let image = succeeds(Cache::from_environment().get(linker, &program)).image;
        // nvshmemx_cumodule_init looks this one up.
        for symbol in [&program.name, "nvshmemi_device_state_d"] {
            assert!(
                image.windows(symbol.len()).any(|bytes| bytes == symbol.as_bytes()),
                "{symbol}"
            );
        }
    });
}
