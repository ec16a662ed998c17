//! Reads a sweep's CSV file, also when it was cut off or a spreadsheet has saved it again.

use csv::{ReaderBuilder, StringRecord, Trim};

use super::config::{COLUMNS, Config};
use crate::support::values;

/// Rows above the header, such as a title, that are passed over.
const MOST_TITLE_ROWS: usize = 10;
/// As spreadsheets write them in some languages, in pairs of true and false.
const BOOLEANS: [[&str; 2]; 5] = [
    ["wahr", "falsch"],
    ["vrai", "faux"],
    ["verdadero", "falso"],
    ["vero", "falso"],
    ["waar", "onwaar"],
];

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Measured {
    pub config: Config,
    pub comm_mib: f64,
    pub time_us: f64,
}

pub fn parse(bytes: &[u8]) -> Result<Vec<Measured>, String> {
    let (text, ..) = encoding_rs::UTF_8.decode(bytes);
    // A power cut can leave zeros where the last row should be.
    let text = text.trim_end_matches('\0');
    if COLUMNS.join(",").starts_with(text.trim()) {
        return Ok(Vec::new());
    }
    let (records, places) = (b",;\t|".iter().find_map(|&delimiter| below_header(text, delimiter)))
        .ok_or_else(|| {
            format!("it is not a sweep's file, whose header is {}", COLUMNS.join(","))
        })?;
    let mut rows = Vec::new();
    for (at, record) in records.iter().enumerate() {
        let is_cut_off =
            at + 1 == records.len() && places.iter().any(|&place| place >= record.len());
        if !is_cut_off {
            let line = record.position().map_or(0, csv::Position::line);
            let fields = places.map(|place| record.get(place).unwrap_or(""));
            rows.push(row(fields).map_err(|why| format!("line {line}: {why}"))?);
        }
    }
    Ok(rows)
}

/// The rows that are not empty, and where each of our columns is in them.
fn below_header(text: &str, delimiter: u8) -> Option<(Vec<StringRecord>, [usize; 9])> {
    let mut options = ReaderBuilder::new();
    options.has_headers(false).flexible(true).trim(Trim::All).delimiter(delimiter);
    let records = options.from_reader(text.as_bytes()).into_records().map_while(Result::ok);
    let mut records = records.filter(|record| record.iter().any(|field| !field.is_empty()));
    let places_in = |header: &StringRecord| {
        let places =
            COLUMNS.map(|name| header.iter().position(|own| own.eq_ignore_ascii_case(name)));
        places.iter().all(Option::is_some).then(|| places.map(Option::unwrap_or_default))
    };
    let places = records.by_ref().take(MOST_TITLE_ROWS).find_map(|record| places_in(&record))?;
    // Files that were joined repeat their header.
    Some((records.filter(|record| places_in(record) != Some(places)).collect(), places))
}

fn row(fields: [&str; 9]) -> Result<Measured, String> {
    let bad =
        |at: usize, kind: &str| format!("{} is '{}', which is not {kind}", COLUMNS[at], fields[at]);
    let whole = |at: usize| {
        let value = number(fields[at], true).filter(|value| value.fract() == 0.0 && *value < 1e12);
        value.map(|value| value as usize).ok_or_else(|| bad(at, "a whole number"))
    };
    let decimal =
        |at: usize| number(fields[at], false).ok_or_else(|| bad(at, "clearly one number"));
    let boolean = |at: usize| {
        let is =
            |side: usize| BOOLEANS.iter().any(|pair| pair[side].eq_ignore_ascii_case(fields[at]));
        values::boolean(fields[at])
            .ok()
            .or((is(0) || is(1)).then(|| is(0)))
            .ok_or_else(|| bad(at, "True or False"))
    };
    let config = Config {
        world_size: whole(0)?,
        tokens: whole(1)?,
        hidden: whole(2)?,
        use_oneshot: boolean(4)?,
        fp32_acc: boolean(5)?,
        pattern: fields[6].parse()?,
    };
    // The other columns say what ran. A hash that is cut off, or now a number, says nothing.
    let hash = fields[8].to_ascii_lowercase();
    let is_intact = hash.len() == 16
        && hash.bytes().all(|digit| digit.is_ascii_hexdigit())
        && hash.parse::<f64>().is_err();
    if is_intact && hash != config.hash() {
        return Err(bad(8, &format!("this row's, {}", config.hash())));
    }
    // Only its magnitude is used, to tell the element size.
    let comm_mib = fields[3].replace(',', ".").parse().or_else(|_| decimal(3))?;
    Ok(Measured { config, comm_mib, time_us: decimal(7)? })
}

