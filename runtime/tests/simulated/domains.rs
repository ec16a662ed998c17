use std::thread;

use symheap::{
    AllReduce, BarrierMode, CommunicatorBuilder, Error, Method, Verdict, VerdictKind, bf16,
    testing::{SimulatedDevice, Tamper, Traffic},
};

use crate::harness::{
    Rank, SHORT_TIMEOUT, integers, job, job_with_options, on_threads, simulator, sum_of_integers,
};

#[test]
fn every_method_sums_across_domains_of_any_size_and_number() {
    for (ranks, size) in [(4, 2), (3, 1), (6, 2)] {
        job(ranks, simulator().domain_size(size), |rank| {
            assert_eq!(rank.runtime.topology().domains(), ranks / size);
            rank.check_all_methods(&[0, 1, 1021, 40_000]);
        });
    }
}

#[test]
fn each_domain_has_its_own_multicast_and_no_pointer_to_outsiders() {
    let device = SimulatedDevice { switch: true, ..SimulatedDevice::default() };
    job(4, simulator().domain_size(2).simulated_device(device), |rank| {
        let buffer = rank.world.alloc::<u8>(1).unwrap();
        assert!(
            (0..4).all(|peer| buffer.peer_address(peer).is_some() == (peer / 2 == rank.number / 2))
        );
        rank.check_all_methods(&[1000]);
    });
}

fn traffic(rank: &Rank, method: Method, bytes: usize) -> Traffic {
    let buffer = rank.world.alloc::<f32>(bytes / 4).unwrap();
    let call = || {
        rank.communicator
            .all_reduce(&AllReduce::in_place(&buffer).method(method), &rank.stream)
            .map(drop)
    };
    rank.runtime.count_traffic(call).unwrap().unwrap()
}

#[test]
fn large_messages_send_the_minimum_and_small_ones_take_few_steps() {
    const LARGE: usize = 1 << 20;
    for domains in [2usize, 3, 4, 5, 7] {
        job(2 * domains, simulator().domain_size(2), |rank| {
            for method in [Method::TwoShot, Method::TwoShotMultimem] {
                let least = 2.0 * (LARGE / 2 * (domains - 1)) as f64 / domains as f64;
                let large = traffic(rank, method, LARGE);
                assert!(
                    (large.network.bytes as f64 / least - 1.0).abs() <= 0.05,
                    "{domains}: {large:?}"
                );
                // The rank loads its half from its one neighbour, and stores it there.
                assert!(
                    (large.domain.bytes as f64 / LARGE as f64 - 1.0).abs() <= 0.05,
                    "{large:?}"
                );

                let small = traffic(rank, method, 4096);
                assert_eq!(small.network.serial_steps, 1, "{domains}: {small:?}");
                assert_eq!(small.domain.messages, 2, "one barrier before, and one after");
                let steps = if domains == 2 { 2..=2 } else { 3..=4 };
                assert!(steps.contains(&small.domain.serial_steps), "{domains}: {small:?}");
            }
        });
    }
}

#[test]
fn every_schedule_sums_gathers_and_scatters() {
    let forms =
        ["exchange,radix=2", "circulant,chunks=12", "circulant,radix=2,chunks=1", "doubling"];
    for (form, arrival) in forms.into_iter().flat_map(|own| [(own, "packets"), (own, "signals")]) {
        let preference = format!("{form},{arrival}").parse().unwrap();
        let options = |usual: CommunicatorBuilder| usual.rail_preference(preference);
        job_with_options(6, simulator().domain_size(2), options, |rank| {
            let Rank { communicator, stream, .. } = rank;
            let (all, own) = (rank.runtime.alloc::<f32>(6 * 20_001), rank.runtime.alloc(20_001));
            let (all, own) = (all.unwrap(), own.unwrap());
            for count in [20_001, 0, 5] {
                let [all, own] = [(&all, 6 * count), (&own, count)]
                    .map(|(buffer, length)| buffer.as_slice().slice(..length).unwrap());
                let (terms, sums) =
                    (integers(1, rank.number, 6 * count), sum_of_integers(1, 6, 6 * count));
                assert!(rank.sum(Method::TwoShot, &terms, all, all) == sums, "{form}, {arrival}");
                stream.upload(all, &terms).unwrap();
                communicator.reduce_scatter(all, own, stream).unwrap();
                communicator.all_gather(own, all, stream).unwrap();
                assert!(stream.download(all).unwrap() == sums, "{form}, {arrival}");
            }
        });
    }
}

