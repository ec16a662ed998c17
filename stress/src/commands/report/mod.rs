//! `stress report`: JSON reports become one HTML page, and are compared with a baseline.

mod baseline;
mod heat_map;
mod link_map;
mod page;
mod plot;
mod regression;
mod scaling;
mod summary;
mod suspects;
mod timings;
mod trend;

use std::path::PathBuf;

use baseline::BaselineComparison;
use clap::{ArgGroup, Args};

use crate::support::{
    console::Console,
    failure::{Failure, Outcome, Status},
    files,
    flags::Common,
    named_files::NamedFiles,
    report_file::load,
    saved_report::{SavedReport, Suspect, all_suspects},
    text::{count, printable},
};

/// The flags that each give it something to do.
const TASKS: [&str; 7] =
    ["html", "baseline", "json", "junit", "prometheus", "drain-list", "fail-on-degraded"];

#[derive(Debug, Args)]
#[command(group = ArgGroup::new("task").args(["html", "baseline", "json", "junit", "prometheus", "drain_list", "fail_on_degraded"]).required(true).multiple(true))]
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
    /// Plot each row against the date of its run
    #[arg(long, requires = "html")]
    trend: bool,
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
    let used = [&TASKS[..], &["trend"]].concat();
    let warnings = console.warn_about_other_flags(common, &used, "report runs no job");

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
    let outputs = [&args.html, &common.json, &common.junit, &common.prometheus, &common.drain_list];
    let stdout_is_taken = outputs.into_iter().flatten().any(|path| files::is_stdout(path));
    let say = |line: String| match stdout_is_taken {
        true => console.complain(printable(&line)),
        false => console.say(printable(&line)),
    };
    for report in reports.iter().filter(|report| !report.passed()) {
        say(format!("{}: its status is {}.", report.name, report.status));
    }
    let suspects = all_suspects(reports);
    suspects.iter().map(|&(_, own)| own).flat_map(Suspect::lines).for_each(say);
    if args.trend {
        if !trend::has_points(reports) {
            return Err(Failure::Usage(
                "--trend needs a report with timings and `started_at`".into(),
            ));
        }
        for report in trend::undated(reports) {
            say(format!("{}: not in the trend, since it has no `started_at`.", report.name));
        }
    }
    if let Some(path) = &args.html {
        files::write_atomically(path, page::render(reports, compared, args.trend).as_bytes())?;
        say(format!("Wrote {} from {}.", path.display(), count(reports.len(), "report")));
    }
    compared.into_iter().flat_map(BaselineComparison::lines).for_each(say);
    Ok(match compared.map_or(Ok(0), BaselineComparison::exit_code)? {
        0 if common.fail_on_degraded && !suspects.is_empty() => Status::Degraded.exit_code(),
        code => code,
    })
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

    /// `--html *.json` makes the first report an output, and no input. So do the others.
    fn protect_reports(&self, common: &Common) -> Outcome {
        let is_json = |path: &&PathBuf| path.extension().is_some_and(|own| own == "json");
        let is_of_a_run = |path: &&PathBuf| {
            let is_no_summary = |own: SavedReport| own.command.as_deref() != Some(summary::COMMAND);
            path.is_file() && !files::is_stdout(path) && load(path).is_ok_and(is_no_summary)
        };
        for (flag, endangered, instead) in [
            ("--html", self.html.as_ref().filter(is_json), "report.html"),
            ("--json", common.json.as_ref().filter(is_of_a_run), "summary.json"),
            ("--junit", common.junit.as_ref().filter(is_of_a_run), "summary.xml"),
            ("--prometheus", common.prometheus.as_ref().filter(is_of_a_run), "symheap.prom"),
            ("--drain-list", common.drain_list.as_ref().filter(is_of_a_run), "drain.txt"),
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
