//! The tables that `all-gather` prints: the slowest rank's times, and then each rank's.

use crate::{
    support::{context::Context, report::Row, values::show_size},
    timing::timer::gigabytes_a_second,
};

/// One operation at one size.
pub struct Line {
    pub op: &'static str,
    /// Of each rank's input.
    pub size: usize,
    /// For each column, unless it cannot run.
    pub rows: Vec<Option<Row>>,
}

impl Line {
    fn cells(&self, rank: Option<usize>, show: impl Fn(&Row) -> String) -> Vec<String> {
        let shown = self.rows.iter().map(|row| row.as_ref().map_or("n/a".into(), &show));
        let labels = [self.op.into(), show_size(self.size)];
        labels.into_iter().chain(rank.map(|rank| rank.to_string())).chain(shown).collect()
    }

    fn of_rank(&self, rank: usize) -> Vec<String> {
        self.cells(Some(rank), |row| {
            let time_us = row.rank_times_us[rank];
            format!("{time_us:.1} / {:.2}", gigabytes_a_second(row.bytes, time_us))
        })
    }
}

pub fn print(context: &Context, columns: &[&str], lines: &[Line]) {
    let (console, ranks) = (context.console, context.job.size());
    let header = |labels: &[&str]| labels.iter().chain(columns).map(ToString::to_string).collect();
    console.say(format_args!(
        "Microseconds a call, by each rank's input, with L2 flushed.{}",
        context.caveat()
    ));
    let slowest = lines.iter().map(|line| line.cells(None, |row| format!("{:.1}", row.time_us)));
    console.table(header(&["op", "size"]), slowest.collect(), 1);

    console.say("On each rank, as microseconds / GB/s. All slices count, its own too.");
    let by_rank = lines.iter().flat_map(|line| (0..ranks).map(|rank| line.of_rank(rank)));
    console.table(header(&["op", "size", "rank"]), by_rank.collect(), 1);
}
