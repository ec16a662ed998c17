//! The processes of a job that a test has started in its own folder, seen from outside.

use std::{
    fs, panic, thread,
    time::{Duration, Instant},
};

use libc::{SIGCONT, SIGSTOP, c_int, pid_t};
use serde_json::Value;

use crate::harness::{Folder, Run};

/// Kernels may have to be compiled first.
const START_TIME: Duration = Duration::from_secs(120);

pub struct Process {
    pub rank: usize,
    pub is_stopped: bool,
    id: pid_t,
}

impl Process {
    pub fn signal(&self, signal: c_int) {
        // SAFETY: `kill` has no preconditions.
        assert_eq!(unsafe { libc::kill(self.id, signal) }, 0, "rank {} has ended", self.rank);
    }
}

impl Folder {
    /// The ranks that run here, ascending.
    pub fn ranks(&self) -> Vec<Process> {
        let process = |entry: fs::DirEntry| {
            let read = |name| fs::read_to_string(entry.path().join(name)).ok();
            fs::read_link(entry.path().join("cwd")).ok().filter(|cwd| *cwd == self.path(""))?;
            let stat = read("stat").filter(|stat| stat.contains("(stress)"))?;
            // A rank's child looks like it until it has become the compiler.
            let parent = stat.rsplit_once(") ")?.1.split(' ').nth(1)?;
            fs::read_to_string(format!("/proc/{parent}/comm"))
                .ok()
                .filter(|name| name != "stress\n")?;
            let environment = fs::read(entry.path().join("environ")).ok()?;
            let environment = String::from_utf8_lossy(&environment);
            let mut pairs = environment.split('\0');
            Some(Process {
                rank: pairs
                    .find_map(|own| own.strip_prefix("OMPI_COMM_WORLD_RANK="))?
                    .parse()
                    .ok()?,
                is_stopped: stat.contains("(stress) T"),
                id: entry.file_name().to_str()?.parse().ok()?,
            })
        };
        let mut ranks =
            Vec::from_iter(fs::read_dir("/proc").unwrap().flatten().filter_map(process));
        ranks.sort_by_key(|process| process.rank);
        ranks
    }

    /// Runs `job`, and `meddle` as soon as `is_time` holds. No rank may outlive the job.
    pub fn meddle_with(
        &self,
        job: impl FnOnce() -> Run + Send,
        is_time: impl Fn() -> bool,
        meddle: impl FnOnce(),
    ) -> Run {
        let run = thread::scope(|scope| {
            let job = scope.spawn(job);
            eventually("the job gets there", START_TIME, || is_time() || job.is_finished());
            if job.is_finished() {
                panic!("the job ended too early: {}", job.join().unwrap().stderr);
            }
            meddle();
            job.join().unwrap_or_else(|cause| panic::resume_unwind(cause))
        });
        self.assert_no_rank_is_left();
        run
    }

    pub fn has_checked_calls(&self) -> bool {
        self.report()["calls_checked"].as_u64() > Some(0)
    }

    pub fn await_report(&self, holds: impl Fn(&Value) -> bool) {
        eventually("the report changes", START_TIME, || holds(&self.report()));
    }

    /// As `scontrol suspend` and `resume` do. Hosts get those orders a moment apart.
    pub fn suspend_ranks(&self, duration: Duration) {
        let ranks = self.ranks();
        assert!(!ranks.is_empty());
        for (signal, then) in [(SIGSTOP, duration), (SIGCONT, Duration::ZERO)] {
            for rank in &ranks {
                rank.signal(signal);
                thread::sleep(Duration::from_millis(5));
            }
            thread::sleep(then);
        }
    }

    pub fn assert_no_rank_is_left(&self) {
        eventually("all ranks end", Duration::from_secs(10), || self.ranks().is_empty());
    }
}

fn eventually(what: &str, limit: Duration, mut holds: impl FnMut() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < limit, "{what}: not within {limit:?}");
        thread::sleep(Duration::from_millis(20));
    }
}
