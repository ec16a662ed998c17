//! Tuning tables: measured rules for `auto`, one set for each kind of machine, in a TOML file.

use std::{
    env, fs,
    io::Read,
    path::{Path, PathBuf},
};

use serde::{Deserialize, Serialize};
use symheap_kernels::abi::MAX_BLOCKS;
use toml::Spanned;

use super::Prices;
use crate::types::{Error, Method, Result};

/// Format 2 adds prices. A file without any is written as format 1, which older releases read.
const FORMATS: [u32; 2] = [1, 2];
const MAX_FILE_BYTES: u64 = 1 << 20;

/// What `auto` does for messages of up to some size.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Rule {
    /// The largest message that the rule takes, in bytes.
    pub up_to: usize,
    /// The method.
    pub method: Method,
    /// The size of the grid, if not the usual one.
    pub blocks: Option<u32>,
}

impl Rule {
    /// A rule.
    pub fn new(up_to: usize, method: Method, blocks: Option<u32>) -> Self {
        Self { up_to, method, blocks }
    }
}

/// Rules by ascending size. The first that takes a message, and whose method is eligible, decides;
/// `two_shot` takes the rest.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Rules {
    /// For operands that peers can reach where they lie.
    pub symmetric: Vec<Rule>,
    /// For the others.
    pub ordinary: Vec<Rule>,
}

/// The hardware and topology for which rules hold.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Machine {
    /// The GPU's product name.
    pub gpu: String,
    /// Ranks in the group.
    pub ranks: usize,
    /// Domains that it spans.
    pub domains: usize,
    /// The largest grid.
    pub max_blocks: u32,
    /// Whether ranks share a GPU.
    pub shared_gpu: bool,
    /// Whether multicast runs in hardware.
    pub hardware_multicast: bool,
}

#[derive(Serialize, Deserialize)]
#[serde(
    deny_unknown_fields,
    bound(deserialize = "R: Deserialize<'de>, M: Deserialize<'de>, P: Deserialize<'de>")
)]
struct Entry<M, P, R> {
    machine: M,
    prices: Option<P>,
    symmetric: Vec<R>,
    ordinary: Vec<R>,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Document<E> {
    format: u32,
    table: Vec<E>,
}

/// The contents of a tuning file.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Tuning {
    tables: Vec<(Machine, Rules, Option<Prices>)>,
}

impl Tuning {
    /// `SYMHEAP_TUNING`, or else `symheap/tuning.toml` in the user's configuration folder.
    pub fn default_path() -> PathBuf {
        let path = |name| env::var_os(name).filter(|path| !path.is_empty()).map(PathBuf::from);
        let home = || env::home_dir().unwrap_or_default().join(".config");
        let in_configuration =
            || path("XDG_CONFIG_HOME").unwrap_or_else(home).join("symheap/tuning.toml");
        path("SYMHEAP_TUNING").unwrap_or_else(in_configuration)
    }

