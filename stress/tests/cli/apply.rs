use std::{fs, path::Path};

use safetensors::{Dtype, SafeTensors, tensor::TensorView};

use crate::harness::Folder;

pub fn encode(name: &str, dtype: Dtype, shape: &[usize], bytes: &[u8]) -> Vec<u8> {
    safetensors::serialize([(name, TensorView::new(dtype, shape.into(), bytes).unwrap())], None)
        .unwrap()
}

/// The shape and bytes of `output`.
pub fn read(path: &Path) -> (Vec<usize>, Vec<u8>) {
    let file = fs::read(path).unwrap();
    let tensor = SafeTensors::deserialize(&file).unwrap().tensor("output").unwrap();
    (tensor.shape().into(), tensor.data().into())
}

#[test]
fn every_rank_gets_the_sum_in_the_inputs_shape() {
    let folder = Folder::new();
    let cases: [(&[usize], &[f32], &[f32]); 3] = [
        (&[2, 1, 3], &[1.0, -0.0, 2.5, 10.0, -0.0, -4.0], &[11.0, -0.0, -1.5, 11.0, -0.0, -1.5]),
        (&[2], &[1.0, 2.0], &[3.0, 3.0]),
        (&[2, 0], &[], &[]),
    ];
    for (shape, input, sums) in cases {
        fs::write(
            folder.path("in"),
            encode("input", Dtype::F32, shape, bytemuck::cast_slice(input)),
        )
        .unwrap();
        folder.stress(2, "apply --input in --output out").ends(0, "pass");
        assert_eq!(read(&folder.path("out")), (shape.into(), bytemuck::cast_slice(sums).into()));
    }
}

#[test]
fn each_collective_gives_the_documented_shape_and_elements() {
    let folder = Folder::new();
    let input: [i32; 4] = [-1, 2, -4, 8];
    fs::write(
        folder.path("in"),
        encode("input", Dtype::I32, &[2, 2], bytemuck::cast_slice(&input)),
    )
    .unwrap();
    let cases: [(&str, &[usize], &[i32]); 7] = [
        ("all_reduce -o avg", &[2, 2], &[-2, 5, -2, 5]),
        ("all_gather", &[2, 2, 2], &[-1, 2, -4, 8, -1, 2, -4, 8]),
        ("reduce_scatter --op max", &[2, 1], &[-1, 8]),
        ("broadcast -r 1", &[2, 2], &[-4, 8, -4, 8]),
        ("reduce --root 1 --op prod --domain-size 1", &[2, 2], &[0, 0, 4, 16]),
        ("alltoall", &[2, 2], &[-1, -4, 2, 8]),
        ("send_recv", &[2, 2], &[-4, 8, -1, 2]),
    ];
    for (flags, shape, output) in cases {
        folder
            .stress(2, &format!("apply --input in --output out --collective {flags}"))
            .ends(0, "pass");
        assert_eq!(
            read(&folder.path("out")),
            (shape.into(), bytemuck::cast_slice(output).into()),
            "{flags}"
        );
    }
}

#[test]
fn a_bad_file_gets_one_message_and_leaves_no_output() {
    let good = encode("input", Dtype::F32, &[2, 2], &[0; 16]);
    for (contents, flags, cause) in [
        (Vec::new(), "", "not a whole safetensors file"),
        (b"rank,value\n0,1\n".into(), "", "not a whole safetensors file"),
        (good[..good.len() - 1].into(), "", "not a whole safetensors file"),
        (encode("x", Dtype::F32, &[2, 2], &[0; 16]), "", "no tensor called `input`"),
        (encode("input", Dtype::I16, &[2, 4], &[0; 16]), "", "I16"),
        (
            encode("input", Dtype::U8, &[2, 3], &[0; 6]),
            "--collective all_to_all",
            "second axis into 2",
        ),
        (good.clone(), "--collective all", "just one"),
        (good.clone(), "--collective all_to_all_v", "only check"),
        (good.clone(), "--op max --pattern kARResidualRMSNorm", "not all_reduce max"),
        (encode("input", Dtype::F32, &[4], &[0; 16]), "", "number of ranks, 2"),
        (encode("input", Dtype::F32, &[], &[0; 4]), "", "number of ranks, 2"),
        (good.clone(), "--input missing", "cannot read missing"),
        (good.clone(), "--output no/folder/out", "cannot write no/folder/out"),
        (good.clone(), "--method all", "one method"),
    ] {
        let folder = Folder::new();
        fs::write(folder.path("in"), &contents).unwrap();
        folder.stress(2, &format!("apply --input in --output out {flags}")).is_refused(cause);
        assert_eq!(folder.files(), ["in", "report.json"]);
        assert_eq!(fs::read(folder.path("in")).unwrap(), contents);
    }
}

#[test]
fn a_reduce_scatter_leaves_rank_order_only_if_it_is_asked_to_use_multicast() {
    let folder = Folder::new();
    // Emulated multicast adds in reverse.
    let terms = [16_777_216.0_f32, 1.0, -16_777_216.0].map(|term| [term; 12]);
    let input = TensorView::new(Dtype::F32, vec![3, 12], bytemuck::cast_slice(&terms)).unwrap();
    fs::write(folder.path("in"), safetensors::serialize([("input", input)], None).unwrap())
        .unwrap();
    for (flags, sum, multicast) in
        [("", 0.0_f32, "unused"), (" --multicast-slices true", 1.0, "emulated")]
    {
        let apply = "apply --input in --output out --collective reduce_scatter";
        let run = folder.stress(3, &format!("{apply}{flags}"));
        assert_eq!(run.ends(0, "pass")["multicast"], multicast);
        let file = fs::read(folder.path("out")).unwrap();
        let output = SafeTensors::deserialize(&file).unwrap().tensor("output").unwrap();
        assert_eq!(output.data(), bytemuck::cast_slice::<f32, u8>(&[sum; 12]), "{flags}");
    }
}
