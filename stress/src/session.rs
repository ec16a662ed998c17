//! What every command shares: the runtime, the console and the report.

use std::{
    path::{Path, PathBuf},
    rc::Rc,
    time::Instant,
};

use symheap::{
    Backend, Communicator, Dtype, Error, Method, Multicast, Plan, RuleSource, Runtime, Stream,
    testing::SimulatedDevice,
};

use crate::{
    cli::{Cli, Common, MethodChoice},
    console::Console,
    failure::{Failure, Outcome, Status},
    files,
    job::Job,
    junit,
    report::Report,
};

/// Symmetric heap for a default communicator's workspace, whatever the number of ranks.
const WORKSPACE_ROOM: usize = 128 << 20;

pub struct Session<'a> {
    pub job: &'a Job,
    pub common: &'a Common,
    pub backend: Backend,
    /// These two start as the flags say; a command may know better.
    pub methods: Vec<MethodChoice>,
    pub tuning: Option<PathBuf>,
    pub console: Console,
    pub report: Report,
    runtime: Option<Rc<Runtime>>,
    started: Instant,
}

/// A running rank.
pub struct Rank {
    pub runtime: Rc<Runtime>,
    pub communicator: Communicator,
    pub stream: Stream,
}

impl<'a> Session<'a> {
    pub fn new(job: &'a Job, cli: &'a Cli) -> Self {
        let backend = cli.common.backend.0.unwrap_or_else(Backend::detect);
        Self {
            job,
            common: &cli.common,
            backend,
            methods: cli.common.method.clone(),
            tuning: cli.common.tuning.clone(),
            console: Console::new(job.rank() == 0),
            report: Report::new(cli.command.name(), backend, job.size(), cli.common.seed),
            runtime: None,
            started: Instant::now(),
        }
    }

    /// Starts the runtime with room for `buffer_bytes` of symmetric buffers, and says where we run.
    pub fn start(&mut self, buffer_bytes: usize, start_epoch: u64) -> Outcome<Rank> {
        if self.backend == Backend::Sim {
            let why = self.common.backend.0.map_or("no NVIDIA GPU was found", |_| "as asked");
            self.console.say(format_args!("Simulating on the CPU ({why}): timings mean nothing."));
        }
        let mut builder = Runtime::builder()
            .backend(self.backend)
            .heap_bytes(buffer_bytes + WORKSPACE_ROOM)
            .timeout(self.common.timeout)
            .simulated_device(SimulatedDevice {
                network_seed: self.common.seed,
                ..Default::default()
            })
            .multicast(self.common.multicast);
        if let Some(ranks) = self.common.domain_size {
            builder = builder.domain_size(ranks as usize);
        }
        let runtime = Rc::new(self.job.start(builder)?);
        self.runtime = Some(Rc::clone(&runtime));

        let topology = runtime.topology();
        self.report.domains = topology.domains();
        self.report.shared_gpu = topology.shares_gpu();
        self.report.ranks = topology.ranks().into();
        self.report.versions = runtime.versions().into_iter().collect();
        self.console.say(self.describe_machine());

        let world = runtime.world();
        let mut options = (world.communicator().start_epoch(start_epoch))
            .deterministic(self.common.deterministic)
            .max_sms(self.common.max_sms.unwrap_or(u32::MAX));
        if let Some(path) = &self.tuning {
            options = options.tuning_file(path);
        }
        let communicator = options.create()?;
        if let RuleSource::Ignored(path) = communicator.rule_source() {
            let path = path.display();
            self.console.complain(format_args!(
                "warning: {path} is ignored: it was tuned on other hardware"
            ));
        }
        let stream = world.vote("create a stream", runtime.stream())?;
        Ok(Rank { runtime, communicator, stream })
    }

    fn describe_machine(&self) -> String {
        let Report { ranks, domains, shared_gpu, versions, .. } = &self.report;
        let mut line = format!("{} in {}", count(ranks.len(), "rank"), count(*domains, "domain"));
        if let Some(nvshmem) = versions.get("nvshmem") {
            let sharing = if *shared_gpu { "a shared " } else { "" };
            line += &format!(", on {sharing}{}, with NVSHMEM {nvshmem}", ranks[0].device.name);
        }
        let one_host = ranks.iter().all(|rank| rank.host == ranks[0].host);
        line + match (*domains > 1, self.backend) {
            (true, Backend::Sim) => ". The network between domains is simulated.",
            (true, _) if one_host => {
                ". Domains talk through NVSHMEM's device API, but over no network."
            }
            _ => ".",
        }
    }

