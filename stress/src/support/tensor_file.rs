//! Tensors in safetensors files.

use std::{fs::File, io, path::Path};

use memmap2::Mmap;
use safetensors::{SafeTensors, tensor::TensorView};
use symheap::Dtype;

use super::{
    failure::{Failure, Outcome},
    files,
};

const TYPES: [(Dtype, safetensors::Dtype); 10] = [
    (Dtype::Bf16, safetensors::Dtype::BF16),
    (Dtype::Fp16, safetensors::Dtype::F16),
    (Dtype::Fp32, safetensors::Dtype::F32),
    (Dtype::Fp64, safetensors::Dtype::F64),
    (Dtype::Int8, safetensors::Dtype::I8),
    (Dtype::Uint8, safetensors::Dtype::U8),
    (Dtype::Int32, safetensors::Dtype::I32),
    (Dtype::Uint32, safetensors::Dtype::U32),
    (Dtype::Int64, safetensors::Dtype::I64),
    (Dtype::Uint64, safetensors::Dtype::U64),
];

/// A file that is mapped, so that each rank reads only what it needs.
pub struct TensorFile<'a> {
    path: &'a Path,
    bytes: Mmap,
}

pub struct HostTensor<'a> {
    pub dtype: Dtype,
    pub shape: Vec<usize>,
    pub bytes: &'a [u8],
}

impl<'a> TensorFile<'a> {
    pub fn open(path: &'a Path) -> Outcome<Self> {
        let map = || {
            // Opening a pipe would wait for a writer.
            if !path.metadata()?.is_file() {
                return Err(io::Error::new(
                    io::ErrorKind::InvalidInput,
                    "it is not a regular file",
                ));
            }
            // SAFETY: we only read, and accept garbage if someone rewrites the file meanwhile.
            unsafe { Mmap::map(&File::open(path)?) }
        };
        Ok(Self { path, bytes: map().map_err(Failure::cannot("read", path))? })
    }

    pub fn has(&self, name: &str) -> bool {
        SafeTensors::deserialize(&self.bytes).is_ok_and(|file| file.tensor(name).is_ok())
    }

    pub fn tensor(&self, name: &str) -> Outcome<HostTensor<'_>> {
        let file = (SafeTensors::deserialize(&self.bytes))
            .map_err(|cause| self.bad(format!("it is not a whole safetensors file ({cause})")))?;
        let view = file.tensor(name).map_err(|_| {
            let mut names = file.names();
            names.sort_unstable();
            self.bad(format!("it has no tensor called `{name}`, only {names:?}"))
        })?;
        let (dtype, _) =
            TYPES.into_iter().find(|&(_, stored)| stored == view.dtype()).ok_or_else(|| {
                let known = TYPES.map(|(_, stored)| stored.to_string()).join(", ");
                self.bad(format!("`{name}` is {}, but must be one of {known}", view.dtype()))
            })?;
        Ok(HostTensor { dtype, shape: view.shape().into(), bytes: view.data() })
    }

    /// An error about this file's contents.
    pub fn bad(&self, why: String) -> Failure {
        Failure::Usage(format!("{}: {why}", self.path.display()))
    }
}

/// A tensor to write. Without a type it is raw bytes.
pub struct Entry<'a> {
    pub name: &'static str,
    pub dtype: Option<Dtype>,
    pub shape: Vec<usize>,
    pub bytes: &'a [u8],
}

/// Writes a file, whole or not at all.
pub fn write(path: &Path, entries: &[Entry]) -> Outcome {
    let views = entries.iter().map(|entry| {
        let found = TYPES.into_iter().find(|&(own, _)| Some(own) == entry.dtype);
        let stored = found.map_or(safetensors::Dtype::U8, |(_, stored)| stored);
        TensorView::new(stored, entry.shape.clone(), entry.bytes).map(|view| (entry.name, view))
    });
    let file = (views.collect::<Result<Vec<_>, _>>())
        .and_then(|views| safetensors::serialize(views, None))
        .map_err(|cause| Failure::Usage(format!("cannot encode {}: {cause}", path.display())))?;
    files::write_atomically(path, &file)
}
