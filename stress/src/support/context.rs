//! What every command shares: the runtime, the console and the report.

use std::{path::PathBuf, rc::Rc, sync::Arc, time::Duration};

use symheap::{
    Backend, Communicator, Error, Group, Method, Multicast, Network, Plan, Rounding, RuleSource,
    Runtime, Stream, testing::SimulatedDevice,
};

use super::{
    console::Console,
    defects::{self, Defect},
    ending::Ending,
    failure::{Failure, Outcome, Status},
    flags::{Common, SimulatedSwitch},
    job::Job,
    report::{RankEntry, Report, Straggler},
    report_files::ReportFiles,
    reporter::Reporter,
    text::{count, one_line},
    values::MethodChoice,
};

/// Symmetric heap for a default communicator's workspace, whatever the number of ranks.
pub const WORKSPACE_ROOM: usize = 128 << 20;
/// What a probe of the parts sends, at most. It needs as much again to receive.
pub const PROBED_BYTES: usize = 32 << 20;
/// Each graph runs this often. An odd number, so that it meets both copies of the flags and scratch
/// space.
pub const REPLAYS: u64 = 3;
/// Ranks may be compiling, however short `--timeout` is.
const LEAST_SETUP_TIME: Duration = Duration::from_secs(120);

pub struct Context<'a> {
    pub job: &'a Job,
    pub common: &'a Common,
    pub backend: Backend,
    /// These two start as the flags say; a command may know better.
    pub methods: Vec<MethodChoice>,
    pub tuning: Option<PathBuf>,
    /// 0 leaves it to NVSHMEM.
    pub queue_pairs: u32,
    /// Whether the parts are probed, and a suspect changes the status.
    pub fails_on_degraded: bool,
    pub defects: Vec<Defect>,
    /// The latest call for which those have been planted.
    planted_call: u64,
    pub console: Console,
    pub report: Report,
    runtime: Option<Rc<Runtime>>,
    pub reporter: Arc<Reporter>,
}

/// A running rank.
pub struct Rank {
    pub runtime: Rc<Runtime>,
    pub communicator: Communicator,
    pub stream: Stream,
}

impl Rank {
    /// Runs what `queue` puts on the stream: once, or `in_graph`, several times. It says how often.
    pub fn run(&self, in_graph: bool, queue: impl FnOnce() -> Outcome) -> Outcome<u64> {
        if !in_graph {
            return queue().map(|()| 1);
        }
        let graph = self.stream.capture(queue)?;
        (0..REPLAYS).try_for_each(|_| self.stream.replay(&graph))?;
        Ok(self.communicator.synchronize(&self.stream).map(|()| REPLAYS)?)
    }
}

impl<'a> Context<'a> {
    pub fn new(
        job: &'a Job,
        command: &'static str,
        common: &'a Common,
        files: ReportFiles,
    ) -> Self {
        let backend = common.backend();
        let report = Report::new(command, backend, job.size(), common.seed);
        Self {
            job,
            common,
            backend,
            methods: common.method.clone(),
            tuning: common.tuning.clone(),
            queue_pairs: 0,
            fails_on_degraded: common.fail_on_degraded,
            defects: Vec::new(),
            planted_call: 0,
            console: Console::new(job.rank() == 0),
            reporter: Arc::new(Reporter::new(job.rank(), files, &report)),
            report,
            runtime: None,
        }
    }

