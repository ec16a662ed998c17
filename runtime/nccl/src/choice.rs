//! Whether symheap can serve a new communicator. It is a pure function of what all its ranks say
//! about themselves, so they all choose alike.
//!
//! NVSHMEM starts once in a process, over a fixed set of ranks. So the first communicator starts a
//! job, and later ones must be subsets of it.

use std::collections::HashMap;

use serde::{Deserialize, Serialize};

/// What a rank says about itself.
#[derive(Clone, Serialize, Deserialize)]
pub struct Survey {
    /// A random number, and the process id, which tells a forked child from its parent.
    pub process: (u128, u32),
    pub standing: Standing,
    pub has_nccl: bool,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub enum Standing {
    /// Its process is in no job.
    Free,
    /// Its process is this `rank` of the `job`, on the GPU that the communicator is for.
    Member { job: u128, rank: usize },
    /// Completes "rank 3 ...".
    Unable(String),
}

#[derive(Debug, PartialEq)]
pub enum Choice {
    StartJob,
    /// With each rank's number in the job.
    Subset(Vec<usize>),
}

/// Fails with the reason why it cannot be served.
pub fn choose(surveys: &[Survey]) -> Result<Choice, String> {
    let mut rank_of_process = HashMap::new();
    for (rank, survey) in surveys.iter().enumerate() {
        if let Some(other) = rank_of_process.insert(survey.process, rank) {
            return Err(format!("ranks {other} and {rank} are in one process"));
        }
    }
    let mut job_ranks = Vec::new();
    for (rank, survey) in surveys.iter().enumerate() {
        match (&surveys[0].standing, &survey.standing) {
            (_, Standing::Unable(why)) => return Err(format!("rank {rank} {why}")),
            (Standing::Free, Standing::Free) => {}
            (Standing::Member { job: first, .. }, Standing::Member { job, rank })
                if job == first =>
            {
                job_ranks.push(*rank);
            }
            _ => {
                return Err(format!(
                    "ranks 0 and {rank} were not together in their first communicator"
                ));
            }
        }
    }
    match surveys {
        _ if !job_ranks.is_empty() => Ok(Choice::Subset(job_ranks)),
        [alone] if alone.has_nccl => {
            Err("it has one rank, and as the first it would keep out all larger ones".into())
        }
        _ => Ok(Choice::StartJob),
    }
}

#[cfg(test)]
mod tests {
    use super::{Standing::*, *};

    fn of(ranks: &[(u32, Standing)], has_nccl: bool) -> Result<Choice, String> {
        let survey = |(process, standing)| Survey { process: (7, process), standing, has_nccl };
        choose(&Vec::from_iter(ranks.iter().cloned().map(survey)))
    }

    #[test]
    fn a_communicator_starts_a_job_or_is_a_subset_of_one() {
        assert_eq!(of(&[(1, Free), (2, Free)], true), Ok(Choice::StartJob));
        assert_eq!(of(&[(1, Free)], false), Ok(Choice::StartJob));
        let members = [(1, Member { job: 9, rank: 5 }), (2, Member { job: 9, rank: 2 })];
        assert_eq!(of(&members, true), Ok(Choice::Subset(vec![5, 2])));
        assert_eq!(of(&members[..1], true), Ok(Choice::Subset(vec![5])));
    }

    #[test]
    fn any_other_is_declined_with_its_reason() {
        let member = |job| Member { job, rank: 0 };
        for (ranks, words) in [
            (vec![(1, Free), (2, Free), (1, Unable("is busy".into()))], "0 and 2 are in one"),
            (vec![(1, Free), (2, Unable("is busy".into()))], "rank 1 is busy"),
            (vec![(1, member(8)), (2, Free)], "0 and 1 were not together"),
            (vec![(1, Free), (2, member(8))], "0 and 1 were not together"),
            (vec![(1, member(8)), (2, member(9))], "0 and 1 were not together"),
            (vec![(1, Free)], "one rank"),
        ] {
            let reason = of(&ranks, true).unwrap_err();
            assert!(reason.contains(words), "{reason}");
        }
    }
}
