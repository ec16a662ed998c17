use symheap_kernels::abi::Phase;

use super::*;
use crate::{
    types::{Dtype, Members, Method, Operation, Pattern, Reduction},
    watch::records::{CallRecord, CommunicatorState, HostWait, Series, Wait},
};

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
        sharded_residual: false,
        dtype: Some(Dtype::Bf16),
        reduction: Some(Reduction::Sum),
        root: None,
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
        tick: 0,
    };
    CommunicatorState { waits: vec![wait], stalled_for: TIMEOUT, ..running() }
}

fn rank(communicators: &[CommunicatorState]) -> Answer {
    Answer::Snapshot(Snapshot {
        communicators: communicators.into(),
        idle_for: TIMEOUT,
        ..Default::default()
    })
}

/// A rank in the first step of the group of `members`.
fn in_step(members: &[usize], is_in_library: bool, limit: Duration) -> Snapshot {
    let series = Series { first_rank: members[0], channel: members.len() as u16, is_in_library };
    let (step, members) = ("allocate".into(), Members::new(members));
    Snapshot {
        host_waits: vec![HostWait { step, waited: TIMEOUT, limit, series, turn: 1, members }],
        turns: [(series, 1)].into(),
        idle_for: TIMEOUT,
        ..Default::default()
    }
}

/// A communicator whose members are not given has all ranks.
fn verdict(answers: &[Answer]) -> Option<Verdict> {
    let (all, mut answers) = (Vec::from_iter(0..answers.len()), answers.to_vec());
    for answer in &mut answers {
        let Answer::Snapshot(own) = answer else { continue };
        let open = own.communicators.iter_mut().filter(|own| own.members == Members::default());
        open.for_each(|state| state.members = Members::new(&all));
    }
    diagnose(&answers, TIMEOUT)
}

