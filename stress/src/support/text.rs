//! Small helpers for the text that people read.

use std::ffi::OsString;

/// "1 rank", "2 ranks".
pub fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

/// Replaces the characters that XML forbids or that a terminal would obey.
pub fn printable(text: &str) -> String {
    let is_unsafe = |c: char| {
        (c.is_control() && !matches!(c, '\n' | '\t')) || matches!(c, '\u{fffe}' | '\u{ffff}')
    };
    text.replace(is_unsafe, "\u{fffd}")
}

/// The same, for a name that must not start a line of its own.
pub fn one_line(text: &str) -> String {
    printable(text).replace(['\n', '\t'], "\u{fffd}")
}

/// "rank 3", or "ranks 0-2, 5".
pub fn ranks_text(ascending: &[usize]) -> String {
    let runs = ascending.chunk_by(|a, b| b.checked_sub(*a) == Some(1)).map(|run| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    });
    let noun = if ascending.len() == 1 { "rank" } else { "ranks" };
    format!("{noun} {}", Vec::from_iter(runs).join(", "))
}

pub fn show_time(microseconds: f64) -> String {
    match microseconds {
        1e6.. => format!("{:.1} s", microseconds / 1e6),
        1e3.. => format!("{:.1} ms", microseconds / 1e3),
        _ => format!("{microseconds:.1} µs"),
    }
}

/// A command as a shell would read it back.
pub fn shell_line(words: impl IntoIterator<Item = OsString>) -> String {
    let words: Vec<String> = words.into_iter().map(|word| word.to_string_lossy().into()).collect();
    shlex::try_join(words.iter().map(String::as_str)).expect("arguments hold no NUL")
}
