//! Host-side collectives with deadlines, over any subset of a bootstrap's ranks.
//!
//! The first member gathers and then answers everyone. That takes 2(W - 1) messages, and when a
//! deadline passes it knows exactly who is missing.

use std::{
    fmt::Debug,
    hash::BuildHasher,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use parking_lot::Mutex;
use rustc_hash::FxBuildHasher;
use serde::{Serialize, de::DeserializeOwned};

use super::{
    Bootstrap,
    lobby::{Lobby, Topic},
};
use crate::{
    process::{Backoff, Interrupt, Moment, Process},
    types::{Error, Result, VERDICT_TIME},
};

/// What an exchange needs of the watchdog, which itself starts over an exchange.
pub(crate) trait WaitWatcher: Send + Sync {
    /// Notes a wait for other ranks, which lasts until `wait` is dropped.
    fn begin_wait(&self, wait: &Arc<StepWait>);

    /// Fails once there is a verdict.
    fn check(&self) -> Result<()>;

    /// The longest timeout that a rank is known to ask for at present, or zero.
    fn longest_timeout(&self) -> Duration;
}

/// A collective step that this rank is in.
pub(crate) struct StepWait {
    pub step: String,
    /// It is a hang after this long, or after the timeout if a rank has stopped answering.
    pub limit: Duration,
    pub group: Arc<Membership>,
    pub is_in_library: bool,
    pub is_aborted: AtomicBool,
}

pub(crate) struct Membership {
    /// Ranks in the whole job, ascending.
    pub members: Vec<usize>,
    /// None of this rank's other groups has it.
    pub channel: u16,
    parent: Option<Arc<Self>>,
}

impl Membership {
    /// Whether it came from the group with this `channel`, by one split or more.
    pub fn is_split_from(&self, channel: u16) -> bool {
        self.parent.as_ref().is_some_and(|own| own.channel == channel || own.is_split_from(channel))
    }
}

/// What a member sends: the step that it is in, and its value or its failure.
type Ballot = (String, Result<Vec<u8>>);
/// What the leader sends back.
type Tally = Result<Vec<Vec<u8>>>;

pub(crate) struct Exchange {
    bootstrap: Arc<dyn Bootstrap>,
    lobby: Lobby,
    group: Arc<Membership>,
    index: usize,
    pub vote_timeout: Duration,
    library_timeout: Duration,
    interrupt: Interrupt,
    process: Process,
    watchdog: Option<Arc<dyn WaitWatcher>>,
    /// Set once a vote was left unfinished: a late message would be taken for a later step's.
    broken: Mutex<Option<Error>>,
    /// A planted fault: the steps, of any exchange, that this rank passes before it fails one.
    pub steps_to_failure: Arc<Mutex<Option<usize>>>,
}

impl Exchange {
    pub fn world(bootstrap: Arc<dyn Bootstrap>, timeout: Duration, interrupt: Interrupt) -> Self {
        let (members, index) = ((0..bootstrap.world_size()).collect(), bootstrap.rank());
        Self {
            bootstrap,
            lobby: Lobby::default(),
            group: Arc::new(Membership { members, channel: 0, parent: None }),
            index,
            vote_timeout: timeout,
            library_timeout: timeout,
            interrupt,
            process: Process::here(),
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
            lobby: self.lobby.clone(),
            group: Arc::new(Membership { members, channel, parent: Some(Arc::clone(&self.group)) }),
            index,
            vote_timeout: self.vote_timeout,
            library_timeout: self.library_timeout,
            interrupt: self.interrupt.clone(),
            process: self.process,
            watchdog: self.watchdog.clone(),
            broken: Mutex::default(),
            steps_to_failure: Arc::clone(&self.steps_to_failure),
        }
    }

    /// The same among `members` that have yet to agree on a channel. Keep it for their next meeting.
    pub fn meeting(&self, members: Vec<usize>) -> Self {
        let topic = Topic { parent: self.channel(), members: members.clone() };
        // The watchdog tells steps apart by their channel, so it gets one that no group can have.
        let name = FxBuildHasher.hash_one(&topic) as u16 | 1 << 15;
        Self { bootstrap: self.lobby.table(self.bootstrap(), topic), ..self.subset(members, name) }
    }

    /// From now on a verdict ends any wait, and a wait that lasts raises the alarm.
    pub fn watched_by(&mut self, watchdog: Arc<dyn WaitWatcher>) {
        self.watchdog = Some(watchdog);
    }

    /// Runs a collective step of another library. It cannot be ended, but can get a verdict.
    pub fn inside_library<T>(&self, step: &str, work: impl FnOnce() -> T) -> T {
        let _wait = self.begin_wait(step, self.library_timeout, true);
        work()
    }

    fn begin_wait(&self, step: &str, limit: Duration, is_in_library: bool) -> Arc<StepWait> {
        let (step, group, is_aborted) = (step.into(), Arc::clone(&self.group), false.into());
        let wait = Arc::new(StepWait { step, limit, group, is_in_library, is_aborted });
        self.watchdog.iter().for_each(|watchdog| watchdog.begin_wait(&wait));
        wait
    }

    pub fn is_split_from(&self, channel: u16) -> bool {
        self.group.is_split_from(channel)
    }

    pub fn channel(&self) -> u16 {
        self.group.channel
    }

    pub fn bootstrap(&self) -> Arc<dyn Bootstrap> {
        Arc::clone(&self.bootstrap)
    }

    pub fn members(&self) -> &[usize] {
        &self.group.members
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
        self.vote_within(self.vote_timeout, step, own)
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
                self.group.members[0], values[0], self.group.members[other], values[other]
            ))),
        }
    }

    pub fn vote_within<T: Serialize + DeserializeOwned>(
        &self,
        timeout: Duration,
        step: &str,
        own: Result<T>,
    ) -> Result<Vec<T>> {
        self.process.refuse_child()?;
        let mut broken = self.broken.lock();
        if let Some(error) = &*broken {
            return Err(error.clone());
        }
        let ballot = (step.to_owned(), self.count_step().and(own).and_then(|value| encode(&value)));
        let wait = self.begin_wait(step, timeout, false);
        let tally = match &ballot {
            (_, Err(Error::Interrupted)) => Err(Error::Interrupted),
            _ if self.index == 0 => self.lead(&wait, ballot),
            _ => self.follow(&wait, &ballot),
        };
        match &tally {
            Err(error @ Error::RanksMissing { .. }) => *broken = Some(error.clone()),
            Err(Error::Interrupted) => *broken = Some(Error::Aborted),
            Err(_) if wait.is_aborted.load(Ordering::Relaxed) => *broken = Some(Error::Aborted),
            _ => {}
        }
        tally?.iter().map(|bytes| decode(bytes)).collect()
    }

    fn count_step(&self) -> Result<()> {
        let mut left = self.steps_to_failure.lock();
        let fails = *left == Some(0);
        *left = left.and_then(|steps| steps.checked_sub(1));
        if fails { Err(Error::System("a planted failure".into())) } else { Ok(()) }
    }

    fn lead(&self, wait: &StepWait, own: Ballot) -> Tally {
        let step = own.0.clone();
        let mut ballots: Vec<Option<Ballot>> = self.group.members.iter().map(|_| None).collect();
        ballots[0] = Some(own);
        self.poll(
            wait,
            || self.patience(wait),
            || {
                for (ballot, &rank) in ballots.iter_mut().zip(&self.group.members) {
                    if ballot.is_none() {
                        *ballot = self.receive(rank)?;
                    }
                }
                Ok(ballots.iter().all(Option::is_some).then_some(()))
            },
        )?;

        let absent = ballots.iter().zip(&self.group.members).filter(|(ballot, _)| ballot.is_none());
        let ranks: Vec<usize> = absent.map(|(_, &rank)| rank).collect();
        // A missing rank will not take its answer either.
        let waited = self.patience(wait);
        let patience = if ranks.is_empty() { waited } else { waited.min(ANSWER_MARGIN) };
        let tally = if ranks.is_empty() {
            let ballots = ballots.into_iter().flatten().zip(&self.group.members);
            ballots.map(|(ballot, &rank)| self.count(&step, rank, ballot)).collect()
        } else {
            Err(Error::RanksMissing { ranks, step, waited })
        };
        let answer = encode(&tally)?;
        for &rank in &self.group.members[1..] {
            self.bootstrap.send(rank, self.group.channel, &answer)?;
        }
        self.poll(wait, || patience, || Ok(self.bootstrap.try_flush()?.then_some(())))?;
        tally
    }

    fn count(&self, step: &str, rank: usize, (their_step, value): Ballot) -> Result<Vec<u8>> {
        match value {
            Ok(_) if their_step != step => Err(Error::Mismatch(format!(
                "rank {} came to {step}, but rank {rank} came to {their_step}",
                self.group.members[0]
            ))),
            Err(Error::System(cause)) => Err(Error::Setup { rank, step: their_step, cause }),
            other => other,
        }
    }

    fn follow(&self, wait: &StepWait, own: &Ballot) -> Tally {
        let leader = self.group.members[0];
        self.bootstrap.send(leader, self.group.channel, &encode(own)?)?;
        let attempt = || self.bootstrap.try_flush().and_then(|_| self.receive(leader));
        let tally = match self.poll(wait, || self.patience(wait), attempt)? {
            // The leader's deadline must pass first, or it would be blamed for whoever it waits for.
            // The margin is timed apart, since the patience of both drops when an extension ends.
            None => self.poll(wait, || ANSWER_MARGIN, attempt)?,
            tally => tally,
        };
        tally.unwrap_or_else(|| {
            let waited = self.patience(wait) + ANSWER_MARGIN;
            Err(Error::RanksMissing { ranks: vec![leader], step: own.0.clone(), waited })
        })
    }

    /// The watchdogs can tell a stopped rank from a late one, so they get to speak first.
    fn patience(&self, wait: &StepWait) -> Duration {
        let watched = |own: &Arc<dyn WaitWatcher>| wait.limit.max(own.longest_timeout());
        self.watchdog.as_ref().map_or(wait.limit, |own| watched(own) + VERDICT_TIME)
    }

    /// Repeats `attempt` until it gives a value or the time is up.
    fn poll<T>(
        &self,
        wait: &StepWait,
        patience: impl Fn() -> Duration,
        mut attempt: impl FnMut() -> Result<Option<T>>,
    ) -> Result<Option<T>> {
        let (start, mut backoff) = (Moment::now(), Backoff::default());
        let mut last_asked = start;
        loop {
            self.watchdog.as_ref().map_or(Ok(()), |watchdog| watchdog.check())?;
            if wait.is_aborted.load(Ordering::Relaxed) {
                return Err(Error::Aborted);
            }
            let value = attempt()?;
            if value.is_some() || start.elapsed() >= patience() {
                return Ok(value);
            }
            if last_asked.elapsed() >= Interrupt::PERIOD {
                last_asked = Moment::now();
                self.interrupt.check()?;
            }
            backoff.pause();
        }
    }

    fn receive<T: DeserializeOwned>(&self, from: usize) -> Result<Option<T>> {
        self.bootstrap
            .try_receive(from, self.group.channel)?
            .map(|bytes| decode(&bytes))
            .transpose()
    }
}

const ANSWER_MARGIN: Duration = Duration::from_secs(1);

fn encode<T: Serialize>(value: &T) -> Result<Vec<u8>> {
    postcard::to_stdvec(value).map_err(Error::system("encode a bootstrap message"))
}

fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    postcard::from_bytes(bytes).map_err(Error::system("decode a bootstrap message"))
}
