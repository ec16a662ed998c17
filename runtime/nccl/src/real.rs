//! The real NCCL, if the process has loaded one. This library never loads it.

use std::{
    cell::Cell,
    ffi::c_void,
    sync::{
        LazyLock,
        atomic::{AtomicBool, Ordering},
    },
};

use libloading::os::unix::{Library, RTLD_LAZY};
use symheap_ffi::is_handle;

use crate::abi::{IN_PROGRESS, SUCCESS, Status};

/// Marks this library, which may itself have been loaded under NCCL's name.
#[unsafe(no_mangle)]
static SYMHEAP_NCCL_MARK: u8 = 0;

/// Looked for once: a program that is linked with NCCL has it by its first call. It is found by name,
/// since `RTLD_NEXT` would miss one that a Python extension brought.
static LIBRARY: LazyLock<Option<Library>> = LazyLock::new(|| {
    // SAFETY: nothing is loaded, so no initialiser runs. The mark is not read.
    unsafe {
        let loaded = Library::open(Some("libnccl.so.2"), RTLD_LAZY | libc::RTLD_NOLOAD).ok()?;
        loaded.get::<*const u8>(b"SYMHEAP_NCCL_MARK\0").is_err().then_some(loaded)
    }
});

/// Whether the latest failure was NCCL's, and so is the text for it.
pub static HAS_FAILED_LAST: AtomicBool = AtomicBool::new(false);

thread_local! {
    static IS_INSIDE: Cell<bool> = const { Cell::new(false) };
}

pub fn is_present() -> bool {
    LIBRARY.is_some()
}

/// Whether a handle could be NCCL's.
pub fn is_foreign(handle: *const c_void) -> bool {
    !handle.is_null() && !is_handle(handle)
}

/// NCCL calls some of its own exported functions, and under `LD_PRELOAD` reaches this library's.
pub fn is_the_caller() -> bool {
    IS_INSIDE.get()
}

/// # Safety
/// `F` must be the function's type.
pub unsafe fn find<F: Copy>(name: &str) -> Option<F> {
    // SAFETY: the caller's promise. The library is never closed.
    unsafe { LIBRARY.as_ref()?.get::<F>(name.as_bytes()) }.ok().map(|symbol| *symbol)
}

pub fn enter(call: impl FnOnce() -> Status) -> Status {
    let was_inside = IS_INSIDE.replace(true);
    let status = call();
    IS_INSIDE.set(was_inside);
    if ![SUCCESS, IN_PROGRESS].contains(&status) {
        HAS_FAILED_LAST.store(true, Ordering::Relaxed);
    }
    status
}

/// Calls the real NCCL's function, and gives its status; nothing if there is no such function.
/// It is unsafe: the arguments must have the types, and keep the rules, that NCCL declares.
macro_rules! call {
    (@type_of $argument:expr) => { _ };
    ($name:ident($($argument:expr),*)) => {{
        static ADDRESS: std::sync::OnceLock<Option<usize>> = std::sync::OnceLock::new();
        let address = *ADDRESS.get_or_init(|| $crate::real::find(stringify!($name)));
        address.map(|address| {
            let function: unsafe extern "C" fn($($crate::real::call!(@type_of $argument)),*) -> _ =
                std::mem::transmute(std::ptr::with_exposed_provenance::<()>(address));
            $crate::real::enter(|| function($($argument),*))
        })
    }};
}
pub(crate) use call;

/// Opens an exported function: if the condition holds, the real NCCL's namesake takes the call.
macro_rules! forward_if {
    ($condition:expr, $name:ident($($argument:ident),*)) => {
        // Fails to compile unless these are the exported function's own parameters.
        let _: unsafe extern "C" fn($($crate::real::call!(@type_of $argument)),*) -> _ = $name;
        // SAFETY: that function has NCCL's signature, and its caller keeps NCCL's rules.
        if $condition && let Some(status) = unsafe { $crate::real::call!($name($($argument),*)) } {
            return status;
        }
    };
}
pub(crate) use forward_if;
