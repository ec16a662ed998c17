use symheap::{AllReduce, Error, MulticastMode, ThreadBootstrap};

use crate::harness::{SHORT_TIMEOUT, integers, job, on_threads, simulator, sum_of_integers};

#[test]
fn one_ranks_failure_reaches_all_ranks_as_the_same_error() {
    for victim in 0..3 {
        let errors = on_threads(3, |rank, bootstrap| {
            let builder =
                if rank == victim { simulator().cache_folder("/dev/null/x") } else { simulator() };
            builder.init(bootstrap).err().unwrap()
        });
        assert!(
            matches!(&errors[0], Error::Setup { rank, cause, .. } if *rank == victim && cause.contains("/dev/null/x"))
        );
        assert!(errors.iter().all(|error| *error == errors[0]));
    }
}

#[test]
fn a_rank_that_never_starts_is_named() {
    for absent in [0, 2] {
        on_threads(3, |rank, bootstrap| {
            if rank != absent {
                let error = simulator().setup_timeout(SHORT_TIMEOUT).init(bootstrap).err().unwrap();
                assert!(
                    matches!(&error, Error::RanksMissing { ranks, .. } if *ranks == [absent]),
                    "{error}"
                );
            }
        });
    }
}

#[test]
fn settings_that_differ_or_cannot_be_met_fail_everywhere() {
    on_threads(2, |rank, bootstrap| {
        let outcome = simulator().heap_bytes((1 + rank) << 20).init(bootstrap);
        assert!(matches!(outcome, Err(Error::Mismatch(_))));
    });
    on_threads(2, |_, bootstrap| {
        let outcome = simulator().multicast(MulticastMode::Hardware).init(bootstrap);
        assert!(matches!(outcome, Err(Error::Unsupported(_))));
    });
    job(2, simulator(), |rank| {
        assert!(matches!(rank.world.alloc::<u8>(1 + rank.number), Err(Error::Mismatch(_))));
        assert!(matches!(rank.world.alloc::<u8>(1 << 30), Err(Error::Setup { .. })));
        assert!(rank.world.alloc::<u8>(1).is_ok());
    });
}

#[test]
fn groups_allocate_different_sizes_and_reduce_apart() {
    job(5, simulator(), |rank| {
        let color = rank.number % 2;
        let group = rank.world.split(color as u64).unwrap();
        assert_eq!(group.members(), [&[0, 2, 4][..], &[1, 3]][color]);
        let count = [70_000, 300][color];
        let own = group.alloc::<f32>(count).unwrap();
        // Allocated after the groups' unequal buffers, and still at one place on all ranks.
        let common = rank.world.alloc::<f32>(64).unwrap();
        let communicator = group.communicator().create().unwrap();
        for (buffer, communicator) in
            [(&own, &communicator), (&common, &communicator), (&common, &rank.communicator)]
        {
            let (group, count) = (communicator.group(), buffer.as_slice().len());
            rank.stream.upload(buffer, &integers(7, group.rank(), count)).unwrap();
            let call = AllReduce::in_place(buffer).method(symheap::Method::TwoShot);
            assert!(!communicator.all_reduce(&call, &rank.stream).unwrap().is_staged());
            communicator.synchronize(&rank.stream).unwrap();
            assert!(
                rank.stream.download(buffer).unwrap() == sum_of_integers(7, group.size(), count)
            );
        }
    });
}

#[test]
fn freed_space_is_reused_whatever_it_held() {
    job(2, simulator().heap_bytes(4 << 20), |rank| {
        for cycle in 0..20 {
            let filler = rank.world.alloc::<u8>(3 << 20).unwrap();
            rank.stream.fill(&filler, [0x01, 0xff][cycle % 2]).unwrap();
            filler.free().unwrap();
            let communicator = rank.world.communicator().create().unwrap();
            let buffer = rank.runtime.alloc::<f32>(99).unwrap();
            rank.stream.upload(&buffer, &integers(cycle, rank.number, 99)).unwrap();
            communicator.all_reduce(&AllReduce::in_place(&buffer), &rank.stream).unwrap();
            communicator.destroy().unwrap();
            assert_eq!(rank.stream.download(&buffer).unwrap(), sum_of_integers(cycle, 2, 99));
        }
    });
}

#[test]
fn dropping_waits_for_nobody_and_handles_outlive_destruction() {
    on_threads(2, |rank, bootstrap| {
        let runtime = simulator().init(bootstrap).unwrap();
        let kept = (runtime.world().communicator().create().unwrap(), runtime);
        // Rank 1 never drops anything, so a collective destructor on rank 0 would hang.
        if rank == 1 {
            std::mem::forget(kept);
        }
    });
    let runtime = simulator().init(ThreadBootstrap::alone()).unwrap();
    let (stream, buffer) = (runtime.stream().unwrap(), runtime.world().alloc::<u8>(1).unwrap());
    runtime.destroy().unwrap();
    assert_eq!(stream.fill(&buffer, 0), Err(Error::Closed));
}

#[test]
fn ranks_with_different_tuning_tables_all_fail() {
    job(2, simulator(), |rank| {
        let mut rules = symheap::Rules::default();
        rules.ordinary.push(symheap::Rule::new(1000 + rank.number, symheap::Method::OneShot, None));
        let mut tuning = symheap::Tuning::default();
        tuning.insert(rank.communicator.machine().clone(), rules);
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, tuning.to_toml().unwrap()).unwrap();
        let outcome = rank.world.communicator().tuning_file(file.path()).create();
        assert!(matches!(outcome, Err(Error::Mismatch(why)) if why.contains("tuning tables")));
    });
}

#[test]
fn the_workspace_is_as_large_as_promised_and_grids_keep_to_the_cap() {
    let promised =
        job(1, simulator(), |rank| rank.world.communicator().workspace_bytes().unwrap())[0];
    let runtime = simulator().heap_bytes(promised).init(ThreadBootstrap::alone()).unwrap();
    let communicator = runtime.world().communicator().max_sms(2).create().unwrap();
    assert!(runtime.world().alloc::<u8>(1).is_err());
    let buffer = runtime.alloc::<f32>(100_000).unwrap();
    for method in symheap::Method::all() {
        let plan = communicator.supports(&AllReduce::in_place(&buffer).method(method)).unwrap();
        assert_eq!(plan.shape().blocks, 2, "{method}");
    }
}
