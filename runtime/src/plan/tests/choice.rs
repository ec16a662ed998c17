//! Which method a request gets, which of its operands are copied, and what is refused.

use super::*;
use crate::types::{Error, MAX_MESSAGE_BYTES};

#[test]
fn peers_write_norm_out_only_if_they_need_not_quantise_and_also_reach_the_input() {
    let sharded = Fusion { is_sharded: true, ..NORM };
    let spec = EpilogueSpec { quantizer: Quantizer::StaticFp8, ..NORM.spec };
    let registered = Some(Shared { registration: Some(0), offset: 0 });
    for (fusion, method, sharing, is_direct) in [
        (sharded, Method::Auto, SYMMETRIC, true),
        (sharded, Method::TwoShotMultimem, SYMMETRIC, true),
        (sharded, Method::TwoShotMultimem, Sharing { output: registered, ..SYMMETRIC }, false),
        (sharded, Method::TwoShot, Sharing { input: None, ..SYMMETRIC }, false),
        (sharded, Method::TwoShot, Sharing { input: Some(Shared::POOLED), ..SYMMETRIC }, false),
        (Fusion { spec, ..sharded }, Method::TwoShot, SYMMETRIC, false),
        (NORM, Method::TwoShot, SYMMETRIC, false),
    ] {
        let request = Request { fusion: Some(fusion), ..request(method, 409_600, sharing) };
        let plan = planner(8, 14, 1 << 20).plan(&request).unwrap();
        assert_eq!(plan.direct[1].is_some(), is_direct, "{request:?}");
    }
}

#[test]
fn symmetric_buffers_are_not_copied() {
    for method in [
        Method::OneShot,
        Method::OneShotTma,
        Method::TwoShot,
        Method::OneShotMultimem,
        Method::TwoShotMultimem,
    ] {
        let plan =
            |sharing| planner(8, 14, 1 << 20).plan(&request(method, 1 << 24, sharing)).unwrap();
        assert!(!plan(SYMMETRIC).is_staged() && plan(SYMMETRIC).chunks() == 1, "{method}");
        assert!(plan(Sharing::default()).is_staged() && plan(Sharing::default()).chunks() > 1);
    }
}

#[test]
fn a_staged_two_shot_takes_any_message_in_one_round_if_its_ring_fits() {
    let plan = |scratch, bytes: usize| {
        let request = request(Method::TwoShot, bytes / 2, Sharing::default());
        planner(8, 132, scratch).plan(&request).unwrap().to_string()
    };
    assert_eq!(plan(128 << 20, 4 << 20), "two_shot, staged, 132 x 384 threads");
    assert_eq!(plan(128 << 20, 1 << 30), "two_shot, staged, 132 x 384 threads, a pipeline of 221");
    assert_eq!(plan(96 << 20, 1 << 30), "two_shot, staged, 132 x 384 threads, a pipeline of 257");
    assert_eq!(plan(16 << 20, 32 << 20), "two_shot, staged, 132 x 384 threads, 9 chunks");
}

#[test]
fn auto_follows_the_published_crossovers_among_eligible_methods() {
    let choices = |planner: &Planner| {
        [128 << 10, 129 << 10, 1 << 20, 2 << 20].map(|bytes| {
            planner.plan(&request(Method::Auto, bytes / 2, SYMMETRIC)).unwrap().method().name()
        })
    };
    let switch = Planner { multicast: Multicast::Hardware, ..planner(8, 132, 1 << 20) };
    assert_eq!(
        choices(&switch),
        [
            "one_shot_multimem_ll",
            "two_shot_multimem_ll",
            "two_shot_multimem_ll",
            "two_shot_multimem"
        ]
    );
    assert_eq!(
        choices(&Planner { deterministic: true, ..switch.clone() })[3],
        "two_shot_multimem_st"
    );
    let on_blackwell =
        |ranks| Planner { rules: defaults::nvlink(ranks, 100, true), ..switch.clone() };
    assert_eq!(
        choices(&on_blackwell(8))[1..],
        ["one_shot_multimem_ll", "two_shot_multimem_ll", "two_shot_multimem_ll"]
    );
    assert_eq!(choices(&on_blackwell(16))[0], "two_shot_multimem_ll");
    let no_switch = Planner { multicast: Multicast::Unavailable, ..switch };
    assert_eq!(choices(&no_switch), ["one_shot_ll", "two_shot_ll", "two_shot_ll", "two_shot"]);
}

#[test]
fn auto_leaves_flag_in_data_where_an_epilogue_outgrows_its_fast_path() {
    let planner = Planner { rules: defaults::shared_gpu(4), ..planner(4, 32, 64 << 20) };
    let spec = EpilogueSpec { quantizer: Quantizer::Unquantized, ragged: false };
    let plan = |tokens: usize, fusion| {
        let plain = request(Method::Auto, tokens * 4096, Sharing::default());
        planner.plan(&Request { fusion, ..plain }).unwrap().to_string()
    };
    let fusion = Some(Fusion { spec, ..NORM });
    assert!(plan(97, None).starts_with("two_shot_ll,"));
    assert!(plan(97, fusion).starts_with("one_shot,"));
    assert!(plan(96, fusion).starts_with("two_shot_ll,") && plan(96, fusion).ends_with("one pass"));
}

#[test]
fn auto_gives_a_long_epilogue_a_second_kernel_where_that_has_more_sms() {
    let is_second = |leaves_sms_idle, method, tokens: usize| {
        let layout = Layout::new(4, 2, 128 << 20);
        let planner = Planner { leaves_sms_idle, domains: 2, layout, ..planner(4, 6, 0) };
        let request = Request { fusion: Some(NORM), ..request(method, tokens * 4096, SYMMETRIC) };
        planner.plan(&request).unwrap().has_second_kernel()
    };
    assert!(is_second(true, Method::Auto, 512) && !is_second(true, Method::Auto, 1));
    assert!(!is_second(false, Method::Auto, 512) && !is_second(true, Method::TwoShot, 512));
}

#[test]
fn bulk_copies_are_unsupported_before_hopper() {
    let ampere = Planner { sm: 80, ..planner(8, 108, 1 << 20) };
    let refusal = ampere.plan(&request(Method::OneShotTma, 8, SYMMETRIC)).unwrap_err();
    assert_eq!(refusal, Error::Unsupported("one_shot_tma needs GPUs of sm_90 or later".into()));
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
fn method_names_ignore_case_and_read_back() {
    for method in Method::all().chain([Method::Auto]) {
        assert_eq!(method.name().to_uppercase().parse(), Ok(method));
    }
    assert!("ring".parse::<Method>().unwrap_err().contains("two_shot_multimem"));
}
