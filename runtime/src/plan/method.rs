//! The registry of all-reduce methods.

use std::{fmt, str::FromStr};

use serde::{Deserialize, Serialize};
use symheap_kernels::Protocol;

/// A way to run an all-reduce. docs/methods.md compares them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Method {
    /// Every rank reads and sums every input.
    OneShot,
    /// Each rank reduces its own shard and writes it to every rank.
    TwoShot,
    /// Every rank load-reduces everything through the switch.
    OneShotMultimem,
    /// Each rank load-reduces its own shard and multicasts it back.
    TwoShotMultimem,
    /// The fastest eligible method; the same on every rank.
    Auto,
}

/// One row of the registry.
#[derive(Debug)]
pub(crate) struct Recipe {
    pub method: Method,
    name: &'static str,
    pub protocol: Protocol,
    pub multicast: bool,
    ordered: bool,
}

#[rustfmt::skip]
pub(crate) const REGISTRY: &[Recipe] = &[
    Recipe { method: Method::OneShot,         name: "one_shot",          protocol: Protocol::OneShot, multicast: false, ordered: true },
    Recipe { method: Method::TwoShot,         name: "two_shot",          protocol: Protocol::TwoShot, multicast: false, ordered: true },
    Recipe { method: Method::OneShotMultimem, name: "one_shot_multimem", protocol: Protocol::OneShot, multicast: true,  ordered: false },
    Recipe { method: Method::TwoShotMultimem, name: "two_shot_multimem", protocol: Protocol::TwoShot, multicast: true,  ordered: false },
];

impl Method {
    /// Every method but [`Auto`](Self::Auto).
    pub fn all() -> impl Iterator<Item = Self> + Clone {
        REGISTRY.iter().map(|recipe| recipe.method)
    }

    /// The name used in flags and reports.
    pub fn name(self) -> &'static str {
        self.recipe().map_or("auto", |recipe| recipe.name)
    }

    /// Whether, within a domain, it adds in f32 in rank order and rounds once. All such methods give
    /// the same bits, whatever the message's size.
    pub fn is_ordered(self) -> bool {
        self.recipe().is_some_and(|recipe| recipe.ordered)
    }

    /// Whether it needs multicast, in hardware or emulated.
    pub fn uses_multicast(self) -> bool {
        self.recipe().is_some_and(|recipe| recipe.multicast)
    }

    pub(crate) fn recipe(self) -> Option<&'static Recipe> {
        REGISTRY.iter().find(|recipe| recipe.method == self)
    }
}

impl fmt::Display for Method {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for Method {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut methods = Self::all().chain([Self::Auto]);
        let names: Vec<_> = methods.clone().map(Self::name).collect();
        let wanted = text.trim().replace('-', "_");
        (methods.find(|method| method.name().eq_ignore_ascii_case(&wanted)))
            .ok_or_else(|| format!("unknown method '{text}'; the methods are {}", names.join(", ")))
    }
}
