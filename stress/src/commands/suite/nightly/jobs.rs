//! The jobs of a nightly run, as data.

use symheap::{Backend, VerdictKind};

use super::expectation::{Evidence, Expectation};
use crate::support::failure::Status;

const STRAGGLER: &str = "--simulate-straggler --straggler-max-ms 2";
/// The types that every method takes.
const FLOATS: &str = "--dtype bf16,fp16,fp32";

/// One launch of `stress`.
pub struct Job {
    pub name: String,
    /// Split at spaces.
    pub flags: String,
    pub expectation: Expectation,
    /// Whether it plants a fault, so that a failed report is the right one.
    pub is_self_test: bool,
}

impl Job {
    fn variant(self, suffix: &str, flags: &str) -> Self {
        let (name, flags) = (format!("{}-{suffix}", self.name), format!("{} {flags}", self.flags));
        Self { name, flags, ..self }
    }
}

/// What decides which jobs there are.
pub struct Matrix {
    pub backend: Backend,
    pub ranks: usize,
    pub quick: bool,
}

impl Matrix {
    pub fn info(&self) -> Job {
        self.job("info", "info", Status::Pass, Evidence::Methods)
    }

    pub fn diagnose(&self) -> Job {
        self.job("diagnose", "diagnose", Status::Pass, Evidence::Probes)
    }

    /// Each method runs alone, so that a broken one hides no other, and then all run interleaved.
    pub fn checks(&self, methods: &[String]) -> Vec<Job> {
        let effort = match self.backend {
            _ if self.quick => "--iters 1 --verify-shapes 2 --verify-hang 6 --max-nbytes 64K",
            Backend::Sim => "--iters 1 --verify-shapes 5 --verify-hang 10",
            _ => "--iters 2",
        };
        let check = |name: &str, subject: &str, flags: &str| {
            let flags = format!("check {subject} {flags}");
            self.job(&format!("check-{name}"), &flags, Status::Pass, Evidence::CheckedCalls)
        };
        let of_methods = |methods: &str| format!("--method {methods} {FLOATS}");
        let alone = if self.quick { &[] } else { methods };
        let mut jobs = Vec::new();
        for method in alone.iter().map(String::as_str).chain(["all"]) {
            for (suffix, graph, straggler) in [
                ("", "", ""),
                ("-graph", "--graph", ""),
                ("-straggler", "", STRAGGLER),
                ("-graph-straggler", "--graph", STRAGGLER),
            ] {
                let flags = format!("{effort} {graph} {straggler}");
                jobs.push(check(&format!("{method}{suffix}"), &of_methods(method), &flags));
            }
        }
        let late = format!("{effort} --graph {STRAGGLER}");
        jobs.push(check("collectives", "--collective all", &late));
        jobs.push(check("fused", "--pattern kARResidualRMSNormOutFP8Quant", &late));
        if !self.quick {
            let largest = if self.backend == Backend::Sim { "1M" } else { "64M" };
            let large =
                format!("--max-nbytes {largest} --iters 1 --verify-shapes 3 --verify-hang 3");
            jobs.push(check(
                "all-small",
                &of_methods("all,auto"),
                &format!("{effort} --max-nbytes 4K"),
            ));
            jobs.push(check("all-large", &of_methods("all,auto"), &large));
            let briefly = "--iters 1 --verify-shapes 1 --verify-hang 3";
            jobs.push(check("reductions", "--op all --dtype all", briefly));
        }
        jobs
    }

    pub fn bench(&self) -> Job {
        let scope = if self.quick { "--sizes 1K,8K,64K" } else { FLOATS };
        let effort = if self.backend == Backend::Sim { "--iters 5 --warmup-iters 1" } else { "" };
        let flags =
            format!("bench --collective all --method all,auto --compare copy {scope} {effort}");
        self.job("bench", &flags, Status::Pass, Evidence::CheckedCalls)
    }

    /// The detector must blame the right rank, which is another one for each fault.
    pub fn self_tests(&self) -> Vec<Job> {
        let mut faults = vec![
            ("corrupt", Status::WrongResult, Some("wrong_output")),
            ("slow", Status::Pass, None),
            ("mismatch", Status::CallMismatch, Some(VerdictKind::ArgumentsDiffer.name())),
            ("skip", Status::Hang, Some(VerdictKind::CallSkipped.name())),
            ("stall", Status::Hang, Some(VerdictKind::NotIssued.name())),
            ("block", Status::Hang, Some(VerdictKind::NotStarted.name())),
            ("drop_signal", Status::Hang, Some(VerdictKind::SignalLost.name())),
        ];
        // Killing a rank whose kernel spins can leave its GPU unusable for the next job.
        if self.backend == Backend::Sim {
            faults.extend([
                ("stop", Status::Hang, Some(VerdictKind::Unresponsive.name())),
                ("kill", Status::Interrupted, Some(VerdictKind::Died.name())),
            ]);
        }
        let victims = (0..self.ranks).cycle();
        let plant = |((fault, status, kind), rank)| self.self_test(fault, &[rank], status, kind);
        let mut jobs: Vec<Job> = faults.into_iter().zip(victims).map(plant).collect();

        let absent = |fault, victims: &[usize]| {
            self.self_test(fault, victims, Status::Hang, Some(VerdictKind::NotIssued.name()))
        };
        let last = self.ranks - 1;
        jobs.push(absent("close", &[last]));
        // The victim falls asleep on the host, between two replays of a graph.
        jobs.push(absent("stall", &[last]).variant("graph", "--graph"));
        // A third rank must be there to wait for the two.
        jobs.extend((self.ranks > 2).then(|| absent("stall", &[0, last]).variant("two", "")));

        for (defect, status) in [("bad_gpu", Status::WrongResult), ("slow_gpu", Status::Degraded)] {
            let flags = format!("diagnose --inject {defect}:rank={last}");
            let job = self.job(
                &format!("self-test-{defect}"),
                &flags,
                status,
                Evidence::SuspectGpu(last),
            );
            jobs.push(Job { is_self_test: true, ..job });
        }
        jobs
    }

    /// Without a verdict's `kind`, the fault must show as a straggler.
    fn self_test(
        &self,
        fault: &str,
        victims: &[usize],
        status: Status,
        kind: Option<&'static str>,
    ) -> Job {
        // Two ranks that disagree have no majority, so both are named.
        let is_tie = status == Status::CallMismatch && self.ranks == 2;
        let culprits = if is_tie { vec![0, 1] } else { victims.into() };
        let (lateness, evidence) = match kind {
            Some(kind) => ("", Evidence::Verdict { kind, culprits }),
            None => (",ms=20", Evidence::Straggler(victims[0])),
        };
        let inject = |rank| format!("--inject {fault}:rank={rank},call=10{lateness} ");
        let flags = format!(
            "check --method two_shot {}--timeout 5 --iters 2 --verify-hang 20 --max-nbytes 64K",
            String::from_iter(victims.iter().map(inject))
        );
        Job {
            is_self_test: true,
            ..self.job(&format!("self-test-{fault}"), &flags, status, evidence)
        }
    }

    fn job(&self, name: &str, flags: &str, status: Status, evidence: Evidence) -> Job {
        let Self { backend, ranks: world_size, .. } = *self;
        Job {
            name: name.into(),
            flags: format!("{flags} --backend {backend}"),
            expectation: Expectation { status, backend, world_size, evidence },
            is_self_test: false,
        }
    }
}
