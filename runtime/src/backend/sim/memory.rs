//! Simulated device memory: anonymous files, which a host's other ranks open through `/proc`.
//! They have no names, so even a killed job leaves nothing behind.

use std::{
    collections::BTreeMap,
    fs::File,
    io,
    ops::Range,
    os::{
        fd::{AsRawFd, FromRawFd},
        unix::fs::MetadataExt,
    },
};

use memmap2::MmapRaw;
use parking_lot::Mutex;

use crate::backend::Export;

struct Region {
    mapping: MmapRaw,
    /// Present in the rank that created it.
    file: Option<File>,
    /// In the others: which file it is, and how often it has been imported again.
    identity: Option<u64>,
    repeats: usize,
}

/// Where one rank sees a piece of memory.
pub(super) struct Mapping {
    pub range: Range<u64>,
    /// The same in every rank that maps the memory.
    pub file: u64,
    /// Whether this rank created it.
    pub is_owners: bool,
}

/// One rank's mappings, by address.
#[derive(Default)]
pub(super) struct Memory(Mutex<BTreeMap<u64, Region>>);

impl Memory {
    /// `bytes` of zeros, of which `sharers` ranks on this host each ask as much.
    pub fn create(&self, bytes: usize, sharers: usize) -> io::Result<u64> {
        check_fits(bytes.saturating_mul(sharers))?;
        // SAFETY: the name is a C string.
        let descriptor = unsafe { libc::memfd_create(c"symheap".as_ptr(), libc::MFD_CLOEXEC) };
        if descriptor < 0 {
            return Err(io::Error::last_os_error());
        }
        // SAFETY: the descriptor is new, and nothing else owns it.
        let file = unsafe { File::from_raw_fd(descriptor) };
        file.set_len(bytes as u64)?;
        Ok(self.keep(Region {
            mapping: MmapRaw::map_raw(&file)?,
            file: Some(file),
            identity: None,
            repeats: 0,
        }))
    }

    /// How other ranks can map the given bytes; none unless they lie in memory from `create`.
    pub fn export(&self, address: u64, bytes: usize) -> Option<Export> {
        let regions = self.0.lock();
        let (&base, region) = regions.range(..=address).next_back()?;
        let offset = address - base;
        let file =
            region.file.as_ref().filter(|_| offset as usize + bytes <= region.mapping.len())?;
        let path = format!("/proc/{}/fd/{}", std::process::id(), file.as_raw_fd());
        Some(Export { handle: path.into_bytes(), offset })
    }

    pub fn import(&self, export: &Export) -> io::Result<u64> {
        let path = String::from_utf8_lossy(&export.handle);
        let file = File::options().read(true).write(true).open(&*path)?;
        let identity = Some(file.metadata()?.ino());
        if let Some((&address, region)) =
            self.0.lock().iter_mut().find(|(_, own)| own.identity == identity)
        {
            region.repeats += 1;
            return Ok(address);
        }
        Ok(self.keep(Region {
            mapping: MmapRaw::map_raw(&file)?,
            file: None,
            identity,
            repeats: 0,
        }))
    }

    pub fn mappings(&self) -> Vec<Mapping> {
        let describe = |(&start, region): (&u64, &Region)| {
            let created =
                region.file.as_ref().and_then(|file| file.metadata().ok()).map(|own| own.ino());
            Mapping {
                range: start..start + region.mapping.len() as u64,
                file: created.or(region.identity).unwrap_or(0),
                is_owners: created.is_some(),
            }
        };
        self.0.lock().iter().map(describe).collect()
    }

    /// Whether `address` is in memory that another rank created.
    pub fn is_a_peers(&self, address: u64) -> bool {
        let regions = self.0.lock();
        let found = regions.range(..=address).next_back();
        found.is_some_and(|(base, region)| {
            region.file.is_none() && address - base < region.mapping.len() as u64
        })
    }

    #[cfg(feature = "testing")]
    pub fn bytes_mapped(&self) -> usize {
        self.0.lock().values().map(|region| region.mapping.len()).sum()
    }

    pub fn unmap(&self, address: u64) {
        let mut regions = self.0.lock();
        match regions.get_mut(&address) {
            Some(Region { repeats: repeats @ 1.., .. }) => *repeats -= 1,
            _ => drop(regions.remove(&address)),
        }
    }

    fn keep(&self, region: Region) -> u64 {
        let address = region.mapping.as_mut_ptr().expose_provenance() as u64;
        self.0.lock().insert(address, region);
        address
    }
}

/// Linux would grant more memory than it has, and kill some process when that is touched.
fn check_fits(bytes: usize) -> io::Result<()> {
    // SAFETY: `sysconf` has no preconditions.
    let memory = unsafe { libc::sysconf(libc::_SC_PHYS_PAGES) * libc::sysconf(libc::_SC_PAGESIZE) };
    if bytes as u64 <= memory as u64 {
        return Ok(());
    }
    Err(io::Error::other(format!("{bytes} bytes are needed, and this host has {memory}")))
}
