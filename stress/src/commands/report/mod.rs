//! `stress report`: JSON reports become one HTML page, and are compared with a baseline.

mod baseline;
mod heat_map;
mod page;
mod plot;
mod regression;
mod timings;

use std::{
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use baseline::BaselineComparison;
use clap::{ArgGroup, Args};

use crate::support::{
    console::Console,
    failure::{Failure, Outcome},
    files,
    report_file::load,
    text::{count, printable},
};

#[derive(Debug, Args)]
#[command(group = ArgGroup::new("task").args(["html", "baseline"]).required(true).multiple(true))]
pub struct ReportArgs {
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

/// Returns the exit code.
pub fn run(args: &ReportArgs) -> u8 {
    let console = Console::new(true);
    summarise(args, console).unwrap_or_else(|failure| {
        console.error(&failure);
        failure.exit_code()
    })
}

fn summarise(args: &ReportArgs, console: Console) -> Outcome<u8> {
    args.protect_reports()?;
    let reports = args.reports.iter().map(|path| load(path)).collect::<Outcome<Vec<_>>>()?;
    let baseline = args.baseline.as_deref().map(load).transpose()?;
    let compared = baseline.as_ref().map(|baseline| BaselineComparison::new(&reports, baseline));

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
        files::write_atomically(path, page::render(&reports, compared.as_ref()).as_bytes())?;
        say(format!("Wrote {} from {}.", path.display(), count(reports.len(), "report")));
    }
    let Some(compared) = compared else { return Ok(0) };
    compared.lines().into_iter().for_each(say);
    compared.exit_code()
}

impl ReportArgs {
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

/// Whether both paths lead to one file, through whatever links.
fn is_same(one: &Path, other: impl AsRef<Path>) -> bool {
    let identity = |path: &Path| path.metadata().ok().map(|file| (file.dev(), file.ino()));
    identity(one).is_some_and(|file| identity(other.as_ref()) == Some(file))
}
