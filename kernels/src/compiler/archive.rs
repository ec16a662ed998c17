//! What an archive of device code was built for, by the headers of its fat binaries.
//!
//! nvJitLink cannot be asked. Where machine code is missing it reports undefined symbols, or first
//! spends minutes on the archive's PTX. NVIDIA does not document these headers, so an archive in
//! which none is recognised counts as unknown, never as unusable.

use std::{fs, io, iter, path::Path};

use bytemuck::{AnyBitPattern, try_pod_read_unaligned};

use super::target::FIRST_BLACKWELL;

/// A magic number and the format's version.
const FAT_BINARY_MARK: [u8; 6] = [0x50, 0xed, 0x55, 0xba, 1, 0];
const PTX: u16 = 1;
const CUBIN: u16 = 2;

#[derive(AnyBitPattern, Clone, Copy)]
#[repr(C)]
struct FatBinaryHeader {
    _mark: [u8; 6],
    header_bytes: u16,
    body_bytes: u64,
}

#[derive(AnyBitPattern, Clone, Copy, Debug)]
#[repr(C)]
struct ImageHeader {
    kind: u16,
    _unused: u16,
    header_bytes: u32,
    body_bytes: u64,
    _more_unused: u64,
    /// The version of PTX, or of the cubin's format.
    minor: u16,
    major: u16,
    sm: u32,
}

#[derive(Debug)]
pub(super) struct Archive {
    images: Vec<ImageHeader>,
}

impl Archive {
    pub fn read(path: &Path) -> io::Result<Self> {
        fs::read(path).map(|bytes| Self::parse(&bytes))
    }

    fn parse(bytes: &[u8]) -> Self {
        let starts = (0..bytes.len()).map(|at| &bytes[at..]);
        let marked = starts.filter(|rest| rest.starts_with(&FAT_BINARY_MARK));
        Self { images: marked.filter_map(body_of_fat_binary).flat_map(images).collect() }
    }

    /// The architectures for which it has machine code, in ascending order.
    pub fn architectures(&self) -> Option<Vec<u32>> {
        let cubins = self.images.iter().filter(|image| image.kind == CUBIN);
        let mut all: Vec<_> = cubins.map(|image| image.sm).collect();
        all.sort_unstable();
        all.dedup();
        (!all.is_empty()).then_some(all)
    }

    /// The major version of CUDA that it needs at least.
    pub fn cuda_major(&self) -> u32 {
        // CUDA 13 brought PTX 9, and gave older GPUs the format of Blackwell's cubins.
        let is_of_cuda_13 = |image: &ImageHeader| match image.kind {
            PTX => image.major >= 9,
            CUBIN => image.sm < FIRST_BLACKWELL && (image.major, image.minor) >= (1, 8),
            _ => false,
        };
        if self.images.iter().any(is_of_cuda_13) { 13 } else { 12 }
    }
}

fn header<T: AnyBitPattern>(bytes: &[u8]) -> Option<T> {
    try_pod_read_unaligned(bytes.get(..size_of::<T>())?).ok()
}

fn body_of_fat_binary(bytes: &[u8]) -> Option<&[u8]> {
    let FatBinaryHeader { header_bytes, body_bytes, .. } = header(bytes)?;
    bytes.get(header_bytes.into()..)?.get(..body_bytes as usize)
}

fn images(mut body: &[u8]) -> impl Iterator<Item = ImageHeader> {
    iter::from_fn(move || {
        let image: ImageHeader = header(body)?;
        let header_bytes = image.header_bytes as usize;
        body = body.get(header_bytes..)?.get(image.body_bytes as usize..)?;
        (header_bytes >= size_of::<ImageHeader>()).then_some(image)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn damaged_headers_leave_an_archive_unknown() {
        let claiming = |body_bytes: u64| {
            [&FAT_BINARY_MARK[..], &16u16.to_le_bytes(), &body_bytes.to_le_bytes(), &[0; 64]]
                .concat()
        };
        for bytes in [FAT_BINARY_MARK.to_vec(), claiming(64), claiming(u64::MAX)] {
            assert_eq!(Archive::parse(&bytes).architectures(), None);
        }
    }
}
