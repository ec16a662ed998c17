//! Planning: from a request and a machine to a kernel, a grid and a way to cut up the message.
//!
//! It is pure, and everything that it reads is the same on all ranks, so all get the same plan.

pub(crate) mod layout;
mod method;
#[cfg(test)]
mod tests;

use std::fmt;

use layout::Layout;
pub use method::Method;
use method::Recipe;
use symheap_kernels::{
    Fabric, KernelSpec, Protocol,
    abi::{VECTOR_BYTES, WARP_LANES},
};

use crate::{Dtype, Error, LaunchShape, Multicast, Result};

/// The largest message: 1 TiB a rank.
pub const MAX_MESSAGE_BYTES: usize = 1 << 40;

/// Shards are whole 128-byte lines, so that no two ranks write the same one.
const LINE_VECTORS: u64 = 8;
/// Kernels count a span's bytes in 32 bits.
const MAX_SPAN_VECTORS: u64 = 1 << 26;
/// Published figures show NVSwitch saturated by 16 to 32 blocks.
const MULTICAST_BLOCKS: u32 = 32;
/// Up to here one hop beats two, despite its extra traffic.
const ONE_SHOT_TRAFFIC_BYTES: usize = 1 << 20;

/// Where peers could reach the operands: aligned offsets into the heap, or nothing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Sharing {
    pub input: Option<usize>,
    pub output: Option<usize>,
    pub in_place: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Request {
    pub method: Method,
    pub dtype: Dtype,
    pub count: usize,
    pub sharing: Sharing,
}

/// What a communicator has to work with.
#[derive(Clone, Debug)]
pub(crate) struct Planner {
    pub ranks: usize,
    pub multicast: Multicast,
    pub max_blocks: u32,
    pub max_threads: u32,
    pub layout: Layout,
}

/// How a call runs. It prints as one line.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Plan {
    method: Method,
    pub(crate) kernel: KernelSpec,
    pub(crate) shape: LaunchShape,
    pub(crate) rounds: u32,
    pub(crate) span: u32,
    pub(crate) shard: u32,
    /// The offsets of the operands that peers reach directly.
    pub(crate) shared: [Option<usize>; 2],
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
        self.shape
    }

    /// The number of chunks into which the one launch cuts the message.
    pub fn chunks(&self) -> u32 {
        self.rounds
    }

    /// A hash of all that ranks must agree on. It is part of every flag's value, so ranks that
    /// disagree never pass a barrier together, nor touch each other's buffers.
    pub(crate) fn fingerprint(&self, count: usize) -> u64 {
        let [input, output] = self.shared.map(|offset| offset.map_or(u64::MAX, |at| at as u64));
        let kernel = (self.method as u64) << 8 | self.kernel.dtype as u64;
        let grid = u64::from(self.shape.blocks) << 32 | u64::from(self.span);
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
        let LaunchShape { blocks, threads, .. } = self.shape;
        let operands = if self.is_staged() { "staged" } else { "no copy" };
        write!(f, "{}, {operands}, {blocks} x {threads} threads", self.method)?;
        if self.rounds > 1 {
            write!(f, ", {} chunks", self.rounds)?;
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
        let recipe = request.method.recipe().unwrap_or_else(|| self.choose(bytes));
        let shared = direct_operands(recipe.protocol, sharing);
        let kernel = self.kernel(recipe, dtype, shared[0].is_none())?;
        Ok(self.cut(recipe.method, kernel, shared, bytes.div_ceil(VECTOR_BYTES) as u64))
    }

    /// Every kernel that `method` may launch.
    pub fn kernels(&self, method: Method, dtype: Dtype) -> Result<Vec<KernelSpec>> {
        let recipes = match method.recipe() {
            Some(recipe) => vec![recipe],
            None => vec![self.choose(0), self.choose(MAX_MESSAGE_BYTES)],
        };
        (recipes.into_iter().flat_map(|recipe| [(recipe, false), (recipe, true)]))
            .map(|(recipe, staged)| self.kernel(recipe, dtype, staged))
            .collect()
    }

    fn choose(&self, bytes: usize) -> &'static Recipe {
        let small = bytes.saturating_mul(self.ranks) <= ONE_SHOT_TRAFFIC_BYTES;
        let method = match (small, self.multicast) {
            (true, _) => Method::OneShot,
            (false, Multicast::Hardware) => Method::TwoShotMultimem,
            (false, _) => Method::TwoShot,
        };
        method.recipe().expect("named methods are in the registry")
    }

    fn kernel(&self, recipe: &Recipe, dtype: Dtype, staged: bool) -> Result<KernelSpec> {
        let fabric = match (recipe.multicast, self.multicast) {
            (false, _) => Fabric::Unicast,
            (true, Multicast::Hardware) => Fabric::Hardware,
            (true, Multicast::Emulated) => Fabric::Emulated,
            (true, Multicast::Unavailable) => {
                return Err(Error::Unsupported(format!(
                    "{} needs multicast, which these GPUs lack (it takes an NVSwitch); the \
                     multicast mode `emulate` runs it over peer pointers",
                    recipe.method
                )));
            }
        };
        Ok(KernelSpec { protocol: recipe.protocol, fabric, staged, dtype, ranks: self.ranks })
    }

    /// Spreads `vectors` evenly over as many blocks as they can keep busy, in as few rounds as the
    /// workspace allows.
    fn cut(
        &self,
        method: Method,
        kernel: KernelSpec,
        shared: [Option<usize>; 2],
        vectors: u64,
    ) -> Plan {
        let shards = match kernel.protocol {
            Protocol::OneShot => 1,
            Protocol::TwoShot => self.ranks as u64,
        };
        // A rank reduces only its shard, but stages everything.
        let work = vectors.div_ceil(if kernel.staged { shards.min(2) } else { shards });
        let capacity =
            if kernel.staged { self.layout.staging.stride / VECTOR_BYTES as u64 } else { u64::MAX };
        let max_blocks = match kernel.fabric {
            Fabric::Hardware if !kernel.staged => self.max_blocks.min(MULTICAST_BLOCKS),
            _ => self.max_blocks,
        };
        let max_blocks = u64::from(max_blocks).min(capacity / (shards * LINE_VECTORS));
        let blocks = work.div_ceil(u64::from(self.max_threads) / 2).clamp(1, max_blocks);
        let threads = work.div_ceil(blocks).max(1).next_multiple_of(WARP_LANES.into());

        let longest_shard = (capacity / blocks).min(MAX_SPAN_VECTORS) / shards;
        let longest_shard = longest_shard / LINE_VECTORS * LINE_VECTORS;
        let rounds = vectors.div_ceil(blocks * shards * longest_shard).max(1);
        let shard = vectors.div_ceil(rounds * blocks * shards).next_multiple_of(LINE_VECTORS);
        Plan {
            method,
            kernel,
            shape: LaunchShape::new(blocks as u32, threads.min(self.max_threads.into()) as u32),
            rounds: rounds as u32,
            span: (shard * shards) as u32,
            shard: shard as u32,
            shared,
        }
    }
}

/// The input and output that peers reach directly. Without an input, the call is staged.
fn direct_operands(protocol: Protocol, sharing: Sharing) -> [Option<usize>; 2] {
    match (protocol, sharing) {
        (Protocol::OneShot, Sharing { input, in_place: false, .. }) => [input, None],
        (Protocol::TwoShot, Sharing { input: input @ Some(_), output: output @ Some(_), .. }) => {
            [input, output]
        }
        _ => [None, None],
    }
}
