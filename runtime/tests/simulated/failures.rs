use std::time::Duration;

use symheap::{
    AllReduce, CommunicatorBuilder, DelayPoint, DeviceSlice, Dtype, Error, Method, VerdictKind,
    bf16, testing::SimulatedDevice,
};

use crate::harness::{SHORT_TIMEOUT, job, job_with_options, simulator};

#[test]
fn when_a_rank_never_arrives_no_other_reports_success() {
    for (method, count) in Method::all().zip([1000, 1000, 0].into_iter().cycle()) {
        job(3, simulator().timeout(SHORT_TIMEOUT), |rank| {
            let buffer = rank.world.alloc::<f32>(count).unwrap();
            rank.communicator.prepare(&[method], &[Dtype::Fp32]).unwrap();
            let call = AllReduce::in_place(&buffer).method(method);
            let hold = rank.stream.hold(Duration::from_secs(60)).unwrap();
            for _ in 0..if rank.number == 2 { 1 } else { 50 } {
                rank.communicator.all_reduce(&call, &rank.stream).unwrap();
            }
            drop(hold);
            assert_eq!(
                rank.communicator.synchronize(&rank.stream).is_ok(),
                rank.number == 2,
                "{method}"
            );
            let verdict = rank.verdict();
            assert_eq!(
                (verdict.kind, &verdict.culprits[..], verdict.call),
                (VerdictKind::NotIssued, &[2][..], Some(1))
            );
            assert_eq!(verdict.evidence.waiting, [0, 1]);
            let again = rank.communicator.all_reduce(&call, &rank.stream);
            assert_eq!(again, Err(Error::Verdict(Box::new(verdict))));
        });
    }
}

#[test]
fn a_rank_whose_last_block_never_starts_is_named_and_not_those_that_it_holds_up() {
    const HOLD_LAST_BLOCK: &str = "
        if (args.rank == 1 && args.rail.steps[0].domain == 0 && blockIdx.x + 1 == gridDim.x &&
            args.counters[blockIdx.x].call == 1) {
          idle_for(60000000000, [&] { return load_flag<Order::kRelaxed>(&args.watch.status->abort); });
          return;
        }";
    let edit = Some(["prims/call.cuh", "preload_arguments(all);", HOLD_LAST_BLOCK]);
    // After one step the other blocks are done, and before a second they wait.
    for rail in ["exchange,chunks=1", "circulant"] {
        let device = SimulatedDevice { edit, ..Default::default() };
        let builder = simulator().domain_size(2).timeout(SHORT_TIMEOUT).simulated_device(device);
        let by_rail = |usual: CommunicatorBuilder| usual.rail_preference(rail.parse().unwrap());
        job_with_options(4, builder, by_rail, |rank| {
            let buffer = rank.world.alloc::<f32>(1 << 14).unwrap();
            let call = AllReduce::in_place(&buffer).method(Method::TwoShot);
            assert!(rank.communicator.supports(&call).unwrap().shape().blocks > 1);
            rank.communicator.prepare(&[Method::TwoShot], &[Dtype::Fp32]).unwrap();
            for _ in 0..2 {
                rank.communicator.all_reduce(&call, &rank.stream).unwrap();
            }
            let verdict = rank.verdict();
            assert_eq!(
                (verdict.kind, &verdict.culprits[..], verdict.call),
                (VerdictKind::NotStarted, &[3][..], Some(1))
            );
        });
    }
}

/// On the fast path, a block counts as finished once its first thread is.
#[test]
fn a_message_of_which_only_the_start_arrives_gets_a_verdict() {
    let lose_a_vector = "if (poison == 0 && (args.rank != 1 || threadIdx.x != 5)) head_start";
    let edit = Some(["prims/call.cuh", "if (poison == 0) head_start", lose_a_vector]);
    let device = SimulatedDevice { edit, ..Default::default() };
    job(2, simulator().timeout(SHORT_TIMEOUT).simulated_device(device), |rank| {
        let buffer = rank.runtime.alloc::<f32>(64).unwrap();
        let call = AllReduce::in_place(&buffer).method(Method::OneShotLl);
        rank.communicator.all_reduce(&call, &rank.stream).unwrap();
        let verdict = rank.verdict();
        assert_eq!((verdict.kind, &verdict.culprits[..]), (VerdictKind::SignalLost, &[1][..]));
    });
}

#[test]
fn ranks_that_disagree_are_told_how_long_before_the_timeout_and_touch_no_buffer() {
    for (at, field) in ["count", "buffers", "dtype", "method"].into_iter().enumerate() {
        job(3, simulator().timeout(Duration::from_secs(3600)), |rank| {
            let buffer = rank.world.alloc::<f32>(1000).unwrap();
            let part = |range: std::ops::Range<usize>| buffer.as_slice().slice(range).unwrap();
            let usual = AllReduce::in_place(part(0..500)).method(Method::TwoShot);
            let others = [
                AllReduce::in_place(part(0..498)).method(Method::TwoShot),
                AllReduce::in_place(part(4..504)).method(Method::TwoShot),
                AllReduce::in_place(part(0..250).cast::<bf16>().unwrap()).method(Method::TwoShot),
                usual.method(Method::OneShotLl).with_operands(part(0..500), part(500..1000)),
            ];
            rank.stream.upload(&buffer, &[1.0; 1000]).unwrap();
            rank.communicator
                .all_reduce(if rank.number == 0 { &others[at] } else { &usual }, &rank.stream)
                .unwrap();
            let verdict = rank.verdict();
            assert_eq!(
                (verdict.kind, &verdict.culprits[..]),
                (VerdictKind::ArgumentsDiffer, &[0][..])
            );
            assert_eq!(verdict.evidence.field.as_deref(), Some(field));
            assert_eq!(rank.stream.download(part(0..500)).unwrap(), [1.0; 500]);
        });
    }
}

