//! nvJitLink: links cubins with an archive of device code.

use std::{
    ffi::{CStr, c_char, c_int, c_void},
    path::Path,
    ptr,
};

use libloading::Library;

use super::{nvrtc::Getter, version::CudaVersion};

type Handle = *mut c_void;

const INPUT_CUBIN: c_int = 1;
const INPUT_LIBRARY: c_int = 6;

#[derive(Debug)]
pub(super) struct JitLink {
    library: Library,
    pub release: CudaVersion,
}

impl JitLink {
    /// # Safety
    /// `path` must be nvJitLink.
    pub unsafe fn load(path: &Path) -> Result<Self, libloading::Error> {
        type Version = unsafe extern "C" fn(*mut u32, *mut u32) -> c_int;
        // SAFETY: the type is that of nvJitLink.h, and the pointers are to live locals.
        unsafe {
            let library = Library::new(path)?;
            let (mut major, mut minor) = (0, 0);
            library.get::<Version>(b"nvJitLinkVersion")?(&mut major, &mut minor);
            Ok(Self { library, release: CudaVersion { major, minor } })
        }
    }

    /// The cubin, or the linker's messages.
    pub fn link(
        &self,
        target: &CStr,
        objects: [&[u8]; 2],
        archive: &CStr,
    ) -> Result<Result<Vec<u8>, Vec<u8>>, libloading::Error> {
        type Create = unsafe extern "C" fn(*mut Handle, u32, *const *const c_char) -> c_int;
        type AddData =
            unsafe extern "C" fn(Handle, c_int, *const u8, usize, *const c_char) -> c_int;
        type AddFile = unsafe extern "C" fn(Handle, c_int, *const c_char) -> c_int;
        let library = &self.library;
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
            let status =
                library.get::<Create>(b"nvJitLinkCreate")?(&mut handle, 1, &target.as_ptr());
            if status != 0 {
                return Ok(Err(format!("nvJitLinkCreate returned {status}").into()));
            }
            let add = |object: &&[u8]| {
                add_data(handle, INPUT_CUBIN, object.as_ptr(), object.len(), c"object".as_ptr())
                    == 0
            };
            let linked = objects.iter().all(add)
                && add_file(handle, INPUT_LIBRARY, archive.as_ptr()) == 0
                && complete(handle) == 0;
            let result = if linked { Ok(cubin.get(handle)) } else { Err(log.get(handle)) };
            destroy(&mut handle);
            Ok(result)
        }
    }
}
