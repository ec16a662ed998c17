//! The one method by which everything is timed.

use std::time::Duration;

use symheap::{AllReduce, DeviceBuffer, Event, Method, Result};

use crate::{failure::Outcome, oracle::device::Trial, session::Rank};

const REPLAYS: usize = 7;

/// Of one call, on the slowest rank, over several replays.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Timing {
    pub median: Duration,
    pub spread: Duration,
}

impl Timing {
    /// `by_rank[r][i]` is the time of replay `i` on rank `r`.
    fn of(by_rank: &[Vec<Duration>], calls: u32) -> Self {
        let slowest = |replay: usize| by_rank.iter().map(|times| times[replay]).max();
        let mut times: Vec<Duration> = (0..by_rank[0].len()).filter_map(slowest).collect();
        times.sort_unstable();
        Self {
            median: times[times.len() / 2] / calls,
            spread: (times[times.len() - 1] - times[0]) / calls,
        }
    }
}

pub struct Timer<'a> {
    rank: &'a Rank,
    calls: u32,
    warmup_calls: u32,
    eager: bool,
    events: (Event, Event),
    /// For an empty all-reduce, which lines the ranks up on the device.
    nothing: DeviceBuffer<f32>,
}

impl<'a> Timer<'a> {
    /// Collective.
    pub fn new(rank: &'a Rank, calls: u32, warmup_calls: u32, eager: bool) -> Result<Self> {
        rank.communicator.prepare(&[Method::OneShot], &[symheap::Dtype::Fp32])?;
        let create = || {
            let events = (rank.runtime.event()?, rank.runtime.event()?);
            Ok(Self { rank, calls, warmup_calls, eager, events, nothing: rank.runtime.alloc(0)? })
        };
        rank.communicator.group().vote("prepare to time", create())
    }

    /// Times `issue` on the trials in rotation. Each timed run is queued behind another, so that
    /// launching it costs nothing. Collective.
    pub fn time(&self, trials: &[Trial], issue: impl Fn(&Trial) -> Result<()>) -> Outcome<Timing> {
        let Rank { communicator, stream, .. } = self.rank;
        let issue_many =
            |calls: u32| trials.iter().cycle().take(calls as usize).try_for_each(&issue);
        // At least once for each trial, since all are checked afterwards.
        issue_many(self.warmup_calls.max(trials.len() as u32))?;
        let graph = (!self.eager).then(|| stream.capture(|| issue_many(self.calls))).transpose()?;
        let run =
            || graph.as_ref().map_or_else(|| issue_many(self.calls), |graph| stream.replay(graph));

        let (start, end) = &self.events;
        let mut times = Vec::new();
        for _ in 0..REPLAYS {
            run()?;
            communicator
                .all_reduce(&AllReduce::in_place(&self.nothing).method(Method::OneShot), stream)?;
            stream.record(start)?;
            run()?;
            stream.record(end)?;
            communicator.synchronize(stream)?;
            times.push(end.since(start)?);
        }
        Ok(Timing::of(&communicator.group().host_all_gather(times)?, self.calls))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_timing_is_the_median_of_the_slowest_ranks() {
        let micros = |times: [u64; 3]| times.map(Duration::from_micros).to_vec();
        let timing = Timing::of(&[micros([10, 50, 20]), micros([30, 10, 90])], 10);
        assert_eq!(
            timing,
            Timing { median: Duration::from_micros(5), spread: Duration::from_micros(6) }
        );
    }
}
