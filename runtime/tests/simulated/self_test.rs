use symheap::{AllReduce, Error, Method, testing::SimulatedDevice};

use crate::harness::{SHORT_TIMEOUT, integers, job, on_threads, simulator, sum_of_integers};

fn broken(from: &'static str, to: &'static str) -> SimulatedDevice {
    SimulatedDevice { switch: true, edit: Some(["arch/sim.cuh", from, to]), ..Default::default() }
}

#[test]
fn a_switch_that_gives_wrong_answers_is_avoided_by_auto_and_refused_by_name() {
    for (from, to, part) in [
        (
            "{ sum.add(load_as<Vec>(member, how)); }",
            "{ sum = Sum<T>::of(load_vec(member)); }",
            "load-reduce",
        ),
        (
            "store_vec_relaxed(member, v,",
            "store_vec_relaxed(member, Vec{v.word[0] | 1, v.word[1], v.word[2], v.word[3]},",
            "store",
        ),
        ("(member), value,", "(member), u32(value),", "flag"),
    ] {
        job(5, simulator().simulated_device(broken(from, to)), |rank| {
            let why = rank.communicator.multicast_failure().unwrap();
            assert_eq!(why, format!("on rank 0, a multicast {part} gave a wrong answer"));
            let second = rank.world.communicator().create().unwrap();
            assert_eq!(second.multicast_failure(), Some(why));
            let buffer = rank.world.alloc::<f32>(100).unwrap();
            let call = AllReduce::in_place(&buffer);
            let named = rank.communicator.supports(&call.method(Method::TwoShotMultimem));
            assert!(matches!(named, Err(Error::Unsupported(reason)) if reason.ends_with(why)));
            let found = rank.sum(
                Method::Auto,
                &integers(0, rank.number, 100),
                buffer.as_slice(),
                buffer.as_slice(),
            );
            assert_eq!(found, sum_of_integers(0, 5, 100));
        });
    }
}

#[test]
fn a_sound_switch_passes_at_any_size() {
    for ranks in [2, 3] {
        let device = SimulatedDevice { switch: true, ..Default::default() };
        job(ranks, simulator().simulated_device(device), |rank| {
            assert_eq!(rank.communicator.multicast_failure(), None)
        });
    }
}

#[test]
fn a_network_that_loses_or_shortens_puts_gives_no_communicator() {
    for (from, to, deed) in [
        ("if (!own.is_sent)", "if (own.pe == 1)", "never arrived"),
        (
            "own.vectors * sizeof(Vec),",
            "(own.vectors - own.pe) * sizeof(Vec),",
            "arrived with wrong data",
        ),
    ] {
        on_threads(2, |_, bootstrap| {
            let builder = simulator()
                .domain_size(1)
                .timeout(SHORT_TIMEOUT)
                .simulated_device(broken(from, to));
            let runtime = builder.init(bootstrap).unwrap();
            let refusal = runtime.world().communicator().create().err().unwrap().to_string();
            assert_eq!(
                refusal,
                format!("the network failed its self-test: on rank 1, a put from rank 0 {deed}")
            );
            runtime.destroy().unwrap();
        });
    }
}

#[test]
fn a_suspension_does_not_fail_the_networks_self_test() {
    // As a kernel sees one: an hour passes between its first two looks at the clock.
    let leap = "static thread_local u64 looks;
        return sim::lane->host->now_ns() + (looks++ == 0 ? 0 : 3'600'000'000'000);";
    let device = broken("return sim::lane->host->now_ns();", leap);
    on_threads(3, |_, bootstrap| {
        let runtime = simulator().domain_size(1).simulated_device(device).init(bootstrap).unwrap();
        let create = || runtime.world().communicator().create().map(drop);
        let traffic = runtime.count_traffic(create).unwrap().unwrap();
        // A second put could land after the test, in a workspace that is in use by then.
        assert_eq!(traffic.network.messages, 1);
        runtime.destroy().unwrap();
    });
}

#[test]
fn the_network_is_tried_once_in_a_job() {
    job(2, simulator().domain_size(1), |rank| {
        let create = || rank.world.communicator().create().map(drop);
        let traffic = rank.runtime.count_traffic(create).unwrap().unwrap();
        assert_eq!(traffic.network.messages, 0);
    });
}
