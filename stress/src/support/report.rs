//! The JSON report. Its keys are a promise: add to them, and never rename one.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::SystemTime,
};

use serde::{Deserialize, Serialize};
use symheap::{Backend, Dtype, Method, Pattern, RankInfo, Rounding, testing::Traffic};

use super::{
    failure::{Status, Verdict},
    saved_report::SavedReport,
    suspect::{Charge, Problem, Suspect},
    text::show_time,
};

/// Reports get shared, so they hold only settings that bear on the result and keep no secrets.
const REPORTED_VARIABLES: &[&str] = &[
    "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE",
    "CUDA_VISIBLE_DEVICES",
    "NCCL_MAX_CTAS",
    "NVSHMEM_DISABLE_CUDA_VMM",
    "NVSHMEM_DISABLE_NVLS",
    "NVSHMEM_IB_ENABLE_IBGDA",
    "NVSHMEM_LIBFABRIC_PROVIDER",
    "NVSHMEM_REMOTE_TRANSPORT",
];

/// Where Slurm, PBS and LSF put the id of their job.
const JOB_ID_VARIABLES: &[&str] = &["SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID"];

#[derive(Clone, Debug, Serialize)]
pub struct Report {
    schema: u32,
    pub status: Status,
    pub command: &'static str,
    /// RFC 3339, in UTC.
    started_at: String,
    job_id: Option<String>,
    pub backend: Backend,
    pub world_size: usize,
    pub domains: usize,
    pub shared_gpu: bool,
    /// `hardware`, `emulated` or `unused`.
    pub multicast: String,
    /// What the switch's self-test saw.
    pub multicast_rounding: Option<Rounding>,
    /// Why hardware multicast failed that self-test, so that `auto` avoided it.
    pub multicast_failure: Option<String>,
    /// How domains reached each other; none until the runtime has started.
    pub network: Option<String>,
    pub warnings: Vec<String>,
    pub methods_run: BTreeSet<Method>,
    pub patterns_run: BTreeSet<Pattern>,
    /// What `info` found that this machine can run.
    pub methods_supported: BTreeSet<Method>,
    /// What `--method all` left out, and why.
    pub methods_unsupported: BTreeMap<Method, String>,
    pub calls_checked: u64,
    seed: u64,
    pub verdict: Option<Verdict>,
    /// Worst first.
    pub suspects: Vec<Suspect>,
    pub stragglers: Vec<Straggler>,
    /// `[r][p]` is the time for which rank r waited for rank p.
    pub waits_us: Vec<Vec<u64>>,
    pub elapsed_s: f64,
    pub replay: Option<String>,
    pub results: Vec<Row>,
    pub probes: Vec<ProbeEntry>,
    /// What `--compare` could not run, and why.
    pub comparisons_unavailable: BTreeMap<&'static str, String>,
    pub host_cost: Option<HostCost>,
    pub versions: BTreeMap<String, String>,
    pub ranks: Vec<RankEntry>,
    environment: BTreeMap<&'static str, String>,
}

/// How a job failed, as a file tells it.
pub struct Conclusion {
    pub status: Status,
    pub message: String,
}

impl Conclusion {
    /// None for a status that this release does not write.
    pub fn new(status: &str, message: &str) -> Option<Self> {
        Some(Self { status: serde_json::from_value(status.into()).ok()?, message: message.into() })
    }
}

/// A rank, with its GPU's identity beside its NIC's, where an operator looks for them.
#[derive(Clone, Debug, Serialize)]
pub struct RankEntry {
    #[serde(flatten)]
    pub info: RankInfo,
    pci: Option<String>,
    uuid: Option<String>,
    pub health: Option<Health>,
}

/// What NVML said of a GPU, after the probes. What it does not know is none.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Health {
    pub throttling: Vec<String>,
    /// These two count from when the driver was loaded.
    pub corrected_ecc_errors: Option<u64>,
    pub uncorrected_ecc_errors: Option<u64>,
    pub active_nvlinks: Option<u32>,
    pub new_nvlink_errors: Option<u64>,
    pub pcie_width: Option<u32>,
}

/// How far a probe goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Reach {
    /// It stays on one GPU.
    Gpu,
    /// To another rank of the domain.
    Link,
    Network,
}

impl Reach {
    pub const ALL: [Self; 3] = [Self::Gpu, Self::Link, Self::Network];
}

/// The best that one GPU, or the path between two, has done.
#[derive(Clone, Debug, Serialize)]
pub struct ProbeEntry {
    pub kind: Reach,
    pub ranks: Vec<usize>,
    pub latency_us: f64,
    /// None where ranks share a GPU, or are simulated.
    pub gbps: Option<f64>,
    /// Words of 32 bits.
    pub wrong: u64,
    pub slow: bool,
}