#[test]
fn packets_carry_the_bits_that_an_empty_inbox_has() {
    let options = |usual: CommunicatorBuilder| usual.rail_preference("packets".parse().unwrap());
    job_with_options(3, simulator().domain_size(1), options, |rank| {
        let (own, all) = (rank.runtime.alloc::<u32>(9).unwrap(), rank.runtime.alloc(27).unwrap());
        rank.stream.upload(&own, &[u32::MAX; 9]).unwrap();
        rank.communicator.all_gather(&own, &all, &rank.stream).unwrap();
        assert_eq!(rank.stream.download(&all).unwrap(), [u32::MAX; 27]);

        let floats = own.as_slice().cast::<f32>().unwrap();
        let sums = rank.sum(Method::Auto, &[f32::from_bits(u32::MAX); 9], floats, floats);
        assert!(sums.iter().all(|sum| sum.to_bits() == 0x7fff_ffff));
    });
}

#[test]
fn a_small_call_takes_one_step_up_to_eight_domains_and_two_beyond_and_sends_no_signal() {
    for (domains, size, steps) in [(2, 4, 1), (4, 2, 1), (8, 1, 1), (9, 1, 2)] {
        // The simulator's usual inbox is too small for seven such messages.
        let options = |usual: CommunicatorBuilder| usual.scratch_bytes(1 << 20);
        job_with_options(domains * size, simulator().domain_size(size), options, |rank| {
            let Rank { communicator, stream, .. } = rank;
            let (all, own) = (rank.runtime.alloc::<f32>(2304), rank.runtime.alloc::<f32>(256));
            let (all, own) = (all.unwrap(), own.unwrap());
            let all = all.as_slice().slice(..256 * domains * size).unwrap();
            let count = |call: &dyn Fn() -> _| rank.runtime.count_traffic(call).unwrap().unwrap();
            for Traffic { network, .. } in [
                traffic(rank, Method::Auto, 8 << 10),
                count(&|| communicator.all_gather(&own, all, stream)),
                count(&|| communicator.reduce_scatter(all, &own, stream)),
            ] {
                assert!((1..=steps).contains(&network.serial_steps), "{domains}: {network:?}");
                assert_eq!(network.signals, 0, "{domains}: {network:?}");
            }
        });
    }
}

#[test]
fn deterministic_sums_do_not_depend_on_the_size_of_the_message() {
    job(6, simulator().domain_size(2), |rank| {
        let communicator = rank.world.communicator().deterministic(true).create().unwrap();
        let values: Vec<bf16> =
            integers(1, rank.number, 300_000).into_iter().map(bf16::from_f32).collect();
        let buffer = rank.world.alloc::<bf16>(values.len()).unwrap();
        let sums = [values.len(), 9001, 100].map(|count| {
            let part = buffer.as_slice().slice(..count).unwrap();
            rank.stream.upload(part, &values[..count]).unwrap();
            communicator.all_reduce(&AllReduce::in_place(part), &rank.stream).unwrap();
            rank.stream.download(part).unwrap()
        });
        assert!(sums[0].starts_with(&sums[1]) && sums[0].starts_with(&sums[2]));

        // The order is the first release's: the third domain joins the first, and then the second.
        let terms = Vec::from_iter((0..6).map(|rank| integers(1, rank, 100)));
        let of_domain = |domain: usize, at: usize| {
            bf16::from_f32(terms[2 * domain][at]) + bf16::from_f32(terms[2 * domain + 1][at])
        };
        let expected = (0..100).map(|at| of_domain(0, at) + of_domain(2, at) + of_domain(1, at));
        assert_eq!(sums[2], Vec::from_iter(expected));
    });
}

#[test]
fn a_mismatch_in_one_domain_lets_no_rank_of_another_succeed() {
    for method in [Method::OneShotLl, Method::TwoShotLl, Method::OneShot] {
        job(4, simulator().domain_size(2), |rank| {
            let buffer = rank.runtime.alloc::<f32>(64).unwrap();
            let call = match rank.number {
                3 => AllReduce::in_place(buffer.as_slice().cast::<bf16>().unwrap()),
                _ => AllReduce::in_place(&buffer),
            };
            rank.communicator.all_reduce(&call.method(method), &rank.stream).unwrap();
            assert!(rank.communicator.synchronize(&rank.stream).is_err(), "{method}");
            assert_eq!(rank.verdict().culprits, [3], "{method}");
        });
    }
}

