//! The epilogues that `check --pattern` draws.

use rand::{Rng, seq::IndexedRandom};
use symheap::{MAX_HIDDEN, Pattern, ScaleLayout};

use crate::oracle::epilogue::{EpilogueConfig, Routing, ShardingArgs};

/// Of real models, and the longest that users are promised.
const COMMON_HIDDEN_SIZES: [usize; 6] = [2880, 4096, 5120, 7168, 8192, 32_768];

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct EpilogueCase {
    pub setting: EpilogueConfig,
    /// Whether the call's output is the residual.
    pub updates_residual: bool,
    /// Whether the norm goes where the input was.
    pub overwrites_input: bool,
    /// Elements by which its operands lie past a boundary, on rank 0.
    pub skew: usize,
}

impl EpilogueCase {
    /// With rows of at most `most` elements, if the pattern's blocks allow that. None for the plain sum.
    pub fn draw(
        random: &mut impl Rng,
        pattern: Pattern,
        sharding: ShardingArgs,
        most: usize,
    ) -> Option<Self> {
        let mut setting = EpilogueConfig::of(pattern, 1, sharding)?;
        setting.format =
            pattern.format(8 << random.random_range(0..5), *ScaleLayout::ALL.choose(random)?);
        let block = setting.format.map_or(1, |format| format.block_size());
        let (hidden, unit) = match random.random_range(0..8) {
            0..4 => (*COMMON_HIDDEN_SIZES.choose(random)?, block.max(8)),
            kind => (
                (MAX_HIDDEN as f64).powf(random.random()) as usize,
                block.max(if kind == 4 { 1 } else { 8 }),
            ),
        };
        setting.hidden = (hidden.min(most) / unit).max(1) * unit;
        setting.eps = *[1e-6, 1e-5, 0.25].choose(random)?;
        setting.weight_bias = *[0.0, 1.0].choose(random)?;
        // From most values saturating to most being subnormal.
        setting.scale = 2f32.powf(random.random_range(-6.0..8.0));
        setting.scale_on_device = random.random();
        if let Some(routing) = &mut setting.routing {
            // Short rows would make the indices outgrow the pool.
            let top_k = random.random_range(1..=setting.hidden.min(6));
            *routing = Routing { top_k, has_shared: random.random(), ..*routing };
        }
        Some(Self {
            setting,
            updates_residual: random.random_bool(0.4),
            overwrites_input: random.random_bool(0.3) && pattern.writes_norm(),
            skew: if random.random_bool(0.1) { random.random_range(1..8) } else { 0 },
        })
    }
}
