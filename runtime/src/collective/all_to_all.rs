//! All-to-all, with equal slices or with counts.

use bytemuck::Pod;

use super::Communicator;
use crate::{
    memory::DeviceSlice,
    plan::Split,
    stream::Stream,
    types::{Error, Result},
};

/// The elements that an operand of [`Communicator::all_to_all_v`] has for each member. They lie one
/// after another from its start, and need not fill it.
#[derive(Clone, Copy)]
#[non_exhaustive]
pub enum Counts<'a> {
    /// Fixed when the call is queued or captured.
    Host(&'a [usize]),
    /// Read when the call runs, so each replay of a graph can have its own. If one is negative, or
    /// together they exceed the operand, nothing is moved and the communicator fails.
    Device(DeviceSlice<'a, i64>),
    /// The same, in rows of this many elements.
    DeviceRows(DeviceSlice<'a, i64>, usize),
}

impl Communicator {
    /// Queues an exchange in which slice j of member i's `input` becomes slice i of member j's
    /// `output`, bit for bit. The two must not overlap.
    ///
    /// A symmetric `output` must be the same range on all ranks, and takes no copy.
    pub fn all_to_all<'a, T: Pod>(
        &self,
        input: impl Into<DeviceSlice<'a, T>>,
        output: impl Into<DeviceSlice<'a, T>>,
        stream: &Stream,
    ) -> Result<()> {
        let (input, output, ranks) = (input.into(), output.into(), self.group.size());
        if !input.len().is_multiple_of(ranks) {
            let reason = format!("{} elements are not {ranks} equal slices", input.len());
            return Err(Error::invalid("input", reason));
        }
        if output.len() != input.len() {
            let reason =
                format!("it has {} elements, but the input has {}", output.len(), input.len());
            return Err(Error::invalid("output", reason));
        }
        let operands = self.check_apart(input.as_bytes(), output.as_bytes())?;
        let shared = operands[1].shared_in(&self.group);
        self.plan_and_submit("all_to_all", &operands, stream, |planner| {
            planner.all_to_all_steps(input.bytes() / ranks, shared, self.group.rank())
        })
    }

    /// The same with slices of any sizes. What member i sends to j must be what j expects from i;
    /// an [`all_to_all`](Self::all_to_all) of the input's counts gives the output's.
    ///
    /// The operands may lie anywhere. Within a domain, an output in the heap takes no copy.
    ///
    /// ```
    /// # use symheap::*;
    /// # let runtime = Runtime::builder().backend(Backend::Sim).init(ThreadBootstrap::alone())?;
    /// # let (communicator, stream) = (runtime.world().communicator().create()?, runtime.stream()?);
    /// let (tokens, routed) = (runtime.alloc::<f32>(8)?, runtime.alloc::<f32>(8)?);
    /// let (sent, received) = (runtime.alloc::<i64>(1)?, runtime.alloc::<i64>(1)?);
    /// # stream.upload(&tokens, &[1.0; 8])?;
    /// stream.upload(&sent, &[3])?;
    /// communicator.all_to_all(&sent, &received, &stream)?;
    /// let [from, to] = [&sent, &received].map(|counts| Counts::Device(counts.as_slice()));
    /// communicator.all_to_all_v(&tokens, from, &routed, to, &stream)?;
    /// assert_eq!(stream.download(routed.as_slice().slice(..3)?)?, [1.0; 3]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn all_to_all_v<'a, T: Pod>(
        &self,
        input: impl Into<DeviceSlice<'a, T>>,
        input_counts: Counts<'a>,
        output: impl Into<DeviceSlice<'a, T>>,
        output_counts: Counts<'a>,
        stream: &Stream,
    ) -> Result<()> {
        let (input, output, rank) = (input.into(), output.into(), self.group.rank());
        let mut operands = self.check_apart(input.as_bytes(), output.as_bytes())?.to_vec();
        let sent = self.split(input, input_counts, "input_counts", &mut operands)?;
        let received = self.split(output, output_counts, "output_counts", &mut operands)?;
        if let (Counts::Host(sent), Counts::Host(received)) = (input_counts, output_counts)
            && sent[rank] != received[rank]
        {
            let reason =
                format!("this rank sends itself {}, but expects {}", sent[rank], received[rank]);
            return Err(Error::invalid("output_counts", reason));
        }
        self.plan_and_submit("all_to_all_v", &operands, stream, |planner| {
            planner.all_to_all_v_steps([&sent, &received], rank)
        })
    }

    /// Counts on the device join the `operands`, of which the second is the output.
    fn split<'a, T: Pod>(
        &self,
        data: DeviceSlice<'_, T>,
        counts: Counts<'a>,
        argument: &str,
        operands: &mut Vec<DeviceSlice<'a, u8>>,
    ) -> Result<Split> {
        let (ranks, refuse) = (self.group.size(), |why| Err(Error::invalid(argument, why)));
        match counts {
            Counts::Host(counts) if counts.len() == ranks => {
                let total = counts.iter().copied().fold(0, usize::saturating_add);
                if total > data.len() {
                    return refuse(format!("they add up to {total}, of {} elements", data.len()));
                }
                Ok(Split::Known(counts.iter().map(|count| count * size_of::<T>()).collect()))
            }
            Counts::Device(counts) => {
                self.split(data, Counts::DeviceRows(counts, 1), argument, operands)
            }
            Counts::DeviceRows(counts, row) if counts.len() == ranks => {
                counts.check_owner(self.group.context(), argument)?;
                if counts.as_bytes().overlaps(&operands[1]) {
                    return refuse("they overlap the output".into());
                }
                operands.push(counts.as_bytes());
                let unit_bytes = row.saturating_mul(size_of::<T>());
                Ok(Split::Counted {
                    operand: operands.len() - 1,
                    unit_bytes,
                    capacity: data.bytes(),
                })
            }
            _ => refuse(format!("there must be one for each of {ranks} ranks")),
        }
    }

    fn check_apart<'a>(
        &self,
        input: DeviceSlice<'a, u8>,
        output: DeviceSlice<'a, u8>,
    ) -> Result<[DeviceSlice<'a, u8>; 2]> {
        self.check_message(input, "input")?;
        self.check_message(output, "output")?;
        if input.overlaps(&output) {
            return Err(Error::invalid("output", "it overlaps the input"));
        }
        Ok([input, output])
    }
}