impl RankEntry {
    pub fn new(info: RankInfo) -> Self {
        let pci = info.device.pci.clone();
        Self { uuid: pci.is_some().then(|| info.device.uuid.clone()), pci, info, health: None }
    }
}

#[derive(Clone, Debug, Serialize)]
pub struct Straggler {
    pub rank: usize,
    pub lateness_us: f64,
}

/// The host's time to queue one eager call, and one launch of a trivial kernel.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct HostCost {
    pub call_us: f64,
    pub bare_launch_us: f64,
}

/// One timed configuration. Bandwidths are in GB/s.
#[derive(Clone, Debug, Serialize)]
pub struct Row {
    pub op: &'static str,
    /// How the ranks' elements are combined; none if they are only moved.
    pub reduction: Option<&'static str>,
    pub method: String,
    pub dtype: Dtype,
    pub bytes: usize,
    /// The length of a fused pattern's rows.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub hidden: Option<usize>,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub sharded_residual: bool,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub in_place: bool,
    pub time_us: f64,
    /// The cost model's, for our own all-reduce.
    pub expected_us: Option<f64>,
    /// The slowest replay less the fastest.
    pub spread_us: f64,
    /// Each rank's own median.
    pub rank_times_us: Vec<f64>,
    pub algbw: f64,
    pub busbw: f64,
    pub wrong: u64,
    pub buffers: &'static str,
    /// Whether `auto` chose the method.
    pub auto: bool,
    /// On the simulator, what each rank sent in one call.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub traffic: Vec<Traffic>,
}

impl Report {
    /// Until the run says otherwise, it counts as interrupted.
    pub fn new(command: &'static str, backend: Backend, world_size: usize, seed: u64) -> Self {
        let variable = |&name| Some((name, std::env::var(name).ok()?));
        Self {
            schema: 1,
            status: Status::Interrupted,
            command,
            started_at: humantime::format_rfc3339_millis(SystemTime::now()).to_string(),
            job_id: JOB_ID_VARIABLES.iter().find_map(|name| std::env::var(name).ok()),
            backend,
            world_size,
            domains: 0,
            shared_gpu: false,
            multicast: "unused".into(),
            multicast_rounding: None,
            multicast_failure: None,
            network: None,
            warnings: Vec::new(),
            methods_run: BTreeSet::new(),
            patterns_run: BTreeSet::new(),
            methods_supported: BTreeSet::new(),
            methods_unsupported: BTreeMap::new(),
            calls_checked: 0,
            seed,
            verdict: None,
            suspects: Vec::new(),
            stragglers: Vec::new(),
            waits_us: Vec::new(),
            elapsed_s: 0.0,
            replay: None,
            results: Vec::new(),
            probes: Vec::new(),
            comparisons_unavailable: BTreeMap::new(),
            host_cost: None,
            versions: BTreeMap::new(),
            ranks: Vec::new(),
            environment: REPORTED_VARIABLES.iter().filter_map(variable).collect(),
        }
    }

    /// Makes suspects of the parts that are charged, in that order.
    pub fn accuse(&mut self, charges: Vec<Charge>) {
        let job = Vec::from_iter(self.ranks.iter().map(|rank| rank.info.clone()));
        self.suspects.extend(charges.into_iter().map(|charge| Suspect::new(charge, &job)));
    }

    /// A rank may be late because of another part, so this holds only if no part has been named.
    pub fn accuse_stragglers(&mut self) {
        let charge = |&Straggler { rank, lateness_us }: &Straggler| {
            let summary = format!(
                "It came to its calls {} late, on average. Its CPU or its process may be the cause.",
                show_time(lateness_us)
            );
            let mut charge = Charge::against_gpu(rank, Problem::Slow, summary);
            charge.facts.insert("lateness_us".into(), lateness_us.into());
            charge
        };
        if self.suspects.is_empty() {
            self.accuse(self.stragglers.iter().map(charge).collect());
        }
    }

    /// Other formats are made by way of the JSON, so that no two files tell different stories.
    pub fn as_saved(&self) -> SavedReport {
        let saved = serde_json::to_value(self).and_then(serde_json::from_value);
        saved.expect("stress reads its own reports")
    }

    pub fn to_json(&self) -> Vec<u8> {
        let mut json = serde_json::to_vec_pretty(self).expect("all keys are strings");
        json.push(b'\n');
        json
    }
}
