//! A report as any version of `stress` may have saved it. Unknown keys are ignored.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::SystemTime,
};

use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::text::{count, one_line, ranks_text};

#[derive(Debug, Deserialize)]
pub struct SavedReport {
    /// What to call it: the path that it was read from.
    #[serde(skip)]
    pub name: String,
    /// Text, because a later version may know more statuses.
    pub status: String,
    pub command: Option<String>,
    pub started_at: Option<String>,
    pub job_id: Option<String>,
    pub backend: Option<String>,
    pub world_size: Option<usize>,
    pub domains: Option<usize>,
    #[serde(default)]
    pub shared_gpu: bool,
    pub multicast: Option<String>,
    pub multicast_failure: Option<String>,
    pub network: Option<String>,
    #[serde(default)]
    pub methods_run: Vec<String>,
    #[serde(default)]
    pub methods_supported: Vec<String>,
    #[serde(default)]
    pub methods_unsupported: BTreeMap<String, String>,
    pub calls_checked: Option<u64>,
    pub seed: Option<u64>,
    pub elapsed_s: Option<f64>,
    pub verdict: Option<Verdict>,
    #[serde(default)]
    pub suspects: Vec<Suspect>,
    #[serde(default)]
    pub stragglers: Vec<Straggler>,
    #[serde(default)]
    pub probes: Vec<Probe>,
    pub replay: Option<String>,
    #[serde(default)]
    pub results: Vec<Row>,
    /// `[r][p]` is how long rank r waited for rank p in all.
    #[serde(default)]
    pub waits_us: Vec<Vec<f64>>,
    #[serde(default)]
    pub versions: BTreeMap<String, String>,
    #[serde(default)]
    pub ranks: Vec<Rank>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Verdict {
    pub kind: Option<String>,
    pub culprits: Vec<usize>,
    pub call: Option<u64>,
    pub message: String,
    pub evidence: Map<String, Value>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Suspect {
    pub kind: String,
    pub problem: String,
    pub ranks: Vec<usize>,
    pub host: Option<String>,
    pub device: Option<Device>,
    pub nic: Option<String>,
    pub name: Option<String>,
    pub evidence: Value,
    pub next_step: Option<String>,
}

impl Suspect {
    /// "the NIC of rank 3 (host node7, ...) is slow".
    pub fn headline(&self) -> String {
        let plain = || format!("the {} of {}", self.kind, ranks_text(&self.ranks));
        format!("{} {}", self.name.clone().unwrap_or_else(plain), self.predicate())
    }

    pub fn predicate(&self) -> &'static str {
        match self.problem.as_str() {
            "corrupt" => "corrupts data",
            "unresponsive" => "does not answer",
            "errors" => "has errors",
            "slow" => "is slow",
            _ => "is suspect",
        }
    }

    /// With its evidence and its next step, for a console.
    pub fn lines(&self) -> impl Iterator<Item = String> {
        let lines = [
            Some(format!("Suspect: {}.", self.headline())),
            self.summary().map(|summary| format!("  {summary}")),
            self.next_step.as_ref().map(|step| format!("  Next: {step}")),
        ];
        lines.into_iter().flatten().map(|line| one_line(&line))
    }

    pub fn summary(&self) -> Option<&str> {
        self.evidence["summary"].as_str()
    }
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Probe {
    pub kind: String,
    pub ranks: Vec<usize>,
    pub latency_us: f64,
    pub gbps: Option<f64>,
    pub wrong: u64,
    pub slow: bool,
}

impl Probe {
    pub fn is_bad(&self) -> bool {
        self.slow || self.wrong > 0
    }
}

#[derive(Debug, Deserialize)]
pub struct Straggler {
    pub rank: usize,
    pub lateness_us: Option<f64>,
}

#[derive(Debug, Deserialize)]
pub struct Row {
    pub op: String,
    pub reduction: Option<String>,
    pub hidden: Option<usize>,
    #[serde(default)]
    pub sharded_residual: bool,
    #[serde(default)]
    pub in_place: bool,
    pub method: String,
    #[serde(default)]
    pub auto: bool,
    pub dtype: String,
    pub buffers: Option<String>,
    pub bytes: usize,
    pub time_us: f64,
    pub expected_us: Option<f64>,
    pub spread_us: Option<f64>,
    pub algbw: Option<f64>,
    pub busbw: Option<f64>,
    #[serde(default)]
    pub wrong: u64,
}

#[derive(Debug, Deserialize)]
pub struct Rank {
    pub host: Option<String>,
    pub domain: Option<usize>,
    pub device: Option<Device>,
}

#[derive(Debug, Deserialize)]
pub struct Device {
    pub name: Option<String>,
    pub ordinal: Option<usize>,
    pub pci: Option<String>,
}

/// What a row measured, apart from its method and size.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Workload<'a> {
    op: &'a str,
    /// None for a sum too, which is all that reports without the key could time.
    reduction: Option<&'a str>,
    hidden: Option<usize>,
    is_sharded: bool,
    is_in_place: bool,
    dtype: &'a str,
    buffers: Option<&'a str>,
}

impl std::fmt::Display for Workload<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(self.op)?;
        self.reduction.map_or(Ok(()), |reduction| write!(f, ", {reduction}"))?;
        self.hidden.map_or(Ok(()), |hidden| write!(f, ", rows of {hidden}"))?;
        write!(f, "{}, {}", if self.is_sharded { ", sharded" } else { "" }, self.dtype)?;
        self.buffers.map_or(Ok(()), |buffers| write!(f, ", {buffers} buffers"))?;
        f.write_str(if self.is_in_place { ", in place" } else { "" })
    }
}

