//! Starting and ending a rank, and its verdict.

use std::{
    ffi::{CStr, CString, c_char, c_int},
    ptr,
    str::FromStr,
    sync::{Arc, OnceLock},
    time::Duration,
};

use symheap::{MAX_TIMEOUT, Result, Runtime, Verdict, VerdictHandler};
use symheap_ffi::{Handles, Job, Meeting, Out, UniqueId, c_text, cuda, invalid};

use crate::{
    sized::{Growable, growable},
    status::{Status, status_of},
};

/// One rank of a job: its GPU and its symmetric heap.
pub struct RuntimeHandle;

pub(crate) struct Rank {
    pub job: Arc<Job>,
    warnings: CString,
    verdict: Arc<KeptVerdict>,
}

pub(crate) static RUNTIMES: Handles<Rank> = Handles::new("runtime");

/// Where the ranks of one job meet. Copy its bytes to all of them, by any means.
#[repr(C)]
pub struct IdBytes {
    pub bytes: [u8; 128],
}

/// All ranks must pass the same.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct RuntimeOptions {
    pub size: usize,
    /// "cuda" or "sim". The default is the GPU if there is one, and otherwise the simulator.
    pub backend: *const c_char,
    /// The symmetric heap, which holds all workspaces and symmetric memory. The default is 256 MiB.
    pub heap_bytes: usize,
    /// The longest that a collective waits for a rank that makes no progress. The default is 30.
    pub timeout_seconds: f64,
    /// The same for steps on the host, where ranks may be compiling. The default is 120.
    pub setup_timeout_seconds: f64,
}
growable!(RuntimeOptions, first_bytes = 40);

/// Who is at fault for a hang. Its pointers last as long as the runtime's handle.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct VerdictInfo {
    pub size: usize,
    /// A name from docs/hangs.md, such as "not_issued" or "died". NULL if there is no verdict.
    pub kind: *const c_char,
    /// The verdict and its evidence, in sentences.
    pub text: *const c_char,
    /// The ranks at fault, numbered in the runtime and ascending.
    pub culprits: *const c_int,
    pub culprit_count: usize,
    /// The call's number on its communicator, from 0, or -1 if the ranks were in no call.
    pub call: i64,
}
growable!(VerdictInfo, first_bytes = 48);

#[derive(Default)]
struct KeptVerdict(OnceLock<VerdictInC>);

struct VerdictInC {
    kind: CString,
    text: CString,
    culprits: Vec<c_int>,
    call: i64,
}

impl VerdictHandler for KeptVerdict {
    fn decided(&self, verdict: &Verdict) {
        self.0.get_or_init(|| VerdictInC {
            kind: c_text(verdict.kind.name()),
            text: c_text(verdict),
            culprits: verdict.culprits.iter().map(|&rank| rank as c_int).collect(),
            call: verdict.call.map_or(-1, u64::cast_signed),
        });
    }

    fn settled(&self, _: &Verdict) {}
}

/// Makes an id, in one process, which must live until all ranks have started. An id serves once.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn symheap_unique_id(id: *mut IdBytes) -> Status {
    status_of(|| {
        // SAFETY: the caller's promise.
        let id = unsafe { Out::new(id, "id") }?;
        id.set(IdBytes { bytes: UniqueId::new()?.to_bytes() });
        Ok(())
    })
}

