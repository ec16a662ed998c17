//! Descriptions of the collective kernels: a protocol, composed with policies.

use crate::{Dtype, EpilogueSpec, Program, abi::threads_with};

/// One file of cuda/all_reduce.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Protocol {
    /// Every rank reads and sums every input.
    OneShot,
    /// The same, through shared memory by bulk async copies.
    OneShotTma,
    /// Every rank posts its input to every inbox.
    OneShotLl,
    /// Each rank reduces a shard and writes it to every rank.
    TwoShot,
    /// The same, with the shards pushed to their owners.
    TwoShotPush,
    /// The same, through inboxes.
    TwoShotLl,
    /// Up and down two binary trees.
    DoubleTree,
}

impl Protocol {
    /// Every protocol.
    pub const ALL: &[Self] = &[
        Self::OneShot,
        Self::OneShotTma,
        Self::OneShotLl,
        Self::TwoShot,
        Self::TwoShotPush,
        Self::TwoShotLl,
        Self::DoubleTree,
    ];

    /// The name of its file and of its function.
    const fn name(self) -> &'static str {
        match self {
            Self::OneShot => "one_shot",
            Self::OneShotTma => "one_shot_tma",
            Self::OneShotLl => "one_shot_ll",
            Self::TwoShot => "two_shot",
            Self::TwoShotPush => "two_shot_push",
            Self::TwoShotLl => "two_shot_ll",
            Self::DoubleTree => "double_tree",
        }
    }

    /// Whether peers can work on the caller's buffers. If not, they touch only the workspace.
    pub const fn has_direct_form(self) -> bool {
        !matches!(self, Self::OneShotLl | Self::TwoShotLl | Self::DoubleTree)
    }

    /// Whether a block gets all of its sums at once, so that an epilogue can follow in the kernel.
    pub const fn takes_epilogue(self) -> bool {
        !matches!(self, Self::OneShotTma | Self::DoubleTree)
    }

    /// Whether its epilogue can keep whole rows in registers. Those that poll serve messages so
    /// small that rows are better spread over many blocks.
    pub const fn holds_rows(self) -> bool {
        self.takes_epilogue() && !self.polls_data()
    }

    /// Whether its messages show their own arrival.
    pub const fn polls_data(self) -> bool {
        matches!(self, Self::OneShotLl | Self::TwoShotLl)
    }

    /// The oldest architecture that runs it.
    pub const fn oldest_sm(self) -> u32 {
        if matches!(self, Self::OneShotTma) { 90 } else { 80 }
    }
}

/// How a kernel reaches all ranks at once. The names are those of prims/multicast.cuh.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Fabric {
    /// Peer pointers, summing in rank order.
    Unicast,
    /// Peer pointers that stand in for a switch.
    Emulated,
    /// `multimem` instructions.
    Hardware,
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
        // Only the output of this one can be unstaged, and an epilogue's never is.
        let exists = self.protocol.takes_epilogue()
            && (self.staged || self.protocol != Protocol::TwoShotPush);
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

    /// Its largest block: the most threads that leave each enough registers.
    pub fn max_threads(&self) -> u32 {
        threads_with(match (self.protocol, self.epilogue, self.ranks) {
            (Protocol::OneShotLl | Protocol::DoubleTree, ..) | (Protocol::TwoShotLl, _, 9..) => 96,
            (Protocol::TwoShotLl, Some(_), ..=4) | (Protocol::TwoShotLl, _, ..=2) => 80,
            (Protocol::TwoShotLl, Some(_), _) => 72,
            (_, Some(_), _) | (Protocol::TwoShotLl, ..) => 64,
            (Protocol::TwoShot, ..) if !self.staged => 64,
            _ => 80,
        })
    }

    /// The most vectors that a thread takes in the form of cuda/express; 0 if there is none.
    pub fn express_vectors(&self) -> u32 {
        let most = match (self.protocol, self.ranks) {
            _ if self.across_domains => return 0,
            // A thread holds all terms of its vectors at once.
            (Protocol::OneShotLl, ..=8) => 8 / self.ranks,
            // No thread may have two sums to make.
            (Protocol::TwoShotLl, ..=8) => self.ranks,
            _ => return 0,
        };
        1 << most.min(4).ilog2()
    }

    /// The translation unit that defines it.
    pub fn program(&self) -> Program {
        let (name, protocol, fabric) = (self.name(), self.protocol.name(), self.fabric);
        let element = match self.dtype.cuda_name() {
            plain if self.stepwise => format!("Stepwise<{plain}>"),
            plain => plain.into(),
        };
        let scope = if self.across_domains { "AcrossDomains" } else { "OneDomain" };
        let mut policies = format!("{element}, {fabric:?}, {scope}");
        if self.protocol.has_direct_form() {
            policies += &format!(", {}<{element}>", self.operands());
        }
        let head_start = match self.protocol {
            Protocol::OneShotLl => format!("Outbox<{element}, ToAll<{fabric:?}>>"),
            Protocol::TwoShotLl => format!("Outbox<{element}, ToOwner>"),
            _ => "NoHeadStart".into(),
        };
        let (header, arguments, body) = match self.epilogue {
            None => (
                "prims/call",
                "CallArgs",
                format!(
                    "run_rounds<{head_start}>(args, [](const Round& round) {{
    return {protocol}<{policies}>(round, round.output<{element}>());"
                ),
            ),
            Some(epilogue) => (
                "epilogue/fused",
                "FusedArgs",
                format!(
                    "run_fused<{}, {}, {head_start}>(args, [](const Round& round, const auto& output) {{
    return {protocol}<{policies}>(round, output);",
                    epilogue.policies(self.dtype), self.protocol.holds_rows()
                ),
            ),
        };
        let (includes, express) = self.express(&element).unwrap_or_default();
        let threads = self.max_threads();
        let source = format!(
            "#include \"all_reduce/{protocol}.cuh\"
#include \"{header}.cuh\"
{includes}using namespace symheap;
SYMHEAP_KERNEL({name}, {arguments}, {threads}) {{
  {express}{body}
  }});
}}
"
        );
        Program {
            uses_network: self.across_domains,
            ..Program::new(&name, &source, self.ranks, fabric)
        }
    }

    /// The headers of the express form, and the statement that tries it.
    fn express(&self, element: &str) -> Option<(String, String)> {
        let vectors = self.express_vectors();
        let (file, form) = match self.protocol {
            _ if vectors == 0 || self.epilogue.is_some_and(|own| own.ragged) => return None,
            Protocol::OneShotLl => ("one_shot", "OneShotExpress"),
            _ => ("two_shot", "TwoShotExpress"),
        };
        let form = format!("{form}<{element}, {:?}>", self.fabric);
        let (header, output, call) = match self.epilogue {
            None => ("sum", format!("ToTensor<{vectors}>"), "args"),
            Some(own) => {
                let policies = own.policies(self.dtype);
                ("epilogue", format!("ToEpilogue<{policies}, {vectors}>"), "args.call")
            }
        };
        let includes = [file, header].map(|name| format!("#include \"express/{name}.cuh\"\n"));
        let attempt = format!("run_shortest_express<{form}, {output}>(args, {call})");
        Some((includes.concat(), format!("if ({attempt}) return;\n  ")))
    }

    fn operands(&self) -> &'static str {
        match (self.staged, self.epilogue) {
            (true, _) => "Staged",
            (false, None) => "Direct",
            (false, Some(_)) => "DirectInput",
        }
    }
}
