//! Compiles kernels that cross domains, and links them with NVSHMEM's device library by nvJitLink.

use std::{
    ffi::CString,
    os::unix::ffi::OsStrExt,
    path::PathBuf,
    sync::{Mutex, PoisonError},
};

use super::{Compiler, Nvrtc, Toolkits, jit_link::JitLink, target::Target};
use crate::{error::Error, program::Program};

/// The files of one NVSHMEM release.
#[derive(Clone, Debug)]
pub struct NvshmemFiles {
    /// The folder of `nvshmem_host.h`.
    pub include: PathBuf,
    /// `libnvshmem_device.a`.
    pub archive: PathBuf,
    /// The major and minor version that they must have.
    pub version: (i32, i32),
}

impl NvshmemFiles {
    /// The installed files, for a host library of `version`.
    pub fn find(version: (i32, i32)) -> Result<Self, Error> {
        Toolkits::installed().nvshmem_files(version)
    }
}

/// The parts of CUDA that a linker needs, of releases that work together.
pub(super) struct LinkTools {
    pub nvrtc: Nvrtc,
    pub jit_link: JitLink,
    /// The folders of CUDA's headers and of libcu++.
    pub includes: [PathBuf; 2],
}

/// NVRTC and nvJitLink, set up for one architecture and one NVSHMEM. Needs no GPU.
#[derive(Debug)]
pub struct NvshmemLinker {
    nvrtc: Nvrtc,
    jit_link: JitLink,
    version: String,
    target: CString,
    archive: CString,
    /// arch/nvshmem.cu, which takes longer to compile than any kernel, and what it compiled to.
    glue: Mutex<Option<(Program, Vec<u8>)>>,
}

impl NvshmemLinker {
    /// Loads the tools.
    pub fn new(sm: u32, nvshmem: &NvshmemFiles) -> Result<Self, Error> {
        Toolkits::installed().linker(sm, nvshmem)
    }

    pub(super) fn with_tools(
        tools: LinkTools,
        target: Target,
        nvshmem: &NvshmemFiles,
    ) -> Result<Self, Error> {
        let LinkTools { nvrtc, jit_link, includes: [cuda, libcudacxx] } = tools;
        let includes =
            [&nvshmem.include, &libcudacxx, &cuda].map(|at| format!("-I{}", at.display()));
        let (major, minor) = nvshmem.version;
        let build = nvshmem.archive.metadata().map_or(0, |file| file.len());
        let nvrtc = nvrtc.with_options(includes.into_iter().chain([
            "-rdc=true".into(),
            // A callee may not need more registers than the kernels with the largest blocks have.
            // Kernels themselves follow their launch bounds instead.
            "-maxrregcount=64".into(),
            format!("-DSYMHEAP_NVSHMEM_MAJOR={major}"),
            format!("-DSYMHEAP_NVSHMEM_MINOR={minor}"),
            format!("-DSYMHEAP_NVSHMEM_BUILD={build}"),
        ]));
        let c_string = |bytes: &[u8]| CString::new(bytes).map_err(unusable);
        Ok(Self {
            version: format!("{}, nvJitLink {}", nvrtc.version(), jit_link.release),
            nvrtc,
            jit_link,
            target: c_string(target.option().as_bytes())?,
            archive: c_string(nvshmem.archive.as_os_str().as_bytes())?,
            glue: Mutex::default(),
        })
    }

    fn glue(&self, program: &Program) -> Result<Vec<u8>, Error> {
        let source = program.nvshmem_glue();
        match &mut *self.glue.lock().unwrap_or_else(PoisonError::into_inner) {
            Some((known, glue)) if *known == source => Ok(glue.clone()),
            latest => {
                let glue = self.nvrtc.compile(&source)?;
                Ok(latest.insert((source, glue)).1.clone())
            }
        }
    }
}

fn unusable(cause: impl ToString) -> Error {
    Error::Tool { tool: "nvJitLink".into(), cause: cause.to_string() }
}

impl Compiler for NvshmemLinker {
    fn version(&self) -> &str {
        &self.version
    }

    fn options(&self) -> &[String] {
        self.nvrtc.options()
    }

    fn extension(&self) -> &'static str {
        self.nvrtc.extension()
    }

    fn linked_programs(&self, program: &Program) -> Vec<Program> {
        vec![program.nvshmem_glue()]
    }

    fn compile(&self, program: &Program) -> Result<Vec<u8>, Error> {
        let objects = [&self.nvrtc.compile(program)?[..], &self.glue(program)?];
        let linked = self.jit_link.link(&self.target, objects, &self.archive).map_err(unusable)?;
        linked.map_err(|log| Error::Compile {
            name: program.name.clone(),
            log: String::from_utf8_lossy(&log).trim_matches('\0').into(),
        })
    }
}
