//! A program written against a release still compiles. `released/` lists each release's public
//! items; CONTRIBUTING.md says how to add a release.

use std::{collections::BTreeSet, fs, path::Path, process::Command};

use regex::{Captures, Regex};

const CRATES: [&str; 3] = ["nvshmem_sys", "symheap_kernels", "symheap"];

/// A listing shows only one name of a type, so the compiler checks that the old one is an alias.
const RENAMED: [(&str, &str); 1] = [("abi::Ledger", "abi::DeviceState")];
const _: fn(symheap_kernels::abi::Ledger) -> symheap_kernels::abi::DeviceState = |same| same;

/// New methods of released traits that have a default body, which a listing does not show.
const PROVIDED: [&str; 1] = ["Compiler::linked_programs("];

/// Each public item of `name` with its signature, and each trait that a public type implements.
fn listing(name: &str, rustdoc_json: &Path) -> String {
    let builder = public_api::Builder::from_rustdoc_json(rustdoc_json).omit_blanket_impls(true);
    let all = builder.build().expect("public-api must suit this rustdoc's JSON").to_string();
    // Other crates' items are shown by paths that may be private, and so may change.
    let paths = Regex::new(r"\b(\w+)(?:::[a-z_0-9]+)+::([A-Z])").unwrap();
    let all = paths.replace_all(&all, |path: &Captures| match &path[1] {
        own if own == name && !path[0].contains("::sealed") => path[0].to_owned(),
        other => format!("{other}::{}", &path[2]),
    });
    let unpromised = Regex::new(" !core::|core::(Freeze|UnsafeUnpin|StructuralPartialEq)").unwrap();
    let items = BTreeSet::from_iter(all.lines().filter(|item| !unpromised.is_match(item)));
    items.into_iter().flat_map(|item| [item, "\n"]).collect()
}

/// What could stop a program that was written against `released`.
fn breaks(released: &str, current: &str) -> Vec<String> {
    // A program may match every variant of these, name every field, or implement every method.
    let closed =
        Regex::new(r"(?m)^(?:#\[repr\S+ )?pub (enum|struct|trait) (\w+(?:::\w+)+)").unwrap();
    let members = closed.captures_iter(released).map(|item| match &item[1] {
        "trait" => format!("pub fn {}::", &item[2]),
        _ => format!("pub {}::", &item[2]),
    });
    let members: Vec<String> = members.collect();
    let [released, current] = [released, current].map(|text| BTreeSet::from_iter(text.lines()));
    let gone = released.difference(&current).map(|item| format!("gone: {item}"));
    let added = current.difference(&released);
    let added = added.filter(|item| members.iter().any(|start| item.starts_with(start)));
    let added = added.filter(|item| !PROVIDED.iter().any(|method| item.contains(method)));
    gone.chain(added.map(|item| format!("added: {item}"))).collect()
}

#[test]
fn every_released_item_is_as_it_was() {
    let (runtime, scratch) =
        (Path::new(env!("CARGO_MANIFEST_DIR")), Path::new(env!("CARGO_TARGET_TMPDIR")));
    let mut doc = Command::new(env!("CARGO"));
    doc.args(["doc", "--quiet", "--locked", "--no-deps", "--lib"]);
    doc.args(["-p", "nvshmem-sys", "-p", "symheap-kernels", "-p", "symheap"]);
    assert!(
        doc.env("RUSTDOC", runtime.join("../scripts/rustdoc-json")).status().unwrap().success()
    );

    for name in CRATES {
        let (current, file) =
            (listing(name, &scratch.join(format!("../doc/{name}.json"))), format!("{name}.txt"));
        fs::write(scratch.join(&file), &current).unwrap();
        for release in fs::read_dir(runtime.join("tests/released")).unwrap() {
            let path = release.unwrap().path().join(&file);
            let rename = |text: String, (old, new): &(&str, &str)| text.replace(old, new);
            let released = RENAMED.iter().fold(fs::read_to_string(&path).unwrap(), rename);
            assert_eq!(breaks(&released, &current), [""; 0], "against {}", path.display());
        }
    }
}

#[test]
fn a_changed_signature_and_a_new_member_of_a_closed_type_are_breaks() {
    let released = "pub enum a::Closed\n#[non_exhaustive] pub enum a::Open\npub trait a::T: Send\npub fn a::f(u8)\n";
    let with = |more: &str| breaks(released, &format!("{released}{more}"));
    assert_eq!(with("pub a::Open::New\npub fn a::Closed::new()"), [""; 0]);
    assert_eq!(with("pub a::Closed::New"), ["added: pub a::Closed::New"]);
    assert_eq!(with("pub fn a::T::new(&self)"), ["added: pub fn a::T::new(&self)"]);
    assert_eq!(breaks(released, &released.replace("u8", "u16")), ["gone: pub fn a::f(u8)"]);
}
