//! Links the kernels that cross domains with NVSHMEM's device library. No GPU is needed.

mod parallel;
mod wheels;

use parallel::check_each;
use symheap_kernels::{
    Collective, Compiler, Delivery, Dtype, EpilogueSpec, Fabric, KernelSpec, NvshmemFiles,
    NvshmemLinker, Program, Protocol, Quantizer, Reduction, abi::MAX_THREADS,
};
use wheels::{CU13, assert_links, assert_refused, nvshmem, succeeds};

fn spec(protocol: Protocol, fabric: Fabric, ranks: usize) -> KernelSpec {
    KernelSpec {
        across_domains: true,
        ..KernelSpec::new(protocol, fabric, true, Dtype::Bf16, ranks)
    }
}

/// The linker refuses a kernel that has fewer registers than a function that it calls.
fn with_fewest_registers() -> Program {
    let norm = EpilogueSpec { quantizer: Quantizer::Unquantized, ragged: false };
    let fused = spec(Protocol::TwoShot, Fabric::Unicast, 2).fused(norm).unwrap();
    assert_eq!(fused.max_threads(), MAX_THREADS);
    fused.program()
}

fn oldest() -> NvshmemFiles {
    nvshmem(CU13, (3, 4))
}

fn newest() -> NvshmemFiles {
    nvshmem("nvshmem-newest", (3, 9))
}

/// A linker compiles NVSHMEM's glue anew, which takes longer than three kernels.
fn links(files: &NvshmemFiles, sm: u32, programs: impl IntoIterator<Item = Program>) {
    assert_links(&succeeds(NvshmemLinker::new(sm, files)), programs);
}

#[test]
fn every_protocol_links_on_hopper_with_the_oldest_release() {
    let protocols =
        Protocol::ALL.iter().filter(|protocol| protocol.description().domains.admits(true));
    let specs: Vec<_> = protocols
        .zip([8, 1, 4].into_iter().cycle())
        .map(|(&p, w)| spec(p, Fabric::Unicast, w))
        .collect();
    let others = Collective::all(&[Dtype::Bf16], true).into_iter().map(|own| own.program(8, true));
    let reduce = Delivery::Reduce { staged: false, reduction: Reduction::Avg, dtype: Dtype::Int64 };
    let deliveries = [Delivery::Broadcast { staged: true }, reduce, Delivery::Transfer];
    let others = others.chain(deliveries.map(|own| own.program(8, 3)));
    links(
        &oldest(),
        90,
        specs
            .iter()
            .map(KernelSpec::program)
            .chain(others)
            .chain([Program::network_test(), with_fewest_registers()]),
    );
}

#[test]
fn the_newest_release_links_too() {
    let specs = [
        spec(Protocol::TwoShot, Fabric::Hardware, 8),
        spec(Protocol::OneShotLl, Fabric::Unicast, 8)
            .fused(EpilogueSpec { quantizer: Quantizer::Nvfp4, ragged: false })
            .unwrap(),
    ];
    links(
        &newest(),
        100,
        specs
            .iter()
            .map(KernelSpec::program)
            .chain([Collective::Barrier.program(8, true), Program::network_test()]),
    );
}

#[test]
fn ampere_and_ada_link() {
    check_each([80, 86, 89], |sm| links(&oldest(), sm, [with_fewest_registers()]));
}

#[test]
fn every_blackwell_but_thor_links() {
    check_each([100, 103, 120, 121], |sm| links(&oldest(), sm, [with_fewest_registers()]));
}

#[test]
fn orin_and_thor_are_told_that_nvshmem_has_no_code_for_them() {
    for files in [oldest(), newest()] {
        for sm in [87, 110] {
            let fault = format!("no machine code that runs on sm_{sm}, only for sm_75, sm_80,");
            assert_refused(NvshmemLinker::new(sm, &files), &[&fault, "libnvshmem_device.a"]);
        }
    }
}

#[test]
fn headers_of_another_release_than_the_loaded_one_are_refused() {
    let linker = NvshmemLinker::new(90, &nvshmem(CU13, (3, 9))).unwrap();
    let error = linker.compile(&spec(Protocol::TwoShot, Fabric::Unicast, 2).program()).unwrap_err();
    assert!(error.to_string().contains("not those of the loaded library"), "{error}");
}
