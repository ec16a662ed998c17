//! Communicators that are cheap until they are used.

use symheap::{AllReduce, Communicator, CommunicatorBuilder, Error, Transfer};

use crate::harness::{Rank, integers, job, job_with_options, simulator, sum_of_integers};

const MIB: usize = 1 << 20;

fn growing(usual: CommunicatorBuilder) -> CommunicatorBuilder {
    usual.scratch_bytes(12 * MIB).growing()
}

fn heap_in_use(rank: &Rank) -> usize {
    rank.runtime.memory_in_use().unwrap().1
}

/// Checks a sum of ordinary memory, and gives the chunks that it took.
fn sum(rank: &Rank, communicator: &Communicator, count: usize) -> u32 {
    let data = rank.runtime.alloc::<f32>(count).unwrap();
    rank.stream.upload(&data, &integers(count, rank.number, count)).unwrap();
    let plan = communicator.all_reduce(&AllReduce::in_place(&data), &rank.stream).unwrap();
    assert!(
        rank.stream.download(&data).unwrap() == sum_of_integers(count, rank.world.size(), count)
    );
    plan.chunks()
}

#[test]
fn a_workspace_grows_only_for_eager_calls_that_need_it_and_older_graphs_go_on() {
    for size in [4, 2] {
        job_with_options(
            4,
            simulator().domain_size(size),
            growing,
            |rank @ Rank { communicator, stream, .. }| {
                let at_first = heap_in_use(rank);
                assert_eq!(at_first, growing(rank.world.communicator()).workspace_bytes().unwrap());
                assert!(at_first < MIB);
                let data = rank.runtime.alloc::<f32>(100_000).unwrap();
                let call = AllReduce::in_place(&data);
                let graph =
                    stream.capture(|| communicator.all_reduce(&call, stream).map(drop)).unwrap();
                assert_eq!((sum(rank, communicator, 500), heap_in_use(rank)), (1, at_first));

                assert_eq!(sum(rank, communicator, 12_000), 1);
                assert!((MIB..3 * MIB).contains(&(heap_in_use(rank) - at_first)));
                assert_eq!(sum(rank, communicator, 300_000), 1);
                assert!(heap_in_use(rank) > 14 * MIB);

                stream.upload(&data, &integers(1, rank.number, 100_000)).unwrap();
                stream.replay(&graph).unwrap();
                assert!(stream.download(&data).unwrap() == sum_of_integers(1, 4, 100_000));
            },
        );
    }
}

#[test]
fn a_full_heap_only_makes_calls_take_more_chunks() {
    job_with_options(2, simulator().heap_bytes(4 * MIB), growing, |rank| {
        let in_the_middle_size = (500_000 * size_of::<f32>()).div_ceil(MIB / 4) as u32;
        assert_eq!(sum(rank, &rank.communicator, 500_000), in_the_middle_size);
    });
}

#[test]
fn large_messages_get_more_room_without_the_other_ranks_and_destroy_gives_all_back() {
    job(3, simulator().domain_size(1), |rank @ Rank { number, stream, .. }| {
        let before = heap_in_use(rank);
        let communicator = growing(rank.world.communicator()).create().unwrap();
        let at_first = heap_in_use(rank);
        let [own, theirs] = [0; 2].map(|_| rank.runtime.alloc::<f32>(200_000).unwrap());
        if let Some(peer) = 1usize.checked_sub(*number) {
            stream.upload(&own, &integers(0, *number, 200_000)).unwrap();
            let swap = [Transfer::send(&own, peer), Transfer::recv(&theirs, peer)];
            communicator.transfer(&swap, stream).unwrap();
            assert!(stream.download(&theirs).unwrap() == integers(0, peer, 200_000));
        }
        assert_eq!(heap_in_use(rank) > at_first + MIB / 2, *number < 2);
        sum(rank, &communicator, 300_000);
        communicator.destroy().unwrap();
        assert_eq!(heap_in_use(rank), before);
    });
}

#[test]
fn sixty_four_communicators_of_a_gpus_sizes_fit_in_the_default_heap() {
    let like_a_gpus = |usual: CommunicatorBuilder| usual.scratch_bytes(96 * MIB);
    let size = |rank: &Rank| like_a_gpus(rank.world.communicator()).workspace_bytes().unwrap();
    // By default the first two have their full size. The others start small, in what those leave.
    let (full, small) = (job(8, simulator(), size)[0], |usual| like_a_gpus(usual).growing());
    assert!(3 * full > 256 * MIB);
    job_with_options(8, simulator().heap_bytes(256 * MIB - 2 * full), small, |rank| {
        let others =
            Vec::from_iter((3..64).map(|_| small(rank.world.communicator()).create().unwrap()));
        others.into_iter().for_each(|own| own.destroy().unwrap());
    });
}

#[test]
fn a_default_communicator_that_has_no_room_starts_small_but_a_sized_one_is_refused() {
    job(2, simulator().heap_bytes(3 * MIB / 2), |rank| {
        let sized = rank.world.communicator().scratch_bytes(MIB / 2).create();
        assert!(
            matches!(sized, Err(Error::Setup { cause, .. }) if cause.contains("raise heap_bytes"))
        );
        assert!(sum(rank, &rank.world.communicator().create().unwrap(), 100_000) > 1);
    });
}
