use symheap::{
    AllReduce, Epilogue, Error, Format, Method, Plan, ScaleLayout, Tensor, bf16, f16,
    testing::SimulatedDevice,
};

use crate::harness::{Rank, integers, job, job_with_options, simulator};

fn values(seed: usize, rank: usize, count: usize) -> Vec<bf16> {
    integers(seed, rank, count).into_iter().map(|n| bf16::from_f32(n / 64.0)).collect()
}

/// The norm of the first `tokens` of some fixed rows, and its plan.
fn norm(
    rank: &Rank,
    method: Method,
    tokens: usize,
    hidden: usize,
    blocks: u32,
) -> (Vec<bf16>, Plan) {
    let buffer = |values: &[bf16]| {
        let buffer = rank.runtime.alloc(values.len()).unwrap();
        rank.stream.upload(&buffer, values).unwrap();
        buffer
    };
    let data = buffer(&values(1, rank.number, tokens * hidden));
    let (residual, gamma) = (buffer(&values(2, 0, tokens * hidden)), buffer(&values(3, 0, hidden)));
    let epilogue = Epilogue::new(&residual, &gamma).norm_out(&data);
    let call = AllReduce::new(&data, &residual).epilogue(epilogue).method(method).blocks(blocks);
    let plan = rank.communicator.all_reduce(&call, &rank.stream).unwrap();
    rank.communicator.synchronize(&rank.stream).unwrap();
    (rank.stream.download(&data).unwrap(), plan)
}

#[test]
fn a_rows_bits_depend_on_neither_its_batch_nor_the_method_nor_the_grid() {
    job(3, simulator(), |rank| {
        for hidden in [2880, 32_768] {
            let (all, _) = norm(rank, Method::TwoShot, 7, hidden, 3);
            assert!(all.iter().all(|y| y.is_finite()) && all.iter().any(|y| y.to_f32() > 1.0));
            for (method, tokens, blocks) in [
                (Method::TwoShot, 1, 3),
                (Method::OneShotLl, 2, 2),
                (Method::TwoShotLl, 5, 1),
                (Method::OneShotTma, 7, 3),
            ] {
                let (some, plan) = norm(rank, method, tokens, hidden, blocks);
                assert!(some == all[..tokens * hidden], "{method}, {tokens} x {hidden}");
                // The longer row outgrows the simulator's inbox.
                let outgrows = method.name().ends_with("_ll") && hidden == 32_768;
                assert_eq!(
                    plan.has_second_kernel(),
                    method == Method::OneShotTma || outgrows,
                    "{method}, {hidden}"
                );
            }
        }
    });
}

#[test]
fn one_pass_gives_the_bits_of_two() {
    let device = SimulatedDevice { block_threads: 512, ..Default::default() };
    job_with_options(
        2,
        simulator().simulated_device(device),
        |usual| usual.scratch_bytes(1 << 20),
        |rank| {
            // Many rows a step; an odd number of pieces; a short last piece; a full block.
            for (tokens, hidden) in [(70, 24), (22, 768), (10, 2880), (4, 8192)] {
                let (by_two, two) = norm(rank, Method::TwoShotLl, tokens, hidden, 3);
                assert!(two.to_string().ends_with("in two passes"), "{two}");
                for method in [Method::OneShot, Method::TwoShot] {
                    let (by_one, one) = norm(rank, method, tokens, hidden, 2);
                    assert!(one.to_string().ends_with("in one pass"), "{one}");
                    assert!(by_one == by_two, "{method}, {tokens} x {hidden}");
                }
            }
        },
    );
}

