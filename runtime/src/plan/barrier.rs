//! The one step of a barrier, which has no operands.

use symheap_kernels::Collective;

use super::{Call, Label, Place, Planner, Spec, Step, Tail, fingerprint};
use crate::types::{Operation, Result};

impl Planner {
    pub fn barrier_step(&self, is_flat: bool) -> Result<Step> {
        let is_flat = is_flat && self.domains > 1;
        let collective = if is_flat { Collective::FlatBarrier } else { Collective::Barrier };
        let plan = self.plan_batch(collective, std::iter::empty())?;
        Ok(Step::Call(Call {
            spec: Spec::Collective(collective),
            grid: plan.grid,
            label: Label::of_batch(Operation::Barrier, None, &plan),
            fingerprint: fingerprint([Operation::Barrier as u64, is_flat.into()]),
            bytes: 0,
            places: [Place::workspace(0, 0); 2],
            is_direct: [false; 2],
            tail: Tail::None,
        }))
    }
}
