//! Planning: from a request and a machine to a kernel, a grid and a way to cut up the message.
//!
//! It is pure, and everything that it reads is the same on all ranks, so all get the same plan.

pub(crate) mod defaults;
mod grid;
mod layout;
mod method;
pub(crate) mod rail;
#[cfg(test)]
mod tests;
mod tuning;

use std::fmt;

use grid::Grid;
pub(crate) use layout::Layout;
pub use method::Method;
use method::Recipe;
use rail::Algorithm;
use symheap_kernels::{Fabric, KernelSpec, Protocol, abi::VECTOR_BYTES};
pub use tuning::{Machine, Rule, Rules, Tuning};

use crate::{Dtype, Error, LaunchShape, Multicast, Result};

/// The largest message: 1 TiB a rank.
pub const MAX_MESSAGE_BYTES: usize = 1 << 40;

/// What `auto` takes when no rule applies. It runs everywhere, and is ordered.
const LAST_RESORT: Rule = Rule { up_to: usize::MAX, method: Method::TwoShot, blocks: None };

/// Aligned memory that peers can reach where it lies.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Shared {
    /// The number of its registration; none in the symmetric heap.
    pub registration: Option<u32>,
    pub offset: usize,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Sharing {
    pub input: Option<Shared>,
    pub output: Option<Shared>,
    pub in_place: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Request {
    pub method: Method,
    pub blocks: Option<u32>,
    pub dtype: Dtype,
    pub count: usize,
    pub sharing: Sharing,
}

/// What a communicator has to work with.
#[derive(Clone, Debug)]
pub(crate) struct Planner {
    /// In one domain.
    pub ranks: usize,
    pub domains: usize,
    /// Of the oldest GPU.
    pub sm: u32,
    pub multicast: Multicast,
    pub max_blocks: u32,
    pub max_threads: u32,
    pub layout: Layout,
    pub rules: Rules,
    pub deterministic: bool,
}

/// How a call runs. It prints as one line.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Plan {
    method: Method,
    pub(crate) kernel: KernelSpec,
    pub(crate) grid: Grid,
    /// Across domains.
    pub(crate) rail: Option<Algorithm>,
    partial_roundings: u32,
    /// The input and output, where peers reach them directly.
    pub(crate) direct: [Option<Shared>; 2],
}

impl Plan {
    /// The method that runs; never [`Method::Auto`].
    pub fn method(&self) -> Method {
        self.method
    }

    /// Whether the data passes through the workspace, rather than being used where it lies.
    pub fn is_staged(&self) -> bool {
        self.kernel.staged
    }

    /// The grid.
    pub fn shape(&self) -> LaunchShape {
        self.grid.shape
    }

    /// The number of chunks into which the one launch cuts the message.
    pub fn chunks(&self) -> u32 {
        self.grid.rounds
    }

    /// How often a term is rounded to the tensor's type before the final rounding, at most.
    pub fn partial_roundings(&self) -> u32 {
        self.partial_roundings
    }

    /// Whether sums are in f32 in rank order, rounded once: an ordered method, within one domain.
    pub fn is_ordered(&self) -> bool {
        self.method.is_ordered() && self.rail.is_none()
    }

    /// A hash of all that ranks must agree on. It is part of every flag's value, so ranks that
    /// disagree never pass a barrier together, nor touch each other's buffers.
    pub(crate) fn fingerprint(&self, count: usize) -> u64 {
        let [input, output] = self.direct.map(|shared| match shared {
            None => u64::MAX,
            Some(Shared { registration: None, offset }) => offset as u64,
            Some(Shared { registration: Some(id), offset }) => {
                (u64::from(id) + 1) << 40 ^ offset as u64
            }
        });
        let kernel = (self.method as u64) << 8 | self.kernel.dtype as u64;
        let grid = u64::from(self.grid.shape.blocks) << 32 | u64::from(self.grid.span);
        // The finaliser of SplitMix64, which is a bijection.
        [kernel, grid, count as u64, input, output].into_iter().fold(1, |hash: u64, field| {
            let x = hash.wrapping_add(field).wrapping_add(0x9e37_79b9_7f4a_7c15);
            let x = (x ^ x >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
            let x = (x ^ x >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
            x ^ x >> 31
        })
    }
}

impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let LaunchShape { blocks, threads, .. } = self.shape();
        let operands = if self.is_staged() { "staged" } else { "no copy" };
        write!(f, "{}, {operands}, {blocks} x {threads} threads", self.method)?;
        if let Some(algorithm) = self.rail {
            write!(f, ", {} on the rails", algorithm.name())?;
        }
        if self.chunks() > 1 {
            write!(f, ", {} chunks", self.chunks())?;
        }
        Ok(())
    }
}