#[test]
fn a_group_with_uneven_domains_gets_no_communicator() {
    job(4, simulator().domain_size(2), |rank| {
        let group = rank.world.split(u64::from(rank.number == 3)).unwrap();
        let refused = matches!(group.communicator().create(), Err(Error::InvalidArgument { .. }));
        assert_eq!(refused, rank.number != 3);
    });
}

#[test]
fn a_lost_signal_or_packet_gets_its_sender_blamed_in_every_schedule() {
    let forms = ["packets,exchange", "signals,radix=2", "packets,chunks=9", "signals,chunks=9"];
    let lose = |form: &str, (ranks, size), collective: usize| {
        let (preference, culprit) = (form.parse().unwrap(), collective % ranks);
        let options = |usual: CommunicatorBuilder| usual.rail_preference(preference);
        let builder = simulator().domain_size(size).timeout(2 * SHORT_TIMEOUT);
        job_with_options(ranks, builder, options, |rank| {
            let Rank { communicator, stream, .. } = rank;
            let (all, own) = (rank.runtime.alloc::<f32>(4096 * ranks), rank.runtime.alloc(4096));
            let (all, own) = (all.unwrap(), own.unwrap());
            let call = || match collective {
                0 => communicator.all_gather(&own, &all, stream),
                1 => communicator.reduce_scatter(&all, &own, stream),
                _ => {
                    let sum = AllReduce::in_place(&all).method(Method::TwoShot);
                    communicator.all_reduce(&sum, stream).map(drop)
                }
            };
            call().and_then(|()| communicator.synchronize(stream)).unwrap();
            if rank.number == culprit {
                communicator.tamper_with_next_call(Tamper::DropSignal);
            }
            call().unwrap();
            let verdict = rank.verdict();
            let found = (verdict.kind, &verdict.culprits[..]);
            assert_eq!(found, (VerdictKind::SignalLost, &[culprit][..]), "{form}: {verdict}");
        });
    };
    for (collective, shape) in (0..3).flat_map(|own| [(own, (3, 1)), (own, (4, 2))]) {
        thread::scope(|scope| {
            for form in forms {
                scope.spawn(move || lose(form, shape, collective));
            }
        });
    }
}

#[test]
fn a_transport_that_never_answers_gets_its_own_rank_blamed_and_ends_the_kernel() {
    let edit = Some(["prims/transport.cuh", "return is_done(errand, ticket);", "return false;"]);
    for is_barrier in [false, true] {
        on_threads(4, |number, bootstrap| {
            let device =
                SimulatedDevice { edit: edit.filter(|_| number == 2), ..Default::default() };
            let builder =
                simulator().domain_size(2).timeout(SHORT_TIMEOUT).simulated_device(device);
            let runtime = builder.init(bootstrap).unwrap();
            let (world, stream) = (runtime.world(), runtime.stream().unwrap());
            // A packet's receiver asks nothing of its transport.
            let signals = "signals".parse().unwrap();
            let communicator = world.communicator().rail_preference(signals).create().unwrap();
            let rank = Rank { number, runtime, world, communicator, stream };
            let buffer = rank.world.alloc::<f32>(64).unwrap();
            let sum = AllReduce::in_place(&buffer).method(Method::TwoShot);
            match is_barrier {
                true => rank.communicator.barrier(BarrierMode::Hybrid, &rank.stream).unwrap(),
                false => drop(rank.communicator.all_reduce(&sum, &rank.stream).unwrap()),
            }
            let Verdict { kind, culprits, evidence, .. } = rank.verdict();
            assert_eq!((kind, culprits), (VerdictKind::StuckInKernel, vec![2]));
            assert_eq!(evidence.phase.unwrap(), "transport");
        });
    }
}

#[test]
fn a_flat_barriers_signals_inside_a_domain_are_no_network_traffic() {
    let messages = job(8, simulator().domain_size(2), |rank| {
        let barrier = || rank.communicator.barrier(BarrierMode::Flat, &rank.stream);
        let Traffic { domain, network } = rank.runtime.count_traffic(barrier).unwrap().unwrap();
        [domain.messages, network.messages]
    });
    assert_eq!(messages, [[1, 6]; 8]);
}
