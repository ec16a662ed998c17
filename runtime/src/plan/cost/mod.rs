//! The cost model: a call's [`Work`] at a machine's [`Prices`]. docs/cost-model.md explains it.

mod fit;
mod prices;
#[cfg(test)]
mod tests;
mod work;

pub use prices::Prices;
pub use work::Work;
