//! Times one configuration of ours, and checks its results.

use symheap::{AllReduce, Method, Plan, Result, testing::Traffic};

use super::timer::{Repeats, Timer, Timing};
use crate::{
    oracle::{collective::Kind, device::Oracle, judge::judge, tolerance::Tolerance, trial::Trial},
    support::{
        context::{Context, Rank},
        failure::Outcome,
    },
};

pub struct Bench<'a> {
    pub oracle: Oracle<'a>,
    pub timer: Timer<'a>,
    pub repeats: Repeats,
}

/// One way to run a workload.
#[derive(Clone, Copy, Debug)]
pub struct Variant {
    pub method: Method,
    pub blocks: Option<u32>,
    pub fp32_acc: bool,
    /// Whether the sum, the epilogue and any MoE finalize are separate calls.
    pub is_unfused: bool,
    /// Whether the result overwrites the input.
    pub is_in_place: bool,
}

impl Variant {
    pub fn of(method: Method) -> Self {
        Self { method, blocks: None, fp32_acc: true, is_unfused: false, is_in_place: false }
    }

    /// The call that sums.
    pub fn call<'a>(&self, trial: &Trial<'a>) -> AllReduce<'a> {
        let call =
            if self.is_unfused { AllReduce::new(trial.input, trial.output) } else { trial.call() };
        let call = call.method(self.method).fp32_acc(self.fp32_acc).pdl(true);
        self.blocks.map_or(call, |blocks| call.blocks(blocks))
    }

    pub fn issue(
        &self,
        rank @ Rank { communicator, stream, .. }: &Rank,
        trial: &Trial,
    ) -> Result<()> {
        if trial.collective.kind != Kind::AllReduce {
            return trial.issue(rank);
        }
        if self.is_unfused && trial.fused.is_some_and(|own| own.setting.routing.is_some()) {
            communicator.moe_finalize_alone(&trial.call().pdl(true), stream)?;
        }
        communicator.all_reduce(&self.call(trial), stream)?;
        if !self.is_unfused {
            return Ok(());
        }
        communicator.epilogue_alone(
            &trial.call().with_operands(trial.output, trial.output).pdl(true),
            stream,
        )
    }
}

impl<'a> Bench<'a> {
    /// Collective.
    pub fn new(rank: &'a Rank, repeats: Repeats) -> Outcome<Self> {
        Ok(Self { oracle: Oracle::new(rank)?, timer: Timer::new(rank)?, repeats })
    }

    /// What each rank sends in one call; nothing on a GPU. Collective.
    pub fn traffic(&self, trial: &Trial, variant: Variant) -> Outcome<Vec<Traffic>> {
        let (rank, (_, trials)) = (self.oracle.rank, self.prepare(&[*trial], variant)?);
        let own = rank.runtime.count_traffic(|| variant.issue(rank, &trials[0]))?;
        Ok(rank.communicator.group().host_all_gather(own)?.into_iter().flatten().collect())
    }

    /// Runs one call and checks it. Collective.
    pub fn check(&self, context: &mut Context, trial: &Trial, variant: Variant) -> Outcome {
        context.plant_defects(self.oracle.rank, context.report.calls_checked)?;
        let (plan, trials) = self.prepare(std::slice::from_ref(trial), variant)?;
        self.oracle.generate(&trials)?;
        variant.issue(self.oracle.rank, &trials[0])?;
        self.judge(context, &trials, plan)
    }

    /// With the plan, if it is an all-reduce. Collective.
    pub fn measure(
        &self,
        context: &mut Context,
        trials: &[Trial],
        variant: Variant,
    ) -> Outcome<(Option<Plan>, Timing)> {
        context.plant_defects(self.oracle.rank, context.report.calls_checked)?;
        let (plan, trials) = self.prepare(trials, variant)?;
        let issue = |trial: &Trial| variant.issue(self.oracle.rank, trial);
        let timing =
            self.timer.time(&self.oracle, variant.method.name(), self.repeats, &trials, issue)?;
        // Sums of sums overflow, so the calls that are checked start afresh.
        if variant.is_in_place {
            self.oracle.generate(&trials)?;
            trials.iter().try_for_each(issue)?;
        }
        self.judge(context, &trials, plan).map(|()| (plan, timing))
    }

    /// The trials that will run, with what to expect of them.
    fn prepare<'t>(
        &self,
        trials: &[Trial<'t>],
        variant: Variant,
    ) -> Outcome<(Option<Plan>, Vec<Trial<'t>>)> {
        let place = |&trial: &Trial<'t>| match variant.is_in_place {
            true => Trial { output: trial.input, ..trial },
            false => trial,
        };
        let mut trials: Vec<_> =
            trials.iter().take(self.repeats.calls as usize).map(place).collect();
        let (communicator, call) = (&self.oracle.rank.communicator, variant.call(&trials[0]));
        let (collective, dtype, world) =
            (trials[0].collective, trials[0].input.dtype(), communicator.group());
        let (plan, tolerance) = if collective.kind == Kind::AllReduce {
            communicator.prepare_calls(&[call])?;
            let plan = communicator.supports(&call)?;
            (Some(plan), Tolerance::of(&plan, dtype, world.size()))
        } else {
            communicator.prepare_operation(
                collective.kind.operation(),
                collective.reduction,
                dtype,
            )?;
            (None, Tolerance::of_other(collective, dtype, communicator))
        };
        for trial in &mut trials {
            trial.tolerance = tolerance;
            if let Some(fused) = &mut trial.fused {
                fused.setting.is_sharded &= !variant.is_unfused;
            }
        }
        Ok((plan, trials))
    }

    fn judge(&self, context: &mut Context, trials: &[Trial], plan: Option<Plan>) -> Outcome {
        plan.iter().for_each(|plan| context.record(plan, &self.oracle.rank.communicator));
        let (first, method) =
            (context.report.calls_checked, plan.map_or(Method::Auto, |own| own.method()));
        judge(&self.oracle, context, trials, &vec![method; trials.len()], first)
    }
}
