//! The all-reduce kernels: a row of the table, composed with policies.

use crate::{
    abi::{EPILOGUE_SHARED_BYTES, threads_with, weights_bytes},
    description::{DirectOperands, Entry, EpilogueForm, FastPath, ScratchArea, Usage},
    dtype::Dtype,
    epilogue::EpilogueSpec,
    fabric::Fabric,
    program::Program,
    reduction::Reduction,
    table::Protocol,
    template::{Template, scope},
};

/// Each power of two up to this has a copy of the fast path's code.
const FAST_PATH_VECTORS: usize = 4;
/// With fewer, a kernel spills in its loops once a rail joins it.
const RAIL_REGISTERS: u32 = 96;
/// Enough for the fast path, which leaves the rail's loops out.
const FAST_RAIL_REGISTERS: u32 = 80;

impl Protocol {
    /// Whether peers can work on the caller's buffers. If not, they touch only the workspace.
    pub const fn has_direct_form(self) -> bool {
        !matches!(self.description().direct, DirectOperands::Neither)
    }

    /// Whether a block gets all of its sums at once, so that an epilogue can follow in the kernel.
    pub const fn takes_epilogue(self) -> bool {
        !self.description().epilogues.is_empty()
    }

    /// Whether its epilogue has that `form`.
    pub const fn has_epilogue_form(self, form: EpilogueForm) -> bool {
        // `contains` is not a const fn.
        let mut forms = self.description().epilogues;
        while let [first, rest @ ..] = forms {
            if *first as u8 == form as u8 {
                return true;
            }
            forms = rest;
        }
        false
    }

    /// Whether its epilogue can keep whole rows in registers.
    pub const fn holds_rows(self) -> bool {
        self.has_epilogue_form(EpilogueForm::RowsInRegisters)
    }

    /// Whether its messages show their own arrival.
    pub const fn polls_data(self) -> bool {
        matches!(self.description().area, ScratchArea::Inbox)
    }

    /// The oldest architecture that runs it.
    pub const fn oldest_sm(self) -> u32 {
        self.description().oldest_sm
    }

    /// The name of its function.
    fn name(self) -> &'static str {
        let function = self.description().function;
        function.split_once('<').map_or(function, |(name, _)| name)
    }
}

/// Everything that a collective kernel is specialised for. The element count is not among it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct KernelSpec {
    /// The algorithm.
    pub protocol: Protocol,
    /// How it reaches all ranks.
    pub fabric: Fabric,
    /// Whether data passes through the workspace, so that peers need not map the caller's buffers.
    pub staged: bool,
    /// The element type.
    pub dtype: Dtype,
    /// Ranks in the domain.
    pub ranks: usize,
    /// Whether other domains take part, through the network.
    pub across_domains: bool,
    /// Whether sums are rounded to the element type after every addition.
    pub stepwise: bool,
    /// What takes the sums, instead of the output. It leaves only the input unstaged.
    pub epilogue: Option<EpilogueSpec>,
}

impl KernelSpec {
    /// A plain sum within one domain.
    pub fn new(
        protocol: Protocol,
        fabric: Fabric,
        staged: bool,
        dtype: Dtype,
        ranks: usize,
    ) -> Self {
        Self {
            protocol,
            fabric,
            staged,
            dtype,
            ranks,
            across_domains: false,
            stepwise: false,
            epilogue: None,
        }
    }

    /// The same with `epilogue`, if there is such a kernel.
    pub fn fused(self, epilogue: EpilogueSpec) -> Option<Self> {
        // Peers never write the sums into an epilogue's outputs.
        let exists = self.protocol.takes_epilogue()
            && (self.staged || self.protocol.description().direct != DirectOperands::Output);
        exists.then_some(Self { epilogue: Some(epilogue), ..self })
    }

    /// The kernel's symbol, as profilers show it.
    pub fn name(&self) -> String {
        let Self { protocol, fabric, dtype, ranks, .. } = self;
        let (protocol, operands) = (protocol.name(), self.operands());
        let mut name = format!("symheap_{protocol}_{fabric:?}_{operands}_{dtype}_x{ranks}");
        name += if self.across_domains { "_rails" } else { "" };
        name += if self.stepwise { "_stepwise" } else { "" };
        name.extend(self.epilogue.map(EpilogueSpec::suffix));
        name.to_lowercase()
    }