impl Planner {
    pub fn plan(&self, request: &Request) -> Result<Plan> {
        let Request { dtype, count, sharing, .. } = *request;
        let bytes = count.checked_mul(dtype.size()).filter(|&bytes| bytes <= MAX_MESSAGE_BYTES);
        let bytes = bytes.ok_or_else(|| {
            Error::invalid("input", format!("{count} elements of {dtype} take more than 1 TiB"))
        })?;
        // A rail carries whole vectors only, and staging pads the last.
        let has_tail = self.domains > 1 && !bytes.is_multiple_of(VECTOR_BYTES);
        let sharing = if has_tail { Sharing::default() } else { sharing };
        let (recipe, blocks) = match request.method.recipe() {
            Some(recipe) => (recipe, None),
            None => self.choose(bytes, sharing),
        };
        let direct = self.direct_operands(recipe, sharing);
        let kernel = self.kernel(recipe, dtype, direct == [None, None])?;

        let vectors = bytes.div_ceil(VECTOR_BYTES) as u64;
        let rail = kernel.across_domains.then(|| match recipe.protocol {
            Protocol::DoubleTree if !self.deterministic => Algorithm::DoubleTree,
            _ => self.rail_algorithm(&kernel, vectors),
        });
        let partial_roundings = match (rail, kernel.protocol) {
            (Some(algorithm), _) => algorithm.additions(self.domains as u32),
            (None, Protocol::DoubleTree) => self.ranks.ilog2(),
            (None, _) => 0,
        };
        let grid = self.grid(&kernel, rail, vectors, request.blocks.or(blocks));
        Ok(Plan { method: recipe.method, kernel, grid, rail, partial_roundings, direct })
    }

    fn kernel(&self, recipe: &Recipe, dtype: Dtype, staged: bool) -> Result<KernelSpec> {
        let fabric = self.fabric(recipe).map_err(|lack| lack.explain(recipe.method))?;
        let (protocol, ranks) = (self.protocol(recipe), self.ranks);
        Ok(KernelSpec { protocol, fabric, staged, dtype, ranks, across_domains: self.domains > 1 })
    }

    /// What runs inside a domain. Across domains, the trees move to the rails.
    fn protocol(&self, recipe: &Recipe) -> Protocol {
        match recipe.protocol {
            Protocol::DoubleTree if self.domains > 1 => Protocol::TwoShot,
            protocol => protocol,
        }
    }

    /// Every kernel that `method` may launch.
    pub fn kernels(&self, method: Method, dtype: Dtype) -> Result<Vec<KernelSpec>> {
        let recipes: Vec<&Recipe> = match method.recipe() {
            Some(recipe) => vec![recipe],
            None => [true, false]
                .into_iter()
                .flat_map(|direct| self.auto_rules(direct))
                .map(|r| r.0)
                .collect(),
        };
        let mut kernels = Vec::new();
        for recipe in recipes {
            for staged in [true, !self.protocol(recipe).has_direct_form()] {
                let kernel = self.kernel(recipe, dtype, staged)?;
                if !kernels.contains(&kernel) {
                    kernels.push(kernel);
                }
            }
        }
        Ok(kernels)
    }

