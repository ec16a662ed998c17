//! Sessions: gathers and reduce-scatters whose results stay where they arrive.

mod buffer;
mod results;

use std::{cell::Cell, sync::atomic::Ordering};

pub use buffer::SessionBuffer;
use bytemuck::Pod;
pub use results::{Gathered, Pending};

use super::pair::Pair;
use crate::{
    collective::BarrierMode,
    memory::{DeviceSlice, Tensor},
    plan::Gather,
    stream::Stream,
    types::{Error, Reduction, Result},
};

/// Each tensor takes the next region of a [`SessionBuffer`], with a slice for every member. Only
/// the session's end frees them. All members must make the same calls.
///
/// A call that returns an error leaves the session as it was. After a verdict its memory is undefined.
///
/// ```
/// # use symheap::*;
/// # let runtime = Runtime::builder().backend(Backend::Sim).init(ThreadBootstrap::alone())?;
/// # let (communicator, stream) = (runtime.world().communicator().create()?, runtime.stream()?);
/// let ranks = communicator.group().size();
/// let buffer = communicator.session_buffer(SessionBuffer::bytes_for(ranks, [12]), 4)?;
/// let session = buffer.open(&stream)?;
/// let input = session.gather_inputs::<f32>(&[3])?[0];
/// stream.upload(input, &[1.0, 2.0, 3.0])?;
/// let gathered = session.all_gather(input)?.wait()?;
/// assert_eq!(stream.download(gathered.of_rank(0)?)?, [1.0, 2.0, 3.0]);
/// session.end()?;
/// # Ok::<(), Error>(())
/// ```
pub struct Session<'b> {
    buffer: &'b SessionBuffer<'b>,
    stream: &'b Stream,
    used_bytes: Cell<usize>,
    calls: Cell<usize>,
    /// From then on small calls go there too, or they would make the caller's stream wait.
    uses_side_stream: Cell<bool>,
    has_ended: bool,
}

impl<'b> Session<'b> {
    fn new(buffer: &'b SessionBuffer<'b>, stream: &'b Stream) -> Self {
        Self {
            buffer,
            stream,
            used_bytes: 0.into(),
            calls: 0.into(),
            uses_side_stream: false.into(),
            has_ended: false,
        }
    }