    /// What the needs in its protocol's row depend on.
    pub fn usage(&self) -> Usage {
        let fused = self.epilogue.is_some();
        Usage { staged: self.staged, fused, ..Usage::among(self.ranks as u64, 1) }
    }

    /// Whether its copies overlap its sums: all_reduce/staging_ring.cuh. An epilogue takes a block's
    /// whole span at once.
    pub fn has_staging_ring(&self) -> bool {
        self.protocol == Protocol::TwoShot && self.staged && self.epilogue.is_none()
    }

    /// Its largest block: the most threads that leave each enough registers.
    pub fn max_threads(&self) -> u32 {
        let least = match self.protocol.polls_data() {
            _ if !self.across_domains => 0,
            true => FAST_RAIL_REGISTERS,
            // Copies and epilogues gain more from threads than the rail does from registers.
            false if self.staged || self.epilogue.is_some() => 0,
            false => RAIL_REGISTERS,
        };
        threads_with((self.protocol.description().registers)(self.usage()).max(least))
    }

    /// The most vectors that a thread takes on the fast path; 0 if the kernel has none.
    pub fn fast_path_vectors(&self) -> u32 {
        let most = |path: FastPath| (path.most_vectors)(self.ranks).clamp(1, FAST_PATH_VECTORS);
        self.protocol.description().fast_path.map_or(0, |path| 1 << most(path).ilog2())
    }

    /// The name that release 0.1 gave [`fast_path_vectors`](Self::fast_path_vectors).
    pub fn express_vectors(&self) -> u32 {
        self.fast_path_vectors()
    }

    /// The translation unit that defines it, for a sum.
    pub fn program(&self) -> Program {
        self.program_for(Reduction::Sum, 1 + usize::from(self.across_domains))
    }

    /// The same for any `reduction`, among so many `domains`.
    pub fn program_for(&self, reduction: Reduction, domains: usize) -> Program {
        let name = self.name() + &reduction.suffix();
        self.compose(&self.template(&name, reduction, domains))
    }

    /// The same for a staged sum with an epilogue, which first makes its input by a MoE finalize.
    pub fn program_after_experts(&self, domains: usize) -> Program {
        let name = self.name() + "_experts";
        let mut template = self.template(&name, Reduction::Sum, domains);
        template.headers.push("epilogue/experts.cuh");
        self.compose(&Template { entry: Entry::RoundsAfterExperts, ..template })
    }

    /// The same for a two-shot sum in one domain, whose epilogue has a sharded residual.
    pub fn program_sharded(&self) -> Program {
        let name = self.name() + "_sharded";
        let mut template = self.template(&name, Reduction::Sum, 1);
        template.policies.retain(|(alias, _)| !["Form", "Scope"].contains(alias));
        self.compose(&Template {
            headers: vec!["all_reduce/two_shot_sharded.cuh"],
            entry: Entry::Sharded,
            function: "run_sharded<T, Fabric, Operands, Access, Quant>",
            ..template
        })
    }

    /// The same for a two-shot on operands in the heap, whose places differ from rank to rank.
    pub fn program_pooled(&self, reduction: Reduction, domains: usize) -> Program {
        let name = self.name() + &reduction.suffix() + "_pooled";
        let mut template = self.template(&name, reduction, domains);
        let operands = format!("{}<T, Announced<{}>>", self.operands(), self.own_shared_bytes());
        template.headers.push("all_reduce/pooled.cuh");
        template.policies.retain(|&(alias, _)| alias != "Operands");
        template.policies.push(("Operands", operands));
        self.compose(&template)
    }

    /// The shared memory of that one, which ends in two windows.
    pub fn pooled_shared_bytes(&self) -> u32 {
        self.own_shared_bytes() + 2 * size_of::<u64>() as u32 * (1 + self.ranks as u32)
    }

    /// The most that a two-shot takes otherwise.
    fn own_shared_bytes(&self) -> u32 {
        self.epilogue.map_or(0, |_| EPILOGUE_SHARED_BYTES + weights_bytes(self.max_threads()))
    }

    fn compose(&self, template: &Template<'_>) -> Program {
        let program = Program::new(template.name, &template.fill(), self.ranks, self.fabric);
        Program { uses_network: self.across_domains, ..program }
    }

