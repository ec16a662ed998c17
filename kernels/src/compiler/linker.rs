//! Compiles kernels that cross domains, and links them with NVSHMEM's device library by nvJitLink.

use std::{
    ffi::{CString, c_char, c_int, c_void},
    os::unix::ffi::OsStrExt,
    path::PathBuf,
    ptr,
    sync::OnceLock,
};

use libloading::Library;

use super::nvrtc::{Getter, architecture_option};
use crate::{Compiler, Error, Nvrtc, Program, locate};

type Handle = *mut c_void;

const INPUT_CUBIN: c_int = 1;
const INPUT_LIBRARY: c_int = 6;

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
        Ok(Self {
            include: locate::NVSHMEM_HEADER.folder()?,
            archive: locate::NVSHMEM_ARCHIVE.find()?,
            version,
        })
    }
}

/// NVRTC and nvJitLink, set up for one architecture and one NVSHMEM. Needs no GPU.
#[derive(Debug)]
pub struct NvshmemLinker {
    nvrtc: Nvrtc,
    jit_link: Library,
    architecture: CString,
    archive: CString,
    /// arch/nvshmem.cu, which takes longer to compile than any kernel.
    glue: OnceLock<Vec<u8>>,
}

impl NvshmemLinker {
    /// Loads the tools.
    pub fn new(sm: u32, nvshmem: &NvshmemFiles) -> Result<Self, Error> {
        let cuda = locate::CUDA_HEADER.folder()?;
        let includes =
            [&nvshmem.include, &cuda, &cuda.join("cccl")].map(|at| format!("-I{}", at.display()));
        let (major, minor) = nvshmem.version;
        let build = nvshmem.archive.metadata().map_or(0, |file| file.len());
        let nvrtc = Nvrtc::new(sm)?.with_options(includes.into_iter().chain([
            "-rdc=true".into(),
            // A callee may not need more registers than the kernels have.
            "-maxrregcount=80".into(),
            format!("-DSYMHEAP_NVSHMEM_MAJOR={major}"),
            format!("-DSYMHEAP_NVSHMEM_MINOR={minor}"),
            format!("-DSYMHEAP_NVSHMEM_BUILD={build}"),
        ]));
        // SAFETY: the file is nvJitLink.
        let jit_link =
            unsafe { Library::new(locate::NVJITLINK_LIBRARY.find()?) }.map_err(unusable)?;
        let c_string = |bytes: &[u8]| CString::new(bytes).map_err(unusable);
        Ok(Self {
            nvrtc,
            jit_link,
            architecture: c_string(architecture_option(sm).as_bytes())?,
            archive: c_string(nvshmem.archive.as_os_str().as_bytes())?,
            glue: OnceLock::new(),
        })
    }

    fn glue(&self) -> Result<&[u8], Error> {
        if let Some(glue) = self.glue.get() {
            return Ok(glue);
        }
        let glue = self.nvrtc.compile(&Program::nvshmem_glue())?;
        Ok(self.glue.get_or_init(|| glue))
    }

    /// The cubin, or the linker's messages.
    fn link(&self, objects: [&[u8]; 2]) -> Result<Result<Vec<u8>, Vec<u8>>, libloading::Error> {
        type Create = unsafe extern "C" fn(*mut Handle, u32, *const *const c_char) -> c_int;
        type AddData =
            unsafe extern "C" fn(Handle, c_int, *const u8, usize, *const c_char) -> c_int;
        type AddFile = unsafe extern "C" fn(Handle, c_int, *const c_char) -> c_int;
        let library = &self.jit_link;
        // SAFETY: the types are those of nvJitLink.h, every input outlives the calls, and the handle
        // is used only between its creation and its destruction.
        unsafe {
            let getter = |size: &[u8], read: &[u8]| {
                Ok(Getter { size: *library.get(size)?, read: *library.get(read)? })
            };
            let cubin = getter(b"nvJitLinkGetLinkedCubinSize", b"nvJitLinkGetLinkedCubin")?;
            let log = getter(b"nvJitLinkGetErrorLogSize", b"nvJitLinkGetErrorLog")?;
            let add_data = library.get::<AddData>(b"nvJitLinkAddData")?;
            let add_file = library.get::<AddFile>(b"nvJitLinkAddFile")?;
            let complete =
                library.get::<unsafe extern "C" fn(Handle) -> c_int>(b"nvJitLinkComplete")?;
            let destroy =
                library.get::<unsafe extern "C" fn(*mut Handle) -> c_int>(b"nvJitLinkDestroy")?;

            let mut handle = ptr::null_mut();
            let status = library.get::<Create>(b"nvJitLinkCreate")?(
                &mut handle,
                1,
                &self.architecture.as_ptr(),
            );
            if status != 0 {
                return Ok(Err(format!("nvJitLinkCreate returned {status}").into()));
            }
            let add = |object: &&[u8]| {
                add_data(handle, INPUT_CUBIN, object.as_ptr(), object.len(), c"object".as_ptr())
                    == 0
            };
            let linked = objects.iter().all(add)
                && add_file(handle, INPUT_LIBRARY, self.archive.as_ptr()) == 0
                && complete(handle) == 0;
            let result = if linked { Ok(cubin.get(handle)) } else { Err(log.get(handle)) };
            destroy(&mut handle);
            Ok(result)
        }
    }
}

fn unusable(cause: impl ToString) -> Error {
    Error::Tool { tool: "nvJitLink".into(), cause: cause.to_string() }
}

impl Compiler for NvshmemLinker {
    fn version(&self) -> &str {
        self.nvrtc.version()
    }

    fn options(&self) -> &[String] {
        self.nvrtc.options()
    }

    fn extension(&self) -> &'static str {
        self.nvrtc.extension()
    }

    fn compile(&self, program: &Program) -> Result<Vec<u8>, Error> {
        let linked = self.link([&self.nvrtc.compile(program)?, self.glue()?]).map_err(unusable)?;
        linked.map_err(|log| Error::Compile {
            name: program.name.clone(),
            log: String::from_utf8_lossy(&log).trim_matches('\0').into(),
        })
    }
}
