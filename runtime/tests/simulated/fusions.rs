//! The epilogues that differ in what they read: no residual, a sharded one, and a MoE finalize.

use symheap::{
    AllReduce, DeviceBuffer, DeviceSlice, Epilogue, Error, Experts, Format, Method, Plan,
    ScaleLayout, bf16,
};

use crate::harness::{Rank, integers, job, simulator};

const HIDDEN: usize = 2880;

fn values(seed: usize, rank: usize, count: usize) -> Vec<bf16> {
    integers(seed, rank, count).into_iter().map(|n| bf16::from_f32(n / 64.0)).collect()
}

fn buffer<T: bytemuck::Pod>(rank: &Rank, values: &[T]) -> DeviceBuffer<T> {
    let buffer = rank.runtime.alloc(values.len()).unwrap();
    rank.stream.upload(&buffer, values).unwrap();
    buffer
}

/// The input, the residual and gamma.
fn operands(rank: &Rank, tokens: usize) -> [DeviceBuffer<bf16>; 3] {
    [(1, rank.number, tokens), (2, 0, tokens), (3, 0, 1)]
        .map(|(seed, owner, rows)| buffer(rank, &values(seed, owner, rows * HIDDEN)))
}

fn run(rank: &Rank, call: &AllReduce) -> Plan {
    let plan = rank.communicator.all_reduce(call, &rank.stream).unwrap();
    rank.communicator.synchronize(&rank.stream).unwrap();
    plan
}

#[test]
fn a_norm_without_a_residual_works_in_place_in_every_form() {
    job(3, simulator(), |rank| {
        let [data, _, gamma] = operands(rank, 5);
        let zeros = buffer(rank, &vec![bf16::NEG_ZERO; data.as_slice().len()]);
        let with_zeros = Epilogue::new(&zeros, &gamma).norm_out(&data);
        run(rank, &AllReduce::new(&data, &zeros).epilogue(with_zeros).method(Method::TwoShot));
        let expected = rank.stream.download(&data).unwrap();
        for (method, blocks) in
            [(Method::TwoShot, 1), (Method::TwoShotLl, 3), (Method::OneShotTma, 3)]
        {
            let [data, ..] = operands(rank, 5);
            let epilogue = Epilogue::without_residual(&gamma).norm_out(&data);
            let call = AllReduce::in_place(&data).epilogue(epilogue).method(method).blocks(blocks);
            assert_eq!(run(rank, &call).pattern().name(), "kARRMSNorm");
            assert!(rank.stream.download(&data).unwrap() == expected, "{method}");
        }
    });
}

#[test]
fn a_sharded_residual_gives_the_same_bits_and_leaves_other_ranks_rows_alone() {
    let format = Format::Mxfp8(ScaleLayout::Swizzled8x4);
    job(3, simulator(), |rank| {
        let outputs = |tokens: usize, method, is_sharded| {
            let [data, residual, gamma] = operands(rank, tokens);
            let [quant, scales] =
                [format.quant_bytes(tokens, HIDDEN), format.scale_bytes(tokens, HIDDEN)]
                    .map(|bytes| buffer(rank, &vec![0x7b_u8; bytes]));
            let epilogue = (Epilogue::new(&residual, &gamma).sharded_residual(is_sharded))
                .norm_out(&data)
                .quant_out(format, &quant)
                .scale_out(&scales);
            let plan =
                run(rank, &AllReduce::new(&data, &residual).epilogue(epilogue).method(method));
            let finished = [data.as_slice().as_bytes(), quant.as_slice(), scales.as_slice()]
                .map(|own| rank.stream.download(own).unwrap());
            (plan, finished, rank.stream.download(&residual).unwrap())
        };
        // The last rank has no row, and then fewer than the others. The longest takes several rounds.
        for (tokens, own) in [(2, [0..1, 1..2, 2..2]), (50, [0..17, 17..34, 34..50])] {
            let own = own[rank.number].clone();
            assert_eq!(rank.communicator.own_tokens(tokens), own);
            let (_, expected, sums) = outputs(tokens, Method::TwoShot, false);
            let (mut kept, own) =
                (values(2, 0, tokens * HIDDEN), own.start * HIDDEN..own.end * HIDDEN);
            kept[own.clone()].copy_from_slice(&sums[own]);
            for method in [Method::Auto, Method::OneShot] {
                let (plan, finished, residual) = outputs(tokens, method, true);
                assert_eq!(plan.has_second_kernel(), method != Method::Auto, "{plan}");
                assert!(finished == expected && residual == kept, "{tokens} tokens: {plan}");
            }
        }
    });
}

#[test]
fn peers_store_finished_rows_in_a_symmetric_norm_out() {
    // The last rank has no row, and then a block takes two turns.
    for tokens in [2, 130] {
        job(3, simulator(), |rank| {
            let count = tokens * HIDDEN;
            let symmetric = rank.world.alloc::<bf16>(2 * count).unwrap();
            let [input, apart] =
                [0..count, count..2 * count].map(|own| symmetric.as_slice().slice(own).unwrap());
            let outputs = |norm_out: DeviceSlice<bf16>, method, gamma_start: usize| {
                let [data, residual, gamma] = operands(rank, tokens);
                let room = rank.runtime.alloc::<bf16>(gamma_start + HIDDEN).unwrap();
                let moved = room.as_slice().slice(gamma_start..).unwrap();
                rank.stream.copy(moved, &gamma).unwrap();
                rank.stream.copy(input, &data).unwrap();
                let epilogue =
                    Epilogue::new(&residual, moved).sharded_residual(true).norm_out(norm_out);
                let call = AllReduce::new(input, &residual).epilogue(epilogue);
                let rounds = run(rank, &call.method(method).blocks(1)).chunks();
                let stored = [norm_out, residual.as_slice()];
                (rounds, stored.map(|own| rank.stream.download(own).unwrap()))
            };
            let ordinary = rank.runtime.alloc::<bf16>(count).unwrap();
            let (_, expected) = outputs(ordinary.as_slice(), Method::TwoShot, 0);
            // Rank 1 takes the kernel for operands off a 16-byte boundary.
            for (norm_out, method, gamma_start) in
                [(apart, Method::Auto, 0), (input, Method::TwoShot, rank.number % 2)]
            {
                assert!(
                    outputs(norm_out, method, gamma_start) == (1, expected.clone()),
                    "{method}"
                );
            }
        });
    }
}

