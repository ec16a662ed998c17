//! The host's side of a communicator's device state: its counters, its deadline and its failure.

use std::{mem::offset_of, sync::atomic::Ordering};

use symheap_kernels::abi::{Counters, MAX_BLOCKS, Phase, Status, USER_KERNEL_CALL, Watch};

use crate::{DeviceBuffer, Error, ExpiredWait, Group, Result, memory::Mapped};

/// The counters of each block, then the poison word.
const POISON_SLOT: usize = MAX_BLOCKS as usize;

pub(crate) struct Monitor {
    group: Group,
    device_state: DeviceBuffer<Counters>,
    status: Mapped,
}

impl Monitor {
    pub fn new(group: &Group, start_epoch: u64) -> Result<Self> {
        let context = group.context();
        let status = Mapped::new(context, size_of::<Status>())?;
        let timeout_ns = context.timeout.as_nanos().try_into().unwrap_or(u64::MAX);
        status.word(offset_of!(Status, timeout_ns)).store(timeout_ns, Ordering::Relaxed);

        let mut state = vec![Counters { call: 0, epoch: start_epoch }; POISON_SLOT];
        state.push(bytemuck::Zeroable::zeroed());
        let device_state = DeviceBuffer::new(context, state.len())?;
        let monitor = Self { group: group.clone(), device_state, status };
        // SAFETY: the buffer has the length of `state`.
        unsafe { context.service.upload(monitor.counters(), bytemuck::cast_slice(&state)) }?;
        Ok(monitor)
    }

    pub fn counters(&self) -> u64 {
        self.device_state.as_slice().address()
    }

    pub fn watch(&self) -> Watch {
        let poison = self.counters() + (POISON_SLOT * size_of::<Counters>()) as u64;
        Watch { poison, status: self.status.address() }
    }

    pub fn abort(&self) {
        self.status.word(offset_of!(Status, abort)).store(1, Ordering::Release);
    }

    /// Makes every later kernel return at once.
    pub fn poison(&self) -> Result<()> {
        let context = self.group.context();
        // SAFETY: the word is in `device_state`.
        unsafe { context.service.upload(self.watch().poison, &u64::MAX.to_ne_bytes()) }
    }

    pub fn error(&self) -> Option<Error> {
        let read = |offset| self.status.word(offset).load(Ordering::Acquire);
        if read(offset_of!(Status, abort)) != 0 {
            return Some(Error::Aborted);
        }
        if read(offset_of!(Status, expired)) == 0 {
            return None;
        }
        let phase = Phase::ALL.get(read(offset_of!(Status, phase)) as usize);
        let peer = read(offset_of!(Status, peer)) as usize;
        let in_group = match phase {
            Some(Phase::Network) => self.group.rail().ok().and_then(|rail| rail.get(peer).copied()),
            _ => self.group.rank_of_neighbour(peer),
        };
        Some(Error::Timeout(ExpiredWait {
            rank: self.group.rank(),
            peer: in_group.unwrap_or(peer),
            call: Some(read(offset_of!(Status, call))).filter(|&call| call != USER_KERNEL_CALL),
            phase: phase.map_or("user", |phase| phase.name()).into(),
            block: read(offset_of!(Status, block)) as u32,
            expected: read(offset_of!(Status, expected)),
            seen: read(offset_of!(Status, seen)),
        }))
    }
}
