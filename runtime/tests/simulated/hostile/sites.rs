//! Finds the barriers, fences and waits in the kernels' source, and makes each removable at run time.
//!
//! It reads text, not C++, and relies on clang-format: the `<` of a template follows its name at
//! once, and only a declaration outside a class starts a line.

use std::{collections::HashMap, ops::Range};

/// A call is a site if one of these is a word of its name.
const WORDS: [&str; 7] =
    ["barrier", "fence", "idle", "syncthreads", "syncwarp", "threadfence", "wait"];
/// So is a call of a free function that is declared like this, since only a wait can fail.
const WAIT_DECLARATION: &str = "\n[[nodiscard]] SYMHEAP_DEVICE bool ";
/// The machine layer defines the primitives. The sites are the places that use them.
const MACHINE_LAYER: &str = "arch/";

/// A header's path and text.
pub type Header = (String, String);

pub struct Site {
    /// `file: function: callee`, and ` #2` for the second alike. It outlives edits around the call.
    pub name: String,
    pub line: usize,
    file: String,
    call: Range<usize>,
    /// What runs instead of the call, if anything does.
    instead: Option<String>,
}

/// The sites of all `headers`. A site's number is its place in the result.
pub fn find(headers: &[Header]) -> Vec<Site> {
    let sources = headers.iter().filter(|(file, _)| !file.starts_with(MACHINE_LAYER));
    let sources: Vec<_> = sources.map(|(file, text)| (file, without_comments(text))).collect();
    let declarations = sources.iter().flat_map(|(_, code)| code.split(WAIT_DECLARATION).skip(1));
    let waits: Vec<&str> = declarations.filter_map(|rest| rest.split('(').next()).collect();
    sources.iter().flat_map(|(file, code)| find_in(file, code, &waits)).collect()
}

/// `headers`, with each site behind a test of `sim::is_removed`. Every line keeps its number.
pub fn instrument(headers: &[Header], sites: &[Site]) -> Vec<Header> {
    let instrument = |(file, text): &Header| {
        let mut insertions = Vec::new();
        for (number, site) in sites.iter().enumerate().filter(|(_, site)| site.file == *file) {
            let (before, after) = match &site.instead {
                Some(instead) => {
                    (format!("(symheap::sim::is_removed({number}) ? {instead} : "), ")")
                }
                None => (format!("symheap::sim::unless_removed({number}, [&] {{ return "), "; })"),
            };
            insertions.extend([(site.call.start, before), (site.call.end, after.into())]);
        }
        insertions.sort_by_key(|&(at, _)| at);
        let mut text = text.clone();
        insertions.iter().rev().for_each(|(at, insertion)| text.insert_str(*at, insertion));
        (file.clone(), text)
    };
    headers.iter().map(instrument).collect()
}

fn find_in(file: &str, code: &str, waits: &[&str]) -> Vec<Site> {
    let (mut sites, mut repeats) = (Vec::new(), HashMap::new());
    let (mut function, mut is_declaration) = ("", false);
    for (at, name) in identifiers(code) {
        is_declaration |= name == "SYMHEAP_DEVICE";
        let template = group_at(code, at + name.len(), '<', '>');
        let arguments = group_at(code, at + name.len() + template.len(), '(', ')');
        if arguments.is_empty() {
            continue;
        }
        if std::mem::take(&mut is_declaration) {
            function = name;
            continue;
        }
        if name == "SYMHEAP_KERNEL" {
            function = identifiers(arguments).next().map_or("", |(_, kernel)| kernel);
        }
        let start = start_of_callee(code, at);
        let is_flag_access = name.ends_with("load_flag") || name.ends_with("store_flag");
        let instead = if name == "__syncthreads_and" {
            // Its argument is often a wait, which must still run.
            Some(format!("bool{arguments}"))
        } else if is_flag_access && !template.contains("kRelaxed") {
            Some(format!("{name}<Order::kRelaxed>{arguments}"))
        } else if name.split('_').any(|word| WORDS.contains(&word))
            || (start == at && waits.contains(&name))
        {
            None
        } else {
            continue;
        };
        let name = format!("{file}: {function}: {name}{}", on_one_line(template));
        let nth = *repeats.entry(name.clone()).and_modify(|nth| *nth += 1).or_insert(1);
        sites.push(Site {
            name: if nth == 1 { name } else { format!("{name} #{nth}") },
            line: 1 + code[..at].matches('\n').count(),
            file: file.into(),
            call: start..offset_in(code, arguments) + arguments.len(),
            instead: instead.as_deref().map(on_one_line),
        });
    }
    sites
}

