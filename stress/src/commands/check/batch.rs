//! Runs batches of cases: generate all inputs, make the calls, then check all outputs.

use std::time::Duration;

use symheap::{AllReduce, Graph, Method};

use super::{
    faults::{shortened, spoil},
    pools::Pools,
    reference::Reference,
    schedule::Case,
};
use crate::{
    oracle::{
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
            let call = trial.call().method(case.method).fp32_acc(case.fp32_acc);
            let mut call = call.pdl(case.pdl).complete_late(case.completes_late);
            if let Some((_, point, delay)) = case.straggler.filter(|late| late.0 == world.rank()) {
                call = call.delay(point, delay);
            }
            let plan = communicator.supports(&call)?;
            context.record(&plan, communicator);
            trial.tolerance = Tolerance::of(&plan, case.dtype, world.size());
            calls.push(call);
            methods.push(plan.method());
        }
        if cases.iter().any(|case| case.epilogue.is_some() || !case.fp32_acc) {
            communicator.prepare_calls(&calls)?;
        }
        let graph = self.graphs.then(|| self.capture(&calls)).transpose()?;

        for _ in 0..if self.graphs { REPLAYS } else { 1 } {
            for (trial, call) in trials.iter_mut().zip(self.next_call..) {
                trial.key = data_key(context.common.seed, call);
            }
            let numbers = self.next_call..self.next_call + calls.len() as u64;
            context.reporter.remember(&context.report);
            self.oracle.generate(&trials)?;
            if numbers.clone().any(|number| self.faults.altering(number).next().is_some()) {
                self.issue_with_faults(&calls, &trials)?;
            } else {
                self.launch(&calls, graph.as_ref(), hold.then_some(context.common.timeout / 2))?;
            }
            for (trial, number) in trials.iter().zip(numbers) {
                self.faults
                    .spoiling(number)
                    .try_for_each(|&fault| spoil(fault, &self.oracle, trial))?;
            }
            judge(&self.oracle, context, &trials, &methods, self.next_call)?;
            if let Some(reference) = &self.reference {
                for (trial, call) in trials.iter().zip(self.next_call..) {
                    reference.compare(&self.oracle, trial, call)?;
                }
            }
            self.next_call += trials.len() as u64;
        }
        Ok(trials.len())
    }

    fn capture(&self, calls: &[AllReduce]) -> Outcome<Graph> {
        let Rank { communicator, stream, .. } = self.oracle.rank;
        let capture = || stream.capture(|| self.issue(calls));
        if self.registers { communicator.registering(capture) } else { capture() }
    }

    fn launch(
        &self,
        calls: &[AllReduce],
        graph: Option<&Graph>,
        hold: Option<Duration>,
    ) -> Outcome {
        let stream = &self.oracle.rank.stream;
        let _hold = hold.map(|limit| stream.hold(limit)).transpose()?;
        match graph {
            Some(graph) => Ok(stream.replay(graph)?),
            None => self.issue(calls),
        }
    }

    /// The victim of a fault makes its calls one by one, while the others hold or replay theirs.
    fn issue_with_faults(&self, calls: &[AllReduce], trials: &[Trial]) -> Outcome {
        for ((mut call, trial), number) in calls.iter().copied().zip(trials).zip(self.next_call..) {
            for fault in self.faults.altering(number) {
                match fault.kind {
                    Kind::Mismatch => call = shortened(call, trial)?,
                    _ => fault.plant(self.oracle.rank)?,
                }
            }
            self.issue(&[call])?;
        }
        Ok(())
    }

    fn issue(&self, calls: &[AllReduce]) -> Outcome {
        let Rank { communicator, stream, .. } = self.oracle.rank;
        calls.iter().try_for_each(|call| Ok(communicator.all_reduce(call, stream).map(drop)?))
    }
}
