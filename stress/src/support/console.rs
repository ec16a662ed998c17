//! Text for people. One rank speaks for the job.

use std::{
    fmt::Display,
    fs,
    io::{self, IsTerminal, Write},
    os::unix::process::parent_id,
    time::{Duration, Instant},
};

use comfy_table::{CellAlignment, Table, presets};
use indicatif::{ProgressBar, ProgressDrawTarget, ProgressStyle};

use super::{flags::Common, launcher::is_launched};

const LOG_INTERVAL: Duration = Duration::from_secs(10);

#[derive(Clone, Copy)]
pub struct Console {
    speaks: bool,
}

impl Console {
    pub fn new(speaks: bool) -> Self {
        Self { speaks }
    }

    /// A closed pipe is no reason to fail a job, so errors are ignored here and below.
    pub fn say(self, line: impl Display) {
        if self.speaks {
            let _ = writeln!(io::stdout(), "{line}");
        }
    }

    /// Says the start of a line, which the next [`say`](Self::say) ends.
    pub fn begin_line(self, text: impl Display) {
        if self.speaks {
            let _ = write!(io::stdout(), "{text}").and_then(|()| io::stdout().flush());
        }
    }

    pub fn error(self, message: impl Display) {
        self.complain(format_args!("error: {message}"));
    }

    pub fn warn(self, message: impl Display) {
        self.complain(format_args!("warning: {message}"));
    }

    /// Warns about each flag that was given and is not `used`, and returns the warnings.
    pub fn warn_about_other_flags(self, common: &Common, used: &[&str], why: &str) -> Vec<String> {
        let others = common.given.iter().map(String::as_str).filter(|flag| !used.contains(flag));
        let warnings = common.warnings_about(&Vec::from_iter(others), why);
        warnings.iter().for_each(|warning| self.warn(warning));
        warnings
    }

    pub fn complain(self, line: impl Display) {
        if self.speaks {
            let _ = io::stderr().write_all(format!("{line}\n").as_bytes());
        }
    }

    /// Columns from `first_number` on are aligned to the right.
    pub fn table(self, header: Vec<String>, rows: Vec<Vec<String>>, first_number: usize) {
        let mut table = Table::new();
        table.load_preset(presets::NOTHING).set_header(header).add_rows(rows);
        for column in table.column_iter_mut().skip(first_number) {
            column.set_cell_alignment(CellAlignment::Right);
        }
        self.say(table.trim_fmt());
    }

    /// Without a `total`, it only counts.
    pub fn progress(self, total: Option<u64>, unit: &'static str) -> Progress {
        let target = match self.speaks && person_is_watching() {
            true => ProgressDrawTarget::term_like_with_hz(Box::new(::console::Term::stderr()), 10),
            false => ProgressDrawTarget::hidden(),
        };
        let template = match total {
            Some(_) => format!("{{bar:30}} {{human_pos}}/{{human_len}} {unit}, {{eta}} left"),
            None => format!("{{spinner}} {{human_pos}} {unit} in {{elapsed}}"),
        };
        let style = ProgressStyle::with_template(&template).expect("the template is valid");
        let bar = ProgressBar::with_draw_target(total, target).with_style(style);
        Progress { console: self, bar, unit, last_line: Instant::now() }
    }
}

/// A launcher puts pipes between its ranks and the terminal, so there its own stderr decides.
fn person_is_watching() -> bool {
    if !is_launched() {
        return io::stderr().is_terminal();
    }
    fs::read_link(format!("/proc/{}/fd/2", parent_id()))
        .is_ok_and(|target| target.starts_with("/dev/pts"))
}

/// A bar on a terminal; in a log, a plain line now and then.
pub struct Progress {
    console: Console,
    bar: ProgressBar,
    unit: &'static str,
    last_line: Instant,
}

impl Progress {
    pub fn advance(&mut self, steps: u64) {
        self.bar.inc(steps);
        if self.bar.is_hidden() && self.last_line.elapsed() >= LOG_INTERVAL {
            self.last_line = Instant::now();
            let (done, total) = (
                self.bar.position(),
                self.bar.length().map_or(String::new(), |total| format!("/{total}")),
            );
            let (unit, seconds) = (self.unit, self.bar.elapsed().as_secs());
            let left =
                self.bar.length().map(|total| seconds * total.saturating_sub(done) / done.max(1));
            let left = left.map_or(String::new(), |seconds| format!(", about {seconds} s left"));
            self.console.say(format_args!("{done}{total} {unit} after {seconds} s{left}"));
        }
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        self.bar.finish_and_clear();
    }
}
