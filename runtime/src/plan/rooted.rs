//! The one step of a broadcast or a reduce. Its operands are the input, and then the output.

use symheap_kernels::{
    Delivery, Fabric, KernelSpec, Protocol,
    abi::{ROOT_ELSEWHERE, VECTOR_BYTES},
};

use super::{Call, Label, Place, Planner, Shared, Sharing, Spec, Step, Tail, fingerprint};
use crate::types::{Dtype, Operation, Reduction, Result};

#[derive(Clone, Copy, Debug)]
pub(crate) struct Rooted {
    /// None for a broadcast.
    pub arithmetic: Option<(Reduction, Dtype)>,
    pub bytes: usize,
    pub sharing: Sharing,
    /// In the group, and in this rank's domain if that holds it.
    pub root: usize,
    pub root_in_domain: Option<usize>,
}

impl Planner {
    pub fn rooted_step(&self, request: &Rooted) -> Result<Step> {
        let Rooted { arithmetic, bytes, sharing: Sharing { input, output, .. }, root, .. } =
            *request;
        let staged = input.is_none() || output.is_none() || !bytes.is_multiple_of(VECTOR_BYTES);
        // The rails carry a broadcast as a sum of words.
        let (operation, delivery, dtype) = match arithmetic {
            None => (Operation::Broadcast, Delivery::Broadcast { staged }, Dtype::Uint32),
            Some((reduction, dtype)) => {
                (Operation::Reduce, Delivery::Reduce { staged, reduction, dtype }, dtype)
            }
        };
        let two_shot = KernelSpec {
            across_domains: self.domains > 1,
            ..KernelSpec::new(Protocol::TwoShot, Fabric::Unicast, staged, dtype, self.ranks)
        };
        let vectors = bytes.div_ceil(VECTOR_BYTES) as u64;
        let lay_out = |rail| Some(self.grid(&two_shot, rail, vectors, None));
        let grid = self.grid_of(Protocol::TwoShot, &two_shot, bytes as u64, lay_out);
        let grid = grid.ok_or_else(|| self.lacks_room())?;

        let label =
            Label { hidden_or_root: root as u32, ..Label::plain(operation, arithmetic, &grid) };
        let [input, output] = [input, output].map(|at| Shared::word(at.filter(|_| !staged)));
        Ok(Step::Call(Call {
            spec: Spec::Delivery(delivery),
            grid,
            label,
            fingerprint: fingerprint([label.encode(), grid.word(), bytes as u64, input, output]),
            bytes,
            places: [0, 1].map(|operand| Place::operand(operand, 0..bytes)),
            is_direct: [!staged; 2],
            tail: Tail::Root(request.root_in_domain.map_or(ROOT_ELSEWHERE, |rank| rank as u32)),
        }))
    }
}
