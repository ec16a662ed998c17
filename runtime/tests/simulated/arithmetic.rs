use symheap::{Element, Method, bf16, f16, testing::SimulatedDevice};

use crate::harness::{Rank, job, simulator};

#[test]
fn any_count_at_any_world_size() {
    for w in [1, 2, 3, 9] {
        job(w, simulator(), |rank| {
            rank.check_all_methods(&[0, 1, w - 1, w + 1, 8 * w - 1, 8 * w + 1, 1021]);
        });
    }
}

#[test]
fn messages_around_and_beyond_the_workspace() {
    let per_chunk = (128 << 10) / size_of::<f32>();
    job(3, simulator(), |rank| rank.check_all_methods(&[per_chunk - 1, per_chunk + 1, 100_003]));
}

#[test]
fn the_launch_shapes_of_a_gpu() {
    let device = SimulatedDevice { multiprocessors: 14, block_threads: 384, ..Default::default() };
    job(2, simulator().simulated_device(device), |rank| rank.check_all_methods(&[5, 100_003]));
}

#[test]
fn the_hardware_multicast_policy_through_a_simulated_switch() {
    let device = SimulatedDevice { switch: true, ..SimulatedDevice::default() };
    job(3, simulator().simulated_device(device), |rank| {
        assert_eq!(rank.world.multicast(), symheap::Multicast::Hardware);
        rank.check_all_methods(&[0, 7, 1021, 40_001]);
    });
}

/// Every 16-bit pattern meets every kind of partner, against the `half` crate's arithmetic.
fn all_patterns<T: Element>(rank: &Rank, widen: fn(T) -> f32, narrow: fn(f32) -> T) {
    let of_rank = |r: usize| -> Vec<T> {
        (0..=u16::MAX).map(|i| bytemuck::cast(i.wrapping_mul([1, 40_503, 257][r]))).collect()
    };
    let inputs: Vec<_> = (0..rank.world.size()).map(of_rank).collect();
    let expected: Vec<u16> = (0..1 << 16)
        .map(|i| inputs.iter().map(|input| widen(input[i])).reduce(|a, b| a + b).unwrap())
        .map(|sum| if sum.is_nan() { 0x7fff } else { bytemuck::cast(narrow(sum)) })
        .collect();
    let buffer = rank.world.alloc::<T>(1 << 16).unwrap();
    for method in Method::all().filter(|method| method.is_ordered()) {
        let found = rank.sum(method, &inputs[rank.number], buffer.as_slice(), buffer.as_slice());
        assert!(bytemuck::cast_slice::<T, u16>(&found) == expected, "{method} in {}", T::DTYPE);
    }
}

#[test]
fn ordered_methods_match_the_reference_on_every_bit_pattern() {
    for ranks in [1, 3] {
        job(ranks, simulator(), |rank| {
            all_patterns(rank, bf16::to_f32, bf16::from_f32);
            all_patterns(rank, f16::to_f32, f16::from_f32);
        });
    }
}

#[test]
fn f32_keeps_signed_zeros_and_subnormals_and_makes_nan_canonical() {
    let bits = [0x8000_0000, 0x8000_0001, 0xffff_ffff, 0x7f80_0001, 0xff80_0000, 0];
    for ranks in [1, 2] {
        let expected = [0x8000_0000, 0x8000_0000 + ranks, 0x7fff_ffff, 0x7fff_ffff, 0xff80_0000, 0];
        job(ranks as usize, simulator(), |rank| {
            let buffer = rank.world.alloc::<f32>(bits.len()).unwrap();
            for method in Method::all().filter(|method| method.is_ordered()) {
                let all = buffer.as_slice();
                let found = rank.sum(method, &bits.map(f32::from_bits), all, all);
                assert_eq!(bytemuck::cast_slice::<f32, u32>(&found), expected, "{method}");
            }
        });
    }
}
