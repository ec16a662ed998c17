//! NVSHMEM's teams, of which a group needs one for its multicast address.
//!
//! Making a team is the last resort. In 3.4.5 `nvshmemx_team_init` negotiates through one area for
//! the whole job, so hosts that call it at once race; and a job has few slots for teams.

use nvshmem_sys::nvshmem_team_t as Team;

use crate::types::Result;

pub(super) struct Teams {
    /// Each with its members' PEs, ascending.
    known: Vec<(Team, Vec<usize>)>,
    /// How many of those NVSHMEM made itself. They come first.
    built_in: usize,
}

impl Teams {
    /// `built_in` are NVSHMEM's own teams that have a multicast address.
    pub fn new(built_in: Vec<(Team, Vec<usize>)>) -> Self {
        Self { built_in: built_in.len(), known: built_in }
    }

    pub fn has_multicast(&self) -> bool {
        self.built_in > 0
    }

    /// The team of exactly `pes`. Its members made it together, so all or none of them call `make`.
    pub fn of(&mut self, mut pes: Vec<usize>, make: impl FnOnce() -> Result<Team>) -> Result<Team> {
        pes.sort_unstable();
        if let Some(&(team, _)) = self.known.iter().find(|(_, members)| *members == pes) {
            return Ok(team);
        }
        let team = make()?;
        self.known.push((team, pes));
        Ok(team)
    }

    /// Those that must be destroyed, in the order in which they were made.
    pub fn take_made(&mut self) -> impl Iterator<Item = Team> {
        self.known.drain(self.built_in..).map(|(team, _)| team)
    }
}

#[cfg(test)]
mod tests {
    use nvshmem_sys::NVSHMEM_TEAM_SHARED;

    use super::*;

    #[test]
    fn a_hosts_team_is_never_made_and_any_other_only_once() {
        let mut teams = Teams::new(vec![(NVSHMEM_TEAM_SHARED, vec![4, 5, 6, 7])]);
        let mut slots = 10..;
        let mut team_of =
            |pes: &[usize]| teams.of(pes.into(), || Ok(slots.next().unwrap())).unwrap();
        let groups: [&[usize]; 4] = [&[4, 5, 6, 7], &[4, 5], &[7, 5], &[5, 4]];
        assert_eq!(groups.map(&mut team_of), [NVSHMEM_TEAM_SHARED, 10, 11, 10]);
        assert_eq!(Vec::from_iter(teams.take_made()), [10, 11]);
    }
}
