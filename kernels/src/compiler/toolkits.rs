//! Chooses, among the installed releases of NVIDIA's libraries, those that work with each other,
//! with the GPU and with the driver.

use std::path::{Path, PathBuf};

use super::{
    Nvrtc, NvshmemFiles, NvshmemLinker, archive::Archive, jit_link::JitLink, linker::LinkTools,
    target::Target, version::CudaVersion,
};
use crate::{
    error::Error,
    locate::{self, NotFound, Places},
};

const OLDEST_NVRTC: CudaVersion = CudaVersion { major: 12, minor: 4 };

/// The copies of CUDA and NVSHMEM to choose from. The first that will do is taken, and an error
/// says what was wrong with each.
#[derive(Clone, Debug)]
pub struct Toolkits {
    places: Places,
    driver: Option<CudaVersion>,
}

impl Toolkits {
    /// All that [`locate`] finds.
    pub fn installed() -> Self {
        Self { places: Places::Everywhere, driver: None }
    }

    /// Only those in `sites`, folders that `pip install --target` has filled.
    pub fn in_wheels(sites: impl IntoIterator<Item = PathBuf>) -> Self {
        Self { places: Places::Wheels(sites.into_iter().collect()), driver: None }
    }

    /// Only those that a driver can run. `version` is as from `cuDriverGetVersion`: 12040 for 12.4.
    #[must_use]
    pub fn for_driver(self, version: i32) -> Self {
        Self { driver: Some(CudaVersion::from_number(version.unsigned_abs())), ..self }
    }

    /// Loads an NVRTC that compiles for `sm`.
    pub fn nvrtc(&self, sm: u32) -> Result<Nvrtc, Error> {
        let load = |file: &Path| self.load_nvrtc(file, sm, Target::Exact(sm));
        Ok(locate::NVRTC_LIBRARY.choose(&self.places, load)?)
    }

    /// The path of NVSHMEM's host library.
    pub fn nvshmem_library(&self) -> Result<PathBuf, Error> {
        // Only the device library beside it shows which CUDA it was built for.
        Ok(locate::NVSHMEM_LIBRARY.choose(&self.places, |file| {
            let beside = file.parent().map(PathBuf::from);
            if let Ok(archive) = locate::NVSHMEM_ARCHIVE.choose_in(beside, read_archive) {
                self.check_driver(archive.cuda_major())?;
            }
            Ok(file.into())
        })?)
    }

    /// NVSHMEM's files for device code, for a host library of `version`.
    pub fn nvshmem_files(&self, version: (i32, i32)) -> Result<NvshmemFiles, Error> {
        let include = locate::NVSHMEM_HEADER.choose(&self.places, |file| Ok(folder_of(file)))?;
        let archive = locate::NVSHMEM_ARCHIVE.choose(&self.places, |file| {
            self.check_driver(read_archive(file)?.cuda_major()).map(|()| file.into())
        })?;
        Ok(NvshmemFiles { include, archive, version })
    }

    /// Loads the tools that link kernels for `sm` with `nvshmem`.
    pub fn linker(&self, sm: u32, nvshmem: &NvshmemFiles) -> Result<NvshmemLinker, Error> {
        let unusable = |cause| Error::Tool {
            tool: format!("NVSHMEM's device library {}", nvshmem.archive.display()),
            cause,
        };
        let archive = read_archive(&nvshmem.archive).map_err(unusable)?;
        let needed = archive.cuda_major();
        self.check_driver(needed).map_err(unusable)?;
        let target = link_target(sm, &archive).map_err(unusable)?;

        let mut incomplete = None;
        let tools = locate::NVRTC_LIBRARY.choose(&self.places, |file| {
            let nvrtc = self.load_nvrtc(file, sm, target)?;
            let release = nvrtc.release();
            if release.major < needed {
                return Err(format!(
                    "it is of CUDA {release}, and NVSHMEM is built for CUDA {needed}"
                ));
            }
            self.complete(nvrtc).map_err(|missing| incomplete.get_or_insert(missing).to_string())
        });
        // If an NVRTC would do, the remedy is to install what it lacks, not another NVRTC.
        let tools = tools.map_err(|no_nvrtc| incomplete.unwrap_or(no_nvrtc))?;
        NvshmemLinker::with_tools(tools, target, nvshmem)
    }

    /// A driver runs the machine code of every release up to the last of its own major version.
    fn check_driver(&self, major: u32) -> Result<(), String> {
        match self.driver {
            Some(driver) if driver.major < major => Err(format!(
                "it needs a driver for CUDA {major}, and this one is for CUDA {driver}"
            )),
            _ => Ok(()),
        }
    }

