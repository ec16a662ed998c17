//! A job's status for a person: ranks that do the same share a line.

use std::collections::{BTreeMap, BTreeSet};

use symheap::{RankState, RankStatus};

use crate::support::{
    console::Console,
    text::{count, one_line, ranks_text},
};

/// More hosts than this are only counted.
const NAMED_HOSTS: usize = 2;

pub fn print(ranks: &[RankStatus], console: Console) {
    let mut groups: BTreeMap<_, Vec<&RankStatus>> = BTreeMap::new();
    for own in ranks {
        groups.entry((own.state, own.call, &own.waits_for, &own.activity)).or_default().push(own);
    }
    let mut groups = Vec::from_iter(groups.into_values());
    groups.sort_by_key(|group| group[0].rank);
    let header = ["", "host", "state", "call", "waits for", "since", "doing"];
    let rows = groups.iter().map(|group| row(group)).collect();
    console.table(header.map(String::from).into(), rows, usize::MAX);

    let awaited = BTreeSet::from_iter(ranks.iter().flat_map(|own| own.waits_for.iter().copied()));
    let ends = ranks.iter().filter(|own| awaited.contains(&own.rank));
    let ends = Vec::from_iter(ends.filter(|own| own.state != RankState::Waiting));
    if !ends.is_empty() {
        console.say(format_args!("The waits lead to {}, on {}.", numbers(&ends), hosts(&ends)));
    }
}

fn row(group: &[&RankStatus]) -> Vec<String> {
    let RankStatus { state, call, waits_for, activity, .. } = group[0];
    let longest = group.iter().filter_map(|own| own.waited_s).reduce(f64::max);
    vec![
        numbers(group),
        hosts(group),
        state.name().into(),
        call.map(|call| call.to_string()).unwrap_or_default(),
        if waits_for.is_empty() { String::new() } else { ranks_text(waits_for) },
        longest.map(|seconds| format!("{seconds:.1} s")).unwrap_or_default(),
        one_line(activity),
    ]
}

fn numbers(group: &[&RankStatus]) -> String {
    ranks_text(&Vec::from_iter(group.iter().map(|own| own.rank)))
}

fn hosts(group: &[&RankStatus]) -> String {
    match Vec::from_iter(BTreeSet::from_iter(group.iter().map(|own| own.host.as_str()))) {
        many if many.len() > NAMED_HOSTS => count(many.len(), "host"),
        few => one_line(&few.join(", ")),
    }
}
