//! The collective steps on the host that this rank has entered.

use std::{
    collections::BTreeMap,
    sync::{Arc, Weak, atomic::Ordering},
    time::Duration,
};

use super::records::{HostWait, Series};
use crate::{bootstrap::StepWait, process::Moment, types::Members};

#[derive(Default)]
pub(super) struct Steps {
    /// How many of each series it has entered. Members take them in one order, so these numbers
    /// tell who has come to a step.
    pub turns: BTreeMap<Series, u64>,
    open: Vec<Entry>,
}

struct Entry {
    wait: Weak<StepWait>,
    series: Series,
    turn: u64,
    since: Moment,
}

impl Steps {
    pub fn enter(&mut self, wait: &Arc<StepWait>) {
        let (first_rank, channel) = (wait.group.members[0], wait.group.channel);
        let series = Series { first_rank, channel, is_in_library: wait.is_in_library };
        let turn = self.turns.entry(series).or_default();
        *turn += 1;
        self.open.retain(|entry| entry.wait.strong_count() > 0);
        let (wait, since) = (Arc::downgrade(wait), Moment::now());
        self.open.push(Entry { wait, series, turn: *turn, since });
    }

    /// No limit is below `least_limit`.
    pub fn waits(&self, least_limit: Duration) -> Vec<HostWait> {
        let describe = |(entry, wait): (&Entry, Arc<StepWait>)| HostWait {
            step: wait.step.clone(),
            waited: entry.since.elapsed(),
            limit: wait.limit.max(least_limit),
            series: entry.series,
            turn: entry.turn,
            members: Members::new(&wait.group.members),
        };
        self.open().map(describe).collect()
    }

    /// Ends the votes in progress on the group with this `channel`, and on its splits.
    pub fn abort(&self, channel: u16) {
        for (_, wait) in self.open() {
            if wait.group.channel == channel || wait.group.is_split_from(channel) {
                wait.is_aborted.store(true, Ordering::Relaxed);
            }
        }
    }

    fn open(&self) -> impl Iterator<Item = (&Entry, Arc<StepWait>)> {
        self.open.iter().filter_map(|entry| Some((entry, entry.wait.upgrade()?)))
    }
}
