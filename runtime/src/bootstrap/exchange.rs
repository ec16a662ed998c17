//! Host-side collectives with deadlines, over any subset of a bootstrap's ranks.
//!
//! The first member gathers and then answers everyone. That takes 2(W - 1) messages, and when a
//! deadline passes it knows exactly who is missing.

use std::{
    any::Any,
    fmt::Debug,
    sync::Arc,
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use serde::{Serialize, de::DeserializeOwned};

use super::Bootstrap;
use crate::{
    backoff::Backoff,
    types::{Error, Result, VERDICT_TIME},
};

/// What an exchange needs of the watchdog, which itself starts over an exchange.
pub(crate) trait WaitWatcher: Send + Sync {
    /// Notes a wait for other ranks, which lasts until the result is dropped. It is a hang after
    /// `limit`, or after the timeout if a rank has stopped answering.
    fn begin_wait(&self, step: &str, limit: Duration, is_unbounded: bool) -> Arc<dyn Any>;

    /// Fails once there is a verdict.
    fn check(&self) -> Result<()>;
}

/// What a member sends: the step that it is in, and its value or its failure.
type Ballot = (String, Result<Vec<u8>>);
/// What the leader sends back.
type Tally = Result<Vec<Vec<u8>>>;

pub(crate) struct Exchange {
    bootstrap: Arc<dyn Bootstrap>,
    /// Ranks in the whole job, ascending.
    members: Vec<usize>,
    index: usize,
    channel: u16,
    timeout: Duration,
    watchdog: Option<Arc<dyn WaitWatcher>>,
    /// Set once a rank went missing: its late message would be taken for a later step's.
    broken: Mutex<Option<Error>>,
    /// A planted fault: the steps, of any exchange, that this rank passes before it fails one.
    pub steps_to_failure: Arc<Mutex<Option<usize>>>,
}

impl Exchange {
    pub fn world(bootstrap: Arc<dyn Bootstrap>, timeout: Duration) -> Self {
        let (members, index) = ((0..bootstrap.world_size()).collect(), bootstrap.rank());
        Self {
            bootstrap,
            members,
            index,
            channel: 0,
            timeout,
            watchdog: None,
            broken: Mutex::default(),
            steps_to_failure: Arc::default(),
        }
    }

    /// An exchange among `members`, which include this rank, on a channel that none of them uses.
    pub fn subset(&self, members: Vec<usize>, channel: u16) -> Self {
        let index = members.partition_point(|&rank| rank < self.bootstrap.rank());
        let bootstrap = Arc::clone(&self.bootstrap);
        Self {
            bootstrap,
            members,
            index,
            channel,
            timeout: self.timeout,
            watchdog: self.watchdog.clone(),
            broken: Mutex::default(),
            steps_to_failure: Arc::clone(&self.steps_to_failure),
        }
    }

    /// From now on a verdict ends any wait, and a wait that lasts raises the alarm.
    pub fn watched_by(&mut self, watchdog: Arc<dyn WaitWatcher>) {
        self.watchdog = Some(watchdog);
    }

    /// Runs a collective step of another library. It cannot be ended, but can get a verdict.
    pub fn inside_library<T>(&self, step: &str, work: impl FnOnce() -> T) -> T {
        let _wait = self.watchdog.as_ref().map(|own| own.begin_wait(step, self.timeout, true));
        work()
    }

    pub fn channel(&self) -> u16 {
        self.channel
    }

    pub fn bootstrap(&self) -> Arc<dyn Bootstrap> {
        Arc::clone(&self.bootstrap)
    }

    pub fn members(&self) -> &[usize] {
        &self.members
    }

    /// This rank's place among the members.
    pub fn index(&self) -> usize {
        self.index
    }

    /// Gives every member all the values, or every member the first failure. `step` completes the
    /// sentence "rank 3 failed to ...".
    pub fn vote<T: Serialize + DeserializeOwned>(
        &self,
        step: &str,
        own: Result<T>,
    ) -> Result<Vec<T>> {
        self.vote_within(self.timeout, step, own)
    }

    /// A vote on a step whose result stays with each rank.
    pub fn confirm<T>(&self, step: &str, own: Result<T>) -> Result<T> {
        self.vote(step, own.as_ref().map(drop).map_err(Error::clone))?;
        own
    }

    /// Fails on every member unless all pass the same value.
    pub fn agree<T>(&self, what: &str, own: T) -> Result<()>
    where
        T: Serialize + DeserializeOwned + PartialEq + Debug,
    {
        let values = self.vote(&format!("agree on {what}"), Ok(own))?;
        match values.iter().position(|value| *value != values[0]) {
            None => Ok(()),
            Some(other) => Err(Error::Mismatch(format!(
                "ranks disagree on {what}: rank {} has {:?}, rank {} has {:?}",
                self.members[0], values[0], self.members[other], values[other]
            ))),
        }
    }

    pub fn vote_within<T: Serialize + DeserializeOwned>(
        &self,
        timeout: Duration,
        step: &str,
        own: Result<T>,
    ) -> Result<Vec<T>> {
        let mut broken = self.broken.lock();
        if let Some(error) = &*broken {
            return Err(error.clone());
        }
        let ballot = (step.to_owned(), self.count_step().and(own).and_then(|value| encode(&value)));
        let run = |timeout| {
            if self.index == 0 { self.lead(timeout, ballot) } else { self.follow(timeout, &ballot) }
        };
        let tally = match &self.watchdog {
            // The watchdogs can tell a stopped rank from a late one, so they get to speak first.
            Some(watchdog) => {
                let _wait = watchdog.begin_wait(step, timeout, false);
                run(timeout + VERDICT_TIME)
            }
            None => run(timeout),
        };
        if let Err(error @ Error::RanksMissing { .. }) = &tally {
            *broken = Some(error.clone());
        }
        tally?.iter().map(|bytes| decode(bytes)).collect()
    }

    fn count_step(&self) -> Result<()> {
        let mut left = self.steps_to_failure.lock();
        let fails = *left == Some(0);
        *left = left.and_then(|steps| steps.checked_sub(1));
        if fails { Err(Error::System("a planted failure".into())) } else { Ok(()) }
    }

    fn lead(&self, timeout: Duration, own: Ballot) -> Tally {
        let step = own.0.clone();
        let mut ballots: Vec<Option<Ballot>> = self.members.iter().map(|_| None).collect();
        ballots[0] = Some(own);
        self.poll(timeout, || {
            for (ballot, &rank) in ballots.iter_mut().zip(&self.members) {
                if ballot.is_none() {
                    *ballot = self.receive(rank)?;
                }
            }
            Ok(ballots.iter().all(Option::is_some).then_some(()))
        })?;

        let absent = ballots.iter().zip(&self.members).filter(|(ballot, _)| ballot.is_none());
        let ranks: Vec<usize> = absent.map(|(_, &rank)| rank).collect();
        // A missing rank will not take its answer either.
        let patience = if ranks.is_empty() { timeout } else { timeout.min(ANSWER_MARGIN) };
        let tally = if ranks.is_empty() {
            let ballots = ballots.into_iter().flatten().zip(&self.members);
            ballots.map(|(ballot, &rank)| self.count(&step, rank, ballot)).collect()
        } else {
            Err(Error::RanksMissing { ranks, step, waited: timeout })
        };
        let answer = encode(&tally)?;
        for &rank in &self.members[1..] {
            self.bootstrap.send(rank, self.channel, &answer)?;
        }
        self.poll(patience, || Ok(self.bootstrap.try_flush()?.then_some(())))?;
        tally
    }

    fn count(&self, step: &str, rank: usize, (their_step, value): Ballot) -> Result<Vec<u8>> {
        match value {
            Ok(_) if their_step != step => Err(Error::Mismatch(format!(
                "rank {} came to {step}, but rank {rank} came to {their_step}",
                self.members[0]
            ))),
            Err(Error::System(cause)) => Err(Error::Setup { rank, step: their_step, cause }),
            other => other,
        }
    }

    fn follow(&self, timeout: Duration, own: &Ballot) -> Tally {
        let leader = self.members[0];
        self.bootstrap.send(leader, self.channel, &encode(own)?)?;
        // The leader's deadline must pass first, or it would be blamed for whoever it waits for.
        let waited = timeout + ANSWER_MARGIN;
        let tally =
            self.poll(waited, || self.bootstrap.try_flush().and_then(|_| self.receive(leader)))?;
        tally.unwrap_or_else(|| {
            Err(Error::RanksMissing { ranks: vec![leader], step: own.0.clone(), waited })
        })
    }

    /// Repeats `attempt` until it gives a value or the time is up.
    fn poll<T>(
        &self,
        timeout: Duration,
        mut attempt: impl FnMut() -> Result<Option<T>>,
    ) -> Result<Option<T>> {
        let (start, mut backoff) = (Instant::now(), Backoff::default());
        loop {
            self.watchdog.as_ref().map_or(Ok(()), |watchdog| watchdog.check())?;
            let value = attempt()?;
            if value.is_some() || start.elapsed() >= timeout {
                return Ok(value);
            }
            backoff.pause();
        }
    }

    fn receive<T: DeserializeOwned>(&self, from: usize) -> Result<Option<T>> {
        self.bootstrap.try_receive(from, self.channel)?.map(|bytes| decode(&bytes)).transpose()
    }
}

const ANSWER_MARGIN: Duration = Duration::from_secs(1);

fn encode<T: Serialize>(value: &T) -> Result<Vec<u8>> {
    postcard::to_stdvec(value).map_err(Error::system("encode a bootstrap message"))
}

fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    postcard::from_bytes(bytes).map_err(Error::system("decode a bootstrap message"))
}
