//! A network plug-in for NCCL over the same card, so that the two libraries can be compared.
//!
//! It has version 8 of NCCL's interface, which 2.20 and later take. A host has one NIC for each of
//! its ranks. The wire's faults and personalities are NVSHMEM's alone.

mod link;
mod memory;

use std::{
    ffi::{CString, c_char, c_int, c_ulong, c_void},
    ptr::{self, NonNull},
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
};

use anyhow::{Context, Result, ensure};
use link::{Link, Request, Sender, Source};
use memory::{Mapped, Mappings};
use parking_lot::Mutex;

use crate::MeetingPlace;

const SYSTEM_ERROR: c_int = 2;
const LOG_WARNING: c_int = 2;
const HOST_MEMORY: c_int = 1;
const DEVICE_MEMORY: c_int = 2;
/// What one ring of the card carries.
const MEGABITS_A_SECOND: c_int = 272_000;

type Logger = unsafe extern "C" fn(c_int, c_ulong, *const c_char, c_int, *const c_char, ...);
/// A rank's PE, and the number of its link.
type LinkName = [u64; 2];
/// None for memory on the host.
type Registration = Option<Arc<Mapped>>;
/// NCCL holds what it is given as plain pointers, and null stands for "not yet".
type Given<T> = *mut Option<Box<T>>;

struct Nic {
    place: MeetingPlace,
    sender: Sender,
    rails: usize,
    mappings: Mutex<Mappings>,
    links: AtomicU64,
}

struct Outgoing {
    link: Arc<Link>,
    ring: usize,
}

static LOGGER: OnceLock<Logger> = OnceLock::new();
static NIC: OnceLock<Nic> = OnceLock::new();
static HAS_WORKED: AtomicBool = AtomicBool::new(false);

/// Whether NCCL has waited for a message since this was last asked.
pub(crate) fn has_worked() -> bool {
    HAS_WORKED.load(Relaxed) && HAS_WORKED.swap(false, Relaxed)
}

#[repr(C)]
struct Properties {
    name: *const c_char,
    pci_path: *const c_char,
    guid: u64,
    memory_kinds: c_int,
    is_registration_global: c_int,
    megabits_a_second: c_int,
    port: c_int,
    latency_us: f32,
    most_links: c_int,
    most_grouped_receives: c_int,
    offload_kind: c_int,
    offload_version: c_int,
}

/// The name, and then the functions in NCCL's order.
#[repr(transparent)]
struct Interface([*const (); 19]);

// SAFETY: it points only to constants.
unsafe impl Sync for Interface {}

#[unsafe(no_mangle)]
#[allow(non_upper_case_globals, reason = "NCCL looks for this name")]
static ncclNetPlugin_v8: Interface = Interface([
    c"software_nic".as_ptr().cast(),
    init as _,
    devices as _,
    properties as _,
    listen as _,
    connect as _,
    accept as _,
    register as _,
    ptr::null(), // dma-buf
    deregister as _,
    send as _,
    receive as _,
    flush as _,
    test as _,
    close::<Outgoing> as _,
    close::<Arc<Link>> as _,
    close::<Arc<Link>> as _,
    ptr::null(), // offload to the GPU, as is the next
    ptr::null(),
]);

/// NCCL expects some registrations to fail, so it decides what is worth showing.
fn status(work: impl FnOnce() -> Result<()>) -> c_int {
    let Err(error) = work() else { return 0 };
    if let (Some(log), Ok(text)) = (LOGGER.get(), CString::new(format!("{error:#}"))) {
        // SAFETY: the format takes one string.
        unsafe { log(LOG_WARNING, !0, c"software NIC".as_ptr(), 0, c"%s".as_ptr(), text.as_ptr()) };
    }
    SYSTEM_ERROR
}

fn with_nic(work: impl FnOnce(&Nic) -> Result<()>) -> c_int {
    status(|| work(NIC.get().context("the plug-in has not started")?))
}

/// # Safety
/// `to` must be valid for a write.
unsafe fn give<T>(to: Given<T>, value: Option<T>) {
    // SAFETY: the caller's promise. What was there is not ours to drop.
    unsafe { to.write(value.map(Box::new)) }
}

extern "C" fn init(logger: Option<Logger>) -> c_int {
    let _ = logger.map(|logger| LOGGER.set(logger));
    status(|| {
        let place = MeetingPlace::find()?;
        let (options, rank) = (place.options()?, MeetingPlace::own_rank()?);
        let rings = place.rings(&options)?;
        ensure!(rings.iter().any(|ring| ring.rank.load(Relaxed) > 0), "start NVSHMEM before NCCL");
        let pe = rings.iter().position(|ring| ring.rank.load(Relaxed) == rank);
        let sender = Sender::new(rings, pe.context("this rank has no ring")?);
        let (rails, mappings) = (options.rails() as usize, Mutex::default());
        let _ = NIC.set(Nic { place, sender, rails, mappings, links: 0.into() });
        Ok(())
    })
}

unsafe extern "C" fn devices(count: *mut c_int) -> c_int {
    with_nic(|nic| {
        // SAFETY: NCCL passes room for it.
        unsafe { count.write(nic.rails as c_int) };
        Ok(())
    })
}

