use symheap_kernels::abi::Phase;

use super::*;
use crate::types::{Dtype, Method, Operation, Pattern};

const TIMEOUT: Duration = Duration::from_secs(30);

/// A rank that has finished calls 0 to 6, and has been idle since.
fn idle() -> CommunicatorState {
    CommunicatorState { enqueued: Some(7), started: 7, finished: Some(7), ..Default::default() }
}

/// A rank whose kernel for call 7 is running.
fn running() -> CommunicatorState {
    let call = CallRecord {
        number: 7,
        method: Some(Method::TwoShot),
        operation: Some(Operation::AllReduce),
        pattern: Pattern::AllReduce,
        hidden: 0,
        fp32_acc: true,
        dtype: Some(Dtype::Bf16),
        count: 100,
        fingerprint: 1,
    };
    CommunicatorState { enqueued: Some(8), started: 8, calls: vec![call], ..idle() }
}

fn waiting(phase: Phase, peer: usize) -> CommunicatorState {
    let wait = Wait {
        block: 0,
        round: 0,
        phase,
        is_for_transport: false,
        peer,
        expected: 0xab,
        seen: 0xaa,
        rail: None,
    };
    CommunicatorState { waits: vec![wait], stalled_for: TIMEOUT, ..running() }
}

fn rank(communicators: &[CommunicatorState]) -> Answer {
    Answer::Snapshot(Snapshot {
        communicators: communicators.into(),
        idle_for: TIMEOUT,
        host_waits: vec![],
    })
}

fn judge(answers: &[Answer]) -> Option<(&'static str, Vec<usize>)> {
    diagnose(answers, TIMEOUT).map(|verdict| (verdict.kind.name(), verdict.culprits))
}

fn judge_states(states: &[CommunicatorState]) -> Option<(&'static str, Vec<usize>)> {
    judge(&states.iter().map(|state| rank(std::slice::from_ref(state))).collect::<Vec<_>>())
}

#[test]
fn each_way_to_be_missing_has_its_kind_and_a_chain_of_waits_is_no_culprit() {
    let skipped = CallRecord { operation: None, ..running().calls[0] };
    for (culprit, kind) in [
        (Answer::Gone, "died"),
        (Answer::Left, "died"),
        (Answer::Silent, "unresponsive"),
        (rank(&[idle()]), "not_issued"),
        (rank(&[CommunicatorState { enqueued: Some(9), ..idle() }]), "not_started"),
        (rank(&[CommunicatorState { enqueued: None, ..idle() }]), "unknown"),
        (rank(&[CommunicatorState { calls: vec![skipped], ..running() }]), "call_skipped"),
        (rank(&[running()]), "stuck_in_kernel"),
        (rank(&[CommunicatorState { finished: None, ..running() }]), "unknown"),
        (rank(&[CommunicatorState { finished: Some(8), ..running() }]), "signal_lost"),
        (rank(&[waiting(Phase::Exit, 1)]), "signal_lost"),
    ] {
        let answers =
            [rank(&[waiting(Phase::Network, 1)]), rank(&[waiting(Phase::Entry, 2)]), culprit];
        assert_eq!(judge(&answers), Some((kind, vec![2])));
    }
}

#[test]
fn nothing_is_said_before_the_timeout_or_while_the_culprit_advances() {
    let waiter =
        |stalled_for| rank(&[CommunicatorState { stalled_for, ..waiting(Phase::Entry, 1) }]);
    assert_eq!(judge(&[waiter(TIMEOUT / 2), Answer::Silent]), None);
    let compiling =
        Answer::Snapshot(Snapshot { communicators: vec![idle()], ..Default::default() });
    assert_eq!(judge(&[waiter(TIMEOUT * 9), compiling.clone()]), None);
    assert_eq!(judge(&[waiter(TIMEOUT * HARD_CAP), compiling]), Some(("not_issued", vec![1])));
}

