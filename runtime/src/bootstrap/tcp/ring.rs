//! The check at start-up that each rank reaches the next, so that a wrong interface shows at once.

use std::{
    sync::{
        atomic::{AtomicBool, Ordering},
        mpsc,
    },
    thread,
    time::Duration,
};

use super::{Channel, Event, Unreachable};
use crate::{
    process::Moment,
    types::{Error, Result},
};

/// Long enough for TCP to repeat its opening three times.
const REACHING_TIME: Duration = Duration::from_secs(10);
const TICK: Duration = Duration::from_millis(10);
const CALL: &[u8] = b"call";
const ANSWER: &[u8] = b"answer";

impl Channel {
    /// Collective, and before any other message. It leaves a connection to the next rank open.
    /// `vote` must give all ranks the first failure; a thread answers the previous rank meanwhile.
    pub fn close_ring(&mut self, vote: impl FnOnce(Result<()>) -> Result<()>) -> Result<()> {
        let (is_over, (report, outcome)) = (AtomicBool::new(false), mpsc::channel());
        thread::scope(|scope| {
            let thread = thread::Builder::new().name("symheap-ring".into());
            let started = thread.spawn_scoped(scope, || self.call_and_answer(report, &is_over));
            let own = started.map_err(Error::system("start a thread")).and_then(|_| {
                let reached = outcome.recv().map_err(Error::system("call the next rank"))?;
                reached.map_err(|unreachable| Error::System(unreachable.to_string()))
            });
            let voted = vote(own);
            is_over.store(true, Ordering::Release);
            voted
        })
    }

    /// Only the first report counts.
    fn call_and_answer(
        &mut self,
        report: mpsc::Sender<Result<(), Unreachable>>,
        is_over: &AtomicBool,
    ) {
        let (next, start) = ((self.rank + 1) % self.contacts.len(), Moment::now());
        let (mut has_answered, mut is_answered, mut others) = (false, false, Vec::new());
        self.send(next, CALL);
        while !(has_answered && is_answered || is_over.load(Ordering::Acquire)) {
            if start.elapsed() > REACHING_TIME {
                let silence = self.unreached(next);
                let _ = report.send(Err(silence.unwrap_or_else(|| self.unanswered(next))));
                break;
            }
            for event in self.poll(TICK) {
                let outcome = match event {
                    Event::Message(from, message) if message == CALL => {
                        self.send(from, ANSWER);
                        has_answered = true;
                        continue;
                    }
                    Event::Message(_, message) if message == ANSWER => Ok(()),
                    Event::Unreachable(unreachable) => Err(unreachable),
                    Event::Closed(rank) if rank == next && !is_answered => {
                        Err(self.unanswered(next))
                    }
                    other => {
                        others.push(other);
                        continue;
                    }
                };
                is_answered |= outcome.is_ok();
                let _ = report.send(outcome);
            }
        }
        self.pending.splice(..0, others);
    }

    /// Something took the connection, but was not `rank`, or is stopped.
    fn unanswered(&self, rank: usize) -> Unreachable {
        let peer = &self.contacts[rank];
        let attempts = peer.addresses.iter().map(|&own| (own, "no answer from the rank".into()));
        let (attempts, chosen_by) = (attempts.collect(), peer.chosen_by.clone());
        Unreachable { rank, attempts, chosen_by, refusal: None }
    }
}
