use std::{collections::BTreeMap, fs};

use half::bf16;
use safetensors::{Dtype, SafeTensors, tensor::TensorView};

use crate::harness::{Folder, stress};

const QUICK: &str = "--iters 1 --verify-shapes 2 --verify-hang 2 --max-nbytes 96K";

#[test]
fn every_pattern_passes_fused_and_as_a_second_kernel() {
    let run = stress(3, &format!("--pattern all --method two_shot_ll,double_tree {QUICK}"));
    assert_eq!(run.ends(0, "pass")["patterns_run"].as_array().unwrap().len(), 14);
    assert!(run.stdout.contains("right on all 131072"), "{}", run.stdout);
}

#[test]
fn every_protocol_takes_an_epilogue_in_one_domain_and_across_several() {
    let flags =
        "--iters 1 --verify-shapes 0 --verify-hang 3 --max-nbytes 96K --graph --simulate-straggler";
    let fp4 = "--pattern kARResidualRMSNormFP4Quant --dtype fp16";
    stress(2, &format!("{fp4} --method all {flags}")).ends(0, "pass");
    let dynamic = "--pattern kARResidualRMSNormOutDynamicFP8Quant --dtype fp32";
    let methods = "--method one_shot,one_shot_ll,two_shot_multimem,double_tree";
    stress(6, &format!("{dynamic} {methods} --domain-size 2 {flags}")).ends(0, "pass");
}

#[test]
fn a_sharded_residual_and_a_moe_finalize_pass_in_one_domain_and_across_two() {
    let patterns = "--pattern kARResidualRMSNormDynamicFP8Quant,kMoEFinalizeARResidualRMSNorm";
    let flags = "--iters 1 --verify-shapes 0 --verify-hang 8 --max-nbytes 96K --sharded-residual";
    stress(3, &format!("{patterns} {flags} --method two_shot --graph")).ends(0, "pass");
    stress(4, &format!("{patterns} {flags} --method two_shot --domain-size 2")).ends(0, "pass");
}

#[test]
fn a_wrong_copy_of_another_ranks_row_is_caught() {
    // The last byte of the norm is rank 2's, or rank 0's if there is only one row.
    let flags = "--pattern kARResidualRMSNorm --method two_shot --sharded-residual";
    let run = stress(3, &format!("{flags} {QUICK} --inject corrupt:rank=1,call=1"));
    assert_eq!(run.ends(1, "wrong_result")["verdict"]["culprits"].to_string(), "[1]");
}

#[test]
fn a_flipped_bit_in_any_output_is_caught() {
    for (call, output) in ["residual_out", "norm_out", "quant_out", "scale_out"].iter().enumerate()
    {
        let flags = "--pattern kARResidualRMSNormOutFP4Quant --method two_shot";
        let (folder, fault) = (Folder::new(), format!("--inject corrupt:rank=1,call={call}"));
        let run = folder.stress(2, &format!("{flags} {QUICK} {fault}"));
        let verdict = &run.ends(1, "wrong_result")["verdict"];
        assert_eq!(
            (&verdict["culprits"][0], &verdict["evidence"]["output"]),
            (&1.into(), &(*output).into())
        );
        let saved = verdict["evidence"]["inputs"].as_str().unwrap();
        folder.stress(2, &format!("apply --input {saved} --output again {flags}")).ends(0, "pass");
    }
}

#[test]
fn faults_in_fused_calls_are_blamed() {
    for (fault, code, status, kind) in [
        ("mismatch", 4, "call_mismatch", "arguments_differ"),
        ("drop_signal", 3, "hang", "signal_lost"),
    ] {
        let flags = "--pattern kARResidualRMSNorm --method two_shot --timeout 2";
        let run = stress(3, &format!("{flags} {QUICK} --inject {fault}:rank=2,call=1"));
        let verdict = &run.ends(code, status)["verdict"];
        assert_eq!(
            (&verdict["kind"], verdict["culprits"].to_string()),
            (&kind.into(), "[2]".into())
        );
    }
}

fn bytes(values: &[f32]) -> Vec<u8> {
    values.iter().flat_map(|&v| bf16::from_f32(v).to_le_bytes()).collect()
}

