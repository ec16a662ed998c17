//! The watchdog thread.
//!
//! A healthy job sends nothing: each rank only keeps a connection to the next, whose closing tells of
//! a death. A rank that has waited for a while raises an alarm with the lowest rank that responds.
//! That one leads: it asks all ranks for their records, diagnoses, and tells everyone the verdict. So
//! the cost grows with the number of ranks, not with its square, and any rank may be the broken one.

use std::{
    collections::HashMap,
    sync::{Arc, atomic::Ordering},
    thread,
    time::Duration,
};

use serde::{Deserialize, Serialize};

use super::{
    Shared, Stage,
    diagnosis::{self, diagnose},
    records::{Answer, Snapshot},
    status::Inquiries,
};
use crate::{
    bootstrap::tcp::{Channel, Event, Refusal, Unreachable},
    process::Moment,
    types::{Evidence, Verdict, VerdictKind},
};

const TICK: Duration = Duration::from_millis(50);
/// Alarms and questions are repeated this often.
const REPEAT: Duration = Duration::from_millis(100);
/// A rank that has not taken up an alarm after this long is passed over as leader.
const PATIENCE: Duration = Duration::from_millis(400);
/// A rank that has not answered after this long is silent.
const SILENCE: Duration = Duration::from_secs(1);
/// A rank may have done its part just before it left. By this time, all answers are newer than that.
const AFTERMATH: Duration = PATIENCE.saturating_add(REPEAT);
/// Where hosts lose each other, each side has a leader. The higher waits this long, so that the
/// lower's verdict is the first on record.
const DEFERENCE: Duration = Duration::from_millis(500);
/// In teardown, a rank that goes without a word has died if this one is still there after so long.
const LINGERING: Duration = Duration::from_millis(200);
/// How long the leader waits for all ranks to drain their streams.
const DRAINING: Duration = Duration::from_secs(3);

#[derive(Serialize, Deserialize)]
enum Message {
    /// The sender is leaving of its own accord.
    Goodbye(Exit),
    Alarm,
    Death(usize),
    /// The sender has seen this rank leave.
    Departure(usize, Exit),
    Question {
        /// The longest that any rank asks for, or needs for compiling.
        longest_timeout: Option<Duration>,
        probes_device: bool,
    },
    Snapshot(Snapshot),
    Verdict(Box<Verdict>),
    Drained,
    Settled,
    /// For the inquiry with this number. These two have no part in a diagnosis.
    StatusQuestion(u64),
    StatusAnswer(u64, Snapshot),
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
enum Exit {
    Orderly,
    Abandoning,
}

/// What the leader knows of one rank.
#[derive(Clone, Default)]
struct Witness {
    /// When the question that is still open was asked.
    asked: Option<Moment>,
    answer: Option<(Moment, Snapshot)>,
    needs_probe: bool,
    is_drained: bool,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Presence {
    #[default]
    Assumed,
    Connected,
    Leaving,
    Left,
    Gone,
}

impl Presence {
    fn is_over(self) -> bool {
        matches!(self, Self::Left | Self::Gone)
    }
}

pub(super) struct Agent {
    shared: Arc<Shared>,
    channel: Channel,
    inquiries: Inquiries,
    presence: Vec<Presence>,
    /// Ranks that could not be reached, and that nobody is known to have seen end.
    unreached: HashMap<usize, Unreachable>,
    /// How ranks left, and when this one learnt of it.
    exits: HashMap<usize, (Exit, Moment)>,
    /// Whom this rank's alarms go to, and when that rank last responded or was first tried.
    leader: Option<(usize, Moment)>,
    last_alarm: Option<Moment>,
    death: Option<usize>,
    /// The first rank that went without a word during teardown, and when.
    vanished: Option<(usize, Moment)>,
    /// While leading: when the last alarm came in.
    alarmed: Option<Moment>,
    witnesses: Vec<Witness>,
    /// While leading in place of a silent rank: since when a verdict has been due.
    due: Option<Moment>,
    /// When the verdict was reached, and whether this rank has said that it is drained.
    decided: Option<(Moment, bool)>,
}

fn ring_neighbours(rank: usize, ranks: usize) -> [usize; 2] {
    [(rank + ranks - 1) % ranks, (rank + 1) % ranks]
}

impl Agent {
    /// `channel` has closed its ring.
    pub fn new(shared: Arc<Shared>, channel: Channel, inquiries: Inquiries, ranks: usize) -> Self {
        let mut presence = vec![Presence::Assumed; ranks];
        for neighbour in ring_neighbours(shared.rank, ranks) {
            presence[neighbour] = Presence::Connected;
        }
        Self {
            shared,
            channel,
            inquiries,
            presence,
            unreached: HashMap::new(),
            exits: HashMap::new(),
            leader: None,
            last_alarm: None,
            death: None,
            vanished: None,
            alarmed: None,
            witnesses: Vec::new(),
            due: None,
            decided: None,
        }
    }