    /// Starts the runtime with room for `buffer_bytes` of symmetric buffers, and says where we run.
    pub fn start(&mut self, buffer_bytes: usize, start_epoch: u64) -> Outcome<Rank> {
        if self.backend == Backend::Sim {
            let why = self.common.backend.0.map_or("no NVIDIA GPU was found", |_| "as asked");
            self.console.say(format_args!("Simulating on the CPU ({why}): timings mean nothing."));
        } else {
            self.warn_if_given(&["simulated-switch"], "this is not the simulator");
        }
        // Probes that follow a command have a communicator of their own.
        let for_probes = usize::from(self.fails_on_degraded) * (2 * PROBED_BYTES + WORKSPACE_ROOM);
        let mut builder = Runtime::builder()
            .backend(self.backend)
            .heap_bytes(buffer_bytes + WORKSPACE_ROOM + for_probes)
            .timeout(self.common.timeout)
            .setup_timeout(self.common.timeout.max(LEAST_SETUP_TIME))
            .queue_pairs(self.queue_pairs)
            .on_verdict(Arc::new(Ending {
                job: self.job.clone(),
                reporter: Arc::clone(&self.reporter),
            }))
            .simulated_device(self.simulated_device())
            .multicast(self.common.multicast);
        if let Some(ranks) = self.common.domain_size {
            builder = builder.domain_size(ranks as usize);
        }
        if let Some(proneness) = defects::proneness(&self.defects, self.job.rank()) {
            builder = builder.prone_to(proneness);
        }
        let runtime = Rc::new(self.job.start(builder)?);
        self.runtime = Some(Rc::clone(&runtime));

        let topology = runtime.topology();
        self.report.domains = topology.domains();
        self.report.shared_gpu = topology.shares_gpu();
        self.report.ranks = topology.ranks().iter().cloned().map(RankEntry::new).collect();
        self.report.network = Some(topology.network().to_string());
        self.report.versions = runtime.versions().into_iter().collect();
        self.console.say(self.describe_machine(topology.network()));
        runtime.warnings().iter().for_each(|warning| self.warn(warning.clone()));
        self.reporter.remember(&self.report);
        let domains = self.domains();
        self.defects.iter().try_for_each(|own| own.check_fits(&domains)).map_err(Failure::Usage)?;
        self.join(runtime, start_epoch)
    }

    /// A second rank on the same runtime; none if that was never started. Collective.
    pub fn start_again(&mut self) -> Outcome<Option<Rank>> {
        self.runtime.clone().map(|runtime| self.join(runtime, 0)).transpose()
    }

    fn join(&mut self, runtime: Rc<Runtime>, start_epoch: u64) -> Outcome<Rank> {
        let world = runtime.world();
        let communicator = self.communicator(&world, start_epoch)?;
        if let RuleSource::Ignored(path) = communicator.rule_source() {
            self.warn(format!("{} is ignored: it was tuned on other hardware", path.display()));
        }
        if let Some(why) = communicator.multicast_failure() {
            self.warn(format!("auto avoids multicast, which failed its self-test: {why}"));
            self.report.multicast_failure = Some(why.to_string());
        }
        self.report.multicast_rounding = communicator.multicast_rounding();
        let stream = world.vote("create a stream", runtime.stream())?;
        let rank = Rank { runtime, communicator, stream };
        self.plant(&rank).map(|()| rank)
    }

    /// The first call after `call` at which a planted defect begins.
    pub fn next_defect_after(&self, call: u64) -> Option<u64> {
        self.defects.iter().map(|own| own.first_call).filter(|&first| first > call).min()
    }

    /// Plants the defects that have begun by `call`. The stream must be idle.
    pub fn plant_defects(&mut self, rank: &Rank, call: u64) -> Outcome {
        if self.next_defect_after(self.planted_call).is_none_or(|first| first > call) {
            return Ok(());
        }
        self.planted_call = call;
        self.plant(rank)
    }

    fn plant(&self, rank: &Rank) -> Outcome {
        if self.defects.is_empty() {
            return Ok(());
        }
        let own =
            defects::at_call(&self.defects, self.planted_call, self.job.rank(), &self.domains());
        Ok(rank.communicator.plant(&own)?)
    }

    fn domains(&self) -> Vec<usize> {
        self.report.ranks.iter().map(|rank| rank.info.domain).collect()
    }

    fn simulated_device(&self) -> SimulatedDevice {
        let switch = self.common.simulated_switch;
        SimulatedDevice {
            network_seed: self.common.seed,
            switch: switch.is_some(),
            switch_truncates: switch == Some(SimulatedSwitch::Truncating)
                || (switch == Some(SimulatedSwitch::Erratic) && self.job.rank() % 2 == 1),
            ..Default::default()
        }
    }

    /// Says `warning` and reports it, unless that has been done.
    pub fn warn(&mut self, warning: String) {
        if !self.report.warnings.contains(&warning) {
            self.console.warn(&warning);
            self.report.warnings.push(warning);
        }
    }

    /// Warns about those of `flags` that were given, which have no effect for the reason `why`.
    pub fn warn_if_given(&mut self, flags: &[&str], why: &str) {
        self.common.warnings_about(flags, why).into_iter().for_each(|warning| self.warn(warning));
    }

    /// For a run in which `auto` chooses nothing. The runtime must have started.
    pub fn warn_about_auto_flags(&mut self) {
        const WHY: &str = "auto chooses no method in this run";
        self.warn_if_given(&["tuning"], WHY);
        // Across domains it also fixes the order of a named method's sums.
        if self.report.domains == 1 {
            self.warn_if_given(&["deterministic"], WHY);
        }
    }