unsafe extern "C" fn properties(device: c_int, to: *mut Properties) -> c_int {
    // NCCL tells NICs apart by name, and keeps the pointer.
    let name = CString::new(format!("software_nic{device}")).unwrap_or_default().into_raw();
    let own = Properties {
        name,
        pci_path: ptr::null(),
        guid: device as u64,
        memory_kinds: HOST_MEMORY | DEVICE_MEMORY,
        is_registration_global: 1,
        megabits_a_second: MEGABITS_A_SECOND,
        port: 1,
        latency_us: 0.0,
        most_links: 1 << 16,
        most_grouped_receives: 1,
        offload_kind: 0,
        offload_version: 0,
    };
    // SAFETY: NCCL passes room for them.
    unsafe { to.write(own) };
    0
}

unsafe extern "C" fn listen(_device: c_int, name: *mut LinkName, to: Given<Arc<Link>>) -> c_int {
    with_nic(|nic| {
        let own = [nic.sender.pe as u64, nic.links.fetch_add(1, Relaxed)];
        let link = Link::over(&nic.place.link_file(own)?)?;
        // SAFETY: NCCL passes 128 bytes for the name, and room for a pointer.
        unsafe {
            name.write_unaligned(own);
            give(to, Some(link));
        }
        Ok(())
    })
}

unsafe extern "C" fn connect(
    device: c_int,
    name: *const LinkName,
    to: Given<Outgoing>,
    _offload: *mut c_void,
) -> c_int {
    with_nic(|nic| {
        // SAFETY: NCCL passes what `listen` wrote.
        let link = Link::over(&nic.place.link_file(unsafe { name.read_unaligned() })?)?;
        // PEs go host by host.
        let ring = nic.sender.pe / nic.rails * nic.rails + device as usize % nic.rails;
        // SAFETY: NCCL passes room for a pointer.
        unsafe { give(to, Some(Outgoing { link, ring })) };
        Ok(())
    })
}

unsafe extern "C" fn accept(
    link: &Arc<Link>,
    to: Given<Arc<Link>>,
    _offload: *mut c_void,
) -> c_int {
    // SAFETY: NCCL passes room for a pointer.
    unsafe { give(to, Some(link.clone())) };
    0
}

extern "C" fn close<T>(_given: Option<Box<T>>) -> c_int {
    0
}

unsafe extern "C" fn register(
    _link: *mut c_void,
    address: u64,
    bytes: u64,
    kind: c_int,
    to: Given<Registration>,
) -> c_int {
    with_nic(|nic| {
        let map = || nic.mappings.lock().holding(nic.sender.pe, address);
        let mapped = (kind == DEVICE_MEMORY).then(map).transpose()?;
        mapped.as_ref().map(|own| own.on_card(address, bytes)).transpose()?;
        // SAFETY: NCCL passes room for a pointer.
        unsafe { give(to, Some(mapped)) };
        Ok(())
    })
}

extern "C" fn deregister(_link: *mut c_void, _given: Option<Box<Registration>>) -> c_int {
    0
}

unsafe extern "C" fn send(
    Outgoing { link, ring }: &Outgoing,
    data: NonNull<u8>,
    bytes: c_int,
    _tag: c_int,
    registration: &Registration,
    to: Given<Request>,
) -> c_int {
    with_nic(|nic| {
        let (address, bytes) = (data.as_ptr() as u64, bytes as u64);
        let source = match registration {
            Some(mapped) => Source::Device { from: mapped.on_card(address, bytes)?, bytes },
            // SAFETY: NCCL leaves a message alone until it has been sent.
            None => Source::Host(unsafe { std::slice::from_raw_parts(data.as_ptr(), bytes as _) }),
        };
        // SAFETY: NCCL passes room for a pointer.
        unsafe { give(to, link.send(&nic.sender, *ring, source)?) };
        Ok(())
    })
}

/// Each of NCCL's lists has one entry, since receives are not grouped.
unsafe extern "C" fn receive(
    link: &Arc<Link>,
    _count: c_int,
    &address: &u64,
    &room: &c_int,
    _tag: *const c_int,
    &registration: &&Registration,
    to: Given<Request>,
) -> c_int {
    status(|| {
        let mapped = registration.as_ref().context("it receives only into the GPU's memory")?;
        let request = link.receive(mapped.on_card(address, room as u64)?, room as u64);
        // SAFETY: NCCL passes room for a pointer.
        unsafe { give(to, Some(request)) };
        Ok(())
    })
}

/// The card writes through the GPU's own cache.
unsafe extern "C" fn flush(
    _link: *mut c_void,
    _count: c_int,
    _data: *mut c_void,
    _sizes: *mut c_int,
    _registrations: *mut c_void,
    to: Given<Request>,
) -> c_int {
    // SAFETY: NCCL passes room for a pointer.
    unsafe { give(to, None) };
    0
}

unsafe extern "C" fn test(request: *mut Request, is_done: *mut c_int, size: *mut c_int) -> c_int {
    HAS_WORKED.store(true, Relaxed);
    with_nic(|nic| {
        // SAFETY: the request is one of ours, which NCCL forgets once it is done. It passes room for
        // the answer, and perhaps for the size.
        unsafe {
            let landed = (*request).landed(&nic.sender.rings);
            is_done.write(landed.is_some().into());
            if let Some(bytes) = landed {
                NonNull::new(size).inspect(|size| size.write(bytes as c_int));
                drop(Box::from_raw(request));
            }
        }
        Ok(())
    })
}
