//! Faults as real jobs have them: several at once, before and after the work, or after a suspension.

use libc::{SIGKILL, SIGSTOP};
use rand::{Rng, seq::IndexedRandom};
use rand_chacha::ChaCha8Rng;
use serde_json::json;

use super::{
    SHAPES, TIMEOUT_SECONDS, any_method, any_victim, healthy::SUSPENSION, maybe_graph, run_series,
};
use crate::{
    harness::{Folder, Run},
    trap::trap,
};

/// Two faults at one call, and the kind of the verdict that names both.
const PAIRS: [(&str, &str, &str); 10] = [
    ("stall", "stall", "not_issued"),
    ("close", "stall", "not_issued"),
    ("close", "close", "not_issued"),
    ("block", "stall", "not_started"),
    ("block", "block", "not_started"),
    ("stop", "stall", "unresponsive"),
    ("stop", "stop", "unresponsive"),
    ("freeze", "freeze", "stuck_in_kernel"),
    ("skip", "skip", "call_skipped"),
    ("corrupt", "corrupt", "wrong_output"),
];
const SET_UP_STEPS: [&str; 4] =
    ["find its domain", "create a communicator", "create a stream", "prepare its kernels"];
const TEARDOWN_STEPS: [&str; 3] = ["shut down", "free the symmetric heap", "MPI_Finalize"];

#[test]
fn wider_faults_are_blamed_on_the_right_ranks() {
    const LIVES: [fn(&mut Trial); 6] = [
        |trial| trial.after_a_suspension(),
        |trial| trial.early_close(),
        |trial| trial.two_at_once(),
        |trial| trial.at_one_of(&SET_UP_STEPS),
        |trial| trial.at_one_of(&TEARDOWN_STEPS),
        |trial| trial.after_graphs(),
    ];
    run_series(0..6, 3, |n, random| {
        let (ranks, domain) = *SHAPES[1..7].choose(random).unwrap();
        let (victim, call) = (any_victim(random, ranks), random.random_range(0..12));
        let folder = &Folder::new();
        let mut trial = Trial { n, random, folder, ranks, domain, victim, call };
        LIVES[n as usize % LIVES.len()](&mut trial);
        folder.assert_no_rank_is_left();
    });
}

struct Trial<'a> {
    n: u64,
    random: &'a mut ChaCha8Rng,
    folder: &'a Folder,
    ranks: usize,
    domain: usize,
    victim: usize,
    call: u64,
}

impl Trial<'_> {
    fn early_close(&mut self) {
        let command = self.any_command();
        let run = self.plant(&command, &[("close", self.victim)]);
        run.blames("not_issued", &[self.victim]);
        assert!(run.stderr.contains("has closed"), "{run}");
    }

    fn two_at_once(&mut self) {
        let (first, second, kind) = PAIRS[self.n as usize / 6 % PAIRS.len()];
        // A stopped rank also holds back its last call's puts, which the other victim may need.
        if first == "stop" {
            self.domain = self.ranks;
        }
        let (command, other) = (self.check(), self.another_rank());
        let run = self.plant(&command, &[(first, self.victim), (second, other)]);
        run.blames(kind, &[self.victim.min(other), self.victim.max(other)]);
    }

    /// Beside a rank that is merely slow.
    fn after_graphs(&mut self) {
        let faults = [("stall", "not_issued"), ("close", "not_issued"), ("block", "not_started")];
        let (fault, kind) = *faults.choose(self.random).unwrap();
        self.call += 4;
        let slow = format!("--inject slow:rank={},call=3", self.another_rank());
        let command = format!("{} --graph {slow}", self.check());
        self.plant(&command, &[(fault, self.victim)]).blames(kind, &[self.victim]);
    }

    fn at_one_of(&mut self, steps: &[&str]) {
        let step = steps.choose(self.random).unwrap();
        let fates = [(SIGSTOP, "unresponsive"), (SIGSTOP, "unresponsive"), (SIGKILL, "died")];
        let (signal, kind) = *fates.choose(self.random).unwrap();
        let command = self.check() + " --verify-shapes 1 --verify-hang 0";
        let trap = trap(step, Some(self.victim), signal);
        let run = self.folder.stress_under(self.ranks, &trap, &self.flags(&command));
        run.blames(kind, &[self.victim]);
    }

    /// The watchdog must neither count the suspension nor have gone blind in it.
    fn after_a_suspension(&mut self) {
        let command = self.check() + " --duration 100 --verify-hang 3";
        let (flags, Self { folder, ranks, victim, .. }) = (self.flags(&command), &*self);
        let meddle = || {
            folder.suspend_ranks(SUSPENSION);
            let calls = folder.report()["calls_checked"].clone();
            folder.await_report(|report| {
                report["calls_checked"] != calls || report["status"] != "interrupted"
            });
            assert_eq!(folder.report()["verdict"], json!(null), "{flags}");
            folder.ranks()[*victim].signal(SIGSTOP);
        };
        let job = || folder.stress(*ranks, &flags);
        let run = folder.meddle_with(job, || folder.has_checked_calls(), meddle);
        run.blames("unresponsive", &[*victim]);
    }

    fn plant(&self, command: &str, faults: &[(&str, usize)]) -> Run {
        let inject =
            |(fault, rank): &_| format!(" --inject {fault}:rank={rank},call={}", self.call);
        let flags = self.flags(command) + &String::from_iter(faults.iter().map(inject));
        let run = self.folder.stress(self.ranks, &flags);
        assert_eq!(run.report["verdict"]["call"], self.call, "{run}");
        run
    }

    fn flags(&self, command: &str) -> String {
        let Self { n, domain, .. } = self;
        format!("{command} --domain-size {domain} --seed {n} --timeout {TIMEOUT_SECONDS}")
    }

    fn check(&mut self) -> String {
        let (method, graph) = (any_method(self.random), maybe_graph(self.random));
        format!(
            "--method {method} {graph} --iters 1 --verify-shapes 3 --verify-hang 12 --max-nbytes 8K"
        )
    }

    fn any_command(&mut self) -> String {
        match self.random.random_range(0..4) {
            0 => "all-gather --no-bench --num-ops 16 --num-stress-iterations 1".into(),
            1 => "barrier --iters 20".into(),
            _ => self.check(),
        }
    }

    fn another_rank(&mut self) -> usize {
        (self.victim + self.random.random_range(1..self.ranks)) % self.ranks
    }
}
