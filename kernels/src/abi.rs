//! The structs and constants that host and device share. The headers named here explain the
//! fields, and tests/abi.rs holds the two sides together.
#![allow(missing_docs)]

use bytemuck::{Pod, Zeroable};
use serde::{Deserialize, Serialize};

// The names that release 0.1 gave them.
pub use self::{DeviceState as Ledger, REGISTER_PIECES as HELD_PIECES};

/// Bytes in the unit of every bulk access.
pub const VECTOR_BYTES: usize = 16;
pub const WARP_LANES: u32 = 32;
/// The largest grid of a collective.
pub const MAX_BLOCKS: u32 = 256;
/// The largest block of any collective. Two fit on an SM at 64 registers a thread.
pub const MAX_THREADS: u32 = 512;

/// The largest block of which two fit on an SM, with that many `registers` a thread.
pub const fn threads_with(registers: u32) -> u32 {
    (32 << 10) / registers / WARP_LANES * WARP_LANES
}

/// The shared memory in which epilogue/rows_in_registers.cuh keeps the weights of so many `threads`.
pub const fn weights_bytes(threads: u32) -> u32 {
    threads * REGISTER_PIECES * 2 * VECTOR_BYTES as u32
}

/// The most ranks that can map each other's memory: an NVL72 rack.
pub const MAX_DOMAIN_RANKS: usize = 72;
/// Calls that the flight recorder holds.
pub const RECORDED_CALLS: usize = 64;
/// A rail has this many flags for each of [`MAX_BLOCKS`], which all blocks share.
pub const RAIL_FLAGS: u32 = 32;
/// The first of them count blocks: prims/rail.cuh.
pub const RAIL_COUNTERS: u32 = 2048;
/// As a [`RailStep`]'s action it pads a stage, and as a [`RailSum`]'s `own_turn` it makes a copy.
pub const RAIL_NONE: u32 = u32::MAX;
/// The steps of a pipeline that a barrier's flag can count: prims/barrier.cuh.
pub const FLAG_STEPS: u32 = 16;
/// Every byte of an empty inbox: prims/inbox.cuh.
pub const EMPTY_INBOX_BYTE: u8 = 0xff;

/// The most tensors in one launch: prims/batch.cuh.
pub const MAX_SEGMENTS: usize = 8;
/// The most pieces of 32 vectors that a block of an epilogue takes at once.
pub const MAX_RUN_PIECES: u32 = 512;
/// A piece's slots in the statistics area: epilogue/fused.cuh.
pub const PIECE_STATISTICS_BYTES: u64 = 32;
/// The pieces that a warp keeps in registers: epilogue/rows_in_registers.cuh.
pub const REGISTER_PIECES: u32 = 2;
/// What any epilogue needs. Rows in registers take two vectors more for each that a thread keeps.
pub const EPILOGUE_SHARED_BYTES: u32 = 16 * MAX_RUN_PIECES;
/// The phase of a wait for another block of the same grid: prims/wait.cuh.
pub const OWN_BLOCKS_PHASE: usize = 13;
/// The same for a wait for the rank's own transport.
pub const OWN_TRANSPORT_PHASE: usize = 12;

/// The shared memory of all_reduce/one_shot_tma.cuh: barriers, then seven stages.
pub const fn pipeline_bytes(threads: u32) -> u32 {
    256 + 7 * threads * VECTOR_BYTES as u32
}

/// prims/call.cuh
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Phase {
    Entry,
    Reduce,
    Network,
    Broadcast,
    Exit,
}

impl Phase {
    pub const ALL: &[Self] =
        &[Self::Entry, Self::Reduce, Self::Network, Self::Broadcast, Self::Exit];

    pub const fn name(self) -> &'static str {
        match self {
            Self::Entry => "entry",
            Self::Exit => "exit",
            Self::Reduce => "reduce",
            Self::Broadcast => "broadcast",
            Self::Network => "network",
        }
    }
}