    pub fn run(mut self) {
        while !self.shared.is_stopping.load(Ordering::Acquire) {
            let events = self.channel.poll(TICK.min(self.shared.timeout / 8));
            // Messages first: a rank that wakes from a stop must read the verdict before it sees deaths.
            let (messages, closings): (Vec<_>, Vec<_>) =
                events.into_iter().partition(|e| matches!(e, Event::Message(..)));
            for event in messages.into_iter().chain(closings) {
                match event {
                    Event::Message(from, bytes) => {
                        drop(postcard::from_bytes(&bytes).map(|m| self.receive(from, m)))
                    }
                    Event::Closed(rank) => self.lose(rank),
                    Event::Unreachable(peer) => self.miss(peer),
                }
            }
            self.shared.rounds.fetch_add(1, Ordering::Release);
            self.shared.renew_deadlines(false);
            if self.decided.is_some() {
                self.settle();
            } else {
                self.raise_alarm();
                self.lead();
            }
            self.inquiries.conclude();
            if let Some(inquiry) = self.inquiries.begin() {
                self.tell_all(&Message::StatusQuestion(inquiry));
            }
        }
        self.shared.renew_deadlines(true);
        let is_abandoning = self.shared.is_abandoning.load(Ordering::Acquire);
        let exit = if is_abandoning { Exit::Abandoning } else { Exit::Orderly };
        for rank in self.channel.neighbours() {
            self.send(rank, &Message::Goodbye(exit));
        }
    }

    fn send(&mut self, to: usize, message: &Message) {
        if let Ok(bytes) = postcard::to_stdvec(message) {
            self.channel.send(to, &bytes);
        }
    }

    fn tell_all(&mut self, message: &Message) {
        for rank in 0..self.presence.len() {
            if !self.presence[rank].is_over() {
                self.send(rank, message);
            }
        }
    }

    fn receive(&mut self, from: usize, message: Message) {
        if self.unreached.remove(&from).is_some() || self.presence[from] == Presence::Assumed {
            self.presence[from] = Presence::Connected;
        }
        match message {
            Message::Goodbye(exit) => {
                self.presence[from] = Presence::Leaving;
                self.exits.insert(from, (exit, Moment::now()));
            }
            Message::Alarm => self.alarmed = Some(Moment::now()),
            Message::Death(rank) if rank < self.presence.len() => self.note_death(rank),
            Message::Departure(rank, exit) if rank < self.presence.len() => {
                self.note_departure(rank, exit)
            }
            Message::Death(_) | Message::Departure(..) => {}
            Message::Question { longest_timeout, probes_device } => {
                *self.shared.granted.lock() = longest_timeout.map(|own| (own, Moment::now()));
                if probes_device {
                    self.shared.probe_device();
                }
                if self.leader.is_none_or(|(leader, _)| from <= leader) {
                    self.leader = Some((from, Moment::now()));
                }
                for neighbour in ring_neighbours(self.shared.rank, self.presence.len()) {
                    if self.presence[neighbour] == Presence::Left {
                        let exit = self.exits.get(&neighbour).map_or(Exit::Orderly, |own| own.0);
                        self.send(from, &Message::Departure(neighbour, exit));
                    }
                }
                self.send(from, &Message::Snapshot(self.shared.snapshot()));
            }
            Message::Snapshot(snapshot) => {
                if let Some(witness) = self.witnesses.get_mut(from) {
                    (witness.asked, witness.answer) = (None, Some((Moment::now(), snapshot)));
                }
            }
            Message::Verdict(verdict) => self.accept(*verdict),
            Message::Drained => {
                self.witnesses.get_mut(from).into_iter().for_each(|w| w.is_drained = true)
            }
            Message::Settled => self.shared.reach(Stage::Settled),
            Message::StatusQuestion(inquiry) => {
                self.send(from, &Message::StatusAnswer(inquiry, self.shared.present_snapshot()))
            }
            Message::StatusAnswer(inquiry, snapshot) => {
                self.inquiries.hear(inquiry, from, snapshot)
            }
        }
    }

