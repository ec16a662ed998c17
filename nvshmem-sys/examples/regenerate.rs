//! Prints `src/bindings.rs` for the given include folders. scripts/regenerate-bindings runs it.

/// Only names that NVSHMEM 3.4.5, the oldest supported release, exports: loading needs them all.
const FUNCTIONS: &[&str] = &[
    "nvshmem_(malloc|align|free|ptr|my_pe|n_pes|barrier_all|quiet)",
    "nvshmem_team_(my_pe|n_pes|translate_pe|destroy)",
    "nvshmemx_hostlib_(init_attr|finalize)",
    "nvshmemx_(init_status|get_uniqueid|set_attr_uniqueid_args|vendor_get_version_info|mc_ptr)",
    "nvshmemx_team_(init|get_uniqueid)",
    "nvshmemx_cumodule_(init|finalize)",
    "nvshmemx_(barrier_all|quiet)_on_stream",
    "nvshmemx_(float|half|bfloat16)_sum_reduce_on_stream",
];

const TYPES: &[&str] = &["nvshmem_team_id_t", "nvshmemx_init_status_t", "flags"];
const CONSTANTS: &[&str] = &["NVSHMEM_TEAM_CONFIG_MASK_.*"];

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let bindings = bindgen::builder()
        .header_contents("wrapper.hpp", "#include <nvshmem_host.h>")
        .clang_args(["-x", "c++", "-std=c++17"])
        .clang_args(std::env::args().skip(1).map(|folder| format!("-I{folder}")))
        .allowlist_function(FUNCTIONS.join("|"))
        .allowlist_type(TYPES.join("|"))
        .allowlist_var(CONSTANTS.join("|"))
        .opaque_type("__half|__nv_bfloat16")
        .with_codegen_config(
            bindgen::CodegenConfig::FUNCTIONS
                | bindgen::CodegenConfig::TYPES
                | bindgen::CodegenConfig::VARS,
        )
        .dynamic_library_name("Nvshmem")
        .dynamic_link_require_all(true)
        .prepend_enum_name(false)
        .derive_default(true)
        .generate_comments(false)
        .wrap_unsafe_ops(true)
        .generate()?;
    print!("{bindings}");
    Ok(())
}
