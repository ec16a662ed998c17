//! The all-reduce, with or without an epilogue.

mod description;
mod epilogue;
mod experts;
mod registrar;

use std::{fmt, ops::Range, sync::Arc};

pub use description::AllReduce;
pub use epilogue::{Epilogue, Scale};
pub use experts::Experts;
pub(super) use registrar::Registrar;
use symheap_kernels::abi::VECTOR_BYTES;

use super::{Communicator, options::LaunchOptions, submit::Submission, workspace::Workspace};
use crate::{
    plan::{self, Plan, Planner, Request, RowJob, Step},
    stream::Stream,
    types::{Error, Pattern, Result},
};

/// All of a call that does not depend on its operands' addresses.
pub(super) struct CachedPlan {
    request: Request,
    /// Tells a communicator's workspaces apart.
    workspace_bytes: usize,
    plan: Plan,
    steps: Vec<Step>,
}

struct SharedPlan(Arc<CachedPlan>);

impl AsRef<[Step]> for SharedPlan {
    fn as_ref(&self) -> &[Step] {
        &self.0.steps
    }
}

impl Communicator {
    /// How `call` would run, or why it would not. Local, and the same on all ranks.
    pub fn supports(&self, call: &AllReduce<'_>) -> Result<Plan> {
        self.workspace().planner.plan(&call.request(&self.group)?)
    }

    /// Queues an all-reduce on `stream`. Unless the communicator [grows](crate::CommunicatorBuilder::growing)
    /// for it, it waits for nothing and allocates no device memory. It can be captured in a graph. A
    /// call that returns an error queues nothing.
    pub fn all_reduce(&self, call: &AllReduce<'_>, stream: &Stream) -> Result<Plan> {
        if self.registrar.is_active() {
            self.register_and_reduce(call, stream)
        } else {
            self.reduce_as_given(call, stream)
        }
    }

    /// Queues only the epilogue of `call`, whose input already holds the sums. Local. The results
    /// have the bits that the fused call gives.
    pub fn epilogue_alone(&self, call: &AllReduce<'_>, stream: &Stream) -> Result<()> {
        let Request { fusion, dtype, count, .. } = call.request(&self.group)?;
        let mut fusion = fusion.ok_or_else(|| Error::invalid("call", "it has no epilogue"))?;
        if fusion.is_sharded {
            return Err(Error::invalid("call", "a sharded residual needs the other ranks"));
        }
        fusion.spec.ragged |= !call.input.as_bytes().address().is_multiple_of(VECTOR_BYTES as u64);
        let step = self.first.planner.whole_row_step(RowJob::Epilogue, fusion, dtype, count);
        self.submit_for(call, format_args!("epilogue_alone"), &self.first, &[step], stream)
    }

    /// Queues only the MoE finalize of `call`, which writes its input. Local.
    pub fn moe_finalize_alone(&self, call: &AllReduce<'_>, stream: &Stream) -> Result<()> {
        let Request { fusion, dtype, count, .. } = call.request(&self.group)?;
        let fusion = fusion.filter(|own| own.pattern == Pattern::MoeNorm);
        let fusion = fusion.ok_or_else(|| Error::invalid("call", "it has no MoE finalize"))?;
        let step = self.first.planner.whole_row_step(RowJob::Experts, fusion, dtype, count);
        self.submit_for(call, format_args!("moe_finalize_alone"), &self.first, &[step], stream)
    }

    /// The rows of a [sharded residual](Epilogue::sharded_residual) that are this rank's: with W
    /// ranks, rank r has ceil(`tokens` / W) of them from r times that on, as far as there are any.
    pub fn own_tokens(&self, tokens: usize) -> Range<usize> {
        plan::own_tokens(tokens, self.group.rank(), self.group.size())
    }

    /// The steps that `call` would take now.
    pub(super) fn steps_of(&self, call: &AllReduce<'_>) -> Result<Vec<Step>> {
        let (planner, request) = (&self.workspace().planner, call.request(&self.group)?);
        planner.all_reduce_steps(&request, &planner.plan(&request)?, self.group.rank())
    }

    fn reduce_as_given(&self, call: &AllReduce<'_>, stream: &Stream) -> Result<Plan> {
        let request = call.request(&self.group)?;
        let (workspace, SharedPlan(cached)) =
            self.plan_in_workspace(stream, |planner| self.plan_for(request, planner))?;
        let name = format_args!("all_reduce {}", cached.plan);
        self.submit_for(call, name, workspace, &cached.steps, stream).map(|()| cached.plan)
    }

    fn plan_for(&self, request: Request, planner: &Planner) -> Result<SharedPlan> {
        let (mut last, workspace_bytes) = (self.last_plan.lock(), planner.layout.bytes());
        let is_it = |own: &&Arc<CachedPlan>| {
            (own.request, own.workspace_bytes) == (request, workspace_bytes)
        };
        if let Some(cached) = last.as_ref().filter(is_it) {
            return Ok(SharedPlan(Arc::clone(cached)));
        }
        let plan = planner.plan(&request)?;
        let steps = planner.all_reduce_steps(&request, &plan, self.group.rank())?;
        let cached = Arc::new(CachedPlan { request, workspace_bytes, plan, steps });
        Ok(SharedPlan(Arc::clone(last.insert(cached))))
    }

    fn submit_for(
        &self,
        call: &AllReduce<'_>,
        name: fmt::Arguments<'_>,
        workspace: &Workspace,
        steps: &[Step],
        stream: &Stream,
    ) -> Result<()> {
        let output = call.output.as_bytes();
        let operands = &[call.input.as_bytes(), output, call.norm_out().unwrap_or(output)];
        let epilogue = call.epilogue.as_ref().map(|epilogue| (epilogue, call.output));
        let options =
            LaunchOptions { pdl: call.options.pdl && Step::are_kernels(steps), ..call.options };
        self.submit(&Submission { name, workspace, steps, operands, epilogue, options }, stream)
    }
}
