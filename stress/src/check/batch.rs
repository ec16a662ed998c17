//! Runs batches of cases: generate all inputs, make the calls, then check all outputs.

use std::{thread, time::Duration};

use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use symheap::{AllReduce, Graph, Method};

use super::{
    faults::{Fault, Kind},
    pools::Pools,
    reference::Reference,
    schedule::Case,
};
use crate::{
    failure::Outcome,
    oracle::{
        Tolerance,
        device::{Oracle, Trial},
        judge::judge,
    },
    session::{Rank, Session},
};

/// Each graph runs this often, on new inputs each time. An odd number, so that it meets both copies
/// of the flags and scratch space.
pub const REPLAYS: u64 = 3;

pub struct Runner<'a> {
    pub oracle: Oracle<'a>,
    pub pools: Pools,
    pub reference: Option<Reference<'a>>,
    pub graphs: bool,
    pub fault: Option<Fault>,
    /// The number of the next call, as the communicator counts.
    pub next_call: u64,
}

impl Runner<'_> {
    /// Runs as many of `cases` as fit at once, and says how many those were. Collective.
    pub fn run(&mut self, session: &mut Session, cases: &[Case], hold: bool) -> Outcome<usize> {
        let communicator = &self.oracle.rank.communicator;
        let world = communicator.group();
        let (mut calls, mut trials, mut methods) = (Vec::new(), Vec::new(), Vec::<Method>::new());
        for (case, (input, output)) in cases.iter().zip(self.pools.lay_out(cases)?) {
            let mut call = AllReduce::new(input, output).method(case.method).pdl(case.pdl);
            if let Some((_, point, delay)) = case.straggler.filter(|late| late.0 == world.rank()) {
                call = call.delay(point, delay);
            }
            let plan = communicator.supports(&call)?;
            session.record(&plan, communicator);
            let tolerance = Tolerance::of(&plan, case.dtype, world.size());
            trials.push(Trial { input, output, key: 0, data: case.data, tolerance });
            calls.push(call);
            methods.push(plan.method());
        }
        let graph = self.graphs.then(|| self.capture(&calls)).transpose()?;

        for _ in 0..if self.graphs { REPLAYS } else { 1 } {
            for (trial, call) in trials.iter_mut().zip(self.next_call..) {
                trial.key = data_key(session.common.seed, call);
            }
            let own_fault =
                self.fault.filter(|fault| fault.rank == world.rank()).and_then(|fault| {
                    let at = fault.call.checked_sub(self.next_call)? as usize;
                    (at < trials.len()).then_some((fault, at))
                });
            self.oracle.generate(&trials)?;
            if let Some((Fault { kind: Kind::Stall, .. }, at)) = own_fault {
                self.issue(&calls[..at])?;
                loop {
                    thread::park();
                }
            }
            self.launch(&calls, graph.as_ref(), hold.then_some(session.common.timeout / 2))?;
            if let Some((fault, at)) = own_fault {
                fault.spoil(&self.oracle, &trials[at])?;
            }
            judge(&self.oracle, session, &trials, &methods, self.next_call)?;
            if let Some(reference) = &self.reference {
                for (trial, call) in trials.iter().zip(self.next_call..) {
                    reference.compare(&self.oracle, trial, call)?;
                }
            }
            self.next_call += trials.len() as u64;
        }
        Ok(trials.len())
    }

    /// Every other graph registers its ordinary operands, as an inference engine's would.
    fn capture(&self, calls: &[AllReduce]) -> Outcome<Graph> {
        let Rank { communicator, stream, .. } = self.oracle.rank;
        let capture = || stream.capture(|| self.issue(calls));
        if self.next_call.is_multiple_of(2) { capture() } else { communicator.registering(capture) }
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

    fn issue(&self, calls: &[AllReduce]) -> Outcome {
        let Rank { communicator, stream, .. } = self.oracle.rank;
        calls.iter().try_for_each(|call| Ok(communicator.all_reduce(call, stream).map(drop)?))
    }
}

pub fn data_key(seed: u64, call: u64) -> u64 {
    let mut random = ChaCha8Rng::seed_from_u64(!seed);
    random.set_stream(call);
    random.random()
}
