//! The steps of a reduce-scatter.

use symheap_kernels::{Collective, abi::VECTOR_BYTES};

use super::{
    Planner, Sliced, Step,
    slices::{Movement, batches},
};
use crate::types::{Dtype, Operation, Reduction, Result};

impl Planner {
    pub fn reduce_scatter_steps(
        &self,
        reduction: Reduction,
        dtype: Dtype,
        tensors: &[Sliced],
    ) -> Result<Vec<Step>> {
        let step = |batch: &[Sliced]| {
            let is_whole = batch.iter().all(|tensor| tensor.bytes.is_multiple_of(VECTOR_BYTES));
            let is_direct = is_whole && self.is_reachable(batch);
            let movement = Movement {
                operation: Operation::ReduceScatter,
                collective: match is_direct {
                    true => Collective::ScatterByPull(dtype),
                    false => Collective::ScatterByPush(dtype),
                },
                arithmetic: Some((reduction, dtype)),
                is_direct,
                needs_entry: false,
            };
            self.batch_call(movement, batch).map(Step::Call)
        };
        batches(tensors).map(step).collect()
    }
}
