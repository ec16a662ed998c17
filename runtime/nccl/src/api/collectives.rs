//! Collectives, sends and receives, and the reductions that a program makes.

use std::ffi::{c_int, c_void};

use symheap::{Error, Reduction, Result};
use symheap_ffi::{Out, bytes_of, invalid, ordinary, slice_from_raw};

use crate::{
    abi::{self, Comm, Config, DataType, Op, RawStream, Status},
    call::{Arithmetic, Call, Memory, Message},
    communicator::{COMMUNICATORS, Communicator},
    group,
    premultiply::Scalar,
    real::{forward_if, is_foreign},
    status::status_of,
};

type Input = *const c_void;
type Output = *mut c_void;

/// The arguments that all calls have. Only the exported functions below make one, so each buffer
/// is as large as their callers promise.
struct Shape<'a> {
    communicator: &'a Communicator,
    count: usize,
    datatype: DataType,
}

impl Shape<'_> {
    /// A buffer of `count` elements.
    fn one(&self, pointer: Input, argument: &str) -> Result<Memory> {
        self.slices(pointer, 1, argument)
    }

    /// A buffer of `count` elements for each rank.
    fn all(&self, pointer: Input, argument: &str) -> Result<Memory> {
        self.slices(pointer, self.communicator.size(), argument)
    }

    fn slices(&self, pointer: Input, slices: usize, argument: &str) -> Result<Memory> {
        let bytes = bytes_of(self.count, slices * self.datatype.size()?)?;
        // SAFETY: promised by the exported function's caller.
        unsafe { ordinary(pointer, bytes, argument) }
    }

    fn arithmetic(&self, op: Op) -> Result<Arithmetic> {
        let dtype = self.datatype.dtype()?;
        if let Some(&reduction) = usize::try_from(op).ok().and_then(|at| abi::REDUCTIONS.get(at)) {
            return Ok(Arithmetic { dtype, reduction, premultiplier: None });
        }
        let premultiplier = self.communicator.live()?.premultipliers.lock().get(op, dtype)?;
        Ok(Arithmetic { dtype, reduction: Reduction::Sum, premultiplier: Some(premultiplier) })
    }

    /// The root, and whether that is this rank.
    fn root(&self, root: c_int) -> Result<(usize, bool)> {
        let root = self.communicator.check_rank(root, "root")?;
        Ok((root, root == self.communicator.rank))
    }
}

/// Exports a call whose last parameters are a communicator and a stream. A second name is its newer
/// form, which also takes an `ncclCollConfig_t`. `$describe` gets the [`Shape`], and then
/// the parameters in brackets.
macro_rules! export {
    ($name:ident $(| $configured:ident)?, $describe:ident, $buffers:tt, $rest:tt) => {
        export!(@one $name, $describe, $buffers, $rest, []);
        $(export!(@one $configured, $describe, $buffers, $rest, [config]);)?
    };
    (@one $name:ident, $describe:ident,
     [$($buffer:ident: $Buffer:ty),*], [$($rest:ident: $Rest:ty),*], [$($config:ident)?]) => {
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name(
            $($buffer: $Buffer,)* count: usize, datatype: DataType, $($rest: $Rest,)*
            comm: Comm, stream: RawStream, $($config: *const c_void)?
        ) -> Status {
            forward_if!(
                is_foreign(comm),
                $name($($buffer,)* count, datatype, $($rest,)* comm, stream $(, $config)?)
            );
            // SAFETY: the caller's promise.
            status_of(|| unsafe {
                group::submit(comm, stream, |communicator| {
                    $(check_only_hints(Config::copy($config)?)?;)?
                    $describe(&Shape { communicator, count, datatype }, $($buffer,)* $($rest),*)
                })
            })
        }
    };
}

export!(ncclAllReduce | ncclAllReduceConfig, all_reduce, [from: Input, to: Output], [op: Op]);
export!(ncclReduceScatter | ncclReduceScatterConfig, reduce_scatter, [from: Input, to: Output], [op: Op]);
export!(ncclReduce | ncclReduceConfig, reduce, [from: Input, to: Output], [op: Op, root: c_int]);
export!(ncclAllGather | ncclAllGatherConfig, all_gather, [from: Input, to: Output], []);
export!(ncclAlltoAll | ncclAlltoAllConfig, all_to_all, [from: Input, to: Output], []);
export!(ncclBroadcast | ncclBroadcastConfig, broadcast, [from: Input, to: Output], [root: c_int]);
export!(ncclBcast, broadcast_in_place, [data: Output], [root: c_int]);
export!(ncclGather | ncclGatherConfig, gather, [from: Input, to: Output], [root: c_int]);
export!(ncclScatter | ncclScatterConfig, scatter, [from: Input, to: Output], [root: c_int]);
export!(ncclSend, send, [from: Input], [peer: c_int]);
export!(ncclRecv, receive, [to: Output], [peer: c_int]);

/// The other fields tune NCCL's own kernels.
fn check_only_hints(config: Option<Config>) -> Result<()> {
    match config.is_some_and(|config| config.has_completion_event()) {
        true => Err(Error::Unsupported("symheap records no launchCompletionEvent".into())),
        false => Ok(()),
    }
}

