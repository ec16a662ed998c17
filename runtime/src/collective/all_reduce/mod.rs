//! The all-reduce, with or without an epilogue.

mod description;
mod epilogue;
mod registrar;

use std::{fmt, sync::Arc};

pub use description::AllReduce;
pub use epilogue::{Epilogue, Scale};
pub(super) use registrar::Registrar;
use symheap_kernels::abi::VECTOR_BYTES;

use super::{Communicator, submit::Submission};
use crate::{
    plan::{Plan, Request, Step},
    stream::Stream,
    types::{Error, Result},
};

/// All of a call that does not depend on its operands' addresses.
pub(super) struct CachedPlan {
    request: Request,
    plan: Plan,
    steps: Vec<Step>,
}

impl Communicator {
    /// How `call` would run, or why it would not. Local, and the same on all ranks.
    pub fn supports(&self, call: &AllReduce<'_>) -> Result<Plan> {
        self.planner.plan(&call.request(&self.group)?)
    }

    /// Queues an all-reduce on `stream`. It waits for nothing and allocates no device memory, so it
    /// can be captured in a graph. A call that returns an error queues nothing.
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
        fusion.spec.ragged |= !call.input.as_bytes().address().is_multiple_of(VECTOR_BYTES as u64);
        let step = self.planner.epilogue_step(fusion, dtype, count);
        self.submit_for(call, format_args!("epilogue_alone"), &[step], stream)
    }

    fn reduce_as_given(&self, call: &AllReduce<'_>, stream: &Stream) -> Result<Plan> {
        let cached = self.plan_for(call.request(&self.group)?)?;
        self.submit_for(call, format_args!("all_reduce {}", cached.plan), &cached.steps, stream)?;
        Ok(cached.plan)
    }

    fn plan_for(&self, request: Request) -> Result<Arc<CachedPlan>> {
        let mut last = self.last_plan.lock();
        if let Some(cached) = last.as_ref().filter(|cached| cached.request == request) {
            return Ok(Arc::clone(cached));
        }
        let plan = self.planner.plan(&request)?;
        let steps = self.planner.all_reduce_steps(&request, &plan)?;
        Ok(Arc::clone(last.insert(Arc::new(CachedPlan { request, plan, steps }))))
    }

    fn submit_for(
        &self,
        call: &AllReduce<'_>,
        name: fmt::Arguments<'_>,
        steps: &[Step],
        stream: &Stream,
    ) -> Result<()> {
        let operands = &[call.input.as_bytes(), call.output.as_bytes()];
        let epilogue = call.epilogue.as_ref().map(|epilogue| (epilogue, call.output));
        self.submit(&Submission { name, steps, operands, epilogue, options: call.options }, stream)
    }
}