/// Of the same length, so that places in it are places in `text`.
fn without_comments(text: &str) -> String {
    let blank = |line: &str| match line.split_once("//") {
        Some((code, _)) => code.to_owned() + &" ".repeat(line.len() - code.len()),
        None => line.to_owned(),
    };
    text.split('\n').map(blank).collect::<Vec<_>>().join("\n")
}

fn on_one_line(code: &str) -> String {
    code.split_whitespace().collect::<Vec<_>>().join(" ")
}

fn is_in_name(c: char) -> bool {
    c.is_ascii_alphanumeric() || c == '_'
}

fn offset_in(code: &str, part: &str) -> usize {
    part.as_ptr().addr() - code.as_ptr().addr()
}

fn identifiers(code: &str) -> impl Iterator<Item = (usize, &str)> {
    let names = code.split(|c| !is_in_name(c)).filter(|name| !name.is_empty());
    names.map(|name| (offset_in(code, name), name))
}

/// The place of the bracket that matches the first of `chars`.
fn partner(
    mut chars: impl Iterator<Item = (usize, char)>,
    first: char,
    last: char,
) -> Option<usize> {
    let mut depth = 0;
    let found = chars.find(|&(_, c)| {
        depth += i32::from(c == first) - i32::from(c == last);
        depth == 0
    });
    found.map(|(at, _)| at)
}

/// The brackets that open at `at`, with their contents. Empty if none do.
fn group_at(code: &str, at: usize, open: char, close: char) -> &str {
    let rest = &code[at..];
    let end = partner(rest.char_indices(), open, close).filter(|_| rest.starts_with(open));
    &rest[..end.map_or(0, |end| end + 1)]
}

/// Goes back from a name over its qualifiers and objects, as in `a[i].b()->template name`.
fn start_of_callee(code: &str, name: usize) -> usize {
    let before = code[..name].trim_end().trim_end_matches("template").trim_end();
    let Some(owner) = ["::", ".", "->"].iter().find_map(|link| before.strip_suffix(link)) else {
        return name;
    };
    let mut owner = owner.trim_end();
    let pairs = [('(', ')'), ('[', ']'), ('<', '>'), ('{', '}')];
    while let Some((open, close)) = pairs.into_iter().find(|&(_, close)| owner.ends_with(close)) {
        owner = &owner[..partner(owner.char_indices().rev(), close, open).expect("balanced code")];
    }
    start_of_callee(code, owner.trim_end_matches(is_in_name).len())
}

#[test]
fn each_form_of_site_is_found_and_wrapped() {
    let source = "// A comment's wait() is none.
[[nodiscard]] SYMHEAP_DEVICE bool take(u32 n) { return __syncthreads_and(take(n - 1)); }
SYMHEAP_KERNEL(k, Args, 32) {
  to.take(load_flag<Order::kRelaxed>(f)), own_waiter(w);
  store_flag<kOrder>(f,
                     1);
  if (!a[0].b<T>(c)->template wait<U>(1)) fence_alias(), fence_alias();
}";
    let headers = ["new/file.cuh", "arch/gpu.cuh"].map(|file| (file.into(), source.into()));
    let sites = find(&headers);
    let found: Vec<_> = sites.iter().map(|site| (site.line, site.name.as_str())).collect();
    let expected = [
        (2, "new/file.cuh: take: __syncthreads_and"),
        (2, "new/file.cuh: take: take"),
        (5, "new/file.cuh: k: store_flag<kOrder>"),
        (7, "new/file.cuh: k: wait<U>"),
        (7, "new/file.cuh: k: fence_alias"),
        (7, "new/file.cuh: k: fence_alias #2"),
    ];
    assert_eq!(found, expected);

    let instrumented = &instrument(&headers, &sites)[0].1;
    assert_eq!(instrumented.lines().count(), source.lines().count());
    for wrapped in [
        "(symheap::sim::is_removed(0) ? bool(take(n - 1)) : __syncthreads_and(symheap::sim::",
        "(symheap::sim::is_removed(2) ? store_flag<Order::kRelaxed>(f, 1) : store_flag<kOrder>(f,\n",
        "(!symheap::sim::unless_removed(3, [&] { return a[0].b<T>(c)->template wait<U>(1); }))",
    ] {
        assert!(instrumented.contains(wrapped), "{wrapped} is not in:\n{instrumented}");
    }
}