#[test]
fn a_rank_that_is_busy_on_another_communicator_is_no_hang() {
    job(2, simulator().timeout(2 * SHORT_TIMEOUT), |rank| {
        let own = rank.world.split(rank.number as u64).unwrap().communicator().create().unwrap();
        let buffer = rank.runtime.alloc::<f32>(8).unwrap();
        let call = AllReduce::in_place(&buffer).method(Method::TwoShot);
        [&own, &rank.communicator]
            .iter()
            .for_each(|c| c.prepare(&[Method::TwoShot], &[Dtype::Fp32]).unwrap());
        // Longer than the timeout and the device's first deadline together.
        for _ in 0..if rank.number == 1 { 40 } else { 0 } {
            own.all_reduce(
                &call.delay(DelayPoint::Launch, Duration::from_millis(100)),
                &rank.stream,
            )
            .unwrap();
        }
        rank.communicator.all_reduce(&call, &rank.stream).unwrap();
        rank.communicator.synchronize(&rank.stream).unwrap();
    });
}

#[test]
fn the_flight_recorder_counts_inside_graph_replays() {
    job(2, simulator(), |rank| {
        let buffer = rank.runtime.alloc::<bf16>(9).unwrap();
        let call = AllReduce::in_place(&buffer).method(Method::OneShot);
        let graph = rank
            .stream
            .capture(|| rank.communicator.all_reduce(&call, &rank.stream).map(drop))
            .unwrap();
        let hold = rank.stream.hold(Duration::from_secs(60)).unwrap();
        (0..100).for_each(|_| rank.stream.replay(&graph).unwrap());
        let held = rank.communicator.dump_state();
        assert_eq!((held.enqueued, held.started), (Some(100), 0));
        drop(hold);
        rank.communicator.synchronize(&rank.stream).unwrap();
        let state = rank.communicator.dump_state();
        assert_eq!((state.started, state.finished, state.calls.len()), (100, Some(100), 64));
        let last = state.calls[63];
        assert_eq!(
            (last.number, last.method, last.dtype, last.count),
            (99, Some(Method::OneShot), Some(Dtype::Bf16), 9)
        );
    });
}

#[test]
fn abort_ends_a_wait_that_would_last_an_hour() {
    job(2, simulator().timeout(Duration::from_secs(3600)), |rank| {
        let buffer = rank.runtime.alloc::<f32>(8).unwrap();
        if rank.number == 0 {
            rank.communicator.all_reduce(&AllReduce::in_place(&buffer), &rank.stream).unwrap();
            rank.communicator.abort();
            assert_eq!(rank.communicator.synchronize(&rank.stream), Err(Error::Aborted));
        }
    });
}

#[test]
fn bad_buffers_get_typed_errors_and_leave_the_communicator_usable() {
    fn blamed<T>(result: symheap::Result<T>) -> String {
        match result.map(drop) {
            Err(Error::InvalidArgument { argument, .. }) => argument,
            other => panic!("{other:?}"),
        }
    }
    job(1, simulator(), |rank| {
        let buffer = rank.world.alloc::<f32>(16).unwrap();
        let part = |range: std::ops::Range<usize>| buffer.as_slice().slice(range).unwrap();
        let run = |call| rank.communicator.all_reduce(&call, &rank.stream);
        assert_eq!(blamed(run(AllReduce::new(part(0..8), part(8..15)))), "output");
        assert_eq!(blamed(run(AllReduce::new(part(0..8), part(4..12)))), "output");
        assert_eq!(
            blamed(run(AllReduce::new(part(0..8), part(8..12).cast::<bf16>().unwrap()))),
            "output"
        );
        assert_eq!(blamed(buffer.as_slice().slice(9..17)), "range");
        assert_eq!(blamed(part(0..8).as_bytes().slice(1..9).unwrap().typed(Dtype::Bf16)), "slice");
        // SAFETY: the view is never made.
        assert_eq!(blamed(unsafe { DeviceSlice::<f32>::from_raw(0, 4) }), "address");
        assert_eq!(blamed(rank.world.alloc::<f32>(usize::MAX)), "len");
        assert_eq!(blamed(rank.world.communicator().scratch_bytes(1).create()), "scratch_bytes");

        let other = simulator().init(symheap::ThreadBootstrap::alone()).unwrap();
        let foreign = other.alloc::<f32>(8).unwrap();
        assert_eq!(blamed(run(AllReduce::new(&foreign, part(0..8)))), "input");
        assert_eq!(rank.sum(Method::Auto, &[3.0], part(0..1), part(1..2)), [3.0]);
    });
}
