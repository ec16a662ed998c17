//! Finding the `CUstream` that a call is meant for.

use pyo3::{intern, prelude::*, sync::PyOnceLock};

use crate::error::invalid;

/// What a call's `stream` argument means. On the simulator, which has no `device`, it is always 0.
pub fn raw_stream(
    py: Python<'_>,
    device: Option<i32>,
    given: Option<&Bound<'_, PyAny>>,
) -> PyResult<usize> {
    let Some(stream) = given else { return device.map_or(Ok(0), |device| current(py, device)) };
    let number = stream.getattr_opt(intern!(py, "cuda_stream"))?;
    let raw = number.as_ref().unwrap_or(stream).extract().ok().filter(|_| device.is_some());
    let reason = || format!("{stream:?} is not a CUDA stream that this back end can use");
    Ok(raw.ok_or_else(|| invalid("stream", reason()))?)
}

/// PyTorch's current stream; the default one until PyTorch has started CUDA.
fn current(py: Python<'_>, device: i32) -> PyResult<usize> {
    static FIND_QUERY: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    static QUERY: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    let query = match QUERY.get(py) {
        Some(query) => query,
        None => match FIND_QUERY.import(py, "symheap._frameworks", "stream_query")?.call0()? {
            found if found.is_none() => return Ok(0),
            found => QUERY.get_or_init(py, || found.unbind()),
        },
    };
    query.bind(py).call1((device,))?.extract()
}
