//! Handing the heap's memory to a framework, through DLPack.

use std::{
    ffi::{CStr, c_void},
    ops::Range,
    ptr,
    sync::{Arc, OnceLock, Weak},
};

use pyo3::{exceptions::PyBufferError, ffi, prelude::*, sync::PyOnceLock};
use symheap::DeviceSlice;

use crate::{
    dlpack::{
        Code, DataType, Device, PLAIN_CAPSULE, Plain, RawTensor, VERSIONED_CAPSULE, Versioned,
    },
    error::{Outcome, invalid},
    job::{Job, Lease},
};

/// A tensor in the heap, for a framework's `from_dlpack`.
#[pyclass(frozen, module = "symheap._native")]
pub struct Memory(Arc<Exported>);

struct Exported {
    addresses: Range<u64>,
    shape: Vec<i64>,
    strides: Vec<i64>,
    dtype: DataType,
    device: Device,
    /// Of the tensor that the framework has made of it.
    storage: OnceLock<Storage>,
    _lease: Lease,
}

/// What a framework's tensor shares with its views, and with no other tensor that is alive.
#[derive(Clone, Copy, PartialEq, Eq, FromPyObject)]
pub struct Storage(usize);

pub fn storage_of(tensor: &Bound<'_, PyAny>) -> PyResult<Storage> {
    static FIND: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    FIND.import(tensor.py(), "symheap._frameworks", "storage_of")?.call1((tensor,))?.extract()
}

/// Recognises an exported tensor and its views, without keeping them alive.
#[derive(Clone)]
pub struct Trace(Weak<Exported>);

impl Trace {
    pub fn is_held(&self) -> bool {
        self.0.strong_count() > 0
    }

    pub fn covers(&self, address: u64) -> bool {
        let covers = |Range { start, end }| address == start || (start..end).contains(&address);
        self.0.upgrade().is_some_and(|own| covers(own.addresses.clone()))
    }

    pub fn is(&self, storage: Storage) -> bool {
        self.0.upgrade().is_some_and(|own| own.storage.get() == Some(&storage))
    }
}

/// NumPy allows no more, and neither do most of PyTorch's operators.
const MOST_AXES: usize = 64;

/// The size of such a tensor.
pub fn bytes_of(shape: &[i64], code: Code) -> Outcome<usize> {
    if shape.len() > MOST_AXES {
        return Err(invalid("shape", format!("it has more than {MOST_AXES} axes")));
    }
    // The strides of a tensor without elements must not overflow either.
    let times =
        |bytes: i64, &length: &i64| bytes.checked_mul(length.max(1)).filter(|_| length >= 0);
    let bytes = (shape.iter().try_fold(DataType::of(code).bytes() as i64, times))
        .ok_or_else(|| invalid("shape", format!("{shape:?} is negative or too large")))?;
    Ok(if shape.contains(&0) { 0 } else { bytes as usize })
}

impl Memory {
    /// `memory` must lie in the heap of `job`.
    pub fn new(
        job: &Job,
        memory: DeviceSlice<'_, u8>,
        shape: Vec<i64>,
        code: Code,
    ) -> Outcome<Self> {
        if bytes_of(&shape, code)? != memory.len() {
            return Err(invalid(
                "shape",
                format!("{shape:?} does not take {} bytes", memory.len()),
            ));
        }
        let after = |axis: usize| shape[axis + 1..].iter().product();
        let (strides, dtype) = ((0..shape.len()).map(after).collect(), DataType::of(code));
        Ok(Self(Arc::new(Exported {
            addresses: memory.address()..memory.address() + memory.len() as u64,
            shape,
            strides,
            dtype,
            device: job.device,
            storage: OnceLock::new(),
            _lease: job.lease()?,
        })))
    }

    pub fn trace(&self) -> Trace {
        Trace(Arc::downgrade(&self.0))
    }
}

#[pymethods]
impl Memory {
    /// The tensor that a framework's `from_dlpack` makes of it.
    fn import_with<'py>(
        this: &Bound<'py, Self>,
        from_dlpack: &Bound<'py, PyAny>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let tensor = from_dlpack.call1((this,))?;
        let storage = storage_of(&tensor)?;
        this.get().0.storage.get_or_init(|| storage);
        Ok(tensor)
    }

    fn __dlpack_device__(&self) -> (i32, i32) {
        (self.0.device.kind, self.0.device.ordinal)
    }

    /// The memory is ordered on the stream that the call used, so the consumer's needs no wait.
    #[pyo3(signature = (*, stream=None, max_version=None, dl_device=None, copy=None))]
    fn __dlpack__<'py>(
        &self,
        py: Python<'py>,
        stream: Option<Bound<'py, PyAny>>,
        max_version: Option<(u32, u32)>,
        dl_device: Option<(i32, i32)>,
        copy: Option<bool>,
    ) -> PyResult<Bound<'py, PyAny>> {
        drop(stream);
        if copy == Some(true) || dl_device.is_some_and(|other| other != self.__dlpack_device__()) {
            return Err(PyBufferError::new_err("symmetric memory is shared, never copied"));
        }
        let tensor = RawTensor {
            data: ptr::with_exposed_provenance_mut(self.0.addresses.start as usize),
            device: self.0.device,
            rank: self.0.shape.len() as i32,
            dtype: self.0.dtype,
            shape: self.0.shape.as_ptr(),
            strides: self.0.strides.as_ptr(),
            byte_offset: 0,
        };
        let context = Arc::into_raw(Arc::clone(&self.0)).cast_mut().cast();
        if max_version.is_some_and(|(major, _)| major >= 1) {
            capsule(py, Versioned { version: [1, 0], context, deleter: delete, flags: 0, tensor })
        } else {
            capsule(py, Plain { tensor, context, deleter: delete })
        }
    }
}

/// What either kind of capsule holds.
trait Managed {
    const LABEL: &CStr;
    /// An `Arc<Exported>`.
    fn context(&self) -> *mut c_void;
}

impl Managed for Plain {
    const LABEL: &CStr = PLAIN_CAPSULE;
    fn context(&self) -> *mut c_void {
        self.context
    }
}

impl Managed for Versioned {
    const LABEL: &CStr = VERSIONED_CAPSULE;
    fn context(&self) -> *mut c_void {
        self.context
    }
}

fn capsule<M: Managed>(py: Python<'_>, managed: M) -> PyResult<Bound<'_, PyAny>> {
    let managed = Box::into_raw(Box::new(managed)).cast();
    // SAFETY: the label is static, and the destructor is the one for this type.
    unsafe {
        let capsule = ffi::PyCapsule_New(managed, M::LABEL.as_ptr(), Some(delete_unconsumed::<M>));
        Bound::from_owned_ptr_or_err(py, capsule)
    }
}

unsafe extern "C" fn delete<M: Managed>(managed: *mut M) {
    // SAFETY: `capsule` boxed it, with a reference of its own, and DLPack calls this once.
    drop(unsafe { Arc::from_raw(Box::from_raw(managed).context().cast::<Exported>()) });
}

unsafe extern "C" fn delete_unconsumed<M: Managed>(capsule: *mut ffi::PyObject) {
    // SAFETY: a consumer renames the capsule, and then calls the deleter itself.
    unsafe {
        if ffi::PyCapsule_IsValid(capsule, M::LABEL.as_ptr()) != 0 {
            delete(ffi::PyCapsule_GetPointer(capsule, M::LABEL.as_ptr()).cast::<M>());
        }
    }
}
