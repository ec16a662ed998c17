//! Who made a wrong result. The ranks that hold it need not have: sums are passed on.

use super::alone;
use crate::support::{
    context::Rank,
    suspect::{Charge, Problem},
    text::ranks_text,
};

#[derive(Debug)]
pub struct Origin {
    /// Empty if the evidence does not single anyone out.
    pub charges: Vec<Charge>,
    pub explanation: String,
}

impl Origin {
    /// For a result that is wrong on the ranks in `holders`. Collective.
    pub fn trace(rank: &Rank, holders: &[usize], seed: u64) -> Self {
        // A failure here must not take the place of the wrong result.
        let alone = alone::test_sums(rank, seed).map_err(|cause| cause.to_string());
        Self::weigh(alone, holders, rank.communicator.group().size())
    }

    fn weigh(alone: Result<Vec<Charge>, String>, holders: &[usize], ranks: usize) -> Self {
        match (alone, holders) {
            (Ok(charges), _) if !charges.is_empty() => {
                let makers = ranks_text(&Vec::from_iter(charges.iter().map(|own| own.ranks[0])));
                let explanation = format!("Traced to {makers}: sums go wrong there alone too.");
                Self { charges, explanation }
            }
            (_, &[holder]) if ranks > 1 => {
                let summary = "It alone had a wrong result, which was made there or on its way there. \
                               A bug in software can look the same.";
                Self {
                    charges: vec![Charge::against_gpu(holder, Problem::Corrupt, summary.into())],
                    explanation: format!("Traced to rank {holder}: all other ranks are right."),
                }
            }
            (alone, _) => {
                let why = alone.map_or_else(
                    |cause| format!("the GPUs could not be tested alone ({cause})"),
                    |_| "every GPU adds correctly alone".into(),
                );
                let explanation =
                    format!("Not traced to a rank: {why}. `stress diagnose` also tests the links.");
                Self { charges: Vec::new(), explanation }
            }
        }
    }

    /// The ranks that made it; none if that is unknown.
    pub fn makers(&self) -> Option<Vec<usize>> {
        let makers = Vec::from_iter(self.charges.iter().map(|charge| charge.ranks[0]));
        (!makers.is_empty()).then_some(makers)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rank_is_named_only_if_it_fails_alone_or_is_the_only_one_that_is_wrong() {
        let fails_alone = Charge::against_gpu(2, Problem::Corrupt, String::new());
        assert_eq!(Origin::weigh(Ok(vec![fails_alone]), &[0], 4).makers(), Some(vec![2]));
        assert_eq!(Origin::weigh(Ok(Vec::new()), &[3], 4).makers(), Some(vec![3]));
        for (holders, ranks) in [(&[0, 1, 2, 3][..], 4), (&[1, 2], 4), (&[0], 1)] {
            let origin = Origin::weigh(Ok(Vec::new()), holders, ranks);
            assert!(origin.makers().is_none() && origin.explanation.starts_with("Not traced"));
        }
    }
}
