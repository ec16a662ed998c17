//! Sets of ranks: in words, and in few bytes.

use std::fmt;

use serde::{Deserialize, Serialize};

/// Ascending ranks, shown as "rank 3", or "ranks 0-2, 5".
pub(crate) struct RankList<'a>(pub &'a [usize]);

impl fmt::Display for RankList<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let runs = self.0.chunk_by(|a, b| a + 1 == *b).map(|run| match run {
            [first, .., last] => format!("{first}-{last}"),
            _ => run[0].to_string(),
        });
        let plural = if self.0.len() == 1 { "" } else { "s" };
        write!(f, "rank{plural} {}", runs.collect::<Vec<_>>().join(", "))
    }
}

/// A group's ranks, as runs of even spacing. Every rank tells the leader its groups, so plain lists
/// would grow with the square of the job.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Members(Vec<Run>);

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
struct Run {
    first: usize,
    stride: usize,
    count: usize,
}

impl Members {
    pub fn new(ascending: &[usize]) -> Self {
        let mut runs: Vec<Run> = Vec::new();
        for &rank in ascending {
            match runs.last_mut() {
                Some(run) if run.count == 1 => (run.stride, run.count) = (rank - run.first, 2),
                Some(run) if rank == run.first + run.count * run.stride => run.count += 1,
                _ => runs.push(Run { first: rank, stride: 1, count: 1 }),
            }
        }
        Self(runs)
    }

    pub fn to_vec(&self) -> Vec<usize> {
        let ranks = |&Run { first, stride, count }| (0..count).map(move |at| first + at * stride);
        self.0.iter().flat_map(ranks).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_group_comes_back_whole_and_an_even_one_is_a_single_run() {
        for mask in 0..1 << 10 {
            let ranks: Vec<usize> = (0..10).filter(|rank| mask >> rank & 1 == 1).collect();
            assert_eq!(Members::new(&ranks).to_vec(), ranks);
        }
        assert_eq!(Members::new(&Vec::from_iter((3..4096).step_by(8))).0.len(), 1);
    }
}
