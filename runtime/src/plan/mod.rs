//! Planning: from a request and a machine to a kernel, a grid and a way to cut up the message.
//!
//! It is pure, and everything that it reads is the same on all ranks, so all get the same plan.

mod batch;
pub(crate) mod defaults;
mod grid;
mod layout;
mod method;
mod outcome;
pub(crate) mod rail;
mod rows;
#[cfg(test)]
mod tests;
mod tuning;

pub(crate) use batch::BatchPlan;
pub(crate) use grid::Grid;
pub(crate) use layout::Layout;
pub use method::Method;
use method::Recipe;
pub use outcome::Plan;
use rail::Algorithm;
use symheap_kernels::{EpilogueSpec, Fabric, KernelSpec, Protocol, abi::VECTOR_BYTES};
pub use tuning::{Machine, Rule, Rules, Tuning};

use crate::{Dtype, Error, Multicast, Pattern, Result};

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

impl Shared {
    /// For a fingerprint.
    pub fn word(shared: Option<Self>) -> u64 {
        let number = |registration: Option<u32>| registration.map_or(0, |id| u64::from(id) + 1);
        shared.map_or(u64::MAX, |at| number(at.registration) << 40 ^ at.offset as u64)
    }
}

/// A hash of all that ranks must agree on. It is part of every flag's value, so ranks that
/// disagree never pass a barrier together, nor touch each other's buffers.
pub(crate) fn fingerprint(fields: impl IntoIterator<Item = u64>) -> u64 {
    // The finaliser of SplitMix64, which is a bijection.
    fields.into_iter().fold(1, |hash: u64, field| {
        let x = hash.wrapping_add(field).wrapping_add(0x9e37_79b9_7f4a_7c15);
        let x = (x ^ x >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let x = (x ^ x >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        x ^ x >> 31
    })
}

/// A call's epilogue.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Fusion {
    pub pattern: Pattern,
    pub hidden: usize,
    /// Ranks may differ in whether it is ragged, so nothing else in a plan depends on that.
    pub spec: EpilogueSpec,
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
    pub fp32_acc: bool,
    pub fusion: Option<Fusion>,
}

impl Request {
    /// A plain sum.
    pub fn new(method: Method, dtype: Dtype, count: usize, sharing: Sharing) -> Self {
        Self { method, blocks: None, dtype, count, sharing, fp32_acc: true, fusion: None }
    }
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
    /// What its self-test found.
    pub multicast_failure: Option<String>,
    pub max_blocks: u32,
    pub max_threads: u32,
    pub layout: Layout,
    pub rules: Rules,
    pub deterministic: bool,
}

impl Planner {
    pub fn plan(&self, request: &Request) -> Result<Plan> {
        let Request { dtype, count, mut sharing, fusion, .. } = *request;
        let bytes = count.checked_mul(dtype.size()).filter(|&bytes| bytes <= MAX_MESSAGE_BYTES);
        let bytes = bytes.ok_or_else(|| {
            Error::invalid("input", format!("{count} elements of {dtype} take more than 1 TiB"))
        })?;
        // A rail carries whole vectors only, and staging pads the last.
        if self.domains > 1 && !bytes.is_multiple_of(VECTOR_BYTES) {
            sharing = Sharing::default();
        }
        // Peers never write an epilogue's outputs, so only the input counts.
        if fusion.is_some() {
            sharing.output = sharing.input;
        }
        let (recipe, blocks) = match request.method.recipe() {
            Some(recipe) => (recipe, None),
            None => self.choose(&Request { sharing, ..*request }, bytes),
        };
        let blocks = request.blocks.or(blocks);
        let direct = self.direct_operands(recipe, sharing);
        let direct = [direct[0], direct[1].filter(|_| fusion.is_none())];
        let kernel = KernelSpec {
            stepwise: !request.fp32_acc && recipe.ordered && dtype != Dtype::Fp32,
            epilogue: fusion.map(|fusion| fusion.spec),
            ..self.kernel(recipe, dtype, direct == [None, None])?
        };

        let vectors = bytes.div_ceil(VECTOR_BYTES) as u64;
        let rail = kernel.across_domains.then(|| match recipe.protocol {
            Protocol::DoubleTree if !self.deterministic => Algorithm::DoubleTree,
            _ => self.rail_algorithm(&kernel, vectors),
        });
        let in_domain = match kernel.protocol {
            Protocol::DoubleTree => self.ranks.ilog2(),
            _ if kernel.stepwise => self.ranks as u32 - 1,
            // A switch may truncate its sum, which can lose as much as two roundings.
            _ if kernel.fabric == Fabric::Hardware && !recipe.ordered => 1,
            _ => 0,
        };
        let partial_roundings =
            in_domain + rail.map_or(0, |rail| rail.additions(self.domains as u32));
        let grid = match fusion.map(|fusion| fusion.hidden * dtype.size()) {
            None => Some(self.grid(&kernel, rail, vectors, blocks)),
            Some(row) if row.is_multiple_of(VECTOR_BYTES) && kernel.protocol.takes_epilogue() => {
                self.row_grid(
                    &kernel,
                    rail,
                    ((bytes / row) as u64, (row / VECTOR_BYTES) as u64),
                    blocks,
                )
            }
            Some(_) => None,
        };
        match grid {
            Some(grid) => Ok(Plan {
                method: recipe.method,
                kernel,
                grid,
                rail,
                partial_roundings,
                direct,
                fusion,
            }),
            None => self.plan_part(&Request { method: recipe.method, ..*request }, 0),
        }
    }

    /// The rows that pass through the workspace at once, when the epilogue is a second kernel.
    pub fn rows_per_part(&self, dtype: Dtype, hidden: usize) -> usize {
        self.layout.sums.stride as usize / (hidden * dtype.size())
    }

    /// The plain sum of the part from `first_row` on, into the workspace. All parts get one kernel.
    pub fn plan_part(&self, request: &Request, first_row: usize) -> Result<Plan> {
        let (dtype, hidden) = (request.dtype, request.fusion.map_or(1, |fusion| fusion.hidden));
        let count =
            (request.count - first_row * hidden).min(self.rows_per_part(dtype, hidden) * hidden);
        let row = hidden * dtype.size();
        let input = request.sharing.input.filter(|_| row.is_multiple_of(VECTOR_BYTES));
        let input = input.map(|at| Shared { offset: at.offset + first_row * row, ..at });
        let output =
            input.map(|_| Shared { registration: None, offset: self.layout.sums.offset as usize });
        let sharing = Sharing { input, output, in_place: false };
        let plan = self.plan(&Request { count, sharing, fusion: None, ..*request })?;
        Ok(Plan { fusion: request.fusion, ..plan })
    }

    fn kernel(&self, recipe: &Recipe, dtype: Dtype, staged: bool) -> Result<KernelSpec> {
        let fabric = self.fabric(recipe).map_err(|lack| self.explain(lack, recipe.method))?;
        let kernel = KernelSpec::new(self.protocol(recipe), fabric, staged, dtype, self.ranks);
        Ok(KernelSpec { across_domains: self.domains > 1, ..kernel })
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
                plans.push((bytes, self.plan(&Request::new(Method::Auto, dtype, count, sharing))?));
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

    fn choose(&self, request: &Request, bytes: usize) -> (&'static Recipe, Option<u32>) {
        let sharing = request.sharing;
        let direct = sharing.input.is_some() && sharing.output.is_some();
        // A rule for symmetric operands was not measured on a method that has to stage them.
        let fits = |recipe: &Recipe| {
            !direct
                || !recipe.protocol.has_direct_form()
                || self.direct_operands(recipe, sharing) != [None, None]
        };
        let found = self.auto_rules(direct).find(|(recipe, rule)| {
            bytes <= rule.up_to && fits(recipe) && !self.outgrows_express(recipe, request)
        });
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
            (true, _) if self.multicast_failure.is_some() => Err(Lack::Multicast),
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

impl Planner {
    fn explain(&self, lack: Lack, method: Method) -> Error {
        Error::Unsupported(match (lack, &self.multicast_failure) {
            (Lack::Architecture(sm), _) => format!("{method} needs GPUs of sm_{sm} or later"),
            (Lack::Multicast, Some(why)) => {
                format!("{method} needs multicast, which failed its self-test: {why}")
            }
            (Lack::Multicast, None) => format!(
                "{method} needs multicast, which these GPUs lack (it takes an NVSwitch); the \
                 multicast mode `emulate` runs it over peer pointers"
            ),
        })
    }
}