    fn lose(&mut self, rank: usize) {
        match self.presence[rank] {
            Presence::Left | Presence::Gone => {}
            Presence::Leaving => self.presence[rank] = Presence::Left,
            known if self.shared.is_leaving.load(Ordering::Acquire) => {
                self.presence[rank] = Presence::Gone;
                if known == Presence::Connected {
                    self.vanished.get_or_insert((rank, Moment::now()));
                }
            }
            // It may have left in good order, unknown to us. Its neighbours would tell of a death.
            Presence::Assumed => self.presence[rank] = Presence::Left,
            Presence::Connected => self.note_death(rank),
        }
    }

    /// A rank that refuses connections is not waited for. Any other failure looks like silence.
    fn miss(&mut self, peer: Unreachable) {
        let rank = peer.rank;
        match (peer.refusal, self.presence[rank]) {
            (Some(Refusal::KnownHost), _) => self.lose(rank),
            (refusal, Presence::Assumed) => {
                if refusal.is_some() {
                    self.presence[rank] = Presence::Left;
                }
                self.unreached.insert(rank, peer);
            }
            _ => {}
        }
    }

    fn note_departure(&mut self, rank: usize, exit: Exit) {
        self.exits.entry(rank).or_insert((exit, Moment::now()));
        self.unreached.remove(&rank);
        if self.presence[rank] == Presence::Assumed {
            self.presence[rank] = Presence::Left;
        }
    }

    /// The launcher will end the other ranks within a second, so only the first death counts.
    fn note_death(&mut self, rank: usize) {
        self.unreached.remove(&rank);
        self.presence[rank] = Presence::Gone;
        self.death.get_or_insert(rank);
        self.last_alarm = None;
    }

    fn raise_alarm(&mut self) {
        if let Some((rank, _)) = self.vanished.take_if(|(_, since)| since.elapsed() >= LINGERING) {
            self.note_death(rank);
        }
        if !self.shared.is_troubled() && self.death.is_none() {
            self.leader = None;
            return;
        }
        let (mut leader, mut since) = self.leader.unwrap_or((0, Moment::now()));
        while leader != self.shared.rank
            && (self.presence[leader].is_over() || since.elapsed() > PATIENCE)
        {
            (leader, since) = ((leader + 1).min(self.shared.rank), Moment::now());
        }
        self.leader = Some((leader, since));
        match self.death {
            Some(dead) if leader == self.shared.rank => {
                self.decide(Verdict::new(
                    VerdictKind::Died,
                    vec![dead],
                    self.shared.current_call(),
                    Evidence::default(),
                ));
            }
            _ if self.last_alarm.is_some_and(|sent| sent.elapsed() < REPEAT) => {}
            death => {
                self.last_alarm = Some(Moment::now());
                self.send(leader, &death.map_or(Message::Alarm, Message::Death));
            }
        }
    }

    fn lead(&mut self) {
        if self.decided.is_some() {
            return;
        }
        if self.alarmed.is_none_or(|alarm| alarm.elapsed() > SILENCE) {
            return self.witnesses.clear();
        }
        self.witnesses.resize(self.presence.len(), Witness::default());
        for rank in 0..self.presence.len() {
            // One address may have refused while another will never answer.
            if self.witnesses[rank].asked.is_some_and(|asked| asked.elapsed() >= PATIENCE) {
                self.channel.unreached(rank).into_iter().for_each(|peer| self.miss(peer));
            }
        }
        // Diagnosis comes before new questions, so that it finds no answer outstanding.
        let answers: Option<Vec<Answer>> =
            (0..self.presence.len()).map(|rank| self.answer_of(rank)).collect();
        // A rank that is slow to answer may be the one that has asked another leader for time.
        let inherited = self.shared.granted().filter(|_| answers.is_none());
        if let Some(answers) = answers {
            match answers[..self.shared.rank].iter().position(|a| matches!(a, Answer::Snapshot(_)))
            {
                Some(lower) => self.send(lower, &Message::Alarm),
                None => self.judge(&answers),
            }
        }
        let answers = self.witnesses.iter().filter_map(|witness| witness.answer.as_ref());
        let for_compiling = self.shared.setup_timeout;
        let needed =
            |own: &Snapshot| own.longest_timeout.max(own.is_compiling.then_some(for_compiling));
        let longest_timeout = answers.filter_map(|(_, own)| needed(own)).max().max(inherited);
        for rank in 0..self.presence.len() {
            let witness = &mut self.witnesses[rank];
            let is_due = witness.answer.as_ref().is_none_or(|(time, _)| time.elapsed() >= REPEAT);
            if witness.asked.is_none() && is_due && !self.presence[rank].is_over() {
                witness.asked = Some(Moment::now());
                let probes_device = witness.needs_probe;
                self.send(rank, &Message::Question { longest_timeout, probes_device });
            }
        }
    }

