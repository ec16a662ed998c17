//! Runs batches of cases: generate all inputs, make the calls, then check all outputs.

use std::time::Duration;

use symheap::{AllReduce, Graph, Method, testing::Tamper};

use super::{
    faults::{shortened, spoil},
    pools::Pools,
    reference::Reference,
    schedule::Case,
};
use crate::{
    oracle::{
        collective,
        device::Oracle,
        judge::judge,
        tolerance::Tolerance,
        trial::{Trial, data_key},
    },
    support::{
        context::{Context, REPLAYS, Rank},
        failure::Outcome,
        faults::{Faults, Kind},
    },
};

pub struct Runner<'a> {
    pub oracle: Oracle<'a>,
    pub pools: Pools,
    pub reference: Option<Reference<'a>>,
    pub graphs: bool,
    /// Whether the next graph registers its ordinary operands, as an inference engine's would.
    pub registers: bool,
    /// Those of this rank.
    pub faults: Faults,
    /// The number of the next call, as the communicator counts.
    pub next_call: u64,
}

impl Runner<'_> {
    /// Runs as many of `cases` as fit at once, and says how many those were. Collective.
    pub fn run(&mut self, context: &mut Context, cases: &[Case], hold: bool) -> Outcome<usize> {
        let communicator = &self.oracle.rank.communicator;
        let world = communicator.group();
        let (mut calls, mut methods) = (Vec::new(), Vec::<Method>::new());
        let mut trials = self.pools.lay_out(cases)?;
        for (case, trial) in cases.iter().zip(&mut trials) {
            if case.collective.kind != collective::Kind::AllReduce {
                trial.tolerance = Tolerance::of_other(case.collective, case.dtype, communicator);
                methods.push(Method::Auto);
                continue;
            }
            let call = all_reduce(case, trial);
            let plan = communicator.supports(&call)?;
            context.record(&plan, communicator);
            trial.tolerance = Tolerance::of(&plan, case.dtype, world.size());
            calls.push(call);
            methods.push(plan.method());
        }
        let is_prepared = |case: &Case| {
            case.epilogue.is_none() && case.fp32_acc && case.collective.is_plain_sum(case.dtype)
        };
        if !cases.iter().all(is_prepared) {
            communicator.prepare_calls(&calls)?;
        }
        let graph = self.graphs.then(|| self.capture(cases, &trials)).transpose()?;

        for _ in 0..if self.graphs { REPLAYS } else { 1 } {
            for (trial, call) in trials.iter_mut().zip(self.next_call..) {
                trial.key = data_key(context.common.seed, call);
            }
            let numbers = self.next_call..self.next_call + trials.len() as u64;
            context.reporter.remember(&context.report);
            self.oracle.generate(&trials)?;
            if numbers.clone().any(|number| self.faults.altering(number).next().is_some()) {
                self.issue_with_faults(cases, &trials)?;
            } else {
                self.launch(
                    cases,
                    &trials,
                    graph.as_ref(),
                    hold.then_some(context.common.timeout / 2),
                )?;
            }
            for (trial, number) in trials.iter().zip(numbers) {
                self.faults
                    .spoiling(number)
                    .try_for_each(|&fault| spoil(fault, &self.oracle, trial))?;
            }
            judge(&self.oracle, context, &trials, &methods, self.next_call)?;
            if let Some(reference) = &self.reference {
                let numbered = trials.iter().zip(self.next_call..);
                for (trial, call) in numbered.filter(|(trial, _)| trial.is_plain_sum()) {
                    reference.compare(&self.oracle, trial, call)?;
                }
            }
            self.next_call += trials.len() as u64;
        }
        Ok(trials.len())
    }

    fn capture(&self, cases: &[Case], trials: &[Trial]) -> Outcome<Graph> {
        let Rank { communicator, stream, .. } = self.oracle.rank;
        let capture = || stream.capture(|| self.issue(cases, trials));
        if self.registers { communicator.registering(capture) } else { capture() }
    }

    fn launch(
        &self,
        cases: &[Case],
        trials: &[Trial],
        graph: Option<&Graph>,
        hold: Option<Duration>,
    ) -> Outcome {
        let stream = &self.oracle.rank.stream;
        let _hold = hold.map(|limit| stream.hold(limit)).transpose()?;
        match graph {
            Some(graph) => Ok(stream.replay(graph)?),
            None => self.issue(cases, trials),
        }
    }

    /// The victim of a fault makes its calls one by one, while the others hold or replay theirs.
    fn issue_with_faults(&self, cases: &[Case], trials: &[Trial]) -> Outcome {
        for ((&(mut case), &(mut trial)), number) in cases.iter().zip(trials).zip(self.next_call..)
        {
            for fault in self.faults.altering(number) {
                match fault.kind {
                    Kind::Mismatch => trial = shortened(&trial)?,
                    _ => fault.plant(self.oracle.rank)?,
                }
                // There a straggler's delay would take the fault's place.
                case.straggler.take_if(|_| case.collective.kind != collective::Kind::AllReduce);
            }
            self.issue(&[case], &[trial])?;
        }
        Ok(())
    }

    fn issue(&self, cases: &[Case], trials: &[Trial]) -> Outcome {
        let rank @ Rank { communicator, stream, .. } = self.oracle.rank;
        for (case, trial) in cases.iter().zip(trials) {
            let late = case.straggler.filter(|late| late.0 == communicator.group().rank());
            if case.collective.kind == collective::Kind::AllReduce {
                let call = all_reduce(case, trial);
                let call = late.map_or(call, |(_, point, delay)| call.delay(point, delay));
                communicator.all_reduce(&call, stream)?;
                continue;
            }
            if let Some((_, point, delay)) = late {
                communicator.tamper_with_next_call(Tamper::Delay(point, delay));
            }
            trial.issue(rank)?;
        }
        Ok(())
    }
}

fn all_reduce<'a>(case: &Case, trial: &Trial<'a>) -> AllReduce<'a> {
    let call = trial.call().method(case.method).fp32_acc(case.fp32_acc);
    call.pdl(case.pdl).complete_late(case.completes_late)
}