/// The field in which rank 1 differs from the others, by the verdict on `call`.
fn field_of_rank_1(rank: &Rank, call: AllReduce) -> String {
    let outcome = rank.communicator.all_reduce(&call.method(Method::TwoShot), &rank.stream);
    let Err(Error::Verdict(verdict)) =
        outcome.and_then(|_| rank.communicator.synchronize(&rank.stream))
    else {
        panic!("no verdict");
    };
    assert_eq!(verdict.culprits, [1]);
    verdict.evidence.field.clone().unwrap()
}

#[test]
fn a_rank_whose_norm_out_lies_elsewhere_is_named_before_anyone_writes_it() {
    job(3, simulator(), |rank| {
        let [data, residual, gamma] = operands(rank, 3);
        let input = rank.world.alloc::<bf16>(3 * HIDDEN).unwrap();
        rank.stream.copy(&input, &data).unwrap();
        let norm_out = if rank.number == 1 { data.as_slice() } else { input.as_slice() };
        let epilogue = Epilogue::new(&residual, &gamma).norm_out(norm_out).sharded_residual(true);
        let call = AllReduce::new(&input, &residual).epilogue(epilogue);
        assert_eq!(field_of_rank_1(rank, call), "buffers");
        assert!(rank.stream.download(&input).unwrap() == values(1, rank.number, 3 * HIDDEN));
    });
}

#[test]
fn ranks_that_differ_in_sharding_are_named() {
    job(3, simulator(), |rank| {
        let [data, residual, gamma] = operands(rank, 3);
        let epilogue =
            Epilogue::new(&residual, &gamma).norm_out(&data).sharded_residual(rank.number == 1);
        let call = AllReduce::new(&data, &residual).epilogue(epilogue);
        assert_eq!(field_of_rank_1(rank, call), "sharded_residual");
    });
}

#[test]
fn a_missing_expert_adds_nothing_and_a_stray_index_spoils_only_its_token() {
    job(1, simulator(), |rank| {
        let expert_out = buffer(rank, &[1.0_f32, 2.0, f32::NAN, f32::NAN, 10.0, 20.0]);
        let row_of = buffer(rank, &[2, 0, -1, -1, 0, 3, -2, 0]);
        let weights = buffer(rank, &[0.5, 2.0, f32::NAN, f32::NAN, 1.0, 0.0, 0.0, 1.0]);
        let [shared, residual, rows] = [100.0_f32, 0.0, 0.0].map(|own| buffer(rank, &[own; 8]));
        let gamma = buffer(rank, &[1.0_f32; 2]);
        let experts = Experts::new(&expert_out, &row_of, &weights).shared_out(&shared);
        let epilogue = Epilogue::new(&residual, &gamma).moe_finalize(experts).norm_out(&rows);
        run(rank, &AllReduce::new(&rows, &residual).epilogue(epilogue));
        let sums = rank.stream.download(&residual).unwrap();
        assert_eq!(sums[..4], [107.0, 114.0, 100.0, 100.0]);
        assert!(sums[4..].iter().all(|sum| sum.is_nan()), "{sums:?}");
    });
}

#[test]
fn what_has_no_pattern_or_does_not_fit_together_is_refused() {
    job(1, simulator(), |rank| {
        let [data, residual, gamma] = operands(rank, 2);
        let [expert_out, ..] = operands(rank, 4);
        let (row_of, weights) = (buffer(rank, &[0; 4]), buffer(rank, &[0.0_f32; 4]));
        let quant = buffer(rank, &vec![0_u8; data.as_slice().len()]);
        let bare = Epilogue::without_residual(&gamma).norm_out(&data);
        let usual = Epilogue::new(&residual, &gamma).norm_out(&data);
        let experts = Experts::new(&expert_out, &row_of, &weights);
        let three = row_of.as_slice().slice(..3).unwrap();
        let two = weights.as_slice().slice(..2).unwrap();
        let ragged = expert_out.as_slice().slice(1..).unwrap();
        for (epilogue, cause) in [
            (bare.sharded_residual(true), "no residual to shard"),
            (bare.quant_out(Format::Fp8, &quant), "cannot quantise"),
            (bare.moe_finalize(experts), "needs a residual"),
            (usual.moe_finalize(experts).quant_out(Format::Fp8, &quant), "cannot quantise"),
            (usual.moe_finalize(experts.shared_out(&gamma)), "shared_out"),
            (usual.moe_finalize(experts.shared_out(&data)), "overlaps shared_out"),
            (usual.moe_finalize(Experts::new(&expert_out, three, &weights)), "row_of"),
            (usual.moe_finalize(Experts::new(&expert_out, &row_of, two)), "expert_weight"),
            (usual.moe_finalize(Experts::new(ragged, &row_of, &weights)), "rows of 2880"),
            (usual.moe_finalize(Experts::new(&weights, &row_of, &weights)), "it is fp32"),
        ] {
            let call = AllReduce::new(&data, &residual).epilogue(epilogue);
            let refusal = rank.communicator.supports(&call).unwrap_err().to_string();
            assert!(refusal.contains(cause), "{refusal}");
        }
    });
}
