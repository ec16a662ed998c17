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

/// A command as a shell would read it back.
pub fn shell_line(words: impl IntoIterator<Item = OsString>) -> String {
    let words: Vec<String> = words.into_iter().map(|word| word.to_string_lossy().into()).collect();
    shlex::try_join(words.iter().map(String::as_str)).expect("arguments hold no NUL")
}
