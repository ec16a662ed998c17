//! Finds the headers that a source reaches by `#include`.
//!
//! It errs towards too many, which costs only a needless compilation: it follows directives in
//! comments and on both sides of an `#if`.

/// A path, and the text that is there.
pub(crate) type Header = (String, String);

/// Those of `headers` that `source` includes, directly or not, in their given order.
pub(crate) fn reached<'a>(source: &str, headers: &'a [Header]) -> Vec<&'a Header> {
    let mut is_reached = vec![false; headers.len()];
    let mut unread = vec![source];
    while let Some(text) = unread.pop() {
        for operand in operands(text) {
            let Some(path) = literal_path(operand) else { return headers.iter().collect() };
            // Any other spelling, such as a relative one, may mean each file of that name.
            let is_exact = headers.iter().any(|(own, _)| own == path);
            for ((own, text), is_reached) in headers.iter().zip(&mut is_reached) {
                let is_meant = if is_exact { own == path } else { file(own) == file(path) };
                if is_meant && !std::mem::replace(is_reached, true) {
                    unread.push(text);
                }
            }
        }
    }
    headers.iter().zip(is_reached).filter_map(|(header, is)| is.then_some(header)).collect()
}

/// What follows each `#include`.
fn operands(text: &str) -> impl Iterator<Item = &str> {
    text.split('#').skip(1).filter_map(|directive| directive.trim_start().strip_prefix("include"))
}

/// None if a macro gives the path.
fn literal_path(operand: &str) -> Option<&str> {
    Some(operand.trim_start().strip_prefix(['"', '<'])?.split_once(['"', '>'])?.0)
}

fn file(path: &str) -> &str {
    path.rsplit_once('/').map_or(path, |(_, file)| file)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn reached_from(source: &str) -> Vec<String> {
        let headers = [
            ("a/one.cuh", "#pragma once\n#include \"b/two.cuh\""),
            ("b/one.cuh", ""),
            ("b/two.cuh", "#include \"a/one.cuh\"\n#include <cstdint>"),
            ("c/three.cuh", ""),
        ];
        let headers = headers.map(|(path, text)| (path.to_owned(), text.to_owned()));
        reached(source, &headers).into_iter().map(|(path, _)| path.clone()).collect()
    }

    #[test]
    fn includes_are_followed_through_a_circle_and_no_further() {
        assert_eq!(reached_from("#include \"b/two.cuh\""), ["a/one.cuh", "b/two.cuh"]);
        assert!(reached_from("#define ONE 1").is_empty());
    }

    #[test]
    fn every_spelling_of_a_path_is_followed() {
        for source in
            ["#include <c/three.cuh>", " #  include\"c/three.cuh\"", "#include \"./c/three.cuh\""]
        {
            assert_eq!(reached_from(source), ["c/three.cuh"], "{source}");
        }
        assert_eq!(reached_from("#include \"one.cuh\""), ["a/one.cuh", "b/one.cuh", "b/two.cuh"]);
    }

    #[test]
    fn a_path_from_a_macro_may_be_any_header() {
        assert_eq!(reached_from("#include HEADER").len(), 4);
    }
}
