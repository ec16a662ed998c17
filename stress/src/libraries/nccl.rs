//! NCCL, loaded at run time. cudarc's binding never tries the name under which wheels ship it.

use std::{
    env,
    ffi::{CStr, c_char, c_int, c_void},
    ptr,
};

use symheap::{Backend, DeviceSlice, Dtype, Error, Reduction, Result, Tensor, testing::locate};

use super::library::Library;
use crate::{
    oracle::{collective::Kind, trial::Trial},
    support::context::Rank,
};

type Handle = *mut c_void;

/// Version codes: 10,000 x major + 100 x minor + patch.
const FIRST_WITH_WINDOWS: c_int = 22_700;
const FIRST_TO_SHARE_A_GPU: c_int = 23_003;
const SUM: c_int = 0;
const SYMMETRIC_WINDOW: c_int = 1;
const WINDOW_ALIGNMENT: usize = 4096;

#[repr(C)]
#[derive(Clone, Copy)]
struct UniqueId([u8; 128]);

/// Calls a function of nccl.h with the given parameter types, and checks its status.
macro_rules! call {
    ($library:expr, $name:ident($($value:expr => $type:ty),*)) => {{
        let name = stringify!($name);
        match $library.get::<unsafe extern "C" fn($($type),*) -> c_int>(name.as_bytes()) {
            Ok(function) => check($library, name, function($($value),*)),
            Err(cause) => Err(Error::Unsupported(cause.to_string())),
        }
    }};
}

fn check(library: &libloading::Library, function: &str, status: c_int) -> Result<()> {
    if status == 0 {
        return Ok(());
    }
    // SAFETY: the type is that of nccl.h, and the function returns a static string.
    let meaning = unsafe {
        let describe =
            library.get::<unsafe extern "C" fn(c_int) -> *const c_char>(b"ncclGetErrorString");
        describe
            .map(|describe| CStr::from_ptr(describe(status)).to_string_lossy())
            .unwrap_or_default()
    };
    Err(Error::Unsupported(format!("{function} failed: {meaning} ({status})")))
}

/// A communicator over all ranks. It and its windows last until the process ends.
pub struct Nccl<'a> {
    rank: &'a Rank,
    library: &'static libloading::Library,
    all_reduce: unsafe extern "C" fn(u64, u64, usize, c_int, c_int, Handle, Handle) -> c_int,
    communicator: Handle,
    version: c_int,
}

impl<'a> Nccl<'a> {
    /// Collective. `for_speed` refuses a set-up whose timings would mean nothing.
    pub fn open(rank: &'a Rank, for_speed: bool) -> Result<Self> {
        if rank.runtime.backend() != Backend::Cuda {
            return Err(Error::Unsupported("NCCL needs a GPU".into()));
        }
        let world = rank.communicator.group();
        let (library, version) = world.vote("load NCCL", load())?;
        if rank.runtime.topology().shares_gpu() {
            if version < FIRST_TO_SHARE_A_GPU && for_speed {
                let why = "before 2.30.3, NCCL can join ranks on one GPU only through sockets";
                return Err(Error::Unsupported(why.into()));
            }
            share_the_gpu(rank, version);
        }

        let (mut id, mut communicator) = (UniqueId([0; 128]), ptr::null_mut());
        let (size, number) = (world.size() as c_int, world.rank() as c_int);
        // SAFETY: the types are those of nccl.h, and the pointers are to live locals.
        unsafe {
            let made = if number == 0 {
                call!(library, ncclGetUniqueId(&mut id => *mut UniqueId))
            } else {
                Ok(())
            };
            world.vote("create NCCL's id", made)?;
            let ids = world.host_all_gather(id.0.to_vec())?;
            id.0.copy_from_slice(&ids[0]);
            let started = call!(library, ncclCommInitRank(
                &mut communicator => *mut Handle, size => c_int, id => UniqueId, number => c_int
            ));
            world.vote("initialise NCCL", started)?;
            let all_reduce =
                library.get(b"ncclAllReduce").map_err(|e| Error::Unsupported(e.to_string()))?;
            Ok(Self { rank, library, all_reduce: *all_reduce, communicator, version })
        }
    }

    pub fn version(&self) -> String {
        format!("{}.{}.{}", self.version / 10_000, self.version / 100 % 100, self.version % 100)
    }

