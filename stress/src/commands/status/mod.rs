//! `stress status`: what every rank of a running job is doing now.

mod table;

use clap::Args;
use serde_json::json;
use symheap::LocalJob;

use crate::support::{
    console::Console,
    failure::{Failure, Outcome},
    files,
    flags::Common,
    siblings,
    text::count,
};

#[derive(Debug, Args)]
pub struct StatusArgs {
    /// A rank's process, or the launcher's [default: your only job on this host]
    pid: Option<u32>,
}

/// Returns the exit code.
pub fn run(args: &StatusArgs, common: &Common) -> u8 {
    let console = Console::new(true);
    console.warn_about_other_flags(common, &["json"], "status only looks at a job");
    show(args, common).map_or_else(
        |failure| {
            console.error(&failure);
            failure.exit_code()
        },
        |()| 0,
    )
}

fn show(args: &StatusArgs, common: &Common) -> Outcome {
    let status = find_job(args.pid)?.status()?;
    let console = Console::new(!common.json.as_deref().is_some_and(files::is_stdout));
    table::print(&status.ranks, console);
    let json = json!({ "schema": 1, "command": "status", "ranks": status.ranks });
    let write = |path| files::write_atomically(path, format!("{json:#}\n").as_bytes());
    common.json.as_deref().map_or(Ok(()), write)
}

fn find_job(pid: Option<u32>) -> Outcome<LocalJob> {
    let mut jobs = LocalJob::all()?;
    if let Some(pid) = pid {
        let has_rank = |job: &LocalJob| job.process_ids().contains(&pid);
        // A rank may have started other jobs, which are not meant.
        if jobs.iter().any(has_rank) {
            jobs.retain(has_rank);
        } else {
            let is_below = |rank| siblings::ancestors(rank).any(|ancestor| ancestor == pid);
            jobs.retain(|job| job.process_ids().into_iter().any(is_below));
        }
    }
    Err(Failure::Usage(match (&jobs[..], pid) {
        ([job], _) => return Ok(job.clone()),
        ([], None) => "you have no job on this host that uses symheap".into(),
        ([], Some(pid)) => format!("process {pid} is no rank or launcher of a job of yours"),
        (several, _) => {
            let line = |job: &LocalJob| {
                let ids = job.process_ids();
                format!("\n  stress status {}    # {} here", ids[0], count(ids.len(), "rank"))
            };
            let choices = String::from_iter(several.iter().map(line));
            format!("there are {} jobs; choose one:{choices}", several.len())
        }
    }))
}
