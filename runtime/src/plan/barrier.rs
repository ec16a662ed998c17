//! The one step of a barrier, which has no operands.

use symheap_kernels::Collective;

use super::{Call, Label, Place, Planner, Spec, Step, Tail, fingerprint};
use crate::types::{Operation, Reduction, Result};

impl Planner {
    pub fn barrier_step(&self, is_flat: bool) -> Result<Step> {
        let is_flat = is_flat && self.domains > 1;
        let collective = if is_flat { Collective::FlatBarrier } else { Collective::Barrier };
        self.barrier_call(collective, Operation::Barrier, 0).map(Step::Call)
    }

    /// A barrier that stands for `operation` on so many `bytes`, in records and in the fingerprint.
    pub(super) fn barrier_call(
        &self,
        collective: Collective,
        operation: Operation,
        bytes: usize,
    ) -> Result<Call> {
        let grid = self.plan_batch(collective, std::iter::empty())?;
        let is_flat = collective == Collective::FlatBarrier;
        Ok(Call {
            spec: Spec::Collective(collective, Reduction::Sum),
            grid,
            label: Label::plain(operation, None, &grid),
            fingerprint: fingerprint([operation as u64, is_flat.into(), bytes as u64]),
            bytes,
            places: [Place::workspace(0, 0); 2],
            is_direct: [false; 2],
            tail: Tail::None,
        })
    }
}
