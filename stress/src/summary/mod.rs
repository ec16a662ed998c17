//! `stress report`: JSON reports become one HTML page, and are compared with a baseline.

mod heat_map;
mod load;
mod page;
mod plot;
mod regression;
pub mod saved;
mod timings;

use std::{
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use clap::{ArgGroup, Args};
use load::load;
use regression::Comparison;
use saved::{SavedReport, printable};

use crate::{
    console::Console,
    failure::{Failure, Outcome},
    files,
    session::count,
};

const REGRESSION_EXIT_CODE: u8 = 7;

#[derive(Debug, Args)]
#[command(group = ArgGroup::new("task").args(["html", "baseline"]).required(true).multiple(true))]
pub struct SummaryArgs {
    /// Reports that --json wrote
    #[arg(required = true, value_name = "REPORT.json")]
    reports: Vec<PathBuf>,
    /// Write one self-contained page with plots, waits and verdicts
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    /// Exit with code 7 if a row is slower than in this report, beyond the noise of both
    #[arg(long, value_name = "OLD.json")]
    baseline: Option<PathBuf>,
}

/// The baseline, and how each report stands against it.
struct Standings<'a> {
    baseline: &'a SavedReport,
    reports: Vec<(&'a SavedReport, Comparison<'a>)>,
}

/// Returns the exit code.
pub fn run(args: &SummaryArgs, console: Console) -> Result<u8, Failure> {
    args.protect_reports()?;
    let reports = args.reports.iter().map(|path| load(path)).collect::<Outcome<Vec<_>>>()?;
    let baseline = args.baseline.as_deref().map(load).transpose()?;
    let standings = baseline.as_ref().map(|baseline| Standings::new(&reports, baseline));

    // A page on standard output must not have other lines mixed into it.
    let page_is_on_stdout = args.html.as_ref().is_some_and(|html| is_same(html, "/dev/stdout"));
    let say = |line: String| match page_is_on_stdout {
        true => console.complain(printable(&line)),
        false => console.say(printable(&line)),
    };
    for report in reports.iter().filter(|report| !report.passed()) {
        say(format!("{}: its status is {}.", report.name, report.status));
    }
    if let Some(path) = &args.html {
        files::write_atomically(path, page::render(&reports, standings.as_ref()).as_bytes())?;
        say(format!("Wrote {} from {}.", path.display(), count(reports.len(), "report")));
    }
    let Some(standings) = standings else { return Ok(0) };
    standings.lines().into_iter().for_each(say);
    standings.exit_code()
}

impl SummaryArgs {
    fn protect_reports(&self) -> Outcome {
        let Some(html) = &self.html else { return Ok(()) };
        let is_input = self.reports.iter().chain(&self.baseline).any(|input| is_same(html, input));
        // `--html *.json` makes the first report the page, and no input.
        if is_input || html.extension().is_some_and(|extension| extension == "json") {
            let html = html.display();
            return Err(Failure::Usage(format!(
                "--html {html} would overwrite a report; name a file such as report.html"
            )));
        }
        Ok(())
    }
}

impl<'a> Standings<'a> {
    fn new(reports: &'a [SavedReport], baseline: &'a SavedReport) -> Self {
        let reports = reports.iter().map(|report| (report, Comparison::new(report, baseline)));
        Self { baseline, reports: reports.collect() }
    }

    fn regression_count(&self) -> usize {
        self.reports.iter().map(|(_, comparison)| comparison.regressions().len()).sum()
    }

    fn compared_nothing(&self) -> bool {
        !self.reports.iter().any(|(_, comparison)| comparison.took_place())
    }

    /// Among timed reports, it goes without saying that the others were not compared.
    fn worth_telling(&self) -> impl Iterator<Item = &(&'a SavedReport, Comparison<'a>)> {
        let tell_all = self.compared_nothing();
        self.reports.iter().filter(move |(report, _)| tell_all || !report.results.is_empty())
    }

    fn lines(&self) -> Vec<String> {
        let mut lines = Vec::new();
        for (report, comparison) in self.worth_telling() {
            lines.push(format!("{}: {comparison}.", report.name));
            lines.extend(comparison.regressions().iter().map(|pair| format!("  SLOWER: {pair}")));
            if comparison.took_place() {
                lines.extend(report.caveats().iter().map(|caveat| format!("  {caveat}")));
            }
        }
        lines
    }

    fn exit_code(&self) -> Outcome<u8> {
        if self.compared_nothing() {
            let SavedReport { name, results, .. } = self.baseline;
            let why = if results.is_empty() { ", which has no timings" } else { "" };
            return Err(Failure::Usage(format!("no report could be compared with {name}{why}")));
        }
        Ok(if self.regression_count() > 0 { REGRESSION_EXIT_CODE } else { 0 })
    }
}

/// Whether both paths lead to one file, through whatever links.
fn is_same(one: &Path, other: impl AsRef<Path>) -> bool {
    let identity = |path: &Path| path.metadata().ok().map(|file| (file.dev(), file.ino()));
    identity(one).is_some_and(|file| identity(other.as_ref()) == Some(file))
}