/// prims/wait.cuh
#[repr(C)]
pub struct Status {
    pub timeout_ns: u64,
    pub abort: u64,
    pub expired: u64,
    pub spare: u64,
    pub calls: [[u64; 4]; RECORDED_CALLS],
    pub waiters: [Waiter; MAX_BLOCKS as usize],
}

/// prims/wait.cuh
#[repr(C, align(32))]
pub struct Waiter {
    pub place: u64,
    pub expected: u64,
    pub seen: u64,
}

/// prims/wait.cuh, up to its waiting times, of which there is one for each peer.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct DeviceState {
    pub poison: u64,
    pub accounted: u64,
    pub started: u64,
    pub tickets: u32,
    pub spare: u32,
    pub calls: [[u64; 4]; RECORDED_CALLS],
    pub finished: [u64; MAX_BLOCKS as usize],
}

/// prims/wait.cuh
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Watch {
    /// The address of the [`DeviceState`].
    pub ledger: u64,
    pub status: u64,
}

/// prims/call.cuh
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Counters {
    pub call: u64,
    pub epoch: u64,
}

/// prims/call.cuh
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct Area {
    pub offset: u64,
    pub stride: u64,
}

/// prims/call.cuh
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RailAction {
    Put,
    Wait,
    /// Kept for release 0.1's programs. A sum is a [`RailSum`].
    Add,
}

/// prims/call.cuh
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct RailStep {
    pub action: u32,
    pub domain: u32,
    pub pe: u32,
    pub flag: u32,
    pub from: u32,
    pub to: u32,
    pub parts: u32,
}

/// prims/call.cuh
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct RailArgs {
    pub steps: u64,
    pub step_count: u32,
    pub parts: u32,
    pub rotation: u32,
    pub result: u32,
    pub scratch: u64,
    pub flags: Area,
    pub buffers: Area,
}

/// prims/call.cuh
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct RailSum {
    pub own: u32,
    pub own_turn: u32,
    pub landed: u32,
    pub landed_parts: u32,
    pub to: u32,
    pub parts: u32,
}

/// prims/call.cuh
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct RailFlow {
    pub sums: u64,
    pub stages: u32,
    pub chunks: u32,
    pub slots: u32,
    pub is_packets: u32,
    pub places: u32,
    pub landings: u32,
    pub inbox: Area,
}

/// prims/call.cuh, up to its [`RailFlow`]. Three windows follow that, whose size depends on the
/// number of ranks.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct CallArgs {
    pub watch: Watch,
    pub counters: u64,
    pub fingerprint: u64,
    pub label: u64,
    pub input: u64,
    pub output: u64,
    pub bytes: u64,
    pub rank: u32,
    pub rounds: u32,
    pub span: u32,
    pub shard: u32,
    pub scratch: u64,
    pub delay_phase: u32,
    pub delay_us: u32,
    pub drops_signal: u32,
    pub completes_late: u32,
    pub is_registered: u64,
    pub flags: Area,
    pub staging: Area,
    pub inbox: Area,
    pub rail: RailArgs,
}

/// prims/batch.cuh
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Segment {
    pub input: u64,
    pub output: u64,
    pub offset: u64,
    pub bytes: u64,
    pub first_round: u64,
}

/// What follows the call in prims/batch.cuh's `BatchArgs`.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct BatchTail {
    pub segments: [Segment; MAX_SEGMENTS],
    pub members: u64,
    pub segment_count: u32,
    pub domains: u32,
    pub needs_entry: u64,
}

/// epilogue/quantize.cuh: set in [`EpilogueArgs::scale_shape`] if each FP8 group's scale is an f32.
pub const F32_GROUP_SCALES: u32 = 1 << 16;
/// Where the rows of a tile of MXFP8's scales start in the same word.
pub const GROUP_TILE_SHIFT: u32 = 20;

