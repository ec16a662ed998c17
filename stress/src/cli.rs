//! The command line. Each command keeps its own flags in its own module.

use std::{collections::BTreeSet, ffi::OsString};

use clap::{
    ArgMatches, Args, CommandFactory, FromArgMatches, Parser, error::ErrorKind, parser::ValueSource,
};

use crate::{
    commands::{
        all_gather::AllGatherArgs, apply::ApplyArgs, barrier::BarrierArgs, bench::BenchArgs,
        check::CheckArgs, diagnose::DiagnoseArgs, info::InfoArgs, report::ReportArgs,
        status::StatusArgs, suite::Suite, sweep::SweepArgs, tune::TuneArgs,
    },
    support::{
        flags::{Common, Flags},
        named_files::NamedFiles,
    },
};

const EXIT_CODES: &str = "Without a command, `check` runs. Flags also take underscores.

Exit codes: 0 pass, 1 wrong result, 2 bad usage, 3 hang, 4 call mismatch, 5 unsupported,
6 set-up failed, 7 regression, 8 interrupted, 9 degraded.";

/// Checks and times GPU collectives. Run it under mpirun or srun, or alone as one rank.
#[derive(Debug, Parser)]
#[command(name = "stress", version, after_help = EXIT_CODES, args_override_self = true)]
pub enum Command {
    /// Check all-reduce under random sizes and stragglers
    Check(Flags<CheckArgs>),
    /// Measure latency and bandwidth by size
    Bench(Flags<BenchArgs>),
    /// Time the fused all-reduce over a grid of shapes, into a CSV file that can be resumed
    Sweep(Flags<SweepArgs>),
    /// Check and time all-gather sessions and reduce-scatter
    #[command(alias = "all_gather")]
    AllGather(Flags<AllGatherArgs>),
    /// Check and time the barrier; create and destroy under pressure
    Barrier(Flags<BarrierArgs>),
    /// Run one collective on tensors from a file
    Apply(Flags<ApplyArgs>),
    /// Measure this machine's crossovers and save them for `auto`
    Tune(Flags<TuneArgs>),
    /// Find the bad GPU, link, NIC or host
    Diagnose(Flags<DiagnoseArgs>),
    /// Show what every rank of a running job is doing
    Status(Flags<StatusArgs>),
    /// Turn JSON reports into one HTML page; compare them with a baseline
    Report(Flags<ReportArgs>),
    /// Run many jobs unattended, and judge each by its report
    #[command(subcommand)]
    Suite(Suite),
    /// Show libraries, topology, and which methods can run
    Info(Flags<InfoArgs>),
    /// Print a shell's completion script
    Completions(Flags<CompletionsArgs>),
}

#[derive(Debug, Args)]
pub struct CompletionsArgs {
    pub shell: clap_complete::Shell,
}

impl Command {
    /// The common flags may come before the command, so the top level lists them too.
    fn grammar() -> clap::Command {
        Common::augment_args(Self::command())
    }

    pub fn completions(shell: clap_complete::Shell) -> Vec<u8> {
        let mut script = Vec::new();
        clap_complete::generate(shell, &mut Self::grammar(), "stress", &mut script);
        script
    }

    pub fn from_words(words: impl IntoIterator<Item = OsString>) -> Result<Self, clap::Error> {
        let mut words = respell(words.into_iter().collect());
        let asks_about_all =
            |word: &OsString| ["-h", "--help", "-V", "--version"].iter().any(|w| word == w);
        match first_positional(&words) {
            Some(at) => words[1..=at].rotate_right(1),
            None if words.get(1).is_some_and(asks_about_all) => {}
            None => words.insert(words.len().min(1), "check".into()),
        }
        let mut grammar = Self::grammar();
        let matches = grammar.try_get_matches_from_mut(words)?;
        let mut command = Self::from_arg_matches(&matches)?;
        if let Some(common) = command.common_mut() {
            common.given = given_flags(&grammar, &matches);
        }
        // Here, because a command starts by replacing its reports.
        let conflict = |why| clap::Error::raw(ErrorKind::ArgumentConflict, why + "\n");
        command.files().check().map_err(conflict)?;
        Ok(command)
    }

    fn common_mut(&mut self) -> Option<&mut Common> {
        match self {
            Self::Check(Flags { common, .. })
            | Self::Bench(Flags { common, .. })
            | Self::Sweep(Flags { common, .. })
            | Self::AllGather(Flags { common, .. })
            | Self::Barrier(Flags { common, .. })
            | Self::Apply(Flags { common, .. })
            | Self::Tune(Flags { common, .. })
            | Self::Diagnose(Flags { common, .. })
            | Self::Status(Flags { common, .. })
            | Self::Report(Flags { common, .. })
            | Self::Info(Flags { common, .. })
            | Self::Completions(Flags { common, .. }) => Some(common),
            Self::Suite(_) => None,
        }
    }

