//! How ranks on two hosts find each other. The hosts are namespaces.

use std::{
    env, fs,
    process::Command,
    thread,
    time::{Duration, Instant},
};

use symheap::{Backend, BarrierMode, Error, Runtime, SocketBootstrap, VerdictKind};

use crate::harness::{Folder, Run, SCRIPTS};

const QUICK: &str = "--method one_shot --iters 1 --verify-shapes 2 --verify-hang 6";

fn on_two_hosts(options: &str, flags: &str) -> Run {
    let script = format!("{SCRIPTS}/two-hosts");
    let mut launcher = vec![&*script, "-np", "4"];
    launcher.extend(options.split_whitespace());
    Folder::new().launch(&launcher, &format!("{QUICK} {flags}"))
}

/// The one message of a set-up that failed.
#[track_caller]
fn setup_error(run: &Run) -> &str {
    assert_eq!(run.stderr.matches("error:").count(), 1, "{}", run.stderr);
    run.ends(6, "setup_failed")["verdict"]["message"].as_str().unwrap()
}

#[test]
#[ignore = "needs network namespaces; scripts/test runs it where they may be created"]
fn two_hosts_of_one_name_are_told_apart() {
    let run = on_two_hosts("--same-name", "");
    let report = run.ends(0, "pass");
    assert_eq!(report["domains"], 2);
    assert_eq!(report["ranks"][3]["host"], "localhost#2");
}

#[test]
#[ignore = "needs network namespaces; scripts/test runs it where they may be created"]
fn two_hosts_reach_a_verdict_past_an_interface_that_leads_nowhere() {
    let run = on_two_hosts("--dead-end", "--inject stall:rank=2,call=1 --timeout 2");
    let verdict = &run.ends(3, "hang")["verdict"];
    assert_eq!((&verdict["kind"], &verdict["culprits"]), (&"not_issued".into(), &[2].into()));
}

#[test]
#[ignore = "needs network namespaces; scripts/test runs it where they may be created"]
fn two_hosts_follow_the_first_variable_that_is_set() {
    let wrong = "-x NCCL_SOCKET_IFNAME=lo";
    on_two_hosts(&format!("{wrong} -x NVSHMEM_BOOTSTRAP_UID_SOCK_IFNAME=^lo"), "").ends(0, "pass");
    let wrong = "-x NVSHMEM_BOOTSTRAP_UID_SOCK_IFNAME=lo";
    on_two_hosts(&format!("{wrong} -x SYMHEAP_SOCKET_IFNAME==eth0,link0"), "").ends(0, "pass");

    let run = on_two_hosts("-x NCCL_SOCKET_IFNAME=eth", "");
    let message = setup_error(&run);
    assert!(message.contains("NCCL_SOCKET_IFNAME=eth matches no network interface"), "{message}");
    assert!(message.contains("link0 (192.0.2.1), lo (127.0.0.1)"), "{message}");
}

#[test]
#[ignore = "needs network namespaces; scripts/test runs it where they may be created"]
fn two_hosts_on_a_wrong_interface_are_unreachable_and_not_dead() {
    for (setting, address, seconds) in [
        ("NVSHMEM_BOOTSTRAP_UID_SOCK_IFNAME=lo", "127.0.0.1", 9.0),
        ("SYMHEAP_SOCKET_IFNAME=ib", "198.51.100.2", 19.0),
    ] {
        let run = on_two_hosts(&format!("--dead-end -x {setting}"), "");
        let message = setup_error(&run);
        assert!(message.contains(&format!("rank 2 is unreachable at {address}:")), "{message}");
        assert!(message.contains(&format!("{setting} chose; set SYMHEAP_SOCKET_")), "{message}");
        assert!(run.report["elapsed_s"].as_f64().unwrap() < seconds, "{}", run.report);
    }
}

