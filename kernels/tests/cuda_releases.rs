//! Builds kernels with CUDA 12, and chooses among several releases. No GPU is needed.

mod parallel;
mod wheels;

use std::{fs, os::unix::fs::symlink};

use parallel::check_each;
use symheap_kernels::{
    Cache, Collective, Compiler, Dtype, EpilogueSpec, Fabric, KernelSpec, NvshmemLinker, Program,
    Protocol, Quantizer, Toolkits,
};
use tempfile::TempDir;
use wheels::{CU13, assert_links, assert_refused, nvshmem, site, succeeds, toolkits};

/// CUDA 12.9 and NVSHMEM 3.4.
const CU12: &str = "cu12";
/// CUDA 12.4, without NVSHMEM.
const OLDEST: &str = "cu12-oldest";

const DRIVER_12_4: i32 = 12_040;
const DRIVER_13_0: i32 = 13_000;

fn spec(protocol: Protocol, fabric: Fabric) -> KernelSpec {
    KernelSpec::new(protocol, fabric, true, Dtype::Bf16, 8)
}

fn fused(spec: KernelSpec, quantizer: Quantizer) -> KernelSpec {
    spec.fused(EpilogueSpec { quantizer, ragged: false }).unwrap()
}

fn across_domains(spec: KernelSpec) -> Program {
    KernelSpec { across_domains: true, ..spec }.program()
}

fn cu12_linker(toolkits: &Toolkits, sm: u32) -> Result<NvshmemLinker, symheap_kernels::Error> {
    toolkits.linker(sm, &nvshmem(CU12, (3, 4)))
}

/// A site that has only the given wheels, each from a site of its own.
fn mixed_site(wheels: &[(&str, &str)]) -> TempDir {
    let mixed = tempfile::tempdir().unwrap();
    let nvidia = mixed.path().join("nvidia");
    fs::create_dir(&nvidia).unwrap();
    for (from, wheel) in wheels {
        symlink(site(from).join("nvidia").join(wheel), nvidia.join(wheel)).unwrap();
    }
    mixed
}

#[test]
fn the_oldest_nvrtc_compiles_every_protocol() {
    let nvrtc = succeeds(toolkits(&[OLDEST]).nvrtc(90));
    assert_eq!(nvrtc.version(), "NVRTC 12.4");
    let specs = Protocol::ALL.iter().map(|&protocol| spec(protocol, Fabric::Unicast)).chain([
        fused(spec(Protocol::TwoShot, Fabric::Hardware), Quantizer::Nvfp4),
        fused(spec(Protocol::OneShotLl, Fabric::Hardware), Quantizer::Nvfp4),
    ]);
    let others =
        Collective::all(&[Dtype::Fp16], false).into_iter().map(|own| own.program(8, false));
    let programs = specs.map(|spec| spec.program()).chain(others);
    check_each(programs.chain([Program::multicast_test(8), Program::hold()]), |program| {
        let image = succeeds(Cache::from_environment().get(&nvrtc, &program)).image;
        assert!(image.starts_with(b"\x7fELF"), "{} is not a cubin", program.name);
    });
}

#[test]
fn the_oldest_and_the_newest_cuda_12_link() {
    for (cuda, sm) in [(OLDEST, 80), (CU12, 90)] {
        let linker = succeeds(cu12_linker(&toolkits(&[cuda]).for_driver(DRIVER_12_4), sm));
        let all_reduce =
            across_domains(fused(spec(Protocol::TwoShot, Fabric::Unicast), Quantizer::Nvfp4));
        let barrier = Collective::Barrier.program(8, true);
        assert_links(&linker, [all_reduce, barrier, Program::network_test()]);
    }
}

#[test]
fn nvrtc_is_the_first_that_suits_the_driver_and_the_gpu() {
    let chosen = |sites, driver, sm| {
        succeeds(toolkits(sites).for_driver(driver).nvrtc(sm)).version().to_owned()
    };
    assert_eq!(chosen(&[CU13, CU12], DRIVER_13_0, 90), "NVRTC 13.0");
    assert_eq!(chosen(&[CU13, CU12], DRIVER_12_4, 90), "NVRTC 12.9");
    assert_eq!(chosen(&[OLDEST, CU13], DRIVER_13_0, 90), "NVRTC 12.4");
    assert_eq!(chosen(&[OLDEST, CU13], DRIVER_13_0, 100), "NVRTC 13.0");
}

