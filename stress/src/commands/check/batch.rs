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
        faults::{Fault, Kind},
    },
};

pub struct Runner<'a> {
    pub oracle: Oracle<'a>,
    pub pools: Pools,
    pub reference: Option<Reference<'a>>,
    pub graphs: bool,
    /// Whether the next graph registers its ordinary operands, as an inference engine's would.
    pub registers: bool,
    pub fault: Option<Fault>,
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
            let fault = self.fault.filter(|fault| fault.rank == world.rank());
            context.reporter.remember(&context.report);
            self.oracle.generate(&trials)?;
            match fault {
                Some(fault) if numbers.clone().any(|number| fault.alters(number)) => {
                    self.issue_with(fault, &calls, &trials)?
                }
                _ => {
                    self.launch(&calls, graph.as_ref(), hold.then_some(context.common.timeout / 2))?
                }
            }
            if let Some(fault) =
                fault.filter(|f| f.kind.spoils_output() && numbers.contains(&f.call))
            {
                spoil(fault, &self.oracle, &trials[(fault.call - numbers.start) as usize])?;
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
    fn issue_with(&self, fault: Fault, calls: &[AllReduce], trials: &[Trial]) -> Outcome {
        calls.iter().zip(trials).zip(self.next_call..).try_for_each(|((&call, trial), number)| {
            match fault.alters(number) {
                true if fault.kind == Kind::Mismatch => self.issue(&[shortened(call, trial)?]),
                true => fault
                    .plant(self.oracle.rank)
                    .map_err(Into::into)
                    .and_then(|()| self.issue(&[call])),
                false => self.issue(&[call]),
            }
        })
    }

    fn issue(&self, calls: &[AllReduce]) -> Outcome {
        let Rank { communicator, stream, .. } = self.oracle.rank;
        calls.iter().try_for_each(|call| Ok(communicator.all_reduce(call, stream).map(drop)?))
    }
}
