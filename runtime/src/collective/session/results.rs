//! What a session's calls give.

use bytemuck::Pod;

use crate::{
    memory::DeviceSlice,
    stream::{Event, Stream},
    types::{Error, Result},
};

/// A result that may still be on its way. It cannot be used before it is waited for:
///
/// ```compile_fail,E0599
/// fn early(session: &symheap::Session, input: symheap::DeviceSlice<f32>) -> symheap::Result<u64> {
///     Ok(session.all_gather(input)?.as_slice().address())
/// }
/// ```
#[must_use = "the result is reached by `wait`"]
pub struct Pending<'s, V> {
    pub(super) value: V,
    pub(super) stream: &'s Stream,
    /// None if the call is on the session's own stream.
    pub(super) done: Option<&'s Event>,
}

impl<'s, V> Pending<'s, V> {
    /// Makes the session's stream wait for the call, and gives its result. The host does not wait.
    /// Handles may be waited for in any order. The call's inputs must not change before this.
    pub fn wait(self) -> Result<V> {
        self.done.map_or(Ok(()), |done| self.stream.wait(done)).map(|()| self.value)
    }

    pub(super) fn map<U>(self, convert: impl FnOnce(V) -> U) -> Pending<'s, U> {
        Pending { value: convert(self.value), stream: self.stream, done: self.done }
    }
}

/// Every member's input, in the session's memory: a view of shape [ranks, ...].
///
/// It cannot outlive its session:
///
/// ```compile_fail,E0505
/// fn late(session: symheap::Session, input: symheap::DeviceSlice<f32>) -> symheap::Result<u64> {
///     let gathered = session.all_gather(input)?.wait()?;
///     session.end()?;
///     Ok(gathered.as_slice().address())
/// }
/// ```
#[derive(Clone, Copy)]
pub struct Gathered<'s, T> {
    pub(super) all: DeviceSlice<'s, T>,
    pub(super) ranks: usize,
}

impl<'s, T: Pod> Gathered<'s, T> {
    /// All of it, in rank order.
    pub fn as_slice(&self) -> DeviceSlice<'s, T> {
        self.all
    }

    /// The input of member `rank`.
    pub fn of_rank(&self, rank: usize) -> Result<DeviceSlice<'s, T>> {
        if rank >= self.ranks {
            return Err(Error::invalid("rank", format!("{rank} is not one of {}", self.ranks)));
        }
        let len = self.all.len() / self.ranks;
        self.all.slice(rank * len..(rank + 1) * len)
    }
}