    fn template<'a>(&self, name: &'a str, reduction: Reduction, domains: usize) -> Template<'a> {
        let row = self.protocol.description();
        let mut template = Template {
            name,
            headers: vec![row.header],
            policies: Vec::new(),
            entry: row.entry,
            function: row.function,
            max_threads: self.max_threads(),
            has_fast_path: false,
        };
        match self.stepwise {
            true => template.policies.push(("T", format!("Stepwise<{}>", self.dtype.cuda_name()))),
            false => reduction.add_to(&mut template, self.dtype, domains),
        }
        template.policies.extend([
            ("Fabric", format!("{:?}", self.fabric)),
            scope(self.across_domains),
            ("HeadStart", row.head_start.into()),
        ]);
        if self.protocol.has_direct_form() {
            template.policies.push(("Operands", format!("{}<T>", self.operands())));
        }
        self.add_epilogue(&mut template);
        self.add_fast_path(&mut template);
        template
    }

    fn add_epilogue(&self, template: &mut Template<'_>) {
        let Some(epilogue) = self.epilogue else { return };
        let (header, form) = match self.protocol.has_epilogue_form(EpilogueForm::RowsInRegisters) {
            true => ("epilogue/rows_in_registers.cuh", "InRegisters"),
            false => ("epilogue/fused.cuh", "InTwoPasses"),
        };
        template.entry = Entry::FusedRounds;
        template.headers.push(header);
        template.policies.extend(epilogue.policies(self.dtype));
        template.policies.push(("Form", form.into()));
    }

    fn add_fast_path(&self, template: &mut Template<'_>) {
        let (Some(path), vectors @ 1..) =
            (self.protocol.description().fast_path, self.fast_path_vectors())
        else {
            return;
        };
        let fuses = self.protocol.has_epilogue_form(EpilogueForm::FastPath);
        let (header, output) = match self.epilogue {
            None => ("fast_path/sum.cuh", format!("ToTensor<{vectors}>")),
            Some(EpilogueSpec { ragged: false, .. }) if fuses => {
                ("fast_path/epilogue.cuh", format!("ToEpilogue<Access, Quant, {vectors}>"))
            }
            Some(_) => return,
        };
        template.has_fast_path = true;
        template.headers.extend([path.header, header]);
        template.policies.extend([("FastPath", path.class.into()), ("FastOutput", output)]);
    }

    fn operands(&self) -> &'static str {
        match (self.staged, self.epilogue) {
            (true, _) => "Staged",
            (false, None) => "Direct",
            (false, Some(_)) => "DirectInput",
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::epilogue::Quantizer;

    const NORM: EpilogueSpec = EpilogueSpec { quantizer: Quantizer::Unquantized, ragged: false };

    fn staged(protocol: Protocol) -> KernelSpec {
        KernelSpec::new(protocol, Fabric::Unicast, true, Dtype::Bf16, 4)
    }

    /// The protocols whose kernel, plain or with `epilogue`, a change to `header` compiles again.
    fn including(header: &str, epilogue: Option<EpilogueSpec>) -> Vec<Protocol> {
        let includes = |protocol: &Protocol| {
            let plain = staged(*protocol);
            epilogue.map_or(Some(plain), |own| plain.fused(own)).is_some_and(|spec| {
                spec.program().included_headers().iter().any(|(path, _)| path == header)
            })
        };
        Protocol::ALL.iter().copied().filter(includes).collect()
    }

    #[test]
    fn a_kernel_includes_only_what_it_uses() {
        use Protocol::{OneShot, OneShotLl, TwoShot, TwoShotLl, TwoShotPush};
        assert_eq!(including("prims/call.cuh", None), Protocol::ALL);
        assert_eq!(including("all_reduce/two_shot.cuh", None), [TwoShot]);
        assert_eq!(including("prims/inbox.cuh", None), [OneShotLl, TwoShotLl]);
        assert_eq!(including("epilogue/quantize.cuh", None), []);
        assert_eq!(
            including("epilogue/rows_in_registers.cuh", Some(NORM)),
            [OneShot, TwoShot, TwoShotPush]
        );
        assert_eq!(including("fast_path/epilogue.cuh", Some(NORM)), [OneShotLl, TwoShotLl]);
        assert_eq!(
            including("fast_path/call.cuh", Some(EpilogueSpec { ragged: true, ..NORM })),
            []
        );
    }

    #[test]
    fn flag_in_data_tries_the_fast_path_in_any_group() {
        let small = staged(Protocol::OneShotLl);
        let tries = |spec: KernelSpec| spec.program().source.contains("try_fast_path");
        assert!(tries(small) && tries(KernelSpec { ranks: 72, across_domains: true, ..small }));
        assert!(!tries(staged(Protocol::TwoShot)));
    }
}