#[test]
fn the_minority_is_blamed_at_once_and_everyone_in_a_tie() {
    let passing = |count| CommunicatorState {
        calls: vec![CallRecord { count, ..running().calls[0] }],
        stalled_for: Duration::ZERO,
        ..waiting(Phase::Entry, 0)
    };
    assert_eq!(
        judge_states(&[passing(8), passing(9), passing(9)]),
        Some(("arguments_differ", vec![0]))
    );
    assert_eq!(judge_states(&[passing(8), passing(9)]), Some(("arguments_differ", vec![0, 1])));
    assert_eq!(judge_states(&[passing(8), passing(9), idle()]), None);

    let of_three = |count| rank(&[CommunicatorState { group_size: 3, ..passing(count) }]);
    for third in [rank(&[]), Answer::Silent] {
        assert_eq!(judge(&[of_three(8), of_three(9), third]), None);
    }
}

#[test]
fn blame_follows_a_rank_into_the_communicator_that_it_is_stuck_on() {
    let other = |state| CommunicatorState { id: (1, 1, 0), ..state };
    let stuck_elsewhere = rank(&[idle(), other(waiting(Phase::Entry, 2))]);
    let first = rank(&[waiting(Phase::Entry, 1)]);
    assert_eq!(
        judge(&[first, stuck_elsewhere, rank(&[other(idle())])]),
        Some(("not_issued", vec![2]))
    );

    let crossed = [
        rank(&[waiting(Phase::Entry, 1), other(idle())]),
        rank(&[idle(), other(waiting(Phase::Entry, 0))]),
    ];
    assert_eq!(judge(&crossed), Some(("unknown", vec![])));
}

#[test]
fn on_a_rail_a_put_is_lost_only_if_it_was_sent() {
    let on_rail = |peer, flag, sent: &[(usize, u32)]| {
        let mut state = waiting(Phase::Network, peer);
        state.waits[0].rail = Some((flag, sent.into()));
        state
    };
    assert_eq!(
        judge_states(&[on_rail(1, 2, &[(1, 1)]), on_rail(0, 1, &[])]),
        Some(("signal_lost", vec![0]))
    );
}

#[test]
fn a_wait_inside_another_library_ends_in_a_verdict_too() {
    let inside = |is_unbounded| {
        let wait = HostWait {
            step: "initialise NVSHMEM".into(),
            waited: TIMEOUT,
            limit: TIMEOUT,
            is_unbounded,
        };
        Answer::Snapshot(Snapshot { host_waits: vec![wait], ..Default::default() })
    };
    assert_eq!(judge(&[inside(true), rank(&[])]), Some(("unknown", vec![1])));
    assert_eq!(judge(&[inside(false), rank(&[])]), None);
    assert_eq!(judge(&[inside(false), Answer::Silent]), Some(("unresponsive", vec![1])));
}

#[test]
fn the_text_names_culprit_place_call_and_bystanders() {
    let waiter = rank(&[waiting(Phase::Entry, 3)]);
    let answers = [waiter.clone(), waiter.clone(), waiter.clone(), rank(&[idle()]), waiter];
    let places = ["a", "b", "c", "host d, GPU 3", "e"].map(String::from);
    assert_eq!(
        diagnose(&answers, TIMEOUT).unwrap().signed(0, &places).to_string(),
        "not_issued: rank 3 (host d, GPU 3) never issued the call\n  \
         call 7, two_shot, phase: entry; rank 0 waits for rank 3 (expected 0xab, saw 0xaa)\n  \
         merely waiting, for 30.0 s: ranks 0-2, 4"
    );
}

#[test]
fn a_rank_that_left_in_good_order_is_not_blamed_for_others() {
    let answers = [rank(&[waiting(Phase::Entry, 1)]), rank(&[idle()]), Answer::Left];
    assert_eq!(judge(&answers), Some(("not_issued", vec![1])));
}

#[test]
fn a_long_set_up_step_waits_for_slow_ranks_but_not_for_stopped_ones() {
    let wait = HostWait {
        step: "compile".into(),
        waited: TIMEOUT,
        limit: 4 * TIMEOUT,
        is_unbounded: true,
    };
    let waiter = Answer::Snapshot(Snapshot { host_waits: vec![wait], ..Default::default() });
    assert_eq!(judge(&[waiter.clone(), rank(&[])]), None);
    assert_eq!(judge(&[waiter, Answer::Silent]), Some(("unresponsive", vec![1])));
}
