//! Arguments that are not tensors. PyO3 would refuse a bad one with an exception of Python's own.

use std::time::Duration;

use pyo3::prelude::*;
use symheap::{MAX_TIMEOUT, Reduction};

use crate::error::{Outcome, invalid};

/// What an argument of this type must be, in words.
pub trait Expected {
    const EXPECTED: &'static str;
}

macro_rules! expected {
    ($($kind:ty => $words:literal,)*) => {
        $(impl Expected for $kind { const EXPECTED: &'static str = $words; })*
    };
}

expected! {
    bool => "True or False",
    u32 => "a whole number from 0 to 2^32 - 1",
    u64 => "a whole number from 0 to 2^64 - 1",
    usize => "a whole number from 0 to 2^64 - 1",
    f64 => "a number",
    &str => "a string",
    String => "a string",
    Shape => "a whole number, or a sequence of them",
    Vec<Shape> => "a sequence of shapes",
    Vec<usize> => "a sequence of whole numbers from 0 up",
    Vec<(Bound<'_, PyAny>, Bound<'_, PyAny>)> => "a sequence of (tensor, peer)",
}

impl<T: Expected> Expected for Option<T> {
    const EXPECTED: &'static str = T::EXPECTED;
}

pub fn read<'a, 'py, T>(given: &'a Bound<'py, PyAny>, name: &str) -> Outcome<T>
where
    T: Expected + FromPyObject<'a, 'py>,
{
    given.extract().map_err(|_| invalid(name, format!("{given:?} is not {}", T::EXPECTED)))
}

/// A number of seconds.
pub fn timeout(given: &Bound<'_, PyAny>, name: &str) -> Outcome<Duration> {
    let timeout = Duration::try_from_secs_f64(read(given, name)?).ok();
    let timeout = timeout.filter(|own| !own.is_zero() && *own <= MAX_TIMEOUT);
    timeout
        .ok_or_else(|| invalid(name, format!("{given:?} s is not above zero and within ten years")))
}

pub fn op(given: &Bound<'_, PyAny>) -> PyResult<Reduction> {
    Ok(read::<&str>(given, "op")?.parse().map_err(|why: String| invalid("op", why))?)
}

/// One of `init`'s options.
pub fn option<'py, T>(options: &Bound<'py, PyAny>, name: &str) -> PyResult<T>
where
    T: Expected + FromPyObjectOwned<'py>,
{
    Ok(read(&options.get_item(name)?, name)?)
}

/// `read` for each of these names, since `from_py_with` does not pass one.
macro_rules! readers {
    ($($name:ident)*) => {$(
        pub fn $name<'a, 'py, T>(given: &'a Bound<'py, PyAny>) -> PyResult<T>
        where
            T: Expected + FromPyObject<'a, 'py>,
        {
            Ok(read(given, stringify!($name))?)
        }
    )*};
}

readers! {
    color complete_late eps flat fp32_acc group_size hidden max_bytes max_calls members method
    name overlap_from pdl peer recvs root scale_layout sends shape shapes slice_bytes tokens
    sharded_residual weight_bias
}

/// The lengths of a tensor's axes. Whatever has `__index__` is a length, and alone it is one axis.
pub struct Shape(pub Vec<i64>);

impl FromPyObject<'_, '_> for Shape {
    type Error = PyErr;

    fn extract(given: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        let lengths = match given.try_iter() {
            Ok(lengths) => lengths.map(|length| length?.extract()).collect::<PyResult<_>>()?,
            Err(_) => vec![given.extract()?],
        };
        Ok(Self(lengths))
    }
}