    /// Reads a file. An error names the file, the line and the cause.
    pub fn load(path: &Path) -> Result<Self> {
        let bad =
            |why: String| Error::invalid("tuning table", format!("{}: {why}", path.display()));
        let mut bytes = Vec::new();
        (fs::File::open(path)
            .and_then(|file| file.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes)))
        .map_err(|cause| bad(cause.to_string()))?;
        if bytes.len() as u64 > MAX_FILE_BYTES {
            return Err(bad("it is larger than the limit of 1 MiB".into()));
        }
        // Honours the byte-order marks that Windows editors write.
        let (text, ..) = encoding_rs::UTF_8.decode(&bytes);
        Self::parse(&text.replace("\r\n", "\n").replace('\r', "\n")).map_err(bad)
    }

    fn parse(text: &str) -> Result<Self, String> {
        let at = |offset: usize, why: &str| {
            let line = 1 + text.bytes().take(offset).filter(|&byte| byte == b'\n').count();
            format!("line {line}: {why}")
        };
        let located =
            |error: toml::de::Error| at(error.span().map_or(0, |span| span.start), error.message());

        // First alone, since a later format may have other keys.
        #[derive(Deserialize)]
        struct Head {
            format: Spanned<u32>,
        }
        let Head { format } = toml::from_str(text).map_err(located)?;
        if !FORMATS.contains(format.get_ref()) {
            let why = format!(
                "format {} is unknown; this release reads formats 1 and 2",
                format.get_ref()
            );
            return Err(at(format.span().start, &why));
        }

        let checked = |rules: Vec<Spanned<Rule>>| {
            let mut checked: Vec<Rule> = Vec::new();
            for rule in rules {
                let (start, rule) = (rule.span().start, rule.into_inner());
                if rule.method == Method::Auto {
                    return Err(at(start, "a rule must name a method, not auto"));
                } else if rule.blocks.is_some_and(|blocks| !(1..=MAX_BLOCKS).contains(&blocks)) {
                    return Err(at(start, &format!("blocks must be between 1 and {MAX_BLOCKS}")));
                } else if checked.last().is_some_and(|last| last.up_to >= rule.up_to) {
                    return Err(at(start, "up_to must be larger than in the rule before"));
                }
                checked.push(rule);
            }
            Ok(checked)
        };
        let document: Document<Entry<Spanned<Machine>, Spanned<Prices>, Spanned<Rule>>> =
            toml::from_str(text).map_err(located)?;
        let mut tuning = Self::default();
        for Entry { machine, prices, symmetric, ordinary } in document.table {
            if tuning.rules(machine.get_ref()).is_some() {
                return Err(at(machine.span().start, "this machine already has a table"));
            }
            let rules = Rules { symmetric: checked(symmetric)?, ordinary: checked(ordinary)? };
            if let Some(prices) = &prices {
                prices.get_ref().check().map_err(|why| at(prices.span().start, &why))?;
            }
            tuning.tables.push((machine.into_inner(), rules, prices.map(Spanned::into_inner)));
        }
        Ok(tuning)
    }

    /// The rules for `machine`.
    pub fn rules(&self, machine: &Machine) -> Option<&Rules> {
        self.tables.iter().find(|(own, ..)| own == machine).map(|(_, rules, _)| rules)
    }

    /// The prices that were fitted to `machine`.
    pub fn prices(&self, machine: &Machine) -> Option<&Prices> {
        self.tables.iter().find(|(own, ..)| own == machine)?.2.as_ref()
    }

    /// Sets the rules for `machine`, and keeps its prices and the tables for others.
    pub fn insert(&mut self, machine: Machine, rules: Rules) {
        let prices = self.prices(&machine).copied();
        self.insert_priced(machine, rules, prices);
    }

    /// The same, and sets or removes its prices.
    pub fn insert_priced(&mut self, machine: Machine, rules: Rules, prices: Option<Prices>) {
        self.tables.retain(|(own, ..)| *own != machine);
        self.tables.push((machine, rules, prices));
    }

    /// The text of the file.
    pub fn to_toml(&self) -> Result<String> {
        let entry = |(machine, Rules { symmetric, ordinary }, prices)| Entry {
            machine,
            prices,
            symmetric,
            ordinary,
        };
        let table: Vec<_> = self.tables.iter().cloned().map(entry).collect();
        let format = FORMATS[usize::from(table.iter().any(|own| own.prices.is_some()))];
        toml::to_string(&Document { format, table })
            .map_err(|cause| Error::invalid("tuning table", cause.to_string()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Format 1, which every later release must go on reading.
    const SAMPLE: &str = include_str!("../../tests/data/tuning-format-1.toml");

    fn load(bytes: &[u8]) -> Result<Tuning> {
        let file = tempfile::NamedTempFile::new().unwrap();
        fs::write(&file, bytes).unwrap();
        Tuning::load(file.path())
    }

    #[test]
    fn a_table_reads_back_however_an_editor_saved_it() {
        let clean = load(SAMPLE.as_bytes()).unwrap();
        assert_eq!(clean.tables[0].1.symmetric[1], Rule::new(1 << 20, Method::TwoShot, Some(8)));
        let utf16 = format!("\u{feff}{SAMPLE}").encode_utf16().flat_map(u16::to_le_bytes).collect();
        let variants = [
            clean.to_toml().unwrap().into_bytes(),
            format!("\u{feff}{}", SAMPLE.replace('\n', "\r\n")).into_bytes(),
            SAMPLE.replace("two_shot", "Two-Shot").into_bytes(),
            utf16,
        ];
        for bytes in variants {
            assert_eq!(load(&bytes).unwrap(), clean);
        }
    }

    #[test]
    fn only_prices_make_a_file_format_2_and_they_read_back() {
        let mut tuning = load(SAMPLE.as_bytes()).unwrap();
        assert!(tuning.to_toml().unwrap().starts_with("format = 1\n"));
        let ((machine, rules, _), prices) = (tuning.tables[0].clone(), Prices::shared_gpu(7));
        tuning.insert_priced(machine.clone(), rules.clone(), Some(prices));
        tuning.insert(machine.clone(), rules);
        let text = tuning.to_toml().unwrap();
        assert!(text.starts_with("format = 2\n"));
        assert_eq!(load(text.as_bytes()).unwrap().prices(&machine), Some(&prices));

        let typed = text.replace("step_us = 10.0", "step_us = 10");
        assert_eq!(load(typed.as_bytes()).unwrap(), tuning);
        for wrong in ["0", "-1.5", "nan", "inf"] {
            let text = text.replace("step_us = 10.0", &format!("step_us = {wrong}"));
            let message = load(text.as_bytes()).unwrap_err().to_string();
            assert!(message.contains("line ") && message.contains("step_us must be"), "{message}");
        }
    }

    #[test]
    fn a_mistake_is_named_with_its_line() {
        for (right, wrong, cause) in [
            ("format = 1", "format = 3", "format 3 is unknown"),
            ("ranks = 8", "ranks = eight", "quoted"),
            ("ranks = 8", "rank = 8", "unknown field `rank`"),
            ("\"one_shot_ll\"", "\"one_shot_l\"", "unknown method"),
            ("\"one_shot_ll\"", "\"auto\"", "not auto"),
            ("blocks = 8", "blocks = 0", "between 1 and 256"),
            ("up_to = 1048576", "up_to = 4", "larger than"),
            ("up_to = 1048576", "up_to = -4", "invalid value"),
        ] {
            let line = 1 + SAMPLE.lines().position(|line| line.contains(right)).unwrap();
            let message =
                load(SAMPLE.replacen(right, wrong, 1).as_bytes()).unwrap_err().to_string();
            assert!(
                message.contains(&format!("line {line}: ")) && message.contains(cause),
                "{message}"
            );
        }
        assert!(load(b"").unwrap_err().to_string().contains("missing field `format`"));
    }
}
