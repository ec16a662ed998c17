use std::time::Duration;

use symheap::{AllReduce, DelayPoint, Error, Method};

use crate::harness::{integers, job, simulator, sum_of_integers};

const LATE: Duration = Duration::from_millis(2);

#[test]
fn graphs_give_fresh_sums_on_every_replay() {
    // The second count takes an odd number of chunks.
    const COUNTS: [usize; 3] = [100, 70_001, 0];
    job(3, simulator(), |rank| {
        let buffers = COUNTS.map(|count| rank.runtime.alloc::<f32>(count).unwrap());
        for (method, calls) in Method::all().flat_map(|method| [1, 2, 3].map(|n| (method, n))) {
            let queue = || {
                buffers[..calls].iter().try_for_each(|buffer| {
                    let call = AllReduce::in_place(buffer).method(method);
                    let call =
                        if rank.number == 1 { call.delay(DelayPoint::Middle, LATE) } else { call };
                    rank.communicator.all_reduce(&call, &rank.stream).map(drop)
                })
            };
            let graph = rank.stream.capture(queue).unwrap();
            for seed in 0..4 {
                for (buffer, count) in buffers.iter().zip(COUNTS) {
                    rank.stream.upload(buffer, &integers(seed, rank.number, count)).unwrap();
                }
                if seed == 2 { queue() } else { rank.stream.replay(&graph) }.unwrap();
                rank.communicator.synchronize(&rank.stream).unwrap();
                for (buffer, count) in buffers[..calls].iter().zip(COUNTS) {
                    let found = rank.stream.download(buffer).unwrap();
                    assert!(found == sum_of_integers(seed, 3, count), "{method}, replay {seed}");
                }
            }
        }
    });
}

#[test]
fn back_to_back_calls_of_any_size_and_method_cross_each_wrap() {
    job(3, simulator(), |rank| {
        for wrap in [1 << 16, 1 << 31, 1 << 32, 0u64] {
            let builder = rank.world.communicator().start_epoch(wrap.wrapping_sub(8));
            let communicator = builder.create().unwrap();
            let counts = [40_000, 1, 1, 40_000, 1, 2000, 3, 0].into_iter().cycle().take(24);
            let buffers: Vec<_> =
                counts.map(|count| rank.runtime.alloc::<f32>(count).unwrap()).collect();
            for (seed, buffer) in buffers.iter().enumerate() {
                rank.stream
                    .upload(buffer, &integers(seed, rank.number, buffer.as_slice().len()))
                    .unwrap();
            }
            let methods = Method::all().chain([Method::Auto]).cycle();
            for (at, (buffer, method)) in buffers.iter().zip(methods).enumerate() {
                let call = AllReduce::in_place(buffer).method(method);
                let point = [DelayPoint::Entry, DelayPoint::Middle][at % 2];
                let call = if at % 3 == rank.number { call.delay(point, LATE) } else { call };
                communicator.all_reduce(&call, &rank.stream).unwrap();
            }
            communicator.synchronize(&rank.stream).unwrap();
            for (seed, buffer) in buffers.iter().enumerate() {
                let found = rank.stream.download(buffer).unwrap();
                assert!(found == sum_of_integers(seed, 3, found.len()), "call {seed} near {wrap}");
            }
            communicator.destroy().unwrap();
        }
    });
}

/// Rank 0's first stream is late and rank 1's second, so unordered calls would pair up wrongly.
#[test]
fn calls_on_two_streams_keep_their_order_and_two_communicators_need_none() {
    job(2, simulator(), |rank| {
        let second = rank.world.communicator().create().unwrap();
        let streams = [rank.stream.clone(), rank.runtime.stream().unwrap()];
        let buffers = [0, 1].map(|_| rank.runtime.alloc::<f32>(500).unwrap());
        for communicators in [[&rank.communicator; 2], [&rank.communicator, &second]] {
            for at in 0..2 {
                streams[at].upload(&buffers[at], &integers(at, rank.number, 500)).unwrap();
            }
            let issue = |at: usize| {
                communicators[at].all_reduce(&AllReduce::in_place(&buffers[at]), &streams[at])
            };
            let graph = streams[1].capture(|| issue(1).map(drop)).unwrap();
            streams[rank.number].sleep(Duration::from_millis(50)).unwrap();
            issue(0).unwrap();
            streams[1].replay(&graph).unwrap();
            for at in 0..2 {
                communicators[at].synchronize(&streams[at]).unwrap();
                assert_eq!(
                    streams[at].download(&buffers[at]).unwrap(),
                    sum_of_integers(at, 2, 500)
                );
            }
        }
    });
}

#[test]
fn a_hold_keeps_work_waiting_until_it_is_dropped() {
    job(1, simulator(), |rank| {
        let (buffer, observer) =
            (rank.runtime.alloc::<u8>(1).unwrap(), rank.runtime.stream().unwrap());
        rank.stream.upload(&buffer, &[1]).unwrap();
        let hold = rank.stream.hold(Duration::from_secs(60)).unwrap();
        rank.stream.fill(&buffer, 2).unwrap();
        std::thread::sleep(Duration::from_millis(20));
        assert_eq!(observer.download(&buffer).unwrap(), [1]);
        drop(hold);
        assert_eq!(rank.stream.download(&buffer).unwrap(), [2]);
    });
}

#[test]
fn a_graph_keeps_its_dropped_buffers_and_set_up_is_refused_during_capture() {
    job(1, simulator(), |rank| {
        let (source, target) =
            (rank.runtime.alloc::<u8>(9).unwrap(), rank.runtime.alloc::<u8>(9).unwrap());
        rank.stream.fill(&source, 5).unwrap();
        let graph = rank.stream.capture(|| {
            assert!(matches!(rank.world.alloc::<u8>(1), Err(Error::InvalidArgument { .. })));
            assert!(matches!(rank.stream.synchronize(), Err(Error::InvalidArgument { .. })));
            rank.stream.copy(&target, &source)
        });
        drop(source);
        let _would_reuse_it = rank.runtime.alloc::<u8>(9).unwrap();
        rank.stream.replay(&graph.unwrap()).unwrap();
        assert_eq!(rank.stream.download(&target).unwrap(), [5; 9]);
    });
}

#[test]
fn with_brief_streams_a_call_follows_the_last_call_and_not_the_rest_of_its_stream() {
    job(2, simulator(), |rank| {
        let communicator = rank.world.communicator().brief_streams().create().unwrap();
        let (first, second) = (&rank.stream, &rank.runtime.stream().unwrap());
        let data = rank.runtime.alloc::<f32>(4).unwrap();
        first.upload(&data, &[1.0; 4]).unwrap();
        let call = AllReduce::in_place(&data);
        let late = call.delay(symheap::DelayPoint::Launch, Duration::from_millis(100));
        communicator.all_reduce(&late, first).unwrap();
        // Had the second stream waited for this, the last sum would be of zeros.
        let _hold = first.hold(Duration::from_secs(20)).unwrap();
        first.fill(&data, 0).unwrap();
        communicator.all_reduce(&call, second).unwrap();
        assert_eq!(second.download(&data).unwrap(), [4.0; 4]);
    });
}