    /// With the options that the flags give. Collective over `group`.
    pub fn communicator(&self, group: &Group, start_epoch: u64) -> Outcome<Communicator> {
        let mut options = (group.communicator().start_epoch(start_epoch))
            .deterministic(self.common.deterministic)
            .rail_preference(self.common.rail.unwrap_or_default())
            .max_sms(self.common.max_sms.unwrap_or(u32::MAX));
        if let Some(is_used) = self.common.multicast_slices {
            options = options.multicast_slices(is_used);
        }
        if let Some(path) = &self.tuning {
            options = options.tuning_file(path);
        }
        Ok(if self.common.unwatched { options.unwatched() } else { options }.create()?)
    }

    fn describe_machine(&self, network: &Network) -> String {
        let Report { ranks, domains, shared_gpu, versions, .. } = &self.report;
        let mut line = format!("{} in {}", count(ranks.len(), "rank"), count(*domains, "domain"));
        if let Some(nvshmem) = versions.get("nvshmem") {
            let sharing = if *shared_gpu { "a shared " } else { "" };
            line += &format!(", on {sharing}{}, with NVSHMEM {nvshmem}", ranks[0].info.device.name);
        }
        line + &match network {
            Network::Unused => ".".into(),
            Network::Simulated => ". The network between domains is simulated.".into(),
            Network::Stores => {
                ". Domains talk through NVSHMEM's device API, but over no network.".into()
            }
            Network::SoftwareNic => {
                ". Hosts talk through NVSHMEM's proxy and a software NIC, not over RDMA.".into()
            }
            transport => format!(". Domains talk over {transport}."),
        }
    }

    /// The methods that `--method` names.
    pub fn choose_methods(&mut self, communicator: &Communicator) -> Outcome<Vec<Method>> {
        let mut methods = Vec::new();
        for choice in &self.methods {
            let named: Vec<Method> = match *choice {
                MethodChoice::All => Method::all().collect(),
                MethodChoice::One(method) => vec![method],
            };
            for method in named {
                match communicator.why_unsupported(method) {
                    None if methods.contains(&method) => {}
                    None => methods.push(method),
                    Some(reason) if *choice == MethodChoice::All => {
                        self.console.say(format_args!("Not run: {reason}."));
                        self.report.methods_unsupported.insert(method, reason);
                    }
                    Some(reason) => return Err(Error::Unsupported(reason).into()),
                }
            }
        }
        if methods.iter().any(|method| method.uses_multicast()) {
            self.console.say(self.describe_multicast(communicator));
        }
        Ok(methods)
    }

    pub fn describe_multicast(&self, communicator: &Communicator) -> String {
        let place = match (communicator.group().multicast(), self.backend) {
            (Multicast::Hardware, Backend::Cuda) => "runs in hardware",
            (Multicast::Hardware, _) => "runs through a simulated switch",
            (Multicast::Emulated, _) => "is emulated over peer pointers",
            _ => "is unavailable",
        };
        let rounding = communicator.multicast_rounding().map_or("", |rounding| match rounding {
            Rounding::Nearest => ", which rounds 16-bit sums to nearest",
            _ => ", which truncates 16-bit sums",
        });
        format!("Multicast {place}{rounding}.")
    }

    /// Notes that a call runs by `plan`. Its multicast is noted now, in case the call hangs.
    pub fn record(&mut self, plan: &Plan, communicator: &Communicator) {
        self.report.methods_run.insert(plan.method());
        self.report.patterns_run.insert(plan.pattern());
        if plan.method().uses_multicast() {
            self.report.multicast = self.multicast_of(communicator).to_string();
        }
    }

    /// Notes the multicast of all calls so far, also of those that give no plan.
    pub fn record_multicast(&mut self, communicator: &Communicator) {
        if communicator.has_used_multicast() {
            self.report.multicast = self.multicast_of(communicator).to_string();
        }
    }

    fn multicast_of(&self, communicator: &Communicator) -> Multicast {
        let is_real = self.backend == Backend::Cuda;
        if is_real { communicator.group().multicast() } else { Multicast::Emulated }
    }

