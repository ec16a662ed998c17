//! The header, the installed files, and the scenarios of `scenarios.c`.

mod support;

use std::{env, fs, os::unix::fs::symlink, path::Path, process::Command};

use support::{Workshop, built, succeed};

const CRATE: &str = env!("CARGO_MANIFEST_DIR");
const HEADER: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/include/symheap.h");

fn run(scenario: &str, ranks: usize) {
    let workshop = Workshop::new();
    symlink(built().join("libsymheap_c.so"), workshop.path("libsymheap.so.1")).unwrap();
    workshop.compile("scenarios.c", "scenarios", &["-l:libsymheap.so.1"]);
    assert_eq!(workshop.run("scenarios", scenario, ranks, &[]), "", "the library prints nothing");
}

#[test]
fn each_type_and_reduction_is_the_one_named() {
    run("arithmetic", 3);
}

#[test]
fn each_collective_moves_what_it_should() {
    run("collectives", 3);
}

#[test]
fn symmetric_and_registered_memory_is_used_and_released() {
    run("memory", 3);
}

#[test]
fn an_epilogue_gets_its_fields() {
    run("epilogue", 3);
}

#[test]
fn bad_arguments_and_stale_handles_are_refused_by_name() {
    run("refusals", 1);
}

#[test]
fn a_rank_that_skips_a_call_is_named_on_all() {
    run("skipped_call", 2);
}

#[test]
fn the_header_is_what_cbindgen_makes() {
    let config = cbindgen::Config::from_file(format!("{CRATE}/cbindgen.toml")).unwrap();
    let builder = cbindgen::Builder::new().with_config(config);
    let fresh = Path::new(env!("CARGO_TARGET_TMPDIR")).join("symheap.h");
    builder.with_src(format!("{CRATE}/src/lib.rs")).generate().unwrap().write_to_file(&fresh);
    let is_current = fs::read(HEADER).ok() == Some(fs::read(&fresh).unwrap());
    assert!(is_current, "the header is stale: cp {} {HEADER}", fresh.display());
}

/// Padding could hold rubbish, which a field that is added there would read.
#[test]
fn the_header_is_c99_and_cpp_and_has_no_padding() {
    for language in [["-xc", "-std=c99"], ["-xc++", "-std=c++11"]] {
        let strict = ["-fsyntax-only", "-pedantic", "-Wall", "-Wextra", "-Wpadded", "-Werror"];
        succeed(Command::new("cc").args(language).args(strict).arg(HEADER));
    }
}

#[test]
fn the_example_builds_against_the_installed_files_and_runs() {
    let script = r#"
        source "$1/../../scripts/lib.sh"
        "$root/scripts/install-c" elsewhere
        mv elsewhere prefix
        cp -r "$1/examples" example
        export PKG_CONFIG_PATH=$PWD/prefix/lib/pkgconfig
        pkg-config --modversion symheap
        local_mpirun

        mpicc -std=c99 example/sum.c $(pkg-config --cflags --libs symheap) -o sum
        LD_LIBRARY_PATH=$PWD/prefix/lib "${mpirun[@]}" -np 3 ./sum

        cmake -S example -B build -DCMAKE_PREFIX_PATH="$PWD/prefix" >&2
        cmake --build build >&2
        "${mpirun[@]}" -np 2 build/sum
    "#;
    let workshop = Workshop::new();
    let stdout = succeed(workshop.command("bash").args(["-ec", script, "bash", CRATE]));
    assert_eq!(stdout, format!("{}\n3 6 3\n2 4 1\n", env!("CARGO_PKG_VERSION")));
}
