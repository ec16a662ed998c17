//! Parsers for flags' values, each with its stated limit.

use std::{str::FromStr, time::Duration};

use symheap::{Backend, Dtype, MAX_HIDDEN, Method, Pattern};

/// The largest message that `stress` sends.
pub const MAX_BYTES: usize = 16 << 30;
const MAX_SECONDS: f64 = 365.0 * 86_400.0;

/// `4096`, `64K`, `4MiB`, `1.5 MB`. All units are powers of 1024.
pub fn size(text: &str) -> Result<usize, String> {
    let lower = text.trim().to_ascii_lowercase();
    let (number, unit) = lower.split_at(lower.find(char::is_alphabetic).unwrap_or(lower.len()));
    let shift = match unit {
        "" | "b" => Some(0),
        "k" | "kb" | "kib" => Some(10),
        "m" | "mb" | "mib" => Some(20),
        "g" | "gb" | "gib" => Some(30),
        "t" | "tb" | "tib" => Some(40),
        _ => None,
    };
    let number =
        number.trim().replace('_', "").parse::<f64>().ok().filter(|n| n.is_sign_positive());
    let bytes = number.zip(shift).map(|(number, shift)| number * (1u64 << shift) as f64);
    match bytes {
        Some(bytes) if bytes > MAX_BYTES as f64 => Err("the limit is 16 GiB".into()),
        Some(bytes) if bytes.fract() == 0.0 => Ok(bytes as usize),
        _ => Err("a size is a whole number of bytes, such as 4096, 64K or 4MiB".into()),
    }
}

/// The shortest text that [`size`] reads back exactly.
pub fn show_size(bytes: usize) -> String {
    let units = [(40, "T"), (30, "G"), (20, "M"), (10, "K")];
    match units.into_iter().find(|&(shift, _)| bytes > 0 && bytes.trailing_zeros() >= shift) {
        Some((shift, unit)) => format!("{}{unit}", bytes >> shift),
        None => bytes.to_string(),
    }
}

/// Seconds, or a time with units such as `500ms` or `8h`.
pub fn duration(text: &str) -> Result<Duration, String> {
    let seconds = (text.trim().parse::<f64>().ok())
        .or_else(|| humantime::parse_duration(text).ok().map(|time| time.as_secs_f64()))
        .ok_or("a time is a number of seconds, or has a unit, as in 500ms or 8h")?;
    if !(0.001..=MAX_SECONDS).contains(&seconds) {
        return Err("it must be between 1 ms and a year".into());
    }
    Ok(Duration::from_secs_f64(seconds))
}

pub fn milliseconds(text: &str) -> Result<Duration, String> {
    match text.trim().parse::<f64>() {
        Ok(ms) if (0.0..=3_600_000.0).contains(&ms) => Ok(Duration::from_secs_f64(ms / 1e3)),
        _ => Err("it must be a number of milliseconds between 0 and 3600000".into()),
    }
}

/// `true`, `False`, `1`, `off`.
pub fn boolean(text: &str) -> Result<bool, String> {
    match text.trim().to_ascii_lowercase().as_str() {
        "true" | "1" | "yes" | "on" => Ok(true),
        "false" | "0" | "no" | "off" => Ok(false),
        _ => Err(format!("'{text}' is neither true nor false")),
    }
}

pub fn hidden_size(text: &str) -> Result<usize, String> {
    (text.trim().parse().ok().filter(|hidden| (1..=MAX_HIDDEN).contains(hidden)))
        .ok_or_else(|| format!("the hidden size must be from 1 to {MAX_HIDDEN}, not {text}"))
}

/// Those of `all` that `choices` name, in their order, without repeats.
pub fn chosen<T: Copy + PartialEq>(
    choices: &[Choice<T>],
    all: impl IntoIterator<Item = T>,
) -> Vec<T> {
    let (all, mut chosen): (Vec<T>, Vec<T>) = (all.into_iter().collect(), Vec::new());
    for choice in choices {
        let is_new =
            |own: &&T| [Choice::All, Choice::One(**own)].contains(choice) && !chosen.contains(own);
        chosen.extend(all.iter().filter(is_new).collect::<Vec<_>>());
    }
    chosen
}

pub fn patterns(choices: &[Choice<Pattern>]) -> Vec<Pattern> {
    chosen(choices, Pattern::all())
}

/// None means `auto`.
#[derive(Clone, Copy, Debug)]
pub struct BackendChoice(pub Option<Backend>);

impl FromStr for BackendChoice {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if text.trim().eq_ignore_ascii_case("auto") {
            return Ok(Self(None));
        }
        text.parse().map(|backend| Self(Some(backend))).map_err(|why| why + ", or auto")
    }
}

/// One item of a list flag, or the word `all`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Choice<T> {
    All,
    One(T),
}

pub type MethodChoice = Choice<Method>;
pub type DtypeChoice = Choice<Dtype>;

impl<T: FromStr<Err = String>> FromStr for Choice<T> {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if text.trim().eq_ignore_ascii_case("all") {
            return Ok(Self::All);
        }
        text.parse().map(Self::One)
    }
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    #[test]
    fn sizes_are_read_as_people_type_them() {
        for (text, bytes) in
            [("4096", 4096), ("64K", 65_536), ("4MiB", 4 << 20), (" 1.5 mb ", 3 << 19), ("0", 0)]
        {
            assert_eq!(size(text), Ok(bytes), "{text}");
        }
        for text in
            ["", "K", "-1", "-0", "1.5", "4X", "1e3", "nan", "inf", "17G", "9999999999999999999999"]
        {
            assert!(size(text).is_err(), "{text}");
        }
    }

    #[test]
    fn times_take_seconds_or_units() {
        assert_eq!(duration("0.5"), Ok(Duration::from_millis(500)));
        assert_eq!(duration("8h"), Ok(Duration::from_secs(8 * 3600)));
        for text in ["0", "-1", "nan", "inf", "1e300", "soon"] {
            assert!(duration(text).is_err(), "{text}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(40), ..Default::default() })]

        #[test]
        fn shown_sizes_read_back(number in 0..4096usize, shift in 0..=22u32) {
            prop_assert_eq!(size(&show_size(number << shift)), Ok(number << shift));
        }
    }
}
