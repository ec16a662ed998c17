//! The steps of an all-reduce. Its operands are the input, the output, and an epilogue's `norm_out`.

use std::ops::Range;

use symheap_kernels::{
    EpilogueSpec, Quantizer, RowKernel,
    abi::{EPILOGUE_SHARED_BYTES, VECTOR_BYTES, WARP_LANES},
};

use super::{
    Call, Label, Place, Plan, Planner, RowJob, Rows, Shared, Spec, Step, Tail, own_tokens,
};
use crate::types::{Dtype, LaunchShape, Method, Pattern, Reduction, Result};

const INPUT: usize = 0;
const OUTPUT: usize = 1;
const NORM_OUT: usize = 2;

/// A block of an epilogue alone takes as many short rows as make this many pieces.
const ALONE_PIECES: u32 = 32;
/// Three such blocks fit on an SM, and so overlap each other's steps.
const ALONE_THREADS: u32 = 320;

/// A call's epilogue.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Fusion {
    pub pattern: Pattern,
    pub hidden: usize,
    /// Whether each rank has only its own rows of the residual.
    pub is_sharded: bool,
    /// Ranks may differ in whether it is ragged, so nothing else in a plan depends on that.
    pub spec: EpilogueSpec,
}

impl Fusion {
    /// Whether a rank that gets finished rows only stores them, so that their sender can do that.
    pub(super) fn sends_only_norm(&self) -> bool {
        self.is_sharded && self.spec.quantizer == Quantizer::Unquantized
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Sharing {
    pub input: Option<Shared>,
    /// With an epilogue, its `norm_out`.
    pub output: Option<Shared>,
    pub in_place: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Request {
    pub method: Method,
    pub blocks: Option<u32>,
    pub reduction: Reduction,
    pub dtype: Dtype,
    pub count: usize,
    pub sharing: Sharing,
    pub fp32_acc: bool,
    pub fusion: Option<Fusion>,
}

impl Request {
    /// A plain sum.
    pub fn new(method: Method, dtype: Dtype, count: usize, sharing: Sharing) -> Self {
        Self {
            method,
            blocks: None,
            reduction: Reduction::Sum,
            dtype,
            count,
            sharing,
            fp32_acc: true,
            fusion: None,
        }
    }
}

impl Planner {
    /// For member `rank`. `plan` must be the one for `request`.
    pub fn all_reduce_steps(
        &self,
        request: &Request,
        plan: &Plan,
        rank: usize,
    ) -> Result<Vec<Step>> {
        let (dtype, count) = (request.dtype, request.count);
        let finalizes_first = |fusion: &Fusion| {
            fusion.pattern == Pattern::MoeNorm && !matches!(plan.spec(), Spec::AfterExperts(_))
        };
        let finalize = |fusion| self.whole_row_step(RowJob::Experts, fusion, dtype, count);
        let mut steps = Vec::from_iter(plan.fusion.filter(finalizes_first).map(finalize));
        let Some(fusion) = plan.fusion.filter(|_| plan.has_second_kernel()) else {
            let sends_norm = plan.fusion.is_some() && plan.direct[1].is_some();
            let output = if sends_norm { NORM_OUT } else { OUTPUT };
            let places = [INPUT, output].map(|own| Place::operand(own, 0..count * dtype.size()));
            steps.push(sum(plan, request, places));
            return Ok(steps);
        };
        // Some rows are summed into the workspace and get their epilogue, and then the next.
        let request = Request { method: plan.method(), ..*request };
        let (row, tokens) = (fusion.hidden * dtype.size(), count / fusion.hidden);
        let (rows, own) =
            (self.rows_per_part(dtype, fusion.hidden), own_tokens(tokens, rank, self.members()));
        for first in (0..tokens.max(1)).step_by(rows) {
            let part = first..tokens.min(first + rows);
            let input = Place::operand(INPUT, first * row..part.end * row);
            let sums = Place::workspace(self.layout.sums.offset as usize, input.bytes);
            steps.push(sum(&self.plan_part(&request, first)?, &request, [input, sums]));
            match fusion.is_sharded {
                true => steps.extend(self.sharded_part_steps((fusion, dtype), sums, part, &own)?),
                false => steps.push(self.row_step(RowJob::Epilogue, fusion, dtype, sums, part)),
            }
        }
        Ok(steps)
    }

    /// `job` on all `count` elements of the input.
    pub fn whole_row_step(&self, job: RowJob, fusion: Fusion, dtype: Dtype, count: usize) -> Step {
        let input = Place::operand(INPUT, 0..count * dtype.size());
        self.row_step(job, fusion, dtype, input, 0..count / fusion.hidden)
    }

    pub(super) fn row_step(
        &self,
        job: RowJob,
        fusion: Fusion,
        dtype: Dtype,
        place: Place,
        tokens: Range<usize>,
    ) -> Step {
        let unquantized = EpilogueSpec { quantizer: Quantizer::Unquantized, ..fusion.spec };
        let (kernel, spec) = match job {
            RowJob::Experts => (RowKernel::Experts, unquantized),
            RowJob::Epilogue => (RowKernel::Epilogue, fusion.spec),
            RowJob::Normalize => (RowKernel::Epilogue, unquantized),
            RowJob::Deliver => (RowKernel::Delivery, fusion.spec),
        };
        let row_vectors = (fusion.hidden * dtype.size()).div_ceil(VECTOR_BYTES) as u32;
        let row_pieces = row_vectors.div_ceil(WARP_LANES);
        let batch_rows = (ALONE_PIECES / row_pieces).max(1);
        let threads =
            (batch_rows * row_pieces * WARP_LANES).min(self.max_threads).min(ALONE_THREADS);
        let blocks = (tokens.len() as u32).div_ceil(batch_rows);
        Step::Rows(Rows {
            job,
            spec: Spec::Rows(kernel, spec, dtype),
            shape: LaunchShape::new(blocks, threads).shared_bytes(EPILOGUE_SHARED_BYTES),
            place,
            tokens: tokens.start as u32..tokens.end as u32,
            batch_rows,
        })
    }

    /// The rows that pass through the workspace at once, when the epilogue is a second kernel.
    pub fn rows_per_part(&self, dtype: Dtype, hidden: usize) -> usize {
        self.layout.sums.stride as usize / (hidden * dtype.size())
    }

    /// That of the first part, with the work of all.
    pub(super) fn plan_with_second_kernel(&self, request: &Request) -> Result<Plan> {
        let (plan, dtype) = (self.plan_part(request, 0)?, request.dtype);
        let hidden = request.fusion.map_or(1, |fusion| fusion.hidden);
        let parts = request.count.div_ceil(self.rows_per_part(dtype, hidden) * hidden).max(1);
        // Finished rows take about as long to spread as the sums did.
        let sums = parts as u64 * (1 + u64::from(plan.is_sharded()));
        let work = plan.work.before_epilogues(sums, (request.count * dtype.size()) as u64);
        Ok(Plan { work, ..plan })
    }

    /// The plain sum of the part from `first_row` on, into the workspace. All parts get one kernel.
    pub fn plan_part(&self, request: &Request, first_row: usize) -> Result<Plan> {
        let (dtype, hidden) = (request.dtype, request.fusion.map_or(1, |fusion| fusion.hidden));
        let count =
            (request.count - first_row * hidden).min(self.rows_per_part(dtype, hidden) * hidden);
        let row = hidden * dtype.size();
        let input = request.sharing.input.filter(|_| row.is_multiple_of(VECTOR_BYTES));
        let input = input.map(|at| Shared { offset: at.offset + first_row * row, ..at });
        let output =
            input.map(|_| Shared { registration: None, offset: self.layout.sums.offset as usize });
        let sharing = Sharing { input, output, in_place: false };
        let plan = self.plan(&Request { count, sharing, fusion: None, ..*request })?;
        Ok(Plan { fusion: request.fusion, ..plan })
    }
}

pub(super) fn sum(plan: &Plan, request: &Request, [input, output]: [Place; 2]) -> Step {
    Step::Call(Call {
        spec: plan.spec(),
        grid: plan.grid,
        label: Label::of(plan),
        fingerprint: plan.fingerprint(request.count),
        bytes: input.bytes,
        places: [input, output],
        is_direct: plan.direct.map(|shared| shared.is_some()),
        tail: if plan.kernel.epilogue.is_some() { Tail::Epilogue } else { Tail::None },
    })
}
