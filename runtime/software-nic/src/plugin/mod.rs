//! The functions that NVSHMEM calls. Each returns 0, or says why it failed and returns 1.

mod abi;
mod port;

use std::{
    ffi::{c_int, c_void},
    thread,
    time::Duration,
};

use abi::{
    AtomicSize, AtomicTarget, AtomicVerb, Memory, Operations, Registration, TransferSize,
    TransferVerb, Transport, atomic, transfer,
};
use anyhow::{Context, Result, bail, ensure};
use parking_lot::Mutex;
use port::Port;

use crate::{
    Chunk, HEAP_SPAN, MeetingPlace,
    export::Allocation,
    nccl,
    options::Personality,
    ring::{MOST_HEAP_BYTES, Work},
};

/// symheap looks for this symbol, so that it never takes the rig for a real transport.
#[unsafe(no_mangle)]
static symheap_software_nic: u8 = 1;

/// The plug-in's entry.
#[unsafe(no_mangle)]
extern "C" fn nvshmemt_init(
    transport: &mut *mut Transport,
    _driver: *const c_void,
    version: c_int,
) -> c_int {
    status(|| {
        ensure!(version / 100 == abi::VERSION / 100, "it works only with NVSHMEM 3.4");
        let is_ibrc = MeetingPlace::find()?.options()?.personality == Personality::Ibrc;
        *transport = Box::into_raw(Box::new(Transport::new(Operations {
            can_reach_peer,
            connect,
            register,
            release,
            finalize: Some(finalize),
            show_info,
            progress: Some(progress),
            transfer,
            atomic,
            fence: Some(fence),
            quiet: Some(quiet),
            make_visible: None,
            make_visible_at_target: is_ibrc.then_some(make_visible),
            share_with_device: None,
        })));
        Ok(())
    })
}

fn status(work: impl FnOnce() -> Result<()>) -> c_int {
    work().map_err(|error| eprintln!("error: the software NIC failed: {error:#}")).is_err().into()
}

/// # Safety
/// `transport` must be one that NVSHMEM has connected, and has not finalised.
unsafe fn with_port(
    transport: *mut Transport,
    work: impl FnOnce(&mut Port) -> Result<()>,
) -> c_int {
    // SAFETY: the caller's promise. The lock is for puts that the host makes beside the proxy thread.
    let port = unsafe { &*(*transport).state.cast::<Mutex<Port>>() };
    status(|| work(&mut port.lock()))
}

extern "C" fn can_reach_peer(reach: &mut c_int, _: *const c_void, _: *mut Transport) -> c_int {
    *reach = abi::REACHED_BY_CPU;
    0
}

unsafe extern "C" fn connect(transport: *mut Transport, _: *const c_int, _: c_int) -> c_int {
    // SAFETY: NVSHMEM passes our transport, and has not started its proxy thread.
    let transport = unsafe { &mut *transport };
    status(|| {
        let place = MeetingPlace::find()?;
        let options = place.options()?;
        ensure!(transport.pes as u32 == options.ranks, "the job must use all the ranks");
        let rank = MeetingPlace::own_rank()?;
        let rings = place.rings(&options)?;
        let port = Port::new(options, rings, transport.pe as usize, rank);
        transport.state = Box::into_raw(Box::new(Mutex::new(port))).cast();
        Ok(())
    })
}

unsafe extern "C" fn finalize(transport: *mut Transport) -> c_int {
    // SAFETY: both boxes are ours, and NVSHMEM uses neither again.
    unsafe {
        let Transport { state, pes, .. } = *transport;
        let mut outcome = 0;
        if !state.is_null() {
            // Peers may still be waiting for the signals of NVSHMEM's last barrier.
            outcome =
                with_port(transport, |port| (0..pes).try_for_each(|pe| port.complete(pe as _)));
            drop(Box::from_raw(state.cast::<Mutex<Port>>()));
        }
        drop(Box::from_raw(transport));
        outcome
    }
}

/// Has the card map the allocation that holds `bytes` at `start`.
unsafe extern "C" fn register(
    registration: *mut Registration,
    start: u64,
    bytes: u64,
    transport: *mut Transport,
    is_private: bool,
) -> c_int {
    // SAFETY: NVSHMEM passes our transport, and room for a registration.
    let Transport { heap_base, pe, .. } = unsafe {
        registration.write(Registration { heap_base: (*transport).heap_base, start, bytes });
        &*transport
    };
    status(|| {
        ensure!(!is_private, "it carries only the symmetric heap");
        let Allocation { start: base, bytes, memory } =
            Allocation::export(start).context("cannot export the heap")?;
        ensure!(
            base - heap_base + bytes <= MOST_HEAP_BYTES,
            "the heap is above {MOST_HEAP_BYTES} bytes"
        );
        let address = *pe as u64 * HEAP_SPAN + (base - heap_base);
        MeetingPlace::find()?.offer(Chunk { address, bytes }, &memory)
    })
}

