//! The ranks that the launcher started.

use std::{thread, time::Duration};

use symheap::{Bootstrap, Moment, MpiBootstrap, Runtime, RuntimeBuilder, ThreadBootstrap};

use super::{clock, failure::Failure, launcher::Launch, mpi_deadline::MpiDeadline};

/// The runtime takes channels from the bottom.
const ROLL_CALL_CHANNEL: u16 = 32_767;
const ROLL_CALL_TIME: Duration = Duration::from_millis(1500);
const REPORTER_GRACE: Duration = Duration::from_secs(5);

/// Without a launcher MPI is left alone, which saves its daemon.
#[derive(Clone)]
pub struct Job(Option<(MpiBootstrap, MpiDeadline)>);

impl Job {
    /// Waits for all ranks. If they are overdue, the process ends with the code that `report` gives.
    pub fn join(timeout: Duration, report: impl Fn(Failure) -> u8 + Sync) -> symheap::Result<Self> {
        let join = |launch| {
            let deadline = MpiDeadline::new(launch, timeout);
            Ok((deadline.enforce("MPI_Init", report, MpiBootstrap::new)?, deadline))
        };
        Launch::own().filter(|launch| launch.offers_mpi).map(join).transpose().map(Self)
    }

    pub fn rank(&self) -> usize {
        self.mpi().map_or(0, Bootstrap::rank)
    }

    pub fn size(&self) -> usize {
        self.mpi().map_or(1, Bootstrap::world_size)
    }

    /// The launch, if it started other processes that MPI has not joined this one to.
    pub fn broken_launch(&self) -> Option<&'static Launch> {
        Launch::own().filter(|launch| self.size() == 1 && launch.has_others())
    }

    pub fn mpi(&self) -> Option<&MpiBootstrap> {
        self.0.as_ref().map(|(mpi, _)| mpi)
    }

    pub fn start(&self, builder: RuntimeBuilder) -> symheap::Result<Runtime> {
        match self.mpi() {
            Some(mpi) => builder.init(mpi.clone()),
            None => builder.init(ThreadBootstrap::alone()),
        }
    }

    /// The ranks that call this at about the same time, ascending.
    pub fn roll_call(&self) -> Vec<usize> {
        let Some(mpi) = self.mpi() else { return vec![0] };
        let mut absent: Vec<usize> = (0..self.size()).filter(|&rank| rank != self.rank()).collect();
        for &rank in &absent {
            let _ = mpi.send(rank, ROLL_CALL_CHANNEL, &[1]);
        }
        let start = Moment::now();
        while !absent.is_empty() && start.elapsed() < ROLL_CALL_TIME {
            thread::sleep(Duration::from_millis(2));
            let _ = mpi.try_flush();
            absent.retain(|&rank| !matches!(mpi.try_receive(rank, ROLL_CALL_CHANNEL), Ok(Some(_))));
        }
        (0..self.size()).filter(|rank| !absent.contains(rank)).collect()
    }

    /// Waits for all ranks, as [`join`](Self::join) does.
    pub fn leave(&self, report: impl Fn(Failure) -> u8 + Sync) {
        if let Some((mpi, deadline)) = &self.0 {
            let finalize = || mpi.clone().finalize();
            deadline.after_the_watchdog().enforce("MPI_Finalize", report, finalize);
        }
    }

    /// Ends all ranks. Those that do not report first give the one that does time to finish.
    pub fn abort(&self, code: u8, has_reported: bool) -> ! {
        if !has_reported {
            clock::sleep(REPORTER_GRACE);
        }
        match self.mpi() {
            Some(mpi) => mpi.abort(code.into()),
            None => std::process::exit(code.into()),
        }
    }
}