/// With a point or a comma as the decimal mark, and any digit grouping. "8,192" can be read only if
/// the number is known to be whole.
fn number(text: &str, is_whole: bool) -> Option<f64> {
    let text: String = text.chars().filter(|&c| !c.is_whitespace() && !"'’".contains(c)).collect();
    let is_mark = |c: char| c == '.' || c == ',';
    let plain = match text.rfind(is_mark).map(|at| text.split_at(at)) {
        None => text,
        Some((before, after)) => {
            let repeats = before.contains(&after[..1]);
            let may_group =
                after.len() == 4 && (1..=3).contains(&before.len()) && !before.starts_with('0');
            match (repeats || may_group, repeats || is_whole) {
                (true, true) => text.replace(is_mark, ""),
                (true, false) => return None,
                (false, _) => format!("{}.{}", before.replace(is_mark, ""), &after[1..]),
            }
        }
    };
    plain.parse().ok().filter(|value: &f64| value.is_finite() && *value >= 0.0)
}

#[cfg(test)]
mod tests {
    use symheap::Pattern;

    use super::*;

    const FIRST: Config = Config {
        world_size: 2,
        tokens: 4,
        hidden: 2880,
        use_oneshot: true,
        fp32_acc: false,
        pattern: Pattern::AllReduce,
    };
    const SECOND: Config = Config { tokens: 8192, pattern: Pattern::Fp8, ..FIRST };

    fn read(text: &str) -> Result<Vec<(Config, f64)>, String> {
        Ok(parse(text.as_bytes())?.iter().map(|row| (row.config, row.time_us)).collect())
    }

    fn clean() -> String {
        format!("{}\n{}{}", COLUMNS.join(","), FIRST.line(2, 6.5), SECOND.line(2, 1234.56))
    }

    #[test]
    fn a_row_is_written_as_the_contract_says() {
        assert_eq!(
            FIRST.line(2, 6.5),
            "2,4,2880,0.0879,True,False,kAllReduce,6.50,85d744aa7e89d798\n"
        );
    }

    #[test]
    fn a_file_cut_anywhere_keeps_every_row_whose_time_is_whole() {
        let text = clean();
        let whole_at = ["6.50,", "1234.56,"].map(|time| text.find(time).unwrap() + time.len());
        for length in 0..=text.len() {
            let kept = whole_at.iter().filter(|&&at| at <= length).count();
            assert_eq!(
                read(&text[..length]).unwrap(),
                [(FIRST, 6.5), (SECOND, 1234.56)][..kept],
                "{length}"
            );
        }
    }

    #[test]
    fn a_spreadsheets_file_reads_as_the_clean_one() {
        let saved = format!(
            "\u{feff}Results;;\r\n{};notes\r\n;;;\r\n2;4;2880;0,0879;TRUE;FALSCH;kAllReduce;6,5;8,57E+16;\"a;b\"\r\n\r\n\
             2;8.192;2880;180;WAHR;false;{};1.234,56;1234567890123450",
            COLUMNS.join(";"),
            SECOND.pattern
        );
        assert_eq!(read(&saved), read(&clean()));
    }

    #[test]
    fn anything_else_is_refused_with_its_line() {
        assert!(read("name,age\nAda,36\n").unwrap_err().contains("not a sweep's file"));
        for (from, to, cause) in [
            ("6.50", "fast", "line 2: time (us) is 'fast'"),
            ("6.50", "\"6,500\"", "line 2: time (us) is '6,500'"),
            (",8192,", ",8193,", "line 3: config_hash"),
            (",kAllReduce,6.50,85d744aa7e89d798", "", "line 2: unknown pattern"),
        ] {
            let refusal = read(&clean().replace(from, to)).unwrap_err();
            assert!(refusal.contains(cause), "{refusal}");
        }
    }
}
