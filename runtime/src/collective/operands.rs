//! Checks of arguments that several calls share.

use super::Communicator;
use crate::{
    group::Group,
    memory::{DeviceSlice, Tensor},
    plan::Sharing,
    types::{Error, MAX_MESSAGE_BYTES, Result},
};

/// Checks an output that is like its input, and may be that. Says where peers reach the two.
pub(super) fn sharing_of(group: &Group, input: Tensor<'_>, output: Tensor<'_>) -> Result<Sharing> {
    let (from, to) = (input.as_bytes(), output.as_bytes());
    from.check_owner(group.context(), "input")?;
    to.check_owner(group.context(), "output")?;
    output.check_like(input, "output")?;
    let in_place = from.address() == to.address();
    if !in_place && from.overlaps(&to) {
        return Err(Error::invalid("output", "it overlaps the input without being the input"));
    }
    Ok(Sharing { input: from.shared_in(group), output: to.shared_in(group), in_place })
}

impl Communicator {
    pub(super) fn check_member(&self, member: usize, argument: &str) -> Result<()> {
        let size = self.group.size();
        if member >= size {
            return Err(Error::invalid(argument, format!("{member} is not one of {size} ranks")));
        }
        Ok(())
    }

    pub(super) fn check_message(&self, data: DeviceSlice<'_, u8>, argument: &str) -> Result<()> {
        if data.len() > MAX_MESSAGE_BYTES {
            return Err(Error::invalid(argument, "it has more than 1 TiB"));
        }
        data.check_owner(self.group.context(), argument)
    }

    /// None if `member` is in another domain than this rank.
    pub(super) fn rank_in_domain(&self, member: usize) -> Option<usize> {
        self.group.domain().members().binary_search(&self.group.members()[member]).ok()
    }
}
