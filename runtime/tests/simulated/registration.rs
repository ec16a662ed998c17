use symheap::{AllReduce, DeviceSlice, Error, Method};

use crate::harness::{integers, job, simulator, sum_of_integers};

const COUNT: usize = 1001;

#[test]
fn registered_memory_is_not_copied_wherever_it_lies_in_its_allocation() {
    job(3, simulator(), |rank| {
        let buffer = rank.runtime.alloc::<f32>(3000).unwrap();
        let registration = rank
            .world
            .register(buffer.as_slice().slice(4 * rank.number..).unwrap().slice(..2100).unwrap())
            .unwrap();
        let part = |start| registration.as_slice().slice(start..start + COUNT).unwrap();
        for (seed, method) in Method::all().enumerate() {
            let plan =
                rank.communicator.supports(&AllReduce::new(part(0), part(1024)).method(method));
            let is_direct =
                matches!(method, Method::OneShot | Method::OneShotTma | Method::TwoShot);
            assert_eq!(plan.unwrap().is_staged(), !is_direct, "{method}");
            let found = rank.sum(method, &integers(seed, rank.number, COUNT), part(0), part(1024));
            assert_eq!(found, sum_of_integers(seed, 3, COUNT), "{method}");
        }
        // SAFETY: no graph uses it.
        unsafe { registration.unregister() }.unwrap();
    });
}

#[test]
fn a_two_shot_finds_pooled_operands_wherever_each_rank_has_them() {
    for domain_size in [4, 2] {
        job(4, simulator().domain_size(domain_size), |rank| {
            let buffer = rank.world.alloc::<f32>(6000).unwrap();
            let part = |start: usize| buffer.as_slice().slice(start..start + 1000).unwrap();
            let input = part(4 * rank.number).as_pooled();
            let outputs = [input, part(3000 - 400 * rank.number).as_pooled(), part(5000)];
            for (seed, output) in outputs.into_iter().enumerate() {
                for method in [Method::TwoShot, Method::OneShot, Method::TwoShotMultimem] {
                    let plan =
                        rank.communicator.supports(&AllReduce::new(input, output).method(method));
                    assert_eq!(plan.unwrap().is_staged(), method != Method::TwoShot, "{method}");
                    let found = rank.sum(method, &integers(seed, rank.number, 1000), input, output);
                    assert_eq!(found, sum_of_integers(seed, 4, 1000), "{method}");
                }
            }
        });
    }
}

#[test]
fn a_capture_registers_what_all_ranks_can_share_and_stages_the_rest() {
    job(2, simulator(), |rank| {
        let (shareable, other) =
            (rank.runtime.alloc::<f32>(COUNT).unwrap(), rank.runtime.alloc::<f32>(COUNT).unwrap());
        let mut private = vec![0u128; COUNT];
        // SAFETY: the vector outlives the stream's work, and the simulator takes host memory.
        let private =
            unsafe { DeviceSlice::<f32>::from_raw(private.as_mut_ptr() as u64, COUNT) }.unwrap();
        let operands =
            [shareable.as_slice(), if rank.number == 1 { private } else { other.as_slice() }];

        let mut staged = Vec::new();
        let queue = || {
            operands.iter().try_for_each(|&operand| {
                let call = AllReduce::in_place(operand).method(Method::TwoShot);
                staged.push(rank.communicator.all_reduce(&call, &rank.stream)?.is_staged());
                Ok::<_, Error>(())
            })
        };
        let graph = rank.communicator.registering(|| rank.stream.capture(queue)).unwrap();
        assert_eq!(staged, [false, true]);
        for seed in 0..3 {
            for operand in operands {
                rank.stream.upload(operand, &integers(seed, rank.number, COUNT)).unwrap();
            }
            rank.stream.replay(&graph).unwrap();
            for operand in operands {
                assert_eq!(rank.stream.download(operand).unwrap(), sum_of_integers(seed, 2, COUNT));
            }
        }
    });
}
