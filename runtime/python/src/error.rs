//! The library's errors as Python exceptions.

use pyo3::prelude::*;

use crate::signals;

pub type Outcome<T> = Result<T, Failure>;

pub struct Failure(pub symheap::Error);

pub fn invalid(argument: &str, reason: impl Into<String>) -> Failure {
    Failure(symheap::Error::InvalidArgument { argument: argument.into(), reason: reason.into() })
}

impl From<symheap::Error> for Failure {
    fn from(error: symheap::Error) -> Self {
        Self(error)
    }
}

impl From<Failure> for PyErr {
    fn from(Failure(error): Failure) -> Self {
        if let Some(raised) = signals::take_raised() {
            return raised;
        }
        let fields = serde_json::to_string(&error).unwrap_or_else(|_| "null".into());
        Python::attach(|py| {
            py.import("symheap._errors")
                .and_then(|errors| errors.call_method1("from_native", (error.to_string(), fields)))
                .map_or_else(|failure| failure, Self::from_value)
        })
    }
}