fn all_reduce(shape: &Shape<'_>, from: Input, to: Output, op: Op) -> Result<Call> {
    let (input, output) = (shape.one(from, "sendbuff")?, shape.one(to, "recvbuff")?);
    Ok(Call::AllReduce { input, output, arithmetic: shape.arithmetic(op)? })
}

fn reduce_scatter(shape: &Shape<'_>, from: Input, to: Output, op: Op) -> Result<Call> {
    let (input, output) = (shape.all(from, "sendbuff")?, shape.one(to, "recvbuff")?);
    Ok(Call::ReduceScatter { input, output, arithmetic: shape.arithmetic(op)? })
}

fn reduce(shape: &Shape<'_>, from: Input, to: Output, op: Op, root: c_int) -> Result<Call> {
    let ((root, is_root), input) = (shape.root(root)?, shape.one(from, "sendbuff")?);
    let output = is_root.then(|| shape.one(to, "recvbuff")).transpose()?;
    Ok(Call::Reduce { input, output, arithmetic: shape.arithmetic(op)?, root })
}

fn all_gather(shape: &Shape<'_>, from: Input, to: Output) -> Result<Call> {
    Ok(Call::AllGather { input: shape.one(from, "sendbuff")?, output: shape.all(to, "recvbuff")? })
}

fn all_to_all(shape: &Shape<'_>, from: Input, to: Output) -> Result<Call> {
    Ok(Call::AllToAll { input: shape.all(from, "sendbuff")?, output: shape.all(to, "recvbuff")? })
}

fn broadcast(shape: &Shape<'_>, from: Input, to: Output, root: c_int) -> Result<Call> {
    let ((root, is_root), output) = (shape.root(root)?, shape.one(to, "recvbuff")?);
    let input = if is_root { shape.one(from, "sendbuff")? } else { output };
    Ok(Call::Broadcast { input, output, root })
}

fn broadcast_in_place(shape: &Shape<'_>, data: Output, root: c_int) -> Result<Call> {
    broadcast(shape, data, data, root)
}

fn gather(shape: &Shape<'_>, from: Input, to: Output, root: c_int) -> Result<Call> {
    let ((root, is_root), ranks) = (shape.root(root)?, shape.communicator.size());
    let mut messages = vec![Message::send(shape.one(from, "sendbuff")?, root)];
    if is_root {
        messages.extend(Message::with_each(Message::receive, shape.all(to, "recvbuff")?, ranks)?);
    }
    Ok(Call::Exchange(messages))
}

fn scatter(shape: &Shape<'_>, from: Input, to: Output, root: c_int) -> Result<Call> {
    let ((root, is_root), ranks) = (shape.root(root)?, shape.communicator.size());
    let mut messages = vec![Message::receive(shape.one(to, "recvbuff")?, root)];
    if is_root {
        messages.extend(Message::with_each(Message::send, shape.all(from, "sendbuff")?, ranks)?);
    }
    Ok(Call::Exchange(messages))
}

fn send(shape: &Shape<'_>, from: Input, peer: c_int) -> Result<Call> {
    let peer = shape.communicator.check_rank(peer, "peer")?;
    Ok(Call::PointToPoint(vec![Message::send(shape.one(from, "sendbuff")?, peer)]))
}

fn receive(shape: &Shape<'_>, to: Output, peer: c_int) -> Result<Call> {
    let peer = shape.communicator.check_rank(peer, "peer")?;
    Ok(Call::PointToPoint(vec![Message::receive(shape.one(to, "recvbuff")?, peer)]))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ncclRedOpCreatePreMulSum(
    op: *mut Op,
    scalar: *const c_void,
    datatype: DataType,
    residence: c_int,
    comm: Comm,
) -> Status {
    forward_if!(is_foreign(comm), ncclRedOpCreatePreMulSum(op, scalar, datatype, residence, comm));
    // SAFETY: the caller's promise.
    status_of(|| unsafe {
        let (op, dtype) = (Out::new(op, "op")?, datatype.dtype()?);
        let scalar = match residence {
            abi::SCALAR_ON_DEVICE => Scalar::OnDevice(ordinary(scalar, dtype.size(), "scalar")?),
            abi::SCALAR_ON_HOST => {
                let given = slice_from_raw(scalar.cast::<u8>(), dtype.size(), "scalar")?;
                Scalar::Immediate(given.iter().rfold(0, |high, &byte| high << 8 | u64::from(byte)))
            }
            _ => return Err(invalid("residence", format!("{residence} is neither 0 nor 1"))),
        };
        let communicator = COMMUNICATORS.get(comm)?;
        let live = communicator.live()?;
        op.set(live.premultipliers.lock().create(&live.membership.world, dtype, scalar)?);
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ncclRedOpDestroy(op: Op, comm: Comm) -> Status {
    forward_if!(is_foreign(comm), ncclRedOpDestroy(op, comm));
    status_of(|| COMMUNICATORS.get(comm)?.live()?.premultipliers.lock().destroy(op))
}
