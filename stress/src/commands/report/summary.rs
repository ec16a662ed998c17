//! What `stress report` found, in the files that other programs read.

use serde_json::{Value, json};

use super::baseline::BaselineComparison;
use crate::support::{
    drain_list,
    failure::{Outcome, Status},
    files,
    flags::Common,
    junit, metrics,
    saved_report::{SavedReport, all_suspects},
    text::count,
};

/// The `command` of a summary.
pub const COMMAND: &str = "report";

/// `outcome` is the command's own, which the failure of a run among `reports` does not change.
pub fn write(
    common: &Common,
    reports: &[SavedReport],
    compared: Option<&BaselineComparison>,
    outcome: &Outcome<u8>,
    warnings: &[String],
) -> Outcome {
    let regressions: Vec<_> = compared.into_iter().flat_map(|own| own.regressions()).collect();
    let suspects = all_suspects(reports);
    let (status, message) = match outcome {
        Err(failure) => ("setup_failed", Some(failure.to_string())),
        Ok(code) if *code == Status::Degraded.exit_code() => {
            ("degraded", suspects.first().map(|(_, worst)| worst.headline()))
        }
        Ok(_) if regressions.is_empty() => ("pass", None),
        Ok(_) => {
            let lines =
                regressions.iter().map(|(report, pair)| format!("\n{}: {pair}", report.name));
            let headline = count(regressions.len(), "regression");
            ("regression", Some(headline + &lines.collect::<String>()))
        }
    };
    let regressions = regressions.iter().map(|(report, pair)| {
        let row = pair.new;
        json!({
            "file": report.name, "op": row.op, "reduction": row.reduction,
            "hidden": row.hidden, "sharded_residual": row.sharded_residual, "method": row.series(),
            "dtype": row.dtype, "bytes": row.bytes, "buffers": row.buffers, "in_place": row.in_place,
            "time_us": row.time_us, "baseline_us": pair.old.time_us, "limit_us": pair.limit_us(),
        })
    });
    let runs = reports.iter().map(|report| json!({ "file": report.name, "status": report.status }));
    let mut summary = json!({
        "schema": 1,
        "status": status,
        "command": COMMAND,
        "warnings": warnings,
        "verdict": message.map(|message| json!({ "message": message })),
        "reports": Value::from_iter(runs),
        "baseline": compared.map(|own| &own.baseline.name),
        "regressions": Value::from_iter(regressions),
    });

    // Before it gets the suspects, which the reports beside it have already.
    let own = serde_json::from_value(summary.clone()).expect("stress reads its own reports");
    let suspects = suspects.iter().map(|(report, own)| {
        json!({
            "file": report.name, "kind": own.kind, "problem": own.problem, "ranks": own.ranks,
            "host": own.host,
        })
    });
    summary["suspects"] = suspects.collect();

    let all = || reports.iter().chain([&own]);
    let outputs: [(_, &dyn Fn() -> String); 4] = [
        (&common.json, &|| format!("{summary:#}\n")),
        (&common.junit, &|| junit::render_saved(all())),
        (&common.prometheus, &|| metrics::render(all())),
        (&common.drain_list, &|| drain_list::render(reports)),
    ];
    let asked = outputs.into_iter().filter_map(|(path, render)| Some((path.as_ref()?, render)));
    asked
        .map(|(path, render)| files::write_atomically(path, render().as_bytes()))
        .fold(Ok(()), Result::and)
}
