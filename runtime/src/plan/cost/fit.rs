//! Fits prices to measured times.

use std::time::Duration;

use super::{Prices, Work, prices::BOUNDS};

/// How much leaving the starting prices counts, against one measurement. It only decides about the
/// prices that the measurements cannot tell apart.
const INERTIA: f64 = 0.01;
/// The search moves a price by this factor at first, and ends when the factor is this close to 1.
const FACTORS: [f64; 2] = [4.0, 1.002];

impl Prices {
    /// The prices near these that best explain `measured`, by least squares of the relative errors.
    ///
    /// The model takes a maximum, so it has no gradient everywhere, and the search needs none.
    pub fn fitted_to(&self, measured: &[(Work, Duration)]) -> Self {
        let squared_log = |a: f64, b: f64| (a / b).ln().powi(2);
        let start = self.named();
        let loss = |prices: &Self| {
            let errors = measured
                .iter()
                .filter(|(_, time)| !time.is_zero())
                .map(|(work, time)| squared_log(prices.micros(work), time.as_secs_f64() * 1e6));
            let moves = prices.named().into_iter().zip(&start).map(|(a, b)| squared_log(a.1, b.1));
            errors.sum::<f64>() + INERTIA * moves.sum::<f64>()
        };
        let (mut best, mut factor) = ((loss(self), *self), FACTORS[0]);
        while factor > FACTORS[1] {
            let moves = (0..start.len()).flat_map(|at| [(at, factor), (at, factor.recip())]);
            let neighbours = moves.map(|(at, by)| best.1.with_scaled(at, by));
            match neighbours.map(|own| (loss(&own), own)).min_by(|a, b| a.0.total_cmp(&b.0)) {
                Some(better) if better.0 < best.0 => best = better,
                _ => factor = factor.sqrt(),
            }
        }
        best.1
    }

    fn with_scaled(mut self, at: usize, factor: f64) -> Self {
        let (_, price) = &mut self.each()[at];
        **price = (**price * factor).clamp(BOUNDS[0], BOUNDS[1]);
        self
    }
}
