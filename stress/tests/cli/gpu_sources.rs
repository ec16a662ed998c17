//! The simulator's compiler accepts more than NVRTC does, so the program's own kernels meet both.

use symheap_kernels::{Cache, Fabric, Nvrtc, Program};

macro_rules! sources {
    ($($path:literal),*) => { concat!($(include_str!(concat!("../../src/", $path))),*) };
}

#[test]
fn the_oracles_kernels_compile_for_a_gpu() {
    let nvrtc = Nvrtc::new(90).expect("this test needs NVRTC");
    for source in [
        sources!("oracle/data.cuh", "oracle/sums.cu"),
        sources!("oracle/data.cuh", "oracle/slices.cu"),
        sources!("oracle/data.cuh", "oracle/collectives.cu"),
        sources!("oracle/data.cuh", "oracle/experts.cuh", "oracle/fused.cu"),
        sources!("commands/barrier/stamps.cu"),
        sources!("commands/bench/copy.cu"),
    ] {
        let source = format!("#define WORLD_SIZE 8\n{source}");
        let program = Program::new("own_source", &source, 8, Fabric::Emulated);
        let compiled = Cache::from_environment().get(&nvrtc, &program);
        assert!(compiled.unwrap_or_else(|why| panic!("{why}")).path.is_file());
    }
}
