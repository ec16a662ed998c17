//! The report as JUnit XML, for CI systems: one case for the run, and one for each method left out.

use std::time::Duration;

use quick_junit::{NonSuccessKind, Property, TestCase, TestCaseStatus, TestSuite};

use super::{
    report::{Conclusion, Report},
    saved_report::SavedReport,
    text::printable,
};

/// The property that holds a verdict's kind. Only the report of a failure has it.
const VERDICT: &str = "verdict";

pub fn render(report: &Report) -> Vec<u8> {
    render_saved([&report.as_saved()]).into_bytes()
}

/// None unless the bytes are the report of a failure. Its message is cut to the first line.
pub fn conclusion(bytes: &[u8]) -> Option<Conclusion> {
    let report = quick_junit::Report::deserialize_from_str(str::from_utf8(bytes).ok()?).ok()?;
    let suite = report.test_suites.first()?;
    suite.properties.iter().find(|property| property.name.as_str() == VERDICT)?;
    match &suite.test_cases.first()?.status {
        TestCaseStatus::NonSuccess { ty: Some(status), message: Some(message), .. } => {
            Conclusion::new(status, message)
        }
        _ => None,
    }
}

/// A suite for each of `reports`.
pub fn render_saved<'a>(reports: impl IntoIterator<Item = &'a SavedReport>) -> String {
    let mut document = quick_junit::Report::new("stress");
    document.add_test_suites(reports.into_iter().map(suite));
    document.to_string().expect("writing to a string cannot fail")
}

fn suite(report: &SavedReport) -> TestSuite {
    let command = report.command.as_deref().unwrap_or("run");
    let name =
        if report.name.is_empty() { format!("stress {command}") } else { report.name.clone() };
    let mut suite = TestSuite::new(printable(&name));
    suite.add_properties(properties(report));

    let mut run = TestCase::new(command, status(report));
    run.set_classname("stress").set_system_out(printable(&output(report)));
    if let Some(time) = report.elapsed_s.and_then(|s| Duration::try_from_secs_f64(s).ok()) {
        run.set_time(time);
        suite.set_time(time);
    }
    suite.add_test_case(run);

    for (method, reason) in &report.methods_unsupported {
        let mut status = TestCaseStatus::skipped();
        status.set_message(printable(reason));
        let mut case = TestCase::new(format!("{command} {method}"), status);
        case.set_classname("stress");
        suite.add_test_case(case);
    }
    suite
}

/// A failure is a fault that the run found. An error is a run that could not do its job.
fn status(report: &SavedReport) -> TestCaseStatus {
    let mut status = TestCaseStatus::non_success(match report.status.as_str() {
        "pass" => return TestCaseStatus::success(),
        "wrong_result" | "hang" | "call_mismatch" | "regression" | "degraded" => {
            NonSuccessKind::Failure
        }
        _ => NonSuccessKind::Error,
    });
    let message = report.failure_message();
    let mut lines = vec![message.clone()];
    lines.extend(report.findings().iter().map(|(name, value)| format!("{name}: {value}")));
    lines.extend(report.replay.iter().map(|replay| format!("To repeat: {replay}")));
    status
        .set_type(report.status.as_str())
        .set_message(printable(message.lines().next().unwrap_or_default()))
        .set_description(printable(&lines.join("\n")));
    status
}

fn properties(report: &SavedReport) -> impl Iterator<Item = Property> {
    let properties = [
        ("backend", report.backend.clone()),
        ("machine", Some(report.describe_machine())),
        ("multicast", report.multicast.clone()),
        ("methods_run", Some(report.methods_run.join(","))),
        ("calls_checked", report.calls_checked.map(|calls| calls.to_string())),
        ("seed", report.seed.map(|seed| seed.to_string())),
        (VERDICT, report.verdict.as_ref().and_then(|verdict| verdict.kind.clone())),
    ];
    properties.into_iter().filter_map(|(name, value)| Some(Property::new(name, printable(&value?))))
}

fn output(report: &SavedReport) -> String {
    let caveats = report.caveats().into_iter().map(String::from);
    let stragglers = (report.stragglers.iter())
        .map(|straggler| format!("Straggler: {}", report.describe_rank(straggler.rank)));
    let suspects = report.suspects.iter().map(|own| format!("Suspect: {}", own.headline()));
    caveats.chain(stragglers).chain(suspects).collect::<Vec<_>>().join("\n")
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};
    use symheap::{Backend, Method};

    use super::*;

    fn xml(report: Value) -> String {
        render_saved([&serde_json::from_value(report).unwrap()])
    }

    fn parse(xml: &str) -> TestSuite {
        quick_junit::Report::deserialize_from_str(xml).unwrap().test_suites.remove(0)
    }

    #[test]
    fn only_a_pass_passes() {
        for (status, failures, errors) in [
            ("pass", 0, 0),
            ("wrong_result", 1, 0),
            ("hang", 1, 0),
            ("call_mismatch", 1, 0),
            ("degraded", 1, 0),
            ("unsupported", 0, 1),
            ("setup_failed", 0, 1),
            ("interrupted", 0, 1),
        ] {
            let suite = parse(&xml(json!({"status": status})));
            assert_eq!((suite.tests, suite.failures, suite.errors), (1, failures, errors));
        }
    }

    #[test]
    fn an_unfinished_run_is_an_error_and_a_method_left_out_is_skipped() {
        let mut report = Report::new("check", Backend::Sim, 2, 40);
        report.methods_unsupported.insert(Method::TwoShotMultimem, "no multicast".into());
        let xml = String::from_utf8(render(&report)).unwrap();
        let suite = parse(&xml);
        assert_eq!((suite.tests, suite.errors), (2, 1));
        assert_eq!(suite.test_cases[1].name.as_str(), "check two_shot_multimem");
        assert!(xml.contains(r#"<skipped message="no multicast""#), "{xml}");
    }

    #[test]
    fn the_verdict_stays_text_whatever_a_host_is_called() {
        let xml = xml(json!({
            "status": "hang", "replay": "stress --seed 1 && true",
            "ranks": [{"host": "</failure>]]>\u{0}\u{1b}\u{ffff}&"}],
            "verdict": {"kind": "not_issued", "culprits": [0], "call": 7, "message": "a \"hang\"",
                "evidence": {"phase": 2}},
        }));
        let TestCaseStatus::NonSuccess { description, .. } = &parse(&xml).test_cases[0].status
        else {
            panic!("no failure in {xml}");
        };
        assert_eq!(
            description.as_deref().unwrap(),
            "a \"hang\"\nkind: not_issued\nculprits: rank 0 (</failure>]]>\u{fffd}\u{fffd}\u{fffd}&)\n\
             call: 7\nphase: 2\nTo repeat: stress --seed 1 && true"
        );
    }
}