    /// The methods that `--method` names, with their kernels ready. Collective.
    pub fn prepare_methods(
        &mut self,
        communicator: &Communicator,
        dtypes: &[Dtype],
    ) -> Outcome<Vec<Method>> {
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
            self.console.say(match communicator.group().multicast() {
                Multicast::Hardware => "Multicast runs in hardware.",
                _ => "Multicast is emulated over peer pointers.",
            });
        }
        communicator.prepare(&methods, dtypes)?;
        Ok(methods)
    }

    /// Notes that a call ran by `plan`.
    pub fn record(&mut self, plan: &Plan, communicator: &Communicator) {
        self.report.methods_run.insert(plan.method());
        if plan.method().uses_multicast() {
            self.report.multicast = communicator.group().multicast().to_string();
        }
    }

    /// Rank 0 brings the report on disk up to date.
    pub fn write_report(&self) -> Outcome {
        if self.job.rank() == 0 { self.write_report_from_any_rank() } else { Ok(()) }
    }

    fn write_report_from_any_rank(&self) -> Outcome {
        let is_final = self.report.status != Status::Interrupted || self.report.verdict.is_some();
        let write = |path: &Option<PathBuf>, render: fn(&Report) -> Vec<u8>| {
            // A pipe cannot be rewritten, so it gets only the final report.
            let is_pipe = |path: &Path| path.metadata().is_ok_and(|f| !f.is_file() && !f.is_dir());
            let path = path.as_deref().filter(|path| is_final || !is_pipe(path));
            path.map_or(Ok(()), |path| files::write_atomically(path, &render(&self.report)))
        };
        write(&self.common.json, Report::to_json).and(write(&self.common.junit, junit::render))
    }

    /// Collective.
    pub fn stop_runtime(&mut self) -> Outcome {
        let runtime = self.runtime.take().and_then(Rc::into_inner);
        Ok(runtime.map_or(Ok(()), Runtime::destroy)?)
    }

    /// Ends a run in which nothing failed. Collective.
    pub fn pass(&mut self) -> Outcome {
        self.stop_runtime()?;
        self.report.status = Status::Pass;
        self.write_report()?;
        let Report { calls_checked, methods_run, multicast, backend, .. } = &self.report;
        if *calls_checked > 0 {
            let methods: Vec<_> = methods_run.iter().map(|method| method.name()).collect();
            self.console.say(format_args!(
                "PASS: {} checked in {:.1} s ({}; back end {backend}; multicast {multicast})",
                count(*calls_checked as usize, "call"),
                self.started.elapsed().as_secs_f64(),
                methods.join(", "),
            ));
        }
        Ok(())
    }

    /// Reports `failure` for the whole job.
    pub fn fail(&mut self, failure: Failure, absent: &[usize]) {
        let console = Console::new(true);
        let status = failure.status();
        let verdict = failure.into_verdict(absent);
        let replay = self.replay_command();
        match status {
            Some(Status::WrongResult | Status::Hang | Status::CallMismatch) => {
                console.complain(format_args!("FAIL: {}\nTo repeat: {replay}", verdict.message));
            }
            _ => console.error(&verdict.message),
        }
        // Bad usage has no status of its own, and must not leave "interrupted" behind.
        self.report.status = status.unwrap_or(Status::SetupFailed);
        (self.report.verdict, self.report.replay) = (Some(verdict), Some(replay));
        if let (Err(unwritten), Some(_)) = (self.write_report_from_any_rank(), status) {
            console.error(unwritten);
        }
    }

    fn replay_command(&self) -> String {
        let launcher = ["mpirun".into(), "-np".into(), self.job.size().to_string()];
        let own = std::env::args_os().map(|word| word.to_string_lossy().into_owned());
        let words: Vec<String> = launcher.into_iter().chain(own).collect();
        shlex::try_join(words.iter().map(String::as_str)).expect("arguments hold no NUL")
    }
}

/// "1 rank", "2 ranks".
pub fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}
