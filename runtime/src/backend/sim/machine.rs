//! What the streams and kernels of one simulated rank share.

use std::sync::OnceLock;

use libloading::Library;
use parking_lot::{Condvar, Mutex};

use super::{memory::Memory, network::Network, switch::Switch, traffic::Traffic};
use crate::types::{Error, Result};

/// One rank's state. Each stream's thread holds it too, so nothing vanishes under a running kernel.
#[derive(Default)]
pub(super) struct Machine {
    pub memory: Memory,
    pub libraries: Mutex<Vec<Library>>,
    pub switch: Switch,
    /// Present while the heap is open.
    pub network: Mutex<Option<Network>>,
    /// Present while someone is counting.
    pub traffic: Mutex<Option<Traffic>>,
    /// The PEs of this rank's domain, to which NVSHMEM would turn a put into stores.
    pub domain: OnceLock<Vec<usize>>,
    /// Work that is queued or running, on any stream.
    pending: Mutex<usize>,
    idle: Condvar,
    /// The first failure of a kernel. As on a GPU, it is sticky.
    pub fault: OnceLock<Error>,
}

impl Machine {
    pub fn start_work(&self) {
        *self.pending.lock() += 1;
    }

    pub fn finish_work(&self) {
        let mut pending = self.pending.lock();
        *pending -= 1;
        if *pending == 0 {
            self.idle.notify_all();
        }
    }

    pub fn wait_until_idle(&self) {
        self.idle.wait_while(&mut self.pending.lock(), |pending| *pending > 0);
    }

    /// Lets the network do something. A failure becomes the device's, and gives the default.
    pub fn with_network<T: Default>(&self, action: impl FnOnce(&mut Network) -> Result<T>) -> T {
        let outcome = self.network.lock().as_mut().map_or(Ok(T::default()), action);
        outcome.map_err(|error| self.fault.get_or_init(|| error)).unwrap_or_default()
    }

    pub fn count(&self, update: impl FnOnce(&mut Traffic)) {
        self.traffic.lock().as_mut().map(update);
    }

    pub fn check(&self) -> Result<()> {
        self.fault.get().cloned().map_or(Ok(()), Err)
    }
}
