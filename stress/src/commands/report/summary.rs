//! What `stress report` found, for `--json` and `--junit`.

use serde_json::{Value, json};

use super::baseline::BaselineComparison;
use crate::support::{
    failure::Outcome, files, flags::Common, junit, saved_report::SavedReport, text::count,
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
    let (status, message) = match outcome {
        Err(failure) => ("setup_failed", Some(failure.to_string())),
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
            "hidden": row.hidden, "method": row.series(),
            "dtype": row.dtype, "bytes": row.bytes, "buffers": row.buffers,
            "time_us": row.time_us, "baseline_us": pair.old.time_us, "limit_us": pair.limit_us(),
        })
    });
    let runs = reports.iter().map(|report| json!({ "file": report.name, "status": report.status }));
    let summary = json!({
        "schema": 1,
        "status": status,
        "command": COMMAND,
        "warnings": warnings,
        "verdict": message.map(|message| json!({ "message": message })),
        "reports": Value::from_iter(runs),
        "baseline": compared.map(|own| &own.baseline.name),
        "regressions": Value::from_iter(regressions),
    });

    if let Some(path) = &common.json {
        files::write_atomically(path, format!("{summary:#}\n").as_bytes())?;
    }
    let Some(path) = &common.junit else { return Ok(()) };
    let own = serde_json::from_value(summary).expect("stress reads its own reports");
    files::write_atomically(path, junit::render_saved(reports.iter().chain([&own])).as_bytes())
}
