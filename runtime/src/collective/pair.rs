//! The operands of all-gather and reduce-scatter.

use super::Communicator;
use crate::{
    memory::DeviceSlice,
    plan::Sliced,
    types::{Error, MAX_MESSAGE_BYTES, Result},
};

/// One tensor's two sides: a gather's output or a scatter's input, and the other.
#[derive(Clone, Copy)]
pub(super) struct Pair<'a> {
    /// A slice for each member.
    pub all: DeviceSlice<'a, u8>,
    pub own: DeviceSlice<'a, u8>,
}

impl Communicator {
    pub(super) fn check_pair(
        &self,
        Pair { all, own }: Pair<'_>,
        [of_all, of_own]: [&str; 2],
    ) -> Result<()> {
        all.check_owner(self.group.context(), of_all)?;
        own.check_owner(self.group.context(), of_own)?;
        let (ranks, bytes) = (self.group.size(), own.len());
        if Some(all.len()) != bytes.checked_mul(ranks) || all.len() > MAX_MESSAGE_BYTES {
            let reason = format!(
                "it has {} bytes, but must have {ranks} x {bytes}, and at most 1 TiB",
                all.len()
            );
            return Err(Error::invalid(of_all, reason));
        }
        if own.overlaps(&all) && own.address() != all.address() + (self.group.rank() * bytes) as u64
        {
            return Err(Error::invalid(
                of_own,
                format!("it overlaps the {of_all} without being this rank's slice"),
            ));
        }
        Ok(())
    }

    /// The operands as the planner numbers them, and what it needs to know of them.
    pub(super) fn describe_pairs<'a>(
        &self,
        pairs: &[Pair<'a>],
    ) -> (Vec<DeviceSlice<'a, u8>>, Vec<Sliced>) {
        let describe = |(number, pair): (usize, &Pair<'_>)| Sliced {
            number,
            bytes: pair.own.len(),
            shared: pair.all.shared_in(&self.group),
        };
        let operands = pairs.iter().flat_map(|pair| [pair.all, pair.own]);
        (operands.collect(), pairs.iter().enumerate().map(describe).collect())
    }
}
