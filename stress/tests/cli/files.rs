//! What becomes of the files that `stress` is given.

use std::{
    fs::{self, Permissions},
    os::unix::fs::{MetadataExt, PermissionsExt, symlink},
};

use crate::harness::{Folder, Run};

/// Runs one rank, after a shell has run `setup`.
fn after(folder: &Folder, setup: &str, flags: &str) -> Run {
    folder.launch(&["sh", "-c", &format!(r#"{setup}; "$0" "$@"; exit $?"#)], flags)
}

fn with_a_report() -> Folder {
    let folder = Folder::new();
    fs::write(folder.path("a.json"), r#"{"schema": 1, "status": "pass"}"#).unwrap();
    folder
}

#[test]
fn no_output_may_be_another_named_file_however_it_is_spelt() {
    let folder = Folder::new();
    // The harness names the second as the default tuning table.
    let kept = ["in", "no-tuning.toml"];
    kept.iter().for_each(|name| fs::write(folder.path(name), name).unwrap());
    fs::create_dir(folder.path("sub")).unwrap();
    fs::hard_link(folder.path("in"), folder.path("hard")).unwrap();
    for (target, link) in [("in", "soft"), ("new", "dangling"), ("..", "sub/up")] {
        symlink(target, folder.path(link)).unwrap();
    }
    let before = folder.files();
    for flags in [
        "apply --input in --output out --json in",
        "apply --input in --output out --junit sub/../in",
        "apply --input soft --output out --json in",
        "apply --input in --output hard",
        "apply --input in --output new --json sub/up/new",
        "sweep --output-file in --json soft",
        "sweep --output-file dangling --junit new",
        "sweep --output-file new --json new.json",
        "tune --output in --json hard",
        "tune --output gone/../in --junit in",
        "check --tuning in --json ./in",
        "barrier --json no-tuning.toml",
        "all-gather --json new --junit ./new",
        "bench --profile new --json new",
        "bench --profile in --tuning soft",
        "report in --html new --json hard",
        "report hard --baseline new --junit dangling",
    ] {
        folder.stress(1, flags).is_refused("which would be lost");
        assert_eq!(folder.files(), before, "{flags}");
        assert_eq!(kept.map(|name| fs::read_to_string(folder.path(name)).unwrap()), kept);
    }
    assert_eq!(Folder::new().stress(1, "info --json /dev/null --junit /dev/null").code, 0);
}

#[test]
fn a_full_disk_is_no_bad_usage() {
    // The shell's limit, in blocks of 512 bytes, makes larger writes fail as on a full disk.
    for (blocks, flags, cause) in [
        (0, "info", "cannot write report.json: File too large"),
        (1, "report a.json --html page.html", "cannot write page.html: File too large"),
        (1, "report a.json --html /dev/full", "cannot write /dev/full: No space left"),
    ] {
        let run = after(&with_a_report(), &format!("trap '' XFSZ; ulimit -f {blocks}"), flags);
        assert_eq!((run.code, run.stderr.matches(cause).count()), (6, 1), "{}", run.stderr);
    }
    assert_eq!(after(&Folder::new(), "exec >/dev/full", "completions bash").code, 6);
}

#[test]
fn a_process_that_is_killed_as_it_writes_leaves_only_the_old_file() {
    let folder = with_a_report();
    fs::write(folder.path("page.html"), "old").unwrap();
    let run = after(&folder, "ulimit -c 0; ulimit -f 1", "report a.json --html page.html");
    assert_eq!(run.code, 128 + libc::SIGXFSZ, "{}", run.stderr);
    assert_eq!(folder.files(), ["a.json", "page.html"]);
    assert_eq!(fs::read_to_string(folder.path("page.html")).unwrap(), "old");
}

#[test]
fn the_umask_decides_who_can_read_new_files_and_replaced_ones_keep_their_mode() {
    let folder = Folder::new();
    after(&folder, "umask 002; export SYMHEAP_CACHE_DIR=$PWD/cache", "info").ends(0, "pass");
    let mode = |path: &std::path::Path| path.metadata().unwrap().mode() & 0o777;
    let kernels = fs::read_dir(folder.path("cache")).unwrap();
    let modes: Vec<_> = kernels.map(|entry| mode(&entry.unwrap().path())).collect();
    assert!(!modes.is_empty() && modes.iter().all(|&mode| mode == 0o664), "{modes:?}");
    assert_eq!(mode(&folder.path("report.json")), 0o664);

    let folder = with_a_report();
    fs::write(folder.path("page.html"), "old").unwrap();
    fs::set_permissions(folder.path("page.html"), Permissions::from_mode(0o600)).unwrap();
    assert_eq!(after(&folder, "umask 002", "report a.json --html page.html").code, 0);
    assert_eq!(mode(&folder.path("page.html")), 0o600);
}
