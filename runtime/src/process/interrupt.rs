//! Lets the program end a wait on the host, as Ctrl-C must.

use std::{
    sync::{Arc, mpsc},
    thread,
    time::Duration,
};

use crate::types::{Error, Result};

/// The program's test, if it has one. It runs on the thread that waits.
#[derive(Clone, Default)]
pub(crate) struct Interrupt(pub Option<Arc<dyn Fn() -> bool + Send + Sync>>);

impl Interrupt {
    /// How often a wait asks.
    pub const PERIOD: Duration = Duration::from_millis(50);

    pub fn is_possible(&self) -> bool {
        self.0.is_some()
    }

    pub fn check(&self) -> Result<()> {
        if self.0.as_ref().is_some_and(|is_wanted| is_wanted()) {
            return Err(Error::Interrupted);
        }
        Ok(())
    }

    /// Repeats `wait`, which may take up to the time that it is given, until it says true.
    pub fn repeat(&self, mut wait: impl FnMut(Duration) -> Result<bool>) -> Result<()> {
        while !wait(Self::PERIOD)? {
            self.check()?;
        }
        Ok(())
    }

    /// For a wait that takes no time limit: it runs on a thread that can be left behind.
    pub fn run(&self, wait: impl FnOnce() -> Result<()> + Send + 'static) -> Result<()> {
        if !self.is_possible() {
            return wait();
        }
        let (sender, receiver) = mpsc::channel();
        let thread = thread::Builder::new().name("symheap-wait".into());
        thread.spawn(move || sender.send(wait())).map_err(Error::system("start a thread"))?;
        self.repeat(|limit| match receiver.recv_timeout(limit) {
            Ok(outcome) => outcome.map(|()| true),
            Err(mpsc::RecvTimeoutError::Timeout) => Ok(false),
            Err(lost) => Err(Error::system("wait for the device")(lost)),
        })
    }
}
