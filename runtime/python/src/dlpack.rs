//! DLPack's structs, and reading the tensors that callers pass.

use std::{
    ffi::{CStr, c_int, c_void},
    mem::MaybeUninit,
    sync::OnceLock,
};

use pyo3::{ffi, intern, prelude::*, sync::PyOnceLock, types::PyType};
use symheap::Dtype;

use crate::error::{Outcome, invalid};

pub const PLAIN_CAPSULE: &CStr = c"dltensor";
pub const VERSIONED_CAPSULE: &CStr = c"dltensor_versioned";
const READ_ONLY: u64 = 1;

#[repr(C)]
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Device {
    pub kind: i32,
    pub ordinal: i32,
}

impl Device {
    pub const CPU: Self = Self { kind: 1, ordinal: 0 };

    pub fn cuda(ordinal: usize) -> Self {
        Self { kind: 2, ordinal: ordinal as i32 }
    }

    pub fn name(self) -> String {
        match self.kind {
            1 => "the CPU".into(),
            2 => format!("cuda:{}", self.ordinal),
            other => format!("DLPack's device type {other}"),
        }
    }
}

#[repr(C)]
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct DataType {
    pub code: u8,
    pub bits: u8,
    pub lanes: u16,
}

/// A `DataType`'s code and bits, as Python passes them.
pub type Code = (u8, u8);

impl DataType {
    pub fn of((code, bits): Code) -> Self {
        Self { code, bits, lanes: 1 }
    }

    pub fn bytes(self) -> usize {
        (usize::from(self.bits) * usize::from(self.lanes)).div_ceil(8)
    }

    pub fn summable(self) -> Option<Dtype> {
        match (self.code, self.bits, self.lanes) {
            (4, 16, 1) => Some(Dtype::Bf16),
            (2, 16, 1) => Some(Dtype::Fp16),
            (2, 32, 1) => Some(Dtype::Fp32),
            _ => None,
        }
    }

    pub fn name(self) -> String {
        let family = ["int", "uint", "float", "handle", "bfloat", "complex", "bool"];
        format!("{}{}", family.get(usize::from(self.code)).unwrap_or(&"float"), self.bits)
    }
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct RawTensor {
    pub data: *mut c_void,
    pub device: Device,
    pub rank: i32,
    pub dtype: DataType,
    pub shape: *const i64,
    /// In elements; null means row-major.
    pub strides: *const i64,
    pub byte_offset: u64,
}

#[repr(C)]
pub struct Plain {
    pub tensor: RawTensor,
    pub context: *mut c_void,
    pub deleter: unsafe extern "C" fn(*mut Self),
}

#[repr(C)]
pub struct Versioned {
    pub version: [u32; 2],
    pub context: *mut c_void,
    pub deleter: unsafe extern "C" fn(*mut Self),
    pub flags: u64,
    pub tensor: RawTensor,
}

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

/// Looking one up takes as long as using it, so those of the first few types are kept.
fn describer(kind: &Bound<'_, PyType>) -> Option<Describe> {
    static KNOWN: [OnceLock<(Py<PyType>, Option<Describe>)>; 4] = [const { OnceLock::new() }; 4];
    if let Some(known) = KNOWN.iter().map_while(OnceLock::get).find(|known| known.0.is(kind)) {
        return known.1;
    }
    let found = look_up_describer(kind);
    // Into the first free slot, if there is one.
    KNOWN.iter().any(|slot| slot.set((kind.clone().unbind(), found)).is_ok());
    found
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
}

enum Source<'py> {
    Function(Describe),
    Capsule(Bound<'py, PyAny>),
}

impl<'a, 'py> Argument<'a, 'py> {
    pub fn new(tensor: &'a Bound<'py, PyAny>, name: &'static str) -> PyResult<Self> {
        static CAPSULE: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
        let source = match describer(&tensor.get_type()) {
            Some(describe) => Source::Function(describe),
            None => {
                let export = CAPSULE.import(tensor.py(), "symheap._frameworks", "capsule")?;
                Source::Capsule(export.call1((tensor, name))?)
            }
        };
        Ok(Self { name, tensor, source })
    }

    pub fn tensor(&self) -> &'a Bound<'py, PyAny> {
        self.tensor
    }

    pub fn read(&self) -> Outcome<Operand<'_>> {
        let (name, (tensor, flags)) = (self.name, self.raw()?);
        let [shape, strides] = [tensor.shape, tensor.strides].map(|start| match tensor.rank {
            // SAFETY: the array has `rank` elements, and belongs to the object that is borrowed.
            1.. if !start.is_null() => unsafe {
                std::slice::from_raw_parts(start, tensor.rank as usize)
            },
            _ => &[],
        });
        if !is_contiguous(shape, strides) {
            let reason = format!("it is not contiguous: shape {shape:?}, strides {strides:?}");
            return Err(invalid(name, reason));
        }
        let RawTensor { data, device, dtype, byte_offset, .. } = tensor;
        let address = data.expose_provenance() as u64 + byte_offset;
        let (object, is_read_only) = (self.tensor.as_ptr(), flags & READ_ONLY != 0);
        Ok(Operand { name, address, shape, dtype, device, object, is_read_only })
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
        let Self { name, tensor, source } = self;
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

/// A contiguous tensor, borrowed: a capsule is not consumed. `shape` must not be read once Python
/// code may have run.
#[derive(Clone, Copy)]
pub struct Operand<'a> {
    /// The argument that it was passed as.
    pub name: &'static str,
    pub address: u64,
    pub shape: &'a [i64],
    pub dtype: DataType,
    pub device: Device,
    /// Only ever compared.
    object: *mut ffi::PyObject,
    is_read_only: bool,
}

impl Operand<'_> {
    fn writable(self) -> Outcome<Self> {
        if self.is_read_only { Err(invalid(self.name, "it is read-only")) } else { Ok(self) }
    }

    pub fn bytes(&self) -> usize {
        self.shape.iter().product::<i64>() as usize * self.dtype.bytes()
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