    fn files(&self) -> NamedFiles {
        const TABLE: &str = "the tuning table";
        let none = NamedFiles::default();
        let (own, common) = match self {
            Self::Check(Flags { common, .. })
            | Self::AllGather(Flags { common, .. })
            | Self::Barrier(Flags { common, .. })
            | Self::Diagnose(Flags { common, .. })
            | Self::Status(Flags { common, .. })
            | Self::Info(Flags { common, .. }) => (none, common),
            Self::Bench(Flags { own, common }) => (own.files(), common),
            Self::Sweep(Flags { own, common }) => (own.files(), common),
            Self::Apply(Flags { own, common }) => (own.files(), common),
            Self::Report(Flags { own, common }) => (own.files(), common),
            // It updates its table, which is therefore no clash with `--tuning`.
            Self::Tune(Flags { own, common }) => (none.reads(TABLE, [own.table(common)]), common),
            Self::Suite(suite) => return suite.files(),
            Self::Completions(_) => return none,
        };
        own.reads(TABLE, [common.tuning_path()])
            .writes("--json", &common.json)
            .writes("--junit", &common.junit)
            .writes("--prometheus", &common.prometheus)
            .writes("--drain-list", &common.drain_list)
    }
}

/// The long names of the flags that were typed, and did not just get their defaults.
fn given_flags(grammar: &clap::Command, matches: &ArgMatches) -> BTreeSet<String> {
    let Some((name, matches)) = matches.subcommand() else { return BTreeSet::new() };
    let flags = grammar.find_subcommand(name).into_iter().flat_map(clap::Command::get_arguments);
    let typed = matches
        .ids()
        .filter(|id| matches.value_source(id.as_str()) == Some(ValueSource::CommandLine));
    let typed: Vec<_> = typed.collect();
    let flags = flags.filter(|flag| typed.contains(&flag.get_id()));
    flags.filter_map(|flag| flag.get_long().map(String::from)).collect()
}

/// Turns the spellings that clap cannot take into those that it can.
fn respell(words: Vec<OsString>) -> Vec<OsString> {
    let like_mpirun = |word: OsString| if word == "-np" { "--np".into() } else { word };
    match words.get(1..3) {
        Some([command, suite]) if command == "suite" && suite == "nightly" => {
            words.into_iter().map(like_mpirun).map(with_hyphens).collect()
        }
        // The other suites end in another program's flags, which must reach it as they are.
        Some([command, _]) if command == "suite" => words,
        _ => words.into_iter().map(with_hyphens).collect(),
    }
}

/// `--max_nbytes=a_b` becomes `--max-nbytes=a_b`.
fn with_hyphens(word: OsString) -> OsString {
    match word.to_str() {
        Some(flag) if flag.starts_with("--") => {
            let (name, value) = flag.split_at(flag.find('=').unwrap_or(flag.len()));
            (name.replace('_', "-") + value).into()
        }
        _ => word,
    }
}

/// Where the command stands, if anywhere: flags may come before it.
fn first_positional(words: &[OsString]) -> Option<usize> {
    let root = Command::grammar();
    // Whether `next` is the value of the flag `word`.
    let takes = |word: &str, next: &str| {
        let mut flags = root.get_subcommands().flat_map(clap::Command::get_arguments);
        let flag = flags
            .find(|flag| word.strip_prefix("--").is_some_and(|long| flag.get_long() == Some(long)));
        match flag {
            Some(flag) if !flag.get_action().takes_values() => false,
            Some(flag) if flag.get_num_args().is_some_and(|count| count.min_values() == 0) => {
                !next.starts_with('-') && root.find_subcommand(next).is_none()
            }
            _ => !word.contains('=') && (word.starts_with("--") || word.len() <= 2),
        }
    };
    let mut at = 1;
    loop {
        let word = words.get(at)?.to_string_lossy();
        if !word.starts_with('-') {
            return Some(at);
        }
        at += 1 + usize::from(takes(&word, &words.get(at + 1)?.to_string_lossy()));
    }
}

#[cfg(test)]
mod tests {
    use symheap::{Dtype, Method};

    use super::*;
    use crate::support::values::MethodChoice;

    fn parse(line: &str) -> Command {
        Command::from_words(line.split(' ').map(OsString::from)).unwrap()
    }

    #[test]
    fn check_is_the_default_and_flags_may_precede_a_command() {
        Command::grammar().debug_assert();
        assert!(matches!(parse("stress"), Command::Check(_)));
        assert!(matches!(parse("stress --graph --json info"), Command::Check(_)));
        assert!(matches!(parse("stress --backend sim --iters 3 bench"), Command::Bench(_)));
        for flags in ["--profile", "--profile t.json", "--profile --iters 3", "-n3 -d float"] {
            assert!(matches!(parse(&format!("stress {flags} bench")), Command::Bench(_)));
        }
    }

    #[test]
    fn flags_take_underscores_and_names_ignore_case() {
        let command =
            parse("stress --max_nbytes=8K --json=a_b --method TWO_SHOT,all --dtype Float16");
        let Command::Check(Flags { common, .. }) = command else { panic!("{command:?}") };
        assert_eq!(common.json, Some("a_b".into()));
        assert_eq!(common.method, [MethodChoice::One(Method::TwoShot), MethodChoice::All]);
        assert_eq!(common.dtypes(), [Dtype::Fp16]);
    }
}
