//! Raw bindings to NVSHMEM's host library, loaded at run time.
//!
//! The bindings are bindgen's, from the Apache-2.0 headers of NVSHMEM 3.9.1, and hold only names
//! that 3.4.5 exports too. This file adds what bindgen drops: the initialiser macros.
//!
//! Never drop an [`Nvshmem`] that has been initialised: the library registers exit handlers.

#[allow(missing_docs, non_camel_case_types, non_snake_case, non_upper_case_globals)]
#[allow(clippy::all, clippy::undocumented_unsafe_blocks)]
#[rustfmt::skip]
mod bindings;

pub use bindings::*;

/// The oldest release whose ABI these bindings fit, as (major, minor).
pub const OLDEST_SUPPORTED: (i32, i32) = (3, 4);

/// The first field of each of NVSHMEM's versioned structs.
const fn version_tag<T>(generation: i32) -> i32 {
    (generation << 16) + size_of::<T>() as i32
}

impl nvshmemx_uniqueid_t {
    /// `NVSHMEMX_UNIQUEID_INITIALIZER`.
    pub fn initializer() -> Self {
        Self { version: version_tag::<Self>(1), ..Self::default() }
    }
}

impl nvshmemx_init_attr_t {
    /// `NVSHMEMX_INIT_ATTR_INITIALIZER` in its first generation, which every release accepts.
    pub fn initializer() -> Self {
        let mut attributes = Self { version: version_tag::<Self>(1), ..Self::default() };
        attributes.args.version = version_tag::<nvshmemx_init_args_t>(1);
        attributes.args.uid_args.version = version_tag::<nvshmemx_uniqueid_args_t>(1);
        attributes.args.uid_args.myrank = -1;
        attributes.args.uid_args.nranks = -1;
        attributes
    }
}

impl nvshmem_team_config_t {
    /// `NVSHMEM_TEAM_CONFIG_INITIALIZER`.
    pub fn initializer() -> Self {
        let version = version_tag::<Self>(2);
        Self { version, num_contexts: -1, uniqueid: u64::MAX, ..Self::default() }
    }
}
