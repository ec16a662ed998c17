//! The registry of all-reduce methods.

use std::{fmt, str::FromStr};

use serde::{Deserialize, Serialize};
use symheap_kernels::{Dtype, Protocol, Reduction};

use super::Error;

/// A way to run an all-reduce. docs/methods.md compares them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(into = "&str", try_from = "String")]
#[non_exhaustive]
pub enum Method {
    /// Every rank reads and sums every input.
    OneShot,
    /// The same, pipelined through shared memory by bulk async copies.
    OneShotTma,
    /// Every rank pushes to every rank; the data shows its own arrival.
    OneShotLl,
    /// Each rank reduces its own shard and writes it to every rank.
    TwoShot,
    /// Two-shot in which the data shows its own arrival.
    TwoShotLl,
    /// Every rank load-reduces everything through the switch.
    OneShotMultimem,
    /// One multicast store; the data shows its own arrival.
    OneShotMultimemLl,
    /// Each rank load-reduces its own shard and multicasts it back.
    TwoShotMultimem,
    /// Ranks scatter their shards, sum locally and multicast the sums.
    TwoShotMultimemSt,
    /// Two complementary binary trees, pipelined in chunks.
    DoubleTree,
    /// The fastest eligible method; the same on every rank.
    Auto,
    /// [`TwoShotLl`](Self::TwoShotLl), whose sums return by one multicast store.
    TwoShotMultimemLl,
}

/// One row of the registry.
#[derive(Debug)]
pub(crate) struct Recipe {
    pub method: Method,
    name: &'static str,
    pub protocol: Protocol,
    pub multicast: bool,
    pub ordered: bool,
}

#[rustfmt::skip]
pub(crate) const REGISTRY: &[Recipe] = &[
    Recipe { method: Method::OneShot,           name: "one_shot",             protocol: Protocol::OneShot,     multicast: false, ordered: true },
    Recipe { method: Method::OneShotTma,        name: "one_shot_tma",         protocol: Protocol::OneShotTma,  multicast: false, ordered: true },
    Recipe { method: Method::OneShotLl,         name: "one_shot_ll",          protocol: Protocol::OneShotLl,   multicast: false, ordered: true },
    Recipe { method: Method::TwoShot,           name: "two_shot",             protocol: Protocol::TwoShot,     multicast: false, ordered: true },
    Recipe { method: Method::TwoShotLl,         name: "two_shot_ll",          protocol: Protocol::TwoShotLl,   multicast: false, ordered: true },
    Recipe { method: Method::OneShotMultimem,   name: "one_shot_multimem",    protocol: Protocol::OneShot,     multicast: true,  ordered: false },
    Recipe { method: Method::OneShotMultimemLl, name: "one_shot_multimem_ll", protocol: Protocol::OneShotLl,   multicast: true,  ordered: true },
    Recipe { method: Method::TwoShotMultimem,   name: "two_shot_multimem",    protocol: Protocol::TwoShot,     multicast: true,  ordered: false },
    Recipe { method: Method::TwoShotMultimemSt, name: "two_shot_multimem_st", protocol: Protocol::TwoShotPush, multicast: true,  ordered: true },
    Recipe { method: Method::DoubleTree,        name: "double_tree",          protocol: Protocol::DoubleTree,  multicast: false, ordered: false },
    Recipe { method: Method::TwoShotMultimemLl, name: "two_shot_multimem_ll", protocol: Protocol::TwoShotLl,   multicast: true,  ordered: true },
];

impl Recipe {
    /// Why it has no kernel for `reduction` of `dtype`; nothing if it has.
    pub fn lack(&self, reduction: Reduction, dtype: Dtype) -> Option<&'static str> {
        if self.protocol.polls_data() && !dtype.has_sentinel() {
            Some("its data shows its own arrival, and this type has no value to spare for that")
        } else if self.multicast && !self.ordered && !reduction.is_plain_sum(dtype) {
            Some("it reduces in the switch, and only sums of bf16, fp16 and fp32")
        } else if self.protocol == Protocol::DoubleTree && reduction == Reduction::Avg {
            Some("no rank of a tree has all the terms at once")
        } else {
            None
        }
    }
}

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

    /// Fails if it cannot do `reduction` of `dtype` on any machine. [`Auto`](Self::Auto) can do all.
    pub fn check(self, reduction: Reduction, dtype: Dtype) -> Result<(), Error> {
        self.recipe().and_then(|recipe| recipe.lack(reduction, dtype)).map_or(Ok(()), |why| {
            Err(Error::Unsupported(format!("{self} cannot do {reduction} of {dtype}: {why}")))
        })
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
        // Python parses a name on every call, so this allocates only to fail.
        let wanted = text.trim().bytes();
        let wanted = wanted.map(|byte| if byte == b'-' { b'_' } else { byte.to_ascii_lowercase() });
        let mut methods = [Self::Auto].into_iter().chain(Self::all());
        methods.find(|method| method.name().bytes().eq(wanted.clone())).ok_or_else(|| {
            let names: Vec<_> = Self::all().chain([Self::Auto]).map(Self::name).collect();
            format!("unknown method '{text}'; the methods are {}", names.join(", "))
        })
    }
}

impl From<Method> for &'static str {
    fn from(method: Method) -> Self {
        method.name()
    }
}

impl TryFrom<String> for Method {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}
