//! What a rank tells others about itself. Ranks are numbered in the whole job.

use std::{cmp::Ordering, collections::BTreeMap, time::Duration};

use serde::{Deserialize, Serialize};
use symheap_kernels::abi::{ChannelWord, Phase};

use crate::types::{Dtype, Members, Method, Operation, Pattern, Reduction};

/// One rank at one moment.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Snapshot {
    pub communicators: Vec<CommunicatorState>,
    /// Those that it has lately let go of, each with the calls that it had queued, if known.
    pub dropped: Vec<(CommunicatorId, Option<u64>)>,
    /// The time since it last started a call or compiled a kernel.
    pub idle_for: Duration,
    pub host_waits: Vec<HostWait>,
    /// How many steps of each series it has entered.
    pub turns: BTreeMap<Series, u64>,
    /// The longest that it has asked for with `Communicator::timeout`.
    pub longest_timeout: Option<Duration>,
    /// Whether it is compiling, or was within the timeout.
    pub is_compiling: bool,
    /// Whether it has begun to close its runtime.
    pub is_closing: bool,
    /// Known only once the leader has asked for a probe.
    pub is_device_busy: Option<bool>,
}

/// The same on all members: the group's first rank and channel, and a number within the group.
pub(crate) type CommunicatorId = (usize, u16, u32);

/// One rank's view of one communicator, from [`Communicator::dump_state`](crate::Communicator::dump_state).
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct CommunicatorState {
    pub(crate) id: CommunicatorId,
    pub(crate) group_size: usize,
    #[serde(default)]
    pub(crate) members: Members,
    /// Calls that the host has queued; unknown once someone else's graph holds some.
    pub enqueued: Option<u64>,
    /// Calls whose kernel has started.
    pub started: u64,
    /// Calls whose kernel has finished, if the device could be asked.
    pub finished: Option<u64>,
    /// The latest calls that started, oldest first.
    pub calls: Vec<CallRecord>,
    /// Blocks of the last of them that have waited for a while, or gave up.
    pub waits: Vec<Wait>,
    /// The same for blocks that send or receive.
    #[serde(default)]
    pub transfers: Vec<TransferWait>,
    /// How long they have stood there.
    pub stalled_for: Duration,
    /// Whether a wait has given up.
    pub expired: bool,
    /// That of its current call, unless it is the runtime's.
    #[serde(default)]
    pub(crate) timeout: Option<Duration>,
    #[serde(default)]
    pub(crate) is_closing: bool,
    #[serde(default)]
    pub(crate) is_aborted: bool,
}

impl CommunicatorState {
    pub(crate) fn is_waiting(&self) -> bool {
        self.waits_in_call() || self.waits_in_transfer()
    }

    /// An aborted kernel's waits stay on record, but are over.
    pub(crate) fn waits_in_call(&self) -> bool {
        !self.waits.is_empty() && !self.is_aborted
    }

    pub(crate) fn waits_in_transfer(&self) -> bool {
        !self.transfers.is_empty() && !self.is_aborted
    }

    /// Whether its kernel is known to run, and waits for no other rank.
    pub(crate) fn is_running(&self) -> bool {
        let is_unfinished = self.finished.is_some_and(|finished| finished < self.started);
        is_unfinished && self.waits.is_empty() && !self.is_aborted
    }
}

/// One call, as its kernel recorded it.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct CallRecord {
    /// Its number on the communicator, from 0. Each replay of a graph counts.
    pub number: u64,
    /// What it is; none if the number was used up without a call.
    pub operation: Option<Operation>,
    /// An all-reduce's method.
    pub method: Option<Method>,
    /// What an all-reduce writes.
    pub pattern: Pattern,
    /// The length of an epilogue's rows, or 0.
    pub hidden: u32,
    /// False if sums are rounded after each addition.
    pub fp32_acc: bool,
    /// Whether each rank has only its own rows of an epilogue's residual.
    #[serde(default)]
    pub sharded_residual: bool,
    /// The element type of a reduction.
    pub dtype: Option<Dtype>,
    /// How it combines elements, if it does.
    #[serde(default)]
    pub reduction: Option<Reduction>,
    /// That of a broadcast or a reduce, counted in the group.
    #[serde(default)]
    pub root: Option<usize>,
    /// The number of elements, or without a type, of bytes.
    pub count: u64,
    pub(crate) fingerprint: u64,
}

/// Where one block is waiting.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Wait {
    /// The block.
    pub block: u32,
    /// The chunk of the message.
    pub round: u32,
    pub(crate) phase: Phase,
    /// Whether it waits for this rank's own transport, and so for no peer.
    pub(crate) is_for_transport: bool,
    /// The rank that it waits for.
    pub peer: usize,
    /// The value that it waits for.
    pub expected: u64,
    /// The value that it last read.
    pub seen: u64,
    /// Of the rail's pipeline, modulo 256; 0 outside it.
    pub(crate) tick: u8,
}

impl Wait {
    /// The protocol's phase.
    pub fn phase(&self) -> &'static str {
        Self::phase_name(self.phase, self.is_for_transport)
    }

    /// Which of two waits of one call comes first in the kernel.
    pub(crate) fn order(&self, other: &Self) -> Ordering {
        // Before the pipeline, in it, or after it.
        let stretch = |wait: &Self| match wait.tick {
            0 => wait.phase.cmp(&Phase::Network),
            _ => Ordering::Equal,
        };
        // The ring keeps ranks within a few ticks of each other.
        let ticks = (self.tick.wrapping_sub(other.tick) as i8).cmp(&0);
        (self.round, stretch(self))
            .cmp(&(other.round, stretch(other)))
            .then(ticks)
            .then(self.phase.cmp(&other.phase))
    }

    pub(crate) fn phase_name(phase: Phase, is_for_transport: bool) -> &'static str {
        if is_for_transport { "transport" } else { phase.name() }
    }
}

/// What one block that sends or receives is waiting for.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct TransferWait {
    /// The other side of the message.
    pub peer: usize,
    /// The value that it waits for.
    pub expected: u64,
    /// The value that it last read.
    pub seen: u64,
}

impl TransferWait {
    pub(crate) const PHASE: &str = "transfer";

    /// Which side this rank is. None if it waits for its own transport instead.
    pub fn operation(&self) -> Option<Operation> {
        match ChannelWord(self.expected).kind() {
            ChannelWord::GRANT | ChannelWord::CREDIT => Some(Operation::Send),
            ChannelWord::ARRIVAL => Some(Operation::Recv),
            _ => None,
        }
    }
}

/// A host thread that waits for other ranks.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct HostWait {
    pub step: String,
    pub waited: Duration,
    pub limit: Duration,
    pub series: Series,
    /// The step's number in its series, from 1.
    pub turn: u64,
    pub members: Members,
}

/// A group's votes, or its steps inside other libraries.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Series {
    pub first_rank: usize,
    pub channel: u16,
    /// Another library will not give up by itself.
    pub is_in_library: bool,
}

/// What came of asking one rank.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Answer {
    Snapshot(Snapshot),
    /// Its process exists, but does not reply.
    Silent,
    /// Its process is gone.
    Gone,
    /// It said goodbye, and then went.
    Left,
    /// The same, through `Runtime::abandon`.
    Abandoned,
}
