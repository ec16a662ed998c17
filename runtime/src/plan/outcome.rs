//! What planning an all-reduce gives.

use std::fmt;

use symheap_kernels::{EpilogueForm, KernelSpec};

use super::{Fusion, Grid, Shared, Spec, Work, fingerprint};
use crate::types::{LaunchShape, Method, Pattern, Reduction};

/// How a call runs. It prints as one line.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Plan {
    pub(super) method: Method,
    pub(super) reduction: Reduction,
    pub(crate) kernel: KernelSpec,
    pub(crate) grid: Grid,
    pub(super) partial_roundings: u32,
    /// The input and output, where peers reach them directly.
    pub(crate) direct: [Option<Shared>; 2],
    pub(crate) fusion: Option<Fusion>,
    pub(super) work: Work,
}

impl Plan {
    /// The method that runs; never [`Method::Auto`].
    pub fn method(&self) -> Method {
        self.method
    }

    /// How it combines elements.
    pub fn reduction(&self) -> Reduction {
        self.reduction
    }

    /// What the call writes.
    pub fn pattern(&self) -> Pattern {
        self.fusion.map_or(Pattern::AllReduce, |fusion| fusion.pattern)
    }

    /// Whether the epilogue is a second kernel, because the method's own cannot run it.
    pub fn has_second_kernel(&self) -> bool {
        self.fusion.is_some() && self.kernel.epilogue.is_none()
    }

    /// Whether the data passes through the workspace, rather than being used where it lies.
    pub fn is_staged(&self) -> bool {
        self.kernel.staged
    }

    /// The grid.
    pub fn shape(&self) -> LaunchShape {
        self.grid.shape
    }

    /// The number of chunks into which one launch cuts its data.
    pub fn chunks(&self) -> u32 {
        self.grid.rounds
    }

    /// How often a term is rounded to the tensor's type before the final rounding, at most. A
    /// switch may truncate its sum, and that counts as one more. For a product, all partial results count.
    pub fn partial_roundings(&self) -> u32 {
        self.partial_roundings
    }

    /// Whether sums are in rank order: an ordered method, within one domain.
    pub fn is_ordered(&self) -> bool {
        self.method.is_ordered() && self.grid.rail.is_none()
    }

    /// Whether sums within a domain are rounded after every addition, rather than once.
    pub fn is_stepwise(&self) -> bool {
        self.kernel.stepwise
    }

    /// What the cost model counts for it. [`Prices::time`](crate::Prices::time) gives the expected time.
    pub fn work(&self) -> &Work {
        &self.work
    }

    pub(crate) fn is_sharded(&self) -> bool {
        self.fusion.is_some_and(|fusion| fusion.is_sharded)
    }

    pub(super) fn is_pooled(&self) -> bool {
        self.direct.into_iter().flatten().any(Shared::is_pooled)
    }

    /// The kernel that sums.
    pub(crate) fn spec(&self) -> Spec {
        match self.kernel.epilogue {
            _ if self.is_pooled() => Spec::Pooled(self.kernel, self.reduction),
            None => Spec::AllReduce(self.kernel, self.reduction),
            Some(_) if self.is_sharded() => Spec::Sharded(self.kernel),
            Some(_) => Spec::fused(self.kernel, self.pattern()),
        }
    }

    /// For a call of `count` elements.
    pub(crate) fn fingerprint(&self, count: usize) -> u64 {
        let [input, output] = self.direct.map(Shared::word);
        let hidden = self.fusion.map_or(0, |fusion| fusion.hidden as u64);
        let kernel = [
            self.pattern() as u64,
            self.method as u64,
            self.reduction as u64,
            self.kernel.dtype as u64,
            u64::from(self.is_stepwise()) | u64::from(self.is_sharded()) << 1,
        ];
        let kernel = kernel.into_iter().fold(hidden, |word, field| word << 8 | field);
        fingerprint([kernel, self.grid.word(), count as u64, input, output])
    }
}

impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let LaunchShape { blocks, threads, .. } = self.shape();
        let operands = if self.is_staged() { "staged" } else { "no copy" };
        write!(f, "{}, {operands}, {blocks} x {threads} threads", self.method)?;
        if let Some(rail) = self.grid.rail {
            write!(f, ", {}", rail.algorithm)?;
        }
        let chunks = self.grid.pipeline_chunks();
        if chunks > 1 {
            write!(f, ", a pipeline of {chunks}")?;
        }
        if self.chunks() > 1 {
            write!(f, ", {} chunks", self.chunks())?;
        }
        let Some(Fusion { pattern, spec, .. }) = self.fusion else { return Ok(()) };
        let how = match self.grid.epilogue {
            None => "in a second kernel",
            Some(EpilogueForm::RowsInRegisters) => "fused in one pass",
            // Ragged operands keep the fast path's grid, since peers may take that path.
            Some(EpilogueForm::FastPath) if !spec.ragged => "fused in one pass",
            Some(_) => "fused in two passes",
        };
        write!(f, ", {pattern} {how}{}", if self.is_sharded() { ", sharded" } else { "" })
    }
}
