//! The bindings against the installed NVSHMEM: its headers and its library. No GPU is needed.

use std::{mem::offset_of, process::Command};

use nvshmem_sys::*;
use symheap_kernels::locate;

fn found(component: &'static locate::Component) -> std::path::PathBuf {
    component.find().unwrap_or_else(|missing| panic!("this test cannot run: {missing}"))
}

macro_rules! layout {
    ($name:ident: $($field:ident),*) => {
        vec![
            (format!("sizeof({})", stringify!($name)), size_of::<$name>() as i64),
            $((
                format!("offsetof({}, {})", stringify!($name), stringify!($field)),
                offset_of!($name, $field) as i64,
            )),*
        ]
    };
}

macro_rules! constants {
    ($($name:ident),*) => { vec![$((stringify!($name).to_owned(), i64::from($name))),*] };
}

#[test]
fn layouts_and_constants_match_the_headers() {
    let attributes = nvshmemx_init_attr_t::initializer();
    let tags = [
        ("id.version", nvshmemx_uniqueid_t::initializer().version),
        ("id_args.version", attributes.args.uid_args.version),
        ("team.version", nvshmem_team_config_t::initializer().version),
        ("65536 + sizeof(nvshmemx_init_attr_v1)", attributes.version),
        ("65536 + sizeof(nvshmemx_init_args_v1)", attributes.args.version),
    ];
    let claims = [
        layout!(nvshmemx_uniqueid_t: version, internal),
        layout!(nvshmemx_uniqueid_args_t: version, id, myrank, nranks),
        layout!(nvshmemx_init_args_t: version, uid_args),
        layout!(nvshmemx_init_attr_t: version, mpi_comm, args),
        layout!(nvshmem_team_config_t: version, num_contexts, uniqueid),
        constants!(NVSHMEM_TEAM_WORLD, NVSHMEM_TEAM_SHARED, NVSHMEMX_TEAM_NODE),
        constants!(NVSHMEM_STATUS_IS_INITIALIZED, NVSHMEM_STATUS_LIMITED_MPG),
        constants!(NVSHMEMX_INIT_WITH_UNIQUEID, NVSHMEM_TEAM_CONFIG_MASK_UNIQUEID),
        tags.map(|(name, value)| (name.to_owned(), value.into())).into(),
    ];
    let mut source = String::from(
        "#include <cstddef>
#include <nvshmem_host.h>
constexpr nvshmemx_uniqueid_t id = NVSHMEMX_UNIQUEID_INITIALIZER;
constexpr nvshmemx_uniqueid_args_t id_args = NVSHMEMX_UNIQUEID_ARGS_INITIALIZER;
constexpr nvshmem_team_config_t team = NVSHMEM_TEAM_CONFIG_INITIALIZER;
",
    );
    source
        .extend(claims.concat().iter().map(|(c, rust)| format!("static_assert({c} == {rust});\n")));

    let file = tempfile::Builder::new().suffix(".cpp").tempfile().unwrap();
    std::fs::write(&file, source).unwrap();
    let mut compiler = Command::new("c++");
    for header in [found(&locate::NVSHMEM_HEADER), found(&locate::CUDA_HEADER)] {
        let folder = header.parent().unwrap();
        compiler.arg("-I").arg(folder).arg("-I").arg(folder.join("cccl"));
    }
    let output = compiler.args(["-std=c++17", "-fsyntax-only"]).arg(file.path()).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
}

#[test]
fn the_library_exports_every_name_and_reads_our_structs() {
    // SAFETY: the other test reads the environment only through `std`, which locks it. The library
    // is NVSHMEM and is never unloaded, and each pointer is to a live local.
    unsafe {
        std::env::set_var("NVSHMEM_BOOTSTRAP_UID_SOCK_IFNAME", "lo");
        let nvshmem = Box::leak(Box::new(Nvshmem::new(found(&locate::NVSHMEM_LIBRARY)).unwrap()));

        let (mut major, mut minor, mut patch) = (0, 0, 0);
        nvshmem.nvshmemx_vendor_get_version_info(&mut major, &mut minor, &mut patch);
        assert!(major == OLDEST_SUPPORTED.0 && minor >= OLDEST_SUPPORTED.1, "{major}.{minor}");
        assert_eq!(nvshmem.nvshmemx_init_status(), NVSHMEM_STATUS_NOT_INITIALIZED as i32);

        let mut id = nvshmemx_uniqueid_t::initializer();
        assert_eq!(nvshmem.nvshmemx_get_uniqueid(&mut id), 0);
        assert!(id.internal.iter().any(|&byte| byte != 0));

        let mut attributes = nvshmemx_init_attr_t::initializer();
        assert_eq!(nvshmem.nvshmemx_set_attr_uniqueid_args(2, 5, &id, &mut attributes), 0);
        let arguments = attributes.args.uid_args;
        assert_eq!((arguments.myrank, arguments.nranks), (2, 5));
        assert_eq!(arguments.id.cast_const(), &raw const id);
    }
}
