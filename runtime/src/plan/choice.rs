//! Choosing an all-reduce's method, kernel and grid.

use symheap_kernels::{
    DirectOperands, Fabric, KernelSpec, Protocol, ScratchArea, abi::VECTOR_BYTES,
};

use super::{
    Grid, Plan, Planner, Request, Rule, Shared, Sharing, Work,
    rail::{Cargo, Family, RailNeeds, RailRoom},
};
use crate::types::{
    Dtype, Error, MAX_MESSAGE_BYTES, Method, Multicast, Reduction, Result, method::Recipe,
};

/// What `auto` takes when no rule applies. It runs everywhere, and is ordered.
const LAST_RESORT: Rule = Rule { up_to: usize::MAX, method: Method::TwoShot, blocks: None };

impl Planner {
    pub fn plan(&self, request: &Request) -> Result<Plan> {
        let Request { reduction, dtype, count, mut sharing, fusion, .. } = *request;
        let bytes = count.checked_mul(dtype.size()).filter(|&bytes| bytes <= MAX_MESSAGE_BYTES);
        let bytes = bytes.ok_or_else(|| {
            Error::invalid("input", format!("{count} elements of {dtype} take more than 1 TiB"))
        })?;
        // A rail carries whole vectors only, and staging pads the last.
        if self.domains > 1 && !bytes.is_multiple_of(VECTOR_BYTES) {
            sharing = Sharing::default();
        }
        let is_sharded = fusion.is_some_and(|fusion| fusion.is_sharded);
        sharing.input = sharing.input.filter(|at| !(is_sharded && at.is_pooled()));
        let norm_out = sharing.output.filter(|_| fusion.is_some_and(|own| own.sends_only_norm()));
        // Peers need not write an epilogue's outputs, so only the input counts.
        if fusion.is_some() {
            sharing.output = sharing.input;
        }
        let (recipe, blocks) = match request.method.recipe() {
            Some(recipe) => (recipe, None),
            None => self.choose(&Request { sharing, ..*request }, bytes),
        };
        recipe.method.check(reduction, dtype)?;
        let blocks = request.blocks.or(blocks);
        let mut direct = self.direct_operands(recipe, sharing);
        if fusion.is_some() {
            direct[1] = self.direct_operands(recipe, Sharing { output: norm_out, ..sharing })[1];
        }
        let kernel = KernelSpec {
            stepwise: !request.fp32_acc
                && recipe.ordered
                && reduction == Reduction::Sum
                && dtype.size() == 2,
            epilogue: fusion.map(|fusion| fusion.spec),
            ..self.kernel(recipe, dtype, direct == [None, None] && !self.is_alone(recipe))?
        };

        let vectors = bytes.div_ceil(VECTOR_BYTES) as u64;
        let prefers_second_kernel =
            self.leaves_sms_idle && request.method == Method::Auto && !kernel.protocol.polls_data();
        let lay_out = |rail| match fusion.map(|fusion| fusion.hidden * dtype.size()) {
            None if kernel.has_staging_ring() => {
                Some(self.ring_grid(&kernel, rail, vectors, blocks))
            }
            None => Some(self.grid(&kernel, rail, vectors, blocks)),
            Some(_) if prefers_second_kernel => None,
            Some(row) if row.is_multiple_of(VECTOR_BYTES) && kernel.protocol.takes_epilogue() => {
                let rows = ((bytes / row) as u64, (row / VECTOR_BYTES) as u64);
                match is_sharded {
                    true => self.sharded_grid(&kernel, rows, blocks, direct[1].is_some()),
                    false => self.row_grid(&kernel, rail, rows, blocks),
                }
            }
            Some(_) => None,
        };
        let Some(grid) = self.grid_of(recipe.protocol, &kernel, bytes as u64, lay_out) else {
            return self.plan_with_second_kernel(&Request { method: recipe.method, ..*request });
        };
        // The error of every partial product reaches the result, and not only those on one term's way.
        let is_product = reduction == Reduction::Prod;
        let in_domain = match kernel.protocol {
            Protocol::DoubleTree if is_product => self.ranks as u32 - 1,
            Protocol::DoubleTree => self.ranks.ilog2(),
            _ if kernel.stepwise => self.ranks as u32 - 1,
            // A switch may truncate its sum, which can lose as much as two roundings.
            _ if kernel.fabric == Fabric::Hardware && !recipe.ordered => 1,
            _ => 0,
        };
        let on_rail = |sums: u32| match reduction {
            Reduction::Prod => 2 * (self.domains as u32 - 1),
            // Each domain's average is divided once more, on its way to the rail.
            Reduction::Avg => sums + 1,
            _ => sums,
        };
        let mut plan = Plan {
            method: recipe.method,
            reduction,
            kernel,
            grid,
            partial_roundings: in_domain + grid.rail.map_or(0, |rail| on_rail(rail.profile.sums)),
            direct,
            fusion,
            work: Work::of_all_reduce(&kernel, &grid, bytes as u64),
        };
        if plan.is_pooled() {
            plan.grid.shape.shared_bytes = kernel.pooled_shared_bytes();
        }
        Ok(plan)
    }

