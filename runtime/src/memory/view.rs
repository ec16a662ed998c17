//! Borrowed views of device memory.

use std::{
    marker::PhantomData,
    ops::{Bound, RangeBounds},
    sync::Arc,
};

use bytemuck::Pod;
use half::{bf16, f16};
use symheap_kernels::abi::VECTOR_BYTES;

use super::Mapping;
use super::{DeviceBuffer, SymmetricBuffer};
use crate::{
    context::{Context, Token},
    group::Group,
    plan::Shared,
    types::{Dtype, Error, Result},
};

/// A Rust type that collectives can reduce.
pub trait Element: Pod + sealed::Sealed {
    /// Its name at run time.
    const DTYPE: Dtype;
}

mod sealed {
    pub trait Sealed {}
}

macro_rules! elements {
    ($($rust:ty => $dtype:ident),*) => {$(
        impl sealed::Sealed for $rust {}
        impl Element for $rust {
            const DTYPE: Dtype = Dtype::$dtype;
        }
    )*};
}
elements!(bf16 => Bf16, f16 => Fp16, f32 => Fp32, f64 => Fp64);
elements!(i8 => Int8, u8 => Uint8, i32 => Int32, u32 => Uint32, i64 => Int64, u64 => Uint64);

/// Whose memory a view is of.
#[derive(Clone, Copy)]
pub(crate) enum Origin<'a> {
    /// The caller vouches for it.
    Foreign,
    Local {
        context: &'a Arc<Context>,
        /// None if the caller vouches for it after all.
        token: Option<&'a Token>,
    },
    /// `offset` bytes into each member's registered memory.
    Registered { mapping: &'a Mapping, offset: usize },
    /// `offset` bytes into the heaps of `group`, or if it `is_pooled`, only into this rank's.
    Symmetric { group: &'a Group, token: &'a Token, offset: usize, is_pooled: bool },
}

impl<'a> Origin<'a> {
    fn owner(self) -> Option<&'a Arc<Context>> {
        match self {
            Self::Foreign => None,
            Self::Local { context, .. } => Some(context),
            Self::Registered { mapping, .. } => Some(mapping.group.context()),
            Self::Symmetric { group, .. } => Some(group.context()),
        }
    }

    /// What a graph must hold to use it.
    pub fn token(self) -> Option<&'a Token> {
        match self {
            Self::Foreign => None,
            Self::Local { token, .. } => token,
            Self::Registered { mapping, .. } => Some(&mapping.token),
            Self::Symmetric { token, .. } => Some(token),
        }
    }
}

/// Consecutive elements of device memory.
#[derive(Clone, Copy)]
pub struct DeviceSlice<'a, T> {
    address: u64,
    len: usize,
    pub(crate) origin: Origin<'a>,
    _element: PhantomData<T>,
}

impl<'a, T: Pod> DeviceSlice<'a, T> {
    pub(crate) fn new(address: u64, len: usize, origin: Origin<'a>) -> Self {
        Self { address, len, origin, _element: PhantomData }
    }

    /// A view of memory that symheap did not allocate, such as a framework's tensor.
    ///
    /// # Safety
    /// `len` elements at `address` must be memory of this rank's device (host memory, on the
    /// simulator) until all work that is queued or captured with the view has ended.
    pub unsafe fn from_raw(address: u64, len: usize) -> Result<Self> {
        let end = (len.checked_mul(size_of::<T>())).and_then(|n| address.checked_add(n as u64));
        if end.is_none() || (address == 0 && len > 0) {
            return Err(Error::invalid(
                "address",
                format!("{len} elements cannot be at {address:#x}"),
            ));
        }
        Self::new(address, len, Origin::Foreign).cast()
    }

    /// The device address.
    pub fn address(&self) -> u64 {
        self.address
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The size in bytes.
    pub fn bytes(&self) -> usize {
        self.len * size_of::<T>()
    }

    /// A part of it.
    pub fn slice(self, range: impl RangeBounds<usize>) -> Result<Self> {
        let start = match range.start_bound() {
            Bound::Included(&start) => start,
            Bound::Excluded(&before) => before.saturating_add(1),
            Bound::Unbounded => 0,
        };
        let end = match range.end_bound() {
            Bound::Included(&last) => last.saturating_add(1),
            Bound::Excluded(&end) => end,
            Bound::Unbounded => self.len,
        };
        if start > end || end > self.len {
            let reason = format!("{start}..{end} is not within {} elements", self.len);
            return Err(Error::invalid("range", reason));
        }
        let skipped = start * size_of::<T>();
        let mut origin = self.origin;
        if let Origin::Symmetric { offset, .. } | Origin::Registered { offset, .. } = &mut origin {
            *offset += skipped;
        }
        Ok(Self::new(self.address + skipped as u64, end - start, origin))
    }

    /// The same bytes as elements of another type.
    pub fn cast<U: Pod>(self) -> Result<DeviceSlice<'a, U>> {
        self.check_holds(size_of::<U>(), align_of::<U>())?;
        Ok(DeviceSlice::new(self.address, self.bytes() / size_of::<U>(), self.origin))
    }

