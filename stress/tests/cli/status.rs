//! `stress status`, on a job that hangs.

use std::{
    fs,
    io::{self, Read, Write},
    os::{
        linux::net::SocketAddrExt,
        unix::net::{SocketAddr, UnixStream},
    },
    thread,
    time::{Duration, Instant},
};

use serde_json::{Value, json};

use crate::harness::{Folder, Run};

/// Asks until each rank's state, call and `waits_for` are as `expected`, since a busy machine may keep any
/// rank from one answer.
fn await_status(pid: &str, expected: &Value) -> Run {
    let start = Instant::now();
    loop {
        let run = Folder::new().stress(1, &format!("status {pid}"));
        let ranks = run.report["ranks"].as_array().into_iter().flatten();
        if Value::from_iter(ranks.map(|own| json!([own["state"], own["call"], own["waits_for"]])))
            == *expected
        {
            return run;
        }
        assert!(start.elapsed() < Duration::from_secs(120), "never {expected}: {run}");
        thread::sleep(Duration::from_millis(200));
    }
}

/// What the socket of process `pid` sends to a thread that has the id of `user`.
fn answer_to(user: libc::uid_t, pid: &str) -> Vec<u8> {
    let sockets = String::from_utf8_lossy(&fs::read("/proc/net/unix").unwrap()).into_owned();
    let mut names = sockets.lines().filter_map(|line| Some(line.split_once(" @")?.1));
    let name = names.find(|own| own.starts_with("symheap-") && own.ends_with(&format!("/{pid}")));
    let address = SocketAddr::from_abstract_name(name.unwrap()).unwrap();
    let ask = move || {
        // SAFETY: the bare system call changes only this thread, which then ends.
        assert_eq!(unsafe { libc::syscall(libc::SYS_setresuid, -1, user, -1) }, 0);
        let mut answer = Vec::new();
        UnixStream::connect_addr(&address).unwrap().read_to_end(&mut answer).unwrap();
        answer
    };
    thread::spawn(ask).join().unwrap()
}

fn assert_closed_to_other_users(pid: &str) {
    const NOBODY: libc::uid_t = 65_534;
    // SAFETY: `geteuid` has no preconditions.
    if unsafe { libc::geteuid() } != 0 {
        let notice = "NOT RUN: the check that status is closed to other users, which needs root\n";
        // The harness would swallow `eprintln!`.
        return io::stderr().write_all(notice.as_bytes()).unwrap();
    }
    assert_eq!([0, NOBODY].map(|user| answer_to(user, pid).is_empty()), [false, true]);
}

#[test]
fn it_shows_who_waits_for_whom_and_who_does_not_answer() {
    let folder = Folder::new();
    let note_ids = r#"echo -n $$ >rank$OMPI_COMM_WORLD_RANK; echo -n $PPID >launcher$OMPI_COMM_WORLD_RANK; exec "$@""#;
    let wrapper = ["bash", "-c", note_ids, "bash"].map(String::from);
    let flags = "--method two_shot --verify-hang 0 --timeout 280 --inject stall:rank=1,call=3";
    let id = |name| fs::read_to_string(folder.path(name)).unwrap_or_default();
    let look = || {
        let waiting = json!(["waiting", 3, [1]]);
        let run = await_status(&id("launcher2"), &json!([waiting, ["idle", 2, []], waiting]));
        let ranks = &run.report["ranks"];
        assert_eq!((run.code, &ranks[2]["rank"]), (0, &json!(2)));
        assert!(ranks[2]["host"].is_string());
        run.prints("The waits lead to rank 1");
        assert_closed_to_other_users(&id("rank2"));

        // The first rank to be asked is the one that cannot answer.
        folder.ranks()[0].signal(libc::SIGSTOP);
        let others = json!([["unresponsive", null, []], ["idle", 2, []], ["waiting", 3, [0, 1]]]);
        await_status(&id("rank0"), &others);
        assert_eq!(folder.report()["verdict"], json!(null), "asking has changed nothing");
        folder.ranks()[0].signal(libc::SIGCONT);
        folder.ranks()[1].signal(libc::SIGKILL);
    };
    let has_started = || !id("launcher2").is_empty() && !id("rank0").is_empty();
    folder.meddle_with(|| folder.stress_under(3, &wrapper, flags), has_started, look);
}

#[test]
fn a_process_that_is_in_no_job_is_named() {
    Folder::new().stress(1, "status 4294967295").is_refused("process 4294967295 is no rank");
}
