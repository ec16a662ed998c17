//! Handing the heap's memory to a framework, through DLPack.

use std::{
    ffi::{CStr, c_void},
    ptr,
    sync::Arc,
};

use pyo3::{exceptions::PyBufferError, ffi, prelude::*};
use symheap::DeviceSlice;

use crate::{
    dlpack::{Code, DataType, PLAIN_CAPSULE, Plain, RawTensor, VERSIONED_CAPSULE, Versioned},
    error::{Outcome, invalid},
    job::{Job, Lease},
};

/// A tensor in the heap, for a framework's `from_dlpack`.
#[pyclass(frozen, module = "symheap._native")]
pub struct Memory(Arc<Exported>);

struct Exported {
    address: u64,
    shape: Vec<i64>,
    strides: Vec<i64>,
    dtype: DataType,
    lease: Lease,
}

/// The size of such a tensor.
pub fn bytes_of(shape: &[i64], code: Code) -> Outcome<usize> {
    let times = |bytes: usize, &length: &i64| bytes.checked_mul(length.try_into().ok()?);
    (shape.iter().try_fold(DataType::of(code).bytes(), times))
        .ok_or_else(|| invalid("shape", format!("{shape:?} is negative or too large")))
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
        let after = |axis: usize| shape[axis + 1..].iter().copied().fold(1, i64::saturating_mul);
        let (strides, dtype) = ((0..shape.len()).map(after).collect(), DataType::of(code));
        Ok(Self(Arc::new(Exported {
            address: memory.address(),
            shape,
            strides,
            dtype,
            lease: job.lease(),
        })))
    }
}

#[pymethods]
impl Memory {
    fn __dlpack_device__(&self) -> (i32, i32) {
        let device = self.0.lease.device();
        (device.kind, device.ordinal)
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
            data: ptr::with_exposed_provenance_mut(self.0.address as usize),
            device: self.0.lease.device(),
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