    /// The same bytes as elements of a type that is chosen at run time.
    pub fn typed(self, dtype: Dtype) -> Result<Tensor<'a>> {
        self.check_holds(dtype.size(), dtype.size())?;
        Ok(Tensor { bytes: self.as_bytes(), dtype })
    }

    /// The same bytes, untyped.
    pub fn as_bytes(self) -> DeviceSlice<'a, u8> {
        DeviceSlice::new(self.address, self.bytes(), self.origin)
    }

    /// The same memory, treated as ordinary. Symmetric views must cover the same range on all
    /// ranks; ordinary ones are staged, and so may lie anywhere.
    pub fn as_ordinary(self) -> Self {
        let token = match self.origin {
            Origin::Registered { mapping, .. } => mapping.memory.as_ref(),
            origin => origin.token(),
        };
        let local = |context| Origin::Local { context, token };
        Self { origin: self.origin.owner().map_or(Origin::Foreign, local), ..self }
    }

    /// The same symmetric memory, as a pool from which each rank takes any range that it likes. A
    /// two-shot all-reduce still needs no copy, if all ranks pass such views on 16-byte boundaries.
    /// Other calls treat it as ordinary. A view that is not symmetric stays as it is.
    pub fn as_pooled(mut self) -> Self {
        if let Origin::Symmetric { is_pooled, .. } = &mut self.origin {
            *is_pooled = true;
        }
        self
    }

    fn check_holds(&self, size: usize, alignment: usize) -> Result<()> {
        let (address, bytes) = (self.address, self.bytes());
        if size > 0 && bytes.is_multiple_of(size) && address.is_multiple_of(alignment as u64) {
            return Ok(());
        }
        let reason =
            format!("{bytes} bytes at {address:#x} are not aligned elements of {size} bytes");
        Err(Error::invalid("slice", reason))
    }

    /// Another runtime's memory could be freed, or lie on another device.
    pub(crate) fn check_owner(&self, context: &Arc<Context>, argument: &str) -> Result<()> {
        if self.origin.owner().is_none_or(|owner| Arc::ptr_eq(owner, context)) {
            return Ok(());
        }
        Err(Error::invalid(argument, "it belongs to another runtime"))
    }

    pub(crate) fn overlaps(&self, other: &Self) -> bool {
        let end = |view: &Self| view.address + view.bytes() as u64;
        self.address.max(other.address) < end(self).min(end(other))
    }

    /// Where the members of `group` reach it with 16-byte accesses, if they can.
    pub(crate) fn shared_in(&self, group: &Group) -> Option<Shared> {
        let (registration, offset) = match self.origin {
            Origin::Symmetric { group: owner, offset, is_pooled: false, .. }
                if owner.covers(group) =>
            {
                (None, offset)
            }
            Origin::Registered { mapping, offset } if mapping.group.is(group) => {
                (Some(mapping.id), offset)
            }
            _ => return None,
        };
        offset.is_multiple_of(VECTOR_BYTES).then_some(Shared { registration, offset })
    }

    /// The same for a pooled view.
    pub(crate) fn pooled_in(&self, group: &Group) -> Option<Shared> {
        let Origin::Symmetric { group: owner, offset, is_pooled: true, .. } = self.origin else {
            return None;
        };
        (owner.covers(group) && offset.is_multiple_of(VECTOR_BYTES)).then_some(Shared::POOLED)
    }
}

/// An operand of a collective: device memory with an element type.
#[derive(Clone, Copy)]
pub struct Tensor<'a> {
    bytes: DeviceSlice<'a, u8>,
    dtype: Dtype,
}

impl<'a> Tensor<'a> {
    /// The element type.
    pub fn dtype(&self) -> Dtype {
        self.dtype
    }

    /// The number of elements.
    pub fn count(&self) -> usize {
        self.bytes.len() / self.dtype.size()
    }

    /// Its memory.
    pub fn as_bytes(&self) -> DeviceSlice<'a, u8> {
        self.bytes
    }

    pub(crate) fn check_like(&self, input: Tensor<'_>, argument: &str) -> Result<()> {
        let shape = |tensor: &Tensor<'_>| (tensor.count(), tensor.dtype());
        let ((found, of), (count, dtype)) = (shape(self), shape(&input));
        if (found, of) == (count, dtype) {
            return Ok(());
        }
        Err(Error::invalid(
            argument,
            format!("it is {found} x {of}, but the input is {count} x {dtype}"),
        ))
    }
}

impl<'a, T: Element> From<DeviceSlice<'a, T>> for Tensor<'a> {
    fn from(slice: DeviceSlice<'a, T>) -> Self {
        Self { bytes: slice.as_bytes(), dtype: T::DTYPE }
    }
}

impl<'a, T: Element> From<&'a DeviceBuffer<T>> for Tensor<'a> {
    fn from(buffer: &'a DeviceBuffer<T>) -> Self {
        buffer.as_slice().into()
    }
}

impl<'a, T: Element> From<&'a SymmetricBuffer<T>> for Tensor<'a> {
    fn from(buffer: &'a SymmetricBuffer<T>) -> Self {
        buffer.as_slice().into()
    }
}