    /// Memory on which NCCL uses its symmetric kernels. Collective.
    pub fn window(&self, bytes: usize) -> Result<DeviceSlice<'static, u8>> {
        if self.version < FIRST_WITH_WINDOWS {
            return Err(Error::Unsupported("symmetric windows need NCCL 2.27".into()));
        }
        let (world, bytes) =
            (self.rank.communicator.group(), bytes.next_multiple_of(WINDOW_ALIGNMENT));
        let (mut address, mut window) = (0, ptr::null_mut());
        // SAFETY: the types are those of nccl.h, and the memory is never freed.
        unsafe {
            let allocated =
                call!(self.library, ncclMemAlloc(&mut address => *mut u64, bytes => usize));
            world.vote("allocate for NCCL", allocated)?;
            let registered = call!(self.library, ncclCommWindowRegister(
                self.communicator => Handle, address => u64, bytes => usize,
                &mut window => *mut Handle, SYMMETRIC_WINDOW => c_int
            ));
            // NCCL reports success without a window where it has no symmetric support.
            let missing = || Error::Unsupported("NCCL offers no symmetric windows here".into());
            let present =
                registered.and_then(|()| if window.is_null() { Err(missing()) } else { Ok(()) });
            world.vote("register a window with NCCL", present)?;
            DeviceSlice::from_raw(address, bytes)
        }
    }
}

fn load() -> Result<(&'static libloading::Library, c_int)> {
    let path =
        locate::NCCL_LIBRARY.find().map_err(|missing| Error::Unsupported(missing.to_string()))?;
    let mut version = 0;
    // SAFETY: the file is NCCL. It is never unloaded, because it starts threads.
    unsafe {
        let library =
            libloading::Library::new(path).map_err(|e| Error::Unsupported(e.to_string()))?;
        let library = &*Box::leak(Box::new(library));
        call!(library, ncclGetVersion(&mut version => *mut c_int))?;
        Ok((library, version))
    }
}

/// The settings under which NCCL runs several ranks on one GPU. The user's own values win.
fn share_the_gpu(rank: &Rank, version: c_int) {
    let world = rank.communicator.group();
    let ranks = rank.runtime.topology().ranks();
    // Across domains symheap takes only half of its share, which is no reason to hold NCCL back.
    let share = match rank.runtime.topology().domains() {
        1 => rank.communicator.max_blocks(),
        _ => ranks[0].device.multiprocessors,
    };
    // With more blocks than this it hangs.
    let blocks = (112 / world.size() as u32).clamp(1, share);
    let mut settings = vec![
        ("NCCL_MAX_CTAS", blocks.to_string()),
        // For sends and receives, it would round that up to a power of two.
        ("NCCL_MAX_P2P_NCHANNELS", (1_u32 << blocks.ilog2()).to_string()),
        match version >= FIRST_TO_SHARE_A_GPU {
            true => ("NCCL_MULTI_RANK_GPU_ENABLE", "1".into()),
            false => ("NCCL_HOSTID", format!("rank{}", world.rank())),
        },
    ];
    if ranks.iter().all(|other| other.host == ranks[0].host) {
        settings.extend([("NCCL_SOCKET_IFNAME", "lo".into()), ("NCCL_IB_DISABLE", "1".into())]);
    }
    for (name, value) in settings.into_iter().filter(|(name, _)| env::var_os(name).is_none()) {
        // SAFETY: the other threads of this process read the environment only while they start.
        unsafe { env::set_var(name, value) };
    }
}

/// `ncclDataType_t`; without a type, bytes.
fn data_type(dtype: Option<Dtype>) -> c_int {
    match dtype {
        Some(Dtype::Int8) => 0,
        Some(Dtype::Int32) => 2,
        Some(Dtype::Uint32) => 3,
        Some(Dtype::Int64) => 4,
        Some(Dtype::Uint64) => 5,
        Some(Dtype::Fp16) => 6,
        Some(Dtype::Fp32) => 7,
        Some(Dtype::Fp64) => 8,
        Some(Dtype::Bf16) => 9,
        _ => 1,
    }
}

/// `ncclRedOp_t`.
fn operator(reduction: Reduction) -> c_int {
    match reduction {
        Reduction::Prod => 1,
        Reduction::Max => 2,
        Reduction::Min => 3,
        Reduction::Avg => 4,
        _ => SUM,
    }
}

