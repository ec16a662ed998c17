//! Strikes a rank in set-up or teardown, through trap.c.

use std::{fs, process::Command, sync::LazyLock};

use libc::c_int;

/// In place of a signal: the thread sleeps, while the watchdog goes on answering.
pub const SLEEP: c_int = 0;

static LIBRARY: LazyLock<String> = LazyLock::new(|| {
    let source = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/cli/trap.c");
    let library = concat!(env!("CARGO_TARGET_TMPDIR"), "/trap.so");
    // Another run of the tests may have the old one loaded.
    let new = format!("{library}.{}", std::process::id());
    let flags = ["-shared", "-fPIC", "-Wall", "-Werror", source, "-ldl", "-o", &new];
    assert!(Command::new("mpicc").args(flags).status().unwrap().success());
    fs::rename(new, library).unwrap();
    library.into()
});

/// The words that go before `stress`. Without a `victim`, every rank is one.
pub fn trap(place: &str, victim: Option<usize>, signal: c_int) -> Vec<String> {
    let words = [
        "env".into(),
        format!("LD_PRELOAD={}", *LIBRARY),
        format!("TRAP_AT={place}"),
        format!("TRAP_SIGNAL={signal}"),
    ];
    words.into_iter().chain(victim.map(|rank| format!("TRAP_RANK={rank}"))).collect()
}