/// Starts rank `rank` of `ranks` on the calling thread's current GPU. Collective over the job.
/// If the thread has none, a host's ranks take its GPUs in turn.
/// `options` may be NULL. A process can have one runtime on a GPU.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn symheap_runtime_create(
    id: *const IdBytes,
    rank: c_int,
    ranks: c_int,
    options: *const RuntimeOptions,
    runtime: *mut *mut RuntimeHandle,
) -> Status {
    status_of(|| {
        // SAFETY: the caller's promise.
        let (runtime, id, options, backend) = unsafe {
            let options = RuntimeOptions::read_or_default(options, "options")?;
            (
                Out::new(runtime, "runtime")?,
                id.as_ref(),
                options,
                parse(options.backend, "backend")?,
            )
        };
        runtime.set(ptr::null_mut());
        let id = id.and_then(|id| UniqueId::from_bytes(&id.bytes));
        let id = id.ok_or_else(|| invalid("id", "it is not from symheap_unique_id"))?;
        let (rank, ranks) = Meeting::check_place(rank, ranks)?;
        let timeout = duration(options.timeout_seconds, 30.0, "timeout_seconds")?;
        let setup = duration(options.setup_timeout_seconds, 120.0, "setup_timeout_seconds")?;

        let verdict = Arc::<KeptVerdict>::default();
        let mut builder = Runtime::builder().timeout(timeout).setup_timeout(setup);
        builder = builder.backend(backend.unwrap_or_else(cuda::backend));
        builder = builder.on_verdict(verdict.clone());
        if cuda::Context::current().is_some() {
            builder = builder.device(cuda::current_device()?);
        }
        if options.heap_bytes != 0 {
            builder = builder.heap_bytes(options.heap_bytes);
        }
        let job = Job::start(builder, &mut Meeting::join(id, rank, ranks, setup)?)?;
        let warnings = job.with_runtime(|own| Ok(c_text(own.warnings().join("\n"))))?;
        runtime.set(RUNTIMES.insert(Rank { job, warnings, verdict })?);
        Ok(())
    })
}

/// What start-up found amiss without failing, a line for each; usually "". The text lasts as long
/// as the runtime's handle.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn symheap_runtime_warnings(
    runtime: *const RuntimeHandle,
    warnings: *mut *const c_char,
) -> Status {
    status_of(|| {
        // SAFETY: the caller's promise.
        unsafe { Out::new(warnings, "warnings") }?.set(RUNTIMES.get(runtime)?.warnings.as_ptr());
        Ok(())
    })
}

/// Fills in the job's verdict, if it has one. It does not wait, and any thread may call it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn symheap_runtime_verdict(
    runtime: *const RuntimeHandle,
    verdict: *mut VerdictInfo,
) -> Status {
    status_of(|| {
        let rank = RUNTIMES.get(runtime)?;
        let info = rank.verdict.0.get().map_or_else(VerdictInfo::zeroed, |kept| VerdictInfo {
            size: size_of::<VerdictInfo>(),
            kind: kept.kind.as_ptr(),
            text: kept.text.as_ptr(),
            culprits: kept.culprits.as_ptr(),
            culprit_count: kept.culprits.len(),
            call: kept.call,
        });
        // SAFETY: the caller's promise.
        unsafe { info.write(verdict, "verdict") }
    })
}

/// Waits for the GPU, and frees the heap with all that is in it. Collective over the job. The
/// handle ends even if this fails. Communicators that are left give SYMHEAP_ERROR_CLOSED.
#[unsafe(no_mangle)]
pub extern "C" fn symheap_runtime_destroy(runtime: *mut RuntimeHandle) -> Status {
    status_of(|| RUNTIMES.take(runtime)?.job.destroy())
}

/// Leaves the job without waiting for anyone, and ends the handle. Queued collectives give up, and
/// the heap stays mapped. A process that exits does this by itself.
#[unsafe(no_mangle)]
pub extern "C" fn symheap_runtime_abandon(runtime: *mut RuntimeHandle) -> Status {
    status_of(|| RUNTIMES.take(runtime).map(|rank| rank.job.abandon()))
}

/// Zero `seconds` stand for the `default`.
fn duration(seconds: f64, default: f64, argument: &str) -> Result<Duration> {
    let given = Duration::try_from_secs_f64(if seconds == 0.0 { default } else { seconds });
    let usable = given.ok().filter(|own| !own.is_zero() && *own <= MAX_TIMEOUT);
    usable.ok_or_else(|| invalid(argument, format!("{seconds} is not between zero and ten years")))
}

/// A name, or nothing for null.
///
/// # Safety
/// `name` must be null or a C string.
pub(crate) unsafe fn parse<T: FromStr<Err = String>>(
    name: *const c_char,
    argument: &str,
) -> Result<Option<T>> {
    // SAFETY: the caller's promise.
    let name = (!name.is_null()).then(|| unsafe { CStr::from_ptr(name) }.to_string_lossy());
    name.map(|name| name.parse().map_err(|why| invalid(argument, why))).transpose()
}
