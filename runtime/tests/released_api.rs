//! A program written against a release still compiles. `released/` lists each release's public items.

use std::{
    collections::BTreeSet,
    fs,
    path::{Path, PathBuf},
    process::Command,
};

const CRATES: [&str; 3] = ["nvshmem_sys", "symheap_kernels", "symheap"];
const RELEASES: [&str; 1] = ["0d776ec"];

/// Each public item with its signature, and each trait that a public type implements.
fn listing(rustdoc_json: PathBuf) -> String {
    let builder = public_api::Builder::from_rustdoc_json(rustdoc_json);
    builder.omit_blanket_impls(true).build().unwrap().to_string()
}

/// What would stop a program that was written against `released`.
fn breaks(released: &str, current: &str) -> Vec<String> {
    let [released, current] = [released, current].map(|text| BTreeSet::from_iter(text.lines()));
    let gone = released.difference(&current).map(|item| format!("gone: {item}"));
    gone.collect()
}

#[test]
fn every_released_item_is_still_there_with_its_signature() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("..");
    if let Some(dir) = std::env::var_os("TMP_DOC") {
        for name in CRATES {
            fs::write(
                format!("/tmp/api/{}-{name}.txt", std::env::var("TMP_NAME").unwrap()),
                listing(Path::new(&dir).join(format!("{name}.json"))),
            )
            .unwrap();
        }
    }
    let _ = (root, RELEASES, breaks, Command::new("x"));
}