fn judge(answers: &[Answer]) -> Option<(&'static str, Vec<usize>)> {
    verdict(answers).map(|verdict| (verdict.kind.name(), verdict.culprits))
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
        (Answer::Abandoned, "died"),
        (rank(&[]), "not_issued"),
        (rank(&[CommunicatorState { is_aborted: true, ..waiting(Phase::Entry, 0) }]), "not_issued"),
        (Answer::Silent, "unresponsive"),
        (rank(&[idle()]), "not_issued"),
        (rank(&[CommunicatorState { enqueued: Some(9), ..idle() }]), "not_started"),
        (rank(&[CommunicatorState { enqueued: None, ..idle() }]), "not_issued"),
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

    let of_three = |count| rank(&[passing(count)]);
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
fn a_wait_that_was_excused_blames_nobody_while_it_ends() {
    let long = CommunicatorState { stalled_for: 11 * TIMEOUT, ..waiting(Phase::Entry, 1) };
    let finished = CommunicatorState { finished: Some(8), ..running() };
    let just_moved = |state: &CommunicatorState, longest_timeout| {
        let communicators = vec![state.clone()];
        Answer::Snapshot(Snapshot { communicators, longest_timeout, ..Default::default() })
    };
    // Rank 2's answer is a little older than the others.
    for (state, kind) in [(&finished, "signal_lost"), (&idle(), "not_issued")] {
        let with_guard = |timeout| {
            let waiter = rank(std::slice::from_ref(&long));
            judge(&[just_moved(&finished, timeout), just_moved(state, None), waiter])
        };
        assert_eq!(with_guard(Some(100 * TIMEOUT)), None);
        assert_eq!(with_guard(None), Some((kind, vec![1])));
    }
}

#[test]
fn on_a_rail_a_put_is_lost_only_if_it_was_sent() {
    let at = |phase, tick, peer| {
        let mut state = waiting(phase, peer);
        state.waits[0].tick = tick;
        state
    };
    let on_rail = |tick, peer| at(Phase::Network, tick, peer);
    for [earlier, later] in [[1, 2], [255, 0], [0, 3]] {
        let states = [on_rail(later, 1), on_rail(earlier, 0)];
        assert_eq!(judge_states(&states), Some(("signal_lost", vec![0])));
    }

    // Rank 1's put has not left, since one of its blocks still waits for its domain.
    let mut held_up = on_rail(3, 0);
    held_up.waits.push(Wait { block: 1, ..at(Phase::Entry, 1, 2).waits[0] });
    let mut neighbour = at(Phase::Exit, 0, 1);
    neighbour.waits[0].block = 1;
    let states = [on_rail(2, 1), held_up, neighbour];
    assert_eq!(judge_states(&states), Some(("signal_lost", vec![2])));
}

#[test]
fn a_wait_inside_another_library_ends_in_a_verdict_too() {
    let inside = |is_in_library| Answer::Snapshot(in_step(&[0, 1], is_in_library, TIMEOUT));
    assert_eq!(judge(&[inside(true), rank(&[])]), Some(("not_issued", vec![1])));
    let through = Snapshot { host_waits: vec![], ..in_step(&[0, 1], true, TIMEOUT) };
    for other in [Answer::Snapshot(through), Answer::Left] {
        assert_eq!(judge(&[inside(true), other]), Some(("stuck_in_library", vec![0])));
    }
    assert_eq!(judge(&[inside(false), rank(&[])]), None);
    assert_eq!(judge(&[inside(false), Answer::Silent]), Some(("unresponsive", vec![1])));
}

#[test]
fn the_text_names_culprit_place_call_and_bystanders() {
    let waiter = rank(&[waiting(Phase::Entry, 3)]);
    let answers = [waiter.clone(), waiter.clone(), waiter.clone(), rank(&[idle()]), waiter];
    let places = ["a", "b", "c", "host d, GPU 3", "e"].map(String::from);
    assert_eq!(
        verdict(&answers).unwrap().signed(0, &places, &[0, 1, 2, 3, 4]).to_string(),
        "not_issued: rank 3 (host d, GPU 3) never issued the call\n  \
         call 7, two_shot, phase: entry; rank 0 waits for rank 3 (expected 0xab, saw 0xaa)\n  \
         merely waiting, for 30.0 s: ranks 0-2, 4\n  \
         the timeout was 30 s; if the culprit was only busy, with a checkpoint say, put that work \
         under the communicator's timeout()"
    );
    let nested = verdict(&answers).unwrap().signed(0, &places, &[8, 9, 10, 11, 12]);
    assert_eq!(nested.outer_culprits, [11]);
    let text = nested.to_string();
    assert!(text.starts_with("not_issued: rank 3 (rank 11 of the whole job, host d,"), "{text}");
}

#[test]
fn a_rank_that_left_in_good_order_is_not_blamed_for_others() {
    let answers = [rank(&[waiting(Phase::Entry, 1)]), rank(&[idle()]), Answer::Left];
    assert_eq!(judge(&answers), Some(("not_issued", vec![1])));
}

#[test]
fn a_long_set_up_step_waits_for_slow_ranks_but_not_for_stopped_ones() {
    let waiter = Answer::Snapshot(in_step(&[0, 1], true, 4 * TIMEOUT));
    assert_eq!(judge(&[waiter.clone(), rank(&[])]), None);
    assert_eq!(judge(&[waiter, Answer::Silent]), Some(("unresponsive", vec![1])));
}

#[test]
fn an_unknown_verdict_says_what_each_rank_is_doing() {
    let other = |state| CommunicatorState { id: (1, 1, 0), ..state };
    let crossed = [
        rank(&[waiting(Phase::Entry, 1), other(idle())]),
        rank(&[idle(), other(waiting(Phase::Entry, 0))]),
        Answer::Left,
    ];
    let text = verdict(&crossed).unwrap().to_string();
    for line in [
        "rank 0: waits for rank 1 in call 7 (all_reduce)",
        "rank 1: waits for rank 0 in call 7 (all_reduce)",
        "rank 2: has ended",
    ] {
        assert!(text.contains(line), "{text}");
    }
}

#[test]
fn a_rank_that_has_closed_is_named_at_once_unless_another_is_still_to_come() {
    let waiter =
        rank(&[CommunicatorState { stalled_for: TIMEOUT / 9, ..waiting(Phase::Entry, 1) }]);
    let closed = |state| rank(&[CommunicatorState { is_closing: true, ..state }]);
    let found = verdict(&[waiter.clone(), closed(idle()), closed(idle())]).unwrap();
    assert_eq!(found.evidence.causes, [Cause::closed(vec![1, 2])]);
    assert_eq!(judge(&[waiter.clone(), closed(idle()), rank(&[idle()])]), None);
    assert_eq!(judge(&[waiter, closed(CommunicatorState { enqueued: Some(8), ..idle() })]), None);
}

#[test]
fn a_closing_rank_whose_replays_may_still_be_queued_is_not_named_until_its_device_is_idle() {
    let answers = |is_device_busy| {
        let state = CommunicatorState { enqueued: None, is_closing: true, ..idle() };
        let voting = Snapshot { is_device_busy, ..in_step(&[0, 1], false, 9 * TIMEOUT) };
        let (members, stalled_for) = (Members::new(&[0, 1]), TIMEOUT / 9);
        let waiter = CommunicatorState { members, stalled_for, ..waiting(Phase::Entry, 1) };
        [rank(&[waiter]), Answer::Snapshot(Snapshot { communicators: vec![state], ..voting })]
    };
    assert_eq!((judge(&answers(None)), unprobed(None, &answers(None))), (None, vec![1]));
    assert_eq!(judge(&answers(Some(true))), None);
    assert_eq!(verdict(&answers(Some(false))).unwrap().evidence.causes, [Cause::closed(vec![1])]);
}

#[test]
fn different_faults_at_once_are_all_named_the_gravest_first() {
    let answers =
        [rank(&[waiting(Phase::Entry, 1)]), rank(&[idle()]), Answer::Silent, rank(&[running()])];
    let found = verdict(&answers).unwrap();
    let causes = found.evidence.causes.iter().map(|cause| (cause.kind.name(), cause.ranks[0]));
    assert_eq!(
        causes.collect::<Vec<_>>(),
        [("unresponsive", 2), ("stuck_in_kernel", 3), ("not_issued", 1)]
    );
    assert_eq!((found.kind, found.culprits), (VerdictKind::Unresponsive, vec![1, 2, 3]));
}

#[test]
fn where_calls_cannot_be_counted_the_device_tells_queued_from_not_issued() {
    let answers = |is_device_busy| {
        let communicators = vec![CommunicatorState { enqueued: None, ..idle() }];
        let own =
            Snapshot { communicators, is_device_busy, idle_for: TIMEOUT, ..Default::default() };
        [rank(&[waiting(Phase::Entry, 1)]), Answer::Snapshot(own)]
    };
    for (is_busy, kind, to_probe) in
        [(None, "not_issued", 1), (Some(false), "not_issued", 0), (Some(true), "not_started", 0)]
    {
        let found = verdict(&answers(is_busy)).unwrap();
        assert_eq!(
            (found.kind.name(), unprobed(Some(&found), &answers(is_busy)).len()),
            (kind, to_probe)
        );
    }
}