fn write_inputs(folder: &Folder, tokens: usize, gamma: &[f32], gamma_type: Dtype) {
    let hidden = gamma.len();
    // Every z is 2, so with eps 0 the norm is gamma.
    let (input, residual) =
        (bytes(&vec![0.75; 2 * tokens * hidden]), bytes(&vec![0.5; tokens * hidden]));
    let gamma = bytes(gamma);
    let views = [
        ("input", TensorView::new(Dtype::BF16, vec![2, tokens, hidden], &input).unwrap()),
        ("residual", TensorView::new(Dtype::BF16, vec![tokens, hidden], &residual).unwrap()),
        ("gamma", TensorView::new(gamma_type, vec![hidden], &gamma).unwrap()),
    ];
    fs::write(folder.path("in"), safetensors::serialize(views, None).unwrap()).unwrap();
}

const APPLY: &str = "apply --input in --output out --method two_shot --eps 0 --pattern";

#[test]
fn apply_writes_known_fp4_codes_and_scales_in_each_layout() {
    // The ties of E2M1, and a negative value that rounds to zero.
    let block =
        [0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0, 6.0, -0.125, -6.0, 0.5, 1.5, 3.0, 0.0, 0.0, 0.0];
    let gamma: Vec<f32> =
        (0..2880).map(|j| block[j % 16] * if j / 16 == 5 { 2.0 } else { 1.0 }).collect();
    let folder = Folder::new();
    write_inputs(&folder, 34, &gamma, Dtype::BF16);
    // Where token 33's sixth scale lies, and the size.
    for (layout, place, size) in
        [("linear", 5945, 34 * 180), ("128x4", 533, 128 * 180), ("8x4", 5797, 40 * 180)]
    {
        folder
            .stress(2, &format!("{APPLY} kARResidualRMSNormFP4Quant --scale-layout {layout}"))
            .ends(0, "pass");
        let file = fs::read(folder.path("out")).unwrap();
        let file = SafeTensors::deserialize(&file).unwrap();
        let (codes, scales) =
            (file.tensor("quant_out").unwrap(), file.tensor("scale_out").unwrap());
        assert_eq!(
            (file.len(), codes.shape(), scales.shape()),
            (3, &[2, 34, 1440][..], &[2, size][..])
        );
        assert_eq!(codes.data()[..8], [0x20, 0x42, 0x64, 0x76, 0xf8, 0x31, 0x05, 0x00]);
        let count = |byte| scales.data()[size..].iter().filter(|&&own| own == byte).count();
        assert_eq!(
            (scales.data()[place], count(0x40), count(0x38), count(0)),
            (0x40, 34, 34 * 179, size - 34 * 180)
        );
    }
}

fn read_outputs(folder: &Folder) -> BTreeMap<String, Vec<u8>> {
    let file = fs::read(folder.path("out")).unwrap();
    let tensors = SafeTensors::deserialize(&file).unwrap().tensors();
    tensors.into_iter().map(|(name, view)| (name, view.data().into())).collect()
}

#[test]
fn apply_writes_known_mxfp8_codes_and_scales_in_each_layout() {
    // 448 keeps a scale of one. Anything above it takes the next power of two.
    let largest = |block| if block == 4 { 450.0 } else { 448.0 };
    let gamma: Vec<f32> =
        (0..160).map(|j| if j % 32 == 0 { largest(j / 32) } else { -1.0 }).collect();
    let folder = Folder::new();
    write_inputs(&folder, 34, &gamma, Dtype::BF16);
    // Where token 33's fifth scale lies, and the size.
    for (layout, place, size) in [("linear", 169, 170), ("128x4", 532, 1024), ("8x4", 292, 320)] {
        let flags = format!("{APPLY} kARResidualRMSNormMXFP8Quant --scale-layout {layout}");
        folder.stress(2, &flags).ends(0, "pass");
        let outputs = read_outputs(&folder);
        let (codes, scales) = (&outputs["quant_out"], &outputs["scale_out"][size..]);
        assert_eq!([codes[0], codes[1], codes[128], codes[129]], [0x7e, 0xb8, 0x76, 0xb0]);
        let count = |byte| scales.iter().filter(|&&own| own == byte).count();
        assert_eq!(
            (scales[place], count(128), count(127), count(0)),
            (128, 34, 34 * 4, size - 170)
        );
    }
}

