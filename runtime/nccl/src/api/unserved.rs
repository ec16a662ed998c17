//! Calls on a communicator that only the real NCCL has. They are exported all the same, so that NCCL
//! is never given one of symheap's handles, and so that the refusal names the call.

use std::ffi::{c_int, c_uint, c_void};

use symheap::Error;
use symheap_ffi::is_handle;

use crate::{
    abi::{Comm, DataType, RawStream, Status},
    real::forward_if,
    status::status_of,
};

type Pointer = *mut c_void;

macro_rules! unserved {
    ($comm:ident; $($name:ident($($parameter:ident: $Type:ty),*);)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($($parameter: $Type),*) -> Status {
            forward_if!(!is_handle($comm), $name($($parameter),*));
            let reason = concat!(stringify!($name), " needs a communicator that NCCL itself serves");
            status_of(|| Err(Error::Unsupported(reason.into())))
        }
    )*};
}

unserved! {
    comm;
    ncclCommRevoke(comm: Comm, flags: c_int);
    ncclCommShrink(comm: Comm, ranks: Pointer, count: c_int, new: Pointer, config: Pointer, flags: c_int);
    ncclCommGetUniqueId(comm: Comm, id: Pointer);
    ncclCommGrow(comm: Comm, ranks: c_int, id: Pointer, rank: c_int, new: Pointer, config: Pointer);
    ncclCommSuspend(comm: Comm, flags: c_int);
    ncclCommResume(comm: Comm);
    ncclCommMemStats(comm: Comm, statistic: c_int, value: Pointer);
    ncclCommQueryProperties(comm: Comm, properties: Pointer);
    ncclDevCommCreate(comm: Comm, requirements: Pointer, device_comm: Pointer);
    ncclDevCommDestroy(comm: Comm, device_comm: Pointer);
    ncclSignal(peer: c_int, signal: c_int, context: c_int, flags: c_uint, comm: Comm, stream: RawStream);
    ncclWaitSignal(count: c_int, signals: Pointer, comm: Comm, stream: RawStream);
    ncclPutSignal(
        from: Pointer, count: usize, datatype: DataType, peer: c_int, window: Pointer, offset: usize,
        signal: c_int, context: c_int, flags: c_uint, comm: Comm, stream: RawStream
    );
}
