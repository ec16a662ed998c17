//! Says what a part's probes showed, in words and in numbers.

use serde_json::json;

use super::{cluster::Probe, readings::Readings};
use crate::{
    support::{
        failure::evidence,
        report::Reach,
        suspect::{Charge, Part, Problem},
        text::{count, show_time},
    },
    timing::timer::gigabytes_a_second,
};

/// The charge that rests on `probes`, which are of one reach, and its weight among others of that
/// problem: the wrong words, or the microseconds lost.
pub fn charge(
    readings: &Readings,
    (kind, problem): (Part, Problem),
    ranks: Vec<usize>,
    probes: &[Probe],
) -> (f64, Charge) {
    let reach = readings.cluster.reach(probes[0]);
    let tries: usize = probes.iter().map(|probe| readings.records[probe].readings).sum();
    let (weight, finding, mut facts) = match problem {
        Problem::Slow => slowness(readings, reach, probes),
        _ => {
            let words = probes.iter().map(|probe| readings.records[probe].best.wrong_words);
            let words: u64 = words.sum();
            (words as f64, format!("{words} words were wrong"), json!({ "wrong_words": words }))
        }
    };
    (facts["reach"], facts["readings"]) = (json!(reach), tries.into());
    let paths = count(probes.len(), "path");
    let scope = match reach {
        Reach::Gpu => "with no other rank involved".into(),
        Reach::Link => format!("of {paths} inside a domain"),
        Reach::Network => format!("of {paths} between domains"),
    };
    let mut summary = format!("In {} {scope}, {finding}.", count(tries, "reading"));
    if kind == Part::Network && readings.cluster.domains.len() == 2 {
        summary += " With two domains, either of them would look the same; a third tells which.";
    }
    (weight, Charge { kind, problem, ranks, summary, facts: evidence(&facts) })
}

/// By the least slow of `probes`, since the others may have a second cause.
fn slowness(
    readings: &Readings,
    reach: Reach,
    probes: &[Probe],
) -> (f64, String, serde_json::Value) {
    let worst_excess = |probe: &Probe| readings.excess(*probe).into_iter().fold(0.0, f64::max);
    let mildest =
        probes.iter().min_by(|one, other| worst_excess(one).total_cmp(&worst_excess(other)));
    let mildest = *mildest.expect("a charge rests on a probe");
    let (best, [latency, bulk]) = (readings.records[&mildest].best, readings.excess(mildest));
    let yardsticks = [readings.usual(reach), readings.expected(reach), readings.limit(reach)];

    let (metric, [measured, usual, expected, limit]) = if latency >= bulk {
        let [usual, expected, limit] = yardsticks.map(|own| own.latency_us);
        ("latency", [best.latency_us, usual, expected, limit])
    } else {
        let [usual, expected, limit] = yardsticks.map(|own| own.bulk_us);
        ("bandwidth", [best.bulk_us.unwrap_or(0.0), usual, expected, limit])
    };
    let rate = |time| format!("{:.1} GB/s", gigabytes_a_second(readings.standard.bulk_bytes, time));
    let (deed, show): (_, &dyn Fn(f64) -> String) = match reach {
        _ if latency < bulk => ("data moved at no more than", &rate),
        Reach::Gpu => ("an empty kernel took at least", &show_time),
        _ => ("a signal took at least", &show_time),
    };
    let [shown, shown_usual, shown_expected] = [measured, usual, expected].map(show);
    (
        measured - usual.min(expected),
        format!(
            "{deed} {shown}; {shown_usual} is usual here, and the cost model has {shown_expected}"
        ),
        json!({
            "metric": metric, "measured_us": measured, "usual_us": usual,
            "expected_us": expected, "limit_us": limit,
        }),
    )
}
