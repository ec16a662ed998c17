//! The table of protocols. A new one is a variant and its row.

use crate::{
    abi::{TRANSFER_SHARED_BYTES, VECTOR_BYTES, pipeline_bytes},
    description::{
        Description, DirectOperands, Domains, Entry, EpilogueForm, FastPath, ScratchArea, Usage,
    },
    dtype::Dtype,
    reduction::Reduction,
};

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

/// One file of cuda/all_gather, cuda/reduce_scatter or cuda/barrier.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Collective {
    /// Into outputs that peers map.
    GatherByPush,
    /// Through the workspace.
    GatherByPull,
    /// From inputs that peers map.
    ScatterByPull(Dtype),
    /// Through the workspace.
    ScatterByPush(Dtype),
    /// Inside the domain, then along rails.
    Barrier,
    /// Among all ranks, over the network.
    FlatBarrier,
}

/// One kernel of cuda/rooted, cuda/all_to_all or cuda/transfer. In these, ranks end with different
/// data or begin with only one rank's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Delivery {
    /// From the root to all.
    Broadcast {
        /// Whether the data passes through the workspace.
        staged: bool,
    },
    /// From all to the root.
    Reduce {
        /// Whether the data passes through the workspace.
        staged: bool,
        /// How elements are combined.
        reduction: Reduction,
        /// Their type.
        dtype: Dtype,
    },
    /// A slice from each rank to each, within one domain.
    AllToAll {
        /// Whether the data passes through the workspace.
        staged: bool,
    },
    /// Any sends and receives.
    Transfer,
}

/// What a row has unless it says otherwise.
const fn row(header: &'static str, function: &'static str, entry: Entry) -> Description {
    Description {
        header,
        function,
        entry,
        head_start: "NoHeadStart",
        fast_path: None,
        registers: |_| COLLECTIVE_REGISTERS,
        area: ScratchArea::Staging,
        scratch_spans: |_| 0,
        shared_bytes: |_| 0,
        is_sharded: false,
        direct: DirectOperands::Neither,
        epilogues: &[],
        domains: Domains::Any,
        oldest_sm: 80,
    }
}

pub(crate) const COLLECTIVE_REGISTERS: u32 = 80;

const AFTER_BARRIERS: &[EpilogueForm] = &[EpilogueForm::RowsInRegisters, EpilogueForm::TwoPasses];
/// Protocols that poll serve messages so small that rows are better spread over many blocks.
const AFTER_POLLING: &[EpilogueForm] = &[EpilogueForm::FastPath, EpilogueForm::TwoPasses];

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

    /// Its row.
    pub const fn description(self) -> Description {
        use Entry::Rounds;
        match self {
            Self::OneShot => Description {
                registers: |usage| if usage.fused { 64 } else { 80 },
                scratch_spans: |usage| usage.staged.into(),
                direct: DirectOperands::Input,
                epilogues: AFTER_BARRIERS,
                ..row("all_reduce/one_shot.cuh", "one_shot<T, Fabric, Scope, Operands>", Rounds)
            },
            Self::OneShotTma => Description {
                scratch_spans: |usage| usage.staged.into(),
                shared_bytes: pipeline_bytes,
                direct: DirectOperands::Input,
                oldest_sm: 90,
                ..row(
                    "all_reduce/one_shot_tma.cuh",
                    "one_shot_tma<T, Fabric, Scope, Operands>",
                    Rounds,
                )
            },
            Self::OneShotLl => Description {
                head_start: "Outbox<T, ToAll<Fabric>>",
                fast_path: Some(FastPath {
                    header: "fast_path/one_shot.cuh",
                    class: "OneShotFastPath<T, Fabric, Scope>",
                    // A thread holds all terms of its vectors at once.
                    most_vectors: |ranks| 8 / ranks,
                }),
                registers: |_| 96,
                area: ScratchArea::Inbox,
                scratch_spans: |usage| usage.ranks,
                epilogues: AFTER_POLLING,
                ..row("all_reduce/one_shot_ll.cuh", "one_shot_ll<T, Fabric, Scope>", Rounds)
            },
            Self::TwoShot => Description {
                registers: |usage| if usage.staged && !usage.fused { 80 } else { 64 },
                scratch_spans: |usage| (usage.staged || usage.fused).into(),
                is_sharded: true,
                direct: DirectOperands::Both,
                epilogues: AFTER_BARRIERS,
                ..row("all_reduce/two_shot.cuh", "two_shot<T, Fabric, Scope, Operands>", Rounds)
            },
            Self::TwoShotPush => Description {
                registers: |usage| if usage.fused { 64 } else { 80 },
                scratch_spans: |usage| 1 + u64::from(usage.staged),
                is_sharded: true,
                direct: DirectOperands::Output,
                epilogues: AFTER_BARRIERS,
                ..row(
                    "all_reduce/two_shot_push.cuh",
                    "two_shot_push<T, Fabric, Scope, Operands>",
                    Rounds,
                )
            },
            Self::TwoShotLl => Description {
                head_start: "Outbox<T, ToOwner>",
                fast_path: Some(FastPath {
                    header: "fast_path/two_shot.cuh",
                    class: "TwoShotFastPath<T, Fabric, Scope>",
                    // No thread may have two sums to make.
                    most_vectors: |ranks| ranks,
                }),
                registers: |usage| match usage {
                    Usage { ranks: 9.., .. } => 96,
                    Usage { ranks: ..=2, .. } | Usage { ranks: ..=4, fused: true, .. } => 80,
                    Usage { fused: true, .. } => 72,
                    _ => 64,
                },
                area: ScratchArea::Inbox,
                scratch_spans: |_| 2,
                // The fast path's own sums.
                shared_bytes: |threads| threads * VECTOR_BYTES as u32,
                is_sharded: true,
                epilogues: AFTER_POLLING,
                ..row("all_reduce/two_shot_ll.cuh", "two_shot_ll<T, Fabric, Scope>", Rounds)
            },
            Self::DoubleTree => Description {
                registers: |_| 96,
                scratch_spans: |_| 3,
                domains: Domains::One,
                ..row("all_reduce/double_tree.cuh", "double_tree<T, Fabric, Scope>", Rounds)
            },
        }
    }
}

