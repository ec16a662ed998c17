//! `stress report`: JSON reports become one HTML page, and are compared with a baseline.

mod baseline;
mod heat_map;
mod page;
mod plot;
mod regression;
mod scaling;
mod summary;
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
    flags::Common,
    named_files::NamedFiles,
    report_file::load,
    saved_report::SavedReport,
    text::{count, printable},
};

#[derive(Debug, Args)]
#[command(group = ArgGroup::new("task").args(["html", "baseline", "json", "junit"]).required(true).multiple(true))]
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
pub fn run(args: &ReportArgs, common: &Common) -> u8 {
    let console = Console::new(true);
    summarise(args, common, console).unwrap_or_else(|failure| {
        console.error(&failure);
        failure.exit_code()
    })
}

fn summarise(args: &ReportArgs, common: &Common, console: Console) -> Outcome<u8> {
    args.protect_reports(common)?;
    let is_own = |flag: &&str| ["html", "baseline", "json", "junit"].contains(flag);
    let unused = common.given.iter().map(String::as_str).filter(|flag| !is_own(flag));
    let warnings = common.warnings_about(&Vec::from_iter(unused), "report runs no job");
    warnings.iter().for_each(|warning| console.warn(warning));

    let (reports, baseline) = match args.load() {
        Ok(loaded) => loaded,
        // An earlier pass must not stand for this run.
        Err(failure) => {
            let outcome = Err(failure);
            return summary::write(common, &[], None, &outcome, &warnings).and(outcome);
        }
    };
    let compared = baseline.as_ref().map(|baseline| BaselineComparison::new(&reports, baseline));
    let outcome = present(args, common, &reports, compared.as_ref(), console);
    let written = summary::write(common, &reports, compared.as_ref(), &outcome, &warnings);
    outcome.and_then(|code| written.map(|()| code))
}

/// Writes the page and prints the comparison. Returns the exit code.
fn present(
    args: &ReportArgs,
    common: &Common,
    reports: &[SavedReport],
    compared: Option<&BaselineComparison>,
    console: Console,
) -> Outcome<u8> {
    // A file on standard output must not have other lines mixed into it.
    let mut outputs = [&args.html, &common.json, &common.junit].into_iter().flatten();
    let stdout_is_taken = outputs.any(|path| is_same(path, "/dev/stdout"));
    let say = |line: String| match stdout_is_taken {
        true => console.complain(printable(&line)),
        false => console.say(printable(&line)),
    };
    for report in reports.iter().filter(|report| !report.passed()) {
        say(format!("{}: its status is {}.", report.name, report.status));
    }
    if let Some(path) = &args.html {
        files::write_atomically(path, page::render(reports, compared).as_bytes())?;
        say(format!("Wrote {} from {}.", path.display(), count(reports.len(), "report")));
    }
    let Some(compared) = compared else { return Ok(0) };
    compared.lines().into_iter().for_each(say);
    compared.exit_code()
}

impl ReportArgs {
    pub fn files(&self) -> NamedFiles {
        NamedFiles::default()
            .reads("a report,", self.reports.iter().chain(&self.baseline))
            .writes("--html", &self.html)
    }

    /// The reports, and the baseline.
    fn load(&self) -> Outcome<(Vec<SavedReport>, Option<SavedReport>)> {
        let reports = self.reports.iter().map(|path| load(path)).collect::<Outcome<_>>()?;
        Ok((reports, self.baseline.as_deref().map(load).transpose()?))
    }

    /// `--html *.json` makes the first report an output, and no input. So do the other two.
    fn protect_reports(&self, common: &Common) -> Outcome {
        let is_json = |path: &&PathBuf| path.extension().is_some_and(|own| own == "json");
        let is_of_a_run = |path: &&PathBuf| {
            let is_no_summary = |own: SavedReport| own.command.as_deref() != Some(summary::COMMAND);
            path.is_file() && !is_same(path, "/dev/stdout") && load(path).is_ok_and(is_no_summary)
        };
        for (flag, endangered, instead) in [
            ("--html", self.html.as_ref().filter(is_json), "report.html"),
            ("--json", common.json.as_ref().filter(is_of_a_run), "summary.json"),
            ("--junit", common.junit.as_ref().filter(is_of_a_run), "summary.xml"),
        ] {
            if let Some(path) = endangered {
                return Err(Failure::Usage(format!(
                    "{flag} {} would overwrite a report; name a file such as {instead}",
                    path.display()
                )));
            }
        }
        Ok(())
    }
}

/// Whether both paths lead to one file, through whatever links.
fn is_same(one: &Path, other: impl AsRef<Path>) -> bool {
    let identity = |path: &Path| path.metadata().ok().map(|file| (file.dev(), file.ino()));
    identity(one).is_some_and(|file| identity(other.as_ref()) == Some(file))
}
