//! What crosses the network: the algorithms, each rank's schedule, and the choice among them.

mod algorithm;
mod choice;
mod room;
mod schedule;
#[cfg(test)]
mod tests;

pub(crate) use algorithm::{Algorithm, Arrival, Family, Profile};
pub use choice::RailPreference;
pub(super) use choice::{Cargo, RailNeeds};
pub(crate) use room::RailPlan;
pub(super) use room::RailRoom;
pub(crate) use schedule::Schedule;
