//! Unique ids, creating and ending communicators, and groups.

use std::{
    env,
    ffi::{c_int, c_void},
    ptr,
};

use symheap::{Error, Result};
use symheap_ffi::{Out, UniqueId, invalid};

use crate::{
    abi::{Comm, Config, Id, SPLIT_NO_COLOR, SUCCESS, Status},
    communicator::COMMUNICATORS,
    group::{self, Group},
    init::{Init, warn_of_declining},
    real::{self, forward_if, is_foreign},
    settings::Settings,
    status::{passing_on, status_of},
};

fn is_nccls(id: &Id) -> bool {
    UniqueId::from_bytes(&id.0).is_none()
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ncclGetUniqueId(id: *mut Id) -> Status {
    // With that variable each rank makes its own id, and NCCL makes them all alike.
    let is_fixed = env::var_os("NCCL_COMM_ID").is_some();
    forward_if!(is_fixed || real::is_the_caller(), ncclGetUniqueId(id));
    status_of(|| {
        if is_fixed {
            return Err(Error::Unsupported("only NCCL itself can meet at NCCL_COMM_ID".into()));
        }
        // SAFETY: the caller's promise.
        unsafe { Out::new(id, "uniqueId") }?.set(Id(UniqueId::new()?.to_bytes()));
        Ok(())
    })
}

/// # Safety
/// As for `ncclCommInitRankConfig`.
unsafe fn init(
    comm: *mut Comm,
    ranks: c_int,
    id: &Id,
    rank: c_int,
    config: *const c_void,
) -> Status {
    // SAFETY: the caller's promise.
    let describe = || unsafe { Init::new(comm, ranks, id, rank, Config::copy(config)?) };
    passing_on(|| group::submit_init(describe()))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ncclCommInitRank(
    comm: *mut Comm,
    ranks: c_int,
    id: Id,
    rank: c_int,
) -> Status {
    forward_if!(is_nccls(&id), ncclCommInitRank(comm, ranks, id, rank));
    // SAFETY: the caller's promise.
    unsafe { init(comm, ranks, &id, rank, ptr::null()) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ncclCommInitRankConfig(
    comm: *mut Comm,
    ranks: c_int,
    id: Id,
    rank: c_int,
    config: *const c_void,
) -> Status {
    forward_if!(is_nccls(&id), ncclCommInitRankConfig(comm, ranks, id, rank, config));
    // SAFETY: the caller's promise.
    unsafe { init(comm, ranks, &id, rank, config) }
}

/// All ranks meet at the first id.
#[unsafe(no_mangle)]
unsafe extern "C" fn ncclCommInitRankScalable(
    comm: *mut Comm,
    ranks: c_int,
    rank: c_int,
    id_count: c_int,
    ids: *const Id,
    config: *const c_void,
) -> Status {
    // SAFETY: the caller's promise.
    let Some(first) = (unsafe { ids.as_ref() }).filter(|_| id_count > 0) else {
        return status_of(|| Err(invalid("commIds", "there are none")));
    };
    forward_if!(
        is_nccls(first),
        ncclCommInitRankScalable(comm, ranks, rank, id_count, ids, config)
    );
    // SAFETY: the caller's promise.
    unsafe { init(comm, ranks, first, rank, config) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ncclCommInitAll(
    comms: *mut Comm,
    count: c_int,
    devices: *const c_int,
) -> Status {
    let reason = "ncclCommInitAll puts all ranks in one process";
    if real::is_present() {
        warn_of_declining(&Error::Unsupported(reason.into()));
    }
    forward_if!(true, ncclCommInitAll(comms, count, devices));
    status_of(|| Err(Error::Unsupported(format!("{reason}, which only NCCL could serve"))))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ncclCommSplit(
    comm: Comm,
    color: c_int,
    key: c_int,
    new: *mut Comm,
    config: *const c_void,
) -> Status {
    forward_if!(is_foreign(comm), ncclCommSplit(comm, color, key, new, config));
    status_of(|| {
        // SAFETY: the caller's promise.
        let (new, config) = unsafe { (Out::new(new, "newcomm")?, Config::copy(config)?) };
        new.set(ptr::null_mut());
        let parent = COMMUNICATORS.get(comm)?;
        let configured = config.map_or(parent.max_sms, |config| config.max_ctas());
        let max_sms = Settings::from_environment()?.max_sms.or(configured);
        let color = (color != SPLIT_NO_COLOR).then_some(color);
        if let Some(child) = parent.split(color, key, max_sms)? {
            new.set(COMMUNICATORS.insert(child)?);
        }
        Ok(())
    })
}

/// As in NCCL, there is nothing wrong with ending a null communicator.
fn ending(comm: Comm, body: impl FnOnce() -> Result<()>) -> Status {
    if comm.is_null() { SUCCESS } else { status_of(body) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ncclCommFinalize(comm: Comm) -> Status {
    forward_if!(is_foreign(comm), ncclCommFinalize(comm));
    ending(comm, || COMMUNICATORS.get(comm)?.finalize())
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ncclCommDestroy(comm: Comm) -> Status {
    forward_if!(is_foreign(comm), ncclCommDestroy(comm));
    ending(comm, || COMMUNICATORS.take(comm)?.finalize())
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ncclCommAbort(comm: Comm) -> Status {
    forward_if!(is_foreign(comm), ncclCommAbort(comm));
    ending(comm, || {
        // First, since taking the handle waits for the threads that are blocked on it.
        COMMUNICATORS.get(comm)?.abort();
        COMMUNICATORS.take(comm)?.finalize()
    })
}

/// The real NCCL has one group open for as long as the thread has any.
#[unsafe(no_mangle)]
unsafe extern "C" fn ncclGroupStart() -> Status {
    // SAFETY: it takes nothing.
    let start_nccls = || unsafe { real::call!(ncclGroupStart()) };
    passing_on(|| Ok(group::start().then(start_nccls).flatten().unwrap_or(SUCCESS)))
}

/// If this ends the outermost group, ends it in `our` way, and then the real NCCL's in `its`.
fn end_group(our: fn(Group) -> Result<Status>, its: impl FnOnce() -> Option<Status>) -> Status {
    passing_on(|| {
        let Some(group) = group::end()? else { return Ok(SUCCESS) };
        let (ours, its) = (our(group), its().unwrap_or(SUCCESS));
        ours.map(|ours| if ours == SUCCESS { its } else { ours })
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ncclGroupEnd() -> Status {
    // SAFETY: it takes nothing.
    end_group(Group::run, || unsafe { real::call!(ncclGroupEnd()) })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ncclGroupSimulateEnd(estimate: *mut c_void) -> Status {
    let discard = |group: Group| match group.is_empty() && real::is_present() {
        true => Ok(SUCCESS),
        false => Err(Error::Unsupported("symheap does not estimate a group's time".into())),
    };
    // SAFETY: the caller's promise.
    end_group(discard, || unsafe { real::call!(ncclGroupSimulateEnd(estimate)) })
}
