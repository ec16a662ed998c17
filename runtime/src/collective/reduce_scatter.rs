//! The reduce-scatter.

use symheap_kernels::Collective;

use super::{Communicator, pair::Pair};
use crate::{
    memory::Tensor,
    plan::Spec,
    stream::Stream,
    types::{Dtype, Error, Reduction, Result},
};

impl Communicator {
    /// Queues a sum of every member's `input`, of which `output` gets this rank's slice. Within one
    /// domain it has the bits of an ordered all-reduce, unless it [uses multicast](Self::scatters_by_multicast).
    ///
    /// `output` may be this rank's slice of `input`. A symmetric `input` must be the same range on
    /// all ranks, and takes no copy.
    pub fn reduce_scatter<'a>(
        &self,
        input: impl Into<Tensor<'a>>,
        output: impl Into<Tensor<'a>>,
        stream: &Stream,
    ) -> Result<()> {
        self.reduce_scatter_with(input, output, Reduction::Sum, stream)
    }

    /// Whether sums of a symmetric input go through [multicast](crate::CommunicatorBuilder::multicast_slices).
    pub fn scatters_by_multicast(&self) -> bool {
        let planner = &self.first.planner;
        let kernel = planner.kernel_in_heap(Collective::ScatterByPull(Dtype::Fp32), Reduction::Sum);
        planner.domains == 1 && matches!(kernel, Spec::Multicast(..))
    }

    /// The same as [`reduce_scatter`](Self::reduce_scatter) for any `reduction`.
    pub fn reduce_scatter_with<'a>(
        &self,
        input: impl Into<Tensor<'a>>,
        output: impl Into<Tensor<'a>>,
        reduction: Reduction,
        stream: &Stream,
    ) -> Result<()> {
        let (input, output) = (input.into(), output.into());
        if input.dtype() != output.dtype() {
            return Err(Error::invalid(
                "output",
                format!("it is {}, but the input is {}", output.dtype(), input.dtype()),
            ));
        }
        let pair = Pair { all: input.as_bytes(), own: output.as_bytes() };
        self.check_pair(pair, ["input", "output"])?;
        self.scatter(reduction, input.dtype(), &[pair], stream)
    }

    /// The pairs must have been checked.
    pub(super) fn scatter(
        &self,
        reduction: Reduction,
        dtype: Dtype,
        pairs: &[Pair<'_>],
        stream: &Stream,
    ) -> Result<()> {
        let (operands, tensors) = self.describe_pairs(pairs);
        self.plan_and_submit("reduce_scatter", &operands, stream, |planner| {
            planner.reduce_scatter_steps(reduction, dtype, &tensors)
        })
    }
}
