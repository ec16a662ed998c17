//! Times one configuration of ours, and checks its results.

use symheap::{AllReduce, Method, Plan, testing::Traffic};

use super::timing::{Repeats, Timer, Timing};
use crate::{
    failure::Outcome,
    oracle::{
        Tolerance,
        device::{Oracle, Trial},
        judge::judge,
    },
    session::{Rank, Session},
};

pub struct Bench<'a> {
    pub oracle: Oracle<'a>,
    pub timer: Timer<'a>,
    pub repeats: Repeats,
}

pub fn call<'a>(trial: &Trial<'a>, method: Method, blocks: Option<u32>) -> AllReduce<'a> {
    let call = AllReduce::new(trial.input, trial.output).method(method).pdl(true);
    blocks.map_or(call, |blocks| call.blocks(blocks))
}

impl<'a> Bench<'a> {
    /// Collective.
    pub fn new(rank: &'a Rank, repeats: Repeats) -> Outcome<Self> {
        Ok(Self { oracle: Oracle::new(rank)?, timer: Timer::new(rank)?, repeats })
    }

    /// What each rank sends in one call; nothing on a GPU. Collective.
    pub fn traffic(&self, trial: &Trial, method: Method) -> Outcome<Vec<Traffic>> {
        let Rank { runtime, communicator, stream } = self.oracle.rank;
        let own = runtime.count_traffic(|| {
            communicator.all_reduce(&call(trial, method, None), stream).map(drop)
        })?;
        Ok(communicator.group().host_all_gather(own)?.into_iter().flatten().collect())
    }

    /// Collective.
    pub fn measure(
        &self,
        session: &mut Session,
        trials: &[Trial],
        method: Method,
        blocks: Option<u32>,
    ) -> Outcome<(Plan, Timing)> {
        let Rank { communicator, stream, .. } = self.oracle.rank;
        let plan = communicator.supports(&call(&trials[0], method, blocks))?;
        let tolerance = Tolerance::of(&plan, trials[0].input.dtype(), session.job.size());
        let trials: Vec<_> = trials
            .iter()
            .take(self.repeats.calls as usize)
            .map(|&trial| Trial { tolerance, ..trial })
            .collect();
        let issue =
            |trial: &Trial| communicator.all_reduce(&call(trial, method, blocks), stream).map(drop);
        let timing = self.timer.time(&self.oracle, method.name(), self.repeats, &trials, issue)?;
        session.record(&plan, communicator);
        let first = session.report.calls_checked;
        judge(&self.oracle, session, &trials, &vec![plan.method(); trials.len()], first)?;
        Ok((plan, timing))
    }
}