    fn load_nvrtc(&self, file: &Path, sm: u32, target: Target) -> Result<Nvrtc, String> {
        // SAFETY: the file is NVRTC.
        let nvrtc = unsafe { Nvrtc::load(file, target) }.map_err(|cause| cause.to_string())?;
        let release = nvrtc.release();
        self.check_driver(release.major)?;
        if release < OLDEST_NVRTC {
            return Err(format!("it is of CUDA {release}, and {OLDEST_NVRTC} or later is needed"));
        }
        if !nvrtc.knows(sm) {
            return Err(format!("it is of CUDA {release}, which does not know sm_{sm}"));
        }
        Ok(nvrtc)
    }

    /// Adds the linker and the headers that go with `nvrtc`.
    fn complete(&self, nvrtc: Nvrtc) -> Result<LinkTools, NotFound> {
        let release = nvrtc.release();
        let jit_link = self.jit_link(release)?;
        let headers = (self.headers(release, |own| own == release))
            .or_else(|_| self.headers(release, |own| own.major == release.major))?;
        let libcudacxx = self.libcudacxx(release, &headers)?;
        Ok(LinkTools { nvrtc, jit_link, includes: [headers, libcudacxx] })
    }

    /// nvJitLink refuses the output of a later NVRTC, and its own major version decides which
    /// drivers can load the result.
    fn jit_link(&self, nvrtc: CudaVersion) -> Result<JitLink, NotFound> {
        locate::NVJITLINK_LIBRARY.choose(&self.places, |file| {
            // SAFETY: the file is nvJitLink.
            let jit_link = unsafe { JitLink::load(file) }.map_err(|cause| cause.to_string())?;
            match jit_link.release {
                own if own.major == nvrtc.major && own >= nvrtc => Ok(jit_link),
                own => Err(format!(
                    "it is of CUDA {own}, and NVRTC {nvrtc} needs {nvrtc} or a later {}.x",
                    nvrtc.major
                )),
            }
        })
    }

    fn headers(
        &self,
        nvrtc: CudaVersion,
        suits: impl Fn(CudaVersion) -> bool,
    ) -> Result<PathBuf, NotFound> {
        locate::CUDA_HEADER.choose(&self.places, |file| {
            let folder = folder_of(file);
            match CudaVersion::of_headers(&folder) {
                Ok(own) if suits(own) => Ok(folder),
                Ok(own) => Err(format!("it is of CUDA {own}, and NVRTC is of CUDA {nvrtc}")),
                Err(cause) => Err(format!("cannot read its version: {cause}")),
            }
        })
    }

    /// A toolkit has it among its `headers`; CUDA 12's wheels keep it apart.
    fn libcudacxx(&self, nvrtc: CudaVersion, headers: &Path) -> Result<PathBuf, NotFound> {
        let accept = |file: &Path| {
            let folder: PathBuf = file.ancestors().nth(3).unwrap_or(file).into();
            match (folder.ends_with("cccl"), nvrtc.major >= 13) {
                (true, false) => Err(format!("it is of CUDA 13, and NVRTC is of CUDA {nvrtc}")),
                (false, true) => Err(format!("it is of CUDA 12, and NVRTC is of CUDA {nvrtc}")),
                _ => Ok(folder),
            }
        };
        (locate::LIBCUDACXX_HEADER.choose_in([headers.into()], accept))
            .or_else(|_| locate::LIBCUDACXX_HEADER.choose(&self.places, accept))
    }
}

fn folder_of(file: &Path) -> PathBuf {
    file.with_file_name("")
}

fn read_archive(file: &Path) -> Result<Archive, String> {
    Archive::read(file).map_err(|cause| cause.to_string())
}

fn link_target(sm: u32, archive: &Archive) -> Result<Target, String> {
    let Some(available) = archive.architectures() else { return Ok(Target::Exact(sm)) };
    Target::for_linking(sm, &available).ok_or_else(|| {
        let names: Vec<_> = available.iter().map(|own| format!("sm_{own}")).collect();
        format!(
            "it has no machine code that runs on sm_{sm}, only for {}. Kernels that cross domains \
             need some: install a build that has it (of NVIDIA's wheels, nvidia-nvshmem-cu13 has \
             the most), or build NVSHMEM for sm_{sm} and set NVSHMEM_HOME",
            names.join(", ")
        )
    })
}
