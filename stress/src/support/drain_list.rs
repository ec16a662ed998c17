//! `--drain-list`: the hosts to take out of service.

use super::{saved_report::SavedReport, text::one_line};

/// Each suspect's hosts, worst first and one a line.
pub fn render<'a>(reports: impl IntoIterator<Item = &'a SavedReport>) -> String {
    let mut hosts: Vec<&str> = Vec::new();
    for host in reports.into_iter().flat_map(SavedReport::suspect_hosts) {
        if !hosts.contains(&host) {
            hosts.push(host);
        }
    }
    hosts.into_iter().map(|host| one_line(host) + "\n").collect()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_host_comes_once_and_on_one_line_and_a_switch_drains_nothing() {
        let hosts = ["a", "b\nc", "d", "e", "f"].map(|host| json!({ "host": host }));
        let report = json!({"status": "degraded", "ranks": hosts, "suspects": [
            {"kind": "gpu", "ranks": [2], "host": "d"},
            {"kind": "link", "ranks": [1, 2], "host": "b\nc"},
            {"kind": "rail", "ranks": [0, 4], "host": null},
        ]});
        assert_eq!(render([&serde_json::from_value(report).unwrap()]), "d\nb\u{fffd}c\n");
    }
}