/// The card keeps its mappings, since a peer's last signal may still be on its way to them.
extern "C" fn release(_: *mut Registration, _: *mut Transport) -> c_int {
    0
}

extern "C" fn show_info(_: *mut Transport, _style: c_int) -> c_int {
    0
}

/// The card writes through the GPU's own cache, so only the round trip is left to imitate.
extern "C" fn make_visible(_: *mut Transport) -> c_int {
    0
}

/// The card's address for `bytes` of `memory` on `pe`. A stray one would fault every client of MPS.
fn on_card(pe: c_int, memory: &Memory, bytes: u64) -> Result<u64> {
    // SAFETY: NVSHMEM passes null, or what `register` wrote on that PE.
    let registration = unsafe { memory.registration.as_ref() }.copied();
    let Registration { heap_base, start, bytes: length } =
        registration.context("a transfer's memory is outside the symmetric heap")?;
    let address = memory.address as u64;
    ensure!(start <= address && address + bytes <= start + length, "a transfer leaves the heap");
    Ok(pe as u64 * HEAP_SPAN + (address - heap_base))
}

unsafe extern "C" fn transfer(
    transport: *mut Transport,
    pe: c_int,
    verb: TransferVerb,
    remote: &Memory,
    local: &Memory,
    size: TransferSize,
    is_proxy: c_int,
) -> c_int {
    // SAFETY: NVSHMEM passes our transport.
    let own = unsafe { (*transport).pe };
    let (peer, bytes) = (pe as usize, size.elements as u64 * size.element_bytes as u64);
    let send = |port: &mut Port| {
        let there = on_card(pe, remote, bytes)?;
        match verb.operation {
            transfer::PUT => {
                let from = on_card(own, local, bytes)?;
                port.put(peer, Work::Copy { to: there, from, bytes }, bytes)
            }
            transfer::PUT_VALUE if bytes <= 8 => {
                let mut value = [0; 8];
                // SAFETY: the source of such a put is one value in host memory.
                unsafe { local.address.copy_to(value.as_mut_ptr(), bytes as usize) };
                let value = u64::from_le_bytes(value);
                port.put(peer, Work::Store { to: there, value, bytes }, bytes)
            }
            transfer::GET | transfer::GET_VALUE => {
                let to = on_card(own, local, bytes)?;
                port.get(peer, Work::Copy { to, from: there, bytes }, bytes)
            }
            other => bail!("it has no transfer number {other}"),
        }?;
        if is_proxy == 0 && verb.is_nonblocking == 0 { port.complete(peer) } else { Ok(()) }
    };
    // SAFETY: NVSHMEM passes our transport.
    unsafe { with_port(transport, send) }
}

unsafe extern "C" fn atomic(
    transport: *mut Transport,
    pe: c_int,
    _fetched: *mut c_void,
    verb: AtomicVerb,
    target: &AtomicTarget,
    size: AtomicSize,
    _is_proxy: c_int,
) -> c_int {
    let (value, bytes) = (target.value, size.bytes as u64);
    let send = |port: &mut Port| {
        let to = on_card(pe, &target.memory, bytes)?;
        let work = match verb.operation {
            atomic::SET | atomic::SIGNAL | atomic::SIGNAL_SET => Work::Store { to, value, bytes },
            atomic::ADD | atomic::SIGNAL_ADD => Work::Add { to, value, bytes },
            other => bail!("it has no atomic number {other}, only set and add"),
        };
        port.signal(pe as usize, work)
    };
    // SAFETY: NVSHMEM passes our transport.
    unsafe { with_port(transport, send) }
}

unsafe extern "C" fn fence(transport: *mut Transport, pe: c_int, _is_proxy: c_int) -> c_int {
    // SAFETY: NVSHMEM passes our transport.
    unsafe { with_port(transport, |port| port.fence(pe as usize)) }
}

unsafe extern "C" fn quiet(transport: *mut Transport, pe: c_int, _is_proxy: c_int) -> c_int {
    // SAFETY: NVSHMEM passes our transport.
    unsafe { with_port(transport, |port| port.quiet(pe as usize)) }
}

unsafe extern "C" fn progress(transport: *mut Transport) -> c_int {
    // While NCCL is timed, its own proxy thread needs this one's core.
    if nccl::has_worked() {
        thread::sleep(Duration::from_millis(1));
    }
    // SAFETY: NVSHMEM passes our transport.
    unsafe { with_port(transport, Port::progress) }
}
