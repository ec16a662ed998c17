//! The ways to reach all ranks of a domain.

/// How a kernel reaches all ranks at once. The names are those of prims/multicast.cuh.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Fabric {
    /// Peer pointers, summing in rank order.
    Unicast,
    /// Peer pointers that stand in for a switch.
    Emulated,
    /// `multimem` instructions.
    Hardware,
}
