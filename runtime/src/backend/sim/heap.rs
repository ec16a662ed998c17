//! The simulator's symmetric heap: shared memory, at a different address in every rank.
//!
//! Each rank's copy is an anonymous file that its host's other ranks open through `/proc`. It has no
//! name, so even a killed job leaves nothing behind.

use std::{
    fs::File,
    io,
    os::fd::{AsRawFd, FromRawFd},
    sync::Arc,
};

use memmap2::MmapRaw;

use super::Machine;
use crate::{
    Error, Result,
    backend::{Heap, HeapRequest},
    bootstrap::Exchange,
};

pub(super) struct SimHeap {
    machine: Arc<Machine>,
    bases: Vec<Option<u64>>,
    has_switch: bool,
}

impl SimHeap {
    pub fn open(
        machine: Arc<Machine>,
        world: &Exchange,
        request: &HeapRequest,
        has_switch: bool,
    ) -> Result<Self> {
        let own_host = &request.hosts[world.index()];
        let neighbours = request.hosts.iter().filter(|host| *host == own_host).count();
        let file = super::check_fits(request.bytes.saturating_mul(neighbours))
            .and_then(|()| anonymous_file(request.bytes))
            .map_err(Error::system("create shared memory"));
        let file = world.confirm("reserve the symmetric heap", file)?;
        let path = format!("/proc/{}/fd/{}", std::process::id(), file.as_raw_fd());
        let paths = world.vote("share the symmetric heap", Ok(path))?;

        let map = |path: &String| {
            let file = File::options().read(true).write(true).open(path)?;
            MmapRaw::map_raw(&file).map(|mapping| machine.keep(mapping))
        };
        let bases: io::Result<Vec<_>> = (paths.iter().zip(request.hosts))
            .map(|(path, host)| (host == own_host).then(|| map(path)).transpose())
            .collect();
        // `file` must stay open until this vote, when every peer has mapped it.
        let bases = bases.map_err(Error::system("map a peer's shared memory"));
        let bases = world.confirm("map the symmetric heap", bases)?;
        Ok(Self { machine, bases, has_switch })
    }
}

fn anonymous_file(bytes: usize) -> io::Result<File> {
    // SAFETY: the name is a C string.
    let descriptor = unsafe { libc::memfd_create(c"symheap".as_ptr(), libc::MFD_CLOEXEC) };
    if descriptor < 0 {
        return Err(io::Error::last_os_error());
    }
    // SAFETY: the descriptor is new, and nothing else owns it.
    let file = unsafe { File::from_raw_fd(descriptor) };
    file.set_len(bytes as u64)?;
    Ok(file)
}

impl Heap for SimHeap {
    fn base_of(&self, rank: usize) -> Option<u64> {
        self.bases[rank]
    }

    fn has_multicast(&self) -> bool {
        self.has_switch
    }

    fn map_multicast(&self, members: &Exchange) -> Result<u64> {
        let bases = members.members().iter().filter_map(|&rank| self.bases[rank]).collect();
        let address = self.machine.switch.bind(bases);
        let address = address.ok_or_else(|| Error::System("the simulated switch is full".into()));
        members.confirm("map the heap for multicast", address)
    }

    fn versions(&self) -> Vec<(String, String)> {
        Vec::new()
    }

    fn close(&self) -> Result<()> {
        let mut mappings = self.machine.mappings.lock();
        for base in self.bases.iter().flatten() {
            mappings.remove(base);
        }
        Ok(())
    }
}