impl Nccl<'_> {
    pub fn all_gather(&self, input: DeviceSlice<u8>, output: DeviceSlice<u8>) -> Result<()> {
        let output = output.slice(..input.len() * self.rank.communicator.group().size())?;
        // SAFETY: the types are those of nccl.h, and the output has room for every rank's input.
        unsafe {
            call!(self.library, ncclAllGather(
                input.address() => u64, output.address() => u64, input.len() => usize, data_type(None) => c_int,
                self.communicator => Handle, self.rank.stream.as_raw() => Handle
            ))
        }
    }

    pub fn reduce_scatter(&self, input: DeviceSlice<u8>, output: Tensor) -> Result<()> {
        let input =
            input.slice(..output.as_bytes().len() * self.rank.communicator.group().size())?;
        // SAFETY: the types are those of nccl.h, and the input has a slice for every rank.
        unsafe {
            call!(self.library, ncclReduceScatter(
                input.address() => u64, output.as_bytes().address() => u64, output.count() => usize,
                data_type(Some(output.dtype())) => c_int, SUM => c_int,
                self.communicator => Handle, self.rank.stream.as_raw() => Handle
            ))
        }
    }
}

impl Nccl<'_> {
    /// For each of `slices`, a send and a receive of `bytes`, as (address, peer). All are one group.
    fn exchange(
        &self,
        bytes: usize,
        slices: impl Iterator<Item = [(u64, usize); 2]>,
    ) -> Result<()> {
        let (library, stream, of_bytes) =
            (self.library, self.rank.stream.as_raw(), data_type(None));
        // SAFETY: the types are those of nccl.h, and the caller's addresses each have that many bytes.
        unsafe {
            call!(library, ncclGroupStart())?;
            for [(from, receiver), (to, sender)] in slices {
                call!(library, ncclSend(
                    from => u64, bytes => usize, of_bytes => c_int, receiver as c_int => c_int,
                    self.communicator => Handle, stream => Handle
                ))?;
                call!(library, ncclRecv(
                    to => u64, bytes => usize, of_bytes => c_int, sender as c_int => c_int,
                    self.communicator => Handle, stream => Handle
                ))?;
            }
            call!(library, ncclGroupEnd())
        }
    }
}

impl Library for Nccl<'_> {
    fn has_every_collective(&self) -> bool {
        true
    }

    fn issue(&self, trial: &Trial) -> Result<()> {
        let (library, communicator, stream) =
            (self.library, self.communicator, self.rank.stream.as_raw());
        let [from, to] = [trial.input, trial.output].map(|tensor| tensor.as_bytes().address());
        let (count, dtype) = (trial.count, data_type(Some(trial.input.dtype())));
        let (operator, root) =
            (operator(trial.collective.reduction), trial.collective.root as c_int);
        let (world, bytes) = (self.rank.communicator.group(), count * trial.input.dtype().size());
        let (rank, ranks) = (world.rank(), world.size());
        // SAFETY: the types are those of nccl.h, and a trial's operands have the slices of its kind.
        unsafe {
            match trial.collective.kind {
                Kind::AllReduce => {
                    let status =
                        (self.all_reduce)(from, to, count, dtype, operator, communicator, stream);
                    check(library, "ncclAllReduce", status)
                }
                Kind::AllGather => self.all_gather(trial.input.as_bytes(), trial.output.as_bytes()),
                Kind::ReduceScatter => call!(library, ncclReduceScatter(
                    from => u64, to => u64, count => usize, dtype => c_int, operator => c_int,
                    communicator => Handle, stream => Handle
                )),
                Kind::Broadcast => call!(library, ncclBroadcast(
                    from => u64, to => u64, count => usize, dtype => c_int, root => c_int,
                    communicator => Handle, stream => Handle
                )),
                Kind::Reduce => call!(library, ncclReduce(
                    from => u64, to => u64, count => usize, dtype => c_int, operator => c_int,
                    root => c_int, communicator => Handle, stream => Handle
                )),
                Kind::SendRecv => {
                    let ring = [(from, (rank + 1) % ranks), (to, (rank + ranks - 1) % ranks)];
                    self.exchange(bytes, [ring].into_iter())
                }
                Kind::AllToAll | Kind::AllToAllV => {
                    let with = |peer| [from, to].map(|start| (start + (peer * bytes) as u64, peer));
                    self.exchange(bytes, (0..ranks).map(with))
                }
            }
        }
    }

    fn all_reduce(&self, input: Tensor, output: Tensor) -> Result<()> {
        let (from, to) = (input.as_bytes().address(), output.as_bytes().address());
        let (count, stream) = (input.count().min(output.count()), self.rank.stream.as_raw());
        let dtype = data_type(Some(input.dtype()));
        // SAFETY: both operands hold `count` elements, and outlive queued work.
        let status =
            unsafe { (self.all_reduce)(from, to, count, dtype, SUM, self.communicator, stream) };
        check(self.library, "ncclAllReduce", status)
    }
}