impl Collective {
    /// Every one, for each of `dtypes` if it has a type.
    pub(crate) fn every(dtypes: &[Dtype]) -> impl Iterator<Item = Self> {
        let untyped = [Self::Barrier, Self::GatherByPull, Self::FlatBarrier, Self::GatherByPush];
        let typed = [Self::ScatterByPush, Self::ScatterByPull];
        untyped.into_iter().chain(typed.into_iter().flat_map(|of| dtypes.iter().copied().map(of)))
    }

    /// The type that it reduces. The others move bytes.
    pub const fn dtype(self) -> Option<Dtype> {
        match self {
            Self::ScatterByPull(dtype) | Self::ScatterByPush(dtype) => Some(dtype),
            Self::GatherByPush | Self::GatherByPull | Self::Barrier | Self::FlatBarrier => None,
        }
    }

    /// Its row.
    pub const fn description(self) -> Description {
        use Entry::{Batch, Call};
        match self {
            Self::GatherByPush => Description {
                direct: DirectOperands::Output,
                domains: Domains::One,
                ..row("all_gather/push.cuh", "gather_by_push<Fabric>", Batch)
            },
            Self::GatherByPull => Description {
                scratch_spans: |usage| usage.domains,
                ..row("all_gather/pull.cuh", "gather_by_pull<Scope>", Batch)
            },
            Self::ScatterByPull(_) => Description {
                direct: DirectOperands::Input,
                domains: Domains::One,
                ..row("reduce_scatter/pull.cuh", "scatter_by_pull<T, Fabric>", Batch)
            },
            Self::ScatterByPush(_) => Description {
                scratch_spans: |usage| usage.ranks * usage.domains,
                ..row("reduce_scatter/push.cuh", "scatter_by_push<T, Scope>", Batch)
            },
            Self::Barrier => row("barrier/barrier.cuh", "global_barrier<Scope, false>", Call),
            Self::FlatBarrier => Description {
                domains: Domains::Several,
                ..row("barrier/barrier.cuh", "global_barrier<Scope, true>", Call)
            },
        }
    }
}

impl Delivery {
    /// Its row.
    pub const fn description(self) -> Description {
        use Entry::{Batch, RootedRounds, Transfer};
        const BROADCAST: &str = "rooted/broadcast.cuh";
        const REDUCE: &str = "rooted/reduce.cuh";
        const ALL_TO_ALL: &str = "all_to_all/push.cuh";
        // These take the grid of the protocol that they are cut down from.
        const fn as_two_shot(header: &'static str, function: &'static str) -> Description {
            Description { header, function, entry: RootedRounds, ..Protocol::TwoShot.description() }
        }
        match self {
            Self::Broadcast { staged: false } => {
                as_two_shot(BROADCAST, "broadcast<Scope, Direct<Byte>>")
            }
            Self::Broadcast { staged: true } => Description {
                registers: |_| COLLECTIVE_REGISTERS,
                ..as_two_shot(BROADCAST, "broadcast<Scope, Staged<Byte>>")
            },
            Self::Reduce { staged: false, .. } => {
                as_two_shot(REDUCE, "reduce<T, Scope, Direct<T>>")
            }
            Self::Reduce { staged: true, .. } => Description {
                registers: |_| COLLECTIVE_REGISTERS,
                ..as_two_shot(REDUCE, "reduce<T, Scope, Staged<T>>")
            },
            Self::AllToAll { staged: false } => Description {
                direct: DirectOperands::Output,
                domains: Domains::One,
                ..row(ALL_TO_ALL, "all_to_all_direct", Batch)
            },
            Self::AllToAll { staged: true } => Description {
                scratch_spans: |usage| usage.ranks,
                domains: Domains::One,
                ..row(ALL_TO_ALL, "all_to_all_staged", Batch)
            },
            Self::Transfer => Description {
                shared_bytes: |_| TRANSFER_SHARED_BYTES,
                ..row("transfer/transfer.cuh", "transfer<Scope>", Transfer)
            },
        }
    }
}
