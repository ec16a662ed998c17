//! This rank's rail schedules, on the device.

use std::ops::Range;

use symheap_kernels::abi::{RailArgs, RailStep};

use crate::{
    context::Token,
    group::Group,
    memory::DeviceBuffer,
    plan::{
        Grid, Layout,
        rail::{Algorithm, Schedule},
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
    pub fn schedule(&self, algorithm: Algorithm) -> Schedule {
        let Range { start, end } = self.places(algorithm);
        let ranks = &self.ranks[self.domain_size..][start..end];
        let own = ranks.iter().position(|&rank| rank == self.own).unwrap_or(0);
        let mut schedule = algorithm.schedule(ranks.len() as u32, own as u32);
        for step in &mut schedule.steps {
            (step.pe, step.domain) =
                (ranks[step.domain as usize] as u32, step.domain + start as u32);
        }
        schedule
    }

    fn places(&self, algorithm: Algorithm) -> Range<usize> {
        match algorithm {
            Algorithm::Flat => self.domains..self.ranks.len() - self.domain_size,
            _ => 0..self.domains,
        }
    }
}

pub(super) struct Rails {
    /// For each algorithm: the arguments that do not depend on the call, and the steps.
    schedules: Vec<(RailArgs, DeviceBuffer<RailStep>)>,
    /// `BatchArgs::members`.
    pub members: DeviceBuffer<u32>,
}

impl Rails {
    pub fn new(group: &Group, layout: &Layout) -> Result<Self> {
        let (context, peers) = (group.context(), Peers::of(group)?);
        let upload = |algorithm: Algorithm| {
            let mut schedule = peers.schedule(algorithm);
            for step in &mut schedule.steps {
                step.pe = context.heap.pe_of(group.members()[step.pe as usize]) as u32;
            }
            let steps = DeviceBuffer::holding(context, &schedule.steps)?;
            let arguments = RailArgs {
                steps: steps.as_slice().address(),
                step_count: schedule.steps.len() as u32,
                parts: algorithm.parts(peers.places(algorithm).len() as u32),
                rotation: schedule.rotation,
                result: schedule.result,
                scratch: 0,
                flags: layout.rail_flags,
                buffers: layout.rail_buffers,
            };
            Ok((arguments, steps))
        };
        let algorithms = Algorithm::ALL.into_iter().filter(|_| peers.domains > 1);
        let schedules = algorithms.map(upload).collect::<Result<_>>()?;

        let domain_of = |rank: usize| context.topology.ranks()[group.members()[rank]].domain;
        let mut members: Vec<u32> = (0..group.size() as u32).collect();
        let own = domain_of(group.rank());
        members.sort_by_key(|&rank| domain_of(rank as usize).wrapping_sub(own));
        Ok(Self { schedules, members: DeviceBuffer::holding(context, &members)? })
    }

    pub fn tokens(&self) -> impl Iterator<Item = &Token> {
        self.schedules.iter().map(|(_, steps)| &steps.token).chain([&self.members.token])
    }

    pub fn arguments(&self, algorithm: Option<Algorithm>, grid: &Grid) -> RailArgs {
        algorithm.map_or(bytemuck::Zeroable::zeroed(), |algorithm| RailArgs {
            scratch: grid.rail_scratch.into(),
            ..self.schedules[algorithm as usize].0
        })
    }
}
