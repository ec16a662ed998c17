//! The one method by which everything is timed.

use std::{
    cell::RefCell,
    time::{Duration, Instant},
};

use symheap::{AllReduce, Backend, DeviceBuffer, DeviceSlice, Dtype, Event, Method, Result};

use super::trace::Span;
use crate::{
    oracle::{device::Oracle, trial::Trial},
    support::{context::Rank, failure::Outcome, report::Row},
};

const REPLAYS: usize = 7;
/// Launches that a held stream takes without making the host wait.
const HELD_LAUNCHES: u32 = 200;

/// Of one call, on the slowest rank, over several replays.
#[derive(Clone, Debug, PartialEq)]
pub struct Timing {
    pub median: Duration,
    pub spread: Duration,
    /// Each rank's own median.
    pub by_rank: Vec<Duration>,
}

impl Timing {
    /// `by_rank[r][i]` is the time of replay `i` on rank `r`.
    fn of(by_rank: &[Vec<Duration>], calls: u32) -> Self {
        let slowest = |replay: usize| by_rank.iter().map(|times| times[replay]).max();
        let mut times: Vec<Duration> = (0..by_rank[0].len()).filter_map(slowest).collect();
        times.sort_unstable();
        let (median, spread) = (times[times.len() / 2], times[times.len() - 1] - times[0]);
        let own_median = |own: &Vec<Duration>| *own.clone().select_nth_unstable(own.len() / 2).1;
        let by_rank = by_rank.iter().map(|own| own_median(own) / calls).collect();
        Self { median: median / calls, spread: spread / calls, by_rank }
    }

    /// `bus_share` is the part of `bytes` that crosses each rank's link, by nccl-tests' convention.
    pub fn row(self, method: &str, dtype: Dtype, bytes: usize, bus_share: f64) -> Row {
        let algbw = gigabytes_a_second(bytes, micros(self.median));
        Row {
            op: "all_reduce",
            reduction: Some("sum"),
            method: method.into(),
            dtype,
            bytes,
            hidden: None,
            sharded_residual: false,
            in_place: false,
            time_us: micros(self.median),
            expected_us: None,
            spread_us: micros(self.spread),
            rank_times_us: self.by_rank.into_iter().map(micros).collect(),
            algbw,
            busbw: algbw * bus_share,
            wrong: 0,
            buffers: "symmetric",
            auto: false,
            traffic: Vec::new(),
        }
    }
}

pub fn micros(time: Duration) -> f64 {
    time.as_secs_f64() * 1e6
}

pub fn gigabytes_a_second(bytes: usize, time_us: f64) -> f64 {
    bytes as f64 / time_us.max(1e-3) / 1e3
}

#[derive(Clone, Copy, Debug)]
pub struct Repeats {
    pub calls: u32,
    pub warmup_calls: u32,
    pub eager: bool,
}

pub struct Timer<'a> {
    rank: &'a Rank,
    /// Recorded on all ranks at once; the start; the end.
    events: [Event; 3],
    /// For an empty all-reduce, which lines the ranks up on the device.
    nothing: DeviceBuffer<f32>,
    /// Every timed run on this rank.
    pub spans: RefCell<Vec<Span>>,
}

impl<'a> Timer<'a> {
    /// Collective.
    pub fn new(rank: &'a Rank) -> Result<Self> {
        rank.communicator.prepare(&[Method::OneShotLl], &[Dtype::Fp32])?;
        let create = || {
            let events = [rank.runtime.event()?, rank.runtime.event()?, rank.runtime.event()?];
            Ok(Self { rank, events, nothing: rank.runtime.alloc(0)?, spans: RefCell::default() })
        };
        let timer = rank.communicator.group().vote("prepare to time", create())?;
        timer.line_up(&timer.events[0]).map(|()| timer)
    }

    /// Records `event` at the same moment on all ranks.
    fn line_up(&self, event: &Event) -> Result<()> {
        let call = AllReduce::in_place(&self.nothing).method(Method::OneShotLl);
        self.rank.communicator.all_reduce(&call, &self.rank.stream)?;
        self.rank.stream.record(event)
    }

    /// Times `issue` on the trials in rotation. Each timed run is queued behind another, so that
    /// launching it costs nothing. Afterwards the first `repeats.calls` trials hold results. Collective.
    pub fn time(
        &self,
        oracle: &Oracle,
        name: &str,
        repeats: Repeats,
        trials: &[Trial],
        issue: impl Fn(&Trial) -> Result<()>,
    ) -> Outcome<Timing> {
        // Poisons the outputs again, so that what is checked is what was timed.
        let (prepare, bytes) = (|| oracle.generate(trials), trials[0].bytes());
        self.time_calls((name, bytes), repeats, prepare, |call| issue(&trials[call % trials.len()]))
    }