    /// The largest message of each of `auto`'s ranges, and its plan.
    pub fn auto_plans(&self, dtype: Dtype, symmetric: bool) -> Result<Vec<(usize, Plan)>> {
        let shared = symmetric.then_some(Shared { registration: None, offset: 0 });
        let sharing = Sharing { input: shared, output: shared, in_place: false };
        let mut plans: Vec<(usize, Plan)> = Vec::new();
        for (_, rule) in self.auto_rules(symmetric) {
            let bytes = rule.up_to.min(MAX_MESSAGE_BYTES);
            if plans.last().is_none_or(|&(last, _)| last < bytes) {
                let count = bytes / dtype.size();
                plans.push((
                    bytes,
                    self.plan(&Request {
                        method: Method::Auto,
                        blocks: None,
                        dtype,
                        count,
                        sharing,
                    })?,
                ));
            }
        }
        Ok(plans)
    }

    /// The rules that `auto` may follow here, in order.
    fn auto_rules(&self, direct: bool) -> impl Iterator<Item = (&'static Recipe, &Rule)> {
        let rules = if direct { &self.rules.symmetric } else { &self.rules.ordinary };
        (rules.iter().chain([&LAST_RESORT]).filter_map(|rule| Some((rule.method.recipe()?, rule))))
            .filter(|(recipe, _)| {
                self.fabric(recipe).is_ok() && (recipe.ordered || !self.deterministic)
            })
    }

    fn choose(&self, bytes: usize, sharing: Sharing) -> (&'static Recipe, Option<u32>) {
        let direct = sharing.input.is_some() && sharing.output.is_some();
        // A rule for symmetric operands was not measured on a method that has to stage them.
        let fits = |recipe: &Recipe| {
            !direct
                || !recipe.protocol.has_direct_form()
                || self.direct_operands(recipe, sharing) != [None, None]
        };
        let found =
            self.auto_rules(direct).find(|(recipe, rule)| bytes <= rule.up_to && fits(recipe));
        found
            .map(|(recipe, rule)| (recipe, rule.blocks))
            .expect("the last resort takes any message")
    }

    /// The input and output that peers reach directly. With neither, the call is staged.
    fn direct_operands(&self, recipe: &Recipe, sharing: Sharing) -> [Option<Shared>; 2] {
        // Only the heap has a multicast address.
        let reach = |shared: Option<Shared>| {
            shared.filter(|at| !recipe.multicast || at.registration.is_none())
        };
        match (self.protocol(recipe), reach(sharing.input), reach(sharing.output)) {
            (Protocol::OneShot | Protocol::OneShotTma, input, _) if !sharing.in_place => {
                [input, None]
            }
            (Protocol::TwoShot, input @ Some(_), output @ Some(_)) => [input, output],
            (Protocol::TwoShotPush, _, output) => [None, output],
            _ => [None, None],
        }
    }

    /// Eligibility: how `recipe` would reach its peers, or what this machine lacks for it.
    fn fabric(&self, recipe: &Recipe) -> Result<Fabric, Lack> {
        match (recipe.multicast, self.multicast) {
            _ if self.sm < recipe.protocol.oldest_sm() => {
                Err(Lack::Architecture(recipe.protocol.oldest_sm()))
            }
            (false, _) => Ok(Fabric::Unicast),
            (true, Multicast::Hardware) => Ok(Fabric::Hardware),
            (true, Multicast::Emulated) => Ok(Fabric::Emulated),
            (true, Multicast::Unavailable) => Err(Lack::Multicast),
        }
    }
}

#[derive(Clone, Copy)]
enum Lack {
    Architecture(u32),
    Multicast,
}

impl Lack {
    fn explain(self, method: Method) -> Error {
        Error::Unsupported(match self {
            Self::Architecture(sm) => format!("{method} needs GPUs of sm_{sm} or later"),
            Self::Multicast => format!(
                "{method} needs multicast, which these GPUs lack (it takes an NVSwitch); the \
                 multicast mode `emulate` runs it over peer pointers"
            ),
        })
    }
}
