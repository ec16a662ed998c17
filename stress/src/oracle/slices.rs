//! The host's side of slices.cu. Nothing here waits for the device until the findings are judged.

use bytemuck::Zeroable;
use serde_json::json;
use symheap::{DeviceBuffer, DeviceSlice, Dtype, Kernel, KernelArgs, Result};

use super::{
    task::{Finding, Task, grid, source},
    tolerance::{Tolerance, fraction_bits},
    trial::Data,
};
use crate::support::{
    context::{Context, Rank},
    failure::{Failure, Outcome, evidence},
};

/// What a tensor holds.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Contents {
    /// The type of a reduce-scatter's terms. A gather moves bytes.
    pub dtype: Option<Dtype>,
    pub data: Data,
    pub key: u64,
    /// The size of one rank's slice.
    pub bytes: usize,
    /// Whether another library sums it, which may round after every addition.
    pub is_foreign: bool,
}

pub struct SliceOracle<'a> {
    rank: &'a Rank,
    /// For bytes and for terms.
    fill: [Kernel; 2],
    check: [Kernel; 2],
    findings: DeviceBuffer<Finding>,
}

impl<'a> SliceOracle<'a> {
    /// With room for the findings of that many `calls` at a time. Collective.
    pub fn new(rank: &'a Rank, calls: usize) -> Result<Self> {
        let world = rank.communicator.group();
        let load = |name| world.kernel(&source(world.size(), include_str!("slices.cu")), name);
        let create = || {
            let (fill, check) = (
                [load("fill_bytes")?, load("fill_terms")?],
                [load("check_gathered")?, load("check_sums")?],
            );
            let oracle = Self { rank, fill, check, findings: rank.runtime.alloc(calls)? };
            oracle.clear().map(|()| oracle)
        };
        world.vote("prepare the oracle", create())
    }

    /// Queues filling this rank's input.
    pub fn fill(&self, contents: Contents, input: DeviceSlice<u8>) -> Result<()> {
        self.launch(&self.fill, contents, input, contents.dtype.is_some(), 0)
    }

    /// Queues checking a result, as part of the `slot`th call since the last judgement.
    pub fn check(&self, contents: Contents, result: DeviceSlice<u8>, slot: usize) -> Result<()> {
        self.launch(&self.check, contents, result, contents.dtype.is_none(), slot)
    }

    /// Fails if any rank found a wrong result. Slot 0 was call `first_call`. Collective.
    pub fn judge(&self, context: &mut Context, what: &str, first_call: u64) -> Outcome {
        let Rank { communicator, stream, .. } = self.rank;
        context.record_multicast(communicator);
        communicator.synchronize(stream)?;
        let own = stream
            .download(&self.findings)?
            .into_iter()
            .enumerate()
            .find(|(_, finding)| finding.wrong > 0);
        let by_rank = communicator.group().host_all_gather(own)?;
        let Some(&(slot, finding)) = by_rank.iter().flatten().min_by_key(|(slot, _)| slot) else {
            return Ok(self.clear()?);
        };
        let culprits: Vec<usize> = (0..by_rank.len())
            .filter(|&rank| by_rank[rank].is_some_and(|own| own.0 == slot))
            .collect();
        let (call, seed, index) =
            (first_call + slot as u64, context.common.seed, finding.first_wrong);
        let message = format!(
            "call {call} ({what}, seed {seed}) is wrong on rank(s) {culprits:?}, first at index {index}"
        );
        let facts =
            json!({ "operation": what, "seed": seed, "wrong": finding.wrong, "index": index });
        Err(Failure::wrong_output(culprits, call, message, evidence(&facts)))
    }

    fn clear(&self) -> Result<()> {
        let nothing = Finding { first_wrong: u64::MAX, ..Zeroable::zeroed() };
        self.rank.stream.upload(&self.findings, &vec![nothing; self.findings.as_slice().len()])
    }

    fn launch(
        &self,
        kernels: &[Kernel; 2],
        contents: Contents,
        memory: DeviceSlice<u8>,
        has_all_slices: bool,
        slot: usize,
    ) -> Result<()> {
        let world = self.rank.communicator.group();
        let memory =
            memory.slice(..contents.bytes * if has_all_slices { world.size() } else { 1 })?;
        let (domains, dtype) = (world.shape().0, contents.dtype.unwrap_or(Dtype::Bf16));
        let roundings = if contents.is_foreign {
            world.size() as u32
        } else {
            domains.next_power_of_two().ilog2()
                + u32::from(self.rank.communicator.scatters_by_multicast())
        };
        let task = Task {
            input: memory.address(),
            count: (contents.bytes / contents.dtype.map_or(1, Dtype::size)) as u64,
            key: contents.key,
            slack: if roundings > 0 {
                Tolerance::slack(dtype, world.size(), roundings)
            } else {
                -1.0
            },
            rank: world.rank() as u32,
            data: contents.data as u32,
            fraction_bits: fraction_bits(dtype),
            ..Zeroable::zeroed()
        };
        let arguments =
            KernelArgs::new().value(task).pointer(self.findings.as_slice().slice(slot..=slot)?);
        // SAFETY: the arguments are slices.cu's `Args`, and the memory has the slices that the kernel walks.
        unsafe {
            kernels[usize::from(contents.dtype.is_some())].launch(
                &self.rank.stream,
                grid(self.rank),
                &arguments,
            )
        }
    }
}
