//! A communicator's life and health, and the one path by which calls are queued on it.

use std::{
    ffi::{c_int, c_void},
    ptr,
};

use symheap::{Communicator, Group, Result, Stream};
use symheap_ffi::{Endpoint, Handles, Out, Views, index, slice_from_raw};

use crate::{
    codes::{self, DtypeCode, OperationCode, ReductionCode},
    runtime::{RUNTIMES, RuntimeHandle},
    sized::{Growable, growable},
    status::{Status, status_of},
};

/// Some ranks and their workspace. Its calls run one after another, even on different streams. So a
/// stream must live until the next call has been queued, or the communicator is destroyed.
pub struct CommunicatorHandle;

/// The header declares it by itself, under CUDA's name.
pub struct CudaStream;

pub(crate) static COMMUNICATORS: Handles<Endpoint> = Handles::new("communicator");

/// All members must pass the same.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct CommunicatorOptions {
    pub size: usize,
    /// The members' ranks in the runtime, ascending. The default, a count of 0, is all ranks.
    pub members: *const c_int,
    pub member_count: usize,
    /// The space through which data passes, in chunks if it is larger. The default is 96 MiB.
    pub scratch_bytes: usize,
    /// The most SMs that a collective takes. The default is all.
    pub max_sms: usize,
    /// Nonzero picks only methods whose bits do not depend on the message's size.
    pub deterministic: i32,
    /// Nonzero keeps programmatic dependent launch from calls other than all-reduces. Set it for
    /// communicators that run at the same time.
    pub no_pdl: i32,
}
growable!(CommunicatorOptions, first_bytes = 48);

/// This rank's place in a communicator.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct CommunicatorInfo {
    pub size: usize,
    /// This rank's number among the members.
    pub rank: c_int,
    /// The number of members.
    pub ranks: c_int,
    /// The number of members that this rank reaches without the network, itself included.
    pub domain_ranks: c_int,
    /// Nonzero on the simulator.
    pub is_simulated: i32,
}
growable!(CommunicatorInfo, first_bytes = 24);

/// Creates a communicator. Collective over its members alone. `options` may be NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn symheap_communicator_create(
    runtime: *mut RuntimeHandle,
    options: *const CommunicatorOptions,
    communicator: *mut *mut CommunicatorHandle,
) -> Status {
    status_of(|| {
        // SAFETY: the caller's promise.
        let (communicator, options, members) = unsafe {
            let options = CommunicatorOptions::read_or_default(options, "options")?;
            let members = slice_from_raw(options.members, options.member_count, "members")?;
            (Out::new(communicator, "communicator")?, options, members)
        };
        communicator.set(ptr::null_mut());
        let job = RUNTIMES.get(runtime)?.job.clone();
        let group = group_of(&job.with_runtime(|runtime| Ok(runtime.world()))?, members)?;
        let mut builder = group.communicator();
        builder = builder.deterministic(options.deterministic != 0).pdl(options.no_pdl == 0);
        if options.scratch_bytes != 0 {
            builder = builder.scratch_bytes(options.scratch_bytes);
        }
        if options.max_sms != 0 {
            builder = builder.max_sms(options.max_sms.try_into().unwrap_or(u32::MAX));
        }
        communicator.set(COMMUNICATORS.insert(Endpoint::new(job, builder.create()?)?)?);
        Ok(())
    })
}

/// Never the world itself, since aborting a communicator on that would abort all the others.
fn group_of(world: &Group, members: &[c_int]) -> Result<Group> {
    let members = match members {
        [] => Ok((0..world.size()).collect()),
        _ => members.iter().map(|&rank| index(rank, world.size(), "members")).collect(),
    };
    members.and_then(|members: Vec<usize>| world.subgroup(&members))
}

/// Fills in `info`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn symheap_communicator_info(
    communicator: *const CommunicatorHandle,
    info: *mut CommunicatorInfo,
) -> Status {
    status_of(|| {
        let endpoint = COMMUNICATORS.get(communicator)?;
        let group = endpoint.communicator.group();
        let own = CommunicatorInfo {
            size: size_of::<CommunicatorInfo>(),
            rank: group.rank() as c_int,
            ranks: group.size() as c_int,
            domain_ranks: group.domain().size() as c_int,
            is_simulated: endpoint.is_simulated().into(),
        };
        // SAFETY: the caller's promise.
        unsafe { own.write(info, "info") }
    })
}

/// Compiles and loads the kernels of one kind of call, which its first use would do otherwise.
/// Collective. Across hosts, a call must have been prepared or made before it is captured.
#[unsafe(no_mangle)]
pub extern "C" fn symheap_prepare(
    communicator: *mut CommunicatorHandle,
    operation: OperationCode,
    dtype: DtypeCode,
    reduction: ReductionCode,
) -> Status {
    status_of(|| {
        let (operation, dtype) = (codes::operation(operation)?, codes::dtype(dtype)?);
        let endpoint = COMMUNICATORS.get(communicator)?;
        endpoint.communicator.prepare_operation(operation, codes::reduction(reduction)?, dtype)
    })
}

/// Waits for `stream`, and then tells whether the communicator's calls succeeded. After a failure,
/// the outputs of the call that failed and of all later ones are undefined.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn symheap_synchronize(
    communicator: *mut CommunicatorHandle,
    stream: *mut CudaStream,
) -> Status {
    // SAFETY: the caller's promise.
    unsafe { on_stream(communicator, stream, |own, _, stream| own.synchronize(stream)) }
}

/// The failure that has ended the communicator, or SYMHEAP_OK. It does not wait, and any thread may
/// call it.
#[unsafe(no_mangle)]
pub extern "C" fn symheap_poll_error(communicator: *const CommunicatorHandle) -> Status {
    status_of(|| COMMUNICATORS.get(communicator)?.communicator.poll_error().map_or(Ok(()), Err))
}

/// Makes this rank's kernels stop waiting, and fails all further calls. Any thread may call it. The
/// handle must still be destroyed.
#[unsafe(no_mangle)]
pub extern "C" fn symheap_communicator_abort(communicator: *mut CommunicatorHandle) -> Status {
    status_of(|| COMMUNICATORS.get(communicator).map(|endpoint| endpoint.communicator.abort()))
}

/// Waits for the GPU, and releases the workspace and the communicator's symmetric and registered
/// memory. Collective, unless the communicator has failed: then it only ends the handle. No graph
/// that holds its calls may be launched afterwards.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn symheap_communicator_destroy(
    communicator: *mut CommunicatorHandle,
) -> Status {
    // SAFETY: the caller's promise.
    status_of(|| unsafe { COMMUNICATORS.take(communicator)?.destroy() })
}

/// The body of a function that queues `work`.
///
/// # Safety
/// As for [`Endpoint::stream`].
pub(crate) unsafe fn on_stream(
    communicator: *mut CommunicatorHandle,
    stream: *mut CudaStream,
    work: impl FnOnce(&Communicator, &Views<'_>, &Stream) -> Result<()>,
) -> Status {
    status_of(|| {
        let endpoint = COMMUNICATORS.get(communicator)?;
        // SAFETY: the caller's promise.
        let stream = unsafe { endpoint.stream(stream.cast::<c_void>()) }?;
        work(&endpoint.communicator, &endpoint.regions.views(), &stream)?;
        endpoint.finish_if_simulated()
    })
}