    fn judge(&mut self, answers: &[Answer]) {
        let verdict = diagnose(answers, self.shared.timeout);
        let unprobed = diagnosis::unprobed(verdict.as_ref(), answers);
        for (rank, witness) in self.witnesses.iter_mut().enumerate() {
            witness.needs_probe = unprobed.binary_search(&rank).is_ok();
        }
        let Some(verdict) = verdict else { return self.due = None };
        let is_deferring = answers[..self.shared.rank].contains(&Answer::Silent)
            && self.due.get_or_insert_with(Moment::now).elapsed() < DEFERENCE;
        if unprobed.is_empty() && !is_deferring {
            self.decide(verdict);
        }
    }

    /// None while it is too early to tell.
    fn answer_of(&self, rank: usize) -> Option<Answer> {
        let Witness { asked, answer, .. } = &self.witnesses[rank];
        // Under an extension the wait may be past the timeout already, so the silence itself is timed.
        let silence = self.shared.granted().map_or(SILENCE, |_| self.shared.timeout.max(SILENCE));
        match asked.map(|asked| asked.elapsed()) {
            _ if self.presence[rank] == Presence::Gone => Some(Answer::Gone),
            _ if self.presence[rank] == Presence::Left => match self.exits.get(&rank) {
                Some((_, since)) if since.elapsed() < AFTERMATH => None,
                Some((Exit::Abandoning, _)) => Some(Answer::Abandoned),
                _ => Some(Answer::Left),
            },
            Some(waited) if waited >= silence => Some(Answer::Silent),
            // An old answer could get a rank that has just stopped blamed for something else.
            Some(waited) if waited >= PATIENCE => None,
            _ => answer.as_ref().map(|(_, snapshot)| Answer::Snapshot(snapshot.clone())),
        }
    }

    fn decide(&mut self, verdict: Verdict) {
        let verdict = allow_for_unreached(verdict, &self.unreached).signed(
            self.shared.rank,
            &self.shared.places,
            &self.shared.outer_ranks,
        );
        self.witnesses.resize(self.presence.len(), Witness::default());
        let causes = verdict.evidence.causes.iter();
        for cause in causes.filter(|cause| cause.kind == VerdictKind::Unresponsive) {
            cause.ranks.iter().for_each(|&rank| self.witnesses[rank].is_drained = true);
        }
        // The reporter's handler runs first, so that the verdict is on record before any rank can exit.
        self.accept(verdict.clone());
        self.tell_all(&Message::Verdict(Box::new(verdict)));
    }

    fn accept(&mut self, verdict: Verdict) {
        if self.decided.is_none() {
            self.decided = Some((Moment::now(), false));
            self.shared.accept(verdict);
            let shared = Arc::clone(&self.shared);
            let _ =
                thread::Builder::new().name("symheap-drain".into()).spawn(move || shared.drain());
        }
    }

    fn settle(&mut self) {
        let (Some((since, has_told)), Some(verdict)) = (self.decided, self.shared.verdict.get())
        else {
            return;
        };
        let reporter = verdict.reporter;
        if self.shared.stage() == Stage::Settled {
            return;
        }
        if !has_told && self.shared.stage() == Stage::Drained {
            self.decided = Some((since, true));
            self.send(reporter, &Message::Drained);
        }
        let is_done =
            |(witness, presence): (&Witness, &Presence)| witness.is_drained || presence.is_over();
        if reporter == self.shared.rank {
            if self.witnesses.iter().zip(&self.presence).all(is_done) || since.elapsed() > DRAINING
            {
                self.tell_all(&Message::Settled);
            }
        } else if self.presence[reporter].is_over() || since.elapsed() > DRAINING + SILENCE {
            self.shared.reach(Stage::Settled);
        }
    }
}

/// A rank that could not be reached is not known to have died.
fn allow_for_unreached(mut verdict: Verdict, unreached: &HashMap<usize, Unreachable>) -> Verdict {
    let causes = &mut verdict.evidence.causes;
    if let Some(first) = causes.first_mut().filter(|cause| cause.kind == VerdictKind::Died) {
        if first.ranks.iter().all(|rank| unreached.contains_key(rank)) {
            (first.kind, verdict.kind) = (VerdictKind::Unreachable, VerdictKind::Unreachable);
        } else {
            verdict
                .culprits
                .retain(|own| !(first.ranks.contains(own) && unreached.contains_key(own)));
            first.ranks.retain(|rank| !unreached.contains_key(rank));
        }
    }
    let first = verdict.culprits.iter().find_map(|rank| unreached.get(rank));
    verdict.evidence.connection = first.map(Unreachable::to_string);
    verdict
}
