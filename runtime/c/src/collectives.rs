//! The collectives other than the all-reduce, and sends and receives.

use std::ffi::{c_int, c_void};

use symheap::{BarrierMode, Communicator, Counts, Result, Transfer};
use symheap_ffi::{bytes_of, index, invalid, ordinary, slice_from_raw};

use crate::{
    codes::{self, DtypeCode, ReductionCode},
    communicator::{CommunicatorHandle, CudaStream, on_stream},
    sized::{Growable, growable},
    status::Status,
};

/// How much of an operand of symheap_all_to_all_v is for each member. Those parts lie one after
/// another from its start, and need not fill it. Set either `host` or `device`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct CountList {
    pub size: usize,
    /// The elements that the operand has room for.
    pub capacity: usize,
    /// A count of elements for each member, which is read before the call returns.
    pub host: *const usize,
    /// The same on the device, read when the call runs, so that each launch of a graph has its own.
    pub device: *const i64,
    /// The counts on the device are of rows with this many elements. The default is 1.
    pub device_row: usize,
}
growable!(CountList, first_bytes = 40);

/// One send or receive, for symheap_transfer.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Message {
    pub size: usize,
    pub data: *mut c_void,
    pub bytes: usize,
    /// The member on the other side, which may be this one.
    pub peer: c_int,
    /// Nonzero to send, and zero to receive.
    pub is_send: i32,
}
growable!(Message, first_bytes = 32);

/// Queues a gather of every member's `count` elements into `output`, in rank order. `input` may be
/// this rank's slice of `output`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn symheap_all_gather(
    communicator: *mut CommunicatorHandle,
    input: *const c_void,
    output: *mut c_void,
    count: usize,
    dtype: DtypeCode,
    stream: *mut CudaStream,
) -> Status {
    // SAFETY: the caller's promise.
    unsafe {
        on_stream(communicator, stream, |own, views, stream| {
            let bytes = bytes_of(count, codes::dtype(dtype)?.size())?;
            let output = views.of(output, for_all(own, bytes)?, "output")?;
            own.all_gather(views.of(input, bytes, "input")?, output, stream)
        })
    }
}

/// Queues a reduction of every member's `input`, which has `count` elements for each member.
/// `output` gets this rank's slice of the result, and may be this rank's slice of `input`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn symheap_reduce_scatter(
    communicator: *mut CommunicatorHandle,
    input: *const c_void,
    output: *mut c_void,
    count: usize,
    dtype: DtypeCode,
    reduction: ReductionCode,
    stream: *mut CudaStream,
) -> Status {
    // SAFETY: the caller's promise.
    unsafe {
        on_stream(communicator, stream, |own, views, stream| {
            let output = views.tensor(output, count, codes::dtype(dtype)?, "output")?;
            let input = views.tensor(input, for_all(own, count)?, output.dtype(), "input")?;
            own.reduce_scatter_with(input, output, codes::reduction(reduction)?, stream)
        })
    }
}

/// Queues a copy of the `input` of member `root` to every member's `output`, which may be the
/// `input`. Only the root's input is read, so the others may pass an ordinary output for it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn symheap_broadcast(
    communicator: *mut CommunicatorHandle,
    input: *const c_void,
    output: *mut c_void,
    count: usize,
    dtype: DtypeCode,
    root: c_int,
    stream: *mut CudaStream,
) -> Status {
    // SAFETY: the caller's promise.
    unsafe {
        on_stream(communicator, stream, |own, views, stream| {
            let bytes = bytes_of(count, codes::dtype(dtype)?.size())?;
            let (from, to) = (views.of(input, bytes, "input")?, views.of(output, bytes, "output")?);
            own.broadcast(from, to, member(own, root, "root")?, stream)
        })
    }
}

/// Queues a reduction of every member's `input` into the `output` of member `root`. Only the root's
/// output is written, and any member may pass an ordinary input for it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn symheap_reduce(
    communicator: *mut CommunicatorHandle,
    input: *const c_void,
    output: *mut c_void,
    count: usize,
    dtype: DtypeCode,
    reduction: ReductionCode,
    root: c_int,
    stream: *mut CudaStream,
) -> Status {
    // SAFETY: the caller's promise.
    unsafe {
        on_stream(communicator, stream, |own, views, stream| {
            let from = views.tensor(input, count, codes::dtype(dtype)?, "input")?;
            let to = views.tensor(output, count, from.dtype(), "output")?;
            own.reduce(from, to, member(own, root, "root")?, codes::reduction(reduction)?, stream)
        })
    }
}

