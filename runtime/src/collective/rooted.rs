//! Broadcast and reduce.

use bytemuck::Pod;

use super::{Communicator, operands::sharing_of};
use crate::{
    memory::{DeviceSlice, Tensor},
    plan::Rooted,
    stream::Stream,
    types::{Dtype, Reduction, Result},
};

impl Communicator {
    /// Queues a copy of the `input` of member `root` to every member's `output`, bit for bit.
    ///
    /// Only the root's input is read. If both operands are symmetric on one rank, they must be the
    /// same ranges on all, and take no copy. Where the output is ordinary, it can serve as the input.
    ///
    /// ```
    /// # use symheap::*;
    /// # let runtime = Runtime::builder().backend(Backend::Sim).init(ThreadBootstrap::alone())?;
    /// # let (communicator, stream) = (runtime.world().communicator().create()?, runtime.stream()?);
    /// let weights = runtime.alloc::<u16>(3)?;
    /// if communicator.group().rank() == 0 {
    ///     stream.upload(&weights, &[7, 8, 9])?;
    /// }
    /// communicator.broadcast(&weights, &weights, 0, &stream)?;
    /// assert_eq!(stream.download(&weights)?, [7, 8, 9]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn broadcast<'a, T: Pod>(
        &self,
        input: impl Into<DeviceSlice<'a, T>>,
        output: impl Into<DeviceSlice<'a, T>>,
        root: usize,
        stream: &Stream,
    ) -> Result<()> {
        let as_bytes = |operand: DeviceSlice<'a, T>| Tensor::from(operand.as_bytes());
        self.rooted([as_bytes(input.into()), as_bytes(output.into())], root, None, stream)
    }

    /// Queues a `reduction` of every member's `input` into the `output` of member `root`. Within one
    /// domain it has the bits of an ordered all-reduce.
    ///
    /// Only the root's output is written. If both operands are symmetric on one rank, they must be the
    /// same ranges on all, and take no copy. Where the input is ordinary, it can serve as the output.
    pub fn reduce<'a>(
        &self,
        input: impl Into<Tensor<'a>>,
        output: impl Into<Tensor<'a>>,
        root: usize,
        reduction: Reduction,
        stream: &Stream,
    ) -> Result<()> {
        let input = input.into();
        self.rooted([input, output.into()], root, Some((reduction, input.dtype())), stream)
    }

    fn rooted(
        &self,
        [input, output]: [Tensor<'_>; 2],
        root: usize,
        arithmetic: Option<(Reduction, Dtype)>,
        stream: &Stream,
    ) -> Result<()> {
        self.check_member(root, "root")?;
        self.check_message(input.as_bytes(), "input")?;
        let request = Rooted {
            arithmetic,
            bytes: input.as_bytes().len(),
            sharing: sharing_of(&self.group, input, output)?,
            root,
            root_in_domain: self.rank_in_domain(root),
        };
        let name = if arithmetic.is_some() { "reduce" } else { "broadcast" };
        self.plan_and_submit(name, &[input.as_bytes(), output.as_bytes()], stream, |planner| {
            Ok(vec![planner.rooted_step(&request)?])
        })
    }
}
