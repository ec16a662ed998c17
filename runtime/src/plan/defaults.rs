//! The built-in rules by which `auto` picks a method. They know nothing of what can run: the planner
//! passes over a rule whose method is not eligible.

use super::{Rule, Rules};
use crate::types::Method;

const K: usize = 1 << 10;
const M: usize = 1 << 20;

/// The largest message for which pushing to every peer beats two hops over NVLink, for 2 to 8
/// ranks, as SGLang measured in graphs on H200, B200 and B300.
const HOPPER_PUSH_LIMITS: [usize; 7] =
    [16 * M, 1280 * K, 384 * K, 192 * K, 128 * K, 128 * K, 128 * K];
const BLACKWELL_PUSH_LIMITS: [usize; 7] = [8 * M, 4 * M, 640 * K, 1536 * K, M, 640 * K, 256 * K];
/// In an NVLink rack, FlashInfer pushes while all ranks' messages together are at most this.
const RACK_PUSH_BYTES: usize = M;
/// In NCCL's figures for eight GB200s, a two-shot without barriers leads up to here.
const TWO_SHOT_LL_LIMIT: usize = M;
/// The same in SGLang's for four and eight B300s.
const BLACKWELL_TWO_SHOT_LL_LIMIT: usize = 8 * M;
/// For a rank that is alone in its domain.
const ALONE_FAST_PATH_LIMIT: usize = 128 * K;
/// Published figures show no gain from in-switch reduction at four GPUs.
pub(super) const FEWEST_RANKS_FOR_SWITCH: usize = 5;

/// A limit of 0 leaves a step out.
fn rules(steps: &[(usize, Method)]) -> Vec<Rule> {
    steps
        .iter()
        .filter(|step| step.0 > 0)
        .map(|&(up_to, method)| Rule::new(up_to, method, None))
        .collect()
}

/// For separate GPUs, from published crossovers.
pub(crate) fn nvlink(ranks: usize, sm: u32, has_switch: bool) -> Rules {
    let limits = if sm >= 100 { BLACKWELL_PUSH_LIMITS } else { HOPPER_PUSH_LIMITS };
    let (push_limit, two_shot_limit) = match ranks {
        9.. => (RACK_PUSH_BYTES / ranks, TWO_SHOT_LL_LIMIT),
        4.. if sm >= 100 => (limits[ranks - 2], BLACKWELL_TWO_SHOT_LL_LIMIT),
        _ => (limits[ranks.max(2) - 2], TWO_SHOT_LL_LIMIT),
    };
    let switch_limit =
        |limit| if has_switch && ranks >= FEWEST_RANKS_FOR_SWITCH { limit } else { 0 };
    let steps = [
        (switch_limit(push_limit), Method::OneShotMultimemLl),
        (push_limit, Method::OneShotLl),
        (switch_limit(two_shot_limit), Method::TwoShotMultimemLl),
        (two_shot_limit, Method::TwoShotLl),
        (switch_limit(usize::MAX), Method::TwoShotMultimem),
        (switch_limit(usize::MAX), Method::TwoShotMultimemSt),
    ];
    Rules { symmetric: rules(&steps), ordinary: rules(&steps) }
}

/// Across domains a one-shot method sends the whole message from every rank, so it pays only while
/// the network's latency hides that. This limit is an estimate. With one rank in a domain, every method
/// has no step but the rail, and flag-in-data has a fast path for that.
pub(crate) fn across_domains(mut rules: Rules, ranks: usize) -> Rules {
    if ranks == 1 {
        let steps = [(ALONE_FAST_PATH_LIMIT, Method::OneShotLl)];
        return Rules { symmetric: self::rules(&steps), ordinary: self::rules(&steps) };
    }
    for rule in rules.symmetric.iter_mut().chain(&mut rules.ordinary) {
        if matches!(rule.method, Method::OneShot | Method::OneShotLl | Method::OneShotMultimemLl) {
            rule.up_to = rule.up_to.min(16 * K);
        }
    }
    rules
}

/// For ranks that share a GPU, where the cost is HBM traffic. docs/performance.md has the
/// measurements. They say nothing about NVLink.
pub(crate) fn shared_gpu(ranks: usize) -> Rules {
    // The limits of one_shot_ll, of two_shot_ll on symmetric and on ordinary operands, and of a
    // staged one_shot, whose one barrier outweighs its traffic for longer among few ranks. Up to
    // eight ranks, flag-in-data ends at the latest where its fast path does.
    let (push, symmetric_ll, ordinary_ll, staged) = match ranks {
        ..=2 => (1216 * K, 0, 0, usize::MAX),
        3 => (256 * K, 640 * K, 640 * K, 2 * M),
        4 => (128 * K, 896 * K, M, 2 * M),
        5..=6 => (64 * K, 512 * K, 576 * K, M),
        7..=8 => (32 * K, 352 * K, 416 * K, 512 * K),
        9..=11 => (64 * K, 96 * K, 256 * K, 512 * K),
        _ => (24 * K * 16 / ranks.max(16), 128 * K, 384 * K, 0),
    };
    let (push, staged_one_shot) = ((push, Method::OneShotLl), (staged, Method::OneShot));
    Rules {
        symmetric: rules(&[push, (symmetric_ll, Method::TwoShotLl)]),
        ordinary: rules(&[push, (ordinary_ll, Method::TwoShotLl), staged_one_shot]),
    }
}
