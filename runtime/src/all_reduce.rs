//! The description of one all-reduce.

use std::time::Duration;

use symheap_kernels::abi::VECTOR_BYTES;

use crate::{
    Error, Group, Method, Result, Tensor,
    memory::Origin,
    plan::{Request, Shared, Sharing},
};

/// Where a straggler is held up.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum DelayPoint {
    /// Before the kernel starts.
    Launch,
    /// In the kernel, before it tells its peers that it has arrived.
    Entry,
    /// In the kernel, between its phases.
    Middle,
}

/// A sum over all ranks, for [`Communicator::all_reduce`](crate::Communicator::all_reduce).
///
/// All ranks must pass the same count, type and method, and symmetric operands must be the same
/// range on all of them. Ordinary operands may lie anywhere.
#[derive(Clone, Copy)]
#[must_use]
pub struct AllReduce<'a> {
    pub(crate) input: Tensor<'a>,
    pub(crate) output: Tensor<'a>,
    pub(crate) method: Method,
    pub(crate) blocks: Option<u32>,
    pub(crate) pdl: bool,
    pub(crate) delay: Option<(DelayPoint, Duration)>,
    /// Planted faults, set only through the `testing` feature.
    pub(crate) is_skipped: bool,
    pub(crate) drops_signal: bool,
}

impl<'a> AllReduce<'a> {
    /// Sums `input` into `output`, by the method that [`Method::Auto`] picks.
    pub fn new(input: impl Into<Tensor<'a>>, output: impl Into<Tensor<'a>>) -> Self {
        let (input, output) = (input.into(), output.into());
        Self {
            input,
            output,
            method: Method::Auto,
            blocks: None,
            pdl: false,
            delay: None,
            is_skipped: false,
            drops_signal: false,
        }
    }

    /// Replaces `data` by the sum.
    pub fn in_place(data: impl Into<Tensor<'a>>) -> Self {
        let data = data.into();
        Self::new(data, data)
    }

    /// The input.
    pub fn input(&self) -> Tensor<'a> {
        self.input
    }

    /// The output.
    pub fn output(&self) -> Tensor<'a> {
        self.output
    }

    /// The same call on other operands.
    pub fn with_operands(
        self,
        input: impl Into<Tensor<'a>>,
        output: impl Into<Tensor<'a>>,
    ) -> Self {
        Self { input: input.into(), output: output.into(), ..self }
    }

    /// Names the method.
    pub fn method(self, method: Method) -> Self {
        Self { method, ..self }
    }

    /// Asks for a grid of this size, if the message and the communicator allow it. For tuning.
    pub fn blocks(self, blocks: u32) -> Self {
        Self { blocks: Some(blocks), ..self }
    }

    /// Programmatic dependent launch: the kernel may start before the previous one ends, and
    /// touches no memory until it has. Ignored before sm_90.
    pub fn pdl(self, pdl: bool) -> Self {
        Self { pdl, ..self }
    }

    /// Makes this rank a straggler, for testing.
    pub fn delay(self, point: DelayPoint, duration: Duration) -> Self {
        Self { delay: Some((point, duration)), ..self }
    }

    /// Checks the operands, and keeps what the plan depends on.
    pub(crate) fn request(&self, group: &Group) -> Result<Request> {
        let (input, output) = (self.input.as_bytes(), self.output.as_bytes());
        input.check_owner(group.context(), "input")?;
        output.check_owner(group.context(), "output")?;
        let shape = |tensor: Tensor<'_>| (tensor.count(), tensor.dtype());
        let ((count, dtype), (found, of)) = (shape(self.input), shape(self.output));
        if (count, dtype) != (found, of) {
            let reason = format!("it is {found} x {of}, but the input is {count} x {dtype}");
            return Err(Error::invalid("output", reason));
        }
        if input.address() != output.address() && input.overlaps(&output) {
            return Err(Error::invalid("output", "it overlaps the input without being the input"));
        }
        let shared = |origin| {
            let (registration, offset) = match origin {
                Origin::Symmetric { group: owner, offset } if owner.covers(group) => (None, offset),
                Origin::Registered { mapping, offset } if mapping.group.is(group) => {
                    (Some(mapping.id), offset)
                }
                _ => return None,
            };
            offset.is_multiple_of(VECTOR_BYTES).then_some(Shared { registration, offset })
        };
        let in_place = input.address() == output.address();
        let sharing =
            Sharing { input: shared(input.origin), output: shared(output.origin), in_place };
        Ok(Request { method: self.method, blocks: self.blocks, dtype, count, sharing })
    }
}
