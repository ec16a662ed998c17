use std::fs;

use half::bf16;
use safetensors::{Dtype, SafeTensors, tensor::TensorView};

use crate::harness::{Folder, stress};

const QUICK: &str = "--iters 1 --verify-shapes 2 --verify-hang 2 --max-nbytes 96K";

#[test]
fn every_pattern_passes_fused_and_as_a_second_kernel() {
    let run = stress(3, &format!("--pattern all --method two_shot_ll,double_tree {QUICK}"));
    assert_eq!(run.ends(0, "pass")["patterns_run"].as_array().unwrap().len(), 10);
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

fn write_inputs(folder: &Folder, tokens: usize, gamma: &[f32], gamma_type: Dtype) {
    let bytes = |values: &[f32]| -> Vec<u8> {
        values.iter().flat_map(|&v| bf16::from_f32(v).to_le_bytes()).collect()
    };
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