#[test]
fn each_unsuitable_nvrtc_is_named_with_its_fault() {
    assert_refused(
        toolkits(&[CU13, OLDEST]).for_driver(12_080).nvrtc(100),
        &[
            "libnvrtc.so.13: it needs a driver for CUDA 13, and this one is for CUDA 12.8",
            "libnvrtc.so.12: it is of CUDA 12.4, which does not know sm_100",
            "pip install nvidia-cuda-nvrtc-cu12",
        ],
    );
}

#[test]
fn the_linker_and_the_headers_follow_nvrtc_and_not_the_search_order() {
    let first = mixed_site(&[(CU12, "cuda_nvrtc")]);
    let sites = [first.path().into(), site(CU13), site(OLDEST), site(CU12)];
    let linker = succeeds(cu12_linker(&Toolkits::in_wheels(sites), 90));
    assert_eq!(linker.version(), "NVRTC 12.9, nvJitLink 12.9");
    let includes = linker.options().join(" ");
    assert!(includes.contains("/cu12/nvidia/cuda_runtime/include"), "{includes}");
    assert!(!includes.contains("nvidia/cu13"), "{includes}");
}

#[test]
fn an_nvrtc_without_its_companions_gives_way_to_a_whole_set() {
    let first = mixed_site(&[(CU12, "cuda_nvrtc")]);
    let toolkits = Toolkits::in_wheels([first.path().into(), site(CU13)]);
    assert_eq!(succeeds(cu12_linker(&toolkits, 90)).version(), "NVRTC 13.0, nvJitLink 13.0");
}

#[test]
fn a_companion_of_the_wrong_release_is_named() {
    let cases = [
        (&[(OLDEST, "nvjitlink")][..], "it is of CUDA 12.4, and NVRTC 12.9 needs 12.9 or a later"),
        (&[(CU12, "nvjitlink")], "cuda_runtime.h: it is of CUDA 13.0, and NVRTC is of CUDA 12.9"),
        (&[(CU12, "nvjitlink"), (CU12, "cuda_runtime")], "pip install nvidia-cuda-cccl-cu12"),
    ];
    for (companions, fault) in cases {
        let mixed = mixed_site(&[companions, &[(CU12, "cuda_nvrtc"), (CU13, "cu13")]].concat());
        let toolkits = Toolkits::in_wheels([mixed.path().into()]).for_driver(DRIVER_12_4);
        assert_refused(cu12_linker(&toolkits, 90), &[fault]);
    }
}

#[test]
fn nvshmem_for_cuda_13_takes_the_tools_of_cuda_13() {
    let files = nvshmem(CU13, (3, 4));
    let linker = succeeds(toolkits(&[CU12, CU13]).linker(90, &files));
    assert_eq!(linker.version(), "NVRTC 13.0, nvJitLink 13.0");
    assert_refused(toolkits(&[CU12]).linker(90, &files), &["NVSHMEM is built for CUDA 13"]);
}

#[test]
fn a_driver_for_cuda_12_gets_nvshmem_for_cuda_12() {
    let both = toolkits(&[CU13, CU12]).for_driver(DRIVER_12_4);
    assert!(succeeds(both.nvshmem_library()).starts_with(site(CU12)));
    assert!(succeeds(both.nvshmem_files((3, 4))).archive.starts_with(site(CU12)));

    let fault = "it needs a driver for CUDA 13, and this one is for CUDA 12.4";
    let only_cu13 = toolkits(&[CU13]).for_driver(DRIVER_12_4);
    assert_refused(only_cu13.nvshmem_library(), &[fault, "pip install nvidia-nvshmem-cu12"]);
    assert_refused(both.linker(90, &nvshmem(CU13, (3, 4))), &[fault]);
}

#[test]
fn with_cuda_12_blackwell_compiles_but_cannot_cross_domains() {
    let toolkits = toolkits(&[CU12]);
    let program = fused(spec(Protocol::TwoShot, Fabric::Hardware), Quantizer::Nvfp4).program();
    succeeds(Cache::from_environment().get(&succeeds(toolkits.nvrtc(103)), &program));
    for sm in [100, 103, 120, 121] {
        let fault =
            format!("no machine code that runs on sm_{sm}, only for sm_70, sm_80, sm_89, sm_90.");
        assert_refused(cu12_linker(&toolkits, sm), &[&fault, "nvidia-nvshmem-cu13"]);
    }
}