impl Row {
    pub fn workload(&self) -> Workload<'_> {
        let (hidden, buffers) = (self.hidden, self.buffers.as_deref());
        let reduction = self.reduction.as_deref().filter(|&name| name != "sum");
        Workload {
            op: &self.op,
            reduction,
            hidden,
            is_sharded: self.sharded_residual,
            is_in_place: self.in_place,
            dtype: &self.dtype,
            buffers,
        }
    }

    /// The method that was asked for: `auto`, whatever it then chose.
    pub fn series(&self) -> &str {
        if self.auto { "auto" } else { &self.method }
    }

    /// The time of a wrong result says nothing.
    pub fn is_valid(&self) -> bool {
        self.wrong == 0 && self.time_us > 0.0
    }
}

impl SavedReport {
    pub fn passed(&self) -> bool {
        self.status == "pass"
    }

    pub fn hosts(&self) -> BTreeSet<&str> {
        self.ranks.iter().filter_map(|rank| rank.host.as_deref()).collect()
    }

    /// A rack is many hosts in one domain, and `--domain-size` imitates many nodes on one host.
    pub fn nodes(&self) -> usize {
        self.hosts().len().max(self.domains.unwrap_or(0)).max(1)
    }

    /// Whether it went wrong in a way that its suspects do not tell.
    pub fn failed(&self) -> bool {
        !self.passed() && (self.status != "degraded" || self.suspects.is_empty())
    }

    pub fn host_of(&self, rank: usize) -> Option<&str> {
        self.ranks.get(rank)?.host.as_deref()
    }

    /// The hosts to drain, worst first and with repeats. A domain may span several.
    pub fn suspect_hosts(&self) -> impl Iterator<Item = &str> {
        let on_hosts = self.suspects.iter().filter(|suspect| suspect.host.is_some());
        on_hosts.flat_map(|suspect| {
            let of_ranks = suspect.ranks.iter().filter_map(|&rank| self.host_of(rank));
            suspect.host.as_deref().into_iter().chain(of_ranks)
        })
    }

    /// Reports of earlier releases name stragglers, but no suspects.
    pub fn suspect_stragglers(&mut self) {
        let suspect = |late: &Straggler| Suspect {
            kind: "gpu".into(),
            problem: "slow".into(),
            ranks: vec![late.rank],
            host: self.host_of(late.rank).map(String::from),
            evidence: json!({ "summary": "It was persistently late for its calls." }),
            ..Suspect::default()
        };
        if self.suspects.is_empty() && self.passed() {
            self.suspects = self.stragglers.iter().map(suspect).collect();
        }
    }

    /// None in the reports of earlier releases.
    pub fn start(&self) -> Option<SystemTime> {
        humantime::parse_rfc3339_weak(self.started_at.as_deref()?).ok()
    }

    pub fn device_names(&self) -> BTreeSet<&str> {
        self.ranks.iter().filter_map(|rank| rank.device.as_ref()?.name.as_deref()).collect()
    }

