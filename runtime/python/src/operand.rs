//! Reading the tensors that callers pass, through DLPack.

use std::{
    ffi::{CStr, c_int, c_void},
    mem::MaybeUninit,
    sync::OnceLock,
};

use pyo3::{ffi, intern, prelude::*, sync::PyOnceLock, types::PyType};

use crate::{
    dlpack::{
        Code, DataType, Device, PLAIN_CAPSULE, Plain, READ_ONLY, RawTensor, VERSIONED_CAPSULE,
        Versioned,
    },
    error::{Outcome, invalid},
};

/// The start of a producer's table of C functions, which describe a tensor faster than a capsule.
#[repr(C)]
struct ExchangeApi {
    version: [u32; 2],
    unused: [*const c_void; 4],
    describe: Option<Describe>,
}

type Describe = unsafe extern "C" fn(*mut ffi::PyObject, *mut RawTensor) -> c_int;

/// What `object` holds, if it is a capsule of that name.
fn content(object: &Bound<'_, PyAny>, label: &CStr) -> Option<*mut c_void> {
    // SAFETY: both take any object, and the second is reached only by such a capsule.
    unsafe {
        (ffi::PyCapsule_IsValid(object.as_ptr(), label.as_ptr()) != 0)
            .then(|| ffi::PyCapsule_GetPointer(object.as_ptr(), label.as_ptr()))
    }
}

/// How the tensors of one Python type are handled.
struct Handling<'py> {
    describe: Option<Describe>,
    /// Tells their framework that a tuple of them has been written.
    mark_written: Option<Bound<'py, PyAny>>,
}

impl<'py> Handling<'py> {
    /// Looking that up takes longer than using it, so it is kept for the first few types.
    fn of(kind: &Bound<'py, PyType>) -> PyResult<Self> {
        type Known = (Py<PyType>, Option<Describe>, Option<Py<PyAny>>);
        static KNOWN: [OnceLock<Known>; 4] = [const { OnceLock::new() }; 4];
        static MARKER: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
        let py = kind.py();
        if let Some((_, describe, mark)) =
            KNOWN.iter().map_while(OnceLock::get).find(|known| known.0.is(kind))
        {
            let mark_written = mark.as_ref().map(|mark| mark.bind(py).clone());
            return Ok(Self { describe: *describe, mark_written });
        }
        let mark = MARKER.import(py, "symheap._frameworks", "write_marker")?.call1((kind,))?;
        let (describe, mark_written) = (look_up_describer(kind), (!mark.is_none()).then_some(mark));
        let known = || (kind.clone().unbind(), describe, mark_written.clone().map(Bound::unbind));
        // Into the first free slot, if there is one.
        KNOWN.iter().any(|slot| slot.set(known()).is_ok());
        Ok(Self { describe, mark_written })
    }
}

fn look_up_describer(kind: &Bound<'_, PyType>) -> Option<Describe> {
    let table = kind.getattr(intern!(kind.py(), "__dlpack_c_exchange_api__")).ok()?;
    let table = content(&table, c"dlpack_exchange_api")?.cast::<ExchangeApi>();
    // SAFETY: every version of the table begins with its number, and it lives as long as the process.
    unsafe { ((*table).version[0] == 1).then(|| (*table).describe)? }
}

/// A tensor that was passed. Making one may run Python code, and reading it does not.
pub struct Argument<'a, 'py> {
    name: &'static str,
    tensor: &'a Bound<'py, PyAny>,
    source: Source<'py>,
    mark_written: Option<Bound<'py, PyAny>>,
}

enum Source<'py> {
    Function(Describe),
    Capsule(Bound<'py, PyAny>),
}

impl<'a, 'py> Argument<'a, 'py> {
    pub fn new(tensor: &'a Bound<'py, PyAny>, name: &'static str) -> PyResult<Self> {
        static CAPSULE: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
        let Handling { describe, mark_written } = Handling::of(&tensor.get_type())?;
        let source = match describe {
            Some(describe) => Source::Function(describe),
            None => {
                let export = CAPSULE.import(tensor.py(), "symheap._frameworks", "capsule")?;
                Source::Capsule(export.call1((tensor, name))?)
            }
        };
        Ok(Self { name, tensor, source, mark_written })
    }

    pub fn tensor(&self) -> &'a Bound<'py, PyAny> {
        self.tensor
    }