#[test]
#[ignore = "needs network namespaces; scripts/test runs it where they may be created"]
fn two_hosts_call_a_rank_dead_only_if_it_was_seen_to_end() {
    // Rank 4 listens where its neighbours reach it, but the first host does not.
    let folder = Folder::new();
    let hide = r#"[ "$OMPI_COMM_WORLD_RANK" != 4 ] || export SYMHEAP_SOCKET_IFNAME=lo; exec "$@""#;
    let launcher = [&*format!("{SCRIPTS}/two-hosts"), "-np", "6", "sh", "-c", hide, "sh"];
    let plant = |fault| {
        folder.launch(&launcher, &format!("{QUICK} --timeout 6 --inject {fault}:rank=4,call=1"))
    };

    // This run also compiles the kernels, a wait in which rank 4 could call rank 0 by itself.
    let verdict = &plant("kill").report["verdict"];
    assert_eq!((&verdict["kind"], &verdict["culprits"]), (&"died".into(), &[4].into()));

    let run = plant("stall");
    let verdict = &run.ends(3, "hang")["verdict"];
    assert_eq!((&verdict["kind"], &verdict["culprits"]), (&"unreachable".into(), &[4].into()));
    assert!(run.stderr.contains("rank 4 is unreachable at 127.0.0.1:"), "{}", run.stderr);
}

#[test]
#[ignore = "needs network namespaces; scripts/test runs it where they may be created"]
fn two_hosts_that_lose_each_other_tell_one_story() {
    // The link comes back, so that the second host's console gets through and the job can end. By
    // then mpirun has killed the first rank's process group.
    let cut = r#"[ "$OMPI_COMM_WORLD_RANK" != 0 ] || setsid sh -c '
            until grep -qs "calls_checked.: [1-9]" report.json; do [ -d "$PWD" ] || exit; sleep 0.05; done
            ip link set link0 down; sleep 3; ip link set link0 up
        ' >/dev/null 2>&1 &
        exec "$@""#;
    let launcher = [&*format!("{SCRIPTS}/two-hosts"), "-np", "2", "sh", "-c", cut, "sh"];
    let run = Folder::new().launch(&launcher, &format!("{QUICK} --duration 100 --timeout 2"));
    let culprit = run.ends(3, "hang")["verdict"]["culprits"][0].as_u64().unwrap();
    run.blames("unresponsive", &[culprit as usize]);
}

/// This test starts itself as the ranks.
#[test]
#[ignore = "needs network namespaces; scripts/test runs it where they may be created"]
fn two_hosts_of_one_name_meet_over_sockets_and_notice_a_departure() {
    if let Ok(rank) = env::var("OMPI_COMM_WORLD_RANK") {
        return leave_or_wait(rank.parse().unwrap()).unwrap();
    }
    let folder = Folder::new();
    let output = Command::new(format!("{SCRIPTS}/two-hosts"))
        .args(["-np", "4", "--same-name"])
        .arg(env::current_exe().unwrap())
        .args(["--ignored", "--exact", thread::current().name().unwrap()])
        .current_dir(folder.path(""))
        .output()
        .unwrap();
    let stdout = String::from_utf8_lossy(&output.stdout);
    assert_eq!(stdout.matches("1 passed").count(), 4, "{output:?}");
}

/// Rank 2, to whose host the watchdog of rank 0 has never connected, leaves before a barrier.
fn leave_or_wait(rank: usize) -> symheap::Result<()> {
    let bootstrap = SocketBootstrap::connect(rank, all_gather_through_files(rank, 4))?;
    let builder = Runtime::builder().backend(Backend::Sim).timeout(Duration::from_secs(2));
    let runtime = builder.init(bootstrap)?;
    let (communicator, stream) = (runtime.world().communicator().create()?, runtime.stream()?);
    communicator.prepare_collectives(&[])?;
    if rank == 2 {
        runtime.abandon();
        return Ok(());
    }
    communicator.barrier(BarrierMode::Hybrid, &stream)?;
    let outcome = communicator.synchronize(&stream);
    let Err(Error::Verdict(verdict)) = outcome else { panic!("{outcome:?}") };
    assert_eq!((verdict.kind, verdict.culprits), (VerdictKind::Died, vec![2]));
    Ok(())
}

fn all_gather_through_files(
    rank: usize,
    ranks: usize,
) -> impl FnMut(&[u8]) -> symheap::Result<Vec<Vec<u8>>> {
    let mut round = 0;
    move |own| {
        round += 1;
        fs::write(rank.to_string(), own).unwrap();
        fs::rename(rank.to_string(), format!("{round}-{rank}")).unwrap();
        let start = Instant::now();
        let value_of = |other| loop {
            match fs::read(format!("{round}-{other}")) {
                Ok(value) => break value,
                Err(_) if start.elapsed().as_secs() < 60 => thread::sleep(Duration::from_millis(5)),
                Err(error) => panic!("rank {other} never came: {error}"),
            }
        };
        Ok((0..ranks).map(value_of).collect())
    }
}
