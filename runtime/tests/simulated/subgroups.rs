//! Groups that only their members form.

use std::sync::Barrier;

use symheap::{AllReduce, Error, Group, Transfer, VerdictKind};

use crate::harness::{Rank, integers, job, on_threads, simulator};

const COUNT: usize = 40;

/// Runs each kind of protocol over `group`, whose members each pass their own numbers.
fn check_collectives(rank: &Rank, group: &Group) {
    let (stream, size) = (&rank.stream, group.size());
    let values = |member: usize| integers(size, member, size * COUNT);
    let terms: Vec<Vec<f32>> = group.members().iter().map(|&member| values(member)).collect();
    let sums: Vec<f32> =
        (0..size * COUNT).map(|at| terms.iter().map(|own| own[at]).sum()).collect();

    let communicator = group.communicator().create().unwrap();
    let [input, output] = [(); 2].map(|()| rank.runtime.alloc::<f32>(size * COUNT).unwrap());
    let [first, scattered] = [&input, &output].map(|all| all.as_slice().slice(..COUNT).unwrap());
    stream.upload(&input, &values(rank.number)).unwrap();

    communicator.all_reduce(&AllReduce::new(&input, &output), stream).unwrap();
    assert_eq!(stream.download(&output).unwrap(), sums);
    communicator.all_gather(first, &output, stream).unwrap();
    let firsts: Vec<f32> = terms.iter().flat_map(|own| &own[..COUNT]).copied().collect();
    assert_eq!(stream.download(&output).unwrap(), firsts);
    communicator.reduce_scatter(&input, scattered, stream).unwrap();
    assert_eq!(stream.download(scattered).unwrap(), sums[group.rank() * COUNT..][..COUNT]);

    let own_parts = terms.iter().flat_map(|own| &own[group.rank() * COUNT..][..COUNT]);
    communicator.all_to_all(&input, &output, stream).unwrap();
    assert_eq!(stream.download(&output).unwrap(), Vec::from_iter(own_parts.copied()));
    communicator.broadcast(&input, &output, size - 1, stream).unwrap();
    assert_eq!(stream.download(&output).unwrap(), terms[size - 1]);
    let [next, previous] = [1, size - 1].map(|step| (group.rank() + step) % size);
    let ring = [Transfer::send(&input, next), Transfer::recv(&output, previous)];
    communicator.transfer(&ring, stream).unwrap();
    assert_eq!(stream.download(&output).unwrap(), terms[previous]);
    communicator.destroy().unwrap();
}

#[test]
fn a_subgroup_works_while_the_other_ranks_do_nothing() {
    let finished = Barrier::new(3);
    job(3, simulator(), |rank| {
        if rank.number != 0 {
            check_collectives(rank, &rank.world.subgroup(&[1, 2]).unwrap());
        }
        finished.wait();
    });
}

#[test]
fn domains_that_hold_different_numbers_of_members_are_cut_to_equal_ones() {
    let cases: [(&[usize], _); 3] =
        [(&[0, 1, 4], (3, 1)), (&[0, 1, 2, 3, 5, 7], (3, 2)), (&[1, 2, 4, 7], (2, 2))];
    job(8, simulator().domain_size(4), |rank| {
        for (members, shape) in cases.iter().filter(|(own, _)| own.contains(&rank.number)) {
            let group = rank.world.subgroup(members).unwrap();
            assert_eq!(group.shape(), *shape);
            check_collectives(rank, &group);
        }
    });
}

#[test]
fn overlapping_subgroups_never_take_each_others_messages() {
    const RANKS: usize = 4;
    job(RANKS, simulator(), |rank| {
        let subsets =
            (1..1 << RANKS).chain([0b11, 0b1111]).filter(|set| set >> rank.number & 1 == 1);
        let form = |set: usize| {
            let members = Vec::from_iter((0..RANKS).filter(|member| set >> member & 1 == 1));
            (rank.world.subgroup(&members).unwrap(), members)
        };
        let groups: Vec<_> = subsets.map(form).collect();
        for (group, members) in groups.iter().rev() {
            assert_eq!(group.members(), members);
            assert_eq!(&group.host_all_gather(rank.number).unwrap(), members);
        }
    });
}

#[test]
fn members_are_numbered_in_the_group_that_they_come_from() {
    job(4, simulator(), |rank| {
        let rest = rank.world.split(u64::from(rank.number > 0)).unwrap();
        if rank.number % 2 == 1 {
            assert_eq!(rest.subgroup(&[0, 2]).unwrap().members(), [1, 3]);
        }
    });
}

#[test]
fn bad_members_are_refused_before_anyone_is_waited_for() {
    job(2, simulator(), |rank| {
        let cases: [(&[usize], &str); 5] = [
            (&[0, 1, 2], "2 is not below the group's size, 2"),
            (&[1, 0], "0 follows 1"),
            (&[0, 0, 1], "0 follows 0"),
            (&[], "is not among them"),
            (&[1 - rank.number], "is not among them"),
        ];
        for (members, words) in cases {
            let Err(Error::InvalidArgument { argument, reason }) = rank.world.subgroup(members)
            else {
                panic!("{members:?} was not refused");
            };
            assert!(argument == "members" && reason.contains(words), "{argument}: {reason}");
        }
    });
}

#[test]
fn only_the_member_that_never_comes_is_named() {
    on_threads(3, |rank, bootstrap| {
        let runtime = simulator().init(bootstrap).unwrap();
        let world = runtime.world();
        // These put rank 0 two meetings ahead of rank 1, which must not look late for that.
        for _ in 0..2 * usize::from(rank != 1) {
            world.subgroup(&[0, 2]).unwrap();
        }
        let outcome = match rank {
            2 => runtime.destroy(),
            _ => world.subgroup(&[0, 1, 2]).map(drop),
        };
        let Err(Error::Verdict(verdict)) = outcome else { panic!("rank {rank}: {outcome:?}") };
        assert_eq!((verdict.kind, &verdict.culprits[..]), (VerdictKind::NotIssued, &[2][..]));
        assert_eq!(verdict.evidence.phase.as_deref(), Some("form a subgroup"));
    });
}
