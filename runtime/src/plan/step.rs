//! What planning gives. Steps hold no addresses: they name memory by its place in the request.

use std::ops::Range;

use symheap_kernels::{Collective, Delivery, EpilogueSpec, Fabric, KernelSpec, RowKernel};

use super::{Grid, Label};
use crate::types::{Dtype, LaunchShape, Pattern, Reduction};

/// One piece of work on a stream.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Step {
    Call(Call),
    Rows(Rows),
    /// Fills memory of this rank's with zeros.
    Clear(Place),
    /// Sends and receives that progress together. They take no call number.
    Transfer {
        shape: LaunchShape,
        messages: Vec<Message>,
        counted: Counted,
    },
    /// A copy into member `peer`'s instance of symmetric memory, in this rank's domain.
    Copy {
        from: Place,
        to: Place,
        peer: usize,
    },
}

impl Step {
    /// Into how many parts the workspace's size cuts the data of `steps`.
    pub fn rounds_of(steps: &[Self]) -> u64 {
        let rounds = steps.iter().map(|step| match step {
            // Each tensor of a batch has a round of its own anyway.
            Self::Call(Call { grid, tail: Tail::Segments { segments, .. }, .. }) => {
                u64::from(grid.rounds).div_ceil(segments.len() as u64)
            }
            Self::Call(call) => call.grid.rounds.into(),
            _ => 1,
        });
        let ends_part = |step: &&Self| {
            matches!(step, Self::Rows(Rows { job: RowJob::Epilogue | RowJob::Deliver, .. }))
        };
        let epilogues = steps.iter().filter(ends_part).count();
        rounds.max().unwrap_or(1) * epilogues.max(1) as u64
    }

    /// A kernel can start early only after another kernel.
    pub fn are_kernels(steps: &[Self]) -> bool {
        steps.iter().all(|step| step.kernel().is_some())
    }

    pub fn kernel(&self) -> Option<Spec> {
        match *self {
            Self::Call(Call { spec, .. }) | Self::Rows(Rows { spec, .. }) => Some(spec),
            Self::Transfer { .. } => Some(Spec::Delivery(Delivery::Transfer)),
            Self::Copy { .. } | Self::Clear(_) => None,
        }
    }
}

/// A kernel that all members run together. It takes the communicator's next call number.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Call {
    pub spec: Spec,
    pub grid: Grid,
    pub label: Label,
    pub fingerprint: u64,
    pub bytes: usize,
    /// The input and the output.
    pub places: [Place; 2],
    /// Whether peers reach each of them where it lies.
    pub is_direct: [bool; 2],
    pub tail: Tail,
}

/// A part of the request's epilogue on some rows, as a kernel of its own. It meets no peer.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Rows {
    pub job: RowJob,
    pub spec: Spec,
    pub shape: LaunchShape,
    /// Of the rows `tokens`.
    pub place: Place,
    pub tokens: Range<u32>,
    pub batch_rows: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum RowJob {
    /// Writes the input.
    Experts,
    /// Takes sums, and writes all outputs.
    Epilogue,
    /// Takes sums, writes the call's output, and leaves the norm where the sums were.
    Normalize,
    /// Takes the norm, and writes the other outputs.
    Deliver,
}

/// What follows `CallArgs` in a kernel's struct.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Tail {
    None,
    /// The request's epilogue.
    Epilogue,
    /// The root's rank in the domain.
    Root(u32),
    /// Several tensors. With `needs_entry`, nothing is written before every peer has arrived.
    Segments {
        segments: Vec<Segment>,
        needs_entry: bool,
    },
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Segment {
    pub input: Place,
    pub output: Place,
    /// Of one member's slice.
    pub bytes: usize,
    /// From the call's own input and output, where peers reach those directly.
    pub offset: usize,
    pub first_round: u64,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Message {
    pub place: Place,
    /// The other side.
    pub member: usize,
    pub is_send: bool,
}

/// Counts on the device, which narrow each message's place to its member's elements.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Counted {
    pub received: Option<Place>,
    pub sent: Option<Place>,
    /// What a count of one stands for, in each of those.
    pub unit_bytes: [usize; 2],
}

/// Any of the library's kernels.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Spec {
    AllReduce(KernelSpec, Reduction),
    Pooled(KernelSpec, Reduction),
    /// These two are sums with an epilogue.
    AfterExperts(KernelSpec),
    Sharded(KernelSpec),
    Rows(RowKernel, EpilogueSpec, Dtype),
    Collective(Collective, Reduction),
    Multicast(Collective, Fabric),
    Delivery(Delivery),
}

impl Spec {
    /// For a `kernel` with an epilogue and a whole residual. It can make its own input only if no
    /// peer reads that.
    pub fn fused(kernel: KernelSpec, pattern: Pattern) -> Self {
        match pattern {
            Pattern::MoeNorm if kernel.staged => Self::AfterExperts(kernel),
            _ => Self::AllReduce(kernel, Reduction::Sum),
        }
    }

    pub fn uses_multicast(self) -> bool {
        match self {
            Self::AllReduce(KernelSpec { fabric, .. }, _)
            | Self::Pooled(KernelSpec { fabric, .. }, _)
            | Self::AfterExperts(KernelSpec { fabric, .. })
            | Self::Sharded(KernelSpec { fabric, .. })
            | Self::Multicast(_, fabric) => fabric != Fabric::Unicast,
            Self::Rows(..) | Self::Collective(..) | Self::Delivery(_) => false,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Memory {
    /// By its number in the request. Each collective's file says what the numbers are.
    Operand(usize),
    Workspace,
}

/// Bytes that a step touches.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Place {
    pub memory: Memory,
    pub start: usize,
    pub bytes: usize,
}

impl Place {
    pub fn operand(number: usize, range: Range<usize>) -> Self {
        Self { memory: Memory::Operand(number), start: range.start, bytes: range.len() }
    }

    pub fn workspace(start: usize, bytes: usize) -> Self {
        Self { memory: Memory::Workspace, start, bytes }
    }
}