#[test]
fn f32_group_scales_are_the_packed_ones_in_columns_of_their_own() {
    const UNTOUCHED: u8 = 0xee;
    let (tokens, rows, groups, group_size) = (6, 8, 5, 32);
    let hidden = groups * group_size;
    job(1, simulator(), |rank| {
        let memory = rank.runtime.alloc::<bf16>((2 * tokens + 1) * hidden).unwrap();
        let part = |first: usize, count: usize| {
            memory.as_slice().slice(first * hidden..(first + count) * hidden).unwrap()
        };
        let (input, residual, gamma) = (part(0, tokens), part(tokens, tokens), part(2 * tokens, 1));
        let mut operands = values(1, 0, memory.as_slice().len());
        // No two neighbouring groups have one scale, and the last token's scales are NaN.
        for (at, weight) in operands[2 * tokens * hidden..].iter_mut().enumerate() {
            *weight *= bf16::from_f32(8f32.powi((at / group_size) as i32));
        }
        operands[(tokens - 1) * hidden] = bf16::NAN;

        // Scales that start at an odd byte take the kernel for ragged operands.
        let quantize = |format: Format, start: usize| {
            let bytes = format.scale_bytes(tokens, hidden);
            let codes = rank.runtime.alloc::<u8>(tokens * hidden).unwrap();
            let scales = rank.runtime.alloc::<u8>(start + bytes + 4).unwrap();
            rank.stream.upload(&memory, &operands).unwrap();
            rank.stream.upload(&scales, &vec![UNTOUCHED; start + bytes + 4]).unwrap();
            let epilogue = Epilogue::new(residual, gamma)
                .quant_out(format, &codes)
                .scale_out(scales.as_slice().slice(start..start + bytes).unwrap());
            let call = AllReduce::new(input, residual).epilogue(epilogue);
            rank.communicator.epilogue_alone(&call, &rank.stream).unwrap();
            let scales = rank.stream.download(&scales).unwrap();
            assert_eq!(scales[start + bytes..], [UNTOUCHED; 4]);
            (rank.stream.download(&codes).unwrap(), scales[start..start + bytes].to_vec())
        };
        let (packed_codes, exponents) = quantize(Format::GroupFp8(group_size), 0);
        for start in [0, 1] {
            let (codes, scales) = quantize(Format::GroupFp8F32(group_size), start);
            assert!(codes == packed_codes);
            for (at, word) in scales.as_chunks().0.iter().enumerate() {
                let (group, token, scale) = (at / rows, at % rows, f32::from_le_bytes(*word));
                if token == tokens - 1 {
                    assert!(scale.is_nan());
                } else if token < tokens {
                    let exponent = exponents[4 * (group / 4 * rows + token) + group % 4];
                    assert_eq!(scale, 2f32.powi(i32::from(exponent) - 127), "{token}, {group}");
                } else {
                    assert_eq!(*word, [0; 4], "the padding of column {group}");
                }
            }
        }
    });
}

#[test]
fn bad_epilogues_are_refused_by_name_and_queue_nothing() {
    job(1, simulator(), |rank| {
        let memory = rank.runtime.alloc::<bf16>(1024).unwrap();
        let part =
            |at: usize, count: usize| memory.as_slice().slice(at * 128..at * 128 + count).unwrap();
        let (input, output, residual, gamma) = (part(0, 96), part(1, 96), part(2, 96), part(3, 48));
        let (quant, scales) = (part(4, 48).as_bytes(), part(5, 256).as_bytes());
        let with_gamma = |gamma| Epilogue::new(residual, gamma).norm_out(input);
        let bare = Epilogue::new(residual, gamma);
        let fp4 = bare.quant_out(Format::Fp4(ScaleLayout::Swizzled128x4), quant).scale_out(scales);
        let supports = |epilogue| {
            rank.communicator
                .all_reduce(&AllReduce::new(input, output).epilogue(epilogue), &rank.stream)
        };
        for (epilogue, name) in [
            (bare, "epilogue"),
            (with_gamma(Tensor::from(gamma.cast::<f16>().unwrap())), "gamma"),
            (with_gamma(part(3, 0).into()), "hidden size"),
            (with_gamma(part(3, 40).into()), "input"),
            (bare.norm_out(part(4, 95)), "norm_out"),
            (bare.norm_out(output), "output"),
            (bare.quant_out(Format::Fp8, quant.slice(1..).unwrap()), "quant_out"),
            (bare.quant_out(Format::Fp8, input.as_bytes()), "quant_out"),
            (bare.quant_out(Format::GroupFp8(32), quant).scale_out(scales), "hidden size"),
            (bare.quant_out(Format::GroupFp8(0), quant), "group_size"),
            (bare.quant_out(Format::GroupFp8F32(24), quant), "group_size"),
            (fp4.scale_out(scales.slice(1..).unwrap()), "scale_out"),
            (fp4.scale(0.0), "scale"),
            (fp4.scale(f32::NAN), "scale"),
            (fp4.eps(-1.0), "eps"),
        ] {
            match supports(epilogue) {
                Err(Error::InvalidArgument { argument, .. }) => assert_eq!(argument, name),
                other => panic!("{name}: {other:?}"),
            }
        }
        assert_eq!(rank.communicator.dump_state().enqueued, Some(0));
        assert!(supports(fp4).is_ok());
    });
}
