//! Faults that other collective libraries have shipped, where no other test covers their whole kind.

use std::time::Duration;

use symheap::{
    AllReduce, BarrierMode, DelayPoint, DeviceBuffer, Error, Method, bf16,
    testing::{SimulatedDevice, Tamper},
};

use crate::harness::{Rank, integers, job, on_threads, simulator, sum_of_integers};

#[test]
fn a_failure_of_any_set_up_step_on_any_rank_reaches_all_and_a_retry_works() {
    for victim in 0..3 {
        let fails_at = |step: usize| {
            let errors = on_threads(3, |rank, bootstrap| {
                let device = SimulatedDevice {
                    failing_step: (rank == victim).then_some(step),
                    ..Default::default()
                };
                let runtime = simulator().simulated_device(device).init(bootstrap)?;
                let first = runtime.world().communicator().create().map(drop);
                if first.is_err() {
                    runtime.world().communicator().create().unwrap().destroy().unwrap();
                    runtime.destroy().unwrap();
                }
                first
            });
            assert!(errors.iter().all(|own| *own == errors[0]), "step {step}: {errors:?}");
            assert!(
                matches!(&errors[0], Ok(()))
                    || matches!(&errors[0], Err(Error::Setup { rank, .. }) if *rank == victim),
                "{errors:?}"
            );
            errors[0].is_err()
        };
        let steps = (0..).take_while(|&step| fails_at(step)).count();
        assert!(steps >= 20, "only {steps} steps were tried");
    }
}

/// Queues calls of every kind without waiting, with a late rank, and checks them all afterwards.
fn burst(rank: &Rank, start_epoch: u64, counts: &[usize]) {
    let communicator = rank.world.communicator().start_epoch(start_epoch).create().unwrap();
    let (ranks, stream) = (rank.world.size(), &rank.stream);
    let prepare = |(seed, &count): (usize, &usize)| {
        let [input, output] = [0; 2].map(|_| rank.runtime.alloc::<f32>(ranks * count).unwrap());
        stream.upload(&input, &integers(seed, rank.number, ranks * count)).unwrap();
        [input, output]
    };
    let buffers: Vec<[DeviceBuffer<f32>; 2]> = counts.iter().enumerate().map(prepare).collect();
    let mut methods = Method::all().cycle();
    for (at, ([input, output], &count)) in buffers.iter().zip(counts).enumerate() {
        if count > 1 && at % ranks == rank.number {
            communicator
                .tamper_with_next_call(Tamper::Delay(DelayPoint::Middle, Duration::from_millis(2)));
        }
        if at % 3 == 0 {
            let own =
                output.as_slice().slice(rank.number * count..(rank.number + 1) * count).unwrap();
            communicator.reduce_scatter(input, own, stream).unwrap();
            communicator.all_gather(own, output.as_slice(), stream).unwrap();
            communicator.barrier(BarrierMode::Hybrid, stream).unwrap();
        } else {
            communicator
                .all_reduce(&AllReduce::new(input, output).method(methods.next().unwrap()), stream)
                .unwrap();
        }
    }
    communicator.synchronize(stream).unwrap();
    for (seed, ([_, output], &count)) in buffers.iter().zip(counts).enumerate() {
        assert!(
            stream.download(output).unwrap() == sum_of_integers(seed, ranks, ranks * count),
            "call {seed}"
        );
    }
    communicator.destroy().unwrap();
}

#[test]
fn all_collectives_interleave_at_changing_sizes_across_each_wrap() {
    for (ranks, domain_size) in [(3, 3), (4, 2)] {
        job(ranks, simulator().domain_size(domain_size), |rank| {
            for wrap in [1 << 16, (1 << 31) / 3, 1 << 31, (1 << 32) / 3, 1 << 32, 1 << 60, 0u64] {
                burst(rank, wrap.wrapping_sub(8), &[8000, 1, 1, 8000, 1, 4000, 3, 0].repeat(2));
            }
        });
    }
}

#[test]
fn flags_that_many_small_calls_left_untouched_do_not_become_valid_again() {
    job(3, simulator(), |rank| {
        for gap in [150, 151, 255, 256] {
            burst(rank, 0, &[vec![8000], vec![1; gap], vec![8000; 3]].concat());
        }
    });
}

#[test]
fn every_method_accumulates_in_f32_or_says_that_it_does_not_whatever_was_allocated_before() {
    job(5, simulator(), |rank| {
        let buffer = rank.world.alloc::<bf16>(8).unwrap();
        let own = [bf16::from_f32(if rank.number == 0 { 256.0 } else { 1.0 }); 8];
        for _ in 0..3 {
            let communicator = rank.world.communicator().create().unwrap();
            for method in Method::all() {
                rank.stream.upload(&buffer, &own).unwrap();
                let plan = communicator
                    .all_reduce(&AllReduce::in_place(&buffer).method(method), &rank.stream)
                    .unwrap();
                let sum = rank.stream.download(&buffer).unwrap()[0].to_f32();
                // Only the tree keeps partial sums in bf16. Each of its roundings can lose a 1.
                let roundings = if method == Method::DoubleTree { 2 } else { 0 };
                assert_eq!(plan.partial_roundings(), roundings, "{method}");
                assert!((sum - 260.0).abs() <= roundings as f32, "{method} gives {sum}");
            }
        }
    });
}

#[test]
fn a_rank_that_panics_with_a_session_open_waits_for_nobody() {
    on_threads(2, |rank, bootstrap| {
        let runtime = simulator().timeout(Duration::from_secs(3600)).init(bootstrap).unwrap();
        let (communicator, stream) =
            (runtime.world().communicator().create().unwrap(), runtime.stream().unwrap());
        let buffer = communicator.session_buffer(256, 1).unwrap();
        if rank == 0 {
            let unwinds = || {
                let _session = buffer.open(&stream).unwrap();
                std::panic::resume_unwind(Box::new(()));
            };
            assert!(std::panic::catch_unwind(std::panic::AssertUnwindSafe(unwinds)).is_err());
            assert_eq!(communicator.dump_state().enqueued, Some(1));
            communicator.abort();
        }
        runtime.destroy().unwrap();
    });
}
