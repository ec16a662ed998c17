//! What a machine takes for each kind of work.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::Work;

/// Every price lies in here, in its own unit.
pub(super) const BOUNDS: [f64; 2] = [1e-6, 1e9];

/// What a machine takes for each kind of [`Work`]. Bandwidths are those of one rank, in GB/s.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Prices {
    /// A kernel that waits for nobody.
    pub launch_us: f64,
    /// One wait for the ranks of the domain.
    pub hop_us: f64,
    /// A small put, from one kernel to the other.
    pub step_us: f64,
    /// What waiting for a signal adds to that.
    pub signal_us: f64,
    /// What blocks take to go over a chunk of a rail's data and meet, however small it is.
    pub pass_us: f64,
    /// Each request to the transport, which serves them while the NIC sends earlier ones.
    pub request_us: f64,
    /// The NIC's pause for each put or signal.
    pub message_us: f64,
    /// Copies on the GPU.
    pub copy_gbps: f64,
    /// The link to the domain, in one direction.
    pub domain_gbps: f64,
    /// The NIC.
    pub network_gbps: f64,
}

// `check` refuses a NaN.
impl Eq for Prices {}

impl Prices {
    /// For separate GPUs of architecture `sm`, with a 400 Gb/s NIC each that a proxy thread drives.
    /// docs/cost-model.md has the sources.
    pub(crate) fn separate_gpus(sm: u32) -> Self {
        Self {
            launch_us: 4.0,
            hop_us: 2.5,
            step_us: 8.0,
            signal_us: 3.0,
            pass_us: 2.0,
            request_us: 0.5,
            message_us: 0.1,
            copy_gbps: 1000.0,
            domain_gbps: if sm >= 100 { 620.0 } else { 310.0 },
            network_gbps: 50.0,
        }
    }

    /// For `ranks` that divide one GPU's memory bandwidth, and the software NIC.
    pub(crate) fn shared_gpu(ranks: usize) -> Self {
        Self {
            launch_us: 1.5,
            hop_us: 1.2,
            step_us: 10.0,
            signal_us: 1.5,
            pass_us: 3.0,
            request_us: 0.5,
            message_us: 0.7,
            copy_gbps: 1800.0 / ranks as f64,
            domain_gbps: 2400.0 / ranks as f64,
            network_gbps: 40.0,
        }
    }

    /// How long `work` is expected to take.
    pub fn time(&self, work: &Work) -> Duration {
        Duration::try_from_secs_f64(self.micros(work) / 1e6).unwrap_or(Duration::MAX)
    }

    /// Ranks choose by it, so it uses only operations that all processors round alike.
    pub(crate) fn micros(&self, work: &Work) -> f64 {
        let at = |bytes: u64, gbps: f64| bytes as f64 / (gbps * 1e3);
        let [steps, chunks] = [work.steps, work.chunks].map(|count| count as f64);
        let for_each_chunk =
            work.passes as f64 * self.pass_us + work.signalled_steps as f64 * self.signal_us;
        let serial = work.launches as f64 * self.launch_us
            + work.hops as f64 * self.hop_us
            + at(work.staged_bytes, self.copy_gbps)
            + steps * self.step_us
            + for_each_chunk;
        let on_wire =
            work.messages as f64 * self.message_us + at(work.network_bytes, self.network_gbps);
        let on_network = on_wire.max(work.requests as f64 * self.request_us);
        // Later chunks hide a step's latency, but the blocks still meet for it.
        let on_gpu = at(work.domain_bytes, self.domain_gbps)
            + at(work.local_bytes, self.copy_gbps)
            + (chunks - 1.0) * for_each_chunk;
        serial + on_network.max(on_gpu) + on_network.min(on_gpu) / chunks
    }

    /// Why these cannot be used, if so.
    pub(crate) fn check(mut self) -> Result<(), String> {
        let [least, most] = BOUNDS;
        match self.each().into_iter().find(|(_, price)| !(least..=most).contains(&**price)) {
            Some((name, _)) => Err(format!("{name} must be between {least:e} and {most:e}")),
            None => Ok(()),
        }
    }

    pub(super) fn each(&mut self) -> [(&'static str, &mut f64); 10] {
        [
            ("launch_us", &mut self.launch_us),
            ("hop_us", &mut self.hop_us),
            ("step_us", &mut self.step_us),
            ("signal_us", &mut self.signal_us),
            ("pass_us", &mut self.pass_us),
            ("request_us", &mut self.request_us),
            ("message_us", &mut self.message_us),
            ("copy_gbps", &mut self.copy_gbps),
            ("domain_gbps", &mut self.domain_gbps),
            ("network_gbps", &mut self.network_gbps),
        ]
    }

    /// Each price with its name in a tuning file.
    pub fn named(mut self) -> Vec<(&'static str, f64)> {
        self.each().into_iter().map(|(name, price)| (name, *price)).collect()
    }
}
