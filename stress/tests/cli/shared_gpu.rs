//! scripts/shared-gpu, against a stand-in for the MPS daemon.

use std::{
    env, fs,
    io::Read,
    os::unix::fs::PermissionsExt,
    process::{Command, Stdio},
    thread,
    time::Duration,
};

use crate::harness::{Folder, SCRIPTS};

/// A time limit signals the whole group, and the wrappers in it pass the signal on again.
#[test]
fn the_daemon_is_stopped_however_many_signals_come() {
    let folder = Folder::new();
    let (control, told) = (folder.path("nvidia-cuda-mps-control"), folder.path("told"));
    fs::write(&control, "#!/bin/sh\n[ \"$1\" = -d ] || cat >\"$TOLD\"\n").unwrap();
    fs::set_permissions(&control, fs::Permissions::from_mode(0o755)).unwrap();
    let path = format!("{}:{}", folder.path("").display(), env::var("PATH").unwrap());

    for _ in 0..15 {
        fs::write(&told, "").unwrap();
        let mut script = Command::new(format!("{SCRIPTS}/shared-gpu"))
            .args(["-np", "2", "sh", "-c", "echo; exec sleep 60"])
            .env("PATH", &path)
            .env("TOLD", &told)
            .stdout(Stdio::piped())
            .stderr(Stdio::null())
            .spawn()
            .unwrap();
        script.stdout.take().unwrap().read_exact(&mut [0]).unwrap();
        for _ in 0..60 {
            // SAFETY: the child has not been reaped, so the id is still its own.
            unsafe { libc::kill(script.id() as i32, libc::SIGTERM) };
            thread::sleep(Duration::from_micros(20));
        }
        script.wait().unwrap();
        assert!(fs::read_to_string(&told).unwrap().starts_with("quit"));
    }
}
