//! NVRTC: makes a cubin for one GPU architecture.
//!
//! cudarc also binds NVRTC, but loads it by name only, and a wheel's copy is on no search path.

use std::{
    ffi::{CString, c_char, c_int, c_void},
    path::Path,
    ptr,
};

use libloading::Library;

use super::{Compiler, Toolkits, target::Target, version::CudaVersion};
use crate::{error::Error, program::Program};

type Handle = *mut c_void;
type Strings = *const *const c_char;
type Create = unsafe extern "C" fn(
    *mut Handle,
    *const c_char,
    *const c_char,
    c_int,
    Strings,
    Strings,
) -> c_int;
type Compile = unsafe extern "C" fn(Handle, c_int, Strings) -> c_int;
type Destroy = unsafe extern "C" fn(*mut Handle) -> c_int;
type Version = unsafe extern "C" fn(*mut c_int, *mut c_int) -> c_int;
type Query = unsafe extern "C" fn(*mut c_int) -> c_int;

/// A pair of functions that gives one of a program's outputs.
#[derive(Debug)]
pub(super) struct Getter {
    pub size: unsafe extern "C" fn(Handle, *mut usize) -> c_int,
    pub read: unsafe extern "C" fn(Handle, *mut u8) -> c_int,
}

/// NVRTC, set up for one architecture.
#[derive(Debug)]
pub struct Nvrtc {
    create: Create,
    compile: Compile,
    destroy: Destroy,
    log: Getter,
    cubin: Getter,
    release: CudaVersion,
    architectures: Vec<c_int>,
    version: String,
    options: Vec<String>,
    _libraries: (Library, Option<Library>),
}

impl Nvrtc {
    /// Loads NVRTC to compile for `sm`: 90 for compute capability 9.0. Needs no GPU.
    pub fn new(sm: u32) -> Result<Self, Error> {
        Toolkits::installed().nvrtc(sm)
    }

    pub(super) fn release(&self) -> CudaVersion {
        self.release
    }

    pub(super) fn knows(&self, sm: u32) -> bool {
        self.architectures.contains(&(sm as c_int))
    }

    pub(super) fn with_options(mut self, more: impl IntoIterator<Item = String>) -> Self {
        self.options.extend(more);
        self
    }

    /// # Safety
    /// `path` must be NVRTC.
    pub(super) unsafe fn load(path: &Path, target: Target) -> Result<Self, libloading::Error> {
        // SAFETY: the types are those of nvrtc.h, and `Self` keeps the library loaded.
        unsafe {
            let library = Library::new(path)?;
            let (mut major, mut minor) = (0, 0);
            library.get::<Version>(b"nvrtcVersion")?(&mut major, &mut minor);
            let release = CudaVersion { major: major as u32, minor: minor as u32 };
            let mut count = 0;
            library.get::<Query>(b"nvrtcGetNumSupportedArchs")?(&mut count);
            let mut architectures = vec![0; count as usize];
            library.get::<Query>(b"nvrtcGetSupportedArchs")?(architectures.as_mut_ptr());
            // NVRTC opens this one by name. Loading it first makes that work from a wheel.
            let builtins = path.with_file_name(format!("libnvrtc-builtins.so.{release}"));
            let builtins = Library::new(&builtins).ok();
            // NVRTC does not tell its patch level; the size of the file stands in for it.
            let build = path.metadata().map_or(0, |file| file.len());
            let options = ["-std=c++17", "--fmad=false", "-default-device"];
            Ok(Self {
                create: *library.get(b"nvrtcCreateProgram")?,
                compile: *library.get(b"nvrtcCompileProgram")?,
                destroy: *library.get(b"nvrtcDestroyProgram")?,
                log: Getter {
                    size: *library.get(b"nvrtcGetProgramLogSize")?,
                    read: *library.get(b"nvrtcGetProgramLog")?,
                },
                cubin: Getter {
                    size: *library.get(b"nvrtcGetCUBINSize")?,
                    read: *library.get(b"nvrtcGetCUBIN")?,
                },
                release,
                architectures,
                version: format!("NVRTC {release}"),
                options: (options.into_iter().map(String::from))
                    .chain([target.option(), format!("-DSYMHEAP_NVRTC_BUILD={build}")])
                    .collect(),
                _libraries: (library, builtins),
            })
        }
    }
}

impl Getter {
    /// # Safety
    /// `program` must be live.
    pub unsafe fn get(&self, program: Handle) -> Vec<u8> {
        let mut size = 0;
        // SAFETY: the buffer has the size that NVRTC asked for.
        unsafe {
            (self.size)(program, &mut size);
            let mut bytes = vec![0; size];
            if size > 0 {
                (self.read)(program, bytes.as_mut_ptr());
            }
            bytes
        }
    }
}

/// An array of C strings, with their storage.
struct CStrings {
    pointers: Vec<*const c_char>,
    _storage: Vec<CString>,
}

impl CStrings {
    fn new<'a>(texts: impl IntoIterator<Item = &'a String>) -> Option<Self> {
        let storage: Option<Vec<_>> =
            texts.into_iter().map(|text| CString::new(text.as_str()).ok()).collect();
        let storage = storage?;
        Some(Self { pointers: storage.iter().map(|s| s.as_ptr()).collect(), _storage: storage })
    }
}

impl Compiler for Nvrtc {
    fn version(&self) -> &str {
        &self.version
    }

    fn options(&self) -> &[String] {
        &self.options
    }

    fn extension(&self) -> &'static str {
        "cubin"
    }

    fn compile(&self, program: &Program) -> Result<Vec<u8>, Error> {
        let failed = |log: &str| Error::Compile { name: program.name.clone(), log: log.into() };
        let headers = program.included_headers();
        let (Some(unit), Some(paths), Some(texts), Some(options)) = (
            CStrings::new([&program.source, &program.name]),
            CStrings::new(headers.iter().map(|(path, _)| path)),
            CStrings::new(headers.iter().map(|(_, text)| text)),
            CStrings::new(&self.options),
        ) else {
            return Err(failed("the source holds a NUL byte"));
        };
        let mut handle = ptr::null_mut();
        // SAFETY: every array outlives the calls and has the length given with it; the handle is
        // used only between its creation and its destruction.
        unsafe {
            let status = (self.create)(
                &mut handle,
                unit.pointers[0],
                unit.pointers[1],
                paths.pointers.len() as c_int,
                texts.pointers.as_ptr(),
                paths.pointers.as_ptr(),
            );
            if status != 0 {
                return Err(failed(&format!("nvrtcCreateProgram returned {status}")));
            }
            let count = options.pointers.len() as c_int;
            let result = match (self.compile)(handle, count, options.pointers.as_ptr()) {
                0 => Ok(self.cubin.get(handle)),
                _ => Err(failed(String::from_utf8_lossy(&self.log.get(handle)).trim_matches('\0'))),
            };
            (self.destroy)(&mut handle);
            result
        }
    }
}