    /// Where to write the inputs of the next gathers, of `lens` elements, so that they are in place.
    /// It reserves nothing: gather them next, in this order.
    pub fn gather_inputs<T: Pod>(&self, lens: &[usize]) -> Result<Vec<DeviceSlice<'_, T>>> {
        let regions = self.regions(lens.iter().map(|len| len.saturating_mul(size_of::<T>())))?;
        regions.into_iter().map(|region| self.own_slice(region)?.cast()).collect()
    }

    /// The same for the next reduce-scatters, whose outputs have `lens` elements.
    pub fn scatter_inputs<T: Pod>(&self, lens: &[usize]) -> Result<Vec<DeviceSlice<'_, T>>> {
        let regions = self.regions(lens.iter().map(|len| len.saturating_mul(size_of::<T>())))?;
        regions.into_iter().map(DeviceSlice::cast).collect()
    }

    /// Gathers every member's `input`, bit for bit.
    pub fn all_gather<'a, T: Pod>(
        &self,
        input: impl Into<DeviceSlice<'a, T>>,
    ) -> Result<Pending<'_, Gathered<'_, T>>> {
        Ok(self.all_gather_batch(&[input.into()])?.map(|all| all[0]))
    }

    /// The same for several tensors, with one handle. For mixed types, pass their bytes.
    pub fn all_gather_batch<T: Pod>(
        &self,
        inputs: &[DeviceSlice<'_, T>],
    ) -> Result<Pending<'_, Vec<Gathered<'_, T>>>> {
        let regions = self.regions(inputs.iter().map(DeviceSlice::bytes))?;
        let (mut pairs, mut results) = (Vec::new(), Vec::new());
        for (input, &all) in inputs.iter().zip(&regions) {
            self.check_input(input.as_bytes(), self.own_slice(all)?)?;
            pairs.push(Pair { all, own: input.as_bytes() });
            results.push(Gathered { all: all.cast()?, ranks: self.ranks() });
        }
        let is_copied =
            self.is_large(&pairs) && self.buffer.communicator.first.planner.domains == 1;
        let gather = if is_copied { Gather::ByCopies } else { Gather::InSession };
        self.queue(&pairs, results, |stream| {
            self.buffer.communicator.gather(gather, &pairs, stream)
        })
    }

    /// Sums every member's `input`, and gives this rank's slice of that. It is in place on all
    /// members or on none.
    pub fn reduce_scatter<'a>(
        &self,
        input: impl Into<Tensor<'a>>,
    ) -> Result<Pending<'_, Tensor<'_>>> {
        Ok(self.reduce_scatter_batch(&[input.into()])?.map(|all| all[0]))
    }

    /// The same for several tensors of one type, with one handle.
    pub fn reduce_scatter_batch(
        &self,
        inputs: &[Tensor<'_>],
    ) -> Result<Pending<'_, Vec<Tensor<'_>>>> {
        let regions =
            self.regions(inputs.iter().map(|input| input.as_bytes().len() / self.ranks()))?;
        let (dtype, mut pairs, mut results) = (inputs[0].dtype(), Vec::new(), Vec::new());
        for (input, &region) in inputs.iter().zip(&regions) {
            if input.dtype() != dtype || !input.count().is_multiple_of(self.ranks()) {
                let (count, of, ranks) = (input.count(), input.dtype(), self.ranks());
                return Err(Error::invalid(
                    "input",
                    format!("{count} x {of} is not {ranks} slices of {dtype}"),
                ));
            }
            let is_in_place = self.check_input(input.as_bytes(), region)?;
            let own = self.own_slice(region)?;
            pairs.push(Pair { all: if is_in_place { region } else { input.as_bytes() }, own });
            results.push(own.typed(dtype)?);
        }
        self.queue(&pairs, results, |stream| {
            self.buffer.communicator.scatter(Reduction::Sum, dtype, &pairs, stream)
        })
    }

    /// Queues the session's end, after all that its stream has been given: results must have been
    /// used by then. No member's next session touches the memory before every member is there.
    /// Dropping the session does the same, but cannot report an error.
    pub fn end(mut self) -> Result<()> {
        self.end_once()
    }

    fn end_once(&mut self) -> Result<()> {
        if std::mem::replace(&mut self.has_ended, true) {
            return Ok(());
        }
        // Taking its turn also makes the stream wait for calls whose handles were never waited for.
        let ended = self.buffer.communicator.barrier(BarrierMode::Hybrid, self.stream);
        self.buffer.is_open.store(false, Ordering::Release);
        ended
    }

    fn ranks(&self) -> usize {
        self.buffer.communicator.group.size()
    }

    /// The next regions, for slices of these sizes.
    fn regions(
        &self,
        slices: impl ExactSizeIterator<Item = usize> + Clone,
    ) -> Result<Vec<DeviceSlice<'_, u8>>> {
        let (memory, most_calls) = (self.buffer.memory.as_slice(), self.buffer.done.len());
        if slices.len() == 0 {
            return Err(Error::invalid("inputs", "there are none"));
        }
        if self.calls.get() == most_calls {
            return Err(Error::invalid("session", format!("it has made its {most_calls} calls")));
        }
        let (mut start, needed) =
            (self.used_bytes.get(), SessionBuffer::bytes_for(self.ranks(), slices.clone()));
        if needed > memory.len() - start {
            let reason = format!(
                "{needed} more bytes are needed, and {start} of its {} are taken",
                memory.len()
            );
            return Err(Error::invalid("session", reason));
        }
        let take = |bytes: usize| {
            let region = memory.slice(start..start + bytes * self.ranks());
            start += SessionBuffer::bytes_for(self.ranks(), [bytes]);
            region
        };
        slices.map(take).collect()
    }

    /// Ordinary, because it is another range on each rank.
    fn own_slice<'s>(&self, region: DeviceSlice<'s, u8>) -> Result<DeviceSlice<'s, u8>> {
        let (bytes, rank) = (region.len() / self.ranks(), self.buffer.communicator.group.rank());
        region.slice(rank * bytes..(rank + 1) * bytes).map(DeviceSlice::as_ordinary)
    }

    /// Whether it is in `place`.
    fn check_input(&self, input: DeviceSlice<'_, u8>, place: DeviceSlice<'_, u8>) -> Result<bool> {
        input.check_owner(self.stream.context(), "input")?;
        let is_in_place = input.address() == place.address();
        if !is_in_place && input.overlaps(&self.buffer.memory.as_slice()) {
            return Err(Error::invalid(
                "input",
                "it is in the session's memory, but not next in order",
            ));
        }
        Ok(is_in_place)
    }

    fn is_large(&self, pairs: &[Pair<'_>]) -> bool {
        pairs.iter().map(|pair| pair.own.len()).sum::<usize>() >= self.buffer.overlap_from()
    }

    fn queue<V>(
        &self,
        pairs: &[Pair<'_>],
        value: V,
        submit: impl FnOnce(&Stream) -> Result<()>,
    ) -> Result<Pending<'_, V>> {
        let SessionBuffer { side_stream, ready, done, .. } = self.buffer;
        let is_aside =
            (self.uses_side_stream.get() || self.is_large(pairs)) && !self.stream.is_capturing()?;
        let done = is_aside.then(|| &done[self.calls.get()]);
        if is_aside {
            self.stream.record(ready)?;
            side_stream.wait(ready)?;
        }
        submit(if is_aside { side_stream } else { self.stream })?;
        self.uses_side_stream.set(is_aside);
        self.calls.update(|calls| calls + 1);
        let bytes = SessionBuffer::bytes_for(self.ranks(), pairs.iter().map(|pair| pair.own.len()));
        self.used_bytes.update(|used| used + bytes);
        done.map_or(Ok(()), |done| side_stream.record(done))?;
        Ok(Pending { value, stream: self.stream, done })
    }
}

impl Drop for Session<'_> {
    fn drop(&mut self) {
        let _ = self.end_once();
    }
}
