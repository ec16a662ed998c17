//! What each rank is doing, in words, so that a person can finish a diagnosis.

use super::{Job, Stall};
use crate::{
    types::RankList,
    watch::records::{Answer, CommunicatorState},
};

/// Each activity, with the ranks that share it.
pub(super) fn of_all(job: &Job, stalls: &[&dyn Stall]) -> Vec<(String, Vec<usize>)> {
    let mut activities: Vec<(String, Vec<usize>)> = Vec::new();
    for rank in 0..job.answers.len() {
        let activity = of(job, stalls, rank);
        match activities.iter_mut().find(|(own, _)| *own == activity) {
            Some((_, ranks)) => ranks.push(rank),
            None => activities.push((activity, vec![rank])),
        }
    }
    activities
}

/// Completes "rank 3 ...".
pub(super) fn of(job: &Job, stalls: &[&dyn Stall], rank: usize) -> String {
    let snapshot = match &job.answers[rank] {
        Answer::Snapshot(snapshot) => snapshot,
        Answer::Silent => return "does not answer".into(),
        Answer::Gone | Answer::Left | Answer::Abandoned => return "has ended".into(),
    };
    let waits = stalls.iter().filter(|stall| stall.waiters().binary_search(&rank).is_ok());
    let waits = waits.map(|stall| match stall.absent() {
        [] => format!("waits {}, to which all have come", stall.place()),
        absent => format!("waits for {} {}", RankList(absent), stall.place()),
    });
    let mut parts: Vec<String> = waits.collect();
    if parts.is_empty() {
        parts.push("waits for no other rank".into());
        parts.extend(snapshot.host_waits.iter().map(|wait| format!("is in '{}'", wait.step)));
        parts.extend(snapshot.communicators.iter().map(progress));
    }
    parts.join("; ")
}

fn progress(state: &CommunicatorState) -> String {
    let count = |calls: Option<u64>| calls.map_or("?".into(), |calls| calls.to_string());
    format!(
        "with {}, has queued {} calls, started {} and finished {}",
        RankList(&state.members.to_vec()),
        count(state.enqueued),
        state.started,
        count(state.finished)
    )
}
