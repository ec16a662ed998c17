//! The ranks that the launcher started.

use std::{
    thread,
    time::{Duration, Instant},
};

use symheap::{Bootstrap, MpiBootstrap, Runtime, RuntimeBuilder, ThreadBootstrap};

use super::{
    console::Console,
    failure::Status,
    launcher::{Launch, is_first_rank, is_launched},
};

/// The runtime takes channels from the bottom.
const ROLL_CALL_CHANNEL: u16 = 32_767;
const ROLL_CALL_TIME: Duration = Duration::from_millis(1500);
const REPORTER_GRACE: Duration = Duration::from_secs(5);
const LEAVING_TIME: Duration = Duration::from_secs(120);

/// Without a launcher MPI is left alone, which saves its daemon.
#[derive(Clone)]
pub struct Job(Option<MpiBootstrap>);

impl Job {
    pub fn join() -> symheap::Result<Self> {
        is_launched().then(MpiBootstrap::new).transpose().map(Self)
    }

    pub fn rank(&self) -> usize {
        self.0.as_ref().map_or(0, Bootstrap::rank)
    }

    pub fn size(&self) -> usize {
        self.0.as_ref().map_or(1, Bootstrap::world_size)
    }

    /// The launch, if it started other processes that MPI has not joined this one to.
    pub fn broken_launch(&self) -> Option<&'static Launch> {
        Launch::own().filter(|launch| self.size() == 1 && launch.has_others())
    }

    pub fn mpi(&self) -> Option<MpiBootstrap> {
        self.0.clone()
    }

    pub fn start(&self, builder: RuntimeBuilder) -> symheap::Result<Runtime> {
        match &self.0 {
            Some(mpi) => builder.init(mpi.clone()),
            None => builder.init(ThreadBootstrap::alone()),
        }
    }

    /// The ranks that call this at about the same time, ascending.
    pub fn roll_call(&self) -> Vec<usize> {
        let Some(mpi) = &self.0 else { return vec![0] };
        let mut absent: Vec<usize> = (0..self.size()).filter(|&rank| rank != self.rank()).collect();
        for &rank in &absent {
            let _ = mpi.send(rank, ROLL_CALL_CHANNEL, &[1]);
        }
        let start = Instant::now();
        while !absent.is_empty() && start.elapsed() < ROLL_CALL_TIME {
            thread::sleep(Duration::from_millis(2));
            let _ = mpi.try_flush();
            absent.retain(|&rank| !matches!(mpi.try_receive(rank, ROLL_CALL_CHANNEL), Ok(Some(_))));
        }
        (0..self.size()).filter(|rank| !absent.contains(rank)).collect()
    }

    /// Waits for all ranks. The watchdog is gone by now, so this has a deadline of its own.
    pub fn leave(&self) {
        if let Some(mpi) = &self.0 {
            thread::spawn(|| {
                thread::sleep(LEAVING_TIME);
                Console::new(is_first_rank()).error("a rank did not come to MPI_Finalize");
                // SAFETY: `_exit` has no preconditions. Exit handlers could wait for MPI too.
                unsafe { libc::_exit(Status::Hang.exit_code().into()) }
            });
            mpi.clone().finalize();
        }
    }

    /// Ends all ranks. Those that do not report first give the one that does time to finish.
    pub fn abort(&self, code: u8, has_reported: bool) -> ! {
        if !has_reported {
            thread::sleep(REPORTER_GRACE);
        }
        match &self.0 {
            Some(mpi) => mpi.abort(code.into()),
            None => std::process::exit(code.into()),
        }
    }
}
