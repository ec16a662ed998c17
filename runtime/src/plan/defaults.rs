//! The cost model behind `auto`, as rules by size. It knows nothing of what can run: the planner
//! passes over a rule whose method is not eligible.

use super::{Method, Rule, Rules};

const K: usize = 1 << 10;
const M: usize = 1 << 20;

/// The largest message for which pushing to every peer beats two hops over NVLink, for 2 to 8
/// ranks, as SGLang measured on H200 and B200.
const HOPPER_PUSH_LIMITS: [usize; 7] =
    [2 * M, 512 * K, 384 * K, 256 * K, 192 * K, 192 * K, 160 * K];
const BLACKWELL_PUSH_LIMITS: [usize; 7] = [4 * M, 4 * M, 2 * M, 2 * M, M, 896 * K, 720 * K];
/// In NCCL's figures for eight GB200s, a two-shot without barriers leads up to here.
const TWO_SHOT_LL_LIMIT: usize = M;
/// Published figures show no gain from in-switch reduction at four GPUs.
const FEWEST_RANKS_FOR_SWITCH: usize = 5;

fn rules(steps: &[(usize, Method)]) -> Vec<Rule> {
    steps.iter().map(|&(up_to, method)| Rule::new(up_to, method, None)).collect()
}

/// For separate GPUs, from published crossovers.
pub(crate) fn nvlink(ranks: usize, sm: u32, has_switch: bool) -> Rules {
    let limits = if sm >= 100 { BLACKWELL_PUSH_LIMITS } else { HOPPER_PUSH_LIMITS };
    // Past eight ranks, the limit keeps the traffic of eight.
    let push_limit = limits[ranks.clamp(2, 8) - 2] * 8 / ranks.max(8);
    let switch_limit =
        |limit| if has_switch && ranks >= FEWEST_RANKS_FOR_SWITCH { limit } else { 0 };
    let mut steps = vec![
        (switch_limit(push_limit), Method::OneShotMultimemLl),
        (push_limit, Method::OneShotLl),
        (TWO_SHOT_LL_LIMIT, Method::TwoShotLl),
        (switch_limit(usize::MAX), Method::TwoShotMultimem),
        (switch_limit(usize::MAX), Method::TwoShotMultimemSt),
    ];
    steps.retain(|&(limit, _)| limit > 0);
    Rules { symmetric: rules(&steps), ordinary: rules(&steps) }
}

/// For ranks that share a GPU, where the cost is HBM traffic. docs/performance.md has the
/// measurements. They say nothing about NVLink.
pub(crate) fn shared_gpu(ranks: usize) -> Rules {
    let push = (2 * M / (ranks * ranks), Method::OneShotLl);
    Rules {
        symmetric: rules(&[push, (2 * M / ranks, Method::TwoShotLl)]),
        ordinary: rules(&[push, (8 * M / ranks, Method::TwoShotLl)]),
    }
}