/// Queues an exchange in which slice j of member i's `input` becomes slice i of member j's `output`.
/// A slice has `count` elements. The operands must not overlap.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn symheap_all_to_all(
    communicator: *mut CommunicatorHandle,
    input: *const c_void,
    output: *mut c_void,
    count: usize,
    dtype: DtypeCode,
    stream: *mut CudaStream,
) -> Status {
    // SAFETY: the caller's promise.
    unsafe {
        on_stream(communicator, stream, |own, views, stream| {
            let bytes = for_all(own, bytes_of(count, codes::dtype(dtype)?.size())?)?;
            let (from, to) = (views.of(input, bytes, "input")?, views.of(output, bytes, "output")?);
            own.all_to_all(from, to, stream)
        })
    }
}

/// The same with slices of any sizes. What member i sends to j must be what j expects from i.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn symheap_all_to_all_v(
    communicator: *mut CommunicatorHandle,
    input: *const c_void,
    input_counts: *const CountList,
    output: *mut c_void,
    output_counts: *const CountList,
    dtype: DtypeCode,
    stream: *mut CudaStream,
) -> Status {
    // SAFETY: the caller's promise.
    unsafe {
        on_stream(communicator, stream, |own, views, stream| {
            let (size, ranks) = (codes::dtype(dtype)?.size(), own.group().size());
            let sent = ByteCounts::read(input_counts, size, ranks, "input_counts")?;
            let received = ByteCounts::read(output_counts, size, ranks, "output_counts")?;
            let from = views.of(input, sent.capacity, "input")?;
            let to = views.of(output, received.capacity, "output")?;
            own.all_to_all_v(from, sent.counts(), to, received.counts(), stream)
        })
    }
}

/// Queues `count` sends and receives that progress together. Only their peers take part. Messages
/// between two members match in order, and must agree in size.
///
/// A send ends only when it has been received. So two members that exchange data must each put
/// their send and their receive in one call.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn symheap_transfer(
    communicator: *mut CommunicatorHandle,
    messages: *const Message,
    count: usize,
    stream: *mut CudaStream,
) -> Status {
    // SAFETY: the caller's promise. The array's stride is the size of the caller's own struct.
    unsafe {
        on_stream(communicator, stream, |own, views, stream| {
            let read = |number: usize| {
                let offset = number * Message::size_at(messages, "messages")?;
                let message = Message::read(messages.byte_add(offset), "messages")?;
                let data = views.of(message.data, message.bytes, "data")?;
                let direction = if message.is_send != 0 { Transfer::send } else { Transfer::recv };
                Ok(direction(data, member(own, message.peer, "peer")?))
            };
            own.transfer(&(0..count).map(read).collect::<Result<Vec<_>>>()?, stream)
        })
    }
}

/// Queues a barrier. Later work on `stream` starts only when every member's stream has reached it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn symheap_barrier(
    communicator: *mut CommunicatorHandle,
    stream: *mut CudaStream,
) -> Status {
    // SAFETY: the caller's promise.
    unsafe {
        on_stream(communicator, stream, |own, _, stream| own.barrier(BarrierMode::Hybrid, stream))
    }
}

fn member(communicator: &Communicator, rank: c_int, argument: &str) -> Result<usize> {
    index(rank, communicator.group().size(), argument)
}

/// The size of a slice for each member.
fn for_all(communicator: &Communicator, slice: usize) -> Result<usize> {
    bytes_of(communicator.group().size(), slice)
}

/// A [`CountList`] in bytes.
struct ByteCounts {
    capacity: usize,
    host: Vec<usize>,
    device: Option<Counts<'static>>,
}

impl ByteCounts {
    /// # Safety
    /// `list` must be null, or be as its fields say.
    unsafe fn read(
        list: *const CountList,
        size: usize,
        ranks: usize,
        argument: &str,
    ) -> Result<Self> {
        // SAFETY: the caller's promise.
        unsafe {
            let list = CountList::read(list, argument)?;
            let capacity = bytes_of(list.capacity, size)?;
            match (list.host.is_null(), list.device.is_null()) {
                (false, true) => {
                    let counts = slice_from_raw(list.host, ranks, argument)?.iter();
                    let host = counts.map(|&count| bytes_of(count, size)).collect::<Result<_>>()?;
                    Ok(Self { capacity, host, device: None })
                }
                (true, false) => {
                    let counts = ordinary(list.device.cast(), ranks * size_of::<i64>(), argument)?;
                    let row = bytes_of(list.device_row.max(1), size)?;
                    let device = Some(Counts::DeviceRows(counts.cast()?, row));
                    Ok(Self { capacity, host: Vec::new(), device })
                }
                _ => Err(invalid(argument, "exactly one of host and device must be set")),
            }
        }
    }

    fn counts(&self) -> Counts<'_> {
        self.device.unwrap_or(Counts::Host(&self.host))
    }
}
