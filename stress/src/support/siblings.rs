//! What `/proc` tells of the launcher on this host, and of the ranks that it started here.

use std::{
    fs, iter,
    os::unix::process::parent_id,
    time::{Duration, SystemTime},
};

use super::launcher::Launch;

/// Places in a process's `stat`, counted from the first after its name.
const STATE: usize = 0;
const PARENT: usize = 1;
const START_TICKS: usize = 19;

/// The ranks that have this one's parent, ascending.
#[derive(Default)]
pub struct Siblings {
    pub running: Vec<usize>,
    pub stopped: Vec<usize>,
}

impl Siblings {
    pub fn now(launch: &Launch) -> Self {
        let parent = parent_id().to_string();
        let sibling = |entry: fs::DirEntry| {
            let process = entry.file_name().to_str()?.parse().ok()?;
            let stat = stat(process).filter(|stat| stat[PARENT] == parent)?;
            let environment = fs::read(entry.path().join("environ")).ok()?;
            let rank = launch.rank_in(&String::from_utf8_lossy(&environment))?;
            Some((rank, stat[STATE].eq_ignore_ascii_case("t")))
        };
        let processes = fs::read_dir("/proc").into_iter().flatten().flatten();
        let mut found: Vec<(usize, bool)> = processes.filter_map(sibling).collect();
        found.sort_unstable();
        let mut siblings = Self::default();
        for (rank, is_stopped) in found {
            if is_stopped { &mut siblings.stopped } else { &mut siblings.running }.push(rank);
        }
        siblings
    }
}

/// When this process's parent started. A rank may itself be long in coming.
pub fn launch_time() -> Option<SystemTime> {
    let ticks: f64 = stat(parent_id())?[START_TICKS].parse().ok()?;
    let uptime: f64 = fs::read_to_string("/proc/uptime").ok()?.split(' ').next()?.parse().ok()?;
    // SAFETY: `sysconf` has no preconditions.
    let age = uptime - ticks / unsafe { libc::sysconf(libc::_SC_CLK_TCK) } as f64;
    SystemTime::now().checked_sub(Duration::try_from_secs_f64(age).ok()?)
}

/// The parent of `process`, that one's parent, and so on.
pub fn ancestors(process: u32) -> impl Iterator<Item = u32> {
    iter::successors(Some(process), |&child| stat(child)?[PARENT].parse().ok()).skip(1)
}

fn stat(process: u32) -> Option<Vec<String>> {
    let text = fs::read_to_string(format!("/proc/{process}/stat")).ok()?;
    let fields = Vec::from_iter(text.rsplit_once(')')?.1.split_whitespace().map(String::from));
    (fields.len() > START_TICKS).then_some(fields)
}
