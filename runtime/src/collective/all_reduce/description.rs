//! The description of one all-reduce.

use std::time::Duration;

use super::Epilogue;
use crate::{
    collective::{
        operands::sharing_of,
        options::{DelayPoint, LaunchOptions},
    },
    group::Group,
    memory::{DeviceSlice, Tensor},
    plan::Request,
    types::{Error, Method, Reduction, Result},
};

/// A sum or another reduction over all ranks, for [`Communicator::all_reduce`](crate::Communicator::all_reduce).
///
/// All ranks must pass the same count, type, reduction and method, and symmetric operands must be the same
/// range on all of them. Ordinary operands may lie anywhere.
///
/// ```
/// # use symheap::*;
/// # let runtime = Runtime::builder().backend(Backend::Sim).init(ThreadBootstrap::alone())?;
/// # let (communicator, stream) = (runtime.world().communicator().create()?, runtime.stream()?);
/// let (input, output) = (runtime.alloc::<f32>(2)?, runtime.alloc::<f32>(2)?);
/// stream.upload(&input, &[1.0, 2.0])?;
/// let call = AllReduce::new(&input, &output).method(Method::TwoShot).pdl(true);
/// communicator.all_reduce(&call, &stream)?;
/// let ranks = communicator.group().size() as f32;
/// assert_eq!(stream.download(&output)?, [ranks, 2.0 * ranks]);
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone, Copy)]
#[must_use]
pub struct AllReduce<'a> {
    pub(super) input: Tensor<'a>,
    pub(super) output: Tensor<'a>,
    pub(super) reduction: Reduction,
    pub(super) method: Method,
    pub(super) blocks: Option<u32>,
    pub(super) fp32_acc: bool,
    pub(super) epilogue: Option<Epilogue<'a>>,
    pub(super) options: LaunchOptions,
}

impl<'a> AllReduce<'a> {
    /// Sums `input` into `output`, by the method that [`Method::Auto`] picks.
    pub fn new(input: impl Into<Tensor<'a>>, output: impl Into<Tensor<'a>>) -> Self {
        let (input, output) = (input.into(), output.into());
        Self {
            input,
            output,
            reduction: Reduction::Sum,
            method: Method::Auto,
            blocks: None,
            fp32_acc: true,
            epilogue: None,
            options: LaunchOptions::default(),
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

    /// Combines the elements so, instead of summing them.
    pub fn reduction(self, reduction: Reduction) -> Self {
        Self { reduction, ..self }
    }

    /// Names the method.
    pub fn method(self, method: Method) -> Self {
        Self { method, ..self }
    }

    /// Fuses `epilogue` into the call. The output then gets the sum plus the residual.
    pub fn epilogue(self, epilogue: Epilogue<'a>) -> Self {
        Self { epilogue: Some(epilogue), ..self }
    }

    /// If false, ordered methods round a 16-bit sum after each addition, as FlashInfer's
    /// do. That is no faster, and less exact.
    pub fn fp32_acc(self, fp32_acc: bool) -> Self {
        Self { fp32_acc, ..self }
    }

    /// Asks for a grid of this size, if the message and the communicator allow it. For tuning.
    pub fn blocks(self, blocks: u32) -> Self {
        Self { blocks: Some(blocks), ..self }
    }

    /// Programmatic dependent launch: the kernel may start before the previous one ends, and
    /// touches no memory until it has. Ignored before sm_90.
    pub fn pdl(self, pdl: bool) -> Self {
        Self { options: LaunchOptions { pdl, ..self.options }, ..self }
    }

    /// Keeps a next kernel that uses PDL from starting until this one ends. By default it may start
    /// at once, and must do its own dependency wait.
    pub fn complete_late(self, completes_late: bool) -> Self {
        Self { options: LaunchOptions { completes_late, ..self.options }, ..self }
    }

    /// Makes this rank a straggler, for testing.
    pub fn delay(self, point: DelayPoint, duration: Duration) -> Self {
        Self { options: LaunchOptions { delay: Some((point, duration)), ..self.options }, ..self }
    }

    pub(super) fn norm_out(&self) -> Option<DeviceSlice<'a, u8>> {
        self.epilogue?.norm_out.map(|own| own.as_bytes())
    }

    /// Checks the operands, and keeps what the plan depends on.
    pub(super) fn request(&self, group: &Group) -> Result<Request> {
        let Self { input, output, reduction, method, blocks, fp32_acc, .. } = *self;
        let (dtype, count) = (input.dtype(), input.count());
        let mut sharing = sharing_of(group, input, output)?;
        sharing.input = sharing.input.or_else(|| input.as_bytes().pooled_in(group));
        sharing.output = sharing.output.or_else(|| output.as_bytes().pooled_in(group));
        if self.epilogue.is_some() && !reduction.is_plain_sum(dtype) {
            return Err(Error::Unsupported(format!(
                "an epilogue follows a sum of bf16, fp16 or fp32, not {reduction} of {dtype}"
            )));
        }
        let check = |epilogue: &Epilogue<'_>| epilogue.check(group.context(), input, output);
        let fusion = self.epilogue.as_ref().map(check).transpose()?;
        if self.epilogue.is_some() {
            let (norm_out, start) = (self.norm_out(), input.as_bytes().address());
            sharing.output = norm_out.and_then(|own| own.shared_in(group));
            sharing.in_place |= norm_out.is_some_and(|own| own.address() == start);
        }
        Ok(Request { method, blocks, reduction, dtype, count, sharing, fp32_acc, fusion })
    }
}