    /// What timings here are not, as a sentence to append.
    pub fn caveat(&self) -> &'static str {
        match (self.backend, self.report.shared_gpu) {
            (Backend::Sim, _) => " Simulated: these are not GPU timings.",
            _ if self.is_on_software_nic() => {
                " The ranks share a GPU and a software NIC: these are not NVLink or RDMA timings."
            }
            (_, true) => " The ranks share a GPU: these are not NVLink timings.",
            _ => "",
        }
    }

    fn is_on_software_nic(&self) -> bool {
        self.report.network == Some(Network::SoftwareNic.to_string())
    }

    /// Notes why a library cannot be compared with. Any other failure of it ends the job.
    pub fn note_unavailable(&mut self, name: &'static str, failure: Option<&Error>) -> Outcome {
        match failure {
            Some(Error::Unsupported(why)) => {
                drop(self.report.comparisons_unavailable.insert(name, why.clone()))
            }
            Some(other) => return Err(other.clone().into()),
            None => {}
        }
        Ok(())
    }

    pub fn say_unavailable(&self) {
        for (name, why) in &self.report.comparisons_unavailable {
            self.console.say(format_args!("{name} is n/a: {why}"));
        }
    }

    /// Notes who has waited for whom so far. Collective.
    pub fn record_waits(&mut self, communicator: &Communicator) -> Outcome {
        let waits = communicator.waits()?;
        self.report.stragglers = (waits.stragglers().into_iter())
            .map(|late| Straggler {
                rank: late.rank,
                lateness_us: late.lateness.as_secs_f64() * 1e6,
            })
            .collect();
        let micros = |row: &Vec<Duration>| row.iter().map(|time| time.as_micros() as u64).collect();
        self.report.waits_us = waits.waited.iter().map(micros).collect();
        Ok(())
    }

    /// Brings the reports on disk up to date.
    pub fn write_report(&self) -> Outcome {
        self.reporter.remember(&self.report);
        self.reporter.write_latest()
    }

    /// Ends the runtime and then MPI, over which the watchdog still watches. Collective.
    pub fn leave(&mut self) -> Outcome {
        self.reporter.remember(&self.report);
        let (job, reporter) = (self.job, &self.reporter);
        let leave = || job.leave(|failure| reporter.fail(failure));
        match self.runtime.take().and_then(Rc::into_inner) {
            Some(runtime) => runtime.destroy_then("MPI_Finalize", leave)?,
            None => leave(),
        }
        Ok(())
    }

    /// Reports a run in which nothing failed, once all ranks have left. Returns the exit code.
    pub fn pass(mut self) -> u8 {
        self.report.accuse_stragglers();
        let is_degraded = self.fails_on_degraded && !self.report.suspects.is_empty();
        self.report.status = if is_degraded { Status::Degraded } else { Status::Pass };
        if let Err(failure) = self.write_report() {
            return self.reporter.fail(failure);
        }
        if let Some(code) = self.reporter.failure_code() {
            return code;
        }
        let Report { calls_checked, methods_run, multicast, backend, command, .. } = &self.report;
        for Straggler { rank, lateness_us } in &self.report.stragglers {
            let host = one_line(&self.report.ranks[*rank].info.host);
            self.console.say(format_args!(
                "Straggler: rank {rank} (host {host}) is {lateness_us:.0} us late, on average."
            ));
        }
        if is_degraded {
            return self.announce_degraded();
        }
        if *calls_checked > 0 {
            let methods: Vec<_> = methods_run.iter().map(|method| method.name()).collect();
            let network = self.report.network.as_ref().filter(|_| self.report.domains > 1);
            let network = network.map_or(String::new(), |name| format!("; network {name}"));
            self.console.say(format_args!(
                "PASS: {} checked in {:.1} s ({}; back end {backend}; multicast {multicast}{network})",
                count(*calls_checked as usize, "call"),
                self.reporter.seconds(),
                if methods.is_empty() { command.to_string() } else { methods.join(", ") },
            ));
        } else if !self.report.probes.is_empty() {
            let seconds = self.reporter.seconds();
            self.console.say(format_args!("PASS: no part is suspect, after {seconds:.1} s"));
        }
        0
    }

    /// Returns the exit code. Only rank 0 fails, or the launcher could end it before it has spoken.
    fn announce_degraded(&self) -> u8 {
        if self.job.rank() != 0 {
            return 0;
        }
        let saved = self.report.as_saved();
        saved.suspects.iter().flat_map(|own| own.lines()).for_each(|line| self.console.say(line));
        let (suspects, seconds) = (self.report.suspects.len(), self.reporter.seconds());
        self.console
            .say(format_args!("DEGRADED: {}, after {seconds:.1} s", count(suspects, "suspect")));
        Status::Degraded.exit_code()
    }
}