    /// The same for any calls, by their number. `prepare` comes after the warm-up.
    pub fn time_calls(
        &self,
        (name, bytes): (&str, usize),
        repeats: Repeats,
        prepare: impl FnOnce() -> Result<()>,
        issue: impl Fn(usize) -> Result<()>,
    ) -> Outcome<Timing> {
        let (Rank { communicator, stream, .. }, Repeats { calls, .. }) = (self.rank, repeats);
        let issue_many = |calls: u32| (0..calls as usize).try_for_each(&issue);
        // At least once, since a library may set itself up on first use, which a capture forbids.
        issue_many(repeats.warmup_calls.max(1))?;
        prepare()?;
        let graph = (!repeats.eager).then(|| stream.capture(|| issue_many(calls))).transpose()?;
        let run = || graph.as_ref().map_or_else(|| issue_many(calls), |graph| stream.replay(graph));

        let [origin, start, end] = &self.events;
        let mut times = Vec::new();
        for _ in 0..REPLAYS {
            run()?;
            self.line_up(start)?;
            run()?;
            stream.record(end)?;
            communicator.synchronize(stream)?;
            let (start, length) = (start.since(origin)?, end.since(start)?);
            self.spans.borrow_mut().push(Span { name: name.into(), bytes, calls, start, length });
            times.push(length);
        }
        Ok(Timing::of(&communicator.group().host_all_gather(times)?, calls))
    }

    /// Times single calls on a cold cache. `run` makes one, between `start` and `stop`, while the
    /// stream is held so that the host is out of the measurement. Collective.
    pub fn time_cold(
        &self,
        flush: DeviceSlice<u8>,
        run: impl Fn(&Stopwatch) -> Result<()>,
    ) -> Outcome<Timing> {
        let (Rank { communicator, stream, .. }, [_, start, end]) = (self.rank, &self.events);
        let (stopwatch, mut times) = (Stopwatch { timer: self, flush }, Vec::new());
        // Not held, since a library may set itself up on first use.
        run(&stopwatch)?;
        for _ in 0..self.single_calls() {
            communicator.synchronize(stream)?;
            let hold = stream.hold(Duration::from_secs(1))?;
            run(&stopwatch)?;
            drop(hold);
            times.push(end.since(start)?);
        }
        communicator.synchronize(stream)?;
        Ok(Timing::of(&communicator.group().host_all_gather(times)?, 1))
    }

    /// On a GPU single calls vary by microseconds, so it takes many to tell two libraries apart.
    fn single_calls(&self) -> usize {
        if self.rank.runtime.backend() == Backend::Cuda { 41 } else { REPLAYS }
    }

    /// How many calls of `issue` take about `budget`, judging by one. Collective.
    pub fn calls_within(&self, budget: Duration, issue: impl Fn() -> Result<()>) -> Outcome<u32> {
        let [_, start, end] = &self.events;
        issue()?;
        self.line_up(start)?;
        issue()?;
        self.rank.stream.record(end)?;
        let slowest =
            self.rank.communicator.group().host_all_gather(end.since(start)?)?.into_iter().max();
        Ok((budget.div_duration_f64(slowest.unwrap_or(budget)) as u32).max(1))
    }

    /// What `issue` costs the host, with the device held so that it cannot push back. Collective.
    pub fn host_cost(&self, issue: impl Fn() -> Result<()>) -> Outcome<Timing> {
        let Rank { communicator, stream, .. } = self.rank;
        let mut times = Vec::new();
        for _ in 0..REPLAYS {
            let hold = stream.hold(Duration::from_secs(1))?;
            let start = Instant::now();
            (0..HELD_LAUNCHES).try_for_each(|_| issue())?;
            times.push(start.elapsed());
            drop(hold);
            communicator.synchronize(stream)?;
        }
        Ok(Timing::of(&communicator.group().host_all_gather(times)?, HELD_LAUNCHES))
    }
}

pub struct Stopwatch<'a> {
    timer: &'a Timer<'a>,
    flush: DeviceSlice<'a, u8>,
}

impl Stopwatch<'_> {
    pub fn start(&self) -> Result<()> {
        self.timer.rank.stream.fill(self.flush, 0)?;
        self.timer.line_up(&self.timer.events[1])
    }

    pub fn stop(&self) -> Result<()> {
        self.timer.rank.stream.record(&self.timer.events[2])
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
            Timing {
                median: Duration::from_micros(5),
                spread: Duration::from_micros(6),
                by_rank: [2, 3].map(Duration::from_micros).into()
            }
        );
    }
}