    /// The grid that `lay_out` gives: across domains, on the fastest rail that `asked` allows.
    pub(super) fn grid_of(
        &self,
        asked: Protocol,
        kernel: &KernelSpec,
        message_bytes: u64,
        lay_out: impl Fn(Option<RailRoom>) -> Option<Grid>,
    ) -> Option<Grid> {
        if !kernel.across_domains {
            return lay_out(None);
        }
        let families: &[Family] = match asked {
            _ if self.deterministic => &[Family::Doubling],
            Protocol::DoubleTree => &[Family::DoubleTree],
            _ => &[Family::Exchange, Family::Circulant, Family::Doubling],
        };
        // The others need their whole range at once: prims/scope.cuh.
        let takes_chunks =
            kernel.protocol.description().is_sharded && !kernel.protocol.polls_data();
        let most_chunks = if takes_chunks { u32::MAX.into() } else { 1 };
        let (ranks, domains) = (self.ranks as u64, self.domains as u64);
        let row = kernel.protocol.description();
        let on_rail = message_bytes / if row.is_sharded { ranks } else { 1 };
        let least_bytes = 2 * (on_rail - on_rail / domains);
        let uses_staging =
            row.area == ScratchArea::Staging && (row.scratch_spans)(kernel.usage()) > 0;
        let algorithms = families.iter().flat_map(|family| family.algorithms(self.domains as u32));
        self.fastest_on_rails(
            algorithms.filter(|own| own.carries(kernel.dtype)),
            RailNeeds { cargo: Cargo::Sums, uses_staging, most_chunks, message_bytes, least_bytes },
            |rail| lay_out(Some(rail)),
            |grid| Work::of_all_reduce(kernel, grid, message_bytes),
        )
    }

    /// Whether the kernel has no peer in its domain, and so takes any operands as they lie.
    fn is_alone(&self, recipe: &Recipe) -> bool {
        self.ranks == 1 && self.domains > 1 && self.protocol(recipe) == Protocol::TwoShot
    }

    pub(super) fn kernel(&self, recipe: &Recipe, dtype: Dtype, staged: bool) -> Result<KernelSpec> {
        let fabric = self.fabric(recipe).map_err(|lack| self.explain(lack, recipe.method))?;
        let kernel = KernelSpec::new(self.protocol(recipe), fabric, staged, dtype, self.ranks);
        Ok(KernelSpec { across_domains: self.domains > 1, ..kernel })
    }

    /// What runs inside a domain. Across domains, the trees move to the rails.
    fn protocol(&self, recipe: &Recipe) -> Protocol {
        let is_admitted = recipe.protocol.description().domains.admits(self.domains > 1);
        if is_admitted { recipe.protocol } else { Protocol::TwoShot }
    }

