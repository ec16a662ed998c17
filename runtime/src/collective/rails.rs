//! This rank's rail schedules, on the device.

use std::ops::Range;

use bytemuck::Zeroable;
use symheap_kernels::abi::{RAIL_NONE, RailArgs, RailFlow, RailStep, RailSum};

use crate::{
    context::Token,
    group::Group,
    memory::DeviceBuffer,
    plan::{
        Layout,
        rail::{Algorithm, Arrival, Family, RailPlan, Schedule},
    },
    types::Result,
};

/// Whom a kernel can wait for, numbered in the group: the domain's ranks; then, across domains, the
/// rail's and all.
pub(super) struct Peers {
    pub ranks: Vec<usize>,
    domain_size: usize,
    domains: usize,
    own: usize,
}

impl Peers {
    pub fn of(group: &Group) -> Result<Self> {
        let (domains, domain_size) = group.shape();
        let mut ranks: Vec<usize> =
            (0..domain_size).filter_map(|at| group.rank_of_neighbour(at)).collect();
        if domains > 1 {
            ranks.extend(group.rail()?.into_iter().chain(0..group.size()));
        }
        Ok(Self { ranks, domain_size, domains, own: group.rank() })
    }

    /// This rank's steps. Each one's `domain` is its peer's place after the domain's ranks, and its
    /// `pe` that peer's number in the group.
    fn schedule(&self, algorithm: Algorithm) -> Schedule {
        let Range { start, end } = self.places(algorithm.family);
        let ranks = &self.ranks[self.domain_size..][start..end];
        let own = ranks.iter().position(|&rank| rank == self.own).unwrap_or(0);
        let mut schedule = Schedule::new(algorithm, own as u32);
        for step in schedule.stages.iter_mut().flat_map(|stage| &mut stage.steps) {
            (step.pe, step.domain) =
                (ranks[step.domain as usize] as u32, step.domain + start as u32);
        }
        schedule
    }

    fn places(&self, family: Family) -> Range<usize> {
        match family {
            Family::Flat => self.domains..self.ranks.len() - self.domain_size,
            _ => 0..self.domains,
        }
    }
}

/// Where an algorithm's schedule lies among those of all.
struct Uploaded {
    algorithm: Algorithm,
    first_step: usize,
    first_sum: usize,
    stage_steps: usize,
    rotation: u32,
    result: u32,
}

pub(super) struct Rails {
    schedules: Vec<Uploaded>,
    steps: DeviceBuffer<RailStep>,
    sums: DeviceBuffer<RailSum>,
    /// `BatchArgs::members`.
    pub members: DeviceBuffer<u32>,
}

impl Rails {
    pub fn new(group: &Group) -> Result<Self> {
        let (context, peers) = (group.context(), Peers::of(group)?);
        let (mut steps, mut sums) = (Vec::new(), Vec::new());
        let add = |algorithm| {
            let Schedule { stages, rotation, result, .. } = peers.schedule(algorithm);
            let (first_step, first_sum) = (steps.len(), sums.len());
            // Stages of one length let a thread find its step with one load.
            let stage_steps = stages.iter().map(|stage| stage.steps.len()).max().unwrap_or(0);
            for stage in stages {
                let end = steps.len() + stage_steps;
                steps.extend(stage.steps.into_iter().map(|step| RailStep {
                    pe: context.heap.pe_of(group.members()[step.pe as usize]) as u32,
                    ..step
                }));
                steps.resize(end, RailStep { action: RAIL_NONE, ..Zeroable::zeroed() });
                sums.push(stage.sum.unwrap_or_else(Zeroable::zeroed));
            }
            Uploaded { algorithm, first_step, first_sum, stage_steps, rotation, result }
        };
        let algorithms = Algorithm::all(peers.domains as u32, group.size() as u32);
        let schedules = algorithms.filter(|_| peers.domains > 1).map(add).collect();

        let domain_of = |rank: usize| group.domain_of(rank);
        let mut members: Vec<u32> = (0..group.size() as u32).collect();
        let own = domain_of(group.rank());
        members.sort_by_key(|&rank| domain_of(rank as usize).wrapping_sub(own));
        Ok(Self {
            schedules,
            steps: DeviceBuffer::holding(context, &steps)?,
            sums: DeviceBuffer::holding(context, &sums)?,
            members: DeviceBuffer::holding(context, &members)?,
        })
    }

    pub fn tokens(&self) -> [&Token; 3] {
        [&self.steps.token, &self.sums.token, &self.members.token]
    }

    pub fn arguments(&self, plan: Option<RailPlan>, layout: &Layout) -> (RailArgs, RailFlow) {
        let Some(RailPlan { algorithm, profile, chunks, slots, share, buffers, .. }) = plan else {
            return Zeroable::zeroed();
        };
        let own = self.schedules.iter().find(|own| own.algorithm == algorithm);
        let own = own.expect("plans choose among `Algorithm::all`");
        let arguments = RailArgs {
            steps: self.steps.as_slice().address()
                + (own.first_step * size_of::<RailStep>()) as u64,
            step_count: own.stage_steps as u32,
            parts: profile.parts,
            rotation: own.rotation,
            result: own.result,
            scratch: share.into(),
            flags: layout.rail_flags,
            buffers,
        };
        let is_packets = algorithm.arrival == Arrival::Packets;
        let flow = RailFlow {
            sums: self.sums.as_slice().address() + (own.first_sum * size_of::<RailSum>()) as u64,
            stages: profile.stages,
            chunks,
            slots,
            is_packets: is_packets.into(),
            places: profile.places,
            landings: if is_packets { profile.inbox_places } else { profile.places },
            inbox: if is_packets { layout.rail_inbox } else { buffers },
        };
        (arguments, flow)
    }
}