/// epilogue/rows.cuh
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct EpilogueArgs {
    pub residual: u64,
    pub residual_out: u64,
    pub gamma: u64,
    pub norm_out: u64,
    pub quant_out: u64,
    pub scale_out: u64,
    pub scale_address: u64,
    pub scale: f32,
    pub eps: f32,
    pub weight_bias: f32,
    pub hidden_reciprocal: f32,
    pub scale_shape: u32,
    pub hidden: u32,
    pub row_vectors: u32,
    pub row_pieces: u32,
    pub piece_reciprocal: u32,
    pub first_token: u32,
    pub end_token: u32,
    pub tokens: u32,
    pub batch_rows: u32,
    pub block_pieces: u32,
    pub step_rows: u32,
    pub warp_pieces: u32,
}

/// What follows the call in epilogue/fused.cuh's `FusedArgs`.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct FusedTail {
    pub epilogue: EpilogueArgs,
    pub statistics: Area,
}

/// epilogue/alone.cuh
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct AloneArgs {
    pub epilogue: EpilogueArgs,
    pub sums: u64,
    pub completes_late: u64,
}

/// epilogue/experts.cuh. It follows a [`FusedTail`] or [`AloneArgs`].
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct ExpertArgs {
    pub expert_out: u64,
    pub row_of: u64,
    pub weights: u64,
    pub shared_out: u64,
    pub input: u64,
    pub top_k: u32,
    pub expert_rows: u32,
}

/// rooted/root.cuh: the root, for a rank whose domain does not hold it.
pub const ROOT_ELSEWHERE: u32 = u32::MAX;

/// The phase of a wait in transfer/transfer.cuh.
pub const TRANSFER_PHASE: usize = 11;
/// The most sends and receives in one launch: transfer/lanes.cuh.
pub const MAX_MESSAGES: usize = 64;
/// A lane across domains is this many times as long as one within a domain.
pub const REMOTE_LANE_FACTOR: u32 = 8;
/// The size of transfer/channel.cuh's `Channel`.
pub const CHANNEL_BYTES: u64 = 64;
/// The slots of a lane, in its receiver's room.
pub const TRANSFER_SLOTS: u32 = 2;
/// The shared memory of transfer/transfer.cuh.
pub const TRANSFER_SHARED_BYTES: u32 = 6 << 10;

/// One of transfer/channel.cuh's words.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ChannelWord(pub u64);

impl ChannelWord {
    pub const GRANT: u64 = 1;
    pub const ARRIVAL: u64 = 2;
    pub const CREDIT: u64 = 3;
    pub const PAYLOAD_BITS: u32 = 41;

    /// One of the three above, or 0 for what is no such word.
    pub const fn kind(self) -> u64 {
        self.0 >> 62
    }

    /// The number of its message or chunk, modulo 2^21.
    pub const fn count(self) -> u64 {
        self.0 << 2 >> 2 >> Self::PAYLOAD_BITS
    }

    pub const fn payload(self) -> u64 {
        self.0 % (1 << Self::PAYLOAD_BITS)
    }
}

/// transfer/lanes.cuh
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Message {
    pub data: u64,
    pub bytes: u64,
    pub member: u32,
    pub route: u32,
}

impl Message {
    pub const IS_SEND: u32 = 1 << 31;
    pub const IS_REMOTE: u32 = 1 << 30;
    pub const FOLLOWS: u32 = 1 << 29;
}

/// transfer/lanes.cuh, up to its window.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct TransferArgs {
    pub watch: Watch,
    pub counts: [u64; 2],
    pub refusal: u64,
    pub unit_bytes: [u64; 2],
    pub heap_bytes: u64,
    pub channels: u64,
    pub room: u64,
    pub room_vectors: u32,
    pub lane_bytes: u32,
    pub most_lanes: u32,
    pub rank: u32,
    pub member: u32,
    pub members: u32,
    pub first_remote: u32,
    pub message_count: u32,
    pub drops_signal: u64,
    pub messages: [Message; MAX_MESSAGES],
}

/// stream/hold.cuh
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct HoldArgs {
    pub released: u64,
    pub ticket: u64,
    pub limit_ns: u64,
}