    /// Every kernel that `method` may launch.
    pub fn kernels(
        &self,
        method: Method,
        reduction: Reduction,
        dtype: Dtype,
    ) -> Result<Vec<KernelSpec>> {
        method.check(reduction, dtype)?;
        let recipes: Vec<&Recipe> = match method.recipe() {
            Some(recipe) => vec![recipe],
            None => [true, false]
                .into_iter()
                .flat_map(|direct| self.auto_rules(direct, reduction, dtype))
                .map(|r| r.0)
                .collect(),
        };
        let mut kernels = Vec::new();
        for recipe in recipes {
            for staged in [!self.is_alone(recipe), !self.protocol(recipe).has_direct_form()] {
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
        for (_, rule) in self.auto_rules(symmetric, Reduction::Sum, dtype) {
            let bytes = rule.up_to.min(MAX_MESSAGE_BYTES);
            if plans.last().is_none_or(|&(last, _)| last < bytes) {
                let count = bytes / dtype.size();
                plans.push((bytes, self.plan(&Request::new(Method::Auto, dtype, count, sharing))?));
            }
        }
        Ok(plans)
    }

    /// The rules that `auto` may follow here, in order.
    fn auto_rules(
        &self,
        direct: bool,
        reduction: Reduction,
        dtype: Dtype,
    ) -> impl Iterator<Item = (&'static Recipe, &Rule)> {
        let rules = if direct { &self.rules.symmetric } else { &self.rules.ordinary };
        (rules.iter().chain([&LAST_RESORT]).filter_map(|rule| Some((rule.method.recipe()?, rule))))
            .filter(move |(recipe, _)| {
                self.fabric(recipe).is_ok()
                    && recipe.lack(reduction, dtype).is_none()
                    && (recipe.ordered || !self.deterministic)
            })
    }

    fn choose(&self, request: &Request, bytes: usize) -> (&'static Recipe, Option<u32>) {
        let sharing = request.sharing;
        let direct = sharing.input.is_some() && sharing.output.is_some();
        // A rule for symmetric operands was not measured on a method that has to stage them.
        let fits = |recipe: &Recipe| {
            !direct
                || self.is_alone(recipe)
                || !recipe.protocol.has_direct_form()
                || self.direct_operands(recipe, sharing) != [None, None]
        };
        let found =
            self.auto_rules(direct, request.reduction, request.dtype).find(|(recipe, rule)| {
                bytes <= rule.up_to && fits(recipe) && !self.outgrows_fast_path(recipe, request)
            });
        let (recipe, rule) = found.expect("the last resort takes any message");
        // Two-shot gives the same bits as any ordered method, and has a kernel for sharded rows.
        let is_sharded = request.fusion.is_some_and(|own| own.is_sharded) && self.domains == 1;
        match Method::TwoShot.recipe().filter(|_| is_sharded && recipe.ordered) {
            Some(two_shot) => (two_shot, None),
            None => (recipe, rule.blocks),
        }
    }

    /// The input and output that peers reach directly. With neither, the call is staged.
    fn direct_operands(&self, recipe: &Recipe, sharing: Sharing) -> [Option<Shared>; 2] {
        let takes_pooled = self.can_announce(recipe, sharing);
        // Only what lies alike in all heaps has a multicast address.
        let reach = |shared: Option<Shared>| {
            let is_in_reach = |at: &Shared| !recipe.multicast || at.registration.is_none();
            shared.filter(|at| is_in_reach(at) && (takes_pooled || !at.is_pooled()))
        };
        match (
            self.protocol(recipe).description().direct,
            reach(sharing.input),
            reach(sharing.output),
        ) {
            _ if self.is_alone(recipe) => [None, None],
            (DirectOperands::Input, input, _) if !sharing.in_place => [input, None],
            (DirectOperands::Both, input @ Some(_), output @ Some(_)) => [input, output],
            (DirectOperands::Output, _, output) => [None, output],
            _ => [None, None],
        }
    }

    /// Whether ranks can tell each other where their operands are: all_reduce/pooled.cuh.
    fn can_announce(&self, recipe: &Recipe, Sharing { input, output, .. }: Sharing) -> bool {
        let is_in_heap = |at: Shared| at.is_pooled() || at.registration.is_none();
        let announcements = u64::from(self.max_blocks) * (self.ranks * VECTOR_BYTES) as u64;
        self.protocol(recipe) == Protocol::TwoShot
            && input.into_iter().chain(output).all(is_in_heap)
            && announcements <= self.layout.inbox.stride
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
