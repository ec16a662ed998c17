//! Links the kernels that cross domains with NVSHMEM's device library. No GPU is needed.

use std::path::PathBuf;

use symheap_kernels::{
    Cache, Collective, Compiler, Dtype, EpilogueSpec, Fabric, KernelSpec, NvshmemFiles,
    NvshmemLinker, Program, Protocol, Quantizer,
};

fn spec(protocol: Protocol, fabric: Fabric, ranks: usize) -> KernelSpec {
    KernelSpec {
        across_domains: true,
        ..KernelSpec::new(protocol, fabric, true, Dtype::Bf16, ranks)
    }
}

/// The files of a wheel that scripts/test has unpacked into `folder`.
fn wheel(folder: &str, version: (i32, i32)) -> NvshmemFiles {
    let root = PathBuf::from(env!("CARGO_MANIFEST_DIR"))
        .join("../.deps")
        .join(folder)
        .join("nvidia/nvshmem");
    assert!(
        root.is_dir(),
        "this test cannot run without {}; scripts/test installs it",
        root.display()
    );
    NvshmemFiles {
        include: root.join("include"),
        archive: root.join("lib/libnvshmem_device.a"),
        version,
    }
}

fn links(files: &NvshmemFiles, sm: u32, programs: impl IntoIterator<Item = Program>) {
    let linker = NvshmemLinker::new(sm, files).unwrap_or_else(|error| panic!("{error}"));
    for program in programs {
        let linked = Cache::from_environment().get(&linker, &program);
        let image = linked.unwrap_or_else(|error| panic!("{error}")).image;
        // nvshmemx_cumodule_init looks this one up.
        for symbol in [&program.name, "nvshmemi_device_state_d"] {
            assert!(
                image.windows(symbol.len()).any(|bytes| bytes == symbol.as_bytes()),
                "{symbol}"
            );
        }
    }
}

#[test]
fn every_protocol_links_with_the_oldest_release() {
    let protocols = Protocol::ALL.iter().filter(|&&protocol| protocol != Protocol::DoubleTree);
    let specs: Vec<_> = protocols
        .zip([8, 1, 4].into_iter().cycle())
        .map(|(&p, w)| spec(p, Fabric::Unicast, w))
        .collect();
    let others = Collective::all(&[Dtype::Bf16], true).into_iter().map(|own| own.program(8, true));
    links(
        &wheel("wheels", (3, 4)),
        90,
        specs.iter().map(KernelSpec::program).chain(others).chain([Program::network_test()]),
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
        &wheel("nvshmem-newest", (3, 9)),
        100,
        specs
            .iter()
            .map(KernelSpec::program)
            .chain([Collective::Barrier.program(8, true), Program::network_test()]),
    );
}

#[test]
fn headers_of_another_release_than_the_loaded_one_are_refused() {
    let linker = NvshmemLinker::new(90, &wheel("wheels", (3, 9))).unwrap();
    let error = linker.compile(&spec(Protocol::TwoShot, Fabric::Unicast, 2).program()).unwrap_err();
    assert!(error.to_string().contains("not those of the loaded library"), "{error}");
}