    /// None if the tensor's framework keeps no track of writes.
    pub fn write_marker(&self) -> Option<&Bound<'py, PyAny>> {
        self.mark_written.as_ref()
    }

    pub fn read(&self) -> Outcome<Operand<'_>> {
        let operand = self.read_strided()?;
        operand.check_contiguous().map(|()| operand)
    }

    /// For a caller that checks the strides itself.
    pub fn read_strided(&self) -> Outcome<Operand<'_>> {
        let (name, (tensor, flags)) = (self.name, self.raw()?);
        let [shape, strides] = [tensor.shape, tensor.strides].map(|start| match tensor.rank {
            // SAFETY: the array has `rank` elements, and belongs to the object that is borrowed.
            1.. if !start.is_null() => unsafe {
                std::slice::from_raw_parts(start, tensor.rank as usize)
            },
            _ => &[],
        });
        let RawTensor { data, device, dtype, byte_offset, .. } = tensor;
        let address = data.expose_provenance() as u64 + byte_offset;
        let (object, is_read_only) = (self.tensor.as_ptr(), flags & READ_ONLY != 0);
        Ok(Operand { name, address, shape, strides, dtype, device, object, is_read_only })
    }

    /// For a tensor that the call writes.
    pub fn write(&self) -> Outcome<Operand<'_>> {
        self.read()?.writable()
    }

    /// The same, without reading it again if it is the tensor that is `known`.
    pub fn write_beside<'k>(&'k self, known: &Operand<'k>) -> Outcome<Operand<'k>> {
        if self.tensor.as_ptr() == known.object {
            Operand { name: self.name, ..*known }.writable()
        } else {
            self.write()
        }
    }

    /// Its description and its flags.
    fn raw(&self) -> Outcome<(RawTensor, u64)> {
        let Self { name, tensor, source, .. } = self;
        // SAFETY: by DLPack's protocol a producer's function fills in a description unless it
        // raises, and a capsule of either name holds that struct.
        unsafe {
            let object = match source {
                Source::Capsule(capsule) => capsule,
                Source::Function(describe) => {
                    let mut raw = MaybeUninit::zeroed();
                    if describe(tensor.as_ptr(), raw.as_mut_ptr()) != 0 {
                        let cause = PyErr::fetch(tensor.py());
                        return Err(invalid(name, format!("DLPack cannot take it: {cause}")));
                    }
                    return Ok((raw.assume_init(), 0));
                }
            };
            if let Some(plain) = content(object, PLAIN_CAPSULE) {
                return Ok(((*plain.cast::<Plain>()).tensor, 0));
            }
            let found = content(object, VERSIONED_CAPSULE).filter(|own| *own.cast::<u32>() == 1);
            let found =
                found.ok_or_else(|| invalid(name, "it does not speak DLPack 1 or earlier"))?;
            let versioned = &*found.cast::<Versioned>();
            Ok((versioned.tensor, versioned.flags))
        }
    }
}

/// A tensor, borrowed: a capsule is not consumed. `shape` and `strides` must not be read once
/// Python code may have run.
#[derive(Clone, Copy)]
pub struct Operand<'a> {
    /// The argument that it was passed as.
    pub name: &'static str,
    pub address: u64,
    pub shape: &'a [i64],
    /// In elements; none means row-major.
    pub strides: &'a [i64],
    pub dtype: DataType,
    pub device: Device,
    /// Only ever compared.
    object: *mut ffi::PyObject,
    is_read_only: bool,
}

impl Operand<'_> {
    pub fn writable(self) -> Outcome<Self> {
        if self.is_read_only { Err(invalid(self.name, "it is read-only")) } else { Ok(self) }
    }

    pub fn bytes(&self) -> usize {
        self.shape.iter().product::<i64>() as usize * self.dtype.bytes()
    }

    pub fn check_contiguous(&self) -> Outcome<()> {
        let Self { name, shape, strides, .. } = *self;
        if is_contiguous(shape, strides) {
            return Ok(());
        }
        Err(invalid(name, format!("it is not contiguous: shape {shape:?}, strides {strides:?}")))
    }

    pub fn check_type(&self, input: &Self) -> Outcome<()> {
        if self.dtype == input.dtype {
            return Ok(());
        }
        let (own, other) = (self.dtype.name(), input.dtype.name());
        Err(invalid(self.name, format!("it is {own}, but {} is {other}", input.name)))
    }

    pub fn check_shape(&self, expected: &[i64]) -> Outcome<()> {
        if self.shape == expected {
            return Ok(());
        }
        Err(invalid(self.name, format!("its shape is {:?}, but must be {expected:?}", self.shape)))
    }
}

/// The stride of an axis of one element means nothing, and neither does any of an empty tensor.
fn is_contiguous(shape: &[i64], strides: &[i64]) -> bool {
    let mut axes = shape.iter().zip(strides).rev().filter(|&(&length, _)| length != 1);
    let step =
        |expected, (length, &stride): (&i64, &i64)| (stride == expected).then(|| stride * length);
    shape.contains(&0) || axes.try_fold(1, step).is_some()
}

/// A tensor's shape and type.
#[pyfunction]
pub fn describe(tensor: &Bound<'_, PyAny>) -> PyResult<(Vec<i64>, Code)> {
    let tensor = Argument::new(tensor, "input")?;
    let Operand { shape, dtype, .. } = tensor.read()?;
    Ok((shape.into(), (dtype.code, dtype.bits)))
}
