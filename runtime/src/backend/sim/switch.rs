//! A stand-in for NVSwitch, so that tests can run the hardware multicast policy and its addresses.

use parking_lot::RwLock;

/// A multicast address carries its group's number above these bits. That makes it non-canonical,
/// so an ordinary access to it faults.
const OFFSET_BITS: u32 = 57;

#[derive(Debug, Default)]
pub(super) struct Switch {
    /// The heap bases of each group's members.
    groups: RwLock<Vec<Vec<u64>>>,
}

impl Switch {
    /// The multicast address that stands for all of `bases`; none if the switch is full.
    pub fn bind(&self, bases: Vec<u64>) -> Option<u64> {
        let mut groups = self.groups.write();
        groups.push(bases);
        (groups.len() as u64).checked_mul(1 << OFFSET_BITS)
    }

    /// The ordinary address on one member; none past the last.
    pub fn resolve(&self, address: u64, member: usize) -> Option<u64> {
        let group = ((address >> OFFSET_BITS) as usize).checked_sub(1);
        let group = group.expect("a kernel used a multimem instruction on an ordinary address");
        self.groups.read()[group].get(member).map(|base| base + address % (1 << OFFSET_BITS))
    }
}
