//! Reads a report from a file, however an editor or a shell has saved it since.

use std::{fs, path::Path};

use encoding_rs::{Encoding, UTF_8, UTF_16BE, UTF_16LE};
use serde::Deserialize;

use super::{
    failure::{Failure, Outcome},
    report::Conclusion,
    saved_report::SavedReport,
    text::printable,
};

const NEWEST_SCHEMA: u64 = 1;

/// Read first and alone, since under another schema the other keys may mean anything.
#[derive(Deserialize)]
#[serde(expecting = "a report of stress, which is one JSON object")]
struct Header {
    schema: Option<u64>,
}

pub fn load(path: &Path) -> Outcome<SavedReport> {
    let name = path.display().to_string();
    let bytes = fs::read(path).map_err(Failure::cannot("read", Path::new(&printable(&name))))?;
    match parse(&bytes) {
        Ok(report) => Ok(SavedReport { name, ..report }),
        Err(cause) => Err(Failure::Usage(printable(&format!("cannot read {name}: {cause}")))),
    }
}

/// None unless the bytes are the report of a failure.
pub fn conclusion(bytes: &[u8]) -> Option<Conclusion> {
    let report = parse(bytes).ok()?;
    Conclusion::new(&report.status, &report.verdict?.message)
}

fn parse(bytes: &[u8]) -> Result<SavedReport, String> {
    let text = decode(bytes)?;
    if text.trim().is_empty() {
        return Err("the file is empty".into());
    }
    match from_json::<Header>(&text)?.schema {
        None => return Err("it has no `schema` key, so it is not a report of stress".into()),
        Some(schema) if schema > NEWEST_SCHEMA => {
            return Err(format!(
                "it has schema {schema}, and this stress reads up to {NEWEST_SCHEMA}; use a newer one"
            ));
        }
        Some(_) => {}
    }
    let mut report: SavedReport = from_json(&text)?;
    report.suspect_stragglers();
    let ranks = report.waits_us.len();
    match report.waits_us.iter().enumerate().find(|(_, row)| row.len() != ranks) {
        Some((rank, row)) => Err(format!(
            "`waits_us` is not square: it has {ranks} rows, but row {rank} has length {}",
            row.len()
        )),
        None => Ok(report),
    }
}

fn decode(bytes: &[u8]) -> Result<String, String> {
    // JSON starts with an ASCII character, so a zero byte gives away UTF-16 that has no mark.
    let (encoding, mark) = Encoding::for_bom(bytes).unwrap_or(match bytes {
        [0, 1..=255, ..] => (UTF_16BE, 0),
        [1..=255, 0, ..] => (UTF_16LE, 0),
        _ => (UTF_8, 0),
    });
    let (text, is_malformed) = encoding.decode_without_bom_handling(&bytes[mark..]);
    if is_malformed {
        let line = 1 + text.lines().take_while(|line| !line.contains('\u{fffd}')).count();
        return Err(format!("line {line} is not valid {}; save it as UTF-8", encoding.name()));
    }
    Ok(text.into_owned())
}

fn from_json<'a, T: Deserialize<'a>>(text: &'a str) -> Result<T, String> {
    serde_json::from_str(text).map_err(|error| match error.is_eof() {
        true => format!("it is cut short at line {}", error.line()),
        false => error.to_string(),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    const REPORT: &str = "{\r\n\"schema\": 1, \"status\": \"pass\", \"later\": [1],\r\n\
        \"ranks\": [{\"host\": \"nœud\"}]}\r\n";

    #[test]
    fn encodings_and_unknown_or_missing_keys_do_not_matter() {
        for text in [REPORT.to_owned(), format!("\u{feff}{REPORT}")] {
            let little: Vec<u8> = text.encode_utf16().flat_map(u16::to_le_bytes).collect();
            let big: Vec<u8> = text.encode_utf16().flat_map(u16::to_be_bytes).collect();
            for bytes in [text.as_bytes(), &little, &big] {
                assert_eq!(parse(bytes).unwrap().describe_rank(0), "rank 0 (nœud)");
            }
        }
    }

    #[test]
    fn damage_is_named_with_its_line() {
        let cases: [(&[u8], &str); 8] = [
            (b" \n", "the file is empty"),
            (b"{\n\"schema\": 1,\n\"sta", "cut short at line 3"),
            (b"{\n\"status\": \"\xff\"}", "line 2 is not valid UTF-8"),
            (b"{\"schema\": 1,\n\"status\": 3}", "expected a string at line 2"),
            (b"{\"schema\": 1}", "missing field `status`"),
            (b"{\"version\": 1}", "not a report of stress"),
            (b"{\"status\": {}, \"schema\": 2}", "it has schema 2"),
            (
                br#"{"schema": 1, "status": "pass", "waits_us": [[0, 1], [2]]}"#,
                "row 1 has length 1",
            ),
        ];
        for (bytes, cause) in cases {
            let message = parse(bytes).unwrap_err();
            assert!(message.contains(cause), "no '{cause}' in: {message}");
        }
    }
}
