use proptest::{prelude::*, sample::select, test_runner::RngSeed};

use super::*;

fn planner(ranks: usize, max_blocks: u32, scratch_bytes: usize) -> Planner {
    let layout = Layout::new(ranks, scratch_bytes);
    Planner { ranks, multicast: Multicast::Emulated, max_blocks, max_threads: 512, layout }
}

const SYMMETRIC: Sharing = Sharing { input: Some(0), output: Some(4096), in_place: false };

fn request(method: Method, count: usize, sharing: Sharing) -> Request {
    Request { method, dtype: Dtype::Bf16, count, sharing }
}

/// Small values, and those around each power of two up to `2^bits`.
fn edgy(bits: u32) -> impl Strategy<Value = usize> {
    (0..=bits, 0..33usize).prop_map(|(bit, near)| ((1usize << bit) + near).saturating_sub(16))
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 4096, rng_seed: RngSeed::Fixed(40), ..Default::default()
    })]

    #[test]
    fn every_plan_covers_its_message_and_fits_its_machine(
        method in select(Method::all().chain([Method::Auto]).collect::<Vec<_>>()),
        (ranks, max_blocks) in (1..=72usize, 1..=256u32),
        (count, scratch) in (edgy(38), edgy(34)),
        sharing in select(vec![SYMMETRIC, Sharing::default()]),
    ) {
        let planner = planner(ranks, max_blocks, scratch.max(Layout::MIN_SCRATCH_BYTES));
        let plan = planner.plan(&request(method, count, sharing)).unwrap();
        let (blocks, span) = (u64::from(plan.shape.blocks), u64::from(plan.span) * 16);
        prop_assert!(plan.rounds >= 1 && u64::from(plan.rounds) * blocks * span >= 2 * count as u64);
        prop_assert!((1..=max_blocks).contains(&plan.shape.blocks));
        prop_assert!(plan.shape.threads.is_multiple_of(32) && (32..=512).contains(&plan.shape.threads));
        prop_assert!(span < 1 << 31);
        prop_assert!(!plan.is_staged() || blocks * span <= planner.layout.staging.stride);
        prop_assert!(planner.kernels(method, Dtype::Bf16).unwrap().contains(&plan.kernel));
    }
}

#[test]
fn symmetric_buffers_are_not_copied() {
    for method in Method::all() {
        let plan =
            |sharing| planner(8, 14, 1 << 20).plan(&request(method, 1 << 24, sharing)).unwrap();
        assert!(!plan(SYMMETRIC).is_staged() && plan(SYMMETRIC).chunks() == 1, "{method}");
        assert!(plan(Sharing::default()).is_staged() && plan(Sharing::default()).chunks() > 1);
    }
}

#[test]
fn a_message_past_the_limit_is_refused() {
    let plan = |count| planner(2, 4, 1 << 20).plan(&request(Method::TwoShot, count, SYMMETRIC));
    assert!(plan(MAX_MESSAGE_BYTES / 2).is_ok());
    for count in [MAX_MESSAGE_BYTES / 2 + 1, usize::MAX] {
        assert!(matches!(plan(count), Err(Error::InvalidArgument { .. })));
    }
}

#[test]
fn without_multicast_named_multimem_methods_fail_and_auto_avoids_them() {
    let planner = Planner { multicast: Multicast::Unavailable, ..planner(8, 132, 1 << 20) };
    for method in Method::all().chain([Method::Auto]) {
        let outcome = planner.plan(&request(method, 1 << 24, SYMMETRIC));
        assert_eq!(matches!(outcome, Err(Error::Unsupported(_))), method.uses_multicast());
    }
}

#[test]
fn the_fingerprint_tells_every_disagreement() {
    let base = request(Method::TwoShot, 409_600, SYMMETRIC);
    let variants = [
        base,
        Request { count: 409_598, ..base },
        Request { dtype: Dtype::Fp16, ..base },
        Request { method: Method::TwoShotMultimem, ..base },
        Request { sharing: Sharing::default(), ..base },
        Request { sharing: Sharing { input: Some(16), ..SYMMETRIC }, ..base },
        Request { sharing: Sharing { output: Some(16), ..SYMMETRIC }, ..base },
    ];
    let planner = planner(8, 14, 1 << 20);
    let prints = variants.map(|request| planner.plan(&request).unwrap().fingerprint(request.count));
    assert_eq!(std::collections::HashSet::from(prints).len(), variants.len());
}

#[test]
fn method_names_ignore_case_and_read_back() {
    for method in Method::all().chain([Method::Auto]) {
        assert_eq!(method.name().to_uppercase().parse(), Ok(method));
    }
    assert!("ring".parse::<Method>().unwrap_err().contains("two_shot_multimem"));
}