    /// "rank 3 (node7, GPU 1)", as far as the report knows.
    pub fn describe_rank(&self, number: usize) -> String {
        let Some(Rank { host: Some(host), device, .. }) = self.ranks.get(number) else {
            return format!("rank {number}");
        };
        match device.as_ref().and_then(|device| device.ordinal).filter(|_| !self.is_simulated()) {
            Some(ordinal) => format!("rank {number} ({host}, GPU {ordinal})"),
            None => format!("rank {number} ({host})"),
        }
    }

    /// "8 ranks in 1 domain, NVIDIA H200".
    pub fn describe_machine(&self) -> String {
        let size = self.world_size.map(|ranks| match self.domains {
            Some(domains @ 1..) => {
                format!("{} in {}", count(ranks, "rank"), count(domains, "domain"))
            }
            _ => count(ranks, "rank"),
        });
        size.as_deref().into_iter().chain(self.device_names()).collect::<Vec<_>>().join(", ")
    }

    /// Why its timings must not be taken for those of a real interconnect.
    pub fn caveats(&self) -> Vec<&'static str> {
        let emulated = self.multicast.as_deref() == Some("emulated");
        let shared = self.shared_gpu && !self.is_simulated();
        let network = self.network.as_deref();
        let caveats = [
            (self.is_simulated(), "Simulated on the CPU: these are not GPU timings."),
            (shared, "The ranks share a GPU: these are not NVLink timings."),
            (network == Some("software_nic"), "The network was a software NIC: no RDMA ran."),
            (network == Some("stores"), "Domains reached each other by stores, over no network."),
            (emulated, "Multicast was emulated over peer pointers."),
        ];
        caveats.into_iter().filter_map(|(applies, text)| applies.then_some(text)).collect()
    }

    /// The cause of a status other than `pass`. A run that was killed leaves no verdict.
    pub fn failure_message(&self) -> String {
        match (&self.verdict, self.suspects.first()) {
            (Some(verdict), _) if !verdict.message.is_empty() => verdict.message.clone(),
            _ if self.status == "interrupted" => "The run ended before it had finished.".into(),
            (_, Some(worst)) => worst.headline(),
            _ => "The report gives no cause.".into(),
        }
    }

    /// The verdict's findings and evidence, as names and values.
    pub fn findings(&self) -> Vec<(&str, String)> {
        let Some(verdict) = &self.verdict else { return Vec::new() };
        let culprits: Vec<_> = verdict.culprits.iter().map(|&r| self.describe_rank(r)).collect();
        let findings = [
            ("kind", verdict.kind.clone()),
            ("culprits", (!culprits.is_empty()).then(|| culprits.join(", "))),
            ("call", verdict.call.map(|call| call.to_string())),
        ];
        let evidence = verdict.evidence.iter().map(|(name, value)| match value {
            Value::Null => (name.as_str(), None),
            Value::String(text) => (name.as_str(), Some(text.clone())),
            other => (name.as_str(), Some(other.to_string())),
        });
        let mut known = Vec::new();
        for (name, value) in findings.into_iter().chain(evidence) {
            known.extend(value.map(|value| (name, value)).filter(|fact| !known.contains(fact)));
        }
        known
    }

    fn is_simulated(&self) -> bool {
        self.backend.as_deref() == Some("sim")
    }
}

/// The suspects of several runs, each once. Those that corrupt data come first, and then those that
/// probes have found.
pub fn all_suspects<'a>(
    reports: impl IntoIterator<Item = &'a SavedReport>,
) -> Vec<(&'a SavedReport, &'a Suspect)> {
    let of_report = |report: &'a SavedReport| report.suspects.iter().map(move |own| (report, own));
    let mut all = Vec::from_iter(reports.into_iter().flat_map(of_report));
    all.sort_by_key(|(report, own)| (own.problem != "corrupt", report.probes.is_empty()));
    let mut seen = BTreeSet::new();
    all.retain(|&(_, own)| seen.insert((&own.kind, &own.ranks, &own.host)));
    all
}

#[cfg(test)]
mod tests {
    use rand::{Rng, SeedableRng};

    /// Otherwise a time just below a tie prints with another last digit than it did in its run.
    #[test]
    fn a_time_is_read_back_with_every_bit() {
        let mut random = rand_chacha::ChaCha8Rng::seed_from_u64(1);
        for _ in 0..1000 {
            let time_us: f64 = random.random_range(1.0..1e4);
            let text = serde_json::to_string(&time_us).unwrap();
            assert_eq!(serde_json::from_str::<f64>(&text).unwrap(), time_us);
        }
    }
}