#[test]
fn apply_writes_only_the_rows_and_tensors_that_a_pattern_has() {
    let folder = Folder::new();
    write_inputs(&folder, 3, &[3.0; 8], Dtype::BF16);
    folder.stress(2, &format!("{APPLY} kARRMSNorm")).ends(0, "pass");
    let norm = ("norm_out".to_string(), bytes(&[3.0; 48]));
    assert_eq!(read_outputs(&folder), [norm.clone()].into());
    folder.stress(2, &format!("{APPLY} kARResidualRMSNorm --sharded-residual")).ends(0, "pass");
    let rows = [2.0, 2.0, 0.0, 0.0, 0.0, 2.0].map(|z| [z; 8]);
    assert_eq!(
        read_outputs(&folder),
        [norm, ("residual_out".into(), bytes(&rows.concat()))].into()
    );
}

#[test]
fn apply_finalizes_experts_and_refuses_a_row_that_does_not_exist() {
    let folder = Folder::new();
    let apply = |row_of: [i32; 4]| {
        let rows = bytes(&[1.0, 2.0, 4.0, 8.0].map(|own| [own; 8]).concat());
        let (ones, weights) = (bytes(&[1.0; 16]), [0.5_f32, 3.0, 0.25, 100.0]);
        let view =
            |dtype, shape: &[usize], bytes| TensorView::new(dtype, shape.into(), bytes).unwrap();
        let views = [
            ("expert_out", view(Dtype::BF16, &[2, 2, 8], &rows)),
            ("row_of", view(Dtype::I32, &[2, 1, 2], bytemuck::cast_slice(&row_of))),
            ("expert_weight", view(Dtype::F32, &[2, 1, 2], bytemuck::cast_slice(&weights))),
            ("shared_out", view(Dtype::BF16, &[2, 1, 8], &ones)),
            ("residual", view(Dtype::BF16, &[1, 8], &ones[..16])),
            ("gamma", view(Dtype::BF16, &[8], &ones[..16])),
        ];
        fs::write(folder.path("in"), safetensors::serialize(views, None).unwrap()).unwrap();
        folder.stress(2, &format!("{APPLY} kMoEFinalizeARResidualRMSNorm"))
    };
    apply([1, 0, 2, -1]).is_refused("`row_of` holds 2, but `expert_out` has 2 rows");
    apply([1, 0, 1, -1]).ends(0, "pass");
    // (0.5 x 2 + 3 x 1 + 1) + (0.25 x 8 + 1) + 1
    assert_eq!(read_outputs(&folder)["residual_out"], bytes(&[9.0; 16]));
}

#[test]
fn apply_refuses_bad_fused_inputs_and_leaves_no_output() {
    let folder = Folder::new();
    for (hidden, gamma_type, flags, cause) in [
        (32, Dtype::F16, "kARResidualRMSNorm", "`gamma` is [32] x fp16"),
        (24, Dtype::BF16, "kARResidualRMSNormFP4Quant", "24 is not a multiple"),
        (32, Dtype::BF16, "kARResidualRMSNormFP8Quant --scale 0", "zero or not finite"),
        (
            96,
            Dtype::BF16,
            "kARResidualRMSNormPerTokenGroupFP8PackedQuant --group-size 96",
            "group_size",
        ),
    ] {
        write_inputs(&folder, 2, &vec![1.0; hidden], gamma_type);
        folder.stress(2, &format!("{APPLY} {flags}")).is_refused(cause);
        assert!(!folder.path("out").exists());
    }
}

#[test]
fn bench_times_a_pattern_beside_the_unfused_pair() {
    let run =
        stress(2, "bench --pattern kARResidualRMSNorm --hidden-dim 512 --token-nums 3 --iters 2");
    let rows = run.ends(0, "pass")["results"].as_array().unwrap();
    assert_eq!(
        (rows.len(), &rows[1]["method"], &rows[1]["hidden"]),
        (2, &"unfused".into(), &512.into())
    );
    assert_eq!((&rows[0]["op"], &rows[0]["bytes"]), (&"kARResidualRMSNorm".into(), &3072.into()));
}

#[test]
fn bench_and_sweep_time_a_sharded_residual_after_a_moe_finalize() {
    let flags =
        "--pattern kMoEFinalizeARResidualRMSNorm --hidden-dims 512 --token-nums 3 --iters 2";
    let folder = Folder::new();
    let run = folder.stress(2, &format!("bench {flags} --method two_shot --sharded-residual"));
    assert_eq!(run.ends(0, "pass")["results"][0]["sharded_residual"], true);
    let sweep = format!("sweep {flags} --output-file rows.csv --use-oneshot false --fp32-acc true");
    folder.stress(2, &format!("{sweep} --sharded-residual")).ends(0, "pass");
    folder.stress(2, &sweep).is_refused("and --sharded-residual, but this is");
}
