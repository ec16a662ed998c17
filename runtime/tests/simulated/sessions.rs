use symheap::{AllReduce, BarrierMode, CommunicatorBuilder, Error, Method, Result, SessionBuffer};

use crate::harness::{Rank, integers, job, job_with_options, simulator, sum_of_integers};

fn gathered(seed: usize, ranks: usize, count: usize) -> Vec<f32> {
    (0..ranks).flat_map(|rank| integers(seed, rank, count)).collect()
}

fn refusal<T>(outcome: Result<T>) -> String {
    match outcome {
        Err(Error::InvalidArgument { argument, reason }) => format!("{argument}: {reason}"),
        other => panic!("{:?}", other.err()),
    }
}

/// On both kinds of memory, in place and not, between all-reduces that use the same workspace.
fn check_plain_calls(rank: &Rank) {
    let (ranks, own) = (rank.world.size(), rank.number);
    let symmetric = rank.world.alloc::<f32>((ranks + 1) * 40_000 + 1).unwrap();
    let ordinary = rank.runtime.alloc::<f32>((ranks + 1) * 40_000 + 1).unwrap();
    let pools = [symmetric.as_slice(), ordinary.as_slice().slice(own % 2..).unwrap()];
    let cases =
        [0, 1, 1021, 1024, 40_000].into_iter().flat_map(|count| [(count, true), (count, false)]);
    for (seed, ((count, in_place), pool)) in
        cases.flat_map(|case| pools.map(|pool| (case, pool))).enumerate()
    {
        let all = pool.slice(..ranks * count).unwrap();
        let first = if in_place { own * count } else { ranks * count };
        let slice = pool.slice(first..first + count).unwrap();

        rank.stream.upload(slice, &integers(seed, own, count)).unwrap();
        rank.communicator.all_gather(slice, all, &rank.stream).unwrap();
        assert!(
            rank.stream.download(all).unwrap() == gathered(seed, ranks, count),
            "{count}, {in_place}"
        );

        rank.stream.upload(all, &integers(seed, own, ranks * count)).unwrap();
        rank.communicator.reduce_scatter(all, slice, &rank.stream).unwrap();
        let sums = sum_of_integers(seed, ranks, ranks * count);
        assert!(
            rank.stream.download(slice).unwrap() == sums[own * count..][..count],
            "{count}, {in_place}"
        );
        rank.communicator
            .all_reduce(&AllReduce::in_place(all).method(Method::TwoShot), &rank.stream)
            .unwrap();
    }
    rank.communicator.synchronize(&rank.stream).unwrap();
}

#[test]
fn plain_gathers_and_scatters_work_in_one_domain_and_across_several() {
    job(1, simulator(), check_plain_calls);
    job(3, simulator(), check_plain_calls);
    job(6, simulator().domain_size(2), check_plain_calls);
}

#[test]
fn a_whole_session_replays_in_a_graph_on_new_inputs() {
    for (builder, overlap_from) in
        [(simulator(), 0), (simulator(), 1 << 20), (simulator().domain_size(2), 0)]
    {
        job(4, builder, |rank| {
            let buffer = rank
                .communicator
                .session_buffer(SessionBuffer::bytes_for(4, [400, 400]), 2)
                .unwrap();
            buffer.set_overlap_from(overlap_from);
            let [input, all, sums] =
                [100, 400, 100].map(|len| rank.runtime.alloc::<f32>(len).unwrap());
            let graph = rank.stream.capture(|| {
                let session = buffer.open(&rank.stream)?;
                rank.stream.copy(all.as_slice(), session.all_gather(&input)?.wait()?.as_slice())?;
                rank.stream.copy(
                    sums.as_slice().as_bytes(),
                    session.reduce_scatter(&all)?.wait()?.as_bytes(),
                )?;
                session
                    .end()
                    .and_then(|()| rank.communicator.barrier(BarrierMode::Flat, &rank.stream))
            });
            for seed in 0..5 {
                let own = integers(seed, rank.number, 100);
                rank.stream.upload(&input, &own).unwrap();
                rank.stream.replay(graph.as_ref().unwrap()).unwrap();
                assert_eq!(rank.stream.download(&all).unwrap(), gathered(seed, 4, 100));
                assert_eq!(
                    rank.stream.download(&sums).unwrap(),
                    Vec::from_iter(own.iter().map(|x| 4.0 * x))
                );
            }
        });
    }
}

#[test]
fn misuse_is_refused_and_leaves_the_session_usable() {
    job(2, simulator(), |rank| {
        let buffer =
            rank.communicator.session_buffer(SessionBuffer::bytes_for(2, [400; 3]), 2).unwrap();
        let (large, odd) =
            (rank.runtime.alloc::<f32>(1000).unwrap(), rank.runtime.alloc::<f32>(3).unwrap());
        let session = buffer.open(&rank.stream).unwrap();
        assert!(refusal(buffer.open(&rank.stream)).contains("another one is open"));
        assert!(refusal(session.all_gather(&large)).contains("8192 more bytes"));
        assert!(refusal(session.reduce_scatter(&odd)).contains("not 2 slices"));
        let inputs = session.gather_inputs::<f32>(&[100, 100]).unwrap();
        assert!(refusal(session.all_gather(inputs[1])).contains("not next in order"));
        assert!(
            refusal(session.all_gather_batch(&[inputs[0], inputs[0]]))
                .contains("not next in order")
        );

        let gather = |seed: usize| {
            rank.stream.upload(inputs[seed], &integers(seed, rank.number, 100)).unwrap();
            session.all_gather(inputs[seed]).unwrap()
        };
        let handles = [gather(0), gather(1)];
        assert!(refusal(session.all_gather(&odd)).contains("has made its 2 calls"));
        for (seed, handle) in handles.into_iter().enumerate().rev() {
            assert_eq!(
                rank.stream.download(handle.wait().unwrap().as_slice()).unwrap(),
                gathered(seed, 2, 100)
            );
        }
        drop(session);
        buffer.open(&rank.stream).unwrap().end().unwrap();
        buffer.destroy().unwrap();
        assert!(
            refusal(rank.communicator.all_gather(&odd, &large, &rank.stream)).starts_with("output")
        );
    });
}

#[test]
fn a_communicator_tells_whether_a_gather_or_a_sum_has_used_multicast() {
    for (by_multicast, method, expected) in [
        (false, Method::TwoShot, [false, false, false]),
        (false, Method::TwoShotMultimem, [false, false, true]),
        (true, Method::TwoShot, [false, true, true]),
    ] {
        let options = |usual: CommunicatorBuilder| usual.multicast_slices(by_multicast);
        let seen = job_with_options(2, simulator(), options, |rank| {
            let Rank { communicator, stream, .. } = rank;
            let (own, all) = (rank.world.alloc::<f32>(8).unwrap(), rank.world.alloc(16).unwrap());
            let at_first = communicator.has_used_multicast();
            stream.upload(own.as_slice(), &[1.0; 8]).unwrap();
            communicator.all_gather(own.as_slice(), all.as_slice(), stream).unwrap();
            let after_gather = communicator.has_used_multicast();
            rank.sum(method, &[1.0; 8], own.as_slice(), own.as_slice());
            [at_first, after_gather, communicator.has_used_multicast()]
        });
        assert_eq!(seen, [expected; 2], "{by_multicast}, {method}");
    }
}
