//! `--profile`: the timed runs as a trace that Perfetto opens, with a track for each rank.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use symheap::RankInfo;

use crate::support::values::show_size;

/// One timed run. Its start counts from a moment at which all ranks were lined up.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Span {
    pub name: String,
    pub bytes: usize,
    pub calls: u32,
    pub start: Duration,
    pub length: Duration,
}

/// In Chrome's trace event format.
pub fn render(ranks: &[RankInfo], spans: &[Vec<Span>]) -> Vec<u8> {
    let micros = |time: Duration| time.as_secs_f64() * 1e6;
    let mut events: Vec<Value> = Vec::new();
    for (rank, (info, spans)) in ranks.iter().zip(spans).enumerate() {
        let track = format!("rank {rank} ({}, {})", info.host, info.device.name);
        events.push(
            json!({ "ph": "M", "name": "process_name", "pid": rank, "args": { "name": track } }),
        );
        events.extend(spans.iter().map(|Span { name, bytes, calls, start, length }| {
            json!({
                "ph": "X", "pid": rank, "tid": 0, "name": format!("{name} {}", show_size(*bytes)),
                "ts": micros(*start), "dur": micros(*length),
                "args": { "bytes": bytes, "calls": calls, "us_per_call": micros(*length / *calls) },
            })
        }));
    }
    json!({ "traceEvents": events }).to_string().into_bytes()
}
