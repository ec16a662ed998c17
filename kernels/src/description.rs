//! The columns of the table of protocols: what the source template and the planner must know of one.

/// One row of the table.
///
/// Its C++ is pasted into the template as it stands. It names its policies by aliases that the
/// template defines: `T`, `Fabric`, `Scope` and `Operands`.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Description {
    /// The file that holds the protocol.
    pub(crate) header: &'static str,
    /// Its function, with the policies that it takes.
    pub(crate) function: &'static str,
    pub(crate) entry: Entry,
    /// The sends that go ahead of the call's bookkeeping: prims/call.cuh.
    pub(crate) head_start: &'static str,
    pub(crate) fast_path: Option<FastPath>,
    /// The registers that a thread needs, which bound the block.
    pub(crate) registers: fn(Usage) -> u32,

    /// The part of the workspace that it uses.
    pub area: ScratchArea,
    /// A block's part of that area, in spans.
    pub scratch_spans: fn(Usage) -> u64,
    /// The shared memory for a block of so many threads, without an epilogue's.
    pub shared_bytes: fn(u32) -> u32,
    /// Whether each rank reduces only its own shard of a span.
    pub is_sharded: bool,

    /// The caller's buffers that peers can work on.
    pub direct: DirectOperands,
    /// The forms in which an epilogue can follow within the kernel.
    pub epilogues: &'static [EpilogueForm],
    /// The groups that can run it.
    pub domains: Domains,
    /// The oldest architecture that runs it.
    pub oldest_sm: u32,
}

/// What a protocol's needs depend on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Usage {
    /// Ranks in a domain.
    pub ranks: u64,
    /// Domains that have a slice of their own in each tensor. A sum has one slice for all.
    pub domains: u64,
    /// Whether peers are kept off the caller's buffers.
    pub staged: bool,
    /// Whether an epilogue follows within the kernel.
    pub fused: bool,
}

impl Usage {
    /// That of an unstaged call without an epilogue, among `domains` of `ranks` each.
    pub const fn among(ranks: u64, domains: u64) -> Self {
        Self { ranks, domains, staged: false, fused: false }
    }
}

/// A kernel's argument, and how the protocol's function is called.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Entry {
    /// Once a round, with the caller's tensor as its output.
    Rounds,
    /// The same, with an epilogue as its output.
    FusedRounds,
    /// The same, after a MoE finalize of the block's rows.
    RoundsAfterExperts,
    /// Once, with `FusedArgs`.
    Sharded,
    /// Once a round, with the root.
    RootedRounds,
    /// Once, with `TransferArgs`.
    Transfer,
    /// Once, with `CallArgs`.
    Call,
    /// Once, with `BatchArgs`.
    Batch,
    /// Once, with `AloneArgs`.
    EpilogueAlone,
    /// Once, with `AloneExpertArgs`.
    ExpertsAlone,
}

/// A protocol's part of cuda/fast_path.
#[derive(Clone, Copy, Debug)]
pub(crate) struct FastPath {
    pub header: &'static str,
    pub class: &'static str,
    /// The most vectors that a thread can take among so many ranks.
    pub most_vectors: fn(usize) -> usize,
}

/// The areas of the workspace that hold a protocol's data.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ScratchArea {
    /// Data whose arrival flags announce.
    Staging,
    /// Messages that show their own arrival.
    Inbox,
}

/// The operands that peers reach where they lie, when a call is not staged.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DirectOperands {
    /// Peers touch only the workspace.
    Neither,
    /// They read the input.
    Input,
    /// They write the output.
    Output,
    /// They do both.
    Both,
}

/// The ways to run an epilogue. All add in one order, so they give the same bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum EpilogueForm {
    /// epilogue/two_passes.cuh: it reads its own output back, and so serves any row.
    TwoPasses,
    /// epilogue/rows_in_registers.cuh: a block keeps whole rows, and moves the fewest bytes.
    RowsInRegisters,
    /// fast_path/epilogue.cuh: blocks share rows, and each keeps its part in registers.
    FastPath,
}

/// The numbers of domains that a protocol serves.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Domains {
    /// It has no part for the network.
    One,
    /// It has none but that.
    Several,
    /// Its scope is a policy.
    Any,
}

impl Domains {
    /// Whether a group of several domains, or else one of a single domain, is among them.
    pub const fn admits(self, across_domains: bool) -> bool {
        !matches!((self, across_domains), (Self::One, true) | (Self::Several, false))
    }
}
