//! Imports run one way. docs/architecture.md says what each layer is for.

use std::{
    collections::BTreeSet,
    fs,
    path::{Path, PathBuf},
};

use proc_macro2::{Delimiter, TokenStream, TokenTree};
use walkdir::WalkDir;

/// A module's or an item's path from the root of its crate.
type Name = Vec<String>;

/// Who imports what.
type Imports = BTreeSet<(Name, Name)>;

fn name(path: &str) -> Name {
    path.split("::").filter(|part| !part.is_empty()).map(String::from).collect()
}

/// Each file under `folder` with one of the `extensions`, by its path from there, and its text.
fn files(folder: &str, extensions: &[&str]) -> Vec<(PathBuf, String)> {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(folder);
    let paths = WalkDir::new(&root).into_iter().map(|entry| entry.unwrap().into_path());
    let paths =
        paths.filter(|path| extensions.iter().any(|own| path.extension() == Some(own.as_ref())));
    paths
        .map(|path| (path.strip_prefix(&root).unwrap().into(), fs::read_to_string(path).unwrap()))
        .collect()
}

fn imports_of(folder: &str) -> Imports {
    let mut imports = Imports::new();
    for (path, text) in files(folder, &["rs"]) {
        let mut module = name(&path.with_extension("").to_str().unwrap().replace('/', "::"));
        module.pop_if(|last| ["mod", "lib", "main"].contains(&last.as_str()));
        scan(text.parse().unwrap(), &module, &mut imports);
    }
    imports
}

/// Finds every path that starts with `crate` or `super`, in a `use` or anywhere else.
fn scan(code: TokenStream, module: &Name, imports: &mut Imports) {
    let tokens: Vec<TokenTree> = code.into_iter().collect();
    for (at, token) in tokens.iter().enumerate() {
        let before = |back: usize| at.checked_sub(back).map(|at| tokens[at].to_string());
        let goes_on = before(1).as_deref() == Some(":") && before(2).as_deref() == Some(":");
        let starts_path =
            !goes_on && tokens.get(at + 1).is_some_and(|next| next.to_string() == ":");
        match token {
            TokenTree::Ident(word) if (word == "crate" || word == "super") && starts_path => {
                let found = resolve(&tokens[at..], module.clone());
                imports.extend(found.into_iter().map(|item| (module.clone(), item)));
            }
            TokenTree::Group(body) if before(2).as_deref() == Some("mod") => {
                scan(body.stream(), &[module.clone(), name(&before(1).unwrap())].concat(), imports);
            }
            TokenTree::Group(body) if !goes_on => scan(body.stream(), module, imports),
            _ => {}
        }
    }
}

/// All that the path or `use` tree at the start of `tokens` names, seen from `within`.
fn resolve(tokens: &[TokenTree], mut within: Name) -> Vec<Name> {
    match &tokens[0] {
        TokenTree::Group(list) if list.delimiter() == Delimiter::Brace => {
            let list: Vec<TokenTree> = list.stream().into_iter().collect();
            let trees =
                list.split(|token| token.to_string() == ",").filter(|tree| !tree.is_empty());
            return trees.flat_map(|tree| resolve(tree, within.clone())).collect();
        }
        token => match token.to_string().as_str() {
            "crate" => within.clear(),
            "super" => drop(within.pop()),
            "self" => {}
            part => within.push(part.into()),
        },
    }
    match tokens {
        [_, first, second, rest @ ..] if format!("{first}{second}") == "::" => {
            resolve(rest, within)
        }
        _ => vec![within],
    }
}

/// Each child of `parent` that imports from another, or from `parent` itself, and the name after
/// `parent` in what it imports.
fn among_children(imports: &Imports, parent: &str) -> BTreeSet<(String, String)> {
    let child = |of: &Name| of.strip_prefix(&name(parent)[..])?.first().cloned();
    let pairs = imports.iter().filter_map(|(module, item)| child(module).zip(child(item)));
    pairs.filter(|(from, to)| from != to).collect()
}

/// Those of `pairs` that import something other than an earlier one of `layers`.
fn against_the_order(pairs: &BTreeSet<(String, String)>, layers: &str) -> Vec<String> {
    assert!(!pairs.is_empty(), "no imports were found");
    let level = |module: &String| layers.split_whitespace().position(|layer| layer == module);
    let is_downward = |from, to| level(from).zip(level(to)).is_some_and(|(from, to)| from > to);
    let upward = pairs.iter().filter(|(from, to)| !is_downward(from, to));
    upward.map(|(from, to)| format!("{from} imports {to}")).collect()
}

#[track_caller]
fn assert_layers(folder: &str, parent: &str, layers: &str) {
    assert_eq!(against_the_order(&among_children(&imports_of(folder), parent), layers), [""; 0]);
}

#[test]
fn the_runtime_imports_one_way() {
    assert_layers(
        "runtime/src",
        "",
        "types process plan bootstrap backend watch context group memory stream collective runtime testing tests",
    );
}

#[test]
fn the_simulator_imports_one_way() {
    assert_layers(
        "runtime/src",
        "backend::sim",
        "abi model traffic switch memory network machine lane block scheduler queue heap device hostile",
    );
    assert_layers(
        "runtime/src",
        "backend::sim::hostile",
        "clocks races stages memory world schedule rendezvous",
    );
}

#[test]
fn stress_imports_one_way_and_no_command_imports_another() {
    assert_layers("stress/src", "", "support oracle libraries timing commands cli");
    assert_eq!(among_children(&imports_of("stress/src"), "commands"), BTreeSet::new());
}

#[test]
fn the_kernels_crate_imports_one_way() {
    assert_layers(
        "kernels/src",
        "",
        "abi dtype fabric locate error includes program description template reduction table epilogue spec collective compiler cache",
    );
}

#[test]
fn the_kernels_folders_include_one_way() {
    let top = |path: &str| path.split('/').next().unwrap().to_owned();
    let mut pairs = BTreeSet::new();
    for (path, text) in files("kernels/cuda", &["cuh"]) {
        let included = text.lines().filter_map(|line| line.strip_prefix("#include \""));
        pairs.extend(included.map(|other| (top(path.to_str().unwrap()), top(other))));
    }
    pairs.retain(|(from, to)| from != to);
    let layers = "arch prims epilogue all_reduce all_gather reduce_scatter rooted all_to_all transfer barrier self_test stream fast_path symheap.cuh";
    assert_eq!(against_the_order(&pairs, layers), [""; 0]);
}

#[test]
fn an_import_upward_or_through_the_root_is_found_however_it_is_written() {
    let faults = |code: &str| {
        let mut imports = Imports::new();
        scan(code.parse().unwrap(), &name("middle::file"), &mut imports);
        against_the_order(&among_children(&imports, ""), "low middle high")
    };
    assert_eq!(faults("use crate::{low::{A, B}}; mod tests { use super::super::C; }"), [""; 0]);
    assert_eq!(faults("use crate::{low::A, Reexport};"), ["middle imports Reexport"]);
    for code in [
        "use crate::{low::A, high::{self, B}};",
        "use super::{super::high::B, C};",
        "fn f(x: crate::high::B) {}",
        "fn f() { assert!(crate::high::g()) }",
    ] {
        assert_eq!(faults(code), ["middle imports high"], "{code}");
    }
}
